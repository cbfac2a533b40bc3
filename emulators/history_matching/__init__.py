"""History matching: which parameter sets the observations rule out."""
