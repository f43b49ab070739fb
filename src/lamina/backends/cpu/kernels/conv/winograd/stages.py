"""For many channels: each stage is a kernel of its own, so the weights are read only once."""

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import Builder, item_count
from lamina.backends.cpu.codegen.control import loop, vectors, when
from lamina.backends.cpu.codegen.language import Index, Pointer, Value, least, select, zeros
from lamina.backends.cpu.kernels.conv.winograd.guard import UNSAFE, transform_input
from lamina.backends.cpu.kernels.conv.winograd.scheme import Scheme
from lamina.backends.cpu.kernels.conv.winograd.tiles import BAND, Planes, Tiling
from lamina.backends.cpu.kernels.geometry import Place
from lamina.ir.dtypes import FLOAT, INT
from lamina.rounding import divide_up


def transform_for_gradient(tiles: Tiling, place: Place, planes: Pointer, layout: Planes) -> Value:
    """A tile's planes, or zeros if the verdict is `UNSAFE`: all of it is then added directly."""
    unsafe = transform_input(tiles, place, planes, layout).differs(0)
    with when(unsafe):
        for plane in loop(0, tiles.scheme.planes):
            for channel, _ in vectors(tiles.source.channels):
                layout.at(planes, 0, plane, channel).store(zeros())
    verdict: Value = select(unsafe, UNSAFE, 0)
    return verdict


def input_stage(
    item: Value,
    tiles: Tiling,
    for_gradient: bool,
    total: Index,
    per_item: Index,
    planes: Pointer,
    layout: Planes,
    verdicts: Pointer,
) -> None:
    transform = transform_for_gradient if for_gradient else transform_input
    first = item * per_item
    for index, place in tiles.places(first, least(first + per_item, total)):
        tile = planes + (first + index) * layout.tile
        verdicts[first + index] = transform(tiles, place, tile, layout)


def transform_cycles(builder: Builder, scheme: Scheme, total: int, channels: int) -> float:
    return 5 * scheme.planes * total * channels / builder.target.lanes


def share(cycles: float, total: int) -> tuple[int, dict[str, Index]]:
    """How many items `total` tiles make, and the arguments that tell a kernel its tiles."""
    per_item = divide_up(total, item_count(cycles, 64))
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
    """Fill `planes` from all tiles. Returns the guard's verdict on each."""
    channels = tiles.source.channels
    assert isinstance(channels, int)
    verdicts = Strided.empty((total,), INT)
    cycles = transform_cycles(builder, tiles.scheme, total, channels)
    items, bounds = share(cycles, total)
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
        verdicts=verdicts.address,
        **bounds,
    )
    return verdicts
