"""A study folder, carried through successive waves."""
