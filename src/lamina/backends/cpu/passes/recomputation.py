"""Computing cheap activations again in the backward pass, instead of keeping them until then."""

from dataclasses import dataclass
from typing import NamedTuple

from lamina.backends.cpu.kernels.elementwise import functions
from lamina.ir.context import Phase
from lamina.ir.graph import Graph, Node, Operator
from lamina.ir.primitives.elementwise import Elementwise
from lamina.ir.tensor import Spec, Tensor
from lamina.tables import Activity

LARGE = 1 << 18
"""Elements. Smaller activations stay in the cache, and are not worth another kernel."""
MOST_SOURCES, MOST_INSTRUCTIONS = 3, 16


@dataclass(frozen=True)
class Later(Operator):
    """Its input, but what follows from it waits until a kernel needs the result."""

    def infer(self, x: Tensor) -> Spec:
        return x.spec


class Recipe(NamedTuple):
    """The large tensors that a value follows from, and about how many instructions that takes."""

    sources: frozenset[Tensor]
    cost: int = 0


def _is_late(user: Node | None) -> bool:
    return user is not None and user.origin.phase is Phase.BACKWARD


def _is_elementwise(user: Node | None) -> bool:
    return user is not None and isinstance(user.operator, Elementwise)


def _recipes(graph: Graph) -> tuple[dict[Tensor, Recipe], set[Tensor]]:
    """How to compute large forward values, and those that kernels read but need not be kept."""
    forward = [
        node
        for node in graph.nodes
        if _is_elementwise(node) and not _is_late(node) and node.outputs[0].size >= LARGE
    ]
    stored = {y for y, users in graph.users.items() if not all(map(_is_elementwise, users))}
    needed = {y for y, users in graph.users.items() if any(map(_is_late, users))}
    for node in reversed(forward):  # what is not stored is computed from its inputs anyway
        if node.outputs[0] in needed and node.outputs[0] not in stored:
            needed.update(node.inputs)
    recipes: dict[Tensor, Recipe] = {}
    dropped = set()
    for node in forward:
        (y,) = node.outputs
        assert isinstance(node.operator, Elementwise)
        parts = [
            recipes.get(x, Recipe(frozenset([x]))) for x in {*node.inputs} if 16 * x.size > y.size
        ]
        sources = frozenset().union(*(part.sources for part in parts))
        cost = sum(part.cost for part in parts) + functions.cost(node.operator.function)
        is_cheap = len(sources) <= MOST_SOURCES and cost <= MOST_INSTRUCTIONS
        if is_cheap and all(x in needed and x.shape == y.shape for x in sources):
            recipes[y] = Recipe(sources, cost)
            dropped.update({y} & stored & needed)
    return recipes, dropped


def recompute(graph: Graph) -> Graph:
    """Of values and a cheap function of them, such as a normalised copy, keep only the first."""
    if not any(y.size >= LARGE and _is_late(y.node) for y in graph.users):
        return graph
    recipes, dropped = _recipes(graph)
    copies: dict[tuple[Tensor, Tensor, bool], Tensor] = {}

    def again(goal: Tensor, old: Tensor, new: Tensor, waits: bool) -> Tensor:
        """A copy that `waits` is stored just before it is read. Others dissolve into the reader."""
        if (key := (goal, old, waits)) not in copies:
            if old in recipes:
                pairs = zip(old.node.inputs, new.node.inputs, strict=True)
                inputs = [again(goal, x, y, waits) if x.size == old.size else y for x, y in pairs]
                copies[key] = old.node.operator(*inputs)
            else:
                copies[key] = Later()(new) if waits else new
        return copies[key]

    def rule(node: Node, inputs: list[Tensor]) -> Activity:
        if not _is_late(node):
            return None
        return node.on(
            [
                again(old, old, new, len(recipes[old].sources) > 1 or not _is_elementwise(node))
                if old in dropped
                else new
                for old, new in zip(node.inputs, inputs, strict=True)
            ]
        )

    return graph.rewrite(rule) if dropped else graph
