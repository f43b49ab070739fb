"""Keeping compiled programs for as long as what they were traced from is unchanged."""
