"""Resizing, one axis at a time. Which cells each result reads is worked out while tracing."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, ShapeError
from lamina.ir.composites.sequences import widened
from lamina.ir.composites.spatial import Channelled, Sizes, per_axis
from lamina.ir.composites.surrogates import StraightThrough
from lamina.ir.options import real
from lamina.ir.primitives.elementwise import as_float
from lamina.ir.primitives.indexing import Gather
from lamina.ir.primitives.leaves import Iota, as_tensor
from lamina.ir.tensor import Shape, Tensor

MODES = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
"""The numbers of spatial axes that each mode takes."""
SMALL_IMAGE = 128
"""The output height plus width up to which PyTorch uses another kernel for "nearest"."""
LONG_ROW = 8
"""So many adjacent elements fill a vector well enough to be moved as a row."""


def _picked(x: Tensor, axis: int, cells: np.ndarray) -> Tensor:
    """`x.take(cells, axis)`. That would transpose `x`, which long rows make needless."""
    outer, extent, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if math.prod(inner) < LONG_ROW:
        return x.take(cells, axis)
    rows = Iota((*outer, *[1] * cells.ndim))() * extent + cells
    picked: Tensor = Gather()(x.reshape(math.prod(outer) * extent, *inner), rows)
    return picked


def nearest(x: Tensor, axis: int, cells: np.ndarray) -> Tensor:
    """The given `cells` along `axis`, kept within it. An even repetition needs no gather."""
    extent = x.shape[axis]
    cells, times = cells.clip(0, extent - 1).astype(np.int64), len(cells) // extent
    is_repeat = np.array_equal(cells, np.arange(extent).repeat(times))
    return x.repeat(times, axis) if is_repeat else _picked(x, axis, cells)


@dataclass(frozen=True)
class Interpolation:
    """Linear interpolation, or with a `cubic` coefficient Keys's cubic convolution."""

    cubic: float | None = None
    squeeze: float = 1.0
    """Below 1, it widens the kernel, which prevents aliasing when an axis shrinks."""
    exclude_outside: bool = False
    """Whether taps past the edge are dropped. Otherwise they read the last cell."""

    @property
    def reach(self) -> int:
        """The taps on each side of a coordinate."""
        return math.ceil((1 if self.cubic is None else 2) / self.squeeze)

    def _kernel(self, distance: np.ndarray) -> Any:
        if (a := self.cubic) is None:
            return np.maximum(1 - distance, 0)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = ((distance - 5) * distance + 8) * distance * a - 4 * a
        return np.select([distance <= 1, distance < 2], [near, far])

    def __call__(self, x: Tensor, axis: int, coordinates: np.ndarray, *, unroll: bool) -> Tensor:
        """`x` at `coordinates` along `axis`, with a gather for each tap if `unroll`."""
        offsets = np.arange(1 - self.reach, self.reach + 1)[:, None]
        cells = np.floor(coordinates).astype(np.int64) + offsets
        inside = cells.clip(0, x.shape[axis] - 1)
        weights = self._kernel(abs(cells - coordinates) * self.squeeze)
        weights *= (cells == inside) | (not self.exclude_outside)
        totals = weights.sum(0)
        shares = weights / np.where(totals == 0, 1, totals)

        def weighted(cells: np.ndarray, shares: np.ndarray) -> Tensor:
            factors = widened(as_tensor(shares), cells.ndim + x.ndim - 1 - axis)
            return _picked(as_float(x), axis, cells) * factors

        if unroll:
            return functools.reduce(Tensor.__add__, map(weighted, inside, shares))
        return weighted(inside, shares).sum(axis)


