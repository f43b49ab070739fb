"""The gradient, which computes each tile's weights again from the saved statistics."""

from dataclasses import dataclass
from typing import Any

from lamina.backends.cpu.builder.buffers import Strided, runtime
from lamina.backends.cpu.builder.calls import Builder
from lamina.backends.cpu.codegen.control import loop, unravel, vectors, when
from lamina.backends.cpu.codegen.language import (
    Index,
    Value,
    fma,
    literal,
    mask,
    select,
    transposed,
    vector_lanes,
    zeros,
)
from lamina.backends.cpu.kernels.attention.forward import work
from lamina.backends.cpu.kernels.attention.scores import BY_LENGTH, Head, Problem
from lamina.backends.cpu.kernels.attention.tiles import (
    CHUNK,
    Columns,
    Memory,
    Panel,
    RowAt,
    Rows,
    Scalars,
    Sequences,
    add_weighted_rows,
    clear,
    lane_sum,
    panel_width,
    products,
    score_tile,
)
from lamina.backends.cpu.kernels.elementwise.transcendental import exp_of_negative
from lamina.backends.cpu.kernels.native import Native
from lamina.ir.dtypes import FLOAT
from lamina.ir.extents import is_less
from lamina.ir.primitives.attention import Attention, AttentionGradient, Operands
from lamina.ir.primitives.movement import full
from lamina.ir.tensor import Spec, Tensor
from lamina.rounding import divide_up

FEW_HEADS, PARTS = 8, 4
"""A batch with fewer heads than this would leave cores idle, so long ones are cut into parts."""


def attend_backward(
    item: Value, problem: Problem, given: tuple[Sequences, ...], shares: Operands, parts: Index
) -> None:
    """Each item takes every `parts`-th chunk of one head, and has key-side sums of its own.

    `given` are the cotangent and both results of the forward pass.
    """
    sample, number, part = unravel(item, (0, problem.heads, parts))
    memory, own = Memory(), number * parts + part
    sinks = Operands(
        shares.query.rows(sample, number),
        shares.key.rows(sample, own),
        shares.value.rows(sample, own),
        bias=shares.bias and shares.bias.rows(sample, number),
    )
    gradient = _Gradient(Head(problem, sample, number, memory), memory, sinks)
    for position in loop(0, problem.keys):
        clear(sinks.key(position), problem.size)
        clear(sinks.value(position), problem.value_size)
    if sinks.bias:
        for position in loop(0, 1 if problem.is_bias_by_key else problem.queries):
            for at, count in vectors(problem.keys):
                (sinks.bias(position) + at).store(zeros(), count)
    for first in loop(part * CHUNK, problem.queries, parts * CHUNK):
        gradient.add_chunk(first, *(each.rows(sample, number) for each in given))


