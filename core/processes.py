"""The environment of loky's processes."""

# loky takes 300 MB of growth for a leak, and restarts the process. A memory map or a cache grows so by being read.
NO_RESTARTS = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**62)}
