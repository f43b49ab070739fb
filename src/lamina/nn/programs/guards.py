"""Guards: cheap tests that a value which traced code read is still what it was."""

import functools
import operator
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()
SCALARS = (bool, int, float, complex, str, bytes, np.generic)
DELETED = (LookupError, ValueError, ReferenceError)
"""What reading raises once an entry or a closure's variable is gone."""

COPIED_BYTES = 1 << 26
"""A larger array is compared by its checksum, which is slower but needs no copy."""
BYTES_PER_ENTRY = 512
"""Comparing one entry of a container takes about as long as comparing so many bytes."""


class Guard(NamedTuple):
    """Holds while `read()` gives the very object `expected`. Native code can test that too."""

    read: Callable[[], Any]
    expected: Any
    cost: int = 0
    """The bytes that each test compares, or their equivalent."""

    def holds(self) -> bool:
        try:
            return self.accepts(self.read())
        except DELETED:
            return False

    def accepts(self, found: Any) -> bool:
        """An equal number or string is as good as the same."""
        return found is self.expected or (
            type(found) is type(self.expected)
            and isinstance(found, SCALARS)
            and repr(found) == repr(self.expected)  # tells 0.0 from -0.0, and NaN equals NaN
        )

    @property
    def is_on_scalar(self) -> bool:
        return not self.cost and isinstance(self.expected, SCALARS)


def on_result(function: Callable[..., Any], *arguments: Any) -> Guard:
    """That `function(*arguments)` gives what it gives now."""
    return Guard(functools.partial(function, *arguments), function(*arguments))


def on_length(container: Collection[Any]) -> Guard:
    length = len(container)
    if length <= 256:  # CPython has one object for each small number
        return Guard(container.__len__, length, 1)
    return Guard(lambda: len(container) == length, True, 1)


def on_entries(container: Collection[Any]) -> Guard:
    """That a list, set or dict holds the same objects in the same order."""
    views = [container, container.values()] if isinstance(container, dict) else [container]
    saved = [(view, list(view)) for view in views]

    def is_unchanged() -> bool:
        for view, entries in saved:
            if len(view) != len(entries) or not all(map(operator.is_, view, entries)):
                return False
        return True

    return Guard(is_unchanged, True, BYTES_PER_ENTRY * (len(container) + 1))


def on_contents(value: Any) -> Guard | None:
    """That an array, frame or PyTorch tensor holds the same numbers. None if it is read-only."""
    if isinstance(value, np.ndarray) and _is_read_only(value):
        return None
    array = _as_array(value)
    is_dense = array is value and array.flags.c_contiguous and array.dtype.kind in "biuf"
    if is_dense and array.nbytes <= COPIED_BYTES:  # one memcmp, with no Python around it
        return Guard(functools.partial(array.tobytes().startswith, value), True, array.nbytes + 1)
    return on_checksum(lambda: value)


def on_checksum(read: Callable[[], Any]) -> Guard:
    """That the array, frame or tensor which `read` gives holds the same values."""
    saved, array = _checksum(read()), _as_array(read())
    cost = array.size * 8 * BYTES_PER_ENTRY if array.dtype.hasobject else 8 * array.nbytes
    return Guard(lambda: _checksum(read()) == saved, True, cost + 1)


def _is_read_only(array: Any) -> bool:
    """Whether neither `array` nor an array that it is a view of can be written."""
    return not isinstance(array, np.ndarray) or (
        not array.flags.writeable and _is_read_only(array.base)
    )


def _as_array(value: Any) -> np.ndarray:
    if hasattr(type(value), "materialize"):  # a lazy PyTorch parameter, which has no values yet
        return np.empty(0)
    if hasattr(type(value), "detach"):  # PyTorch's, of which NumPy lacks some types and layouts
        value = value.detach().to_dense()
        value = () if value.is_meta else (value.float() if value.itemsize < 4 else value).cpu()
    return np.asarray(value)


def _checksum(value: Any) -> tuple[tuple[int, ...], int]:
    array = _as_array(value)
    if array.dtype.hasobject:
        return array.shape, zlib.crc32(repr(array.tolist()).encode())
    return array.shape, zlib.crc32(array.ravel("K").view(np.uint8).data)
