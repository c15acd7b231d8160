"""The true weights and the view: checking pushes, merging them and encoding updates."""
