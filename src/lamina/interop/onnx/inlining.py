"""Replacing calls of a model's own functions by their bodies, with `onnx.inliner`."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, defs, inliner

from lamina.errors import ConversionError, FormatError
from lamina.interop.onnx.limits import DEEPEST_NESTING, LARGEST_EXPANSION, NODE_BYTES
from lamina.interop.onnx.schemas import STANDARD_DOMAINS, standard_opset

Key: TypeAlias = tuple[str, str, str]
"""A function's domain, name and overload."""


def inlined(model: ModelProto, opset: int) -> Sequence[NodeProto]:
    """The nodes of the model's graph, with no calls among them. `model` is left as it is."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    if not functions:
        return [*model.graph.node]
    levels = _levels(functions)
    _require_modest(model.graph.node, functions, levels)
    # The inliner copies all that it is given, and needs of the weights only their names.
    outline, graph = ModelProto(), model.graph
    outline.graph.node.extend(graph.node)
    for each in (*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer)):
        outline.graph.input.add(name=each.name)
    # It ignores the defaults of attributes, so we add those to each level's calls as they appear.
    for level in levels:
        called = {key: functions[key] for key in _completed_calls(outline, level, functions)}
        for function in called.values():
            _require_same_meaning(function, opset)
            outline.functions.append(function)
            outline.functions[-1].ClearField("opset_import")
        try:
            outline = inliner.inline_local_functions(outline)
        except RuntimeError as error:
            raise FormatError(f"the model's functions are malformed: {error}") from error
    return [*outline.graph.node]


def _callee(node: NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _inner(attributes: Iterable[AttributeProto]) -> list[NodeProto]:
    return [node for each in attributes for graph in (each.g, *each.graphs) for node in graph.node]


def _walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        yield from _walk(_inner(node.attribute))


def _body(function: FunctionProto) -> Iterator[NodeProto]:
    return _walk([*function.node, *_inner(function.attribute_proto)])


def _levels(functions: Mapping[Key, FunctionProto]) -> list[list[Key]]:
    """The functions in groups, each of which calls only those after it."""
    sorter: graphlib.TopologicalSorter[Key] = graphlib.TopologicalSorter()
    for key, function in functions.items():
        sorter.add(key, *(each for each in map(_callee, _body(function)) if each in functions))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise FormatError(f"the function {error.args[1][0][1]!r} calls itself") from None
    levels: list[list[Key]] = []
    while level := sorter.get_ready():
        if len(levels) == DEEPEST_NESTING:
            raise FormatError(f"the model's functions are nested over {DEEPEST_NESTING} deep")
        levels.insert(0, [*level])
        sorter.done(*level)
    return levels


def _completed_calls(
    model: ModelProto, level: list[Key], functions: Mapping[Key, FunctionProto]
) -> set[Key]:
    """Give the calls of `level` the attributes that they leave to defaults. Returns the callees."""
    called, wanted = set(), set(level)
    for node in _walk(model.graph.node):
        if (key := _callee(node)) in wanted:
            given = {each.name for each in node.attribute}
            node.attribute.extend(x for x in functions[key].attribute_proto if x.name not in given)
            called.add(key)
    return called


def _require_same_meaning(function: FunctionProto, opset: int) -> None:
    """A function may import another opset than the model, if its operators are alike in both."""
    own = standard_opset(function.opset_import) or opset
    for kind in {node.op_type for node in _body(function) if node.domain in STANDARD_DOMAINS}:
        versions = {
            defs.has(kind, n) and defs.get_schema(kind, n).since_version for n in (own, opset)
        }
        if len(versions) > 1:
            raise ConversionError(
                f"the model cannot be run: the function {function.name!r} uses {kind} of opset "
                f"{own}, which is not supported in a model of opset {opset}"
            )


class _Extent(NamedTuple):
    """Upper bounds for some nodes, once they are inlined."""

    size: int = 0
    references: int = 0
    """How often they repeat an attribute of the function that they are in."""


def _extent(nodes: Iterable[NodeProto], known: Mapping[Key, _Extent]) -> _Extent:
    size = references = 0
    for node in nodes:
        callee, inner = known.get(_callee(node), _Extent()), _extent(_inner(node.attribute), known)
        copies = max(callee.references, 1)
        size += callee.size + copies * (inner.size + node.ByteSize()) + NODE_BYTES
        references += copies * (
            inner.references + sum(x.ref_attr_name != "" for x in node.attribute)
        )
    return _Extent(size, references)


def _require_modest(
    nodes: Sequence[NodeProto], functions: Mapping[Key, FunctionProto], levels: list[list[Key]]
) -> None:
    """A few lines of functions that each call the next twice can stand for billions of nodes."""
    known: dict[Key, _Extent] = {}
    for key in (key for level in reversed(levels) for key in level):
        function = functions[key]
        size, references = _extent(function.node, known)
        defaults = _extent([NodeProto(attribute=function.attribute_proto)], known).size
        known[key] = _Extent(size + references * defaults + function.ByteSize(), references)
    if _extent(nodes, known).size - _extent(nodes, {}).size > LARGEST_EXPANSION:
        raise FormatError(
            f"the model's functions expand to over {LARGEST_EXPANSION // NODE_BYTES:,} nodes or "
            f"{LARGEST_EXPANSION >> 20} MiB"
        )
