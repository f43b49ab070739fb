"""The C interfaces of CPython and NumPy, for generated code.

No other file knows how their objects lie in memory. `check_layouts` tests that knowledge against
live objects before any code that relies on it is loaded.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from lamina.backends.cpu import target
from lamina.backends.cpu.codegen import jit
from lamina.backends.cpu.codegen.control import define, local
from lamina.backends.cpu.codegen.language import Pointer, Value, call, instruction, literal
from lamina.errors import StateError
from lamina.ir.dtypes import BOOL, INT

FUNCTIONS = """
Py_DecRef Py_IncRef PyBuffer_Release PyErr_Clear PyErr_ExceptionMatches PyEval_RestoreThread
PyEval_SaveThread PyList_New PyList_SetItem PyLong_AsLongLong PyLong_AsVoidPtr PyLong_FromLongLong
PyObject_CallNoArgs PyObject_CallOneArg PyObject_GetBuffer PyObject_GetItem PyObject_Size
PyObject_RichCompareBool PySequence_List PyThread_acquire_lock_timed PyThread_release_lock
"""

_TYPE = object.__basicsize__ // 8 - 1
"""The word of an object that points to its type, and ends its header."""
_BUFFER_WORDS = 10
"""The size of a `Py_buffer`, whose first word points to the data."""
_METH_FASTCALL, _PY_EQ, _C_CONTIGUOUS = 0x80, 2, 1

_NUMPY_ABI = 0x02000000
_ABI_VERSION_SLOT, _EMPTY_SLOT = 0, 184
"""Entries of the table of NumPy's C functions. They keep their places within one ABI version."""


class _Array(IntEnum):
    """The words of an ndarray. NumPy's macros compile them into every extension."""

    DATA = _TYPE + 1
    RANK = _TYPE + 2
    SHAPE = _TYPE + 3
    DTYPE = _TYPE + 6
    FLAGS = _TYPE + 7


@functools.cache
def check_layouts() -> None:
    """Refuse an interpreter or a NumPy that generated code would misread."""
    if unknown := next((name for name, holds in _assumptions() if not holds), None):
        raise StateError(
            f"the CPU back end does not know {unknown} in {sys.implementation.name} "
            f"{sys.version.split()[0]} with NumPy {np.__version__}; use 64-bit CPython with "
            "NumPy 2, or pass backend='numpy'"
        )


def _assumptions() -> Iterator[tuple[str, bool]]:
    """Each is safe to test only if those before it hold."""
    yield "the size of a pointer", ctypes.sizeof(ctypes.c_void_p) == 8
    yield "the size of an array", np.ndarray.__basicsize__ > 8 * max(_Array)
    dense = np.zeros((3, 5), np.float32)
    for array in (dense, dense.T):
        words = (ctypes.c_int64 * (max(_Array) + 1)).from_address(id(array))
        rank, flags = (ctypes.c_int32(words[word]).value for word in (_Array.RANK, _Array.FLAGS))
        yield "the header of an object", words[_TYPE] == id(np.ndarray)
        found = words[_Array.DATA], rank, words[_Array.DTYPE], bool(flags & _C_CONTIGUOUS)
        expected = array.ctypes.data, array.ndim, id(array.dtype), array.flags.c_contiguous
        yield "the fields of an array", found == expected
        shape = (ctypes.c_int64 * rank).from_address(words[_Array.SHAPE])
        yield "the shape of an array", tuple(shape) == array.shape

    view = (ctypes.c_int64 * 64)(*[-1] * 64)
    ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(dense), view, 0)
    is_known = view[0] == dense.ctypes.data and set(view[_BUFFER_WORDS:]) == {-1}
    ctypes.pythonapi["PyBuffer_Release"](view)
    yield "the layout of a Py_buffer", is_known

    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(_numpy_function(_ABI_VERSION_SLOT))
    yield "the version of NumPy's C interface", version() == _NUMPY_ABI


def api(name: str, *arguments: Value | Pointer) -> Pointer:
    """Call a function of the interpreter that returns a pointer."""
    return Pointer(call(name, "ptr", *arguments), INT)


