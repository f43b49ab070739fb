"""Element types. Floats are float32, but for float64 where `precision.py` or a cast asks for it."""

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from lamina import frames, memory
from lamina.errors import DTypeError, LaminaError, NonFiniteError, ShapeError

DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT = np.dtype(np.int64)
FLOAT = np.dtype(np.float32)
DOUBLE = np.dtype(np.float64)


def canonical(dtype: DTypeLike) -> DType:
    """The type that values of `dtype` have as traced inputs, constants and parameters."""
    return _canonical(np.dtype(dtype))


@functools.lru_cache  # NumPy takes microseconds to spell a type's name, and every call asks
def _canonical(given: DType) -> DType:
    if given.kind not in "biuf":
        raise DTypeError(f"expected floats, integers or booleans, but got dtype {given}")
    return FLOAT if given.kind == "f" else np.dtype(given.name)


@functools.lru_cache
def _carried(given: DType) -> DType:
    return DOUBLE if given.kind == "f" and given.itemsize > FLOAT.itemsize else _canonical(given)


def carried(dtype: DTypeLike) -> DType:
    """The type in which kernels hold values of `dtype`. Unlike `canonical`, it may be float64."""
    return _carried(np.dtype(dtype))


def numeric_array(value: Any) -> np.ndarray:
    """`value` as an array of real numbers, in its own precision."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if frames.is_frame(value):
        return frames.frame_array(value)
    if hasattr(value, "toarray"):  # one of SciPy's sparse matrices
        size = math.prod(value.shape) * value.dtype.itemsize
        memory.require(size, f"the sparse matrix of shape {value.shape}, as a dense array,")
        return numeric_array(value.toarray())
    if isinstance(value, Mapping):
        raise DTypeError(f"expected one array, but got a {type(value).__name__} of {list(value)}")
    if hasattr(type(value), "fill_value") and np.ma.is_masked(value):
        raise NonFiniteError("the array has masked entries; give them a value with filled()")
    if type(value) in (list, tuple):
        memory.require(_listed_size(value), "an array of these lists")
    try:
        array = np.asarray(value)
    except LaminaError:
        raise
    except (TypeError, RuntimeError) as error:  # such as a PyTorch tensor that requires grad
        raise DTypeError(f"NumPy cannot read this {type(value).__name__}: {error}") from error
    except ValueError as error:
        raise ShapeError(f"the value is not a rectangular array: {error}") from error
    canonical(array.dtype)
    return array


def canonical_array(value: Any) -> np.ndarray:
    """`value` as kernels read it: contiguous, and of its `carried` type."""
    array = numeric_array(value)
    try:
        return np.asarray(array, _carried(array.dtype), order="C")
    except MemoryError as error:  # a view may stand for far more than it holds
        raise memory.exhausted(error) from None


def _listed_size(value: Any) -> int:
    """Lists that repeat each other are small, but NumPy would visit every repetition."""
    size = 1
    for _ in range(64):  # NumPy's deepest
        if not isinstance(value, list | tuple) or not value:
            break
        size, value = size * len(value), value[0]
    return size
