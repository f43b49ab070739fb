"""The CPU back end's passes, in their order."""

from lamina.backends.cpu import target
from lamina.backends.cpu.codegen import jit
from lamina.backends.cpu.execute.plan import Plan, Prepared, Workspace
from lamina.backends.cpu.lower.lowering import lower
from lamina.backends.cpu.passes.hoisting import fixed_tensors, hoist
from lamina.backends.cpu.passes.layout import Stored, choose_layouts
from lamina.backends.cpu.passes.recomputation import recompute
from lamina.backends.cpu.passes.slicing import slice_chains
from lamina.backends.cpu.selection.rule import Selection
from lamina.ir.graph import Graph


def compile_graph(graph: Graph, workspace: Workspace) -> Plan:
    """The plan for a graph of primitives."""
    description = target.current()
    with jit.lock:
        graph = choose_layouts(graph)
        parameters = [n.operator.parameter for n in graph.nodes if isinstance(n.operator, Stored)]
        extents = {extent for parameter in parameters for extent in parameter.shape}

        def assemble(graph: Graph, prepared: list[Prepared], workspace: Workspace) -> Plan:
            builder = lower(graph, description, extents, workspace)
            results = [tensor.spec for tensor in graph.outputs]
            return Plan(builder.entries, builder.slots, results, prepared, workspace)

        graph = slice_chains(graph, description)
        graph = recompute(graph.rewrite(Selection(graph, description, fixed_tensors(graph))))
        graph, prepared = hoist(graph, workspace, lambda part: assemble(part, [], Workspace()))
        return assemble(graph, prepared, workspace)