@dataclass(frozen=True, kw_only=True)
class Resize(Channelled):
    """PyTorch's `interpolate`, on a batch with one to three spatial axes."""

    size: Sizes | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool = False
    recompute_scale_factor: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.mode, str) or self.mode not in MODES:
            raise ArgumentError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        if (self.size is None) == (self.scale_factor is None):
            raise ArgumentError("give either size or scale_factor")
        if self.align_corners and self.mode.startswith("nearest"):
            raise ArgumentError(f"align_corners has no meaning with mode {self.mode!r}")
        if self.size is not None:
            per_axis(self.size, len(self.size) if isinstance(self.size, tuple) else 1, "size")
        elif any(real(factor, "scale_factor") <= 0 for factor in self.factors(1)):
            raise ArgumentError(f"scale_factor must be above 0, not {self.scale_factor}")

    def factors(self, dimensions: int) -> tuple[Any, ...]:
        given = self.scale_factor
        return given if isinstance(given, tuple) else (given,) * dimensions

    def channel_axis(self, x: Tensor) -> int:
        if x.ndim - 2 not in MODES[self.mode]:
            raise ShapeError(
                f"mode {self.mode!r} takes a batch axis, channels and "
                f"{' or '.join(map(str, MODES[self.mode]))} spatial axes, but got shape {x.shape}"
            )
        return 1 if self.data_format == "NCHW" else x.ndim - 1

    def _scales(self, extents: Shape) -> tuple[Shape, list[float]]:
        """The new extents, and for each axis how many old cells a new one covers."""
        factors = self.factors(len(extents))
        if self.size is not None:
            sizes = per_axis(self.size, len(extents), "size")
        elif len(factors) == len(extents):
            sizes = tuple(int(n * factor) for n, factor in zip(extents, factors, strict=True))
        else:
            raise ShapeError(f"scale_factor {factors} does not fit the extents {extents}")
        if min(*extents, *sizes) < 1:
            raise ShapeError(f"the extents {extents} cannot be resized to {sizes}")
        if self.size is not None or self.recompute_scale_factor:
            return sizes, [n / size for n, size in zip(extents, sizes, strict=True)]
        return sizes, [1 / factor for factor in factors]

    def expand(self, x: Tensor) -> Any:
        channels = self.channel_axis(x)
        if self.data_format == "NCHW" and x.shape[1] >= LONG_ROW:
            # Whole pixels then move, and the transpositions cancel with those of convolutions.
            y = replace(self, data_format="NHWC").expand(x.transpose(0, *range(2, x.ndim), 1))
            return y.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
        axes = [axis for axis in range(1, x.ndim) if axis != channels]
        sizes, ratios = self._scales(tuple(x.shape[axis] for axis in axes))

        def resized(*even: int) -> Tensor:
            """An extent that grows by a factor in `even` ignores the factor that was given."""
            y = x
            steps = list(zip(axes, sizes, ratios, strict=True))
            # The inner axes go first, so that the largest tensor moves in the longest rows.
            for axis, size, ratio in reversed(steps):
                extent = x.shape[axis]
                y = self._along(y, axis, size, extent / size if size / extent in even else ratio)
            return y

        # PyTorch's kernels differ in which factors they ignore, and from their own gradients.
        if self.mode == "nearest":
            is_small = len(axes) == 2 and sum(sizes) <= SMALL_IMAGE
            is_exact = all(
                size / x.shape[axis] not in (1, 2) or ratio == x.shape[axis] / size
                for axis, size, ratio in zip(axes, sizes, ratios, strict=True)
            )
            y = resized(1, 2)
            return y if is_small or is_exact else StraightThrough()(resized(), y)
        y = resized(1) if self.mode.endswith("linear") else resized()
        return StraightThrough()(y, x) if self.mode == "bicubic" and y.shape == x.shape else y

    def _along(self, x: Tensor, axis: int, size: int, ratio: float) -> Tensor:
        step = np.float32(ratio)  # rounded as in PyTorch, since the last bit may pick the cell
        if self.mode.startswith("nearest"):
            offset = 0.5 if self.mode == "nearest-exact" else 0
            return nearest(x, axis, (np.arange(size, dtype=np.float32) + offset) * step)
        centres = (np.arange(size) + 0.5) * step - 0.5
        coordinates = np.linspace(0, x.shape[axis] - 1, size) if self.align_corners else centres
        interpolation = Interpolation(-0.75 if self.mode == "bicubic" else None)
        return interpolation(x, axis, coordinates, unroll=True)
