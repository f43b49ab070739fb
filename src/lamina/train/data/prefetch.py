"""Preparing the next items of an iterator while the present one is in use."""

import contextvars
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

AHEAD = 2


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """`items` and their errors, in order, computed on another thread. Closing it ends that."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(AHEAD), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not closed.is_set():
                ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    # A daemon, since a source that is stuck must not keep the process from ending.
    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[produce], name="lamina-prefetch", daemon=True).start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
