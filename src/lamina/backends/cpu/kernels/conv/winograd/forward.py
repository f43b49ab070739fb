"""Winograd convolution, which also serves as the gradient towards the input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import MOST_PARTS, Builder, plain_item_count, scratch
from lamina.backends.cpu.codegen.control import (
    local,
    loop,
    set_bits,
    tail_of,
    unravel,
    vectors,
    when,
)
from lamina.backends.cpu.codegen.language import Index, Pointer, Value, least, select, vector_lanes
from lamina.backends.cpu.kernels.conv.winograd import stages
from lamina.backends.cpu.kernels.conv.winograd.guard import UNSAFE, transform_input
from lamina.backends.cpu.kernels.conv.winograd.polyphase import SpaceToDepth
from lamina.backends.cpu.kernels.conv.winograd.scheme import Scheme, strided, transform_2d
from lamina.backends.cpu.kernels.conv.winograd.tiles import Planes, Tiling, tile_count, tiling
from lamina.backends.cpu.kernels.elementwise import loops
from lamina.backends.cpu.kernels.elementwise.formula import BoundFormula
from lamina.backends.cpu.kernels.gemm import matmul
from lamina.backends.cpu.kernels.gemm.blocking import Split
from lamina.backends.cpu.kernels.gemm.tile import (
    PanelFormat,
    Panels,
    PrefetchRate,
    PrefetchStream,
    Tile,
    TileShape,
    panels,
    prefetch_streams,
    strided_rows,
    tallest_tile,
)
from lamina.backends.cpu.kernels.geometry import Coords, within_block
from lamina.backends.cpu.kernels.native import Epilogue, Native, Producer
from lamina.backends.cpu.target import Target
from lamina.ir.dtypes import FLOAT, INT
from lamina.ir.extents import deferred
from lamina.ir.primitives.regions import Span, along
from lamina.ir.primitives.windows import Windows, slid_shape
from lamina.ir.tensor import Shape, Spec, Tensor
from lamina.rounding import divide_up, round_up

BAND_PANELS = 2
"""How many panels of large weights are transformed at a time: they then stay in L3."""
MOST_TILES = 48  # enough to amortise reading the weights; more would only crowd L2
FEW_BLOCKS = 4  # fewer blocks than this cannot be split evenly
WEIGHT_CYCLES = 4  # to compute and store a vector of transformed weights
CHANNELS_PER_ITEM = 32  # of the weight transform


class Filters(NamedTuple):
    """Untransformed weights: [taps, taps, channels, columns], with rows `stride` apart."""

    start: Any
    columns: int
    stride: int


def filters(builder: Builder, weights: Strided, columns: int) -> Filters:
    weights = loops.contiguous(builder, weights)
    if weights.shape[-1] % builder.target.lanes:
        weights = loops.with_slack(builder, weights)
    return Filters(weights.address, columns, weights.shape[-1])


def transform_weights(
    item: Value,
    scheme: Scheme,
    weights: Filters,
    channels: int,
    per_item: int,
    width: int,
    planes: Pointer,
) -> None:
    """`U = G g Gᵀ`, written as [planes, panels, channels + 1, width].

    The spare row keeps the planes from lying a power of two apart, which causes set conflicts.
    """
    stride = (channels + 1) * round_up(weights.columns, width)
    panel, band = unravel(item, [0, divide_up(channels, per_item)])
    columns = least(width, weights.columns - panel * width)
    for channel in loop(band * per_item, least((band + 1) * per_item, channels)):
        for offset in loop(0, columns, vector_lanes()):
            source = weights.start + channel * weights.stride + panel * width + offset
            sink = planes + (panel * (channels + 1) + channel) * width + offset
            taps = strided(source, channels * weights.stride)
            for plane, value in transform_2d(scheme.weight_matrix, taps):
                (sink + plane * stride).store(value)


@dataclass(frozen=True)
class WinogradWeights(Native):
    scheme: Scheme
    columns: int
    width: int

    def shape(self, channels: int) -> Shape:
        return self.scheme.planes, divide_up(self.columns, self.width), channels + 1, self.width

    def infer(self, weights: Tensor) -> Spec:
        return Spec(self.shape(weights.shape[2]), weights.dtype)

    def lower(self, builder: Builder, weights: Strided, planes: Strided) -> None:
        self.launch(builder, filters(builder, weights, self.columns), planes)

    def launch(self, builder: Builder, weights: Filters, planes: Strided) -> None:
        panel_count, channels = planes.shape[1], planes.shape[2] - 1
        builder.launch(
            transform_weights,
            f"{self.scheme} weights",
            panel_count * divide_up(channels, CHANNELS_PER_ITEM),
            WEIGHT_CYCLES * planes.size / builder.target.lanes,
            scheme=self.scheme,
            weights=weights,
            channels=channels,
            per_item=CHANNELS_PER_ITEM,
            width=self.width,
            planes=planes.address,
        )


class Outputs(NamedTuple):
    """The output transform and the epilogue, which turn a tile's products into results."""

    tiles: Tiling
    polyphase: SpaceToDepth
    weights: Filters
    epilogue: BoundFormula

    def finish(
        self,
        coords: Coords,
        products: Pointer,
        stride: int,
        mask: Value,
        part: Index,
        span: tuple[Index, Index, int | None],
    ) -> None:
        """`Aᵀ M A` for the columns in `span`, or for an unsafe tile its direct convolution."""
        tiles, (first, columns, tail), lanes = self.tiles, span, vector_lanes()
        step, matrix = tiles.scheme.outputs, tiles.scheme.output_matrix
        (image, top, left), extents = coords, tiles.outputs(coords)
        origin = (image * tiles.height + top) * tiles.width + left
        results = local(step * step * lanes)
        for offset, count in vectors(columns, tail=tail):
            for pixel, value in transform_2d(matrix, strided(products + offset, stride)):
                (results + pixel * lanes).store(value)
            with when(mask.differs(0)):
                with when(mask.equals(UNSAFE)):
                    self._convolve_directly(coords, first + offset, results)
                for output in set_bits(select(mask.equals(UNSAFE), 0, mask)):
                    blank = results + output * lanes
                    blank.store(blank.load() * 0.0 + 0.0)  # a weight that is NaN still shows
            with self.epilogue.column(part, first + offset, count) as finish:
                for y, x in within_block((step, step), extents, self.epilogue.formula.cost):
                    finish(origin + y * tiles.width + x, (results + (y * step + x) * lanes).load())

    def _convolve_directly(self, coords: Coords, column: Index, results: Pointer) -> None:
        """Uses only the original taps, because the zeros that pad the weights could meet a NaN."""
        (step, taps), weights, square = self.tiles.scheme, self.weights, self.tiles.read(coords)
        (size, stride), channels = self.polyphase, square.source.channels
        depth = channels // stride**2
        for y in loop(0, step):
            tile = Tile(TileShape(step, 1))
            for tap in loop(0, size * size):
                i, down, j, across = unravel(
                    tap // size * taps * stride + tap % size, [0, stride, taps, stride]
                )
                channel = (down * stride + across) * depth
                rows = [
                    row + channel for row in square.pixels([y + i], [x + j for x in range(step)])
                ]
                slab = (
                    weights.start + ((i * taps + j) * channels + channel) * weights.stride + column
                )
                tile.accumulate(depth, strided_rows(rows, 1), slab, weights.stride)
            tile.store(results + y * step * vector_lanes(), vector_lanes())

    def streams(self, first: Index, end: Index, steps: Index) -> list[PrefetchStream]:
        """Prefetches what the epilogue of these tiles touches, and the next block's inputs."""
        tiles, source = self.tiles, self.tiles.source
        results = source._replace(height=tiles.height, width=tiles.width)
        return [
            tiles.stream(source.start, source.channels, source, (end, 2 * end - first), steps),
            *[
                tiles.stream(access.start, access.row, results, (first, end), steps)
                for access in self.epilogue.streamed
            ],
        ]


