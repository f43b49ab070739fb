"""Adding one table of float32 arrays to another in a single native call."""

import functools
import operator
from typing import Any

import numpy as np

from lamina import tables
from lamina.backends import cpu
from lamina.backends.cpu.execute.plan import Plan
from lamina.ir.dtypes import DOUBLE, FLOAT, DType
from lamina.ir.graph import Graph
from lamina.ir.primitives.elementwise import narrowed
from lamina.ir.primitives.leaves import Float64Input, Input
from lamina.ir.tensor import Shape
from lamina.tables import Activity

_shape, _dtype, _flags = map(operator.attrgetter, ("shape", "dtype", "flags.num"))
_OWN = {np.empty(shape).flags.num for shape in (1, (2, 2))}
"""The flags of arrays that are dense, aligned and writable, and that own their memory."""


def add_natively(y: Activity, x: Activity, alpha: float) -> bool:
    """`y += alpha * x`, if all arrays are dense float32 and surely apart. Returns whether so."""
    (targets, structure), (sources, other) = tables.flatten(y), tables.flatten(x)
    arrays = targets + sources
    if structure != other or set(map(type, arrays)) != {np.ndarray}:
        return False
    if set(map(_dtype, arrays)) != {FLOAT} or not _are_dense_and_apart(arrays):
        return False
    shapes = tuple(map(_shape, targets))
    if shapes != tuple(map(_shape, sources)):
        return False
    # Above 1, the term may overflow float32 where the sum does not. Such factors are the rarer.
    factor = np.array(alpha, FLOAT if 1e-30 < abs(alpha) <= 1 else DOUBLE)
    _plan(shapes, factor.dtype).fill([factor, *arrays, *targets])
    return True


def _are_dense_and_apart(arrays: list[np.ndarray]) -> bool:
    owners: list[Any] = arrays
    if not _OWN.issuperset(map(_flags, arrays)):
        owners = [array if array.base is None else array.base for array in arrays]
        is_owned = all(type(owner) is np.ndarray and owner.flags.owndata for owner in owners)
        if not is_owned or not all(array.flags.carray for array in arrays):
            return False
    return len(set(map(id, owners))) == len(arrays)


@functools.lru_cache(32)
def _plan(shapes: tuple[Shape, ...], dtype: DType) -> Plan:
    alpha = (Float64Input if dtype == DOUBLE else Input)((), dtype)()
    arrays = [Input(shape)() for shape in (*shapes, *shapes)]
    sums = [narrowed(y + alpha * x) for y, x in zip(arrays, arrays[len(shapes) :], strict=False)]
    return cpu.compile_graph(Graph([alpha, *arrays], sums), cpu.Workspace())
