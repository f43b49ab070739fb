"""Which tensors the file has in half precision. Traced tensors do not tell, being float32."""

from collections.abc import Mapping

from lamina.interop.onnx import schemas
from lamina.interop.onnx.operators.casts import HALVES
from lamina.interop.onnx.program import Block, Operation


def mark_casts(block: Block, outer: Mapping[str, int]) -> dict[str, int]:
    """Give a `CastLike` of such a tensor its type as `to`. Returns the types of all, by name."""
    halves = dict(outer)
    for operation in block.operations:
        if operation.refusal is None:
            elements = _elements(operation, halves)
            pairs = zip(operation.writes, elements, strict=False)
            halves.update((name, element) for name, element in pairs if name and element in HALVES)
            if operation.kind == "CastLike" and operation.writes[0] in halves:
                operation.attributes["to"] = halves[operation.writes[0]]
    return halves


def _elements(operation: Operation, halves: Mapping[str, int]) -> list[int]:
    """ONNX's number for the type of each output, or 0 if that is no half."""
    if element := operation.element or operation.attributes.get("to"):
        return [element]
    if operation.branches:
        marked = [(each, mark_casts(each, halves)) for each in operation.branches.values()]
        branch, inner = marked[0]
        return [inner.get(name, 0) for name in branch.outputs]
    if halves.keys().isdisjoint(operation.reads):
        return []
    sources = schemas.type_sources(operation)
    return [0 if source is None else halves.get(source, 0) for source in sources]
