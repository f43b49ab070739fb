"""Finding the Python state that tracing a model may read, so that a change to it is noticed.

The search starts at the model's layers, and follows the access paths of each function that a user
wrote (`bytecode.py`) through the live objects. Each step of a path gets a guard. The value at its
end *escapes*, since anything may be done with it:

| Escaping value | What is guarded, and escapes in turn |
|---|---|
| List, tuple, set, dict | All entries |
| Array, frame | Its numbers |
| User's function | All that its paths reach |
| User's object, class or module | The attributes whose names some function reads |
| Library's object | Its public attributes: the library's code is not searched |

So more may be guarded than was read, which costs at most a needless trace.
"""

import builtins
import collections
import contextlib
import functools
import inspect
import operator
import random
import sys
import sysconfig
import weakref
from collections.abc import Hashable, Iterable, Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from lamina.ir.parameter import Parameter
from lamina.ir.tensor import Tensor
from lamina.nn import bytecode, guards
from lamina.nn.bytecode import Action, Scope, Step
from lamina.nn.guards import MISSING, SCALARS, Guard
from lamina.nn.record import Record, is_layer, layers_in, record_of

_FIXED = frozenset(["lamina", "numpy", "pandas", "scipy", "torch", *sys.stdlib_module_names])
"""The packages whose code is never searched, and whose variables are taken as constant."""
_STANDARD = sysconfig.get_path("stdlib")
_INERT = (*SCALARS, type(None), range, slice, np.dtype, np.ufunc, Tensor, Parameter, Record)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_ARRAY_METADATA = ("shape", "ndim", "size", "dtype")
_REFLECTIVE = frozenset(
    ["getattr", "hasattr", "vars", "attrgetter", "asdict", "astuple", "replace", "copy", "deepcopy"]
) | {"__dict__", "__getattribute__"}
"""Code that uses one of these may read an attribute without naming it."""
_NEVER_TRACED = frozenset(["__init__", "__post_init__", "__repr__", "__setattr__", "describe"])
_RANDOM = ("random", "numpy.random", "secrets", "uuid", "time")
"""The modules whose functions give another result at each call."""
FEW_ENTRIES = 16
"""A list of up to so many gets a guard for each entry, which native code tests without Python."""


