"""The gradient towards the weights: `Gᵀ (Σ V ⊙ A dy Aᵀ) G`, summed over tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import Builder, scratch
from lamina.backends.cpu.codegen.control import (
    Variable,
    counting,
    loop,
    tail_of,
    unravel,
    vectors,
    when,
)
from lamina.backends.cpu.codegen.language import (
    Index,
    Pointer,
    Value,
    fma,
    least,
    literal,
    select,
    vector_lanes,
    zeros,
)
from lamina.backends.cpu.kernels.conv.winograd import stages
from lamina.backends.cpu.kernels.conv.winograd.guard import CotangentGuard
from lamina.backends.cpu.kernels.conv.winograd.scheme import Scheme, sandwich, strided
from lamina.backends.cpu.kernels.conv.winograd.tiles import (
    BAND,
    Planes,
    Square,
    Tiling,
    tile_count,
    tiling,
)
from lamina.backends.cpu.kernels.elementwise.formula import Access
from lamina.backends.cpu.kernels.gemm.tile import (
    Stream,
    Tile,
    TileShape,
    panel_vectors,
    strided_rows,
    tile_shape,
)
from lamina.backends.cpu.kernels.geometry import Images, Place, images, padding
from lamina.backends.cpu.kernels.native import Native
from lamina.ir.dtypes import BOOL
from lamina.ir.primitives.windows import Windows
from lamina.ir.tensor import Spec, Tensor
from lamina.rounding import divide_up, round_up


class Span(NamedTuple):
    first: Index
    size: Index


class Operands(NamedTuple):
    tiles: Tiling
    cotangent: Images
    padding: Pointer

    @property
    def channels(self) -> tuple[int, int]:
        inward, outward = self.tiles.source.channels, self.cotangent.channels
        assert isinstance(inward, int) and isinstance(outward, int)
        return inward, outward

    def slopes(self, place: Place) -> Square:
        """The cotangents of a tile's outputs."""
        return Square(self.cotangent, *place, self.padding)

    def write(self, sums: "Sums", rows: Span, columns: Span, gradient: Pointer) -> None:
        """`Gᵀ sums G`, for the input channels in `rows` and the outputs in `columns`."""
        matrix, (channels, outputs) = self.tiles.scheme.weight_matrix.T, self.channels
        for row in loop(0, rows.size):
            for column, count in vectors(columns.size, tail=tail_of(outputs)):
                planes = strided(sums.layout.at(sums.start, row, 0, column), sums.layout.plane)
                sink = gradient + (rows.first + row) * outputs + columns.first + column
                for tap, value in sandwich(matrix, planes):
                    (sink + tap * channels * outputs).store(value, count)

    def add_directly(
        self, place: Place, verdict: Value, rows: Span, columns: Span, gradient: Pointer
    ) -> None:
        """Add the shares of the outputs in `verdict`, which the planes leave out."""
        tiles, taps, (channels, outputs) = self.tiles, self.tiles.scheme.taps, self.channels
        square, (image, top, left) = tiles.read(place), place
        height, width = tiles.outputs(place)
        for _, (i, j, y, x) in counting(0, taps * taps * height * width, [0, taps, height, width]):
            with when((verdict >> y * tiles.scheme.outputs + x & 1).differs(0)):
                (pixel,) = square.pixels([y + i], [x + j])
                slopes = self.cotangent.at(image, top + y, left + x) + columns.first
                tap = gradient + (i * taps + j) * channels * outputs + columns.first
                for channel in loop(rows.first, rows.first + rows.size):
                    line = tap + channel * outputs
                    for column, count in vectors(columns.size, tail=tail_of(outputs)):
                        slope, cell = (slopes + column).load(count), line + column
                        cell.store(fma(pixel[channel], slope, cell.load(count)), count)


