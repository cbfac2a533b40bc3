"""Fitting a simulator's parameters to observations, and what follows from them."""
