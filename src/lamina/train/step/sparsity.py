"""Gradients that reach only some rows of a table, as an embedding's does."""

from lamina.ir.primitives.elementwise import Elementwise, where
from lamina.ir.primitives.indexing import FirstEqual, Gather, ScatterAdd
from lamina.ir.primitives.leaves import Iota
from lamina.ir.primitives.movement import Concatenate
from lamina.ir.tensor import Tensor
from lamina.nn.gradients import Learned


def narrowed(entry: Learned) -> Learned:
    """`entry` for just the rows that its gradient reaches, if those are few."""
    terms = _scattered(entry.gradient)
    if not terms or 2 * sum(positions.size for _, positions in terms) > len(entry.value):
        return entry
    rows, positions = (Concatenate(0)(*parts) for parts in zip(*terms, strict=True))
    first = FirstEqual(len(entry.value))(positions)
    # A row that comes again has its whole gradient at its first mention, and is written only there.
    distinct = where(first == Iota(first.shape)(), positions, -1)
    gradient = ScatterAdd(len(rows))(rows, first)
    return Learned(entry.parameter, Gather()(entry.value, positions), gradient, distinct)


def _scattered(gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
    """`(rows, positions)` for each scattered term, if `gradient` is a scaled sum of only those."""
    operator, inputs = gradient.node.operator, gradient.node.inputs
    if isinstance(operator, ScatterAdd):
        return [(inputs[0].reshape(inputs[1].size, *gradient.shape[1:]), inputs[1].reshape(-1))]
    if operator == Elementwise("multiply") and inputs[1].ndim == 0:
        return [(rows * inputs[1], positions) for rows, positions in _scattered(inputs[0])]
    if operator == Elementwise("add") and inputs[0].shape == inputs[1].shape:
        left, right = map(_scattered, inputs)
        return left + right if left and right else []
    return []
