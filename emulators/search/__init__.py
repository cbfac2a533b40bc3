"""Strategies that choose the next runs of an optimisation."""
