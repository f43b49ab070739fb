"""Refusing an assignment that would have no effect."""

from collections.abc import Iterable

from lamina.errors import ArgumentError


class AssignmentError(ArgumentError, AttributeError):
    """An attribute is fixed, or nothing would read it."""


def is_built_in(value: object) -> bool:
    """Whether its class is Lamina's. A user's subclass may have any attributes."""
    return type(value).__module__.startswith("lamina.")


def unknown_option(owner: object, name: str, options: Iterable[str]) -> AssignmentError:
    return AssignmentError(
        f"{type(owner).__name__} has no option {name!r} to assign, only {', '.join(options)}"
    )
