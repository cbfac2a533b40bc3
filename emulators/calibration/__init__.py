"""Bayesian calibration against observations, constrained projections, and emergent constraints."""
