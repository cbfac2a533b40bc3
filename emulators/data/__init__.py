"""Parameters, runs and observations, and the readers that make them."""
