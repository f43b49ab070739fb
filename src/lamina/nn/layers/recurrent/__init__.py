"""Cells, their wrappers, and the layers that run them over sequences."""
