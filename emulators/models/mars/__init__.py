"""Multivariate adaptive regression splines (Friedman 1991)."""
