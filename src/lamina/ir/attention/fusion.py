"""The pass that turns `dropout(softmax(scale * q @ k.T + masks)) @ v` into `Attention`.

It works on an expanded graph, backwards from the second product, and leaves attention alone if
anything else reads its scores or its weights.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lamina import tables
from lamina.ir import dtypes
from lamina.ir.attention.masks import (
    REACH,
    Masks,
    function_of,
    regrouped,
    regroups,
    visibility,
)
from lamina.ir.composites.basic import SoftMax
from lamina.ir.composites.noise import Noise, derived_key
from lamina.ir.extents import pinned, same
from lamina.ir.graph import Graph, Node
from lamina.ir.primitives.attention import Attention, Guard, Hidden, Operands
from lamina.ir.primitives.elementwise import Cast, apply, where
from lamina.ir.primitives.leaves import Read, constant
from lamina.ir.primitives.matmul import MatMul, flipped
from lamina.ir.primitives.movement import Broadcast, Reshape, View, broadcast, reshape, transpose
from lamina.ir.primitives.reduction import Reduce
from lamina.ir.tensor import Shape, Tensor
from lamina.tables import Activity

LARGEST_HEAD = 1024
"""Kernels keep a block of queries and one of keys in their working memory."""
LARGEST_FILL = -1e4
"""What is added to a score counts as a mask from here down."""
LARGEST_MOVED_SCALE = 1024
"""A factor further from 1 may be there to keep the product within float32's range."""
BY_LENGTH = (0, 2, 1, 3)


def fuse_attention(graph: Graph) -> Graph:
    if not any(isinstance(node.operator, SoftMax) for node in graph.nodes):
        return graph
    matcher = _Matcher()

    def rule(node: Node, inputs: list[Tensor]) -> Activity:
        result = node.on(inputs)
        if type(result) is Tensor and (fused := matcher.fused(result)) is not None:
            result = fused
        for old, new in zip(node.outputs, tables.leaves(result), strict=True):
            matcher.readers[new] = len(graph.users[old])
        return result

    return graph.rewrite(rule)


class _Operand(NamedTuple):
    """A tensor that meets the scores where their leading axes are `leading`."""

    tensor: Tensor
    leading: Shape


@dataclass
class _Scores:
    """`where(conditions, scale * query @ key.T + inner, fill) + outer`."""

    query: Tensor
    key: Tensor
    shapes: list[Shape]
    """The leading axes at each step, from the product on."""
    scale: float
    cap: float | None = None
    inner: list[_Operand] = field(default_factory=list)
    conditions: list[tuple[_Operand, bool]] = field(default_factory=list)
    fill: float = 0.0
    outer: list[_Operand] = field(default_factory=list)

    @property
    def is_product(self) -> bool:
        return self.cap is None and not self.inner and not self.conditions

    def times(self, factor: float) -> "_Scores | None":
        """None if there are several terms, whose sum may overflow before it is scaled."""
        if len(self.inner) > 1 or self.outer or not 0 < factor <= (1 if self.fill else math.inf):
            return None
        inner = [_Operand(term * factor, leading) for term, leading in self.inner]
        scaled = replace(self, inner=inner, fill=self.fill * factor)
        if self.cap is None:
            return replace(scaled, scale=self.scale * factor)
        return replace(scaled, cap=self.cap * factor)


class _Mask(NamedTuple):
    """`where(conditions, biases, fill)`. Each condition comes with the value that it must have."""

    conditions: list[tuple[Tensor, bool]]
    fill: float
    biases: list[Tensor]

    def spelled_out(self) -> Tensor:
        seen = functools.reduce(
            Tensor.__and__, [x if holds else ~x for x, holds in self.conditions]
        )
        return where(seen, _total(self.biases), self.fill)


