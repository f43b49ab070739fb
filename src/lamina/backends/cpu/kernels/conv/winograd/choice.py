"""Choosing whether to use Winograd, and in which form, from a cost model and never by timing."""

import math

from lamina.backends.cpu.builder.calls import MOST_PARTS, SCRATCH_BYTES, part_count
from lamina.backends.cpu.kernels.conv.winograd.forward import (
    FEW_BLOCKS,
    WinogradConvolution,
    WinogradWeights,
    block_capacity,
)
from lamina.backends.cpu.kernels.conv.winograd.gradient import WinogradWeightGradient
from lamina.backends.cpu.kernels.conv.winograd.polyphase import SpaceToDepth
from lamina.backends.cpu.kernels.conv.winograd.scheme import Scheme
from lamina.backends.cpu.kernels.conv.winograd.tiles import BAND, tile_count
from lamina.backends.cpu.kernels.gemm.tile import Pack, is_column_major, panel_vectors
from lamina.backends.cpu.target import Target
from lamina.ir.extents import by_size_class, greatest, is_less, least
from lamina.ir.primitives.windows import Windows, slid_shape
from lamina.ir.tensor import Shape, Tensor
from lamina.rounding import divide_up, round_up

SCHEMES = (Scheme(4, 3), Scheme(2, 3), Scheme(2, 5), Scheme(3, 4), Scheme(5, 2))
TRANSFORM_CYCLES = 4
"""For each plane of a vector of channels, into or out of the transformed domain."""
DIRECT_MARGIN = 0.9  # Winograd rounds worse than direct convolution, so it must win clearly
SPARSE_MARGIN = 0.7  # the sparse estimate includes all overheads, and the ones here do not
L2_SPEEDUP = 4  # how much faster weights stream from L2 than from memory
LEAST_CAPACITY = 12  # a block of fewer tiles would not repay reading all the weights
STAGE_PASSES = 3  # what a stage's planes cost in memory traffic, in reads of their size
L3_PER_L2 = 12  # the assumed size of L3; larger weights are transformed a band at a time
MOST_BLOCKED_CHANNELS = 256  # with more, a gradient's block of tiles no longer fits L2
TILES_PER_PART = 128  # each part of a gradient is another result to transform back and add


def _best(
    target: Target,
    shape: Shape,
    columns: int,
    windows: Windows,
    fixed: bool,
    sparse_cycles: float = math.inf,
) -> Scheme | None:
    """The scheme that is clearly cheaper than direct and sparse convolution, if there is one."""
    polyphase = SpaceToDepth.of(windows)
    if polyphase.whole < 2 or not all(
        w[:3] == (*polyphase, 1) and w.before < w.size and w.after < w.size for w in windows
    ):
        return None
    return _cheapest(target, shape, columns, windows, fixed, sparse_cycles)


@by_size_class
def _cheapest(
    target: Target, shape: Shape, columns: int, windows: Windows, fixed: bool, sparse_cycles: float
) -> Scheme | None:
    polyphase = SpaceToDepth.of(windows)
    cell_shape, dense = polyphase.shape(shape, windows), polyphase.dense(windows)
    if 4 * 36 * max(cell_shape[3], columns) > SCRATCH_BYTES:  # one tile of 6 × 6 planes
        return None
    vectors = divide_up(columns, target.lanes)

    def cycles(matrices: int, channels: int, rows: int, passes: int) -> float:
        """Products overlap with reading the weights, but not with making them."""
        weights = 4 * matrices * channels * columns
        reading = weights / target.bandwidth / (1 if weights > target.level2 else L2_SPEEDUP)
        products = matrices * rows * (channels + 2) * vectors / 2
        return float(max(products, reading) + passes * reading)

    def cost(scheme: Scheme) -> float:
        tiles = tile_count(scheme, dense, cell_shape)
        transforms = scheme.planes * tiles * (divide_up(cell_shape[3], target.lanes) + vectors)
        products = cycles(scheme.planes, cell_shape[3], tiles, not fixed)
        return products + float(TRANSFORM_CYCLES * transforms)

    best = min((s for s in SCHEMES if s.taps == polyphase.taps), key=cost, default=None)
    pixels, taps = math.prod(slid_shape(windows, shape, 1)), polyphase.size**2
    matrices = taps if polyphase.stride == 1 else 1
    direct = cycles(matrices, taps // matrices * shape[3], pixels, 0)
    limit = min(DIRECT_MARGIN * direct, SPARSE_MARGIN * sparse_cycles)
    return best if best and cost(best) < limit else None


def convolve(
    target: Target, x: Tensor, weights: Tensor, windows: Windows, fixed: bool, sparse_cycles: float
) -> Tensor | None:
    scheme = _best(target, x.shape, weights.shape[3], windows, fixed, sparse_cycles)
    if scheme is None:
        return None
    polyphase = SpaceToDepth.of(windows)
    x, weights = polyphase.cells(x, windows), polyphase.weights(weights)
    windows = polyphase.dense(windows)
    channels, columns = weights.shape[2:]
    if is_column_major(weights):
        width = round_up(columns, target.lanes)
        weights = Pack(width)(weights).reshape(*weights.shape[:3], width)
    width = panel_vectors(target, columns, channels) * target.lanes
    planes = WinogradWeights(scheme, columns, width)(weights)
    # Blocks read the weights once each; stages write and read every tile's planes instead.
    tiles = tile_count(scheme, windows, x.shape)
    capacity = block_capacity(target, scheme, channels, width)
    rereading = channels * columns / max(capacity, 1)
    staged = capacity < LEAST_CAPACITY or (
        4 * planes.size > target.level2
        and (
            rereading > STAGE_PASSES * (channels + columns) or is_less(tiles, FEW_BLOCKS * capacity)
        )
    )
    banded = staged and not fixed and 4 * planes.size > L3_PER_L2 * target.level2
    operator = WinogradConvolution(scheme, polyphase, windows, columns, staged, width)
    y: Tensor = operator(x, weights) if banded else operator(x, weights, planes)
    return y


def weight_gradient(
    target: Target, x: Tensor, cotangent: Tensor, windows: Windows
) -> Tensor | None:
    scheme = _best(target, x.shape, cotangent.shape[3], windows, fixed=False)
    if scheme is None:
        return None
    polyphase = SpaceToDepth.of(windows)
    x, windows = polyphase.cells(x, windows), polyphase.dense(windows)
    channels, columns = x.shape[3], cotangent.shape[3]
    tiles = tile_count(scheme, windows, x.shape)
    sums = scheme.planes * channels * round_up(columns, 16)
    staged = 4 * sums > target.resident or max(channels, columns) > MOST_BLOCKED_CHANNELS
    bands = divide_up(channels, BAND) * divide_up(columns, BAND) if staged else 1
    most = least(MOST_PARTS, greatest(2, tiles // TILES_PER_PART))
    parts = part_count(tiles * sums / target.lanes, most // bands)
    gradient: Tensor = WinogradWeightGradient(scheme, windows, parts, staged)(x, cotangent)
    return polyphase.gradient(gradient.sum(0))
