"""Reverse-mode differentiation. Gradients are ordinary nodes, so they fuse like any others."""

from collections.abc import Mapping, Sequence

from lamina import tables
from lamina.errors import located
from lamina.ir import context
from lamina.ir.context import Phase
from lamina.ir.graph import ancestry
from lamina.ir.primitives.elementwise import Zero, cast, narrowed
from lamina.ir.primitives.leaves import Float64Input
from lamina.ir.primitives.movement import full
from lamina.ir.primitives.reduction import sum_to
from lamina.ir.tensor import Tensor
from lamina.tables import Activity


def gradients(seeds: Sequence[tuple[Tensor, Tensor]], targets: Sequence[Tensor]) -> list[Tensor]:
    """The cotangent of each of `targets`, and zeros for one that no gradient reaches."""
    cotangents = backpropagate(seeds, targets)
    return [or_zeros(cotangents, target) for target in targets]


def backpropagate(
    seeds: Sequence[tuple[Tensor, Tensor]], targets: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """The cotangents of those `targets` that a gradient reaches from `(tensor, cotangent)` pairs.

    The graph must have been through `passes.expand`.
    """
    nodes = ancestry(tensor for tensor, _ in seeds)
    varying = {target for target in targets if target.dtype.kind == "f"}
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(output for output in node.outputs if output.dtype.kind == "f")

    cotangents: dict[Tensor, Tensor] = {}
    reached: set[Tensor] = set()  # also by zeros, which are never computed with

    def accumulate(tensor: Tensor, share: Tensor | Zero) -> None:
        if tensor not in varying:
            return
        reached.add(tensor)
        if not isinstance(share, Zero):
            share = cast(sum_to(share, tensor.shape), tensor.dtype)
            cotangents[tensor] = cotangents[tensor] + share if tensor in cotangents else share

    def distribute(argument: Activity, share: Activity, is_zero: bool) -> None:
        """Any part of a table of shares may be None."""
        if tables.is_table(share):
            for pair in zip(tables.entries(argument), tables.entries(share), strict=True):
                distribute(*pair, is_zero)
        elif share is not None:
            accumulate(argument, Zero() if is_zero else share)

    for tensor, seed in seeds:
        accumulate(tensor, seed)
    for node in reversed(nodes):
        if varying.isdisjoint(node.inputs) or reached.isdisjoint(node.outputs):
            continue
        backward = node.origin._replace(phase=Phase.BACKWARD)
        with context.setting(context.origin, backward), located(node.origin.label):
            incoming = node.structure.fill(or_zeros(cotangents, output) for output in node.outputs)
            arguments = node.arguments(node.inputs)
            shares = node.operator.gradient(incoming, node.result, *arguments)
            distribute(list(arguments), list(shares), cotangents.keys().isdisjoint(node.outputs))
    return {target: or_zeros(cotangents, target) for target in targets if target in reached}


def or_zeros(cotangents: Mapping[Tensor, Tensor], tensor: Tensor) -> Tensor:
    """The cotangent of `tensor`, in the type that it was traced with."""
    found = cotangents[tensor] if tensor in cotangents else full(tensor.shape, 0, tensor.dtype)
    return narrowed(found) if isinstance(tensor.node.operator, Float64Input) else found
