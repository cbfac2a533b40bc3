"""Gridded drivers and targets: reading, features, splits and streams."""
