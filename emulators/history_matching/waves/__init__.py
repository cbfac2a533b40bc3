"""A study folder, carried through successive waves of history matching."""
