"""`F.interpolate`, one axis at a time."""

import functools
from typing import Any

import numpy as np

from lamina.interop.torch.rules.table import rule
from lamina.ir.composites.surrogates import StraightThrough
from lamina.ir.tensor import Tensor

_Axes = list[tuple[int, int, np.float32]]


def _axes(x: Tensor, sizes: Any, factors: Any) -> _Axes:
    """Each spatial axis with its new extent, and the old cells that a new one covers.

    That ratio is rounded as in PyTorch, because it decides between neighbours.
    """
    extents = x.shape[2:]
    if sizes:
        ratios = [extent / size for extent, size in zip(extents, sizes, strict=True)]
    else:
        sizes = [int(extent * factor) for extent, factor in zip(extents, factors, strict=True)]
        ratios = [1 / factor for factor in factors]
    return list(zip(range(2, x.ndim), sizes, map(np.float32, ratios), strict=True))


def _picked(offset: float, x: Tensor, axes: _Axes) -> Tensor:
    for axis, size, ratio in axes:
        extent = x.shape[axis]
        sources = ((np.arange(size, dtype=np.float32) + offset) * ratio).astype(int)
        count = max(size // extent, 1)
        repeats = np.array_equal(sources, np.arange(extent).repeat(count))
        x = x.repeat(count, axis) if repeats else x.take(sources.clip(max=extent - 1), axis)
    return x


def _ignoring_factors(x: Tensor, axes: _Axes, multiples: tuple[int, ...]) -> _Axes:
    """`axes`, where an extent that grows by one of `multiples` does so evenly."""
    return [
        (axis, size, np.float32(extent / size) if size / extent in multiples else ratio)
        for (axis, size, ratio), extent in zip(axes, x.shape[2:], strict=True)
    ]


def _nearest(x: Tensor, sizes: Any, factors: Any) -> Any:
    """PyTorch ignores the factor of an extent that stays or doubles, but only in its kernel for
    small images and in its gradients."""
    axes = _axes(x, sizes, factors)
    even = _ignoring_factors(x, axes, (1, 2))
    y = _picked(0, x, even)
    is_small_image = x.ndim == 4 and sum(y.shape[2:]) <= 128
    return y if is_small_image or even == axes else StraightThrough()(_picked(0, x, axes), y)


def _nearest_exact(x: Tensor, sizes: Any, factors: Any) -> Tensor:
    return _picked(0.5, x, _axes(x, sizes, factors))


def _linear(distance: np.ndarray) -> Any:
    return 1 - distance


def _cubic(distance: np.ndarray) -> Any:
    """Keys's kernel, with a = -0.75."""
    near, far = (
        np.polyval([1.25, -2.25, 0, 1], distance),
        np.polyval([-0.75, 3.75, -6, 3], distance),
    )
    return np.where(distance <= 1, near, far)


def _blended(kernel: Any, reach: int, x: Tensor, axes: _Axes, corners: bool) -> Tensor:
    for axis, size, ratio in axes:
        last = x.shape[axis] - 1
        centres = np.linspace(0, last, size) if corners else (np.arange(size) + 0.5) * ratio - 0.5
        trailing = (1,) * (x.ndim - 1 - axis)
        terms = []
        for tap in range(1 - reach, 1 + reach):
            cells = np.floor(centres).astype(int) + tap
            weights = kernel(abs(cells - centres)).reshape(size, *trailing)
            terms.append(x.take(cells.clip(0, last), axis) * weights)
        x = functools.reduce(Tensor.__add__, terms)
    return x


@rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
def _multilinear(x: Tensor, sizes: Any, corners: bool, factors: Any) -> Tensor:
    return _blended(_linear, 1, x, _ignoring_factors(x, _axes(x, sizes, factors), (1,)), corners)


@rule("upsample_bicubic2d.vec")
def _bicubic(x: Tensor, sizes: Any, corners: bool, factors: Any) -> Any:
    """Where the shape stays, PyTorch's gradient is a copy, whatever the factors."""
    y = _blended(_cubic, 2, x, _axes(x, sizes, factors), corners)
    return StraightThrough()(y, x) if y.shape == x.shape else y


for _rank in (1, 2, 3):
    rule(f"upsample_nearest{_rank}d.vec")(_nearest)
    rule(f"_upsample_nearest_exact{_rank}d.vec")(_nearest_exact)
