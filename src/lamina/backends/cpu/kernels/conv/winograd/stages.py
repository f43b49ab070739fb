"""Unfused Winograd, for many channels: one kernel for each stage reads the weights only once."""

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import MOST_PARTS, Builder, item_count
from lamina.backends.cpu.codegen.control import loop, vectors, when
from lamina.backends.cpu.codegen.language import Index, Pointer, Value, least, select, zeros
from lamina.backends.cpu.kernels.conv.winograd.guard import UNSAFE, transform_input
from lamina.backends.cpu.kernels.conv.winograd.scheme import Scheme
from lamina.backends.cpu.kernels.conv.winograd.tiles import BAND, Planes, Tiling
from lamina.backends.cpu.kernels.geometry import Coords
from lamina.ir.dtypes import FLOAT, INT
from lamina.rounding import divide_up

PLANE_CYCLES = 5  # to transform and store one plane of a vector of channels


def transform_for_gradient(tiles: Tiling, coords: Coords, planes: Pointer, layout: Planes) -> Value:
    """A tile's planes, or zeros if its mask is `UNSAFE`: all of it is then added directly."""
    unsafe = transform_input(tiles, coords, planes, layout).differs(0)
    with when(unsafe):
        for plane in loop(0, tiles.scheme.planes):
            for channel, _ in vectors(tiles.source.channels):
                layout.at(planes, 0, plane, channel).store(zeros())
    return select(unsafe, UNSAFE, 0)


def input_stage(
    item: Value,
    tiles: Tiling,
    for_gradient: bool,
    total: Index,
    per_item: Index,
    planes: Pointer,
    layout: Planes,
    masks: Pointer,
) -> None:
    transform = transform_for_gradient if for_gradient else transform_input
    first = item * per_item
    for index, coords in tiles.each_coords(first, least(first + per_item, total)):
        tile = planes + (first + index) * layout.tile
        masks[first + index] = transform(tiles, coords, tile, layout)


def transform_cycles(builder: Builder, scheme: Scheme, total: int, channels: int) -> float:
    return PLANE_CYCLES * scheme.planes * total * channels / builder.target.lanes


def split_tiles(cycles: float, total: int) -> tuple[int, dict[str, Index]]:
    """How many items `total` tiles make, and the arguments that tell a kernel its tiles."""
    per_item = divide_up(total, item_count(cycles, MOST_PARTS))
    return divide_up(total, per_item), {"total": runtime(total), "per_item": runtime(per_item)}


def empty_planes(scheme: Scheme, total: int, channels: int) -> tuple[Strided, Planes]:
    """Memory for transformed tiles, viewed as [planes, tiles, channels]."""
    layout = Planes.holding(scheme, channels)
    memory = Strided.empty((total, layout.tile), FLOAT)
    shape, strides = (scheme.planes, total, channels), (layout.plane, layout.tile, 1)
    return memory._replace(shape=shape, strides=strides), layout


def banded_planes(scheme: Scheme, total: int, channels: int) -> tuple[Strided, Planes]:
    """Memory for transformed tiles as [bands, planes, tiles, BAND], to be read in sequence."""
    plane = (total * BAND) | 16
    memory = Strided.empty((divide_up(channels, BAND), scheme.planes, plane), FLOAT)
    return memory, Planes(BAND, runtime(plane), runtime(scheme.planes * plane))


def transform_inputs(
    builder: Builder, tiles: Tiling, total: int, planes: Strided, layout: Planes, for_gradient: bool
) -> Strided:
    """Fill `planes` from all tiles. Returns the guard's mask for each."""
    channels = tiles.source.channels
    assert isinstance(channels, int)
    masks = Strided.empty((total,), INT)
    cycles = transform_cycles(builder, tiles.scheme, total, channels)
    items, bounds = split_tiles(cycles, total)
    builder.launch(
        input_stage,
        f"{tiles.scheme} inputs",
        items,
        cycles,
        0,
        tiles=tiles,
        for_gradient=for_gradient,
        planes=planes.address,
        layout=layout,
        masks=masks.address,
        **bounds,
    )
    return masks
