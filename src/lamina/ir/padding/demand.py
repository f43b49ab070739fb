"""Which tokens of each tensor some result depends on, found from the results backwards."""

import functools
import math
from collections.abc import Callable, Hashable
from operator import or_
from typing import NamedTuple, TypeAlias

from lamina.ir import dtypes
from lamina.ir.composites.basic import StopGradient
from lamina.ir.graph import Graph, Node, ancestry
from lamina.ir.padding.layouts import Layout, Tokens, distance
from lamina.ir.primitives.attention import Attention, Operands
from lamina.ir.primitives.elementwise import Cast, Elementwise, cast, where
from lamina.ir.primitives.indexing import Gather, ScatterAdd
from lamina.ir.primitives.leaves import Constant, Input, Iota, Number, Read
from lamina.ir.primitives.movement import (
    Broadcast,
    Concatenate,
    Pad,
    Slice,
    View,
    broadcast,
    full,
    reshape,
)
from lamina.ir.primitives.reduction import Reduce
from lamina.ir.primitives.regions import Span
from lamina.ir.tensor import Tensor

LARGEST_FILL = -1e9
"""A key that is hidden by less, such as -1e4, would still count if its score were as large."""
_CHEAP = (
    Input,
    Read,
    Constant,
    Number,
    Iota,
    Elementwise,
    Cast,
    View,
    Reduce,
    Concatenate,
    Pad,
    Gather,
    StopGradient,
)


class Term(NamedTuple):
    """One reason to compute tokens."""

    key: Hashable
    mask: Callable[[], Tensor]
    """Records the booleans of [batch, length] that say which."""
    span: Span | None = None
    """If it asks for the same few positions of every sample, those."""


Demand: TypeAlias = dict[Hashable, Term]
"""The tokens that any of its terms asks for."""


