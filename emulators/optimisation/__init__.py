"""Optimisation: the search for a simulator's best parameters."""