def winograd(
    item: Value,
    outputs: Outputs,
    weights: Panels,
    plane_stride: int,
    shape: TileShape,
    capacity: int,
    rate: PrefetchRate | None,
    total: Index,
    split: Split,
) -> None:
    """All three stages on one block of tiles after another, while it stays in L2."""
    tiles, columns = outputs.tiles, outputs.weights.columns
    scheme, channels = tiles.scheme, tiles.source.channels
    assert isinstance(channels, int)
    in_layout, out_layout = Planes.holding(scheme, channels), Planes.holding(scheme, weights.width)
    inputs = scratch()
    products = inputs + capacity * in_layout.tile
    masks, panel_count = local(capacity, INT), divide_up(columns, weights.width)
    outputs.epilogue.begin(item, 0, columns, tail_of(columns))
    _, low, high = split.locate(item)  # in whole register tiles
    block = divide_up(high - low, divide_up(high - low, capacity // shape.rows)) * shape.rows
    last = least(high * shape.rows, total)
    for first in loop(low * shape.rows, last, block):
        end = least(first + block, last)
        for index, coords in tiles.each_coords(first, end):
            masks[index] = transform_input(tiles, coords, in_layout.at(inputs, index), in_layout)
        steps = divide_up(end - first, shape.rows) * (panel_count * scheme.planes * channels)
        images = outputs.streams(first, end, steps)
        for panel in loop(0, panel_count):
            for plane in loop(0, scheme.planes):
                right = weights.start + plane * plane_stride + panel * weights.panel
                streams = [*images, *prefetch_streams(right + plane_stride, rate)]
                for top in loop(0, end - first, shape.rows):  # spare rows hold leftovers, unused
                    left = in_layout.at(inputs, top, plane)
                    rows = strided_rows([in_layout.at(left, row) for row in range(shape.rows)], 1)
                    for tile in weights.tiles(panel, shape):
                        tile.accumulate(channels, rows, right, weights.width, streams)
                        tile.store(out_layout.at(products, top, plane), out_layout.tile)
            for index, coords in tiles.each_coords(first, end):
                sums, span = out_layout.at(products, index), weights.span(panel)
                outputs.finish(coords, sums, out_layout.plane, masks[index], item, span)


def output_stage(
    item: Value,
    outputs: Outputs,
    products: Pointer,
    layout: Planes,
    masks: Pointer,
    total: Index,
    per_item: Index,
) -> None:
    span = (0, outputs.weights.columns, tail_of(outputs.weights.columns))
    outputs.epilogue.begin(item, *span)
    first = item * per_item
    for index, coords in outputs.tiles.each_coords(first, least(first + per_item, total)):
        sums = products + (first + index) * layout.tile
        outputs.finish(coords, sums, layout.plane, masks[first + index], item, span)


def block_capacity(target: Target, scheme: Scheme, channels: int, width: int) -> int:
    """How many tiles' inputs and products fit in L2, beside the passing weights."""
    return min(MOST_TILES, target.resident // (4 * scheme.planes * (channels + width)))


@deferred
def _split_blocks(cycles: float, total: int, capacity: int, unit: int) -> tuple[int, int, int]:
    """How many units `total` tiles make, how many items share them, and the units of a block."""
    blocks, units = divide_up(total, capacity), divide_up(total, unit)
    items = max(plain_item_count(cycles, min(blocks, MOST_PARTS)), 2)
    items = min(items if blocks >= FEW_BLOCKS * items else round_up(blocks, 2), units)
    return units, items, min(units // items, capacity // unit)


@dataclass(frozen=True)
class WinogradConvolution(Producer):
    """Takes images, the plain weights for unsafe tiles, and the transformed ones.

    Without those, the staged form transforms a band of columns at a time, in panels of `width`.
    """

    scheme: Scheme
    polyphase: SpaceToDepth
    windows: Windows
    columns: int
    staged: bool
    width: int

    def infer(self, x: Tensor, weights: Tensor, planes: Tensor | None = None) -> Spec:
        return Spec(slid_shape(self.windows, x.shape, self.columns), x.dtype)

    def lower(self, builder: Builder, x: Strided, weights: Strided, *rest: Any) -> None:
        *planes, epilogue = rest
        tiles = tiling(builder, self.scheme, x, self.windows, self.polyphase.whole)
        total = tile_count(self.scheme, self.windows, x.shape)
        plain = filters(builder, weights, self.columns)
        if not self.staged:
            self._in_blocks(builder, tiles, total, planes[0], plain, epilogue)
            return
        channels = x.shape[3]
        bands = (
            [(range(self.columns), planes[0])] if planes else self._bands(builder, plain, channels)
        )
        self._in_stages(builder, tiles, total, bands, plain, epilogue)

    def _bands(
        self, builder: Builder, weights: Filters, channels: int
    ) -> Iterator[tuple[range, Strided]]:
        """Columns and their transformed weights, each made just before its products."""
        for first in range(0, self.columns, BAND_PANELS * self.width):
            span = range(first, min(first + BAND_PANELS * self.width, self.columns))
            start = weights.start._replace(offset=weights.start.offset + 4 * first)
            transform = WinogradWeights(self.scheme, len(span), self.width)
            planes = Strided.empty(transform.shape(channels), FLOAT)
            transform.launch(builder, Filters(start, len(span), weights.stride), planes)
            yield span, planes

    def _in_blocks(
        self,
        builder: Builder,
        tiles: Tiling,
        total: int,
        planes: Strided,
        weights: Filters,
        epilogue: Epilogue,
    ) -> None:
        target, width = builder.target, self.width
        count, channels = planes.shape[0], planes.shape[2] - 1
        shape = tallest_tile(target, width // target.lanes)
        fitting = block_capacity(target, self.scheme, channels, width)
        capacity = max(1, fitting // shape.rows) * shape.rows
        flops = 2 * count * total * channels * self.columns
        cycles = flops / 4 / target.lanes + stages.transform_cycles(
            builder, self.scheme, total, channels + self.columns
        )
        units, items, block_units = _split_blocks(cycles, total, capacity, shape.rows)
        right, _ = panels(builder, planes, PanelFormat(self.columns, shape.vectors, True))
        streams = 4 * planes.size > target.level2 // 2
        with epilogue.bound(builder, items) as bound:
            builder.launch(
                winograd,
                epilogue.after(str(self.scheme)),
                items,
                cycles,
                flops,
                outputs=Outputs(tiles, self.polyphase, weights, bound),
                weights=right._replace(columns=self.columns),
                plane_stride=planes.strides[0],
                shape=shape,
                capacity=capacity,
                rate=PrefetchRate.over(width, block_units) if streams else None,
                total=runtime(total),
                split=Split(*map(runtime, (units, items, 1))),
            )

    def _in_stages(
        self,
        builder: Builder,
        tiles: Tiling,
        total: int,
        bands: Iterable[tuple[range, Strided]],
        weights: Filters,
        epilogue: Epilogue,
    ) -> None:
        channels = tiles.source.channels
        assert isinstance(channels, int)
        inputs, layout = stages.empty_planes(self.scheme, total, channels)
        masks = stages.transform_inputs(builder, tiles, total, inputs, layout, False)
        products, layout = stages.empty_planes(self.scheme, total, self.columns)
        for span, planes in bands:
            lanes = builder.target.narrowed(len(span)).lanes  # those that the product will use
            product = matmul.Product(PanelFormat(len(span), self.width // lanes, True))
            sink = products.sliced(along(products.shape, 2, Span(span.start, len(span))))
            product.into(builder, inputs, planes, sink, f"{self.scheme} products")
        cycles = stages.transform_cycles(builder, self.scheme, total, self.columns)
        items, bounds = stages.split_tiles(cycles, total)
        with epilogue.bound(builder, items) as bound:
            builder.launch(
                output_stage,
                epilogue.after(f"{self.scheme} outputs"),
                items,
                cycles,
                0,
                outputs=Outputs(tiles, self.polyphase, weights, bound),
                products=products.address,
                layout=layout,
                masks=masks.address,
                **bounds,
            )
