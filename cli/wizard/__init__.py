"""The command `wizard`."""
