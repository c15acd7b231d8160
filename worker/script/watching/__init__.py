"""Seeing what a script does, through hooks in torch."""
