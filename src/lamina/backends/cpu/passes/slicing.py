"""Running a chain of kernels on one slice of their rows after another.

What passes between them then stays in one core's cache, and no thread waits for another. That
suits attention, whose scores are far larger than its inputs, and convolutions on large batches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from lamina import tables
from lamina.backends.cpu.target import Target
from lamina.ir import context
from lamina.ir.context import Phase
from lamina.ir.graph import Graph, Node, Operator
from lamina.ir.primitives.convolution import Convolution, TransposedConvolution
from lamina.ir.primitives.elementwise import Cast, Elementwise
from lamina.ir.primitives.leaves import scalar_value
from lamina.ir.primitives.matmul import MatMul
from lamina.ir.primitives.pooling import MaxPool, SumPool
from lamina.ir.primitives.reduction import Reduce
from lamina.ir.recurrence.bodies import Argument, Body, reapplied
from lamina.ir.tensor import Shape, Spec, Tensor

CONVOLUTIONS = Convolution | TransposedConvolution
HEAVY = MatMul | CONVOLUTIONS | MaxPool | SumPool
WEIGHT_BYTES = 16
"""What a weight may take once Winograd has transformed it."""
LEAST_QUERIES = 256
"""Each slice packs the keys and values for itself, which fewer rows would not repay."""
LEAST_PRODUCTS, LEAST_BATCHES = 8, 32
"""The fewest slices of each kind of chain. Each is one thread's, so few would leave cores idle."""


@dataclass(frozen=True, eq=False)
class Slices(Operator):
    """`body` on each cell of a `grid` over the leading axes: `(steps, captured)` to its outputs.

    A step whose extent along such an axis is the same as in the body is not cut there.
    """

    body: Body
    grid: Shape

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, steps: list[Tensor], captured: list[Tensor]) -> list[Spec]:
        rank = len(self.grid)
        return [
            Spec((*map(math.prod, zip(self.grid, y.shape, strict=False)), *y.shape[rank:]), y.dtype)
            for y in self.body.outputs
        ]