def is_null(pointer: Pointer) -> Value:
    return Value(instruction(f"icmp eq {pointer}, null"), BOOL)


def is_same(first: Pointer, second: Pointer) -> Value:
    return Value(instruction(f"icmp eq {first}, {second.text}"), BOOL)


def is_raised(kinds: Pointer) -> Value:
    """Whether the pending exception is of one of these classes."""
    return Value(call("PyErr_ExceptionMatches", "i32", kinds), np.dtype(np.int32)).differs(0)


def empty_array(rank: Value, shape: Pointer, dtype: Pointer) -> Pointer:
    """`np.empty(shape, dtype)`, in a third of the time."""
    call("Py_IncRef", "void", dtype)  # the array takes this reference
    return api("PyArray_Empty", rank.astype(np.int32), shape, dtype, literal(0, np.int32))


def _numpy_function(number: int) -> int:
    """The address of an entry of the table through which extensions call NumPy."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[number])


def type_of(value: Pointer) -> Value:
    """The address of an object's type."""
    return value[_TYPE]


def data_of(array: Pointer) -> Value:
    """The address of an ndarray's first element."""
    return array[_Array.DATA]


def words_of(array: Pointer) -> Pointer:
    """The elements of an ndarray of int64."""
    return array.follow(_Array.DATA, INT)


def shape_of(array: Pointer) -> Pointer:
    return array.follow(_Array.SHAPE, INT)


def buffer_address(owner: Pointer, leave_if: Callable[[Value], None]) -> Value:
    """The address of an object's buffer, which lasts as long as the object. Leaves on an error."""
    view, simple = local(_BUFFER_WORDS, INT), literal(0, np.int32)
    leave_if(Value(call("PyObject_GetBuffer", "i32", owner, view, simple), simple.dtype) < 0)
    address = view[0]
    call("PyBuffer_Release", "void", view)
    return address


def held_lock() -> int:
    """The address of a new lock of the interpreter, already acquired."""
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return lock


def is_dense(array: Pointer, dtype: Value, rank: Value) -> Value:
    """Whether an ndarray is C-contiguous, with this rank and this very dtype object."""
    axes, flags = ((array + field).view(np.int32)[0] for field in (_Array.RANK, _Array.FLAGS))
    is_ordered = (flags & _C_CONTIGUOUS).differs(0)
    return is_ordered & axes.astype(INT).equals(rank) & array[_Array.DTYPE].equals(dtype)


def lists_as(iterable: Pointer, expected: Pointer) -> Value:
    """Whether `list(iterable) == expected`, and does not raise."""
    found, equal = api("PySequence_List", iterable), literal(_PY_EQ, np.int32)
    verdict = Value(call("PyObject_RichCompareBool", "i32", found, expected, equal), equal.dtype)
    call("Py_DecRef", "void", found)
    call("PyErr_Clear", "void")
    return verdict > 0


def compiled(header: str, body: Callable[[], None]) -> int:
    """The address of a function that may call those of the interpreter."""
    check_layouts()
    for name in FUNCTIONS.split():
        jit.expose(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    jit.expose("PyArray_Empty", _numpy_function(_EMPTY_SLOT))
    key = body.__module__, body.__name__, _TYPE
    return jit.address_of(key, lambda name: define(name, header, target.current(), body))


def definition(body: Callable[[], None]) -> Any:
    """The `PyMethodDef` of a function of `%self`, `%arguments` and their `%count`."""
    name = jit.immortal(ctypes.create_string_buffer(body.__name__.encode()))
    address = compiled("ptr @{}(ptr %self, ptr %arguments, i64 %count)", body)
    return jit.immortal((ctypes.c_void_p * 4)(ctypes.addressof(name), address, _METH_FASTCALL, 0))


def bound(method: Any, owner: object) -> Callable[..., Any]:
    """A definition as a built-in function, which is far cheaper to call than through ctypes."""
    function: Callable[..., Any] = _new_function(method, owner, None)
    return function


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
