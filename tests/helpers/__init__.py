"""Synthetic data, reference answers and small tools that several test files share."""
