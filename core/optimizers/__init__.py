"""Building, stepping and storing the user's optimizers."""
