"""Rounding counts up to whole units."""

from typing import Any


def divide_up(total: Any, unit: Any) -> Any:
    """Ceiling division, of Python integers or of a kernel's run-time values."""
    return (total + (unit - 1)) // unit


def round_up(total: int, unit: int) -> int:
    return -(-total // unit) * unit
