"""What a Python function may read, found in its bytecode without running it.

`cfg.scale * table["bias"]` gives two access paths: from `cfg` through the attribute `scale`, and
from `table` through the item "bias". Anything may be done with the value at the end of a path.
"""

import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Scope(Enum):
    GLOBAL = auto()
    LOCAL = auto()  # arguments and the variables of closures too
    MODULE = auto()  # imported inside the function


class Action(Enum):
    ATTRIBUTE = auto()
    ITEM = auto()
    LENGTH = auto()


class Step(NamedTuple):
    action: Action
    key: Any = None


class Path(NamedTuple):
    scope: Scope
    name: str
    steps: tuple[Step, ...]


class Reads(NamedTuple):
    paths: tuple[Path, ...]
    attributes: frozenset[str]
    """Every name that is read as an attribute, also of values that no path leads to."""
    assigns: bool
    """Whether it assigns to anything that may outlive its call."""


_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF")


@functools.lru_cache(4096)
def reads(code: CodeType) -> Reads:
    """What `code` reads, with the functions and comprehensions that it defines."""
    listing = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # `calls += 1` and `log.append(x)` load a variable only to change it. All instructions of such
    # a target start at the same place in the source.
    targets = {_start(each) for each in listing if _writes(each)} - {None}
    paths = [
        Path(scope, name, tuple(_steps(listing, index)) if is_on_top else ())
        for index, each in enumerate(listing)
        if _start(each) not in targets
        for scope, name, is_on_top in _variables(each)
    ]
    attributes = {
        each.argval for each in listing if each.opname in _LOADS and _start(each) not in targets
    }
    assigns = any(each.opname in _STORES for each in listing)
    for inner in (reads(each) for each in code.co_consts if isinstance(each, CodeType)):
        paths += inner.paths
        attributes |= inner.attributes
        assigns |= inner.assigns
    return Reads(tuple(dict.fromkeys(paths)), frozenset(attributes), assigns)


def assigned_attributes(code: CodeType) -> set[str]:
    """The attributes that a method assigns to `self`."""
    return {
        store.argval
        for load, store in itertools.pairwise(dis.get_instructions(code))
        if store.opname == "STORE_ATTR" and ("self", True) in [v[1:] for v in _variables(load)]
    }


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _writes(instruction: dis.Instruction) -> bool:
    is_append = instruction.opname in _LOADS and instruction.argval == "append"
    return is_append or instruction.opname in _STORES


def _variables(instruction: dis.Instruction) -> Iterator[tuple[Scope, str, bool]]:
    """The variables that an instruction loads, and whether each ends on top of the stack."""
    operation, names = instruction.opname, instruction.argval
    if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        yield Scope.GLOBAL, names, True
    elif operation == "IMPORT_NAME":
        yield Scope.MODULE, names, False
    elif "LOAD_FAST" in operation or (operation.startswith("LOAD") and "DEREF" in operation):
        *others, last = [names] if isinstance(names, str) else names  # Python 3.13 loads pairs
        yield from ((Scope.LOCAL, name, False) for name in others)
        yield Scope.LOCAL, last, True


def _steps(listing: Sequence[dis.Instruction], start: int) -> Iterator[Step]:
    """What is taken straight from the variable that is loaded at `start`."""
    index = start + 1
    while True:
        first, second = listing[index], listing[min(index + 1, len(listing) - 1)]
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield Step(Action.ATTRIBUTE, first.argval)
            index += 1
        elif first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _subscripts(first, second):
            yield Step(Action.ITEM, first.argval)
            index += 2
        else:
            before = listing[start - 1]
            is_len = before.opname == "LOAD_GLOBAL" and before.argval == "len"
            if is_len and first.opname in ("PRECALL", "CALL") and first.arg == 1:
                yield Step(Action.LENGTH)
            return


def _subscripts(key: dis.Instruction, operation: dis.Instruction) -> bool:
    is_subscript = operation.opname == "BINARY_SUBSCR" or operation.argrepr == "[]"
    return (
        is_subscript and not operation.opname.startswith("LOAD") and type(key.argval) in (int, str)
    )
