"""Commands and the wizard."""
