"""The jobs of `gradwire bench speedup`."""
