"""Sequences of different lengths, which are padded a few at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lamina import frames
from lamina.errors import ArgumentError, ShapeError, located
from lamina.ir import dtypes
from lamina.nn.names import are_positions
from lamina.sequences.operators import filler


class Ragged:
    """Arrays that differ only in their first extent, and the value that pads them."""

    def __init__(self, sequences: Iterable[Any], noun: str, value: float) -> None:
        if not isinstance(sequences, Iterable) or isinstance(sequences, Mapping | str):
            raise ArgumentError(f"expected a list of {noun}s, not {type(sequences).__name__}")
        self._arrays = []
        self._columns: tuple[str, ...] | None = None
        for row, sequence in enumerate(sequences):
            with located(f"{noun} {row}"):
                self._arrays.append(array := self._arranged(sequence))
                if not array.ndim:
                    raise ShapeError("expected an axis of steps, but got one number")
        if not self._arrays:
            raise ShapeError(f"there are no {noun}s")
        self.lengths = np.array([len(array) for array in self._arrays], dtypes.INT)
        self.longest = int(self.lengths.max())
        # An empty list says nothing of features, and NumPy would have it turn indices into floats.
        telling = [array for array in self._arrays if len(array)] or self._arrays
        self._features = telling[0].shape[1:]
        for row, array in enumerate(self._arrays):
            if len(array) and array.shape[1:] != self._features:
                raise ShapeError(
                    f"the steps of {noun} {row} have shape {array.shape[1:]}, but those before "
                    f"have shape {self._features}; time must be the first axis"
                )
        self._value = filler(value, np.result_type(*{array.dtype for array in telling}))

    def _arranged(self, sequence: Any) -> np.ndarray:
        """Its values, with any named columns in the order of the first frame's."""
        array, given = dtypes.numeric_array(sequence), frames.columns(sequence)
        if not given or are_positions(given):
            return array
        self._columns = known = self._columns or given
        if given == known:
            return array
        if sorted(given) != sorted(set(known)) or len(given) != len(known):
            raise ArgumentError(
                f"it has the columns {list(given)}, but those before have {list(known)}; rename "
                "them, or pass arrays, which count by position"
            )
        return array.take([given.index(name) for name in known], axis=-1)

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, row: int) -> np.ndarray:
        return self._arrays[row]

    def padded(
        self, rows: np.ndarray, steps: int, time_major: bool = False, left: bool = False
    ) -> np.ndarray:
        outer = (steps, len(rows)) if time_major else (len(rows), steps)
        result = np.full(outer + self._features, self._value)
        for place, row in zip(result.swapaxes(0, 1) if time_major else result, rows, strict=True):
            if length := self.lengths[row]:
                start = steps - length if left else 0
                place[start : start + length] = self._arrays[row]
        if self._columns is None:
            return result
        stacked = result.view(frames.Stacked)
        stacked.columns = self._columns
        return stacked
