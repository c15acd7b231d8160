"""Letting others join: the commands to give them, and the code that they fetch."""
