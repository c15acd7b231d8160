"""The benchmark of time to quality."""
