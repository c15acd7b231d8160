"""Adapting an optimizer that was tuned for one machine to several."""
