"""Keeping one copy of a model in step with the server. It knows no Job and no leases."""
