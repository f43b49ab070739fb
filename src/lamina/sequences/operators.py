"""Operators on padded sequences, for arrays and for traced tensors.

`axis` is time, 0 or 1, and the other of the two is the batch. Without `lengths`, every sequence
has all the steps.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from lamina import backends
from lamina.errors import ArgumentError, DTypeError, ShapeError, TraceError, located
from lamina.ir import dtypes
from lamina.ir.composites.sequences import (
    OverTime,
    SequenceLast,
    SequenceMask,
    SequenceReverse,
)
from lamina.ir.dtypes import DType
from lamina.ir.extents import Scope, pinned, symbols_for
from lamina.ir.graph import Graph
from lamina.ir.primitives.leaves import Input, as_tensor
from lamina.ir.tensor import Spec, Tensor
from lamina.nn.parameters import faithful_cast
from lamina.nn.programs.cache import CAPACITY

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_spec = attrgetter("shape", "dtype")
_workspace = backends.Workspace()
_families = defaultdict[Hashable, deque[backends.Family]](lambda: deque(maxlen=CAPACITY))


def sequence_reverse(
    data: Any, lengths: Any = None, *, axis: int, out: np.ndarray | None = None
) -> Any:
    """Each sequence backwards, with its padding left in place. `out` may overlap `data`."""
    result = _apply(SequenceReverse, axis, data, lengths)
    if out is None:
        return result
    if isinstance(result, Tensor):
        raise TraceError("a traced result cannot be written to out; use the value returned")
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise ArgumentError("out must be a NumPy array that can be written to")
    if out.shape != result.shape:
        raise ShapeError(f"out has shape {out.shape}, but the data has shape {result.shape}")
    if out.dtype != result.dtype:
        raise DTypeError(f"out holds {out.dtype}, but the data holds {result.dtype}")
    out[...] = result
    return out


def sequence_mask(data: Any, lengths: Any = None, *, axis: int, value: Any = 0.0) -> Any:
    """`data` with `value` in its padding."""
    return _apply(SequenceMask, axis, data, lengths, value)


def sequence_last(data: Any, lengths: Any = None, *, axis: int) -> Any:
    """The last step of each sequence, and zeros for an empty one."""
    return _apply(SequenceLast, axis, data, lengths)


def filler(value: Any, dtype: DType) -> Any:
    """`value` as one number of `dtype`, which must be able to hold it."""
    with located("the value for padding"):
        number = value if isinstance(value, Tensor) else dtypes.numeric_array(value)
        if number.shape:
            raise ArgumentError(f"expected one number, but got shape {number.shape}")
        return number if isinstance(number, Tensor) else faithful_cast(number, dtype)


def _apply(kind: Any, axis: int, data: Any, lengths: Any, *values: Any) -> Any:
    if Tensor in map(type, (data, lengths, *values)):
        data, lengths = as_tensor(data), None if lengths is None else as_tensor(lengths)
        fitted = [filler(value, data.dtype) for value in values]
        # Floats go on unrounded, since a float32 tensor may stand for a float64 input.
        return kind(axis)(data, lengths, *(values if data.dtype.kind == "f" else fitted))
    axis = axis if type(axis) is int else kind(axis).axis  # which refuses what is no axis
    arrays = [np.asarray(dtypes.numeric_array(data), order="C")]
    if lengths is not None:
        arrays.append(dtypes.canonical_array(lengths))
    run = _compiled(kind, axis, backends.debugging.get(), *map(_spec, arrays))
    return run(arrays, *values)


@functools.lru_cache(CAPACITY)
def _compiled(
    kind: type[OverTime], axis: int, debugging: bool, data: Spec, lengths: Spec | None = None
) -> Callable[..., np.ndarray]:
    """`debugging` is here for the cache: it decides which back end compiles the graph."""
    operator, (shape, dtype), is_filled = kind(axis), data, kind is SequenceMask
    operator.extents(shape)
    # These operators only move elements, so kernels on unsigned words serve every dtype exactly.
    word = _WORDS[min(dtype.itemsize & -dtype.itemsize, 8)]
    zero = np.zeros(dtype.itemsize // word.itemsize, word)
    specs = [Spec((*shape, len(zero)), word), lengths and Spec(*lengths)]
    executable = _executable(operator, debugging, specs + [Spec(zero.shape, word)] * is_filled)

    def run(arrays: list[np.ndarray], *values: Any) -> np.ndarray:
        for value in values:
            is_zero = type(value) in (int, float) and repr(value) in ("0", "0.0")  # the default
            arrays.append(zero if is_zero else filler(value, dtype)[None].view(word))
        (words,) = executable(arrays[0][..., None].view(word), *arrays[1:])
        return np.ndarray(words.shape[:-1], dtype, words)

    return run


def _executable(
    operator: OverTime, debugging: bool, specs: list[Spec | None]
) -> backends.Executable:
    """`operator` for these arguments, from an earlier plan if their shapes are in its family."""
    families = _families[operator, debugging, *[x and (len(x.shape), x.dtype) for x in specs]]
    given = [extent for spec in specs if spec for extent in spec.shape]
    for family in list(families):
        if found := family.executable(given):
            return found
    with Scope() as scope:
        inputs = [x and Input(symbols_for(scope, x.shape), x.dtype)() for x in specs]
        if debugging:  # NumPy's interpreter takes only the shapes of its graph
            pinned(tuple(x.shape for x in inputs if x is not None))
        graph = backends.prepare(Graph(inputs, operator(*inputs)))
        executable = backends.compile_graph(graph, "cpu", _workspace)
        families.append(backends.Family(scope, executable))
    return executable