@dataclass
class Chain:
    """Nodes whose results begin with the axes `leading`, along which nothing is mixed."""

    leading: Shape
    grid: Shape
    room: int
    """The bytes of weights that may still join, and stay in the second cache."""
    nodes: list[Node] = field(default_factory=list)
    made: set[Tensor] = field(default_factory=set)

    def cut_axes(self, node: Node, position: int) -> list[int]:
        """The axes along which an operand is cut."""
        cut = (axis for axis, count in enumerate(self.grid) if count > 1)
        return [axis for axis in cut if node.operand_axes(axis)[position] is not None]

    def keeps_apart(self, node: Node) -> bool:
        """Whether `node` has the chain's leading axes, and mixes nothing along them."""
        y, first = node.outputs[0], (self.nodes or [node])[0].outputs[0]
        if y.ndim != first.ndim or y.shape[: len(self.leading)] != self.leading:
            return False
        made = [position for position, x in enumerate(node.inputs) if x in self.made]
        rules = enumerate(node.operand_axes(axis) for axis in range(len(self.leading)))
        return all(
            any(each is not None for each in axes) and all(axes[at] == axis for at in made)
            for axis, axes in rules
        )

    def take(self, node: Node) -> bool:
        """Let `node` join if it can. Returns whether it did."""
        weights = 0
        match node.operator:
            case Elementwise() | Cast() | Reduce():
                gains = not self.made.isdisjoint(node.inputs)
            case MatMul():
                gains = node.inputs[1].ndim > 2 and node.inputs[1] not in self.made
            case Convolution() | TransposedConvolution():
                weights = WEIGHT_BYTES * node.inputs[1].size
                gains = weights <= self.room
            case operator:
                gains = isinstance(operator, MaxPool | SumPool)
        if gains and self.keeps_apart(node) and all(x.size for x in (*node.outputs, *node.inputs)):
            self.nodes.append(node)
            self.made.update(node.outputs)
            self.room -= weights
            return True
        return False

    def body(self, results: list[Tensor]) -> tuple[Body, list[Tensor], list[Tensor]]:
        """The body for one slice, with the tensors that are its steps and that it captures."""
        inner: dict[Tensor, Tensor] = {}
        arguments: dict[tuple[int, Shape], tuple[Tensor, Tensor]] = {}

        def operand(node: Node, position: int, x: Tensor) -> Tensor:
            if x in inner or (x.size == 1 and scalar_value(x) is not None):
                return inner.get(x, x)
            axes = self.cut_axes(node, position)
            whole = (1,) * (node.outputs[0].ndim - x.ndim) + x.shape if axes else x.shape
            shape = tuple(n // self.grid[at] if at in axes else n for at, n in enumerate(whole))
            if (key := (id(x), shape)) not in arguments:
                arguments[key] = x, Argument(shape, x.dtype)()
            return arguments[key][1]

        for node in self.nodes:
            operands = [operand(node, *pair) for pair in enumerate(node.inputs)]
            inner.update(zip(node.outputs, reapplied(node, operands), strict=True))
        steps = {part: whole for whole, part in arguments.values() if part.size < whole.size}
        captured = {part: whole for whole, part in arguments.values() if part not in steps}
        body = Body(list(steps), [], list(captured), [inner[y] for y in results], [])
        return body, list(steps.values()), list(captured.values())


def _grid(leading: Shape, row_bytes: int, budget: int, least: int) -> Shape:
    """The coarsest cuts, from the first axis on, into `least` slices that fit the `budget`."""
    grid = [1] * len(leading)
    for axis, extent in enumerate(leading):
        inner, made = row_bytes * math.prod(leading[axis + 1 :]), math.prod(grid)
        is_query = axis > 0 and axis == len(leading) - 1
        finest = extent // LEAST_QUERIES if is_query else extent
        for count in (n for n in range(1, min(finest, 4096) + 1) if extent % n == 0):
            grid[axis] = count
            if inner * extent // count <= budget and made * count >= least:
                return tuple(grid)
    return tuple(grid)


def _begun(node: Node, target: Target) -> Chain | None:
    """The chain that starts with `node`, if its result would not stay in the cache."""
    if not isinstance(node.operator, MatMul | CONVOLUTIONS):
        return None
    y, is_product = node.outputs[0], isinstance(node.operator, MatMul)
    if 4 * y.size <= target.level2 // 2:
        return None
    leading, least = (y.shape[:-1], LEAST_PRODUCTS) if is_product else (y.shape[:1], LEAST_BATCHES)
    grid = _grid(leading, 4 * y.size // math.prod(leading), target.level2 // 8, least)
    chain = Chain(leading, grid, target.level2 // 2)
    return chain if math.prod(grid) >= least and chain.take(node) else None


def _chains(graph: Graph, target: Target) -> Iterator[Chain]:
    """Each ends before anything else reads from it, so it can run where its last node stands."""
    chain = None
    for node in graph.nodes:
        if chain and chain.take(node):
            continue
        begun = _begun(node, target)
        if chain and (begun or not chain.made.isdisjoint(node.inputs)):
            yield chain
            chain = None
        chain = begun or chain
    yield from [chain] if chain else []


def slice_chains(graph: Graph, target: Target) -> Graph:
    """Gradients need most of what would stay in the cache, so graphs that have any are left."""
    if any(node.origin.phase is Phase.BACKWARD for node in graph.nodes):
        return graph
    chains = [
        chain
        for chain in _chains(graph, target)
        if sum(isinstance(node.operator, HEAVY) for node in chain.nodes) > 1
    ]
    if not chains:
        return graph
    owners: dict[Node | None, Chain] = {node: chain for chain in chains for node in chain.nodes}
    new: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if (chain := owners.get(node)) is None:
            results = node.on([new[x] for x in node.inputs])
            new.update(zip(node.outputs, tables.leaves(results), strict=True))
        elif node is chain.nodes[-1]:
            made = (y for member in chain.nodes for y in member.outputs)
            wanted = [y for y in made if any(owners.get(u) is not chain for u in graph.users[y])]
            body, steps, captured = chain.body(wanted)
            rank = wanted[0].ndim
            with context.setting(context.origin, chain.nodes[0].origin):
                steps = [new[x].reshape((1,) * (rank - x.ndim) + x.shape) for x in steps]
                results = Slices(body, chain.grid)(steps, [new[x] for x in captured])
            new.update(zip(wanted, results, strict=True))
    outputs = graph.output_structure.fill(new[y] for y in graph.outputs)
    return graph.replacing(outputs, [new[effect] for effect in graph.effects])
