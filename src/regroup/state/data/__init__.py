"""A loader's place in its data."""