class Demands:
    """The demand on each tensor that is not needed whole, and the nodes that can be packed."""

    def __init__(self, graph: Graph, tokens: Tokens) -> None:
        self._tokens, self._is_cheap = tokens, dict[Tensor, bool]()
        # Autodiff takes its targets from the outputs, and a zero factor's gradient reads all.
        self._targets = {y for y in graph.outputs if y.dtype.kind == "f"}
        self._whole: set[Tensor] = {*graph.outputs, *graph.effects}
        self._found: dict[Tensor, Demand] = {}
        self.packed: dict[Node, tuple[Demand, list[Layout]]] = {}
        """Each with its demand, and how it reads its operands."""
        self.queries: dict[Node, Demand] = {}
        """Attention of which only some rows are read."""
        self.keys: list[Node] = []
        """Attention that is trusted not to read hidden keys."""
        for node in reversed(graph.nodes):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        demand = None
        if self._whole.isdisjoint(node.outputs):
            demand = {
                key: term for y in node.outputs for key, term in self._found.get(y, {}).items()
            }
        if demand and (layouts := self._tokens.operand_layouts(node)):
            self.packed[node] = demand, layouts
            needs = {at: (layout, demand) for at, layout in enumerate(layouts)}
        else:
            needs = self._needs(node, demand)
        for at, x in enumerate(node.inputs):
            if at in needs and needs[at][0] == self._tokens.layouts.get(x):
                self._found.setdefault(x, {}).update(needs[at][1])
            else:
                self._whole.add(x)

    def _needs(self, node: Node, demand: Demand | None) -> dict[int, tuple[Layout, Demand]]:
        """By position, the operands of which a node that stays dense reads only some tokens."""
        if isinstance(node.operator, Attention):
            return self._of_attention(node, node.operator, demand)
        needs = {}
        for at, x in enumerate(node.inputs):
            if (layout := self._tokens.layouts.get(x)) and (term := self._term(node, at, demand)):
                needs[at] = layout, {term.key: term}
        return needs

    def _of_attention(
        self, node: Node, operator: Attention, demand: Demand | None
    ) -> dict[int, tuple[Layout, Demand]]:
        x, tokens, needs = operator.named(node.inputs), self._tokens, {}
        if demand and x.wanted is None and tokens.layouts.get(node.outputs[0]) == tokens.leading:
            needs[0], self.queries[node] = (tokens.leading, demand), demand
        if x.mask is not None and x.mask.shape == tokens.extents and self._hides_keys(operator, x):
            self.keys.append(node)
            key = id(x.mask), True
            needs[1] = needs[2] = tokens.leading, {key: Term(key, lambda: x.mask)}
        return needs

    def _hides_keys(self, operator: Attention, x: Operands) -> bool:
        """Whether hidden keys have no weight, but in samples that `blind` can tell."""
        if operator.hidden.fill == -math.inf:
            return self._can_precede(x.mask)
        spans = [each for each in (x.starts, x.ends) if each is not None]
        if operator.hidden.fill > LARGEST_FILL or x.pairs is not None:
            return False
        if spans and x.query.shape[1] != x.key.shape[1]:
            return False
        if x.bias is not None and x.bias.shape[1:3] != (1, 1) and _reads_inputs(x.bias):
            return False
        return all(map(self._can_precede, [_seen(operator, x), *spans]))

    def blind(self, node: Node, live: Tensor) -> Tensor | None:
        """For each sample, whether a `live` query may see no key. It then averages all values."""
        assert isinstance(node.operator, Attention)
        if node.operator.hidden.fill == -math.inf:
            return None
        x = node.operator.named(node.inputs)
        seen = _seen(node.operator, x)
        if x.starts is None and x.ends is None:
            return ~seen.any(1, keepdims=True)
        own = Iota(x.mask.shape[1:])()  # it is enough that each query sees its own key
        seen = seen if x.starts is None else seen & (x.starts <= own)
        seen = seen if x.ends is None else seen & (own < x.ends)
        unseeing: Tensor = (~seen & live if node in self.queries else ~seen).any(1, keepdims=True)
        return unseeing

    def _term(self, node: Node, at: int, demand: Demand | None) -> Term | None:
        x, y, layout = node.inputs[at], node.outputs[0], self._tokens.layouts[node.inputs[at]]
        match node.operator:
            case Elementwise("multiply") if x.shape == y.shape:
                return self._masked(node.inputs[1 - at], True, y, layout)
            case Elementwise("where") if at and x.shape == y.shape:
                return self._masked(node.inputs[0], at == 1, y, layout)
            case Slice(region) if (
                layout.length and x.shape[layout.length.axis] == self._tokens.length
            ):
                span = region[layout.length.axis]
                if (
                    type(span.length) is int
                    and span.step == 1
                    and span.length != x.shape[layout.length.axis]
                ):
                    return Term(span, functools.partial(self._within, span), span)
            case Gather() if at == 0 and self._can_precede(node.inputs[1]):
                return self._gathered(node, layout, demand)
        return None

    def _within(self, span: Span) -> Tensor:
        positions = Iota((self._tokens.length,))()
        return broadcast((positions >= span.start) & (positions < span.stop), self._tokens.extents)

    def _masked(self, mask: Tensor, holds: bool, y: Tensor, layout: Layout) -> Term | None:
        """The tokens of `y` where `mask` is not zero, or with `holds` false, where it is."""
        while _keeps_zeros(mask.node):
            mask = mask.node.inputs[0]
        shape = (1,) * (y.ndim - mask.ndim) + mask.shape
        axes = [factor.axis for factor in layout if factor]
        is_by_token = mask.size == math.prod(self._tokens.extents) and all(
            shape[axis] == y.shape[axis] for axis in axes
        )
        if not is_by_token or not _reads_inputs(mask) or not self._can_precede(mask):
            return None

        def tokens() -> Tensor:
            flags = cast(mask, dtypes.BOOL)
            return self._by_token(flags if holds else ~flags, shape, layout)

        return Term((id(mask), holds, layout, shape), tokens)

    def _by_token(self, flags: Tensor, shape: tuple[int, ...], layout: Layout) -> Tensor:
        """`flags`, which has one entry for each token, as [batch, length]."""
        extents = self._tokens.extents
        if layout.batch is None or distance(layout.batch, shape) != 1:
            return reshape(flags, extents)
        return reshape(flags, extents[::-1]).T

    def _gathered(self, node: Node, layout: Layout, demand: Demand | None) -> Term | None:
        """The tokens whose rows are picked, as for the last of a sequence or a label's score."""
        (table, positions), (batch, length) = node.inputs, self._tokens.extents
        if any(factor and factor.axis for factor in layout):
            return None
        own = self._tokens.layouts.get(node.outputs[0])
        is_by_token = (
            own == self._tokens.layouts.get(positions) and positions.size == batch * length
        )

        def tokens() -> Tensor:
            picks = positions
            if demand and own and is_by_token:
                picks = where(union(demand), self._by_token(picks, picks.shape, own), -1)
            assert layout.length is not None
            token = picks // layout.length.stride % length
            if layout.batch:
                token = token + picks // layout.batch.stride % batch * length
            token = where((picks >= 0) & (picks < table.shape[0]), token, -1).ravel()
            counts = ScatterAdd(batch * length)(full(token.shape, 1, dtypes.FLOAT), token)
            return reshape(counts > 0, (batch, length))

        return Term(node, tokens)

    def _can_precede(self, mask: Tensor) -> bool:
        """Whether `mask` is cheap to compute before the call, and has no gradient."""
        if mask not in self._is_cheap:
            nodes = ancestry([mask])
            varying = set(self._targets)
            for node in nodes:
                if not varying.isdisjoint(node.inputs):
                    varying.update(y for y in node.outputs if y.dtype.kind == "f")
            self._is_cheap[mask] = mask not in varying and all(
                isinstance(node.operator, _CHEAP) for node in nodes
            )
        return self._is_cheap[mask]


def _seen(operator: Attention, x: Operands) -> Tensor:
    """The keys that `mask` shows, and that the bias, often a mask too, hides from no query."""
    seen: Tensor = x.mask
    if x.bias is not None:
        seen = seen & (x.bias.min((1, 2)) > operator.hidden.fill / 2)
    return seen


def _keeps_zeros(node: Node) -> bool:
    """Whether its result is zero just where its operand is."""
    if isinstance(node.operator, Cast):
        return node.inputs[0].dtype.kind != "f" and node.operator.dtype.kind in "bf"
    return isinstance(node.operator, Broadcast)


def _reads_inputs(x: Tensor) -> bool:
    return any(isinstance(node.operator, Input) for node in ancestry([x]))


def union(demand: Demand) -> Tensor:
    """The booleans of [batch, length] that are true for the tokens in `demand`."""
    return functools.reduce(or_, [term.mask() for term in demand.values()])
