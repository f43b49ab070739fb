"""NumPy's matrix and tensor products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lamina.errors import ShapeError
from lamina.ir import dtypes
from lamina.ir.functions.calls import traces
from lamina.ir.functions.reductions import total
from lamina.ir.functions.shapes import (
    at_least,
    expand_dims,
    normalize_axes,
    ravel,
    reshape,
    squeeze,
    transpose,
)
from lamina.ir.options import whole
from lamina.ir.primitives.elementwise import cast, promote
from lamina.ir.primitives.leaves import Constant, as_tensor
from lamina.ir.primitives.matmul import MatMul
from lamina.ir.tensor import Tensor


@traces(np.matmul)
def matmul(a: Any, b: Any) -> Tensor:
    has_float32 = _is_float32(a) or _is_float32(b)
    a, b = promote([a, b])
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise ShapeError(f"shapes {a.shape} and {b.shape} cannot be multiplied as matrices")
    left, right = at_least(2, a), expand_dims(b, 1) if b.ndim == 1 else b
    if has_float32 or a.dtype == dtypes.FLOAT:
        result = MatMul()(left, right)
    else:  # the primitive works in float32, which would round float64 and large integers
        result = cast(total(expand_dims(left, -1) * expand_dims(right, -3), -2), a.dtype)
    return squeeze(result, [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))


def _is_float32(operand: Any) -> bool:
    """A constant is not, since it is held unrounded."""
    x = as_tensor(operand)
    return x.dtype == dtypes.FLOAT and not isinstance(x.node.operator, Constant)


def grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """`x` with each group of its axes merged into one."""
    extents = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return reshape(transpose(x, [axis for group in groups for axis in group]), extents)


@traces(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = promote([a, b])
    if not np.iterable(axes):
        axes = range(-whole(axes, "axes", least=0), 0), range(axes)
    of_a, of_b = axes
    summed_a, summed_b = normalize_axes(of_a, a.shape), normalize_axes(of_b, b.shape)
    if [a.shape[axis] for axis in summed_a] != [b.shape[axis] for axis in summed_b]:
        raise ShapeError(
            f"axes {summed_a} of shape {a.shape} do not match axes {summed_b} of shape {b.shape}"
        )
    rows = [axis for axis in range(a.ndim) if axis not in summed_a]
    columns = [axis for axis in range(b.ndim) if axis not in summed_b]
    result = matmul(grouped(a, rows, summed_a), grouped(b, summed_b, columns))
    return reshape(result, [a.shape[axis] for axis in rows] + [b.shape[axis] for axis in columns])


def _times(a: Tensor, b: Tensor) -> Tensor:
    """The elementwise product in the operands' own type, even if they are booleans."""
    return cast(a * b, a.dtype)


@traces(np.dot)
def dot(a: Any, b: Any) -> Tensor:
    a, b = promote([a, b])
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else _times(a, b)


@traces(np.inner)
def inner(a: Any, b: Any) -> Tensor:
    a, b = promote([a, b])
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else _times(a, b)


@traces(np.outer)
def outer(a: Any, b: Any) -> Tensor:
    a, b = map(ravel, promote([a, b]))
    return _times(expand_dims(a, 1), b)


traces(np.vdot)(lambda a, b: matmul(*map(ravel, promote([a, b]))))
