"""The geometry that convolution and pooling share. Images are [batch, height, width, channels]."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.ir.extents import greatest, least
from lamina.ir.tensor import Shape
from lamina.rounding import round_up


class Window(NamedTuple):
    """How a window slides along one axis, with `before` and `after` cells of padding."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, extent: int) -> int:
        """How many windows fit along an input of `extent` cells."""
        return (self.before + extent + self.after - self.span) // self.stride + 1

    def same_padding(self, extent: int) -> int:
        """How many cells, on both sides together, give one output for each stride."""
        cells: int = greatest(0, round_up(extent, self.stride) - self.stride + self.span - extent)
        return cells

    def rounded_up(self) -> "Window":
        """With room for a last window that overhangs, unless it would start in the padding."""
        room = least(self.after + self.stride - 1, self.span - 1)
        return self._replace(after=greatest(self.after, room))

    def cells(self, tap: int, positions: int) -> slice:
        """The cells of the padded axis that pass under one tap."""
        start = tap * self.dilation
        return slice(start, start + (positions - 1) * self.stride + 1, self.stride)


Windows = tuple[Window, Window]

MOST_TAPS = 2**31 - 1
"""Kernels number them in 32 bits."""


def slid_shape(windows: Windows, shape: Shape, channels: int) -> Shape:
    """The shape that sliding `windows` over images of `shape` gives."""
    if windows[0].size * windows[1].size > MOST_TAPS:
        sizes = (windows[0].size, windows[1].size)
        raise ShapeError(f"a window of {sizes} has more than {MOST_TAPS:,} cells")
    height, width = windows[0].positions(shape[1]), windows[1].positions(shape[2])
    if height < 1 or width < 1:
        spans = (windows[0].span, windows[1].span)
        raise ShapeError(f"a window of {spans} does not fit in an image of {shape[1:3]}")
    return (shape[0], height, width, channels)


def padded(images: np.ndarray, windows: Windows, fill: float = 0) -> np.ndarray:
    widths = [(0, 0), *[(window.before, window.after) for window in windows], (0, 0)]
    return np.pad(images, widths, constant_values=fill)


def taps(images: np.ndarray, windows: Windows) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """For each tap, a view of what it sees of padded `images` at every window position."""
    rows, columns = (window._replace(before=0, after=0) for window in windows)
    height, width = rows.positions(images.shape[1]), columns.positions(images.shape[2])
    for i, j in itertools.product(range(rows.size), range(columns.size)):
        yield (i, j), images[:, rows.cells(i, height), columns.cells(j, width)]


def spread(shares: Iterator[np.ndarray], windows: Windows, shape: Shape) -> np.ndarray:
    """The adjoint of `taps`: images of `shape`, with each tap's share added where it looked."""
    total = padded(np.zeros(shape), windows)
    for (_, seen), share in zip(taps(total, windows), shares, strict=True):
        seen += share
    top, left = windows[0].before, windows[1].before
    return total[:, top : top + shape[1], left : left + shape[2]]
