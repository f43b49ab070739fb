"""Hoisting what depends only on parameters out of the call. It is computed when they change."""

from collections.abc import Callable
from dataclasses import dataclass

from lamina.backends.cpu.execute.plan import Plan, Prepared, Workspace
from lamina.backends.cpu.passes.layout import Store, Stored, underlying
from lamina.ir.context import Phase
from lamina.ir.graph import Graph, Node, Operator, ancestry
from lamina.ir.primitives.effects import Require
from lamina.ir.primitives.elementwise import Cast, Elementwise
from lamina.ir.primitives.host import HostCall
from lamina.ir.primitives.leaves import Constant, Input, Iota
from lamina.ir.primitives.movement import View
from lamina.ir.recurrence.loops import Loop
from lamina.ir.tensor import Spec, Tensor


@dataclass(frozen=True)
class LoadPrepared(Operator):
    """A value that was prepared before the call."""

    prepared: Prepared

    def infer(self) -> Spec:
        return self.prepared.plan.results[0]


def fixed_tensors(graph: Graph) -> set[Tensor]:
    """The tensors that depend only on constants and on parameters that `graph` does not assign."""
    assigned = {node.operator.parameter for node in graph.nodes if isinstance(node.operator, Store)}
    if any(node.origin.phase is Phase.BACKWARD for node in graph.nodes) and not any(
        parameter.trainable for parameter in assigned
    ):  # whoever asks for gradients will probably update the parameters before the next call
        stored = [n.operator.parameter for n in graph.nodes if isinstance(n.operator, Stored)]
        assigned.update(parameter for parameter in stored if parameter.trainable)
    fixed: set[Tensor] = set()
    for node in graph.nodes:
        if not fixed.issuperset(node.inputs):
            continue
        operator = node.operator
        varies = (
            isinstance(operator, Input | Require | Store)
            or _calls_python(node)
            or (isinstance(operator, Stored) and operator.parameter in assigned)
        )
        if not varies:
            fixed.update(node.outputs)
    return fixed


def _calls_python(node: Node) -> bool:
    if isinstance(node.operator, Loop):
        return any(map(_calls_python, node.operator.body.graph.nodes))
    return isinstance(node.operator, HostCall)


def hoist(
    graph: Graph, workspace: Workspace, assemble: Callable[[Graph], Plan]
) -> tuple[Graph, list[Prepared]]:
    """`graph` reading prepared values, and those values. Plans for other shapes share them."""
    fixed = fixed_tensors(graph)
    needed = [x for node in graph.nodes if fixed.isdisjoint(node.outputs) for x in node.inputs]
    found: dict[Tensor, Prepared] = {}
    for tensor in dict.fromkeys(map(underlying, needed)):
        if (
            tensor not in fixed
            or tensor.size <= 1
            or not tensor.node.inputs
            or len(tensor.node.outputs) > 1
        ):
            continue
        nodes = ancestry([tensor])
        if all(isinstance(n.operator, Constant | Iota | View | Elementwise | Cast) for n in nodes):
            continue  # as cheap to generate as to load
        numbers = {output: i for i, output in enumerate(y for node in nodes for y in node.outputs)}
        key = tuple((node.operator, tuple(numbers[x] for x in node.inputs)) for node in nodes)
        prepared = workspace.prepared.get(key)
        if prepared is None:
            sources = [n.operator.parameter for n in nodes if isinstance(n.operator, Stored)]
            prepared = workspace.prepared[key] = Prepared(assemble(Graph([], tensor)), sources)
        found[tensor] = prepared

    def rule(node: Node, inputs: list[Tensor]) -> Tensor | None:
        return (
            LoadPrepared(found[node.outputs[0]])()
            if node.outputs and node.outputs[0] in found
            else None
        )

    return graph.rewrite(rule) if found else graph, list(found.values())
