"""Sequences, cells and the scan that runs them."""
