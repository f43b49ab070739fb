"""CPython and NumPy as generated code sees them: their functions and the layout of objects."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np

from lamina.backends.cpu import target
from lamina.backends.cpu.codegen import jit
from lamina.backends.cpu.codegen.control import define
from lamina.backends.cpu.codegen.language import Pointer, Value, call, instruction, literal
from lamina.ir.dtypes import BOOL, INT

FUNCTIONS = """
Py_DecRef Py_IncRef PyBuffer_Release PyErr_Clear PyErr_ExceptionMatches PyEval_RestoreThread
PyEval_SaveThread PyList_New PyList_SetItem PyLong_AsLongLong PyLong_AsVoidPtr PyLong_FromLongLong
PyObject_CallNoArgs PyObject_CallOneArg PyObject_GetBuffer PyObject_GetItem PyObject_Size
PyObject_RichCompareBool PySequence_List PyThread_acquire_lock_timed PyThread_release_lock
"""

TYPE = object.__basicsize__ // 8 - 1
"""The word of an object that points to its type, and ends its header."""

_METH_FASTCALL, _PY_EQ, _C_CONTIGUOUS = 0x80, 2, 1


class Array(IntEnum):
    """The words of an ndarray. NumPy's macros compile them into every extension, so they stay."""

    DATA = TYPE + 1
    RANK = TYPE + 2
    SHAPE = TYPE + 3
    DTYPE = TYPE + 6
    FLAGS = TYPE + 7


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
    """`np.empty(shape, dtype)`, at a third of the price."""
    call("Py_IncRef", "void", dtype)  # the array takes this reference
    return api("PyArray_Empty", rank.astype(np.int32), shape, dtype, literal(0, np.int32))


def _numpy_function(number: int) -> int:
    """An entry of the table through which every extension reaches NumPy, and which only grows."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[number])


def is_dense(array: Pointer, dtype: Value, rank: Value) -> Value:
    """Whether an ndarray is C-contiguous, with this rank and this very dtype object."""
    axes, flags = ((array + field).view(np.int32)[0] for field in (Array.RANK, Array.FLAGS))
    is_ordered = (flags & _C_CONTIGUOUS).differs(0)
    return is_ordered & axes.astype(INT).equals(rank) & array[Array.DTYPE].equals(dtype)


def lists_as(iterable: Pointer, expected: Pointer) -> Value:
    """Whether `list(iterable) == expected`, and does not raise."""
    found, equal = api("PySequence_List", iterable), literal(_PY_EQ, np.int32)
    verdict = Value(call("PyObject_RichCompareBool", "i32", found, expected, equal), equal.dtype)
    call("Py_DecRef", "void", found)
    call("PyErr_Clear", "void")
    return verdict > 0


def compiled(header: str, body: Callable[[], None]) -> int:
    """The address of a function that may call those of the interpreter."""
    for name in FUNCTIONS.split():
        jit.expose(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    jit.expose("PyArray_Empty", _numpy_function(184))
    key = body.__module__, body.__name__, TYPE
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
