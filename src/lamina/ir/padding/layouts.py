"""Where the batch and the length lie in each tensor, and which nodes keep tokens apart."""

import math
from typing import NamedTuple

from lamina.ir.composites.basic import LogSoftMax, Pointwise, SoftMax
from lamina.ir.composites.normalization import Moments, Standardize
from lamina.ir.composites.spatial import Channelwise
from lamina.ir.composites.surrogates import StraightThrough
from lamina.ir.graph import Graph, Node, OperandAxes
from lamina.ir.primitives.attention import Attention
from lamina.ir.primitives.elementwise import Elementwise, broadcast_axes
from lamina.ir.primitives.movement import Reshape
from lamina.ir.tensor import Shape, Tensor


class Factor(NamedTuple):
    """The batch or the length as a part of `axis`, which may merge it with others."""

    axis: int
    stride: int = 1
    """How far along the axis its next index lies."""


class Layout(NamedTuple):
    """The factors of a tensor. One that is None is missing, as a batch of 1 always is."""

    batch: Factor | None
    length: Factor | None


WHOLE = Layout(None, None)
"""Of an operand that all tokens share, such as a weight."""


class Tokens:
    """The tensors of a graph that have an entry for each of `batch` × `length` tokens.

    Which axis counts as which is a guess from the shapes. A wrong one only packs less.
    """

    def __init__(self, graph: Graph, batch: int, length: int) -> None:
        self.batch, self.length = self.extents = batch, length
        self.leading = Layout(None if batch == 1 else Factor(0), Factor(1))
        self.layouts: dict[Tensor, Layout] = {}
        for node in graph.nodes:
            for y in node.outputs:
                if y.size != 0 and (layout := self._inherited(node, y) or self._evident(y.shape)):
                    self.layouts[y] = layout

    def is_complete(self, layout: Layout) -> bool:
        return layout.length is not None and (layout.batch is not None or self.batch == 1)

    def _evident(self, shape: Shape) -> Layout | None:
        batch = None if self.batch == 1 or self.batch not in shape else shape.index(self.batch)
        lengths = [axis for axis, n in enumerate(shape) if n == self.length and axis != batch]
        if lengths and (batch is not None or self.batch == 1):
            return Layout(None if batch is None else Factor(batch), Factor(lengths[0]))
        if (total := self.batch * self.length) in shape:
            return Layout(Factor(shape.index(total), self.length), Factor(shape.index(total)))
        return None

    def _inherited(self, node: Node, y: Tensor) -> Layout | None:
        known = [(at, self.layouts[x]) for at, x in enumerate(node.inputs) if x in self.layouts]
        if isinstance(node.operator, Attention):
            return self.leading if y.shape[:2] == self.extents else None
        if known and isinstance(node.operator, Reshape):
            return self._reshaped(known[0][1], node.inputs[0].shape, y.shape)
        rules = [_operand_axes(node, axis) for axis in range(y.ndim)] if known else []
        for at, layout in known:
            moved = {axes[at]: axis for axis, axes in enumerate(rules)}
            batch, length = (
                Factor(moved[each.axis], each.stride) if each and each.axis in moved else None
                for each in layout
            )
            if self.is_complete(found := Layout(batch, length)):
                return found
        return None

    def _reshaped(self, layout: Layout, before: Shape, after: Shape) -> Layout | None:
        """A reshape keeps each factor's distance in memory, but may cut it between two axes."""

        def moved(factor: Factor, extent: int) -> Factor | None:
            stride = distance(factor, before)
            for axis, size in enumerate(after):
                inner = math.prod(after[axis + 1 :])
                if stride % inner == 0 and size * inner % (stride * extent) == 0:
                    return Factor(axis, stride // inner)
            return None

        batch, length = (
            each and moved(each, n) for each, n in zip(layout, self.extents, strict=True)
        )
        return found if self.is_complete(found := Layout(batch, length)) else None

    def operand_layouts(self, node: Node) -> list[Layout] | None:
        """How `node` reads each operand, or None if a token's result needs other tokens."""
        layouts = {self.layouts.get(y) for y in node.outputs}
        layout = layouts.pop()
        if layouts or layout is None or not node.inputs or isinstance(node.operator, Attention):
            return None
        if any(x.size == 0 for x in node.inputs):
            return None
        if isinstance(node.operator, Reshape):
            source = self._reshaped(layout, node.outputs[0].shape, node.inputs[0].shape)
            return source and [source]
        rules = [each and _operand_axes(node, each.axis) for each in layout]

        def factor(own: Factor | None, axes: OperandAxes | None, at: int) -> Factor | None:
            axis = axes[at] if axes else None
            return None if own is None or axis is None else Factor(axis, own.stride)

        found = [
            Layout(factor(layout.batch, rules[0], at), factor(layout.length, rules[1], at))
            for at in range(len(node.inputs))
        ]
        if isinstance(node.operator, Elementwise):  # its operands can be broadcast beforehand
            return found
        is_apart = all(each == WHOLE or self.is_complete(each) for each in found)
        return found if is_apart and any(each != WHOLE for each in found) else None

    def packed_shape(self, shape: Shape, layout: Layout, count: int) -> Shape:
        """`shape` with a batch of 1 and a length of `count`."""
        packed = list(shape)
        for factor, old, new in zip(layout, self.extents, (1, count), strict=True):
            if factor:
                packed[factor.axis] = packed[factor.axis] // old * new
        return tuple(packed)


def distance(factor: Factor, shape: Shape) -> int:
    """How many elements lie between neighbours along `factor`, in row-major order."""
    return factor.stride * math.prod(shape[factor.axis + 1 :])


def _operand_axes(node: Node, axis: int) -> OperandAxes:
    """The axis rule, also of the composites that stay whole until they are differentiated."""
    operator, y = node.operator, node.outputs[0]
    if isinstance(operator, SoftMax | LogSoftMax):
        folded: tuple[int, ...] = (operator.axis % y.ndim,)
    elif isinstance(operator, Moments) or (
        isinstance(operator, Standardize) and operator.grouping.size == 1
    ):
        folded = operator.axes
    elif isinstance(operator, Pointwise | StraightThrough) and not isinstance(
        operator, Channelwise
    ):
        folded = ()
    else:
        return node.operand_axes(axis)
    return [None] * len(node.inputs) if axis in folded else broadcast_axes(axis, y, *node.inputs)
