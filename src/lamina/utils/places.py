"""Walking tables while remembering the way, so that an error can say `y[1]['bias']`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lamina import tables
from lamina.errors import ArgumentError, DTypeError, ShapeError, located
from lamina.ir import dtypes
from lamina.nn.inputs import is_number_list
from lamina.tables import Activity


class Place(NamedTuple):
    """An argument, or something inside it."""

    value: Activity
    label: str
    depth: int = 0

    @property
    def is_table(self) -> bool:
        return tables.is_table(self.value) and not is_number_list(self.value)

    @property
    def kind(self) -> str:
        """Places can be paired only if they are of one kind."""
        if self.is_table:
            return "a dict" if isinstance(self.value, dict) else "a list or tuple"
        return "None" if self.value is None else "an array"

    @property
    def keys(self) -> list[Any]:
        return list(self.value if isinstance(self.value, dict) else range(len(self.value)))

    def entry(self, key: Any) -> "Place":
        """The place under `key`, which holds None if the table lacks that key."""
        if self.depth == tables.MAX_DEPTH:
            argument = self.label.partition("[")[0]
            raise ShapeError(f"{argument} is nested over {self.depth} deep, or contains itself")
        present = key in self.value if isinstance(self.value, dict) else key < len(self.value)
        return Place(self.value[key] if present else None, f"{self.label}[{key!r}]", self.depth + 1)

    def readable(self) -> np.ndarray:
        with located(self.label):
            return dtypes.numeric_array(self.value)

    def writable(self) -> np.ndarray:
        if not isinstance(self.value, np.ndarray):
            raise DTypeError(
                f"{self.label} is written in place, so it must be a NumPy array, not "
                f"{type(self.value).__name__}"
            )
        if not self.value.flags.writeable:
            raise ArgumentError(f"{self.label} is read-only; pass a copy of it")
        self.readable()
        return self.value


def leaves(place: Place) -> Iterator[Place]:
    if place.is_table:
        for key in place.keys:
            yield from leaves(place.entry(key))
    elif place.value is not None:
        yield place


def require_one_kind(first: Place, second: Place) -> None:
    if first.kind != second.kind:
        raise ShapeError(f"{first.label} is {first.kind}, but {second.label} is {second.kind}")


def pairs(first: Place, second: Place) -> Iterator[tuple[Place, Place]]:
    """The leaves that face each other. They must have equally many elements."""
    # Nested numbers are an array, unless they face a table.
    are_lists = all(isinstance(place.value, list | tuple) for place in (first, second))
    if not (are_lists and first.is_table):
        require_one_kind(first, second)
    if first.is_table:
        if set(first.keys) != set(second.keys):
            raise ShapeError(
                f"{first.label} has {_contents(first)}, but {second.label} has {_contents(second)}"
            )
        for key in first.keys:
            yield from pairs(first.entry(key), second.entry(key))
    elif first.value is not None:
        one, other = first.readable(), second.readable()
        if one.size != other.size:
            raise ShapeError(
                f"{first.label} has shape {one.shape} and {second.label} has shape {other.shape}, "
                "but they need equally many elements: nothing is broadcast"
            )
        yield first, second


def _contents(table: Place) -> str:
    is_dict = isinstance(table.value, dict)
    return f"the keys {table.keys}" if is_dict else f"length {len(table.value)}"
