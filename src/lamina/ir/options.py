"""Checks of the options that operators, layers and the parts of training are given."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

from lamina.errors import ArgumentError, AssignmentError
from lamina.ir.extents import as_extent

Pair: TypeAlias = int | tuple[int, int]
"""(height, width), or one number for both."""


def is_whole(value: Any, least: float = -math.inf) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and (least == -math.inf or bool(least <= value))


def whole(value: Any, option: str, least: float = 1) -> int:
    if not is_whole(value, least):
        bound = f" of {least} or more" if math.isfinite(least) else ""
        raise ArgumentError(f"{option} must be a whole number{bound}, not {value!r}")
    return as_extent(value)


def integer(value: Any, option: str) -> int:
    return whole(value, option, -math.inf)


def pair(value: Any, option: str) -> tuple[int, int]:
    """One whole number or (height, width), as the latter."""
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2 or not all(is_whole(number, 1) for number in both):
        raise ArgumentError(
            f"{option} must be a whole number of 1 or more, or a pair of them, not {value!r}"
        )
    return int(both[0]), int(both[1])


def real(value: Any, option: str, low: float = -math.inf, high: float = math.inf) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (math.isfinite(number) and low <= number <= high):
        bounds = f" within [{low}, {high}]" if math.isfinite(low) else ""
        raise ArgumentError(f"{option} must be a finite number{bounds}, not {value!r}")
    return number


def is_built_in(kind: type) -> bool:
    """Whether a class is Lamina's, whose options are known. A user's subclass may have any."""
    return kind.__module__.startswith("lamina.")


def unknown_option(owner: object, name: str, options: Iterable[str]) -> AssignmentError:
    return AssignmentError(
        f"{type(owner).__name__} has no option {name!r} to assign, only {', '.join(options)}"
    )
