"""Gridded drivers and targets, as rows of cell-years: reading, features, splits and writing."""
