"""Narrowing masks of [..., queries, keys] to a flag for each key and a span for each query."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.ir import dtypes
from lamina.ir.composites.basic import StopGradient
from lamina.ir.extents import is_symbolic, same, simplified
from lamina.ir.primitives.elementwise import Cast, Elementwise, apply, where
from lamina.ir.primitives.leaves import Constant, Iota, Number, constant
from lamina.ir.primitives.movement import Broadcast, Reshape, Slice, broadcast, reshape
from lamina.ir.primitives.regions import Span
from lamina.ir.tensor import Shape, Tensor

REACH = 12
"""How many operators back a tensor is followed. A mask takes few, and a network has thousands."""
ENDLESS = 2**31 - 1


class Table(NamedTuple):
    """A tensor that is `values[1]` where `condition` holds, and elsewhere `values[0]`."""

    condition: Tensor | None
    values: np.ndarray


class Limit(NamedTuple):
    """A condition on a query and a key. Its `kind` is "flags", "starts" or "ends"."""

    kind: str
    tensor: Tensor


def function_of(x: Tensor) -> str | None:
    return x.node.operator.function if isinstance(x.node.operator, Elementwise) else None


def regroups(x: Tensor) -> bool:
    """Whether `x` is a reshape that leaves the last two axes alone."""
    is_reshape = isinstance(x.node.operator, Reshape) and x.ndim > 1
    return is_reshape and same(x.node.inputs[0].shape[-2:], x.shape[-2:])


def regrouped(x: Tensor, old: Shape, new: Shape) -> Tensor:
    """`x`, whose leading axes broadcast to `old`, once those are reshaped to `new`."""
    shape = (1,) * (len(old) + 2 - x.ndim) + x.shape
    leading, matrix = shape[:-2], shape[-2:]
    if same(old, new):
        return reshape(x, shape)
    if all(extent == 1 for extent in leading):
        return reshape(x, (1,) * len(new) + matrix)
    if same([n for n in old if n != 1], [n for n in new if n != 1]):
        moving = (own for own, extent in zip(leading, old, strict=True) if extent != 1)
        return reshape(x, (*[1 if extent == 1 else next(moving) for extent in new], *matrix))
    return reshape(broadcast(x, old + matrix), new + matrix)


class Masks:
    """What is known of the masks of one graph, whose layers mostly share them."""

    def __init__(self) -> None:
        self._narrowed: dict[Tensor, Tensor] = {}
        self._tables: dict[Tensor, Table | None] = {}

    def narrowed(self, x: Tensor, reach: int = REACH) -> Tensor:
        """`x` without the axes along which it only repeats."""
        if x not in self._narrowed:
            node, result = x.node, x
            if reach and isinstance(node.operator, Broadcast | Elementwise | Cast | StopGradient):
                inputs = [self.narrowed(each, reach - 1) for each in node.inputs]
                if isinstance(node.operator, Broadcast):
                    result = inputs[0]
                elif not all(map(operator.is_, inputs, node.inputs)):
                    result = node.operator(*inputs)
            self._narrowed[x] = result
        return self._narrowed[x]

    def number(self, x: Tensor) -> float | None:
        """The value of all the elements of `x`, if that is known."""
        table = self.table(x)
        return table.values[0].item() if table and table.condition is None else None

    def table(self, x: Tensor, reach: int = REACH) -> Table | None:
        """`x` as a function of at most one boolean tensor. Booleans always are."""
        if x not in self._tables:
            found = self._tabulated(x, reach - 1) if reach and x.size else None
            if found and found.values[0] == found.values[1]:
                found = Table(None, found.values)
            elif x.dtype == dtypes.BOOL and (
                found is None or isinstance(x.node.operator, Constant | Reshape | Slice)
            ):
                found = Table(x, np.array([False, True]))
            self._tables[x] = found
        return self._tables[x]

    def _tabulated(self, x: Tensor, reach: int) -> Table | None:
        source = x.node.operator
        if isinstance(source, Constant):
            array = source.evaluate()
            values = np.array([array.min(), array.max()])
            if not ((highest := array == values[1]) | (array == values[0])).all():
                return None
            return Table(None if highest.all() else constant(highest), values)
        if isinstance(source, Number) and not is_symbolic(source.value):  # pinned since
            return self.table(constant(simplified(source.value), x.dtype))
        moves = isinstance(source, Broadcast | StopGradient | Reshape | Slice)
        if not (moves or isinstance(source, Elementwise | Cast)):
            return None
        tables = []
        for each in x.node.inputs:
            if (table := self.table(each, reach)) is None:
                return None
            tables.append(table)
        conditions = {table.condition for table in tables} - {None}
        condition = next(iter(conditions), None)
        if isinstance(source, Elementwise | Cast):
            with np.errstate(all="ignore"):
                values = source.evaluate(*[table.values for table in tables])
            return Table(condition, values) if len(conditions) < 2 else None
        if condition is not None and isinstance(source, Reshape | Slice):
            condition = source(broadcast(condition, x.node.inputs[0].shape))
        return Table(condition, tables[0].values)

    def limits(self, x: Tensor, holds: bool) -> Iterator[Limit]:
        """Conditions that are all met just where the boolean `x` equals `holds`."""
        x = self.narrowed(x)
        condition, values = self.table(x) or Table(x, np.array([False, True]))
        function, inputs = function_of(x), x.node.inputs
        if condition is None:
            yield from [Limit("flags", constant(False))] if values[0] != holds else []
        elif condition is not x:
            yield from self.limits(condition, bool(values[1]) == holds)
        elif function == ("bitwise_and" if holds else "bitwise_or"):
            for each in inputs:
                yield from self.limits(each, holds)
        elif (
            holds
            and function == "less_equal"
            and self.number(inputs[0]) == 0
            and (self._is_position(inputs[1]))
        ):
            return
        elif x.ndim < 2 or x.shape[-2] == 1:
            yield Limit("flags", x if holds else ~x)
        elif regroups(x):
            for kind, tensor in self.limits(inputs[0], holds):
                yield Limit(kind, regrouped(tensor, inputs[0].shape[:-2], x.shape[:-2]))
        else:
            yield from self._spans(x, holds) or [Limit("flags", x if holds else ~x)]

    def _is_position(self, x: Tensor) -> bool:
        """Whether `x` counts upwards from a number that is not negative."""
        if isinstance(x.node.operator, Reshape) or function_of(x) == "add":
            return all(map(self._is_position, x.node.inputs))
        source = x.node.operator
        number = source.value if isinstance(source, Number) else self.number(x)
        return isinstance(source, Iota) or (number is not None and 0 <= number < ENDLESS)

    def _spans(self, x: Tensor, holds: bool) -> list[Limit] | None:
        """The limits, if each query's keys are provably neighbours."""
        source, inputs = x.node.operator, x.node.inputs
        if x.shape[-1] == 1:
            return [Limit("ends", where(x if holds else ~x, ENDLESS, 0))]
        if isinstance(source, Constant):
            return _constant_spans(source.evaluate() == holds)
        if isinstance(source, Slice) and source.region[-1].step == 1:
            rows, first = Slice((*source.region[:-1], Span(0, 1))), source.region[-1].start
            whole = self._spans(inputs[0], holds) or []
            column = (*inputs[0].shape[:-1], 1)
            return [Limit(kind, rows(broadcast(bound, column)) - first) for kind, bound in whole]
        if function_of(x) not in ("less", "less_equal") or inputs[0].dtype != dtypes.INT:
            return None
        left, right = map(_linear, inputs)
        if left is None or right is None:
            return None
        # The comparison holds where `slope * key + base < 0`.
        slope, base = left[0] - right[0], left[1] - right[1] - int(function_of(x) == "less_equal")
        slope, base = (slope, base) if holds else (-slope, -1 - base)
        if abs(slope) != 1:
            return None
        return [Limit("ends", -base) if slope == 1 else Limit("starts", base + 1)]


