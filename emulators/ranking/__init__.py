"""Which inputs matter, by several methods at once."""
