"""The link over ZeroMQ."""