class Dependencies:
    """The guards on all that tracing `roots` may read: layers, functions or optimisers."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.revisions: dict[Record, int] = {}
        """Layers count the assignments to them, so built-in ones need no guards."""
        self.may_draw = False
        """Whether some function can reach a source of random numbers, or the clock."""
        self.generators: list[Any] = []
        self.may_assign = False
        """Whether some function may itself change what is guarded."""
        self._packages: set[str] = set()
        self._attributes: set[str] = set()
        self._objects: list[tuple[Any, set[str]]] = []
        self._seen: dict[Hashable, Any] = {}
        self._waiting: list[Any] = []
        for root in roots:
            self._adopt(root)
        named = -1
        while self._waiting or named != len(self._attributes):
            while self._waiting:
                self._escape(self._waiting.pop())
            named = len(self._attributes)  # any function may name more of the objects so far
            for value, followed in self._objects:
                self._follow_named(value, followed)
        del self._objects, self._seen  # they would keep the model alive

    def _adopt(self, root: Any) -> None:
        """Let `root` escape. It is a user's even if it comes from an installed package."""
        inner = root.func if isinstance(root, functools.partial) else root
        package = _module_of(inner).partition(".")[0]
        if package not in _FIXED:
            self._packages.add(package)
        self._waiting.append(root)

    def _is_users(self, value: Any) -> bool:
        """Whether a function, class or module is searched, or an object's class is."""
        module = _module_of(value)
        return module.partition(".")[0] in self._packages or not _is_library(module)

    def _is_new(self, key: Hashable, *kept: Any) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, kept)  # so that no other object gets the same id
        return is_new

    def _watch(self, function: Any, holder: Any, *arguments: Any) -> Any:
        """`function(holder, *arguments)`, with a guard on it."""
        guard = guards.on_result(function, holder, *arguments)
        self.guards[function, id(holder), *arguments] = guard
        return guard.expected

    # Paths

    def _follow(self, value: Any, steps: Sequence[Step]) -> None:
        for index, (action, key) in enumerate(steps):
            if action is Action.ATTRIBUTE:
                return self._follow_attribute(value, key, steps[index + 1 :])
            if action is Action.LENGTH and isinstance(value, np.ndarray):
                return None
            if action is Action.ITEM and _is_frame(value) and key in value:
                self.guards[id(value), key] = guards.on_checksum(functools.partial(value.get, key))
                return None
            if action is Action.LENGTH and (isinstance(value, _CONTAINERS) or _is_frame(value)):
                self.guards["length", id(value)] = guards.on_length(value)
                return None
            if action is Action.ITEM and type(value) is dict:
                value = self._watch(dict.get, value, key, MISSING)
            elif action is Action.ITEM and _has_position(value, key):
                value = self._watch(operator.getitem, value, key)
            else:
                break
        return self._waiting.append(value)

    def _follow_attribute(self, holder: Any, name: str, rest: Sequence[Step] = ()) -> None:
        if isinstance(holder, ModuleType):
            self._note_source(holder)
            if self._is_users(holder) or holder.__name__.partition(".")[0] not in _FIXED:
                self._watch(dict.get, vars(holder), name, MISSING)
            found = vars(holder).get(name, MISSING)
            # NumPy imports its submodules on first use, which may be in the trace to come.
            self.may_draw |= f"{holder.__name__}.{name}" in _RANDOM
            return self._follow(found, rest)
        if isinstance(holder, np.ndarray) and name in _ARRAY_METADATA:
            return None
        if _is_frame(holder) and name in ("shape", "columns", "index"):
            for axis in ("index", "columns")[: holder.ndim]:  # which pandas never changes in place
                self._watch(getattr, holder, axis)
            return None
        if isinstance(holder, _INERT) or not self._is_new((id(holder), name, *rest), holder):
            return None
        kind, own = (holder, {}) if isinstance(holder, type) else (type(holder), _vars(holder))
        shared = inspect.getattr_static(kind, name, MISSING)
        if is_layer(holder):
            self._waiting.append(holder)
            if not is_layer(own.get(name)) and not (
                hasattr(shared, "__get__") or hasattr(kind, "__getattr__")
            ):  # vars(layer).update(...) is not counted
                self._watch(getattr, weakref.proxy(holder), name, MISSING)
        elif hasattr(holder, "__dict__") and kind is not holder:
            self._watch(dict.get, own, name, MISSING)
        if name in own and not isinstance(shared, property):
            return self._follow(own[name], rest)
        if isinstance(shared, MemberDescriptorType) and kind is not holder:  # a slot
            return self._follow(self._watch(getattr, holder, name, MISSING), rest)
        is_descriptor = hasattr(type(shared), "__get__")
        if self._is_users(kind) and isinstance(shared, FunctionType if is_descriptor else object):
            self._watch(getattr, kind, name, MISSING)
        if not is_descriptor and shared is not MISSING:
            return self._follow(shared, rest)
        # Overridden methods count too, since `super()` reaches them.
        methods = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
        if not all([self._method(each, holder) for each in methods] or [False]):
            self._waiting.append(holder)  # code that is not searched may read any of it
        return None

    def _method(self, member: Any, holder: Any) -> bool:
        """Search a method or a property of `holder`. Returns whether that could be done."""
        if isinstance(member, staticmethod):
            self._waiting.append(member.__func__)
            return True
        if isinstance(member, classmethod):
            member, holder = member.__func__, holder if isinstance(holder, type) else type(holder)
        elif isinstance(member, property):
            member = member.fget
        elif isinstance(holder, type):
            holder = MISSING
        if isinstance(member, FunctionType) and self._is_users(member):
            self._function(member, holder)
            return True
        self._waiting.append(member)
        return False

    def _function(self, function: FunctionType, receiver: Any = MISSING) -> None:
        if not self._is_new((id(function), id(receiver)), function, receiver):
            return
        code, namespace = self._watch(getattr, function, "__code__"), function.__globals__
        paths, attributes, assigns = bytecode.reads(code)
        self.may_assign |= assigns
        self._attributes |= attributes | ({path.name for path in paths} & _REFLECTIVE)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._waiting.append(self._watch(getattr, function, name))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        first = code.co_varnames[0] if code.co_argcount else None
        if first is None or any(path.name == "super" for path in paths):
            self._waiting.append(receiver)
        for scope, name, steps in paths:
            if scope is Scope.MODULE:
                self.may_draw |= name in _RANDOM
                self._waiting += [sys.modules.get(each) for each in _imported(name, namespace)]
            elif scope is Scope.GLOBAL and (name in namespace or name not in vars(builtins)):
                self._follow(self._watch(dict.get, namespace, name, MISSING), steps)
            elif scope is Scope.LOCAL and name in cells and _is_filled(cells[name]):
                self._follow(self._watch(getattr, cells[name], "cell_contents"), steps)
            elif scope is Scope.LOCAL and name == first:
                self._follow(receiver, steps)

    # Escaping values

    def _escape(self, value: Any) -> None:
        if value is MISSING or isinstance(value, _INERT) or not self._is_new(id(value), value):
            return
        self._note_source(value)
        if is_layer(value):
            self._layer(value)
        elif isinstance(value, FunctionType) and self._is_users(value):
            self._function(value)
            self._objects.append((value, set()))
        elif isinstance(value, FunctionType):  # a decorator's wrapper holds the user's function
            held = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
            self._waiting += filter(callable, held)
        elif isinstance(value, MethodType):
            if not self._method(value.__func__, value.__self__):
                self._waiting.append(value.__self__)
        elif isinstance(value, BuiltinFunctionType):
            self._waiting.append(value.__self__)
        elif isinstance(value, functools.partial):
            self._waiting += [value.func, value.args, value.keywords]
        elif isinstance(value, type | ModuleType):
            if self._is_users(value):
                self._objects.append((value, set()))
        elif _is_array(value):
            if guard := guards.on_contents(value):
                self.guards[id(value)] = guard
        else:
            self._object(value)

    def _layer(self, layer: Any) -> None:
        record = record_of(layer)
        self.revisions[record] = record.revision
        self._adopt(layer)
        for each in (*layer.traced_options(), *(p.regularizer for p in record.parameters.values())):
            self._adopt(each) if callable(each) else self._waiting.append(each)
        self._waiting += [child for _, child in layer.children()]
        if self._is_users(layer):
            self._overrides(layer)
            for value in vars(layer).values():
                self._layer_tables(value)

    def _layer_tables(self, value: Any) -> None:
        """Guard the lists and dicts that hold children, even those that `forward` never reads."""
        if isinstance(value, list | tuple | dict) and any(layers_in(value, "")):
            self._waiting.append(value)

    def _object(self, value: Any) -> None:
        if isinstance(value, _CONTAINERS):
            self._entries(value)
        if self._is_users(value):
            self._overrides(value)
            self._objects.append((value, set()))
        if any(_is_opaque(base, self._is_users(base)) for base in type(value).__mro__):
            is_ours = any(_module_of(base).startswith("lamina.") for base in type(value).__mro__)
            for name, held in list(_vars(value).items()):
                # What a library's objects hold of each other, such as a logger's manager, is left.
                is_plain = isinstance(held, _INERT + _CONTAINERS) or _is_array(held)
                if is_ours and name.startswith("_"):
                    continue
                if is_plain or callable(held) or self._is_users(held):
                    self._follow_attribute(value, name)
            self._objects.append((value, set()))

    def _entries(self, container: Any) -> None:
        if type(container) is list and len(container) <= FEW_ENTRIES:
            self.guards["length", id(container)] = guards.on_length(container)
            for index in range(len(container)):
                self._watch(operator.getitem, container, index)
        elif not isinstance(container, tuple | frozenset):
            self.guards[id(container)] = guards.on_entries(container)
        self._waiting += container.values() if isinstance(container, dict) else container

    def _overrides(self, value: Any) -> None:
        """Search the methods that Python or a library calls by itself, such as `forward`."""
        bases = type(value).__mro__
        inherited = {name for base in bases if not self._is_users(base) for name in vars(base)}
        for base in filter(self._is_users, bases):
            for name, member in list(vars(base).items()):
                is_called = name in inherited or name.startswith("__")
                if is_called and name not in _NEVER_TRACED and _is_code(member):
                    self._follow_attribute(value, name)
        if is_layer(value):
            self._objects.append((value, set()))

    def _follow_named(self, value: Any, followed: set[str]) -> None:
        """Follow those attributes of an escaped value that some function may read."""
        bases = value.__mro__ if isinstance(value, type) else type(value).__mro__
        held = {name for base in filter(self._is_users, bases) for name in vars(base)}
        names = held | _vars(value).keys()
        if isinstance(value, type):  # it may be called, and then so may its instances
            names = {name for name in names if name in self._attributes or _is_hook(value, name)}
        elif self._attributes.isdisjoint(_REFLECTIVE):
            names &= self._attributes
        elif hasattr(value, "__dict__") and not is_layer(value):
            self.guards["attributes", id(value)] = guards.on_length(vars(value))
        for name in names - followed - {"_record", "_programs"}:
            followed.add(name)
            if isinstance(value, type) or not name.startswith("__"):
                self._follow_attribute(value, name)

    def _note_source(self, value: Any) -> None:
        module = _module_of(value)
        self.may_draw |= module in _RANDOM or module.startswith(("numpy.random.", "_random"))
        if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
            self.generators.append(value)


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # `functools.wraps` overwrites `__module__`
        return str(value.__globals__.get("__name__"))
    named = isinstance(value, type | BuiltinFunctionType)
    return str((value if named else type(value)).__module__)


