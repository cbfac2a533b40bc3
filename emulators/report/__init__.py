"""Plots and the HTML page, drawn from result datasets alone."""
