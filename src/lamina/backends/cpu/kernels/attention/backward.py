"""The gradient, which computes each tile's weights again from the saved statistics."""

from dataclasses import dataclass
from typing import Any

from lamina.backends.cpu.builder.buffers import Strided
from lamina.backends.cpu.builder.calls import Builder
from lamina.backends.cpu.codegen.control import Variable, loop, unravel, vectors, when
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
from lamina.backends.cpu.kernels.attention.scores import BY_LENGTH, Head, Panel, Problem
from lamina.backends.cpu.kernels.attention.tiles import (
    CHUNK,
    Columns,
    Memory,
    RowAt,
    Rows,
    Scalars,
    Sequences,
    add_weighted_rows,
    clear,
    dot_products,
    panel_width,
    score_tile,
    spans,
)
from lamina.backends.cpu.kernels.elementwise.transcendental import exp_of_negative
from lamina.backends.cpu.kernels.native import Native
from lamina.ir.dtypes import FLOAT
from lamina.ir.primitives.attention import Attention, AttentionGradient, Operands
from lamina.ir.tensor import Tensor
from lamina.rounding import divide_up


def attend_backward(
    item: Value, problem: Problem, given: tuple[Sequences, ...], shares: Operands
) -> None:
    """Each item is one head, so that its sums have one order. `given` are of the forward pass."""
    sample, number = unravel(item, (0, problem.heads))
    memory = Memory()
    sinks = Operands(*(each and each.rows(sample, number) for each in shares))
    gradient = _Gradient(Head(problem, sample, number, memory), memory, sinks)
    for position in loop(0, problem.keys):
        clear(sinks.key(position), problem.size)
        clear(sinks.value(position), problem.value_size)
    if sinks.bias:
        for position in loop(0, 1 if problem.is_bias_by_key else problem.queries):
            for at, count in vectors(problem.keys):
                (sinks.bias(position) + at).store(zeros(), count)
    for first in loop(0, problem.queries, CHUNK):
        gradient.add_chunk(first, *(each.rows(sample, number) for each in given))


class _Gradient:
    """With weights `P`, scores `S` and result `Y`: `dS = P (dY Vᵀ - rowsum(dY Y))`."""

    def __init__(self, head: Head, memory: Memory, sinks: Operands) -> None:
        self.head, self.problem, self.sinks = head, head.problem, sinks
        self._queries = Rows(memory, CHUNK, self.problem.size)
        self._cotangents = Rows(memory, CHUNK, self.problem.value_size)
        self._columns = Columns(memory, self.problem.value_size)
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
                dot_products(head.values, low, keys, self._columns[top], queries, self._slopes)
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
            position, mean = head.query(place), Variable(zeros())
            self._queries.put(place, head.rows.query(position))
            self._cotangents.put(place, cotangent(position))
            for at, count in spans(self.problem.value_size):
                factors = (self._cotangents[place] + at).load(), (result(position) + at).load(count)
                mean.value = fma(*factors, mean.value)
            self._means[place] = mean.value.folded(Value.__add__)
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
                (slope if hidden.keeps_product else if_seen) * problem.scale
            )
            share = slope if hidden.keeps_bias else if_seen
            if bias and problem.is_bias_by_key:
                real = select(mask(panel.queries - lane), share, 0)
                bias(0)[pair.position] += real.folded(Value.__add__)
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
    """The cotangent of a bias may be as large as the scores, so it is computed only if wanted."""

    attention: Attention
    wants_bias: bool

    def infer(self, *inputs: Tensor) -> Any:
        return AttentionGradient(self.attention).infer(*inputs)[: 3 + self.wants_bias]

    def lower(self, builder: Builder, *arrays: Strided) -> None:
        attention = self.attention
        end = 3 + len(attention.given)
        given, inputs, (query, key, value, *bias) = arrays[:3], arrays[3:end], arrays[end:]
        shares = Operands(query, key, value, bias=bias[0].transposed(BY_LENGTH) if bias else None)
        builder.launch(
            attend_backward,
            "attention gradient",
            query.shape[0] * query.shape[2],
            *work(builder, attention.named(inputs), 5),
            problem=Problem.of(builder, attention, inputs),
            given=tuple(Sequences.of(builder, array) for array in given),
            shares=Operands(*(each and Sequences.of(builder, each) for each in shares)),
        )
