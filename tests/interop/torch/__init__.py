"""Imported modules, against PyTorch itself."""