class Sums:
    """`Σ V ⊙ A dy Aᵀ` in scratch memory. Each input channel has its planes where a tile would."""

    def __init__(self, scheme: Scheme, shape: TileShape, channels: int, columns: int) -> None:
        self.shape, self.width = shape, shape.vectors * vector_lanes()
        self.layout = Planes.holding(scheme, round_up(columns, self.width))
        self.start = scratch()
        size = round_up(channels, shape.rows) * self.layout.tile
        self.end: Pointer = self.start + size
        _clear(self.start, size)

    def add(
        self,
        plane: Index,
        tiles: Index,
        inputs: Access,
        slopes: Access,
        extents: tuple[Index, Index],
        streams: Sequence[Stream],
    ) -> None:
        """Add the products of one plane, whose operands have a row for each of `tiles`."""
        for column in loop(0, extents[1], self.width):
            for top in loop(0, extents[0], self.shape.rows):
                left, tile = inputs.start + top, Tile(self.shape)
                rows = strided_rows([left + row for row in range(self.shape.rows)], inputs.row)
                tile.accumulate(tiles, rows, slopes.start + column, slopes.row, streams)
                tile.add_to(self.layout.at(self.start, top, plane, column), self.layout.tile)

    def passes(self, channels: Index, columns: Index) -> Index:
        """How many register tiles `add` goes through."""
        count: Index = divide_up(channels, self.shape.rows) * divide_up(columns, self.width)
        return count


def _clear(start: Pointer, size: int) -> None:
    for position, _ in vectors(round_up(size, vector_lanes())):
        (start + position).store(zeros())


def winograd_gradient(
    item: Value,
    operands: Operands,
    shape: TileShape,
    block: int,
    total: Index,
    per_item: Index,
    gradient: Pointer,
) -> None:
    """One part of the gradient, from blocks of tiles that stay in the second cache."""
    tiles, (channels, columns) = operands.tiles, operands.channels
    scheme, everything = tiles.scheme, (Span(0, channels), Span(0, columns))
    sums, weights = Sums(scheme, shape, channels, columns), scheme.taps**2 * channels * columns
    inward, outward = Planes.holding(scheme, channels), sums.layout
    inputs = sums.end
    slopes = inward.at(inputs, block)
    direct, unsafe = outward.at(slopes, block), Variable(literal(0, BOOL))
    _clear(direct, weights)
    last, guard = least((item + 1) * per_item, total), CotangentGuard(tiles)
    for first in loop(item * per_item, last, block):
        end = least(first + block, last)
        for index, place in tiles.places(first, end):
            verdict = stages.transform_for_gradient(tiles, place, inward.at(inputs, index), inward)
            planes = outward.at(slopes, index)
            verdict |= guard.transform(operands.slopes(place), place, planes, outward)
            with when(verdict.differs(0)):
                operands.add_directly(place, verdict, *everything, direct)
                unsafe.value = literal(1, BOOL)
        steps = scheme.planes * sums.passes(channels, columns) * (end - first)
        streams = [
            tiles.stream(images.start, images.channels, images, (end, 2 * end - first), steps)
            for images in (tiles.source, operands.cotangent)
        ]
        for plane in loop(0, scheme.planes):
            left = Access(inward.at(inputs, 0, plane), inward.tile, 1)
            right = Access(outward.at(slopes, 0, plane), outward.tile, 1)
            sums.add(plane, end - first, left, right, (channels, columns), streams)
    part = gradient + item * weights
    operands.write(sums, *everything, part)
    with when(unsafe.value):
        for position, count in vectors(weights):
            cell = part + position
            cell.store(cell.load(count) + (direct + position).load(), count)


def cotangent_stage(
    item: Value,
    operands: Operands,
    planes: Pointer,
    layout: Planes,
    verdicts: Pointer,
    total: Index,
    per_item: Index,
) -> None:
    first, guard = item * per_item, CotangentGuard(operands.tiles)
    for index, place in operands.tiles.places(first, least(first + per_item, total)):
        tile = layout.at(planes, first + index)
        verdicts[first + index] |= guard.transform(operands.slopes(place), place, tile, layout)


CHUNK = 64
"""How many tiles of a band are multiplied at once: both operands then fit in the first cache."""


