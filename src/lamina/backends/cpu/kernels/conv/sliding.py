"""Sliding a window over images a block of outputs at a time, so that each input is read once."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import Builder, item_count
from lamina.backends.cpu.codegen.control import counting, loop
from lamina.backends.cpu.codegen.language import (
    Index,
    Pointer,
    Value,
    as_value,
    greatest,
    least,
    select,
)
from lamina.backends.cpu.kernels.geometry import Coords, Images, Sweep, images, padding, sweep
from lamina.ir import extents
from lamina.ir.primitives.windows import Windows
from lamina.ir.tensor import Shape
from lamina.rounding import divide_up, round_up

MOST_UNROLLED = 300
"""The most instructions that a block's taps are unrolled into. Larger windows get a loop."""
MOST_ITEMS, LEAST_PIXELS = 128, 16  # each item has partial results, and needs two full blocks
PREFETCH_DISTANCE = 512
"""The least distance of a prefetch, in elements."""


class Cell(NamedTuple):
    """An input pixel under a block. Outside the image, `start` is a pixel of padding."""

    start: Pointer
    offset: Index
    """Where it lies in the image, or 0."""
    uses: list[tuple[int, Index]]
    """Each output of the block that reads it, and through which tap."""
    is_new: bool = False
    """Whether no block before this one has read it."""


Cells: TypeAlias = Callable[[], Iterator[Cell]]


class Line(NamedTuple):
    """A row or column of cells."""

    position: Index
    inside: Value
    uses: Sequence[tuple[int, Index]]
    is_new: bool


