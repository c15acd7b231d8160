"""Wiring a run together: the server, its views and its processes."""
