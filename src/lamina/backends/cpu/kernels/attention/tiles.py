"""Packing queries, keys and values, and the two kinds of product on them."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import SCRATCH_BYTES, Builder, scratch
from lamina.backends.cpu.codegen.control import Variable, dot, loop, vectors, when
from lamina.backends.cpu.codegen.language import (
    Index,
    Pointer,
    Value,
    as_value,
    emitting,
    fma,
    mask,
    select,
    transposed,
    vector_lanes,
    zeros,
)
from lamina.backends.cpu.kernels.elementwise import loops
from lamina.backends.cpu.kernels.gemm.tile import (
    MOST_ROWS,
    Tile,
    fitting_heights,
    panel_vectors,
    strided_rows,
    tallest_tile,
)
from lamina.ir.dtypes import FLOAT, DType
from lamina.rounding import divide_up, round_up

CHUNK = 128
"""This many queries share the packing of a block."""
BLOCK = 96
"""A multiple of every target's lanes and of the height of its tiles."""
PANEL_VECTORS = 2

RowAt = Callable[[Index], Pointer]


class Sequences(NamedTuple):
    """An array of [batch, length, heads, ...] whose last axis is contiguous."""

    start: Pointer
    strides: tuple[Index, ...]

    @staticmethod
    def of(builder: Builder, array: Strided) -> "Sequences":
        """An array with fewer axes is the same for all heads."""
        is_scattered = len(array.shape) == 4 and array.shape[3] != 1 and array.strides[3] != 1
        if array.buffer is None or is_scattered:
            array = loops.copied(builder, array)
        strides = (*array.broadcast(array.shape).strides, 0, 0, 0)[:3]
        return Sequences(array.address, tuple(map(runtime, strides)))

    def rows(self, sample: Index, head: Index) -> RowAt:
        first = self.start + dot((sample, head), self.strides[::2])
        return lambda position: first + position * self.strides[1]


class Panel(NamedTuple):
    """`queries` of a chunk from the place `top` on, and `keys` of a block from `first` on."""

    top: Index
    queries: Index
    first: Index
    keys: Index


class Memory:
    """Hands out the running thread's working memory."""

    def __init__(self) -> None:
        self._used = 0

    def take(self, count: int, dtype: DType = FLOAT) -> Pointer:
        start = (scratch() + self._used).view(dtype)
        self._used += round_up(count * dtype.itemsize, 64) // FLOAT.itemsize
        assert self._used * FLOAT.itemsize <= SCRATCH_BYTES
        return start


def panel_width() -> int:
    return PANEL_VECTORS * vector_lanes()


class Rows:
    """Packed rows of `size` elements, each padded with zeros to whole vectors."""

    def __init__(self, memory: Memory, count: int, size: int) -> None:
        self.size, self.pitch = size, round_up(size, vector_lanes())
        self.start = memory.take((count + MOST_ROWS) * self.pitch)  # a tile may read spare rows

    def __getitem__(self, row: Index) -> Pointer:
        return self.start + row * self.pitch

    def put(self, row: Index, source: Pointer) -> None:
        for at, count in spans(self.size):
            (self[row] + at).store((source + at).load(count))


