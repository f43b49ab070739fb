"""Taking a caller's data apart into arrays, without losing the names that came with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina import frames, tables
from lamina.tables import Activity, Structure


@dataclass(frozen=True)
class Columns:
    """The names along an array's last axis.

    `{Columns(names): array}` stands for a frame. Being a table, it keeps the names through slicing
    and batching, and puts them into the key of a program.
    """

    names: tuple[str, ...]


@dataclass(frozen=True)
class Classes:
    """The names of the numbers in an array of labels, which it accompanies as `Columns` does."""

    names: tuple[str, ...]
    present: frozenset[str]
    """Those that have samples."""


class Arranged(tuple[Any, ...]):
    """Inputs that are known to stand in the order of the example that a model was imported on."""


def is_number_list(value: Any) -> bool:
    """Whether `value` is an array written as nested lists, and so not a table."""
    for _ in range(tables.MAX_DEPTH):
        if not isinstance(value, list | tuple) or not value:
            break
        if all(isinstance(entry, int | float | np.number | np.bool_) for entry in value):
            return True
        if not all(isinstance(entry, list | tuple) for entry in value):
            break
        value = value[0]
    return False


def flatten(data: Activity) -> tuple[list[Any], Structure]:
    """As `tables.flatten`, but any mapping is a dict, and a frame's columns join the structure."""
    leaves, structure = tables.flatten(data, is_number_list)
    if all(type(leaf) is np.ndarray for leaf in leaves):
        return leaves, structure
    for _ in range(tables.MAX_DEPTH):
        if not any(isinstance(leaf, Mapping) for leaf in leaves):
            break
        opened = [dict(leaf) if isinstance(leaf, Mapping) else leaf for leaf in leaves]
        leaves, structure = tables.flatten(structure.fill(opened), is_number_list)
    frames.require_same_order(leaves, "index")
    columns = [frames.columns(leaf) for leaf in leaves]
    return leaves, _with_columns(structure, iter(columns)) if any(columns) else structure


def _with_columns(structure: Structure, columns: Iterator[tuple[str, ...] | None]) -> Structure:
    if structure.kind is None:
        names = next(columns)
        return Structure(dict, (Columns(names),), (structure,)) if names else structure
    if is_labelled(structure):
        next(columns)
        return structure
    children = tuple([_with_columns(child, columns) for child in structure.children])
    return structure._replace(children=children)


def is_labelled(structure: Structure) -> bool:
    return bool(structure.keys) and isinstance(structure.keys[0], Columns | Classes)


def without_labels(structure: Structure, labels: list[Columns | Classes | None]) -> Structure:
    """The structure that a layer gets. Each leaf's names, or None, are added to `labels`."""
    if structure.kind is None or is_labelled(structure):
        found: Any = structure.keys[0] if structure.keys else None
        labels.append(found)
        return tables.LEAF
    children = tuple([without_labels(child, labels) for child in structure.children])
    return structure._replace(children=children)