@functools.lru_cache(4096)
def _is_library(name: str) -> bool:
    """Whether a module is Lamina's, Python's or an installed package's."""
    module = sys.modules.get(name)
    if name == "__main__" or module is None:
        return False
    file = getattr(module, "__file__", None)
    if file is None:
        return name.partition(".")[0] in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or name.partition(".")[0] == "lamina" or file.startswith(_STANDARD)


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "iloc")


def _is_array(value: Any) -> bool:
    """Not all that `np.asarray` takes, which may mean reading a file."""
    is_tensor = all(hasattr(type(value), name) for name in ("detach", "__array__"))
    return isinstance(value, np.ndarray) or is_tensor or _is_frame(value)


def _is_opaque(base: type, is_users: bool) -> bool:
    """Whether a class has code of its own that is not searched."""
    return not is_users and base.__module__ not in ("builtins", "abc", "typing")


def _is_code(member: Any) -> bool:
    return isinstance(member, FunctionType | property | staticmethod | classmethod) or (
        callable(member) and hasattr(member, "__wrapped__")
    )


def _is_hook(kind: type, name: str) -> bool:
    is_special = name.startswith("__") or name == "forward"
    return is_special and _is_code(inspect.getattr_static(kind, name, None))


def _vars(value: Any) -> dict[str, Any]:
    with contextlib.suppress(AttributeError):
        if isinstance(found := object.__getattribute__(value, "__dict__"), dict):
            return found
    return {}


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _has_position(value: Any, key: Any) -> bool:
    return type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value)


def _imported(name: str, namespace: dict[str, Any]) -> list[str]:
    """The modules that `import name` may stand for, absolute or relative."""
    return [name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}".rstrip(".")]
