"""Every `Algorithm` in this folder can be named in --mode."""
