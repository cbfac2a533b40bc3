"""Sensitivity analysis: which inputs matter to a prediction, and by how much."""
