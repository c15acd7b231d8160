"""Snapshots in; findings, terminal views, exports and plots out."""
