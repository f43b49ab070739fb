"""When Winograd pays, and in which form: by a model of the cost, never by timing."""

import math

from lamina.backends.cpu.builder.calls import SCRATCH_BYTES, item_count
from lamina.backends.cpu.kernels.conv.winograd.forward import (
    WinogradConvolution,
    WinogradWeights,
    block_capacity,
)
from lamina.backends.cpu.kernels.conv.winograd.gradient import WinogradWeightGradient
from lamina.backends.cpu.kernels.conv.winograd.phases import Phases
from lamina.backends.cpu.kernels.conv.winograd.scheme import Scheme
from lamina.backends.cpu.kernels.conv.winograd.tiles import BAND, tile_count
from lamina.backends.cpu.kernels.gemm.tile import Pack, panel_vectors, runs_down
from lamina.backends.cpu.target import Target
from lamina.ir.primitives.windows import Windows, slid_shape
from lamina.ir.tensor import Shape, Tensor
from lamina.rounding import divide_up, round_up

SCHEMES = (Scheme(4, 3), Scheme(2, 3), Scheme(2, 5), Scheme(3, 4), Scheme(5, 2))
TRANSFORM_CYCLES = 4
"""For each plane of a vector of channels, into or out of the transformed domain."""


def _best(
    target: Target,
    shape: Shape,
    columns: int,
    windows: Windows,
    fixed: bool,
    rival: float = math.inf,
) -> Scheme | None:
    """The scheme that is clearly cheaper than direct convolution, if there is one.

    It must also beat the cycles of a `rival`, which unlike these costs include all overheads.
    """
    phases = Phases.of(windows)
    is_plain = all(w[:3] == (*phases, 1) and max(w.before, w.after) < w.size for w in windows)
    if not is_plain or phases.whole < 2:
        return None
    cells, dense = phases.shape(shape, windows), phases.dense(windows)
    if 4 * 36 * max(cells[3], columns) > SCRATCH_BYTES:
        return None
    vectors = divide_up(columns, target.lanes)

    def cycles(matrices: int, channels: int, rows: int, passes: int) -> float:
        """Products overlap with reading the weights, but not with making them."""
        weights = 4 * matrices * channels * columns
        reading = weights / target.bandwidth / (1 if weights > target.level2 else 4)
        return float(
            max(matrices * rows * (channels + 2) * vectors / 2, reading) + passes * reading
        )

    def cost(scheme: Scheme) -> float:
        tiles = tile_count(scheme, dense, cells)
        transforms = scheme.planes * tiles * (divide_up(cells[3], target.lanes) + vectors)
        return cycles(scheme.planes, cells[3], tiles, not fixed) + float(
            TRANSFORM_CYCLES * transforms
        )

    best = min((scheme for scheme in SCHEMES if scheme.taps == phases.taps), key=cost, default=None)
    pixels, taps = math.prod(slid_shape(windows, shape, 1)), phases.size**2
    direct = (
        cycles(taps, shape[3], pixels, 0)
        if phases.stride == 1
        else cycles(1, taps * shape[3], pixels, 0)
    )
    return best if best and cost(best) < min(0.9 * direct, 0.7 * rival) else None


def convolve(
    target: Target, x: Tensor, weights: Tensor, windows: Windows, fixed: bool, rival: float
) -> Tensor | None:
    scheme = _best(target, x.shape, weights.shape[3], windows, fixed, rival)
    if scheme is None:
        return None
    phases = Phases.of(windows)
    x, weights, windows = phases.cells(x, windows), phases.weights(weights), phases.dense(windows)
    channels, columns = weights.shape[2:]
    if runs_down(weights):
        width = round_up(columns, target.lanes)
        weights = Pack(width)(weights).reshape(*weights.shape[:3], width)
    width = panel_vectors(target, columns, channels) * target.lanes
    planes = WinogradWeights(scheme, columns, width)(weights)
    # Blocks read the weights once each; stages write and read every tile's planes instead.
    tiles, capacity = (
        tile_count(scheme, windows, x.shape),
        block_capacity(target, scheme, channels, width),
    )
    rereading = channels * columns / max(capacity, 1)
    staged = capacity < 12 or (
        4 * planes.size > target.level2
        and (tiles < 4 * capacity or rereading > 3 * (channels + columns))
    )
    banded = staged and not fixed and 4 * planes.size > 12 * target.level2
    operator = WinogradConvolution(scheme, phases, windows, columns, staged, width)
    y: Tensor = operator(x, weights) if banded else operator(x, weights, planes)
    return y


def weight_gradient(
    target: Target, x: Tensor, cotangent: Tensor, windows: Windows
) -> Tensor | None:
    scheme = _best(target, x.shape, cotangent.shape[3], windows, fixed=False)
    if scheme is None:
        return None
    phases = Phases.of(windows)
    x, windows = phases.cells(x, windows), phases.dense(windows)
    channels, columns = x.shape[3], cotangent.shape[3]
    tiles, sums = (
        tile_count(scheme, windows, x.shape),
        scheme.planes * channels * round_up(columns, 16),
    )
    staged = 4 * sums > target.level2 * 5 // 8 or max(channels, columns) > 256
    bands = divide_up(channels, BAND) * divide_up(columns, BAND) if staged else 1
    parts = item_count(tiles * sums / target.lanes, min(64, max(2, tiles // 128)) // bands)
    gradient: Tensor = WinogradWeightGradient(scheme, windows, parts, staged)(x, cotangent)
    return phases.gradient(gradient.sum(0))
