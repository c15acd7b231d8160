"""Data and leases, rounds, the plan, checkpoints and statistics."""
