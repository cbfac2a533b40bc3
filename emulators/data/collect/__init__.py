"""Collecting an ensemble from one set of NetCDF files for each run."""
