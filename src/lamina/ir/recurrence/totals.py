"""The gradients of a body's weights, as sums over all steps' rows at once, after the loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lamina.ir import context
from lamina.ir.graph import Node, ancestry
from lamina.ir.primitives.convolution import ConvolutionWeightGradient
from lamina.ir.primitives.elementwise import where
from lamina.ir.primitives.indexing import ScatterAdd
from lamina.ir.primitives.leaves import Iota
from lamina.ir.primitives.matmul import MatMul, flipped
from lamina.ir.primitives.movement import full
from lamina.ir.primitives.reduction import Reduce
from lamina.ir.recurrence.bodies import substitute
from lamina.ir.recurrence.loops import RowProduct
from lamina.ir.tensor import Tensor


class Totals:
    """`shares` are one step's, and follow from `sources`, which have `rows` rows."""

    def __init__(self, shares: Sequence[Tensor], sources: Iterable[Tensor], rows: int) -> None:
        self._shares, self._rows = shares, rows
        self._sums: dict[Node, list[Tensor]] = {}
        varying = set(sources)
        for node in ancestry(shares, varying):
            if not varying.isdisjoint(node.inputs):
                if operands := _summands(node, varying):
                    self._sums[node] = operands
                else:
                    varying.update(node.outputs)

    @property
    def operands(self) -> list[Tensor]:
        """What each step must keep."""
        return [tensor for operands in self._sums.values() for tensor in operands]

    def over(
        self, arrays: Sequence[Tensor], count: Tensor, outside: Mapping[Tensor, Tensor]
    ) -> list[Tensor]:
        """The totals, from the first `count` rows of a packed array for each of `operands`."""
        remaining, given = iter(arrays), dict(outside)
        for node, operands in self._sums.items():
            with context.setting(context.origin, node.origin):
                packed = [next(remaining) for _ in operands]
                total = _summed(node, packed, count * (operands[0].shape[0] // self._rows))
                given[node.outputs[0]] = total.reshape(node.outputs[0].shape)
        return substitute(self._shares, given)


def _summands(node: Node, varying: set[Tensor]) -> list[Tensor]:
    """The operands of `node` with their rows first, if it sums over those rows."""
    x = node.inputs[0]
    match node.operator:
        case MatMul() if node.outputs[0].ndim == 2 and node.inputs[1] in varying:
            return [flipped(x), node.inputs[1]]
        case Reduce("add", (0, *others)):
            within: Tensor = Reduce("add", tuple(others))(x) if others else x
            return [within.reshape(x.shape[0], within.size // x.shape[0])]
        case ConvolutionWeightGradient() | ScatterAdd():
            return list(node.inputs)
    return []


def _summed(node: Node, packed: list[Tensor], count: Tensor) -> Any:
    rows = packed[0].shape[0]
    if isinstance(node.operator, MatMul | Reduce):
        left, right = [full((rows, 1), 1, packed[0].dtype), *packed][-2:]
        return RowProduct()(left, right, count)
    real = [where(Iota((rows, *[1] * (x.ndim - 1)))() < count, x, 0) for x in packed]
    return node.operator(*real)
