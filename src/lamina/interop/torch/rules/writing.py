"""Assignment to a part of a tensor, as a new value of the whole."""

from collections.abc import Callable
from typing import Any

from lamina.interop.torch.rules.masking import selection
from lamina.interop.torch.rules.table import require, rule, rule_for
from lamina.ir import dtypes
from lamina.ir.composites.surrogates import StraightThrough
from lamina.ir.primitives.elementwise import cast, where
from lamina.ir.primitives.indexing import FirstEqual, Gather, ScatterAdd
from lamina.ir.primitives.leaves import Iota, constant
from lamina.ir.primitives.movement import Broadcast, Slice, broadcast, full
from lamina.ir.recurrence.bodies import arguments_like
from lamina.ir.tensor import Tensor


def _written(x: Tensor, part_of: Callable[[Tensor], Tensor], value: Any, add: bool = False) -> Any:
    """`x`, with `value` put in or added to the elements that `part_of` reads.

    The adjoint of each step of the reading, which is its gradient, takes the value one step back.
    """
    (whole,) = arguments_like([x])
    part, given = (
        part_of(whole),
        cast(value, x.dtype) if isinstance(value, Tensor) else constant(value, x.dtype),
    )
    surplus = max(given.ndim - part.ndim, 0)  # PyTorch ignores leading axes of one
    value = broadcast(given.reshape(given.shape[surplus:]), part.shape)
    hits, is_partial = full(part.shape, 1, dtypes.FLOAT), False
    while part is not whole:
        step, operands = part.node.operator, part.node.inputs
        require(not isinstance(step, Broadcast), "writing to an expanded tensor")
        is_partial |= isinstance(step, Slice | Gather)
        if isinstance(step, Gather):
            value = _scattered(value, *operands, add=add)
        else:
            value = step.gradient(value, part, *operands)[0]
        hits, part = step.gradient(hits, part, *operands)[0], operands[0]
    if add:
        return x + value
    return where(hits > 0, value, x) if is_partial else value


def _scattered(rows: Tensor, table: Tensor, positions: Tensor, *, add: bool) -> Any:
    """Of rows with one position the last stays, though PyTorch gives the gradient to them all."""

    def summed(terms: Tensor) -> Any:
        wide = terms if terms.dtype.kind == "f" else cast(terms, dtypes.INT)
        return cast(ScatterAdd(table.shape[0])(wide, positions), rows.dtype)

    if add or positions.size < 2:
        return summed(rows)
    is_last = FirstEqual(table.shape[0])(positions.ravel()[::-1]) == Iota((positions.size,))()
    is_last = is_last[::-1].reshape(positions.shape + (1,) * (table.ndim - 1))
    return StraightThrough()(summed(where(is_last, rows, full((), 0, rows.dtype))), summed(rows))


def _reader(target: str, *arguments: Any, **options: Any) -> Callable[[Tensor], Any]:
    read: Any = rule_for(target)
    return lambda x: read(x, *arguments, **options)


@rule("write_through", "lamina")
def _through_view(
    x: Tensor, value: Tensor, target: str, arguments: Any, options: Any, item: int | None
) -> Any:
    """`item` picks one of the views of an operator that gives several."""
    require(rule_for(target), f"writing through {target}")
    view = _reader(target, *arguments, **options)
    return _written(x, view if item is None else lambda whole: view(whole)[item], value)


rule("slice_scatter")(lambda x, part, *span: _written(x, _reader("aten.slice.Tensor", *span), part))
rule("select_scatter")(lambda x, part, *at: _written(x, _reader("aten.select.int", *at), part))


@rule("fill_diagonal")
def _fill_diagonal(x: Tensor, value: float, wrap: bool) -> Any:
    require(x.ndim == 2 and not wrap, "any diagonal but the one of a matrix")
    return _written(x, _reader("aten.diagonal"), value)


@rule("index_put")
def _put(x: Tensor, indices: list[Any], value: Tensor, accumulate: bool) -> Any:
    if (selected := selection(x, indices)) is None:
        require(isinstance(value, Tensor), "assigning x[mask] by positions")
        return _written(x, _reader("aten.index.Tensor", indices), value, accumulate)
    value = selected.aligned(value)
    return where(selected.holds, x + value if accumulate else value, x)


def _scatter(x: Tensor, axis: int, index: Tensor, source: Any, add: bool = False) -> Any:
    if isinstance(source, Tensor) and source.ndim:
        source = source[tuple(map(slice, index.shape))]
    return _written(x, _reader("aten.gather", axis, index, False), source, add)


rule("scatter.src scatter.value")(_scatter)
rule("scatter_add")(lambda *arguments: _scatter(*arguments, add=True))  # type: ignore[misc]
