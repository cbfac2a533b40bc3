"""Choosing points in a parameter space."""
