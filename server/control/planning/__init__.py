"""Keeping the plan and the scale of the steps fit for the run as it is now."""
