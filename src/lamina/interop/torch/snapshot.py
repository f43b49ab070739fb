"""The Python state that a module can reach: to see what a call changes, and to undo it."""

import functools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from lamina.interop.torch.lines import is_installed, is_standard
from lamina.interop.torch.values import SYMBOLS
from lamina.nn.programs.objects import is_filled

_DEPTH = 8
"""How many references are followed from a submodule."""
_BULK = 4096
"""A collection with more entries is data, and is not searched for further state."""
_ABSENT = object()
_ATOMS = (bool, int, float, complex, str, bytes)
_LEAVES = (*_ATOMS, *SYMBOLS)


@dataclass(frozen=True)
class _Globals:
    """The variables of a file that one function names."""

    namespace: dict[str, Any]
    names: tuple[str, ...]


class Place(NamedTuple):
    """An entry of a dict or a list, or a variable of a class, a closure or a file."""

    holder: Any
    key: Any

    def put(self, value: Any) -> None:
        holder = self.holder.namespace if isinstance(self.holder, _Globals) else self.holder
        if isinstance(holder, type | types.CellType):
            delattr(holder, self.key) if value is _ABSENT else setattr(holder, self.key, value)
        elif value is _ABSENT:
            del holder[self.key]
        else:
            holder[self.key] = value


class Change(NamedTuple):
    place: Place
    value: Any
    """What is there now."""


class Snapshot:
    """Used in a `with` block, it puts everything back at the end."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._saved: list[tuple[Any, dict[Any, Any]]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._names: dict[int, Place] = {}
        self.tensors: list[torch.Tensor] = []
        shared = vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator
        waiting: deque[tuple[Any, int]] = deque((each, 0) for each in (*module.modules(), *shared))
        self._seen: dict[int, Any] = {}
        while waiting:
            value, depth = waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                below = self._visit(value)
                if depth < _DEPTH and len(below) <= _BULK:
                    waiting += [(x, depth + 1) for x in below if not isinstance(x, _LEAVES)]

    def reaches(self, value: Any) -> bool:
        return id(value) in self._seen

    @property
    def namespaces(self) -> list[dict[str, Any]]:
        """The globals of the user's functions that the module can reach."""
        return [holder.namespace for holder, _ in self._saved if isinstance(holder, _Globals)]

    def _visit(self, value: Any) -> list[Any]:
        """Save `value` if it can change, and give what it refers to."""
        if isinstance(value, dict) and not value:  # as most of a module's tables of hooks are
            self._saved.append((value, {}))
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            if value.size <= _BULK and value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif (state := _state_of(value)) is not None:
            self._generators.append((value, state))
        elif (contents := _contents(value)) is not None:
            self._saved.append((value, contents))
            self._names |= {id(entry): Place(value, key) for key, entry in contents.items()}
            return [*contents.values(), *(value.__bases__ if isinstance(value, type) else ())]
        else:
            return _referents(value)
        return []

    def changes(self) -> list[Change]:
        """The places with new values. A list, set or array that changed counts as its own place."""
        found = []
        for holder, before in self._saved:
            keys = _differing(before, now := _contents(holder) or {})
            if not isinstance(holder, list | deque | set):
                found += [Change(Place(holder, key), now[key]) for key in keys if key in now]
            elif keys and id(holder) in self._names:
                found.append(Change(self._names[id(holder)], holder))
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes() and id(array) in self._names:
                found.append(Change(self._names[id(array)], array))
        return found

    def has_drawn(self) -> bool:
        """Whether a generator of random numbers has moved on."""
        return any(_has_moved(*pair) for pair in self._generators)

    def replace(self, kinds: Any, stand_in: Callable[[Any], Any]) -> None:
        """Put a stand-in wherever there is an instance of `kinds`."""
        once = functools.cache(stand_in)
        for holder, contents in self._saved:
            for key, value in contents.items():
                if isinstance(value, kinds) and not isinstance(holder, set):
                    Place(holder, key).put(once(value))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for holder, before in self._saved:
            keys = _differing(before, _contents(holder) or {})
            if keys and isinstance(holder, list | deque | set | dict):
                holder.clear()
                if isinstance(holder, list | deque):
                    holder.extend(before.values())
                else:
                    holder.update(before if isinstance(holder, dict) else before.values())
            else:
                for key in keys:
                    Place(holder, key).put(before.get(key, _ABSENT))
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy
        for generator, state in self._generators:
            if _has_moved(generator, state):
                _rewind(generator, state)


def _contents(holder: Any) -> dict[Any, Any] | None:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {id(entry): entry for entry in holder}
    if isinstance(holder, _Globals):
        return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
    if isinstance(holder, types.CellType):
        return {"cell_contents": holder.cell_contents} if is_filled(holder) else {}
    if isinstance(holder, type) and not is_standard(holder.__module__):
        path = getattr(sys.modules.get(holder.__module__), "__file__", None) or ""
        return None if is_installed(path) else dict(vars(holder))
    return None


def _referents(value: Any) -> list[Any]:
    """The state of libraries, such as their loggers and caches, is not the module's."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        if is_installed(value.__code__.co_filename):
            return [getattr(value, "__wrapped__", None)]
        named = _Globals(value.__globals__, tuple(_names(value.__code__)))
        return [named, value.__defaults__, *(value.__closure__ or ())]
    is_plain = isinstance(value, types.SimpleNamespace) or not is_standard(type(value).__module__)
    if is_plain and not isinstance(value, type | types.ModuleType):
        return [getattr(value, "__dict__", None), type(value)]
    return []


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _differing(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    return [
        key for key in before | now if not _same(before.get(key, _ABSENT), now.get(key, _ABSENT))
    ]


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, SYMBOLS):
        return bool(a.node.expr == b.node.expr)
    if isinstance(a, float):  # NaN is not equal to itself, and a time cannot be compared
        return a.hex() == float.hex(b)
    return isinstance(a, (*_ATOMS, torch.device)) and a == b


def _state_of(value: Any) -> Any:
    """The state of a generator of random numbers, or None for anything else."""
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return value.get_state().numpy()
    return None


def _has_moved(generator: Any, state: Any) -> bool:
    return pickle.dumps(_state_of(generator)) != pickle.dumps(state)


def _rewind(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(torch.from_numpy(state) if isinstance(state, np.ndarray) else state)
