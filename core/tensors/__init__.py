"""Tensors as bytes, on devices and in containers. Nothing here knows a model."""