def _linear(x: Tensor, reach: int = REACH) -> tuple[int, Tensor] | None:
    """The slope and the base, if the integers `x[..., j]` are `slope * j + base[..., 0]`."""
    source, inputs = x.node.operator, x.node.inputs
    if x.ndim == 0 or x.shape[-1] == 1:
        return 0, x
    if isinstance(source, Iota):
        return (1, constant(0)) if x.size == x.shape[-1] else None
    is_view = isinstance(source, Broadcast) or (
        isinstance(source, Reshape) and same(inputs[0].shape[-1:], x.shape[-1:])
    )
    signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}.get(function_of(x) or "")
    if not reach or not (is_view or signs):
        return None
    parts = [part for each in inputs if (part := _linear(each, reach - 1))]
    if len(parts) < len(inputs):
        return None
    slopes, bases = zip(*parts, strict=True)
    if signs:
        return sum(map(operator.mul, signs, slopes)), source(*bases)
    if isinstance(source, Broadcast) or bases[0].size == 1:
        return slopes[0], bases[0] if isinstance(source, Broadcast) else reshape(bases[0], ())
    column = broadcast(bases[0], (*inputs[0].shape[:-1], 1))
    return slopes[0], reshape(column, (*x.shape[:-1], 1))


def _constant_spans(seen: np.ndarray) -> list[Limit] | None:
    """A mask that is given as an array has no structure to go by but its values."""
    starts = seen.argmax(-1, keepdims=True)
    ends, keys = starts + seen.sum(-1, keepdims=True), np.arange(seen.shape[-1])
    if (seen != ((starts <= keys) & (keys < ends))).any():
        return None
    return [Limit("ends", constant(ends))] + [Limit("starts", constant(starts))] * bool(
        starts.any()
    )


def visibility(limits: Sequence[Limit], shape: Shape) -> dict[str, Any]:
    """The operands of `Attention` for these limits on [batch, heads, queries, keys]."""
    batch, _, queries, keys = shape
    groups: dict[str, list[Tensor]] = {}
    for kind, tensor in limits:
        x = regrouped(tensor, shape[:2], shape[:2])
        if kind != "flags" and x.shape[1] != 1:
            kind, x = "flags", Iota((keys,))() < x if kind == "ends" else Iota((keys,))() >= x
        if kind == "flags":
            kind = "mask" if math.prod(x.shape[1:3]) == 1 else "pairs"
        groups.setdefault(kind, []).append(x)
    operands = {}
    for kind, tensors in groups.items():
        function = {"starts": "maximum", "ends": "minimum"}.get(kind, "bitwise_and")
        x = functools.reduce(functools.partial(apply, function), tensors)
        if kind == "pairs":
            operands[kind] = broadcast(x, (*x.shape[:3], keys))
        else:
            axis, extent = (3, keys) if kind == "mask" else (2, queries)
            operands[kind] = broadcast(reshape(x, (x.shape[0], x.shape[axis])), (batch, extent))
    return operands
