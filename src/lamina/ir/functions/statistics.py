"""NumPy's means, spreads and norms."""

import math
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, ShapeError
from lamina.ir.extents import greatest
from lamina.ir.functions.calls import traces
from lamina.ir.functions.logic import isnan
from lamina.ir.functions.reductions import as_dtype, count_nonzero, maximum, minimum, total
from lamina.ir.functions.shapes import Axes, at_least, moveaxis, normalize_axes, size, squeeze
from lamina.ir.options import real
from lamina.ir.primitives.elementwise import as_float, where
from lamina.ir.primitives.movement import broadcast
from lamina.ir.tensor import Tensor, equal_shapes


@traces(np.mean)
def mean(x: Tensor, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    sums = total(as_float(as_dtype(x, dtype)), axis, keepdims=keepdims)
    return as_dtype(sums / size(x, axis), dtype)


@traces(np.nansum)
def nansum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return total(where(isnan(x), 0, x), axis, keepdims=keepdims)


@traces(np.nanmean)
def nanmean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return nansum(x, axis, keepdims=keepdims) / total(~isnan(x), axis, keepdims=keepdims)


@traces(np.average)
def average(
    x: Any,
    axis: Axes = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    x = as_float(x)
    weights = broadcast(as_float(1), x.shape) if weights is None else as_float(weights)
    if not equal_shapes(weights.shape, x.shape):
        axes = normalize_axes(axis, x.shape)
        if weights.shape != tuple(x.shape[index] for index in axes):
            raise ShapeError(
                f"weights of shape {weights.shape} fit neither shape {x.shape} nor its axis {axis}"
            )
        weights = moveaxis(at_least(x.ndim, weights), range(-len(axes), 0), axes)
    mass = total(weights, axis, keepdims=keepdims)
    result = total(x * weights, axis, keepdims=keepdims) / mass
    return (result, broadcast(mass, result.shape)) if returned else result


@traces(np.var)
def variance(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    deviation = x - mean(x, axis, keepdims=True)
    freedom: float = greatest(size(x, axis) - real(ddof, "ddof"), 0)
    return total(deviation * deviation, axis, keepdims=keepdims) / freedom


@traces(np.std)
def standard_deviation(
    x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    return _root(variance(x, axis, ddof=ddof, keepdims=keepdims), 2)


@traces(np.ptp)
def peak_to_peak(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return maximum(x, axis, keepdims=keepdims) - minimum(x, axis, keepdims=keepdims)


def _root(x: Tensor, degree: float) -> Tensor:
    """Its gradient at zero is zero, as in PyTorch's norms: one blank row must not give NaN."""
    if degree < 0:
        return x ** (1 / degree)
    return where(x == 0, 0, where(x == 0, 1, x) ** (1 / degree))


@traces(np.linalg.norm)
def norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, axes = as_float(x), normalize_axes(axis, x.shape)
    if ord is None or (ord == "fro" and len(axes) == 2):
        result = _vector_norm(x, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _vector_norm(x, ord, axes)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        sums = _vector_norm(x, 1, summed)
        result = _vector_norm(sums, math.copysign(math.inf, ord), compared)
    else:
        raise ArgumentError(
            f"a norm with ord={ord!r} over {len(axes)} axes cannot be traced: one axis takes any "
            "number, and two take 'fro', ±1 or ±inf"
        )
    return result if keepdims else squeeze(result, axes)


def _vector_norm(x: Tensor, degree: float, axis: Axes) -> Tensor:
    if math.isinf(degree):
        return (maximum if degree > 0 else minimum)(abs(x), axis, keepdims=True)
    if degree == 0:
        return as_float(count_nonzero(x, axis, keepdims=True))
    powers = x * x if degree == 2 else abs(x) ** degree
    return _root(total(powers, axis, keepdims=True), degree)
