"""File formats: one reader of text tables, and one of CF NetCDF."""
