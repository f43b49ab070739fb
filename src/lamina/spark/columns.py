"""From a DataFrame's columns, through Arrow, to checked `Rows`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lamina.errors import DTypeError, NonFiniteError, ShapeError, located
from lamina.ir.tensor import Shape
from lamina.nn.batches import reads_first_axis_as_time
from lamina.nn.inputs import Arranged
from lamina.nn.layer import Layer
from lamina.spark.rows import Rows, is_sequence
from lamina.tables import Activity

_REMEDY = "drop or impute such rows first, or for scoring set handleInvalid"


class Field(NamedTuple):
    """What becomes one array of a batch."""

    name: str
    dtype: np.dtype
    shape: Shape | None
    """Of one row, if the user gave it."""
    option: str
    """The Param that gives it."""
    order: tuple[int, ...] | None = None
    """Where in a row each entry that the model expects stands, if not in its own place."""

    def invalid(self, array: pa.Array) -> np.ndarray:
        """Which rows hold a null or a number that is not finite, or do not fit the given shape."""
        if pa.types.is_struct(array.type):
            wrong, sizes = _survey(array.flatten()[-1])[0], _vector_sizes(array)
        else:
            wrong, sizes = _survey(array)
        return wrong if self.shape is None else wrong | _misfits(sizes, self.shape)

    def read(self, array: pa.Array) -> Rows:
        """The rows of an Arrow array that is not empty."""
        with located(f"column {self.name!r}"):
            _require_present(array)
            if pa.types.is_struct(array.type):
                return self._from_vectors(array)
            levels = []
            while _is_list(array):
                levels.append(array.value_lengths().to_numpy())
                _require_present(array := array.flatten())
            inner = tuple(map(_one_length, levels[1:]))
            sizes = levels[0] * math.prod(inner) if levels else np.ones(len(array), np.int32)
            shape = self._checked_shape(sizes, (int(levels[0][0]), *inner) if levels else ())
            counts = np.stack([sizes, sizes, 0 * sizes], 1)
            return Rows(shape, self._numbers(array), np.zeros(0, np.int32), counts)

    def common_shape(self, shapes: Iterable[Sequence[int]]) -> Shape:
        """The one shape that several parts of the column must have found."""
        first, *others = dict.fromkeys(map(tuple, shapes))
        if others:
            with located(f"column {self.name!r}"):
                raise self._uneven(f"the shapes {first} and {others[0]}")
        return first

    def _from_vectors(self, array: pa.StructArray) -> Rows:
        *_, indices, values = array.flatten()
        stored, indexed = (each.value_lengths().fill_null(0) for each in (values, indices))
        sizes = _vector_sizes(array)
        shape = self._checked_shape(sizes, (int(sizes[0]),))
        counts = np.stack([sizes, stored, indexed], 1)
        numbers = self._numbers(values.flatten())
        return Rows(shape, numbers, indices.flatten().to_numpy(), counts, self.order)

    def _checked_shape(self, sizes: np.ndarray, first: Shape) -> Shape:
        shape = first if self.shape is None else self.shape
        has_steps = is_sequence(shape) and len(first) > 1 and sizes.any()
        if has_steps and math.prod(first[1:]) != math.prod(shape[1:]):
            raise ShapeError(f"steps of shape {first[1:]} do not fit {self._setting()}")
        wrong = sizes[_misfits(sizes, shape)]
        if wrong.size and self.shape is None:
            raise self._uneven(f"{sizes[0]} and {wrong[0]} numbers")
        if wrong.size:
            raise ShapeError(f"a row of {wrong[0]} numbers does not fit {self._setting()}")
        return shape

    def _setting(self) -> str:
        return f"{self.option}={[*(self.shape or ())]}"

    def _uneven(self, found: str) -> ShapeError:
        return ShapeError(
            f"there are rows of {found}; if they are sequences, say so with {self.option}=[-1] "
            "or [-1, features]"
        )

    def _numbers(self, array: pa.Array) -> np.ndarray:
        given = _as_numpy(array)
        if given.dtype.kind == "f" and not (finite := _is_finite(given)).all():
            raise NonFiniteError(
                f"a row holds {given[~finite][0]}, which is no finite float32; {_REMEDY}"
            )
        return given.astype(self.dtype, copy=False)


def _is_list(array: pa.Array) -> bool:
    return bool(pa.types.is_list(array.type) or pa.types.is_large_list(array.type))


def _as_numpy(array: pa.Array) -> np.ndarray:
    array = array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array
    values: np.ndarray = array.to_numpy(zero_copy_only=False)
    return values


def _is_finite(values: np.ndarray) -> np.ndarray:
    """As float32, in which products are computed."""
    with np.errstate(over="ignore"):
        finite: np.ndarray = np.isfinite(values.astype(np.float32, copy=False))
    return finite


def _vector_sizes(array: pa.StructArray) -> np.ndarray:
    kind, size, _, values = array.flatten()
    is_sparse = kind.fill_null(0).to_numpy() == 0
    sizes: np.ndarray = np.where(is_sparse, size.fill_null(0), values.value_lengths().fill_null(0))
    return sizes


def _misfits(sizes: np.ndarray, shape: Shape) -> np.ndarray:
    wrong: np.ndarray = (
        sizes % math.prod(shape[1:]) != 0 if is_sequence(shape) else sizes != math.prod(shape)
    )
    return wrong


def _survey(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """For each entry: whether it holds a null or a number that is not finite, and its size."""
    wrong = _as_numpy(array.is_null())
    if not _is_list(array):
        return wrong | ~_is_finite(_as_numpy(array)), np.ones(len(array), np.int64)
    bounds = np.concatenate([[0], array.value_lengths().fill_null(0).to_numpy().cumsum()])
    faults, sizes = (
        np.diff(np.concatenate([[0], each.cumsum()])[bounds]) for each in _survey(array.flatten())
    )
    return wrong | (faults > 0), sizes


def _require_present(array: pa.Array) -> None:
    if array.null_count:
        raise DTypeError(f"a row holds null; {_REMEDY}")


def _one_length(lengths: np.ndarray) -> int:
    if lengths.size and np.ptp(lengths):
        raise ShapeError(
            f"there are inner arrays of {lengths.min()} and {lengths.max()} entries, but only the "
            "outer array may vary in length"
        )
    return int(lengths[0]) if lengths.size else 0


def require_rows_first(model: Layer, example: Callable[[], Activity]) -> None:
    if reads_first_axis_as_time(model, example):
        raise ShapeError(
            "the model is time-major, so it would take the rows of a batch for the steps of one "
            "sequence; make it take the batch first"
        )


def as_input(arrays: Sequence[Activity]) -> Activity:
    """What the model takes, given a batch of each of the features' fields."""
    return arrays[0] if len(arrays) == 1 else Arranged(arrays)
