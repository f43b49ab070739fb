"""Images and sliding windows as kernels see them."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import Builder
from lamina.backends.cpu.codegen.control import loop, when
from lamina.backends.cpu.codegen.language import Index, Pointer, Value, as_value, least, select
from lamina.backends.cpu.kernels.elementwise import loops
from lamina.ir.dtypes import FLOAT
from lamina.ir.primitives.movement import pad
from lamina.ir.primitives.windows import Window, Windows, slid_shape
from lamina.ir.tensor import Shape, Tensor
from lamina.memory import allocate

MOST_UNROLLED = 128  # instructions for a block; more would only lengthen compilation
POINT = (Window(1), Window(1))
Coords = tuple[Index, Index, Index]
"""The image, row and column of an output, or of the first output of a block."""


class Images(NamedTuple):
    """Contiguous [count, height, width, channels]."""

    start: Pointer
    height: Index
    width: Index
    channels: Index

    def pixel(self, image: Index, y: Index, x: Index) -> Index:
        return (image * self.height + y) * self.width + x

    def at(self, image: Index, y: Index, x: Index) -> Pointer:
        return self.start + self.pixel(image, y, x) * self.channels


def images(builder: Builder, array: Strided, channels: int | None = None) -> Images:
    """The kernel argument for `array`. Give `channels` if the kernel needs them compiled in."""
    _, height, width, depth = array.shape
    start = loops.contiguous(builder, array).address
    return Images(start, runtime(height), runtime(width), channels or builder.sized(depth))


def product_shape(windows: Windows, shape: Shape, columns: int) -> Shape:
    """The result's shape. With 1×1 windows the input may have any rank, as in a matmul."""
    return (*shape[:-1], columns) if windows == POINT else slid_shape(windows, shape, columns)


def as_images(builder: Builder, x: Strided, windows: Windows) -> Strided:
    """The left operand of such a product. Rows become images of one pixel."""
    if windows != POINT:
        return x
    return loops.contiguous(builder, x).regrouped((x.size // x.shape[-1], 1, 1, x.shape[-1]))


@functools.lru_cache(64)
def padding(channels: int, fill: float = 0) -> Any:
    """A kernel argument: one pixel of `fill`, which is read in place of any outside an image."""
    pixel = allocate((channels,), FLOAT)
    pixel[:] = fill
    return Strided.of(pixel).address


def within_block(
    block: tuple[int, int], extents: tuple[Index, Index], cost: int
) -> Iterator[tuple[Index, Index]]:
    """The `(y, x)` of a block that exist. A full block is unrolled if `cost` is small."""
    is_cheap = cost * math.prod(block) <= MOST_UNROLLED
    is_whole = as_value(extents[0] * extents[1]).equals(math.prod(block))
    if is_cheap:
        with when(is_whole):
            yield from itertools.product(*map(range, block))
    with when(not is_cheap or ~is_whole):
        for y in loop(0, extents[0]):
            for x in loop(0, extents[1]):
                yield y, x


class Sweep(NamedTuple):
    """Which input cells each output reads along one axis, for a window or for its transpose.

    Outputs come in `phases`: output `position * phases + phase` reads, for each of that phase's
    `taps`, the input `position * pitch + shift`. Only a transposed stride has several phases.
    """

    size: int
    stride: int
    dilation: int
    before: Index
    outputs: Index
    transposed: bool

    @property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    @property
    def pitch(self) -> int:
        return 1 if self.transposed else self.stride

    @property
    def _period(self) -> int:
        return self.phases // math.gcd(self.phases, self.dilation)

    @property
    def slots(self) -> int:
        """The most taps that reach one output."""
        return -(-self.size // self._period)

    def _slot(self, phase: Index, slot: Index) -> tuple[Index, Index]:
        """`(tap, shift)`, where a tap of `size` or more means that this phase has fewer."""
        if not self.transposed:
            return slot, slot * self.dilation - self.before
        reach, tap = as_value(phase + self.before), slot
        if self.phases > 1:
            # The first tap with `tap * dilation ≡ reach` modulo the stride, if there is one.
            common = self.stride // self._period
            first = reach // common * pow(self.dilation // common, -1, self._period) % self._period
            first = select((reach % common).equals(0), first, self.size)
            tap = first + slot * self._period
        return tap, (reach - tap * self.dilation) / self.stride

    def taps(self, phase: Index, unrolled: bool = False) -> Iterator[tuple[Index, Index]]:
        """`(tap, shift)` for the taps that reach outputs of `phase`."""
        for slot in range(self.slots) if unrolled else loop(0, self.slots):
            tap, shift = self._slot(phase, slot)
            with when(self.phases == 1 or tap < self.size):
                yield tap, shift

    def reach(self, output: Index, slot: Index, extent: Index) -> tuple[Index, Index, Value]:
        """The tap in `slot` of `output`, the input cell under it, and whether there is one."""
        tap, shift = self._slot(output % self.phases if self.phases > 1 else 0, slot)
        cell = as_value(output // self.phases * self.pitch + shift)
        if self.phases == 1:
            return tap, cell, cell.within(extent)
        return least(tap, self.size - 1), cell, cell.within(extent) & (tap < self.size)


def window_pixels(
    source: Images, sweeps: Sequence[Sweep], coords: Coords, outside: Pointer
) -> Iterator[tuple[Index, Pointer]]:
    """Each tap of the output at `coords`, and the pixel under it or else `outside`."""
    (rows, columns), (image, top, left) = sweeps, coords
    for i in loop(0, rows.size):
        _, y, down = rows.reach(top, i, source.height)
        for j in loop(0, columns.size):
            _, x, across = columns.reach(left, j, source.width)
            yield i * columns.size + j, select(down & across, source.at(image, y, x), outside)


def sweep(window: Window, outputs: int, transposed: bool) -> Sweep:
    before = runtime(window.before)
    return Sweep(window.size, window.stride, window.dilation, before, runtime(outputs), transposed)


def padded(x: Tensor, windows: Windows) -> tuple[Tensor, Windows]:
    return pad(x, ((0, 0), *[(w.before, w.after) for w in windows], (0, 0))), unpadded(windows)


def unpadded(windows: Windows) -> Windows:
    return windows[0]._replace(before=0, after=0), windows[1]._replace(before=0, after=0)
