"""Computing values where they are wanted, instead of copying them there."""

from collections.abc import Sequence
from dataclasses import dataclass

from lamina.ir import context
from lamina.ir.graph import Graph, Node, Operator
from lamina.ir.primitives.movement import Concatenate, View
from lamina.ir.tensor import Spec, Tensor


@dataclass(frozen=True)
class Place(Operator):
    """Its input, in memory of its own. It fuses with whatever computes that input."""

    def infer(self, x: Tensor) -> Spec:
        return x.spec


def _placed(x: Tensor) -> Tensor:
    with context.setting(context.origin, x.node.origin):
        placed: Tensor = Place()(x)
    return placed


def with_placed_parts(graph: Graph) -> Graph:
    """`graph`, where each part of a concatenation is a `Place`."""

    def rule(node: Node, inputs: list[Tensor]) -> Tensor | None:
        if not isinstance(node.operator, Concatenate):
            return None
        joined: Tensor = node.operator(*[_placed(x) for x in inputs if x.size])
        return joined

    joins = any(isinstance(node.operator, Concatenate) for node in graph.nodes)
    return graph.rewrite(rule) if joins else graph


def with_placed_outputs(graph: Graph, carries: int) -> Graph:
    """`graph`, where each output has memory of its own. The last `carries` are `Place`s."""
    outputs: dict[Tensor, None] = {}
    for index, y in enumerate(graph.outputs):
        is_whole = isinstance(y.node.operator, Concatenate) and index < len(graph.outputs) - carries
        outputs[y if is_whole and y not in outputs else _placed(y)] = None
    return graph.replacing(list(outputs), graph.effects)


def underlying(x: Tensor) -> Tensor:
    """The tensor whose memory `x` is a view of."""
    while isinstance(x.node.operator, View):
        x = x.node.inputs[0]
    return x


def last_reads(reads: Sequence[Sequence[Tensor]]) -> dict[Tensor, int]:
    """For the memory that each step reads, the number of the last step to do so."""
    return {underlying(x): number for number, tensors in enumerate(reads) for x in tensors}
