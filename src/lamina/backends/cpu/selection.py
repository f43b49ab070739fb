"""Choosing the kernels for products, convolutions and pooling, from their shapes alone."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

from lamina.backends.cpu.banding import banded
from lamina.backends.cpu.calls import item_count
from lamina.backends.cpu.density import density
from lamina.backends.cpu.kernels import pairs
from lamina.backends.cpu.kernels.channelwise import (
    CHOSEN,
    MAXIMUM,
    SHIFTED,
    SUM,
    WEIGHTED,
    DepthwiseWeightGradient,
    Slide,
)
from lamina.backends.cpu.kernels.convolution import DirectConvolution, DirectWeightGradient
from lamina.backends.cpu.kernels.geometry import POINT
from lamina.backends.cpu.kernels.matmul import Product
from lamina.backends.cpu.kernels.planar import PlanarConvolution
from lamina.backends.cpu.kernels.sparse import convolution as sparse
from lamina.backends.cpu.kernels.sparse import row as sparse_row
from lamina.backends.cpu.kernels.tile import Form, Pack, panel_vectors, runs_down
from lamina.backends.cpu.kernels.winograd import choice as winograd
from lamina.backends.cpu.kernels.winograd.lattice import Lattice
from lamina.backends.cpu.kernels.winograd.tiles import NON_FINITE, OUTLIERS
from lamina.backends.cpu.layout import Order, Store, choose_layouts, stored_order
from lamina.backends.cpu.slicing import Slices
from lamina.backends.cpu.target import Target
from lamina.ir.graph import Graph, Node
from lamina.ir.primitives.convolution import (
    Convolution,
    ConvolutionWeightGradient,
    TransposedConvolution,
)
from lamina.ir.primitives.host import HostCall
from lamina.ir.primitives.indexing import ReplaceRows
from lamina.ir.primitives.matmul import MatMul, flipped
from lamina.ir.primitives.movement import (
    Concatenate,
    Slice,
    Transpose,
    broadcast,
    full,
    inverse,
    pad,
)
from lamina.ir.primitives.pooling import MaxPool, SumPool, Unpool
from lamina.ir.primitives.reduction import Reduce, neutral
from lamina.ir.primitives.windows import Windows, slid_shape
from lamina.ir.recurrence.bodies import Body, arguments_like, substitute
from lamina.ir.recurrence.loops import Loop, RowProduct
from lamina.ir.tensor import Tensor
from lamina.memory import SLACK
from lamina.rounding import divide_up
from lamina.tables import Activity

PLAIN_CYCLES = 0.57
"""What a vector's multiply-add takes in a plain product, with its share of all else."""