def gradient_stage(
    item: Value,
    operands: Operands,
    shape: TileShape,
    inputs: Pointer,
    slopes: Pointer,
    layout: Planes,
    verdicts: Pointer,
    total: Index,
    per_part: Index,
    gradient: Pointer,
) -> None:
    """One part of the gradient for a band of inputs and one of outputs, from transformed tiles."""
    scheme, extents = operands.tiles.scheme, operands.channels
    part, *bands = unravel(item, [0, *[divide_up(extent, BAND) for extent in extents]])
    rows, columns = (
        Span(band * BAND, least(BAND, extent - band * BAND))
        for band, extent in zip(bands, extents, strict=True)
    )
    sums = Sums(scheme, shape, BAND, BAND)
    first, last = part * per_part, least((part + 1) * per_part, total)
    pace = min(64, divide_up(4 * BAND, sums.passes(BAND, BAND)))
    for plane in loop(0, scheme.planes):
        for tile in loop(first, last, CHUNK):
            starts = [(inputs, rows.first), (slopes, columns.first)]
            left, right = (Access(layout.at(x, tile, plane, at), BAND, 1) for x, at in starts)
            wraps = tile + CHUNK >= last
            following = select(wraps, first, tile + CHUNK), select(wraps, plane + 1, plane)
            streams = [Stream(layout.at(x, *following, at), pace) for x, at in starts]
            count = least(CHUNK, last - tile)
            sums.add(plane, count, left, right, (rows.size, columns.size), streams)
    gradient += part * (scheme.taps**2 * math.prod(extents))
    operands.write(sums, rows, columns, gradient)
    for index, place in operands.tiles.places(first, last):
        verdict = verdicts[first + index]
        with when(verdict.differs(0)):
            operands.add_directly(place, verdict, rows, columns, gradient)


@dataclass(frozen=True)
class WinogradWeightGradient(Native):
    """Gives [parts, taps, taps, channels, outputs]: the gradient is the sum of the parts."""

    scheme: Scheme
    windows: Windows
    parts: int
    staged: bool

    def infer(self, x: Tensor, cotangent: Tensor) -> Spec:
        taps = self.scheme.taps
        return Spec((self.parts, taps, taps, x.shape[3], cotangent.shape[3]), x.dtype)

    def lower(self, builder: Builder, x: Strided, cotangent: Strided, gradient: Strided) -> None:
        target, scheme, (channels, columns) = builder.target, self.scheme, gradient.shape[3:]
        operands = Operands(
            tiling(builder, scheme, x, self.windows, scheme.taps),
            images(builder, cotangent, columns),
            padding(scheme.size * columns),
        )
        total, width = tile_count(scheme, self.windows, x.shape), panel_vectors(target, columns, 1)
        if self.staged:
            self._in_stages(builder, operands, total, gradient)
            return
        flops = 2 * scheme.planes * total * channels * columns
        builder.launch(
            winograd_gradient,
            f"{scheme} weight gradient",
            self.parts,
            flops / 4 / target.lanes
            + stages.transform_cycles(builder, scheme, total, channels + columns),
            flops,
            operands=operands,
            shape=tile_shape(target, channels, width),
            block=min(
                64, max(16, target.level2 * 3 // 8 // (4 * scheme.planes * (channels + columns)))
            ),
            total=runtime(total),
            per_item=runtime(divide_up(total, self.parts)),
            gradient=gradient.address,
        )

    def _in_stages(
        self, builder: Builder, operands: Operands, total: int, gradient: Strided
    ) -> None:
        target, scheme, (channels, columns) = builder.target, self.scheme, operands.channels
        inputs, layout = stages.banded_planes(scheme, total, channels)
        slopes, _ = stages.banded_planes(scheme, total, columns)
        verdicts = stages.transform_inputs(builder, operands.tiles, total, inputs, layout, True)
        cycles = stages.transform_cycles(builder, scheme, total, columns)
        items, bounds = stages.share(cycles, total)
        builder.launch(
            cotangent_stage,
            f"{scheme} cotangents",
            items,
            cycles,
            0,
            operands=operands,
            planes=slopes.address,
            layout=layout,
            verdicts=verdicts.address,
            **bounds,
        )
        flops = 2 * scheme.planes * total * channels * columns
        builder.launch(
            gradient_stage,
            f"{scheme} gradient products",
            self.parts * divide_up(channels, BAND) * divide_up(columns, BAND),
            flops / 4 / target.lanes,
            flops,
            operands=operands,
            shape=tile_shape(target, BAND, panel_vectors(target, BAND, 1)),
            inputs=inputs.address,
            slopes=slopes.address,
            layout=layout,
            verdicts=verdicts.address,
            total=runtime(total),
            per_part=runtime(divide_up(total, self.parts)),
            gradient=gradient.address,
        )
