"""Formulas as loop nests of their own: elementwise work, reductions, copies and transpositions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lamina.backends.cpu.builder.buffers import ARENA, Strided, runtime
from lamina.backends.cpu.builder.calls import Builder, item_count
from lamina.backends.cpu.codegen.control import bundles, counting, even_split, loop, vectors, when
from lamina.backends.cpu.codegen.language import (
    Index,
    Value,
    interleave,
    is_static,
    least,
    mask,
    opaque,
    select,
    transposed,
    vector_lanes,
)
from lamina.backends.cpu.kernels.elementwise.formula import (
    LITERAL,
    LOAD,
    Access,
    BoundFormula,
    Formula,
    Result,
    Totals,
    identity,
)
from lamina.ir.primitives.movement import Region, along, permuted
from lamina.ir.tensor import Shape
from lamina.rounding import divide_up, round_up

LONGEST_RUN = 256
"""The most vectors that are added in sequence, which bounds the rounding error of a sum."""
SMALLEST_TILE = 64
"""Locating a tile of fewer elements would cost more than its work."""
CHEAP, MODERATE = 12, 30  # formulas that still come to about 50 instructions when unrolled
ACCESS_CYCLES = 4  # to move a vector of an array that is not broadcast
LEAST_FOLDED_ROWS = 32  # each tile writes a row of partial results, which must be added again


class Grid(NamedTuple):
    """An iteration space, cut into tiles. The last two of `blocks` count tiles."""

    blocks: tuple[Index, ...]
    total: Index
    items: Index
    rows: Index
    columns: Index
    tile_rows: Index
    tile_columns: Index
    tail: int | None
    limit: tuple[int, Index, Index] | None
    """An axis, and two factors whose product is how much of it is in use: see `Live`."""


def loop_nest(item: Value, grid: Grid, bound: BoundFormula, body: str) -> None:
    for _, block in counting(*even_split(grid.total, grid.items, item), grid.blocks):
        sizes = [1] * (len(block) - 2) + [grid.tile_rows, grid.tile_columns]
        extents = {len(block) - 2: grid.rows, len(block) - 1: grid.columns}
        is_real: Value | bool = True
        if grid.limit:
            axis, live, factor = grid.limit
            extents[axis] = live * factor
            is_real = block[axis] * sizes[axis] < extents[axis]
        rows, columns = (
            size if isinstance(size, int) else least(size, extents[axis] - block[axis] * size)
            for axis, size in list(enumerate(sizes))[-2:]
        )
        with when(is_real):
            _BODIES[body](bound.moved(block), rows, columns, grid.tail)


def _unroll_factor(bound: BoundFormula) -> int:
    """How many vectors to work on at once: enough to hide latency, few enough to compile fast."""
    return 4 if bound.formula.cost <= CHEAP else 2 if bound.formula.cost <= MODERATE else 1


def _map(bound: BoundFormula, rows: Index, columns: Index, tail: int | None) -> None:
    for row in loop(0, rows):
        for column, count in vectors(columns, tail=tail):
            bound.evaluate(row, column, count)


def _fold_rows(bound: BoundFormula, rows: Index, columns: Index, tail: int | None) -> None:
    for bundle in bundles(columns, _unroll_factor(bound), tail):
        totals = [Totals(bound.folds) for _ in bundle]
        for row in loop(0, rows):
            for (column, count), running in zip(bundle, totals, strict=True):
                running.add(bound.evaluate(row, column, count))
        for (column, count), running in zip(bundle, totals, strict=True):
            for fold, total in running:
                fold.sink.at(0, column).store(total, count)


def _fold_columns(bound: BoundFormula, rows: Index, columns: Index, tail: int | None) -> None:
    for row in loop(0, rows):
        totals = [Totals(bound.folds) for _ in range(_unroll_factor(bound))]
        for bundle in bundles(columns, len(totals), tail):
            for (column, count), running in zip(bundle, totals, strict=False):
                values = bound.evaluate(row, column, count)
                if not is_static(count, vector_lanes()):
                    # LLVM 22 takes NaN times a spare lane's zero for zero, and would drop the mask.
                    real, pairs = mask(opaque(count)), zip(values, bound.folds, strict=True)
                    values = [select(real, value, fold.neutral) for value, fold in pairs]
                running.add(values)
        for running in totals[1:]:
            totals[0].add([total for _, total in running])
        for fold, total in totals[0]:
            fold.sink.at(row, 0)[0] = total.folded(fold.combine)


def _transpose(bound: BoundFormula, rows: Index, columns: Index, tail: int | None) -> None:
    """A copy whose source runs along the rows, by squares transposed in registers."""
    (source,), (sink,), lanes = bound.sources, bound.sinks, vector_lanes()
    few = columns if isinstance(columns, int) and is_static(sink.row, columns) else lanes
    for row, height in vectors(rows):
        # Rows as short as an image's channels lie end to end, so they are stored at once.
        if few <= lanes // 4 and is_static(height, lanes):
            sink.at(row, 0).store(interleave([source.at(row, at).load() for at in range(few)]))
            continue
        for column, width in vectors(columns, tail=tail):
            offsets = [least(offset, width - 1) for offset in range(lanes)]
            square = transposed([source.at(row, column + at).load(height) for at in offsets])
            for offset in range(height if isinstance(height, int) else lanes - 1):
                with when(offset < height):
                    sink.at(row + offset, column).store(square[offset], width)


_BODIES = {
    "map": _map,
    "fold rows": _fold_rows,
    "fold columns": _fold_columns,
    "transpose": _transpose,
}


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """One for each source, then one for each sink."""
    reduced: bool = False


def _merged_axes(shape: Shape, arrays: Sequence[Strided], reduced: Sequence[int]) -> list[_Axis]:
    axes: list[_Axis] = []
    for index, extent in enumerate(shape):
        if extent != 1:
            axis = _Axis(extent, tuple(array.strides[index] for array in arrays), index in reduced)
            spanned = tuple(stride * extent for stride in axis.strides)
            if axes and (axes[-1].strides, axes[-1].reduced) == (spanned, axis.reduced):
                axis = axis._replace(extent=axes.pop().extent * extent)
            axes.append(axis)
    return axes


def _is_transposed(array: Strided) -> bool:
    """Whether `array` is contiguous along another axis than its last."""
    strides = [stride for n, stride in zip(array.shape, array.strides, strict=True) if n != 1]
    return array.buffer is not None and 1 in strides and strides[-1] not in (0, 1)


def run(
    builder: Builder,
    formula: Formula,
    sources: Sequence[Strided],
    sinks: Sequence[Strided],
    shape: Shape,
    reduced: Sequence[int] = (),
) -> None:
    """Launch `formula` over `shape`. The sinks of folds have extent 1 along the `reduced` axes."""
    if 0 not in shape:
        count, key = len(sources), (formula, shape, *reduced)
        builder.memoized(
            key,
            [*sources, *sinks],
            lambda arrays: _run(builder, formula, arrays[:count], arrays[count:], shape, reduced),
        )


def _run(
    builder: Builder,
    formula: Formula,
    sources: Sequence[Strided],
    sinks: Sequence[Strided],
    shape: Shape,
    reduced: Sequence[int],
) -> None:
    reduced = [axis for axis in reduced if shape[axis] > 1]
    if not reduced:
        formula = formula._replace(results=tuple(Result(step) for step, _ in formula.results))
    copies = formula == identity(LOAD, sinks[0].dtype)
    if not copies:  # transposing once beats gathering each vector
        sources = [
            contiguous(builder, x) if _is_transposed(x) and 0 not in x.strides else x
            for x in sources
        ]
    arrays = [array.broadcast(shape) for array in (*sources, *sinks)]
    axes = _merged_axes(shape, arrays, reduced)
    columns = axes.pop() if axes else _Axis(1, (0,) * len(sources) + (1,) * len(sinks))
    transposes = copies and columns.strides[1] == 1 and _is_transposed(arrays[0])

    def fitness(axis: _Axis) -> tuple[bool, bool, int]:
        suits = axis.strides[0] == 1 if transposes else axis.reduced != columns.reduced
        return suits, axis.extent * columns.extent >= SMALLEST_TILE, axes.index(axis)

    rows = axes.pop(fitness(max(axes, key=fitness))[-1]) if axes else _Axis(1, (0,) * len(arrays))
    if transposes:
        body = "transpose"
    else:
        body = "fold columns" if columns.reduced else "fold rows" if reduced else "map"
    _launch(builder, formula, arrays, len(sources), axes, rows, columns, body)


def _tile_size(lanes: int, rows: int, columns: int, budget: int, body: str) -> tuple[int, int]:
    """Rows and columns for a tile of about `budget` elements."""
    if body == "transpose":
        width = min(columns, 4 * lanes)
        return min(rows, round_up(max(budget // width, 4 * lanes), lanes)), width
    if body == "fold rows":
        height = min(rows, LONGEST_RUN, max(budget // columns, LEAST_FOLDED_ROWS))
        return height, min(columns, round_up(max(budget // height, 1), 4 * lanes))
    if body == "fold columns":
        budget = min(budget, 4 * LONGEST_RUN * lanes)
    width = min(columns, round_up(budget, 4 * lanes))
    return min(rows, max(budget // width, 1)), width


def _launch(
    builder: Builder,
    formula: Formula,
    arrays: list[Strided],
    sources: int,
    outer: list[_Axis],
    rows: _Axis,
    columns: _Axis,
    body: str,
) -> None:
    lanes = builder.target.lanes
    axes = [*outer, rows, columns]
    size = math.prod(axis.extent for axis in axes)
    traffic = sum(
        0 not in (rows.strides[i] or rows.extent == 1, s) for i, s in enumerate(columns.strides)
    )
    per_vector = formula.cost / 2 + ACCESS_CYCLES * traffic
    cycles = size / columns.extent * divide_up(columns.extent, lanes) * per_vector
    cycles *= 2 if body == "transpose" else 1
    items = item_count(cycles)
    height, width = _tile_size(lanes, rows.extent, columns.extent, divide_up(size, items), body)
    steps = [1] * len(outer) + [height, width]
    blocks = tuple(divide_up(axis.extent, step) for axis, step in zip(axes, steps, strict=True))

    def access(array: Strided, strides: list[int], jumps: list[int], folded: int | None) -> Access:
        blocks = [*map(_varying, jumps)]
        if folded is not None:  # one kernel then writes partial results and final ones
            strides[folded], blocks[folded] = 0, runtime(jumps[folded])
        column = strides[-1] if strides[-1] in (0, 1) else runtime(strides[-1])
        return Access(array.address, builder.sized(strides[-2]), column, tuple(blocks))

    # A tile folds along one axis only. What is left to fold goes to a partial result.
    inner = {"fold rows": len(axes) - 2, "fold columns": len(axes) - 1}.get(body)
    left = tuple(blocks[i] if i == inner else axis.extent for i, axis in enumerate(axes))
    unfinished = [i for i, axis in enumerate(axes) if axis.reduced and left[i] > 1]
    folds = [None] * sources + [result.fold for result in formula.results]
    accesses, finishes = [], []
    for index, (array, fold) in enumerate(zip(arrays, folds, strict=True)):
        strides = [axis.strides[index] for axis in axes]
        jumps = [stride * step for stride, step in zip(strides, steps, strict=True)]
        if fold and unfinished:
            kept = tuple(1 if axis.reduced else axis.extent for axis in axes)
            final = array._replace(shape=kept, strides=tuple(strides))
            array = Strided.empty(left, array.dtype)
            finishes.append((identity(LOAD, array.dtype, fold), [array], [final], left, unfinished))
            strides = list(array.strides)
            jumps = [s if i == inner else s * steps[i] for i, s in enumerate(strides)]
        accesses.append(access(array, strides, jumps, inner if fold else None))

    total = math.prod(blocks)
    items = min(items, total)
    extent: Any = builder.sized(columns.extent)
    grid = Grid(
        tuple(map(runtime, blocks)),
        runtime(total),
        runtime(items),
        runtime(rows.extent),
        runtime(columns.extent),
        1 if rows.extent == 1 else runtime(height),
        extent if width == columns.extent and (rows.extent > 1 or width == 1) else runtime(width),
        extent % lanes if isinstance(extent, int) and rows.extent > 1 else None,
        _limit(axes, arrays[-1]),
    )
    bound = BoundFormula(formula, tuple(accesses[:sources]), tuple(accesses[sources:]))
    description = str(formula) or ("transpose" if body == "transpose" else "copy")
    builder.launch(loop_nest, description, items, cycles, grid=grid, bound=bound, body=body)
    for finish in finishes:
        run(builder, *finish)


def _limit(axes: list[_Axis], sink: Strided) -> Any:
    if sink.live is None:
        return None
    spans = [abs(axis.strides[-1]) * (axis.extent > 1) for axis in axes]
    outermost = spans.index(max(spans))
    return outermost, *sink.live.limit(axes[outermost].extent)


def _varying(stride: int) -> Any:
    return runtime(stride) if stride else 0


def copy(builder: Builder, source: Strided, sink: Strided) -> None:
    order = tuple(sorted(range(len(sink.shape)), key=lambda axis: -abs(sink.strides[axis])))
    arrays = [source.broadcast(sink.shape).transposed(order)], [sink.transposed(order)]
    run(builder, identity(LOAD, sink.dtype), *arrays, permuted(sink.shape, order))


def clear(builder: Builder, sink: Strided) -> None:
    run(builder, identity(LITERAL, sink.dtype), [], [sink], sink.shape)


def copied(builder: Builder, array: Strided) -> Strided:
    sink = Strided.empty(array.shape, array.dtype)
    copy(builder, array, sink)
    return sink


def contiguous(builder: Builder, array: Strided) -> Strided:
    return array if array.is_contiguous else copied(builder, array)


def with_slack(builder: Builder, array: Strided) -> Strided:
    """`array` in memory that may be read a few vectors past its end."""
    buffer = array.buffer
    if buffer is None or (buffer.slot != ARENA and buffer.memory is None):
        array = copied(builder, array)
    assert array.buffer is not None
    array.buffer.overread = True
    return array


def place(builder: Builder, array: Strided, region: Region, sink: Strided) -> None:
    """Copy `array` into `region` of `sink`, and clear the rest."""
    if any(span.step != 1 for span in region):
        clear(builder, sink)
    else:
        inner = sink
        for axis, span in enumerate(region):
            for margin in (range(span.start), range(span.stop, sink.shape[axis])):
                clear(builder, inner.sliced(along(inner.shape, axis, margin)))
            inner = inner.sliced(along(inner.shape, axis, span))
    copy(builder, array, sink.sliced(region))