class Columns:
    """A chunk's rows of `size` elements, transposed: [panels, size, queries of a panel].

    If a head has so few `queries` that they would leave most lanes empty, as in decoding, they
    are also kept as rows. That depends on the shape alone, so both passes round alike.
    """

    def __init__(self, memory: Memory, size: int, queries: Index) -> None:
        self.size, self._depth = size, round_up(size, vector_lanes())
        self._start = memory.take(CHUNK * self._depth)
        self._most_rows = min(4, vector_lanes() // 2)
        self._rows = Rows(memory, self._most_rows, size)
        self._are_few = as_value(queries) <= self._most_rows

    def __getitem__(self, query: Index) -> Pointer:
        lane = query % panel_width()
        return self._start + (query - lane) * self._depth + lane

    def put(self, query: Index, row_at: RowAt) -> None:
        """Pack the vector of queries that begins with `query`."""
        transpose_rows(lambda lane: row_at(query + lane), self.size, self[query])
        with when(self._are_few):
            for row in loop(0, self._most_rows):
                self._rows.put(row, row_at(row))

    def multiply(self, panel: Panel, keys: Rows, sink: Pointer) -> None:
        """`sink[key][query]` is the dot product of each key and each query of `panel`."""
        pitch, needed = panel_width(), as_value(divide_up(panel.queries, vector_lanes()))
        left = Scalars(keys[panel.first], keys.pitch, 1)
        for width in range(1, PANEL_VECTORS + 1):
            with when(needed.equals(width) & ~self._are_few):
                for top, tile in _tiles(left, panel.keys, self.size, self[panel.top], pitch, width):
                    tile.store(sink + top * pitch, pitch)
        with when(self._are_few):
            for query in loop(0, panel.queries):
                earlier = mask(query)  # later lanes repeat this query, as spare ones must
                for key in loop(0, panel.keys):
                    terms = products(keys[panel.first + key], self._rows[query], keys.pitch)
                    at = sink + key * pitch
                    at.store(select(earlier, at.load(), lane_sum(terms)))

    def dot(self, other: "Columns", query: Index) -> Any:
        """The dot product with `other`, for each lane of a vector of queries."""
        total, mine, theirs = Variable(zeros()), self[query], other[query]
        for at in loop(0, self.size * panel_width(), panel_width()):
            total.value = fma((mine + at).load(), (theirs + at).load(), total.value)
        return total.value


def spans(size: int) -> Iterator[tuple[Index, int]]:
    """`vectors`, without a loop if there are few."""
    lanes = vector_lanes()
    if size > MOST_ROWS * lanes:
        yield from vectors(size)
    else:
        yield from ((at, min(lanes, size - at)) for at in range(0, size, lanes))


def products(a: Pointer, b: Pointer, size: int) -> Any:
    """A vector whose lanes add up to the dot product of two rows."""
    total = Variable(zeros())
    for at, count in spans(size):
        total.value = fma((a + at).load(count), (b + at).load(count), total.value)
    return total.value


def lane_sum(vector: Value) -> Value:
    return vector.folded(Value.__add__)


def clear(row: Pointer, size: int) -> None:
    for at, count in spans(size):
        (row + at).store(zeros(), count)


def transpose_rows(row_at: RowAt, size: Index, sink: Pointer) -> None:
    """Write a vector's worth of rows, as floats, to the columns of a panel."""
    rows = [row_at(lane) for lane in range(vector_lanes())]
    for at, count in vectors(size):
        square = transposed([(row + at).load(count).astype(FLOAT) for row in rows])
        for offset, column in enumerate(square):
            (sink + at * panel_width() + offset * panel_width()).store(column)


class Scalars(NamedTuple):
    """The left operand of a product: its strides from row to row, and along the depth."""

    start: Pointer
    row: int
    step: int


def _tiles(
    left: Scalars, rows: Index, depth: Index, right: Pointer, pitch: int, width: int
) -> Iterator[tuple[Index, Tile]]:
    """The first row and the sums of each tile of a product that is `width` vectors wide."""
    shape = tallest_tile(emitting.get().target, width)
    for top in loop(0, rows, shape.rows):
        first = left.start + top * left.row
        for fitted in fitting_heights(shape, rows - top):
            tile, starts = Tile(fitted), [first + row * left.row for row in range(fitted.rows)]
            tile.accumulate(depth, strided_rows(starts, left.step), right, pitch)
            yield top, tile


def score_tile(memory: Memory) -> Pointer:
    return memory.take((BLOCK + MOST_ROWS) * panel_width())


def add_weighted_rows(
    sink: RowAt,
    count: Index,
    weights: Scalars,
    right: Rows,
    first: Index,
    depth: Index,
    decays: Pointer | None = None,
) -> None:
    """Add `weights @ right[first : first + depth]` to `count` rows, times their `decays`."""
    lanes = vector_lanes()
    columns = panel_vectors(emitting.get().target, right.size, BLOCK) * lanes

    def add(start: Index, size: int) -> None:
        across = right[first] + start
        for top, tile in _tiles(weights, count, depth, across, right.pitch, divide_up(size, lanes)):
            for row, sums in itertools.groupby(list(tile), operator.itemgetter(0)):
                # The tile is the shortest that covers the rows, so only its second half is spare.
                with when(2 * row < tile.shape.rows or top + row < count):
                    at = sink(top + row) + start
                    decay = None if decays is None else decays[top + row]
                    for _, column, total in sums:
                        old = (at + column).load(used := min(lanes, size - column))
                        new = old + total if decay is None else fma(old, decay, total)
                        (at + column).store(new, used)

    whole = right.size // columns * columns
    for start in loop(0, whole, columns):
        add(start, columns)
    if whole < right.size:
        add(whole, right.size - whole)
