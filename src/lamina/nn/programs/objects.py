"""Telling what an object is and holds, without running any of a user's code."""

import array
import collections
import contextlib
import ctypes
import functools
import inspect
import sys
import sysconfig
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

_STANDARD = sysconfig.get_path("stdlib")
_BUFFERS = (
    np.ndarray,
    array.array,
    bytearray,
    ctypes.c_double,
    ctypes.c_float,
    ctypes.c_int,
    ctypes.c_long,
)


def module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # `functools.wraps` overwrites `__module__`
        return str(value.__globals__.get("__name__"))
    named = isinstance(value, type | BuiltinFunctionType)
    return str((value if named else type(value)).__module__)


@functools.lru_cache(4096)
def is_library(name: str) -> bool:
    """Whether a module is Lamina's, Python's or an installed package's."""
    module = sys.modules.get(name)
    if name == "__main__" or module is None:
        return False
    file = getattr(module, "__file__", None)
    if file is None:
        return name.partition(".")[0] in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or name.partition(".")[0] == "lamina" or file.startswith(_STANDARD)


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "iloc")


def is_array(value: Any) -> bool:
    """Not all that `np.asarray` takes, which may mean reading a file."""
    is_tensor = all(hasattr(type(value), name) for name in ("detach", "__array__"))
    return isinstance(value, _BUFFERS) or is_tensor or is_frame(value)


def is_code(member: Any) -> bool:
    return isinstance(member, FunctionType | property | staticmethod | classmethod) or (
        callable(member) and hasattr(member, "__wrapped__")
    )


def is_special(name: str) -> bool:
    """Whether Python may call a method of this name by itself."""
    # From Python 3.14 on, a class keeps its annotations as a function.
    return name.startswith("__") and not name.startswith("__annotate")


def is_hook(kind: type, name: str) -> bool:
    return (is_special(name) or name == "forward") and is_code(
        inspect.getattr_static(kind, name, None)
    )


def slots(value: Any) -> list[tuple[str, Any]]:
    """Those that hold dicts, as pydantic's for extra and private fields do."""
    found = []
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            with contextlib.suppress(AttributeError):
                if isinstance(member, MemberDescriptorType):
                    found.append((name, member.__get__(value)))
    return [(name, held) for name, held in found if isinstance(held, dict)]


def is_filled(cell: CellType) -> bool:
    return cell != CellType()


def has_key(value: Any, key: Any) -> bool:
    """Whether `dict.get` tells all about this entry."""
    is_standard = type(value) in (
        collections.OrderedDict,
        collections.defaultdict,
        collections.Counter,
    )
    return type(value) is dict or (is_standard and key in value)


def has_position(value: Any, key: Any) -> bool:
    return type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value)


def own_attributes(value: Any) -> dict[str, Any]:
    """`vars(value)` or nothing, found without running any of the object's Python."""
    lookup: Any = type(value).__getattribute__  # that of a `threading.local` is its own
    try:
        found = (object.__getattribute__ if type(lookup) is FunctionType else lookup)(
            value, "__dict__"
        )
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}
