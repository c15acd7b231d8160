"""A loop of the user's own."""