class Side(NamedTuple):
    """One axis of a block of `length` outputs. `lead` is the padding before, modulo the phases."""

    sweep: Sweep
    length: int
    lead: int
    is_unrolled: bool
    """If not, there is one output, with a loop over its taps."""

    @property
    def advance(self) -> int:
        """The distance to the next block, in input pixels."""
        return self.length * self.sweep.pitch // self.sweep.phases

    def lines(self, first: Index, extent: Index) -> Iterator[Line]:
        """The rows or columns under the block that begins with output `first`."""
        if not self.is_unrolled:
            for slot in loop(0, self.sweep.slots):
                tap, position, inside = self.sweep.reach(first, slot, extent)
                yield Line(position, inside, [(0, tap)], False)
            return
        axis, readers = self.sweep, dict[int, list[tuple[int, int]]]()
        sign = -1 if axis.transposed else 1
        for output, tap in itertools.product(range(self.length), range(axis.size)):
            reach = output * axis.pitch + self.lead + sign * tap * axis.dilation
            if reach % axis.phases == 0:
                readers.setdefault(reach // axis.phases, []).append((output, tap))
        origin = as_value(first * axis.pitch - sign * axis.before - self.lead) / axis.phases
        for shift in sorted(readers):
            position, is_new = origin + shift, shift + self.advance not in readers
            yield Line(position, position.within(extent), readers[shift], is_new)


class Sliding(NamedTuple):
    """Images, and a grid of blocks over the outputs."""

    source: Images
    padding: Pointer
    rows: Side
    columns: Side
    blocks: Index
    per_item: Index

    @property
    def block(self) -> tuple[int, int]:
        return self.rows.length, self.columns.length

    @property
    def taps(self) -> int:
        return self.rows.sweep.size * self.columns.sweep.size

    def singly(self) -> "Sliding":
        """With blocks of one output."""
        return self._replace(
            rows=self.rows._replace(length=1), columns=self.columns._replace(length=1)
        )

    def each_coords(self, item: Value) -> Iterator[tuple[Coords, tuple[Index, Index]]]:
        """Where each of the item's blocks starts, and how many of its rows and columns exist."""
        rows, columns = self.rows, self.columns
        grid = [divide_up(side.sweep.outputs, side.length) for side in (rows, columns)]
        end = least((item + 1) * self.per_item, self.blocks)
        for _, (image, y, x) in counting(item * self.per_item, end, [0, *grid]):
            top, left = y * rows.length, x * columns.length
            height = least(rows.length, rows.sweep.outputs - top)
            yield (image, top, left), (height, least(columns.length, columns.sweep.outputs - left))

    def pixel(self, coords: Coords, y: Index = 0, x: Index = 0) -> Index:
        """The number of an output."""
        image, top, left = coords
        return (image * self.rows.sweep.outputs + top + y) * self.columns.sweep.outputs + left + x

    def cells(self, coords: Coords) -> Cells:
        """The loop over a block's cells, by rising tap. Their addresses serve all channels."""
        source, (image, top, left) = self.source, coords
        rows, columns = self.rows, self.columns
        tap = functools.cache(lambda i, j: i * columns.sweep.size + j)
        listed = columns.is_unrolled and list(columns.lines(left, source.width))

        def each() -> Iterator[Cell]:
            for row in rows.lines(top, source.height):
                line = source.pixel(image, row.position, 0) * source.channels
                for column in listed or columns.lines(left, source.width):
                    inside = row.inside & column.inside
                    offset = line + column.position * source.channels
                    pairs = itertools.product(row.uses, column.uses)
                    yield Cell(
                        select(inside, source.start + offset, self.padding),
                        select(inside, offset, 0),
                        [(y * columns.length + x, tap(i, j)) for (y, i), (x, j) in pairs],
                        row.is_new and column.is_new,
                    )

        return list(each()).__iter__ if rows.is_unrolled else each

    def first_real_tap(self, coords: Coords, y: int, x: int) -> Index:
        """The first tap of an output that does not lie on padding."""
        pairs = (self.rows.sweep, coords[1] + y), (self.columns.sweep, coords[2] + x)
        i, j = (divide_up(greatest(s.before - at * s.stride, 0), s.dilation) for s, at in pairs)
        tap: Index = i * self.columns.sweep.size + j
        return tap

    def prefetch(self, cell: Cell, channel: Index) -> None:
        if cell.is_new:
            distance = greatest(self.columns.advance * self.source.channels, PREFETCH_DISTANCE)
            (cell.start + channel + distance).prefetch(1)


def sliding(
    builder: Builder,
    x: Strided,
    windows: Windows,
    outputs: Shape,
    transposed: bool,
    items: int,
    fill: float = 0,
    most_outputs: int = 8,
    work: int = 1,
) -> Sliding:
    """The kernel argument for `outputs` of [count, height, width], in as many `items`.

    Each pair of an output and a tap takes `work` instructions.
    """
    sweeps = [sweep(*pair, transposed) for pair in zip(windows, outputs[1:], strict=True)]
    tall = 2 if windows[0].span > windows[0].stride else 1  # rows that overlap share their cells

    def side(axis: int, count: int) -> Side:
        phases = sweeps[axis].phases
        return Side(
            sweeps[axis], round_up(count, phases) or 1, windows[axis].before % phases, count > 0
        )

    def fits(pair: tuple[Side, Side]) -> bool:
        uses = math.prod(s.length * s.sweep.size / s.sweep.phases for s in pair if s.is_unrolled)
        return uses * work <= MOST_UNROLLED and pair[0].length * pair[1].length <= most_outputs

    blocks = (tall, 4), (1, 4), (0, 8), (0, 4)  # 0 stands for a loop
    choices = ((side(0, height), side(1, width)) for height, width in blocks)
    rows, columns = next(filter(fits, choices), (side(0, 0), side(1, 0)))
    total = outputs[0] * divide_up(outputs[1], rows.length) * divide_up(outputs[2], columns.length)
    source, numbers = images(builder, x), (runtime(total), runtime(divide_up(total, items)))
    return Sliding(source, padding(x.shape[3], fill), rows, columns, *numbers)


def sliding_items(cycles: float, pixels: int) -> int:
    return item_count(cycles, extents.least(MOST_ITEMS, pixels // LEAST_PIXELS))
