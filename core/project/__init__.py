"""The user's files around a job: which it imports and reads, and which may be sent."""
