"""Tensors that share memory, so that a write in place becomes new values of them all.

The tensors of one block of memory form a tree. A write goes up to the root, and the others take
their new values from their parents when they are next read.

Values are shared by the whole tree, but autograd's history only along views. `detach`, `.data`
and a view taken without gradients start a history of their own. A write that a history does not
see changes the value, and the gradient passes straight through to the value before it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lamina.interop.torch.program import Call, Program, Reference


class View(NamedTuple):
    """The call that takes a view of its first argument, and which of its results is meant."""

    call: Call
    item: int | None


@dataclass(eq=False)
class Memory:
    version: int = 0
    lookalikes: list[tuple["Memory", Any]] = field(default_factory=list)
    """Copies to or from here that are views where one of the accompanying extents is 1."""
    deciding: list[Any] = field(default_factory=list)
    """The extents that decide whether a write to one of those has shown here."""


@dataclass(eq=False)
class Alias:
    value: Reference
    is_constant: bool
    """Whether it has no history. Gradients are stopped only where one would arrive, so that a
    block without them stays open to folding."""
    memory: Memory = field(default_factory=Memory)
    parent: "Alias | None" = None
    view: View | None = None
    """None where a history starts."""
    version: int = 0

    def child(self, value: Reference, view: View) -> "Alias":
        return Alias(value, self.is_constant, self.memory, self, view, self.version)

    def detached(self) -> "Alias":
        return Alias(self.value, True, self.memory, self, None, self.version)


class Aliasing:
    """Reads and writes aliases, by adding calls to `program`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._journal: list[tuple[Alias | Memory, dict[str, Any]]] | None = None

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """What this block writes is seen only within it."""
        outer, journal = self._journal, list[Any]()
        self._journal = journal
        try:
            yield
        finally:
            self._journal = outer
            for changed, before in reversed(journal):
                vars(changed).update(before)

    def _note(self, changing: Alias | Memory) -> None:
        if self._journal is not None:
            self._journal.append((changing, dict(vars(changing))))

    def read(self, alias: Alias, with_gradient: bool) -> Reference:
        self._refresh(alias)
        stops = with_gradient and alias.is_constant
        return self.program.call("aten.detach", alias.value) if stops else alias.value

    def write(self, alias: Alias, value: Reference, with_gradient: bool) -> None:
        self._refresh(alias)
        memory, current = alias.memory, alias
        while True:
            if current.view is None:
                self._take(current, value, with_gradient)
                current.version, with_gradient = memory.version + 1, False
            if (parent := current.parent) is None:
                break
            if current.view is not None:
                call, item = current.view
                (_, *arguments), options = call.arguments
                whole = self.read(parent, with_gradient)
                given = whole, value, call.target, arguments, options, item
                place: Any = {"module": call.module, "line": call.line}
                value = self.program.add(Call("lamina.write_through", (given, {}), **place))
            current = parent
        self._note(memory)
        memory.version += 1
        for other, extents in memory.lookalikes:
            other.deciding += extents

    def _take(self, alias: Alias, value: Reference, with_gradient: bool) -> None:
        self._note(alias)
        if with_gradient:
            alias.is_constant = False
        elif not alias.is_constant:
            value = self.program.call("lamina.straight_through", value, alias.value)
        alias.value = value

    def _refresh(self, alias: Alias) -> None:
        if (parent := alias.parent) is None or alias.version == alias.memory.version:
            return
        self._refresh(parent)
        self._note(alias)
        if alias.view is None:
            self._take(alias, parent.value, False)
        else:
            call, item = alias.view
            (_, *arguments), options = call.arguments
            again = replace(call, arguments=((parent.value, *arguments), options))
            alias.value = self.program.item(self.program.add(again), item)
            alias.is_constant = parent.is_constant
        alias.version = alias.memory.version
