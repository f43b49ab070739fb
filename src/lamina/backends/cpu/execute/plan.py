"""A plan: a table of kernel calls over one arena, which a single native call walks."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lamina import memory
from lamina.backends.cpu.builder.arena import place
from lamina.backends.cpu.builder.buffers import ABSOLUTE, ARENA, Address, Buffer, Runtime, Strided
from lamina.backends.cpu.builder.calls import SCRATCH_BYTES, Branch, Entry, Fork, Pause
from lamina.backends.cpu.execute import threads
from lamina.backends.cpu.execute.walker import Code, Field, Header
from lamina.errors import StateError, located
from lamina.ir import parameter
from lamina.ir.graph import Node, Primitive
from lamina.ir.parameter import Parameter
from lamina.ir.parameter_lock import Access
from lamina.ir.primitives.host import conformed
from lamina.ir.tensor import Spec
from lamina.memory import SLACK, GuardedLayout, allocate
from lamina.rounding import round_up

WAKING_CYCLES = 150_000
"""A plan that costs less than this runs on the caller's thread alone."""

_writes = parameter.writes.data


class Arena(NamedTuple):
    """The memory of one call: its frame, its buffers and the caller's scratch."""

    size: int
    address: int
    memory: np.ndarray

    @staticmethod
    def of(size: int) -> Arena:
        block = allocate((size,), np.uint8)
        return Arena(size, block.ctypes.data, block)


class Workspace:
    """What the plans of one model share: arenas, prepared values and recorded launches."""

    def __init__(self) -> None:
        self.idle: list[Arena] = []
        self.prepared: weakref.WeakValueDictionary[Hashable, Prepared] = (
            weakref.WeakValueDictionary()
        )
        self.templates: dict[Hashable, Any] = {}
        self._reserved: tuple[Arena, np.ndarray] | None = None

    def reserved(self, size: int) -> tuple[Arena, np.ndarray]:
        """The arena that shortcuts share, and the word that they lock it with."""
        # Threads that race here get one each, which is as good.
        self._reserved = self._reserved or (Arena.of(size), np.zeros(1, np.int64))
        return self._reserved

    def borrow(self, size: int) -> Arena:
        """An arena for this caller alone. Append it to `idle` afterwards."""
        try:
            arena = self.idle.pop()
            if arena.size >= size:
                return arena
            del arena
        except IndexError:
            pass
        return Arena.of(size)


class Prepared:
    """A value that depends only on parameters, such as packed weights, and the plan for it."""

    def __init__(self, plan: Plan, sources: Sequence[Parameter]) -> None:
        self.plan, self.sources = plan, sources
        self.memory = allocate(*plan.results[0])
        self._versions: list[int] | None = None

    def _source_versions(self) -> list[int]:
        return [source.version.item() for source in self.sources]

    def refresh(self) -> None:
        if self._source_versions() == self._versions:
            return  # without the lock, which another model may hold for long
        with parameter.copying:
            if (versions := self._source_versions()) != self._versions:
                self._versions = None
                self.plan._fill([self.memory], None)  # under the lock of the plan that needs it
                self.plan.workspace.idle.clear()
                self._versions = versions


def _detached(entry: Entry) -> Entry:
    """`entry` without its graph, whose cycles would keep the parameters of a dropped model."""
    if not isinstance(pause := entry.action, Pause):
        return entry
    old = pause.node
    node = Node(old.operator, (), old.argument_structure, old.outputs, old.structure)
    node.origin = old.origin
    return dataclasses.replace(entry, action=pause._replace(node=node))


def _guard(buffers: Iterable[Buffer], frame: int) -> GuardedLayout:
    """Lay the arena out for `LAMINA_CHECK=1`: the frame, each buffer, and then the scratch."""
    own = [buffer for buffer in dict.fromkeys(buffers) if buffer.slot == ARENA]
    guarded = GuardedLayout(
        [frame, *(each.size + SLACK * each.overread for each in own), SCRATCH_BYTES]
    )
    for buffer, start in zip(own, guarded.starts[1:-1], strict=True):
        buffer.offset = start - guarded.starts[0]
    return guarded


