"""Running loops side by side when their steps are too small for threads to share.

The two directions of a bidirectional layer need nothing from each other. A layer of a stack needs
only the steps that the one below has done, so time is cut into stretches, and in each phase every
layer works on the stretch that the one below has just finished.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lamina.backends.cpu.builder.buffers import FIRST_ARRAY, Runtime, Strided, runtime
from lamina.backends.cpu.builder.calls import Branch, Builder, Call, Entry, Fork, frame, scratch
from lamina.backends.cpu.codegen.language import Pointer, Value, literal
from lamina.backends.cpu.execute import walker
from lamina.backends.cpu.kernels import schedule
from lamina.backends.cpu.kernels.gemm.matmul import Product
from lamina.backends.cpu.kernels.native import Native
from lamina.backends.cpu.kernels.schedule import Stretch
from lamina.backends.cpu.lower.repetition import Run, repeat
from lamina.backends.cpu.lower.spreading import spread
from lamina.backends.cpu.passes.banding import suits_one_core
from lamina.backends.cpu.passes.fusion import Group, only_moves_unit_axes
from lamina.backends.cpu.passes.layout import underlying
from lamina.backends.cpu.target import Target
from lamina.ir.dtypes import INT
from lamina.ir.graph import Node
from lamina.ir.primitives.elementwise import Cast, Elementwise
from lamina.ir.primitives.movement import Reshape, View
from lamina.ir.recurrence.loops import Loop
from lamina.ir.tensor import Tensor
from lamina.memory import allocate
from lamina.rounding import divide_up, round_up

MOST_ROWS = 6
"""Those of one register tile. More make a step worth sharing."""


def _loop(node: Node) -> Loop:
    assert isinstance(node.operator, Loop)
    return node.operator


def _is_slight(step: Node | Group, target: Target) -> bool:
    """Whether it is a loop that one thread would run alone, or work on all steps of such loops."""
    if isinstance(step, Group) or type(step.operator) is not Loop:
        return False
    body, steps = step.operator.body, underlying(step.inputs[0]).size - 1
    if body.rows is None or steps < 2 or step.operator.capacity > MOST_ROWS * steps:
        return False
    if body.carries:
        return suits_one_core(body, target)
    # Others might read all the rows that the body has room for.
    operators = [tensor.node.operator for tensor in body.varying if tensor.node.inputs]
    return all(isinstance(operator, Product | Elementwise | Cast) for operator in operators)


def alias(x: Tensor) -> Tensor:
    """The first tensor that is laid out as `x` is, and of which `x` is only a renaming."""
    found = before = x
    while isinstance(operator := before.node.operator, View) and (
        isinstance(operator, Reshape) or only_moves_unit_axes(before.node)
    ):
        before = before.node.inputs[0]
        found = before if before.shape == x.shape else found
    return found


@dataclass
class Overlap:
    """Loops in order, each with those among them whose outputs are its steps."""

    sources: dict[Node, set[Node]] = field(default_factory=dict)

    def admits(self, node: Node, pending: set[Tensor]) -> bool:
        """Whether `node` needs, of what is `pending`, only the outputs of its own steps."""
        offsets, steps, carries, captured = node.arguments(node.inputs)
        return pending.isdisjoint([offsets, *carries, *captured]) and all(
            (source := x.node) in self.sources
            and x in set(source.result[0])
            and underlying(source.inputs[0]) is underlying(offsets)
            and _loop(source).reverse == _loop(node).reverse
            for x in map(alias, pending.intersection(steps))
        )

    def tasks(self) -> list[tuple[list[Node], int]]:
        """Each loop with carries, after the others that it waits for, and how far it lags."""
        lags: dict[Node, int] = {}
        tasks = []
        for node in self.sources:
            if _loop(node).body.carries:
                members = [node]
                for earlier in reversed(self.sources):
                    if earlier not in lags and any(earlier in self.sources[m] for m in members):
                        members.insert(0, earlier)
                behind = [lags[s] + 1 for m in members for s in self.sources[m] if s in lags]
                lags.update(dict.fromkeys(members, max(behind, default=0)))
                tasks.append((members, lags[node]))
        return tasks


def overlapped(steps: list[Node | Group], target: Target) -> Iterator[Node | Group | Overlap]:
    """`steps`, with slight loops gathered. Light work that follows from them waits for them all."""
    overlap, waiting, pending = Overlap(), list[Node | Group](), set[Tensor]()

    def flush() -> Iterator[Node | Group | Overlap]:
        tasks = overlap.tasks()
        members = {node for nodes, _ in tasks for node in nodes} if len(tasks) > 1 else set()
        if members:
            yield Overlap({node: s for node, s in overlap.sources.items() if node in members})
        yield from (step for step in waiting if isinstance(step, Group) or step not in members)
        for collection in (overlap.sources, waiting, pending):
            collection.clear()

    for step in steps:
        if isinstance(step, Node) and _is_slight(step, target):
            if not overlap.admits(step, pending):
                yield from flush()
            overlap.sources[step] = {alias(x).node for x in pending.intersection(step.inputs)}
        elif pending.isdisjoint(step.inputs):
            yield step
            continue
        elif isinstance(step, Node) and isinstance(step.operator, Loop | Native):
            yield from flush()
            yield step
            continue
        waiting.append(step)
        if isinstance(step, Group):
            pending.update(step.results, step.producer.outputs if step.producer else ())
        else:
            pending.update(step.outputs)
    yield from flush()


def run_task(item: Value, tables: Pointer) -> None:
    walker.walk(tables.follow(item, INT), frame(), scratch(), literal(0), literal(0))


def forking(builder: Builder, tasks: list[list[Entry]]) -> Fork:
    return Fork(run_task, len(tasks), {}, builder.target, tasks)


@functools.cache
def compile_forks(target: Target) -> None:
    """Loops take these kernels at some batch sizes only, and a new one must not need LLVM."""
    builder = Builder(target, (), FIRST_ARRAY)
    with spread(builder, (1,), []) as cell:
        cell.part(Strided.empty((1,), INT), (1,))
        inner = builder.entries[0].action
    for call in (inner, builder.entries[0].action, forking(builder, [])):
        assert isinstance(call, Call)
        call.kernel.address()


def record(builder: Builder, tasks: Sequence[tuple[list[Run], int]]) -> None:
    """A loop over phases, in which each task is one item."""
    steps = max(runs[-1].offsets.size - 1 for runs, _ in tasks)
    depth = max(lag for _, lag in tasks)
    # Each phase costs a hand-over, and each task waits for as many stretches as it lags.
    length = round_up(math.isqrt(steps // 3) or 1, MOST_ROWS) if depth else steps
    phases, slots = divide_up(steps, length) + depth, (builder.slot(), builder.slot())
    main, bodies = builder.entries, []
    for runs, lag in tasks:
        builder.entries = []
        builder.slots += walker.LINE  # so that no two threads write to one line of the frame
        for run in runs:
            stride = 1 if run.carries else length
            stretch = Stretch(Runtime(-lag, slots[0]), runtime(length), runtime(stride))  # type: ignore[arg-type]
            start = len(builder.entries)
            repeat(builder, run._replace(offsets=runs[-1].offsets), stretch, length // stride)
            for entry in [] if run.carries else builder.entries[start:]:
                entry.cycles, entry.flops = entry.cycles / phases, entry.flops // phases
        bodies.append(builder.entries)
    builder.entries, builder.slots = main, builder.slots + walker.LINE
    fork = forking(builder, bodies)
    both = fork.entry(f"{len(bodies)} loops side by side", phases)
    builder.origins = both.origins

    counter = allocate((phases + 1,), np.int64)
    counter[:] = range(phases + 1)
    schedule.step(builder, True, Strided.of(counter), slots)
    main.append(both)
    schedule.step(builder, False, Strided.of(counter), slots)
    main.append(Entry(Branch(slots[1], True, -2, fork.buffers), "repeat", builder.origins))
