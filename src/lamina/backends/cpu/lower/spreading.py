"""One list of instructions that threads run on different slices, each with memory of its own."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lamina.backends.cpu.builder.arena import place
from lamina.backends.cpu.builder.buffers import ARENA, Address, Buffer, Runtime, Strided, runtime
from lamina.backends.cpu.builder.calls import Builder, Fork, frame, scratch
from lamina.backends.cpu.codegen.control import dot, even_split, loop, unravel
from lamina.backends.cpu.codegen.language import Index, Pointer, Value, literal
from lamina.backends.cpu.execute import walker
from lamina.backends.cpu.kernels.schedule import BYTE
from lamina.ir.dtypes import INT
from lamina.ir.tensor import Shape
from lamina.memory import ALIGNMENT, SLACK, is_checking
from lamina.rounding import round_up


def run_slices(
    item: Value,
    tables: Pointer,
    memory: Pointer,
    share: Index,
    slots: tuple[Index, Index, Index],
    slices: tuple[Index, Index],
) -> None:
    """An item's `share` of `memory` holds a copy of the frame, and then its buffers."""
    (used, base, number), (total, items) = slots, slices
    own = (memory + item * share).view(INT)
    for slot in loop(0, used):
        own[slot] = frame()[slot]
    own.point(base, own)
    for index in loop(*even_split(total, items, item)):
        own[number] = index
        walker.walk(tables.follow(0, INT), own, scratch(), literal(0), literal(0))


def point_at_slice(
    item: Value,
    number: Index,
    grid: Sequence[Index],
    slot: Index,
    start: Pointer,
    strides: Sequence[Index],
) -> None:
    frame().point(slot, start + dot(unravel(number, grid), strides))


class Spread(NamedTuple):
    """One cell of `grid`, which lies over the leading axes of arrays."""

    builder: Builder
    grid: Shape
    number: Any
    """The kernel argument that counts the cells."""

    def part(self, array: Strided, shape: Shape) -> Strided:
        """This cell's slice of `array`. All cells share an axis that keeps its whole extent."""
        sides = zip(self.grid, array.shape, shape, array.strides, strict=False)
        hops = [
            (whole != part) * part * stride * array.dtype.itemsize
            for _, whole, part, stride in sides
        ]
        slot, (buffer, offset, _) = self.builder.slot(), array.address
        self.builder.launch(
            point_at_slice,
            "next slice",
            1,
            20,
            number=self.number,
            grid=tuple(map(runtime, self.grid)),
            slot=runtime(slot),
            start=Address(buffer, offset, BYTE),
            strides=tuple(map(runtime, hops)),
        )
        size = math.prod(shape) * array.dtype.itemsize
        return Strided(Buffer(size, slot), array.dtype, shape, array.strides)


@contextmanager
def spread(builder: Builder, grid: Shape, shared: Sequence[Strided]) -> Iterator[Spread]:
    """What is recorded meanwhile runs for each cell. Only the `shared` arrays outlive it."""
    outer = builder.entries, builder.enough_items
    builder.entries, builder.enough_items = [], 1
    base, number = builder.slot(), builder.slot()
    yield Spread(builder, grid, Runtime(0, number))
    entries, (builder.entries, builder.enough_items) = builder.entries, outer
    total, size = math.prod(grid), round_up(8 * builder.slots, ALIGNMENT)
    items = 1  # when checking, so that each buffer can stay between guard pages of its own
    if not is_checking():
        kept = {array.buffer for array in shared}
        uses = [[b for b in e.action.buffers if b.slot == ARENA and b not in kept] for e in entries]
        items = min(total, builder.enough_items, 2 * builder.cores)  # each takes memory
        size = place(uses, size) + SLACK
        for buffer in itertools.chain(*uses):
            buffer.slot = base
    arguments = {
        "memory": Strided.empty((items, size), BYTE).address,
        "share": runtime(size),
        "slots": tuple(map(runtime, (builder.slots, base, number))),
        "slices": (runtime(total), runtime(items)),
    }
    fork = Fork(run_slices, items, arguments, builder.target, [entries])
    builder.entries.append(fork.entry(f"{total} slices", total))
