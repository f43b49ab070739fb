"""The working memory that all plans of a model share."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from lamina.memory import allocate

SPARE_BYTES = 16 << 20
"""An arena may exceed the needs of recent calls by this much, or by as much as they need."""
RECENT_CALLS = 32
"""A new arena costs a page fault for each page, so it must not follow every small call."""


class Arena:
    """The memory of one call: its frame, its buffers and the caller's scratch."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, allocate((size,), np.uint8)
        self.address: int = self.memory.ctypes.data
        self.small_calls = self.most_needed = 0
        """How many calls in a row it was far too large for, and the most that those needed."""


class Workspace:
    """What the plans of one model share: arenas and prepared values."""

    def __init__(self) -> None:
        self.idle: list[Arena] = []
        self.prepared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._reserved: tuple[Arena, np.ndarray] | None = None

    def reserved(self, size: int) -> tuple[Arena, np.ndarray]:
        """The arena that shortcuts share, and the word that they lock it with."""
        # Calls through a shortcut are not counted, so a huge arena would stay for ever.
        if any(arena.size > size + SPARE_BYTES for arena in self.idle):
            self.idle.clear()
        # Threads that race here get one each, which is as good.
        self._reserved = self._reserved or (Arena(size), np.zeros(1, np.int64))
        return self._reserved

    def borrow(self, size: int) -> Arena:
        """An arena for this caller alone. Append it to `idle` afterwards."""
        try:
            arena = self.idle.pop()
        except IndexError:
            return Arena(size)
        if size <= arena.size <= size + max(size, SPARE_BYTES):
            arena.small_calls = arena.most_needed = 0
            return arena
        if size < arena.size:
            arena.small_calls += 1
            size = arena.most_needed = max(arena.most_needed, size)
            if arena.small_calls < RECENT_CALLS:
                return arena
            self.idle.clear()  # those of other callers are as old
        del arena
        return Arena(
            size + min(size // 4, SPARE_BYTES)
        )  # or rising sizes would each need a new one
