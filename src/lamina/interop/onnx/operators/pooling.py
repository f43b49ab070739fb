"""Pooling, whose padding may be more uneven than our layers' options can say."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from lamina.errors import ShapeError
from lamina.interop.onnx.limits import affordable
from lamina.interop.onnx.operators.convolution import (
    AutoPad,
    auto_padded,
    declared_windows,
    padding_option,
    steps,
)
from lamina.interop.onnx.patterns import Mean
from lamina.interop.onnx.program import Operation
from lamina.interop.onnx.rules import rule
from lamina.ir import dtypes
from lamina.ir.composites import pooling
from lamina.ir.composites.sequences import widened
from lamina.ir.composites.spatial import SpatialAveragePooling, SpatialMaxPooling
from lamina.ir.functions.logic import isnan
from lamina.ir.functions.reductions import first_true
from lamina.ir.functions.shapes import moveaxis
from lamina.ir.functions.subscripts import take, take_along_axis
from lamina.ir.options import whole
from lamina.ir.primitives.elementwise import cast, where
from lamina.ir.primitives.leaves import Iota
from lamina.ir.primitives.movement import broadcast
from lamina.ir.primitives.windows import Window
from lamina.ir.tensor import Tensor


class _Geometry:
    def __init__(self, x: Tensor, auto_pad: AutoPad, ceil_mode: int = 0, **declared: Any) -> None:
        self.extents = x.shape[2:]
        self.padded = auto_padded(declared_windows(x, **declared), self.extents, auto_pad)
        if any(w.before >= w.span or w.after >= w.span for w in self.padded):
            raise ShapeError("the padding leaves windows that see no cell")
        self.rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
        self.windows = self.padded
        if self.rounds_up:
            self.windows = list(map(Window.rounded_up, self.padded))

    def layer_options(self) -> dict[str, Any] | None:
        """The options under which our own pooling layers do the same, if there are any."""
        if len(self.padded) != 2 or any(
            w.dilation > 1 or w.before > w.size // 2 for w in self.padded
        ):
            return None
        padding = padding_option(self.padded, self.extents)
        if padding is None or (padding == "same" and self.rounds_up):
            return None
        options = {"padding": padding, "ceil_mode": self.rounds_up, **steps(self.padded)}
        return {"window": tuple(window.size for window in self.padded), **options}

    def pooled(self, x: Tensor, pool: Callable[[Tensor, Sequence[Window]], Tensor]) -> Tensor:
        return moveaxis(pool(moveaxis(cast(x, dtypes.FLOAT), 1, -1), self.windows), -1, 1)


@rule("MaxPool")
def max_pool(
    x: Tensor, *, auto_pad: AutoPad, storage_order: Literal[0, 1] = 0, outputs: int, **declared: Any
) -> Any:
    geometry = _Geometry(x, auto_pad, **declared)
    if x.dtype == dtypes.DOUBLE:  # the pooling kernels would narrow it
        taps = _Taps(x, geometry.windows)
        y = where(taps.real, taps.seen, -math.inf).max(2).reshape(taps.shape)
    elif options := geometry.layer_options():
        y = SpatialMaxPooling(**options)(x)
    else:
        y = geometry.pooled(x, pooling.max_pool)
    return y if outputs == 1 else (y, _Taps(x, geometry.windows).places(y, storage_order))


class _Taps:
    """Every window's cells, gathered: `seen` is [planes, windows, taps], and `real` no padding."""

    def __init__(self, x: Tensor, windows: Sequence[Window]) -> None:
        rank, self._extents = len(windows), x.shape[2:]
        self.shape = (*x.shape[:2], *map(Window.positions, windows, self._extents))
        grid = self._grid = affordable((*self.shape, *(window.size for window in windows)))[2:]
        self._cells = [  # along each axis, the cell under each tap of each window
            widened(Iota((grid[axis],))(), 2 * rank - axis) * window.stride
            + widened(Iota((window.size,))(), rank - axis) * window.dilation
            - window.before
            for axis, window in enumerate(windows)
        ]
        pairs = zip(self._cells, self._extents, strict=True)
        inside = ((cell >= 0) & (cell < extent) for cell, extent in pairs)
        self.real = self._by_window(functools.reduce(Tensor.__and__, inside))
        planes = x.reshape(math.prod(x.shape[:2]), math.prod(self._extents))
        self.seen = take(planes, where(self.real, self._flat(column_major=False), 0), 1)

    def _by_window(self, table: Tensor) -> Tensor:
        grid, rank = self._grid, len(self._cells)
        return broadcast(table, grid).reshape(math.prod(grid[:rank]), math.prod(grid[rank:]))

    def _flat(self, column_major: int) -> Tensor:
        step = -1 if column_major else 1
        cells, shape = self._cells[::step], self._extents[::step]
        terms = (cell * math.prod(shape[axis + 1 :]) for axis, cell in enumerate(cells))
        return self._by_window(functools.reduce(Tensor.__add__, terms))

    def places(self, maxima: Tensor, column_major: int) -> Any:
        """Where in the flattened input each maximum lies."""
        seen = self.seen
        is_maximum = (seen == maxima.reshape(*seen.shape[:2], 1)) | isnan(seen)
        tap = first_true(self.real & is_maximum, 2, True)
        within = take_along_axis(broadcast(self._flat(column_major), seen.shape), tap, 2)
        return (within + Iota((seen.shape[0], 1, 1))() * math.prod(self._extents)).reshape(
            self.shape
        )


def _disputed_divisor(operation: Operation) -> str | None:
    """With dilation, ONNX's tests count ceil mode's overhang and ONNX Runtime does not."""
    options = operation.attributes
    is_dilated = max(options.get("dilations", ()), default=1) > 1
    if is_dilated and options.get("ceil_mode") and options["count_include_pad"]:
        return "runtimes disagree on the divisor for dilations with ceil_mode and count_include_pad"
    return None


@rule("AveragePool", objection=_disputed_divisor)
def average_pool(x: Tensor, *, auto_pad: AutoPad, count_include_pad: int, **declared: Any) -> Any:
    geometry = _Geometry(x, auto_pad, **declared)
    if options := geometry.layer_options():
        return SpatialAveragePooling(**options, count_include_pad=bool(count_include_pad))(x)
    sums = geometry.pooled(x, pooling.sum_pool)
    positions = affordable(sums.shape)[2:]
    counts = pooling.divisors(geometry.padded, geometry.extents, positions, bool(count_include_pad))
    return sums / counts


@rule("LpPool")
def lp_pool(x: Tensor, *, auto_pad: AutoPad, p: int, **declared: Any) -> Tensor:
    powers = abs(x) ** whole(p, "p")
    return _Geometry(x, auto_pad, **declared).pooled(powers, pooling.sum_pool) ** (1 / p)


def _spatial_axes(x: Tensor) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ShapeError(f"shape {x.shape} lacks the axes for a batch and for channels")
    return tuple(range(2, x.ndim))


@rule("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Any:
    return SpatialAveragePooling(None)(x) if x.ndim == 4 else Mean(_spatial_axes(x))(x)


@rule("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(_spatial_axes(x), keepdims=True)


@rule("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return (abs(x) ** whole(p, "p")).sum(_spatial_axes(x), keepdims=True) ** (1 / p)
