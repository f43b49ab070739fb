"""A layout of CPython's or NumPy's that differs from the expected one is refused, not misread."""

from enum import IntEnum

import pytest

from lamina.backends.cpu.execute import cpython, walker
from lamina.errors import StateError


def array_with(**changes):
    return IntEnum("Array", {word.name: word.value for word in cpython._Array} | changes)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("_TYPE", cpython._TYPE - 1, "header of an object"),
        ("_Array", array_with(FLAGS=100), "size of an array"),
        ("_Array", array_with(DTYPE=cpython._Array.DTYPE - 1), "fields of an array"),
        ("_Array", array_with(SHAPE=cpython._Array.SHAPE + 1), "shape of an array"),
        ("_C_CONTIGUOUS", 2, "fields of an array"),
        ("_BUFFER_WORDS", 9, "Py_buffer"),
        ("_NUMPY_ABI", 0x01000009, "NumPy's C interface"),
    ],
)
def test_an_unknown_layout_is_refused(name, value, message, monkeypatch):
    cpython.check_layouts.cache_clear()
    monkeypatch.setattr(cpython, name, value)
    with pytest.raises(StateError, match=f"{message}.* backend='numpy'"):
        cpython.definition(walker.run_plan)
