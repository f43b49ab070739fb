"""The method for a convolution, and for its transpose."""

import math
from dataclasses import replace
from typing import Any

from lamina.backends.cpu.kernels.conv.channelwise import SHIFTED, WEIGHTED, Slide
from lamina.backends.cpu.kernels.conv.convolution import DirectConvolution
from lamina.backends.cpu.kernels.conv.planar import PlanarConvolution
from lamina.backends.cpu.kernels.conv.winograd import choice as winograd
from lamina.backends.cpu.kernels.conv.winograd.lattice import Lattice
from lamina.backends.cpu.kernels.geometry import POINT
from lamina.backends.cpu.selection.products import (
    Setting,
    product,
    right_operand,
    shortened,
    sparse_cycles,
)
from lamina.backends.cpu.selection.shapes import mixes_lanes, padded, repeated, unpadded
from lamina.backends.cpu.target import Target
from lamina.ir.primitives.convolution import (
    TransposedConvolution,
)
from lamina.ir.primitives.matmul import flipped
from lamina.ir.primitives.movement import (
    Slice,
    pad,
)
from lamina.ir.primitives.windows import Window, Windows, slid_shape
from lamina.ir.tensor import Tensor
from lamina.memory import SLACK

CELL = Window(1)


def convolution(setting: Setting, x: Tensor, weight: Tensor, windows: Windows, groups: int) -> Any:
    target, (height, width, depth, outputs) = setting.target, weight.shape
    if windows == POINT and groups == 1:
        return product(setting, x, weight.reshape(depth, outputs))
    if depth == 1 and groups > 1:
        return Slide(WEIGHTED, windows)(repeated(x, outputs // groups), weight)[0]
    if mixes_lanes(target, depth, outputs, groups):
        return Slide(WEIGHTED, windows, group=depth)(x, weight)[0]
    if groups == 1:
        if _is_unstrided(windows) and (split := _narrow(target, windows, depth, outputs)):
            first, second = split
            rows = weight.reshape(first[0].size, -1, depth, outputs).transpose(0, 2, 1, 3)
            shares = convolution(setting, x, rows.reshape(len(rows), 1, depth, -1), first, 1)
            return Slide(SHIFTED, second)(shares)[0]
        if (y := _transformed(setting, x, weight, windows)) is not None:
            return y
    if groups == 1 and depth >= target.lanes:
        pixels, matrix = math.prod(slid_shape(windows, x.shape, 1)), weight.reshape(-1, outputs)
        if (y := shortened(setting, x, matrix, windows, pixels)) is not None:
            return y
    if depth < target.lanes:  # short taps would not repay a test for padding each
        x, windows = padded(x, windows)
    matrix = weight.reshape(height * width * depth, groups, -1).transpose(1, 0, 2)
    right, form = right_operand(setting, matrix, math.prod(x.shape[:3]))
    return DirectConvolution(windows, form)(x, right)


def transposed(setting: Setting, y: Tensor, weight: Tensor, operator: TransposedConvolution) -> Any:
    windows, groups, extents = operator.windows, operator.groups, operator.extents
    target, (*sizes, depth, outputs) = setting.target, weight.shape
    if windows == POINT and groups == 1:
        return product(setting, y, flipped(weight.reshape(depth, outputs)))
    if depth == 1 and groups > 1:
        x = Slide(WEIGHTED, windows, extents)(y, weight)[0]
        return x if outputs == groups else x.reshape(*x.shape[:3], groups, -1).sum(4)
    if mixes_lanes(target, depth, outputs, groups):
        turned = weight.reshape(-1, depth, groups, depth).transpose(0, 3, 2, 1)
        return Slide(WEIGHTED, windows, extents, group=depth)(y, turned)[0]
    if groups == 1 and (split := _narrow(target, windows, outputs, depth)):
        first, second = split
        sides = (y.shape[1] if first == POINT else extents[0], y.shape[2])
        rows = weight.reshape(first[0].size, 1, -1, outputs)
        shares = transposed(setting, y, rows, replace(operator, windows=first, extents=sides))
        return Slide(SHIFTED, second, extents)(shares)[0]
    if groups == 1 and all(w.stride == 1 and max(w.before, w.after) < w.span for w in windows):
        # The transpose of a convolution with stride 1 is one with the weights mirrored.
        down, across = (
            w._replace(before=w.span - 1 - w.before, after=w.span - 1 - w.after) for w in windows
        )
        mirror = Slice((*[range(size)[::-1] for size in sizes], range(depth), range(outputs)))
        x = _transformed(setting, y, flipped(mirror(weight)), (down, across))
        if x is not None:
            return x
    taps = weight.reshape(math.prod(sizes), depth, groups, -1).transpose(2, 0, 3, 1)
    right, form = right_operand(setting, taps.reshape(groups, -1, depth), math.prod(y.shape[:3]))
    return DirectConvolution(windows, form, extents)(y, right)


def _narrow(
    target: Target, windows: Windows, depth: int, columns: int
) -> tuple[Windows, Windows] | None:
    """With few `columns`, taps fill the idle lanes with *shares*, which are added afterwards.

    Gives the windows of the convolution that makes the shares and of their sum, if that pays.
    Shares take memory, so only one row's taps get any where those fill the vectors well enough.
    """
    (down, across), lanes = windows, target.lanes
    taps = down.size * across.size
    if depth * (lanes - columns) <= 6 * lanes or taps * columns > min(16 * depth, 1024):
        return None

    def cycles(shared: int, summed: int) -> float:
        vectors = math.ceil(shared * columns / lanes)
        return vectors * (summed * (depth + 2) / 2 + 2) + 1.5 * shared

    if min(down.size, across.size) > 1 and cycles(across.size, down.size) < cycles(taps, 1):
        return (down, CELL), (CELL, across)
    return POINT, windows


def _transformed(setting: Setting, x: Tensor, weight: Tensor, windows: Windows) -> Any:
    """A convolution in planes or by Winograd, or None if neither pays."""
    target = setting.target
    overread = 4 * (4 * target.lanes + windows[1].span)
    share = 2 if weight.shape[2] <= 8 else 4  # more channels take longer to turn into planes
    if _is_unstrided(windows) and share * weight.shape[3] <= target.lanes and overread <= SLACK:
        margins = [(window.before, window.after) for window in windows]
        planes = pad(x.transpose(0, 3, 1, 2), ((0, 0), (0, 0), *margins))
        return PlanarConvolution(unpadded(windows))(planes, weight)
    if not Lattice.suits(windows):
        return None
    lattice = Lattice(x.shape, windows)
    rival = sparse_cycles(setting, x, weight, math.prod(slid_shape(windows, x.shape, 1)))
    grids = lattice.split(x)
    y = winograd.convolve(target, grids, weight, lattice.dense, setting.fixed, rival)
    return y if y is None else lattice.merged(y)


def _is_unstrided(windows: Windows) -> bool:
    return all(window.stride == 1 for window in windows)