class Selection:
    """The rule that replaces a graph's heavy primitives. `fixed` tensors are prepared ahead."""

    def __init__(
        self, graph: Graph, target: Target, fixed: Container[Tensor], in_loop: bool = False
    ) -> None:
        self.users, self.target, self.fixed = graph.users, target, fixed
        self.in_loop = in_loop
        """There, products keep to one method, so that no new length needs a new kernel."""

    def __call__(self, node: Node, inputs: list[Tensor]) -> Activity:
        operator = node.operator
        if isinstance(operator, ReplaceRows) and inputs[1].size == 0:
            return inputs[0]
        if (
            inputs
            and not isinstance(operator, HostCall | Store | Loop)
            and (
                all(y.size == 0 for y in node.outputs)
                or (any(x.size == 0 for x in inputs) and not isinstance(operator, Concatenate))
            )
        ):
            folds = operator.function if isinstance(operator, Reduce) else "add"
            return node.structure.fill(
                full(y.shape, neutral(folds, y.dtype), y.dtype) for y in node.outputs
            )
        fixed = len(inputs) > 1 and node.inputs[1] in self.fixed
        match operator:
            case MatMul():
                return self.product(inputs[0], inputs[1], fixed)
            case Convolution(windows, groups):
                return self.convolution(inputs[0], inputs[1], windows, groups, fixed)
            case TransposedConvolution():
                return self.transposed(inputs[0], inputs[1], operator, fixed)
            case ConvolutionWeightGradient(windows, groups):
                return self.weight_gradient(inputs[0], inputs[1], windows, groups)
            case MaxPool(windows):
                if self.users[node.outputs[1]]:
                    return Slide(MAXIMUM, windows, winners=node.outputs[1].dtype)(*inputs)
                return Slide(MAXIMUM, windows)(*inputs) * 2  # the second result is never read
            case RowProduct():
                x, cotangent = (matrix.reshape(1, 1, *matrix.shape) for matrix in inputs[:2])
                return self._direct_gradient(x, cotangent, POINT, 1, inputs[2]).reshape(
                    node.outputs[0].shape
                )
            case Loop():
                offsets, steps, carries, captured = node.arguments(inputs)
                loop = banded(operator, offsets.size - 1, self.target)
                body, values = self._body(loop.body, captured, in_loop=True)
                return replace(loop, body=body)(offsets, steps, carries, values)
            case Slices(body, grid):
                steps, captured = node.arguments(inputs)
                body, values = self._body(body, captured, in_loop=False)
                return Slices(body, grid)(steps, values)
            case SumPool(windows):
                return Slide(SUM, windows)(*inputs)
            case Unpool(windows, extents):
                return Slide(CHOSEN if len(inputs) == 2 else SUM, windows, extents)(*inputs)
        return None

    def _body(self, body: Body, captured: list[Tensor], in_loop: bool) -> tuple[Body, list[Tensor]]:
        """`body` with its kernels, and what it then captures: its weights are packed outside."""
        orders = [stored_order(x) for x in captured]
        stored = [x.node.inputs[0] if o else x for x, o in zip(captured, orders, strict=True)]
        return body.derived(_selected, self.target, in_loop, *orders).lifted(stored)

    def _panels(self, matrix: Tensor, rows: int, fixed: bool) -> tuple[Tensor, Form]:
        """The right operand of a product with `rows` rows, packed if that pays."""
        columns = matrix.shape[-1]
        target = self.target.narrowed(columns)
        vectors = panel_vectors(target, columns, matrix.shape[-2])
        width = vectors * target.lanes
        scattered = columns > width and 4 * matrix.size > self.target.level1
        packed = (
            runs_down(matrix)
            or (scattered and rows >= 128)
            or (fixed and (columns > width or columns % target.lanes > 0))
        )
        return Pack(width)(matrix) if packed else matrix, Form(columns, vectors, packed)

    def product(self, a: Tensor, b: Tensor, fixed: bool) -> Any:
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        if a.ndim == b.ndim == 2 and not fixed:
            if runs_down(a) and depth > 256:  # a long sum over samples
                x, cotangent = (matrix.reshape(1, 1, depth, -1) for matrix in (flipped(a), b))
                return self.weight_gradient(x, cotangent, POINT, 1).reshape(rows, columns)
            if runs_down(b) and max(2 * rows * (depth + columns), 4096) < depth * columns:
                # Turning the small operand and the result is cheaper than turning `b`.
                return flipped(self._product(flipped(b), flipped(a), False))
        return self._product(a, b, fixed)

    def _product(self, a: Tensor, b: Tensor, fixed: bool) -> Any:
        rows = a.size // a.shape[-1] if b.ndim == 2 else a.shape[-2]
        if (
            rows == 1
            and fixed
            and b.ndim == 2
            and not runs_down(b)
            and density(a) < 1
            and sparse_row.pays(self.target, *b.shape)
        ):
            return sparse_row.SparseProduct()(a, b, _probes(b))
        if (
            b.ndim == 2
            and not runs_down(a)
            and (y := self._shortened(a, b, POINT, rows, fixed)) is not None
        ):
            return y
        right, form = self._panels(b, rows, fixed)
        return Product(form)(a, right)

    def _sparse_cycles(self, x: Tensor, weight: Tensor, rows: int, fixed: bool) -> float:
        if self.in_loop or (share := density(x)) == 1:
            return math.inf
        channels, columns = x.shape[-1], weight.shape[-1]
        taps, packing = weight.size // (channels * columns), 3 * weight.size / self.target.lanes
        return sparse.cycles(self.target, rows, taps, channels, columns, share) + packing * (
            not fixed
        )

    def _shortened(
        self, x: Tensor, matrix: Tensor, windows: Windows, rows: int, fixed: bool
    ) -> Any:
        """A product by one of the methods that multiply less, if any of them pays."""
        depth, columns = matrix.shape
        plain = rows * depth * divide_up(columns, self.target.lanes) * PLAIN_CYCLES
        if self._sparse_cycles(x, matrix, rows, fixed) < plain:
            form = Form(columns, sparse.panel_vectors(self.target, columns), True)
            packed = Pack(form.vectors * self.target.lanes)(matrix)
            return sparse.SparseConvolution(windows, form)(x, packed, _probes(matrix))
        if self.in_loop or not pairs.pays(self.target, rows, depth, columns, fixed):
            return None
        return pairs.PairedConvolution(windows, columns)(
            x, pairs.balanced_panels(self.target, matrix)
        )

    def convolution(
        self, x: Tensor, weight: Tensor, windows: Windows, groups: int, fixed: bool
    ) -> Any:
        *sizes, depth, outputs = weight.shape
        if windows == POINT and groups == 1:
            return self._product(x, weight.reshape(depth, outputs), fixed)
        if depth == 1 and groups > 1:
            return Slide(WEIGHTED, windows)(_repeated(x, outputs // groups), weight)[0]
        if self._mixes_lanes(depth, outputs, groups):
            return Slide(WEIGHTED, windows, group=depth)(x, weight)[0]
        if groups == 1:
            if _is_unstrided(windows) and self._is_narrow(depth, outputs, math.prod(sizes)):
                shares = weight.transpose(2, 0, 1, 3).reshape(depth, -1)
                return Slide(SHIFTED, windows)(self._product(x, shares, fixed))[0]
            if (y := self._transformed(x, weight, windows, fixed, OUTLIERS)) is not None:
                return y
        if groups == 1 and depth >= self.target.lanes:
            rows, matrix = math.prod(slid_shape(windows, x.shape, 1)), weight.reshape(-1, outputs)
            if (y := self._shortened(x, matrix, windows, rows, fixed)) is not None:
                return y
        if depth < self.target.lanes:  # short taps would not repay a test for padding each
            x, windows = _padded(x, windows)
        matrix = weight.reshape(math.prod(sizes) * depth, groups, -1).transpose(1, 0, 2)
        right, form = self._panels(matrix, math.prod(x.shape[:3]), fixed)
        return DirectConvolution(windows, form)(x, right)

    def _transformed(
        self, x: Tensor, weight: Tensor, windows: Windows, fixed: bool, guard: str
    ) -> Any:
        """A convolution in planes or by Winograd, if either pays."""
        overread = 4 * (4 * self.target.lanes + windows[1].span)
        share = 2 if weight.shape[2] <= 8 else 4  # more channels take longer to turn into planes
        is_planar = share * weight.shape[3] <= self.target.lanes and overread <= SLACK
        if is_planar and _is_unstrided(windows):
            margins = [(window.before, window.after) for window in windows]
            planes = pad(x.transpose(0, 3, 1, 2), ((0, 0), (0, 0), *margins))
            return PlanarConvolution(_unpadded(windows))(planes, weight)
        if not Lattice.suits(windows):
            return None
        lattice = Lattice(x.shape, windows)
        rival = self._sparse_cycles(x, weight, math.prod(slid_shape(windows, x.shape, 1)), fixed)
        y = winograd.convolve(
            self.target, lattice.split(x), weight, lattice.dense, fixed, guard, rival
        )
        return y if y is None else lattice.merged(y)

    def _mixes_lanes(self, depth: int, outputs: int, groups: int) -> bool:
        """Whether several groups fit one vector, and give as many channels as they take."""
        return groups > 1 and outputs == depth * groups and self.target.lanes // 2 % depth == 0

    def _is_narrow(self, depth: int, columns: int, taps: int) -> bool:
        """Whether it pays to fill the outputs' idle lanes with all taps, which takes memory."""
        lanes = self.target.lanes
        return depth * (lanes - columns) > 6 * lanes and taps * columns <= min(16 * depth, 1024)

    def transposed(
        self, y: Tensor, weight: Tensor, operator: TransposedConvolution, fixed: bool
    ) -> Any:
        windows, groups, extents = operator.windows, operator.groups, operator.extents
        *sizes, depth, outputs = weight.shape
        if windows == POINT and groups == 1:
            return self._product(y, flipped(weight.reshape(depth, outputs)), fixed)
        if depth == 1 and groups > 1:
            x = Slide(WEIGHTED, windows, extents)(y, weight)[0]
            return x if outputs == groups else x.reshape(*x.shape[:3], groups, -1).sum(4)
        if self._mixes_lanes(depth, outputs, groups):
            turned = weight.reshape(-1, depth, groups, depth).transpose(0, 3, 2, 1)
            return Slide(WEIGHTED, windows, extents, group=depth)(y, turned)[0]
        if groups == 1 and self._is_narrow(outputs, depth, math.prod(sizes)):
            shares = self._product(y, flipped(weight.reshape(-1, outputs)), fixed)
            return Slide(SHIFTED, windows, extents)(shares)[0]
        if groups == 1 and all(w.stride == 1 and max(w.before, w.after) < w.span for w in windows):
            # The transpose of a convolution with stride 1 is one with the weights mirrored.
            rows, columns = (
                w._replace(before=w.span - 1 - w.before, after=w.span - 1 - w.after)
                for w in windows
            )
            guard = NON_FINITE if operator.of_gradient else OUTLIERS
            mirror = Slice((*[range(size)[::-1] for size in sizes], range(depth), range(outputs)))
            x = self._transformed(y, flipped(mirror(weight)), (rows, columns), fixed, guard)
            if x is not None:
                return x
        split = weight.reshape(math.prod(sizes), depth, groups, -1).transpose(2, 0, 3, 1)
        right, form = self._panels(split.reshape(groups, -1, depth), math.prod(y.shape[:3]), fixed)
        return DirectConvolution(windows, form, extents)(y, right)

    def weight_gradient(self, x: Tensor, cotangent: Tensor, windows: Windows, groups: int) -> Any:
        depth, outputs = x.shape[3] // groups, cotangent.shape[3]
        if depth == 1 and groups > 1:
            x = _repeated(x, outputs // groups)
            return DepthwiseWeightGradient(windows, 1)(x, cotangent).sum(0)
        if self._mixes_lanes(depth, outputs, groups):
            return DepthwiseWeightGradient(windows, depth)(x, cotangent).sum(0)
        # Grids of unequal size would be padded, and zero times a NaN would reach other taps.
        sides = zip(windows, cotangent.shape[1:3], strict=True)
        if (
            groups == 1
            and Lattice.suits(windows)
            and all(extent % w.dilation == 0 for w, extent in sides)
        ):
            lattice = Lattice(x.shape, windows)
            pair = lattice.split(x), lattice.split_outputs(cotangent)
            if (found := winograd.weight_gradient(self.target, *pair, lattice.dense)) is not None:
                return found
        return self._direct_gradient(x, cotangent, windows, groups)

    def _direct_gradient(
        self, x: Tensor, cotangent: Tensor, windows: Windows, groups: int, *count: Tensor
    ) -> Any:
        x, windows = _padded(x, windows)
        depth, outputs = x.shape[3] // groups, cotangent.shape[3]
        pixels, weights = cotangent.size // outputs, windows[0].size * windows[1].size * depth
        # Parts let threads share the pixels, but each is another gradient to write and add.
        affordable = pixels * (depth + outputs // groups) // (8 * weights * outputs // groups)
        cycles = pixels * weights * divide_up(outputs, self.target.lanes) / 2
        parts = item_count(cycles, min(64, affordable))
        if count and 4 * weights * outputs <= self.target.level2 // 2:
            parts = max(parts, 2)  # or the first long sequence would need a kernel to add them
        return DirectWeightGradient(windows, groups, parts)(x, cotangent, *count).sum(0)


def _selected(body: Body, target: Target, in_loop: bool, *orders: Order | None) -> Body:
    """`body` with its kernels, capturing each tensor as it is stored, by its `stored_order`."""
    given = list(zip(body.captured, orders, strict=True))
    stored = arguments_like(x.transpose(order) if order else x for x, order in given)
    views = {
        x: argument.transpose(inverse(order)) if order else argument
        for (x, order), argument in zip(given, stored, strict=True)
    }
    body = body.giving(substitute(body.results, views), captured=stored)
    if any(isinstance(node.operator, Transpose) for node in body.graph.nodes):
        body = body.rewritten(choose_layouts(body.graph))
    fixed = body.graph.users.keys() - body.varying.keys()
    return body.rewritten(body.graph.rewrite(Selection(body.graph, target, fixed, in_loop)))


def _is_unstrided(windows: Windows) -> bool:
    return all(window.stride == 1 for window in windows)


def _probes(matrix: Tensor) -> Tensor:
    return (matrix * 0).sum(1)


def _repeated(x: Tensor, times: int) -> Tensor:
    """Each channel `times` times."""
    if times == 1:
        return x
    return broadcast(x.reshape(*x.shape, 1), (*x.shape, times)).reshape(*x.shape[:3], -1)


def _padded(x: Tensor, windows: Windows) -> tuple[Tensor, Windows]:
    return pad(x, ((0, 0), *[(w.before, w.after) for w in windows], (0, 0))), _unpadded(windows)


def _unpadded(windows: Windows) -> Windows:
    return windows[0]._replace(before=0, after=0), windows[1]._replace(before=0, after=0)