@contextmanager
def _guarded(
    arena: GuardedLayout, inputs: list[np.ndarray], outputs: list[np.ndarray]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """The address of a freshly poisoned arena, and guarded copies of the caller's arrays.

    A read of what no kernel wrote then shows as NaN.
    """
    given = GuardedLayout([array.nbytes for array in inputs + outputs])
    regions, copies = arena.build(), given.build()
    originals = [np.frombuffer(array.tobytes(), np.uint8) for array in inputs]
    for copy, original in zip(copies, originals, strict=False):
        copy[:] = original
    yield regions[0].ctypes.data, copies
    if not all(map(np.array_equal, copies, originals)):
        raise StateError("a kernel wrote to an input; this is a fault in Lamina")
    if not arena.is_intact(regions) or not given.is_intact(copies):
        raise StateError("a kernel wrote before the start of a buffer; this is a fault in Lamina")
    for output, copy in zip(outputs, copies[len(inputs) :], strict=True):
        output[...] = copy.view(output.dtype).reshape(output.shape)


class Plan:
    """An executable: call it with canonical arrays, and it returns fresh ones."""

    def __init__(
        self,
        entries: list[Entry],
        slots: int,
        results: list[Spec],
        prepared: list[Prepared],
        workspace: Workspace,
    ) -> None:
        self.entries, self.results, self.prepared = [*map(_detached, entries)], results, prepared
        self.workspace = workspace
        self.is_parallel = sum(entry.cycles * entry.repeats for entry in entries) > WAKING_CYCLES
        self._wakes = self.is_parallel or any(each.plan.is_parallel for each in prepared)
        self.access = Access()
        """The parameters that it uses. Whoever knows the graph sets this."""
        frame, uses = (
            round_up(8 * slots, memory.ALIGNMENT),
            [entry.action.buffers for entry in entries],
        )
        self.arena_bytes = place(uses, frame)
        results_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in results)
        memory.require(self.arena_bytes + results_bytes, "the results and working memory of a call")
        self.guarded = None
        if memory.is_checking():
            self.guarded = _guard([buffer for used in uses for buffer in used], frame)
        self._tasks: list[np.ndarray] = []
        self._table = self._encoded(entries, self.is_parallel)
        self.address, self._end = self._table.ctypes.data, len(entries)
        self._size = self.arena_bytes + SCRATCH_BYTES
        self._run = threads.entry_point()
        self.writes_seen = -1

    def _encoded(self, entries: list[Entry], is_parallel: bool) -> np.ndarray:
        def pair(operand: Address | Runtime) -> tuple[int, int]:
            if isinstance(operand, Runtime):
                return operand.slot, operand.value
            return operand.buffer.slot, operand.buffer.offset + operand.offset

        words = [
            threads.pool.block.ctypes.data * is_parallel,
            self.guarded.starts[-1] - self.guarded.starts[0] if self.guarded else self.arena_bytes,
            len(entries),
        ]
        start = len(Header) + len(Field) * len(entries)
        operands: list[int] = []
        for entry in entries:
            action = entry.action
            if isinstance(action, Fork):
                tasks = [self._encoded(task, False) for task in action.tasks]
                action.tables[:] = [task.ctypes.data for task in tasks]
                self._tasks += tasks
            if isinstance(action, Pause):
                words += [Code.PAUSE, *pair(action.condition.address), 0, 0]
            elif isinstance(action, Branch):
                code = Code.BRANCH_IF if action.taken else Code.BRANCH_UNLESS
                words += [code, action.slot, action.distance, 0, 0]
            else:
                code = Code.PARALLEL if action.items > 1 else Code.SERIAL
                words += [
                    code,
                    ABSOLUTE,
                    action.items,
                    action.kernel.address(),
                    8 * (start + len(operands)),
                ]
                operands += [word for operand in action.operands for word in pair(operand)]
        table = np.array(words + operands, np.int64)
        table[len(Header) + Field.OPERANDS : start : len(Field)] += table.ctypes.data
        return table

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        try:
            outputs = [np.empty(shape, dtype) for shape, dtype in self.results]
        except MemoryError as error:
            raise memory.exhausted(error) from None
        self.fill([*inputs, *outputs])
        return outputs

    def fill(self, arrays: list[np.ndarray], times: list[int] | None = None) -> None:
        """Run on `arrays`: the inputs, then the outputs.

        With `times`, run one entry at a time, and add the nanoseconds that each takes.
        """
        if self._wakes and not threads.pool.ready:
            threads.pool.start()
        self.access.run(self._fill, arrays, times)

    def _fill(self, arrays: list[np.ndarray], times: list[int] | None) -> None:
        if self.writes_seen != _writes[0]:
            self._refresh()
        if self.guarded:
            inputs = len(arrays) - len(self.results)
            with _guarded(self.guarded, arrays[:inputs], arrays[inputs:]) as (address, copies):
                return self._walk(address, copies, times)
        arena = self.workspace.borrow(self._size)
        try:
            self._walk(arena.address, arrays, times)
        finally:
            self.workspace.idle.append(arena)

    def _walk(self, arena: int, arrays: list[np.ndarray], times: list[int] | None) -> None:
        position = 0
        while position < self._end:
            began = time.perf_counter_ns() if times else 0
            following = self._run(self.address, arena, position, began, *arrays)
            if following < 0:
                self._evaluate(self.entries[~following], arena)
                following = ~following + 1
            if times:
                times[position] += time.perf_counter_ns() - began
            position = following

    def times(self, arrays: list[np.ndarray]) -> list[int]:
        times = [0] * len(self.entries)
        self.fill(arrays, times)
        return times

    def _refresh(self) -> None:
        writes = _writes[0]
        for prepared in self.prepared:
            prepared.refresh()
        self.writes_seen = writes

    def _evaluate(self, entry: Entry, arena: int) -> None:
        def array(strided: Strided) -> np.ndarray:
            buffer, offset, dtype = strided.address
            base = ctypes.c_int64.from_address(arena + 8 * buffer.slot).value
            block = ctypes.c_char * (strided.size * dtype.itemsize)
            return np.ndarray(
                strided.shape, dtype, block.from_address(base + buffer.offset + offset)
            )

        pause = entry.action
        assert isinstance(pause, Pause) and isinstance(pause.node.operator, Primitive)
        with located(pause.node.origin.label):
            result = pause.node.operator.evaluate(
                *pause.node.arguments([*map(array, pause.inputs)])
            )
            for output, value in zip(pause.outputs, conformed(result, pause.node), strict=True):
                array(output)[...] = value
