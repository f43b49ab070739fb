"""Lowering a loop: its body lies between an instruction that advances and one that branches."""

from collections.abc import Callable
from typing import NamedTuple

from lamina.backends.cpu.builder.buffers import Buffer, Live, Runtime, Strided, runtime
from lamina.backends.cpu.builder.calls import Branch, Builder, Entry
from lamina.backends.cpu.kernels import schedule
from lamina.backends.cpu.kernels.elementwise import loops
from lamina.backends.cpu.kernels.schedule import Band, Chunk, Cursor
from lamina.backends.cpu.lower.parallel import parallel_for
from lamina.backends.cpu.passes.banding import BandedLoop
from lamina.ir.graph import Node
from lamina.ir.recurrence.loops import Loop
from lamina.ir.tensor import Tensor

LowerBody = Callable[[list[Strided], list[Strided], Live | None], None]
"""Records a body's kernels, given the arrays of its inputs and of its results."""


class BoundLoop(NamedTuple):
    """A loop with its arrays. `outputs` are packed, and `carries` are updated in place."""

    node: Node
    offsets: Strided
    steps: list[Strided]
    captured: list[Strided]
    outputs: list[Strided]
    carries: list[Strided]
    lower: LowerBody


def prologue(
    builder: Builder, node: Node, inputs: list[Strided], results: list[Strided], lower: LowerBody
) -> BoundLoop:
    """Record what must happen before a loop's first step."""
    offsets, steps, initial, captured = node.arguments(inputs)
    outputs, carries = node.structure.fill(results)
    for source, carry in zip(initial, carries, strict=True):
        loops.copy(builder, source, carry)
    offsets, *steps = (loops.contiguous(builder, array) for array in (offsets, *steps))
    return BoundLoop(node, offsets, steps, captured, outputs, carries, lower)


def lower_in_bands(builder: Builder, run: BoundLoop, loop: BandedLoop) -> None:
    shared = [run.offsets, *run.steps, *run.captured, *run.outputs, *run.carries]
    rows, height = run.carries[0].shape[0], loop.body.carries[0].shape[0]
    with parallel_for(builder, loop.bands, shared) as iteration:
        carries = [iteration.slice_of(x, height) for x in run.carries]
        band = Band(iteration.number, runtime(loop.bands), runtime(rows))
        lower_loop(builder, run._replace(carries=carries), band=band)


def lower_loop(
    builder: Builder,
    run: BoundLoop,
    chunk: Chunk | None = None,
    trip_count: int | None = None,
    band: Band | None = None,
) -> None:
    """Record all steps of a loop, or one `chunk` of `trip_count` iterations."""
    loop = run.node.operator
    assert isinstance(loop, Loop)
    body, origins, count = loop.body, (run.node.origin,), run.offsets.size - 1
    rows, slots = body.rows or 1, (builder.slot(), builder.slot())
    cursors: list[Cursor] = []

    def current(array: Strided, tensor: Tensor) -> Strided:
        if count == 1:
            return array.regrouped(tensor.shape)
        slot, size = builder.slot(), tensor.size * tensor.dtype.itemsize
        cursors.append(Cursor(runtime(slot), array.address, runtime(size // rows)))
        return Strided.over(Buffer(size, slot), *tensor.spec)

    given = [*map(current, run.steps, body.steps), *run.carries, *run.captured]
    wanted = [*map(current, run.outputs, body.outputs), *run.carries]

    def advance(restart: bool) -> None:
        builder.origins = origins
        schedule.step(builder, restart, run.offsets, slots, chunk, cursors, loop.reverse, band)

    advance(restart=True)
    start = len(builder.entries)
    outer, builder.loop_step = builder.loop_step, Runtime(0, slots[0])
    run.lower(given, wanted, Live(slots[1], rows) if rows != 1 else None)
    builder.loop_step = outer
    if count != 1:
        advance(restart=False)
        repeated = builder.entries[start:]
        for entry in repeated:
            entry.repeats *= count if trip_count is None else trip_count
        # Listing the body's buffers at the branch keeps the arena from reusing them too early.
        used = [buffer for entry in repeated for buffer in entry.action.buffers]
        builder.entries.append(
            Entry(Branch(slots[1], True, -len(repeated), used), "repeat", origins)
        )
    skip = Branch(slots[1], False, len(builder.entries) - start + 1, [])
    if count != 1:
        skip = skip._replace(buffers=used)
    builder.entries.insert(start, Entry(skip, "skip if there is no step", origins))
