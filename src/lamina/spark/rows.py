"""A column's numbers as flat arrays, from which any rows can be made into a batch."""

import functools
import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lamina.ir.tensor import Shape
from lamina.sequences.batching import rounded_up
from lamina.tables import Activity

Chosen: TypeAlias = np.ndarray | slice

ANY_LENGTH = -1
"""As the first extent of a shape, it makes each row a sequence of steps."""


def is_sequence(shape: Shape) -> bool:
    return shape[:1] == (ANY_LENGTH,)


def placeholder(shape: Shape, dtype: np.dtype, steps: int, rows: int = 2) -> Activity:
    """A batch to trace with."""
    if is_sequence(shape):
        return np.zeros((rows, steps, *shape[1:]), dtype), np.full(rows, steps)
    return np.zeros((rows, *shape), dtype)


@dataclass
class Rows:
    """Sparse rows stay sparse, and sequences unpadded, until a batch is taken."""

    shape: Shape
    values: np.ndarray
    indices: np.ndarray
    """Where the values of the sparse rows belong."""
    counts: np.ndarray
    """For each row: its size, and how many of `values` and of `indices` it has."""
    order: tuple[int, ...] | None = None
    """The place in a stored row of each of a batch's entries, if they are to be rearranged."""

    def __len__(self) -> int:
        return len(self.counts)

    def lengths(self, rows: Chosen = slice(None)) -> np.ndarray:
        """The number of steps in each sequence."""
        return self.counts[rows, 0].astype(np.int64) // math.prod(self.shape[1:])

    @functools.cached_property
    def longest(self) -> int:
        return int(self.lengths().max(initial=1))

    def steps(self, rows: Chosen) -> int:
        """The length to which these sequences are padded."""
        return min(rounded_up(int(self.lengths(rows).max(initial=1))), self.longest)

    def take(self, rows: Chosen) -> Activity:
        """An array or, of sequences, `(padded array, lengths)`."""
        if is_sequence(self.shape):
            return self._scattered(rows, (self.steps(rows), *self.shape[1:])), self.lengths(rows)
        is_dense = not self.indices.size and self.values.size == len(self) * math.prod(self.shape)
        if is_dense and not self.order:
            return self.values.reshape(len(self), *self.shape)[rows]
        return self._scattered(rows, self.shape)

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return self.counts[:, 1:].cumsum(0, dtype=np.int64)

    @functools.cached_property
    def _destinations(self) -> np.ndarray:
        return np.argsort(self.order or ())

    def _scattered(self, rows: Chosen, shape: Shape) -> np.ndarray:
        counts = self.counts[rows, 1:]
        starts, stored = self._ends[rows] - counts, counts[:, 0]
        owner = np.arange(len(stored)).repeat(stored)
        place = np.arange(len(owner)) - (stored.cumsum() - stored)[owner]
        values, sparse = self.values[starts[owner, 0] + place], counts[owner, 1] > 0
        place[sparse] = self.indices[(starts[owner, 1] + place)[sparse]]
        if self.order:
            place = self._destinations[place]
        batch = np.zeros((len(stored), math.prod(shape)), values.dtype)
        batch[owner, place] = values
        return batch.reshape(len(stored), *shape)
