"""From lists of sequences to padded batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina import frames, randomness
from lamina.errors import ArgumentError, ShapeError, located
from lamina.ir import dtypes
from lamina.ir.options import whole
from lamina.nn.batches import Samples, batch_bounds
from lamina.nn.names import are_positions
from lamina.rounding import round_up
from lamina.sequences.operators import filler
from lamina.tables import Activity

Batch = tuple[tuple[np.ndarray, np.ndarray], Activity]

JITTER = 0.1
"""Lengths within this fraction of each other may trade places, so batches differ by epoch."""


def pad_sequences(
    sequences: Iterable[Any],
    *,
    value: float = 0,
    steps: int | None = None,
    time_major: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """`(x, lengths)`, where `x` is [batch, steps, ...] and has `value` past each length.

    `steps` defaults to the greatest length. Nothing is ever cut off.
    """
    ragged = _Ragged(sequences, "sequence", value)
    steps = ragged.longest if steps is None else whole(steps, "steps", 0)
    if steps < ragged.longest:
        row = ragged.lengths.argmax()
        raise ShapeError(f"sequence {row} has {ragged.longest} steps, but steps is {steps}")
    return ragged.padded(np.arange(len(ragged)), steps, time_major), ragged.lengths


class LengthBatches:
    """Batches `((x, lengths), y)` of sequences of similar length, for `Trainer.fit` and `evaluate`.

    `targets` has an entry for each sequence. With `target_padding`, each entry is a sequence as
    long as its input, and is padded with that value. Call this with an epoch, or iterate over it
    for one epoch after another: the order depends only on the epoch and on `lm.seed`.
    """

    def __init__(
        self,
        sequences: Iterable[Any],
        targets: Activity,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        value: float = 0,
        target_padding: float | None = None,
        time_major: bool = False,
    ) -> None:
        frames.require_same_order([sequences, targets], "index")
        self._inputs, self._time_major = _Ragged(sequences, "sequence", value), time_major
        self._targets = _matching(self._inputs, targets, target_padding)
        self._bounds = batch_bounds(len(self._inputs), batch_size, lone_last=False)
        self._seed = int(randomness.fresh_key()) if shuffle else None
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return iter(self(self._epoch - 1))

    def __call__(self, epoch: int) -> Iterable[Batch]:
        epoch, lengths = whole(epoch, "epoch", 0), self._inputs.lengths.astype(float)
        spans = np.array([*itertools.pairwise(self._bounds)])
        if self._seed is not None:
            generator = np.random.default_rng([self._seed, epoch])
            lengths = (lengths + 1) * generator.uniform(1, 1 + JITTER, len(lengths))
            generator.shuffle(spans)
        order = np.argsort(lengths, kind="stable")
        return _Epoch(self._batch, [order[start:stop] for start, stop in spans])

    def _batch(self, rows: np.ndarray) -> Batch:
        inputs, targets = self._inputs, self._targets
        lengths = inputs.lengths[rows]
        layout = rows, min(rounded_up(int(lengths.max())), inputs.longest), self._time_major
        y = targets.padded(*layout) if isinstance(targets, _Ragged) else targets[rows]
        return (inputs.padded(*layout), lengths), y


@dataclass(frozen=True)
class _Epoch:
    """Batches that are padded only when they are asked for."""

    batch: Callable[[np.ndarray], Batch]
    groups: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, self.groups)


def rounded_up(steps: int) -> int:
    """One of four sizes to an octave, since each new shape of a batch is traced again."""
    unit = 1 << max(steps.bit_length() - 3, 2)
    return round_up(steps, unit)


class _Ragged:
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

    def padded(self, rows: np.ndarray, steps: int, time_major: bool) -> np.ndarray:
        outer = (steps, len(rows)) if time_major else (len(rows), steps)
        result = np.full(outer + self._features, self._value)
        for place, row in zip(result.swapaxes(0, 1) if time_major else result, rows, strict=True):
            if length := self.lengths[row]:
                place[:length] = self._arrays[row]
        if self._columns is None:
            return result
        stacked = result.view(frames.Stacked)
        stacked.columns = self._columns
        return stacked


def _matching(inputs: _Ragged, given: Activity, padding: float | None) -> Samples | _Ragged:
    """The targets of `inputs`, one for each sequence or, with `padding`, for each step."""
    targets: Samples | _Ragged
    if padding is not None:
        targets = _Ragged(given, "target", padding)
    else:
        # A list holds samples here, as it does for the inputs. Tuples and dicts are tables.
        with located("targets (those for each step need target_padding)"):
            given = dtypes.numeric_array(given) if isinstance(given, list) else given
        targets = Samples(given, "targets")
    if len(targets) != len(inputs):
        raise ShapeError(f"there are {len(inputs)} sequences, but {len(targets)} targets")
    if isinstance(targets, _Ragged) and (unequal := targets.lengths != inputs.lengths).any():
        row = unequal.argmax()
        raise ShapeError(
            f"sequence {row} has {inputs.lengths[row]} steps, but its target has "
            f"{targets.lengths[row]}"
        )
    return targets
