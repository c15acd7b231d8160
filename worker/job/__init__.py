"""The built-in loop, which computes a job's batches."""
