"""A whole run in one process: the real server and workers, on a virtual clock and simulated links."""
