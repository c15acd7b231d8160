"""Built-in jobs: plain job files, loaded by path."""
