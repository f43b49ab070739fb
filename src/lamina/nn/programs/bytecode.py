"""What a Python function may read, found in its bytecode without running it.

`cfg.scale * table["bias"]` gives two access paths: from `cfg` through the attribute `scale`, and
from `table` through the item "bias". Anything may be done with the value at the end of a path.
"""

import dis
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Scope(Enum):
    GLOBAL = auto()
    LOCAL = auto()  # arguments and the variables of closures too
    ANY_GLOBAL = auto()  # whose name is computed
    MODULE = auto()  # imported inside the function


class Action(Enum):
    ATTRIBUTE = auto()
    ITEM = auto()  # by a subscript, or by `get`
    NAMED_ITEM = auto()  # whose key is the value of a global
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
    attributes: frozenset[tuple[Step, ...]]
    """The steps from each attribute that is read, also of values that no path leads to."""
    probed: frozenset[str]
    """The literal names given to `getattr` and `hasattr`. Such an attribute may not exist yet."""
    is_reflective: bool
    """Whether it may read attributes without naming them."""
    assigns: bool
    """Whether it assigns to anything that may outlive its call."""
    tests_types: bool
    """Whether it may ask `type(n) is int`, which unlike `isinstance` would tell an extent apart."""


Listing = Sequence[dis.Instruction]

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = (*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("PRECALL", "CALL")
_PROBES = ("getattr", "hasattr")
_REFLECTIVE = frozenset(
    [*_PROBES, "vars", "attrgetter", "asdict", "astuple", "replace", "__dict__", "__getattribute__"]
) | {"eval", "exec"}


@functools.lru_cache(4096)
def reads(code: CodeType) -> Reads:
    """What `code` reads, with the functions and comprehensions that it defines."""
    listing = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # `calls += 1` and `log.append(x)` load a variable only to change it. All instructions of such
    # a target start at the same place in the source.
    targets = {_start(each) for each in listing if _writes(each)} - {None}
    paths, attributes, probed, is_reflective = _spelt_out(code), set(), set(), False
    for index, each in enumerate(listing):
        if _start(each) in targets and not each.opname.startswith("IMPORT"):
            continue
        if _is_initial_value(code, listing, index):
            paths += [Path(scope, name, ()) for scope, name, top in _variables(each) if not top]
            continue
        for scope, name, is_on_top in _variables(each):
            paths.append(Path(scope, name, tuple(_steps(listing, index)) if is_on_top else ()))
        if _computes_global(listing, index):
            paths.append(Path(Scope.ANY_GLOBAL, "", ()))
        if each.opname in _LOADS:
            attributes.add((Step(Action.ATTRIBUTE, each.argval), *_steps(listing, index)))
        if each.opname in (*_LOADS, "LOAD_GLOBAL") and each.argval in _REFLECTIVE:
            literal = _probed(listing, index)
            probed |= {literal} if literal else set()
            is_reflective |= not literal
    assigns = any(each.opname in _STORES for each in listing)
    # The low bit of the argument marks a global that is loaded to be called.
    named = {(x.argval, (x.arg or 0) & 1) for x in listing if x.opname == "LOAD_GLOBAL"}
    tests_types = ("type", 1) in named and not named.isdisjoint([("int", 0), ("float", 0)])
    for inner in (reads(each) for each in code.co_consts if isinstance(each, CodeType)):
        paths += inner.paths
        attributes |= inner.attributes
        probed |= inner.probed
        is_reflective |= inner.is_reflective
        assigns |= inner.assigns
        tests_types |= inner.tests_types
    return Reads(
        tuple(dict.fromkeys(paths)),
        frozenset(attributes),
        frozenset(probed),
        is_reflective,
        assigns,
        tests_types,
    )


@functools.cache
def assigned_attributes(code: CodeType) -> set[str]:
    """The attributes that a method assigns to `self`."""
    if dis.opmap["STORE_ATTR"] not in code.co_code:  # disassembling would slow start-up
        return set()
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


def _spelt_out(code: CodeType) -> list[Path]:
    """The globals that text may name, as in `globals()["scale"]`."""
    if {"globals", "eval", "exec"}.isdisjoint(code.co_names):
        return []
    text = " ".join(each for each in code.co_consts if isinstance(each, str))
    return [Path(Scope.GLOBAL, name, ()) for name in re.findall(r"\w+", text)]


def _computes_global(listing: Listing, index: int) -> bool:
    """Whether `globals()` is called at `index`, and not for one entry that is spelt out."""
    if (listing[index].opname, listing[index].argval) != ("LOAD_GLOBAL", "globals"):
        return False
    while listing[index + 1].opname in _CALLS:
        index += 1
    first = next(_steps(listing, index), None)
    return first is None or first.action is not Action.ITEM


def _steps(listing: Listing, start: int) -> Iterator[Step]:
    """What is taken straight from the value that is loaded at `start`."""
    index = start + 1
    while True:
        first, second = listing[index], listing[min(index + 1, len(listing) - 1)]
        if first.opname in _ATTRIBUTES:
            if first.argval == "get" and (key := _last_literal(listing, index + 1, before=0)):
                yield Step(Action.ITEM, key)
                return
            yield Step(Action.ATTRIBUTE, first.argval)
            index += 1
        elif (
            first.opname in _CONSTANTS and type(first.argval) in (int, str) and _subscripts(second)
        ):
            yield Step(Action.ITEM, first.argval)
            index += 2
        elif first.opname == "LOAD_GLOBAL" and _subscripts(second):
            yield Step(Action.NAMED_ITEM, first.argval)
            index += 2
        else:
            while listing[start].opname in _ATTRIBUTES:
                start -= 1
            before = listing[start - 1]
            is_len = before.opname == "LOAD_GLOBAL" and before.argval == "len"
            if is_len and first.opname in _CALLS and first.arg == 1:
                yield Step(Action.LENGTH)
            return


def _subscripts(operation: dis.Instruction) -> bool:
    is_operator = operation.opname == "BINARY_OP" and operation.argrepr == "[]"  # Python 3.14
    return is_operator or operation.opname == "BINARY_SUBSCR"


def _last_literal(listing: Listing, index: int, before: int) -> str | None:
    """The text at `index`, if a call has it after `before` arguments, and at most a default."""
    literal = listing[index]
    if literal.opname != "LOAD_CONST" or not isinstance(literal.argval, str):
        return None
    has_default = listing[index + 1].opname in _CONSTANTS
    call = listing[index + 1 + has_default]
    return (
        literal.argval if call.opname in _CALLS and call.arg == before + 1 + has_default else None
    )


def _probed(listing: Listing, index: int) -> str | None:
    """The name in `getattr(a.b, "name")`, if such a call starts at `index`."""
    if listing[index].argval not in _PROBES or len([*_variables(listing[index + 1])]) != 1:
        return None
    index += 2
    while listing[index].opname in _ATTRIBUTES:
        index += 1
    return _last_literal(listing, index, before=1)


def _is_initial_value(code: CodeType, listing: Listing, index: int) -> bool:
    """Whether what is loaded at `index` goes only into `get_parameter(initializer=...)`.

    That is read once, and may be as large as a table of word vectors.
    """
    above = 0  # how many values lie above it on the stack
    for each, following in itertools.pairwise(
        listing[index + 1 :] if "get_parameter" in code.co_names else ()
    ):
        if each.opname == "KW_NAMES" or following.opname == "CALL_KW":
            keywords = code.co_consts[each.arg or 0]
            return above < len(keywords) and bool(keywords[-1 - above] == "initializer")
        if each.opcode in dis.hasjrel or each.opname.startswith(("STORE", "POP", "RETURN")):
            break
        above = max(0, above + dis.stack_effect(each.opcode, each.arg))
    return False