def _total(terms: list[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__add__, terms) if terms else constant(0.0)


class _Matcher(Masks):
    def __init__(self) -> None:
        super().__init__()
        self.readers: dict[Tensor, int] = {}

    def fused(self, y: Tensor) -> Tensor | None:
        """`y` as a result of `Attention`, if it completes one."""
        blind, product = None, y
        if function_of(y) == "where" and self._blind_offsets(y) is not None:
            blind, _, product = y.node.inputs
        if not isinstance(product.node.operator, MatMul) or product.shape != y.shape:
            return None
        weights, value = product.node.inputs
        if weights.shape[:-1] != y.shape[:-1] or (found := self._weights(weights)) is None:
            return None
        softmax, attention, seed = found
        scores = self._scores(softmax.node.inputs[0])
        if scores is None or not _suits_kernels(scores.query, scores.key, value):
            return None
        # Blind rows are kept out of the softmax, and then out of the result: both or neither.
        guarded = [self._blind_offsets(term.tensor) for term in scores.inner]
        if blind is not None:
            if len(guarded) != 1 or guarded[0] is None or scores.conditions:
                return None
            if scores.inner[0].tensor.node.inputs[0] is not blind or not self._is_sole(product):
                return None
            if attention.guard is Guard.NAN or not self._is_same(
                guarded[0], scores.inner[0].tensor
            ):
                return None
            scores.inner = [scores.inner[0]._replace(tensor=guarded[0])]
            attention = replace(attention, guard=Guard.BLIND)
        elif any(each is not None for each in guarded):
            return None

        *samples, heads = max([*scores.shapes, y.shape[:-2]], key=len) or (1,)
        frame = (math.prod(samples), heads) if samples else (heads, 1)
        query = regrouped(scores.query, scores.shapes[0], frame)
        key, value = _grouped(
            regrouped(scores.key, scores.shapes[0], frame),
            regrouped(value, y.shape[:-2], frame),
            frame,
        )
        query = broadcast(query, frame + query.shape[2:])
        hidden, masks = self._masks(scores, frame + softmax.shape[-2:])
        sequences = [transpose(x, BY_LENGTH) for x in (query, key, value)]
        attention = replace(attention, scale=scores.scale, cap=scores.cap, hidden=hidden)
        result = attention.of(Operands(*sequences)._replace(seed=seed, **masks))
        return reshape(transpose(result, BY_LENGTH), y.shape)

    def _is_sole(self, x: Tensor) -> bool:
        return self.readers.get(x) == 1

    def _is_same(self, offsets: Tensor, guarded: Tensor) -> bool:
        """Whether `guarded` chooses from the `offsets` whose maximum it tests."""
        chosen = guarded.node.inputs[2]
        return offsets is chosen or self.narrowed(offsets) is self.narrowed(chosen)

    def _blind_offsets(self, x: Tensor) -> Tensor | None:
        """`offsets`, if `x` is `where(offsets.max(-1) == -inf, 0, ...)`."""
        if function_of(x) != "where" or function_of(blind := x.node.inputs[0]) != "equal":
            return None
        largest, bound = blind.node.inputs
        if largest.node.operator != Reduce("maximum", (largest.ndim - 1,)):
            return None
        is_guard = self.number(bound) == -math.inf and self.number(x.node.inputs[1]) == 0
        return largest.node.inputs[0] if is_guard else None

    def _weights(self, x: Tensor) -> tuple[Tensor, Attention, Tensor | None] | None:
        """The softmax that `x` comes from, with the guard and the dropout between them."""
        attention, seed, readers = Attention(1.0), None, 1
        while self.readers.get(x) == readers and x.dtype == dtypes.FLOAT:
            source, inputs, readers = x.node.operator, x.node.inputs, 1
            if isinstance(source, SoftMax):
                return (x, attention, seed) if source.axis in (-1, x.ndim - 1) else None
            if regroups(x):
                x = inputs[0]
                continue
            if function_of(x) != "where" or self.number(inputs[1]) != 0:
                return None
            test, kept = inputs[0], inputs[2]
            if attention.guard is Guard.NAN or not (test.shape == kept.shape == x.shape):
                return None
            if function_of(test) == "not_equal" and all(each is kept for each in test.node.inputs):
                attention, x = replace(attention, guard=Guard.NAN), kept
                readers = 2 if self._is_sole(test) else 0
                continue
            if seed is not None or function_of(test) != "less" or not self._is_sole(kept):
                return None
            noise, rate = test.node.inputs[0].node, self.number(test.node.inputs[1])
            if not isinstance(noise.operator, Noise) or noise.operator.shape != x.shape:
                return None
            x, gain = self._unscaled(kept)
            if rate is None or not math.isfinite(gain):
                return None
            attention = replace(attention, dropout=rate, gain=gain)
            seed = derived_key(noise.inputs[0], noise.operator.draw)
        return None

    def _unscaled(self, x: Tensor) -> tuple[Tensor, float]:
        """`x` as a tensor times a number."""
        for rest, factor in _operands(x, "multiply", "divide"):
            if number := self.number(factor):
                return rest, number if function_of(x) == "multiply" else 1 / number
        return x, 1.0

    def _factor(self, x: Tensor, flips: bool = False) -> tuple[Tensor, float]:
        """An operand of the first product, and the scale that the kernel can apply for free."""
        rest, scale = self._unscaled(x)
        if not 1 / LARGEST_MOVED_SCALE <= abs(scale) <= LARGEST_MOVED_SCALE:
            rest, scale = x, 1.0
        if not flips:
            return rest, scale
        if regroups(rest):  # exporters transpose keys with their heads merged into the batch
            key = reshape(flipped(rest.node.inputs[0]), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
        else:
            key = flipped(rest)
        return self._factor(key) if scale == 1 else (key, scale)

    def _scores(self, x: Tensor, reach: int = REACH) -> _Scores | None:
        if not (reach and self._is_sole(x) and x.ndim > 1 and x.dtype == dtypes.FLOAT):
            return None
        inputs, leading, function = x.node.inputs, x.shape[:-2], function_of(x)
        if isinstance(x.node.operator, MatMul):
            if (size := inputs[0].shape[-1]) > LARGEST_HEAD:
                return None
            pinned(size)  # as the kernel would, so that a scale that follows from it is known
            (query, first), (key, second) = self._factor(inputs[0]), self._factor(inputs[1], True)
            return _Scores(query, key, [leading], first * second)
        if regroups(x) and (scores := self._scores(inputs[0], reach - 1)):
            scores.shapes.append(leading)
            return scores
        if function == "tanh" and (scores := self._scores(inputs[0], reach - 1)):
            return replace(scores, cap=1.0) if scores.is_product else None
        if function == "where":
            for rest, other, holds in ((inputs[1], inputs[2], True), (inputs[2], inputs[1], False)):
                if (fill := self._fill(other)) is None or rest.shape != x.shape:
                    continue
                scores = self._scores(rest, reach - 1)
                if scores and not scores.outer and (fill == scores.fill or not scores.conditions):
                    scores.conditions.append((_Operand(inputs[0], leading), holds))
                    scores.fill = fill
                    return scores
        for rest, other in _operands(x, "add", "multiply", "divide"):
            if (scores := self._scores(rest, reach - 1)) is None:
                continue
            if function == "add":
                (scores.outer if scores.conditions else scores.inner).append(
                    _Operand(other, leading)
                )
                return scores
            if math.prod(other.shape[-2:]) != 1:
                return None
            if (unscaled := self._unscaled(x))[0] is rest:
                return scores.times(unscaled[1])
            if scores.is_product and len(scores.shapes) == 1:  # such as a learnt temperature
                scores.query = x.node.operator(scores.query, other)
                return scores
        return None

    def _fill(self, x: Tensor) -> float | None:
        number = self.number(x)
        return None if number is None else _as_fill(number)

    def _terms(self, x: Tensor, leading: Shape, frame: Shape) -> Iterator[Tensor]:
        """The terms of the sum `x` that are not known to be zero, with `frame` as leading axes."""
        x = self.narrowed(x)
        inputs, is_sum = x.node.inputs, function_of(x) == "add" and self.table(x) is None
        if is_sum and any(map(self._mask, map(self.narrowed, _ungrouped(inputs)))):
            for each in inputs:
                yield from self._terms(each, leading, frame)
        elif regroups(x) and math.prod(x.shape[:-2]) in (1, math.prod(leading)):
            is_shared = math.prod(x.shape[:-2]) == 1
            yield from self._terms(inputs[0], inputs[0].shape[:-2], (1, 1) if is_shared else frame)
        elif self.number(x) != 0:
            yield self.narrowed(regrouped(x, leading, frame))

    def _mask(self, x: Tensor) -> _Mask | None:
        """A term of the scores as a mask, if it is one."""
        if table := self.table(x):
            for holds in (True, False) if table.condition is not None else ():
                seen, fill = table.values[int(holds)].item(), table.values[int(not holds)].item()
                if (fill := _as_fill(fill)) is not None and seen > fill:
                    assert table.condition is not None
                    return _Mask([(table.condition, holds)], fill, [constant(seen)] * bool(seen))
            return None
        inputs = x.node.inputs
        if function_of(x) == "where":
            for rest, other, holds in ((inputs[1], inputs[2], True), (inputs[2], inputs[1], False)):
                if (fill := self._fill(other)) is not None:
                    inner = self._mask(rest)
                    if inner is None or inner.fill != fill:
                        inner = _Mask([], fill, [] if self.number(rest) == 0 else [rest])
                    return inner._replace(conditions=[(inputs[0], holds), *inner.conditions])
        for flags, factor in _operands(x, "multiply") if x.shape[-2:-1] in ((), (1,)) else ():
            # `(1 - mask) * fill`. Nothing says that a caller's mask holds only ones and zeros.
            if (fill := self._fill(factor)) is not None and self._is_discrete(flags):
                return _Mask([(apply("not_equal", flags, 1), True)], fill, [x])
        return None

    def _is_discrete(self, x: Tensor) -> bool:
        """Whether `x` follows from integers, so that no gradient passes through it."""
        if x.dtype.kind != "f" or self.number(x) is not None:
            return True
        follows = isinstance(x.node.operator, View | Cast) or function_of(x) == "subtract"
        return follows and all(map(self._is_discrete, x.node.inputs))

    def _masks(self, scores: _Scores, shape: Shape) -> tuple[Hidden, dict[str, Tensor]]:
        """The score of hidden keys, and the operands that mask or bias [batch, heads, ...]."""
        frame = shape[:2]
        inner, outer = (
            [term for x, leading in terms for term in self._terms(x, leading, frame)]
            for terms in (scores.inner, scores.outer)
        )
        if scores.conditions:
            conditions = [(regrouped(*x, frame), holds) for x, holds in scores.conditions]
            mask, others = _Mask(conditions, scores.fill, inner), outer
        else:
            mask, others = self._widest_mask(inner)
        if mask.biases and others:
            others, mask.biases[:] = [*others, mask._replace(fill=0.0).spelled_out()], []
        limits = [limit for each in mask.conditions for limit in self.limits(*each)]
        operands = visibility(limits, shape)
        if biases := mask.biases or others:
            bias = regrouped(_total(biases), frame, frame)
            operands["bias"] = broadcast(bias, (*bias.shape[:3], shape[3]))
        return Hidden(mask.fill, not scores.conditions, not mask.biases), operands

    def _widest_mask(self, terms: list[Tensor]) -> tuple[_Mask, list[Tensor]]:
        """The mask among `terms` that would cost most as a bias, and the other terms.

        Masks of -inf merge. With a finite fill, a key that two masks hide has twice the fill.
        """
        widest, others = _Mask([], -math.inf, []), []
        for term in sorted(terms, key=lambda x: x.shape[-2:-1] in ((), (1,))):
            mask = self._mask(term)
            if mask and not widest.conditions:
                widest = mask
            elif mask and mask.fill == widest.fill == -math.inf and not mask.biases + widest.biases:
                widest = widest._replace(conditions=widest.conditions + mask.conditions)
            else:
                others.append(term)
        return widest, others


def _as_fill(number: float) -> float | None:
    with np.errstate(over="ignore"):
        return float(np.float32(number)) if number <= LARGEST_FILL else None


def _operands(y: Tensor, *functions: str) -> Iterator[tuple[Tensor, Tensor]]:
    """If one of `functions` gives `y`, an operand of its shape and the other, which may divide."""
    if (function := function_of(y)) in functions:
        a, b = y.node.inputs
        orders = [(a, b)] if function == "divide" else [(a, b), (b, a)]
        yield from (pair for pair in orders if pair[0].shape == y.shape)


def _ungrouped(terms: tuple[Tensor, ...], reach: int = 4) -> Iterator[Tensor]:
    """The terms of nested sums, before their leading axes were reshaped."""
    for x in terms:
        if reach and (regroups(x) or function_of(x) == "add"):
            yield from _ungrouped(x.node.inputs, reach - 1)
        else:
            yield x


def _suits_kernels(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Two layers of weights around a softmax are better off as products with packed weights."""
    for x in (key, value):
        while x.ndim == 2 and isinstance(x.node.operator, View):
            x = x.node.inputs[0]
        if x.ndim == 2 and isinstance(x.node.operator, Read):
            return False
    return all(x.size for x in (query, key, value)) and value.shape[-1] <= LARGEST_HEAD


def _grouped(key: Tensor, value: Tensor, frame: Shape) -> list[Tensor]:
    """Keys and values for the whole batch, without the copies of heads that share them."""
    pair = [_unrepeated(key), _unrepeated(value)]
    groups = pair[0].shape[1]
    if groups != pair[1].shape[1]:
        pair, groups = [key, value], frame[1]
    return [broadcast(x, (frame[0], groups, *x.shape[2:])) for x in pair]


def _unrepeated(x: Tensor) -> Tensor:
    spread = x.node.inputs[0] if isinstance(x.node.operator, Reshape) else x
    if not isinstance(spread.node.operator, Broadcast) or spread.ndim != 5:
        return x
    (source,), (batch, groups, _, *matrix) = spread.node.inputs, spread.shape
    repeats = same(source.shape, (batch, groups, 1, *matrix))
    merges = same((batch, *matrix), (x.shape[0], *x.shape[2:]))
    return reshape(source, (batch, groups, *matrix)) if repeats and merges else x
