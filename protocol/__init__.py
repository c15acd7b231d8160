"""Messages, their limits and the ZeroMQ link. Private and versioned."""
