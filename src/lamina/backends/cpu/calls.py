"""Kernel calls, and the builder that lowering records them in.

A kernel is a function `kernel(item, **arguments)` in the kernel language. Each `Address` and
`Runtime` among the arguments, however deep in tuples, is passed when the plan runs. Everything
else is the kernel's key, and is compiled in.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lamina import machine
from lamina.backends.cpu import jit
from lamina.backends.cpu.buffers import Address, Buffer, Runtime, Strided, runtime
from lamina.backends.cpu.control import define
from lamina.backends.cpu.kernels.formula import Formula
from lamina.backends.cpu.language import Pointer, Value, statement
from lamina.backends.cpu.target import Target
from lamina.ir.context import Origin
from lamina.ir.dtypes import FLOAT, INT
from lamina.ir.graph import Node
from lamina.memory import allocate
from lamina.rounding import divide_up

SCRATCH_BYTES = 4 << 20
"""The working memory of each thread."""

ITEM_CYCLES = 8_000
"""Work is cut into items of about this cost or more: claiming one is then negligible."""
MOST_ITEMS = 256


def scratch() -> Pointer:
    """Inside a kernel, the running thread's working memory."""
    return Pointer("%scratch", FLOAT)


def frame() -> Pointer:
    """Inside a kernel, the slots of the call."""
    return Pointer("%frame", INT)


def item_count(cycles: float, most: int = MOST_ITEMS) -> int:
    """How many items to cut work into: a power of two, so that threads get equal shares."""
    return 1 << int(math.log2(min(max(cycles / ITEM_CYCLES, 1), max(most, 1))))


def _substituted(value: Any, replace: Callable[[Any], Any]) -> Any:
    """The tuple `value` with its operands replaced."""
    entries = list(value)
    for index, entry in enumerate(entries):
        if type(entry) is Runtime or type(entry) is Address:
            entries[index] = replace(entry)
        elif isinstance(entry, tuple) and type(entry) is not Formula:  # a formula holds none
            entries[index] = _substituted(entry, replace)
    return tuple.__new__(type(value), entries)


class Call:
    """One kernel, run on `items` pieces of work that are independent of each other."""

    def __init__(
        self, kernel: Callable[..., None], items: int, arguments: dict[str, Any], target: Target
    ) -> None:
        self.kernel, self.items, self.arguments, self.target = kernel, items, arguments, target
        self.operands: list[Address | Runtime] = []

        def blank(operand: Address | Runtime) -> str:
            self.operands.append(operand)
            return f"*{operand.dtype.char}" if isinstance(operand, Address) else "?"

        static = _substituted(tuple(arguments.items()), blank)
        self.key = (kernel.__module__, kernel.__name__, target, static)

    @property
    def buffers(self) -> list[Buffer]:
        return [operand.buffer for operand in self.operands if isinstance(operand, Address)]

    def module(self, name: str = "kernel") -> str:
        """The kernel's LLVM text."""
        header = "void @{}(ptr %operands, ptr %frame, ptr %scratch, i64 %item)"
        return define(name, header, self.target, self._emit)

    def _emit(self) -> None:
        # Each operand is a pair of words, and stands for `frame[slot] + offset`.
        words = Pointer("%operands", INT)
        positions = iter(range(0, 2 * len(self.operands), 2))

        def fetch(operand: Address | Runtime) -> Pointer | Value:
            position = next(positions)
            slot, offset = words[position], words[position + 1]
            if isinstance(operand, Address):
                return (frame().follow(slot, np.uint8) + offset).view(operand.dtype)
            return frame()[slot] + offset

        self.kernel(Value("%item", INT), **dict(_substituted(tuple(self.arguments.items()), fetch)))
        statement("ret void")

    def address(self) -> int:
        return jit.address_of(self.key, self.module)


class Fork(Call):
    """A call whose items walk the instructions of `tasks`. Its kernel gets their `tables`."""

    def __init__(
        self,
        kernel: Callable[..., None],
        items: int,
        arguments: dict[str, Any],
        target: Target,
        tasks: list[list[Entry]],
    ) -> None:
        self.tasks, self.tables = tasks, allocate((len(tasks),), INT)
        """The plan fills it with the address of each task's encoded instructions."""
        tables = Strided.of(self.tables).address
        super().__init__(kernel, items, {**arguments, "tables": tables}, target)

    @property
    def buffers(self) -> list[Buffer]:
        inner = (buffer for task in self.tasks for e in task for buffer in e.action.buffers)
        return [*super().buffers, *inner]

    def entry(self, title: str, repeats: int) -> Entry:
        """The instruction for it, if each task runs that many times."""
        inner = [entry for task in self.tasks for entry in task]
        names = dict.fromkeys(entry.description for entry in inner if entry.cycles > 20)
        return Entry(
            self,
            f"{title}: {'; '.join(names)}",
            tuple(dict.fromkeys(origin for entry in inner for origin in entry.origins)),
            sum(entry.cycles * entry.repeats for entry in inner),
            sum(entry.flops * entry.repeats for entry in inner),
            repeats,
        )


class Pause(NamedTuple):
    """Return to Python if `condition` holds, to evaluate `node` on arrays in the plan's memory."""

    condition: Strided
    node: Node
    inputs: list[Strided]
    outputs: list[Strided]

    @property
    def buffers(self) -> list[Buffer]:
        arrays = (self.condition, *self.inputs, *self.outputs)
        return [array.buffer for array in arrays if array.buffer]


class Branch(NamedTuple):
    """Go `distance` instructions on if the truth of `frame[slot]` is `taken`."""

    slot: int
    taken: bool
    distance: int
    buffers: list[Buffer]


@dataclass
class Entry:
    """An instruction of a plan, and what is known about it for scheduling and reports."""

    action: Call | Pause | Branch
    description: str
    origins: tuple[Origin, ...]
    cycles: float = 0
    """A rough cost on one core."""
    flops: int = 0
    repeats: int = 1
    """How often it runs at most."""


class Builder:
    """The instructions of one plan, as lowering appends them."""

    def __init__(self, target: Target, fixed_extents: Iterable[int], slots: int) -> None:
        self.target, self.slots = target, slots
        self.entries: list[Entry] = []
        self.origins: tuple[Origin, ...] = ()
        cores = machine.available_cores()
        self.enough_items = cores * divide_up(cores, 2)
        """The more cores, the likelier that one is slow, and that others must take its items."""
        self.turn: Runtime | None = None
        """Within a loop, the number of the step."""
        self._fixed_extents = {0, 1, *fixed_extents}

    def slot(self) -> int:
        """A new slot in the frame."""
        self.slots += 1
        return self.slots - 1

    def narrowed(self, channels: int) -> Builder:
        """A builder that adds to the same plan, with vectors that suit `channels`."""
        narrow = copy.copy(self)
        narrow.target = self.target.narrowed(channels)
        return narrow

    def sized(self, extent: int) -> Any:
        """An extent or stride as a kernel argument, compiled in if it is one of a parameter's.

        Others may change with the input, and must not cost a compilation each time.
        """
        return extent if extent in self._fixed_extents else runtime(extent)

    def launch(
        self,
        kernel: Callable[..., None],
        description: str,
        items: int,
        cycles: float,
        flops: int = 0,
        **arguments: Any,
    ) -> None:
        if items:
            call = Call(kernel, items, arguments, self.target)
            self.entries.append(Entry(call, description, self.origins, cycles, flops))
