"""Measurements in, a plan and its reason out."""