class _Gradient:
    """With weights `P`, scores `S` and result `Y`: `dS = P (dY Vᵀ - rowsum(dY Y))`."""

    def __init__(self, head: Head, memory: Memory, sinks: Operands) -> None:
        self.head, self.problem, self.sinks = head, head.problem, sinks
        self._queries = Rows(memory, CHUNK, self.problem.size)
        self._cotangents = Rows(memory, CHUNK, self.problem.value_size)
        self._columns = Columns(memory, self.problem.value_size, self.problem.queries)
        self._largest, self._inverses, self._means = (memory.take(CHUNK) for _ in range(3))
        self._slopes, self._bias_slopes = score_tile(memory), score_tile(memory)

    def add_chunk(self, first: Index, cotangent: RowAt, result: RowAt, saved: RowAt) -> None:
        head, problem, sinks, width = self.head, self.problem, self.sinks, panel_width()

        def takes(position: Index) -> Value:
            clear(sinks.query(position), problem.size)
            return saved(position)[1].differs(0)

        head.choose_queries(first, takes)
        with when(head.count > 0):
            self._pack(cotangent, result, saved)
            skips = head.may_skip and head.hidden_are_negligible(self._largest, self._means)
            for panel in head.panels(skips):
                top, queries, low, keys = panel
                self._columns.multiply(panel, head.values, self._slopes)
                for lane in loop(0, queries, vector_lanes()):
                    self._differentiate(panel, lane)
                for sink, tile, right in (
                    (sinks.value, head.tile, self._cotangents),
                    (sinks.key, self._slopes, self._queries),
                ):
                    rows = head.key_rows(sink, panel)
                    add_weighted_rows(rows, keys, Scalars(tile, width, 1), right, top, queries)
                rows, slopes = head.query_rows(sinks.query, panel), Scalars(self._slopes, 1, width)
                add_weighted_rows(rows, queries, slopes, head.keys, low, keys)

    def _pack(self, cotangent: RowAt, result: RowAt, saved: RowAt) -> None:
        head, lanes = self.head, vector_lanes()
        for place in loop(0, divide_up(head.count, lanes) * lanes):
            position = head.query(place)
            self._queries.put(place, head.rows.query(position))
            self._cotangents.put(place, cotangent(position))
            terms = products(cotangent(position), result(position), self.problem.value_size)
            self._means[place] = lane_sum(terms)
            self._largest[place], self._inverses[place] = saved(position)[0], saved(position)[1]
        for place in head.query_vectors():
            head.columns.put(place, self._queries.__getitem__)
            self._columns.put(place, self._cotangents.__getitem__)

    def _differentiate(self, panel: Panel, lane: Index) -> None:
        """Turn the two tiles of products into the weights, and the cotangents of the first."""
        head, problem, hidden = self.head, self.problem, self.problem.hidden
        place, (first, extent), width = panel.top + lane, head.block, panel_width()
        largest, inverse, mean = (
            (each + place).load() for each in (self._largest, self._inverses, self._means)
        )
        keeps, bias = head.dropout(place), self.sinks.bias
        if bias and not problem.is_bias_by_key:
            for offset in loop(0, extent):
                (self._bias_slopes + offset * width).store(zeros())
        for pair in head.pairs(panel, lane):
            weight = exp_of_negative(pair.score - largest) * inverse
            gain = select(keeps(pair.position), literal(problem.gain, FLOAT, vector_lanes()), 0)
            slope = weight * fma((self._slopes + pair.at).load(), gain, -mean)
            (head.tile + pair.at).store(weight * gain)
            if_seen = select(pair.seen, slope, 0)
            (self._slopes + pair.at).store(
                (slope if hidden.keeps_product else if_seen) * pair.slope
            )
            share = slope if hidden.keeps_bias else if_seen
            if bias and problem.is_bias_by_key:
                real = select(mask(panel.queries - lane), share, 0)
                bias(0)[pair.position] += lane_sum(real)
            elif bias:
                (self._bias_slopes + (pair.position - first) * width).store(share)
        if bias and not problem.is_bias_by_key:
            for at, count in vectors(extent):
                rows = [self._bias_slopes + (at + row) * width for row in range(vector_lanes())]
                for offset, slopes in enumerate(transposed([row.load() for row in rows])):
                    # A spare lane writes what the last query does.
                    (bias(head.query(place + offset)) + first + at).store(slopes, count)


@dataclass(frozen=True)
class TiledAttentionGradient(Native):
    """`AttentionGradient`, with the cotangents of keys and values in `parts` for each head."""

    attention: Attention
    wants_bias: bool
    parts: int

    def infer(self, *inputs: Tensor) -> Any:
        query, key, value, *bias = AttentionGradient(self.attention).infer(*inputs)
        key, value = (
            Spec((*shape[:2], shape[2] * self.parts, shape[3]), dtype)
            for shape, dtype in (key, value)
        )
        return [query, key, value, *bias[: self.wants_bias]]

    def lower(self, builder: Builder, *arrays: Strided) -> None:
        attention = self.attention
        end = 3 + len(attention.given)
        given, inputs, (query, key, value, *bias) = arrays[:3], arrays[3:end], arrays[end:]
        shares = Operands(query, key, value, bias=bias[0].transposed(BY_LENGTH) if bias else None)
        builder.launch(
            attend_backward,
            "attention gradient",
            key.shape[0] * key.shape[2],
            *work(builder, attention.named(inputs), 5),
            problem=Problem.of(builder, attention, inputs),
            given=tuple(Sequences.of(builder, array) for array in given),
            shares=Operands(*(each and Sequences.of(builder, each) for each in shares)),
            parts=runtime(self.parts),
        )


def tiled_gradient(attention: Attention, inputs: list[Tensor], wants_bias: bool) -> list[Tensor]:
    """The results of `AttentionGradient`. That of a bias is large, and so zeros unless wanted."""
    batch, queries, heads, _ = inputs[0].shape
    is_cut = not wants_bias and heads < FEW_HEADS and is_less(PARTS * CHUNK, queries)
    parts = PARTS if is_cut and is_less(batch * heads, FEW_HEADS) else 1
    query, key, value, *bias = TiledAttentionGradient(attention, wants_bias, parts)(*inputs)
    if parts > 1:
        key, value = (
            x.reshape(*x.shape[:2], heads, parts, x.shape[3]).sum(3) for x in (key, value)
        )
    unread = AttentionGradient(attention).infer(*inputs)[3:]
    return [query, key, value, *(bias or [full(shape, 0, dtype) for shape, dtype in unread])]
