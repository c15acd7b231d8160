"""Keeps a faulty worker from spoiling the model: one clipper, one detector, and audits."""
