"""Freeing graphs as soon as they have served. A node and its outputs form a cycle."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausers: set[int] = set()


@contextmanager
def graphs_collected() -> Iterator[None]:
    """Collect the graphs that are made and dropped within the block, once, at its end.

    Any that survived a collection before would count as old. They would keep their parameters
    alive, and bring on collections of the whole heap that take longer than compiling does.
    """
    pauses = gc.isenabled()
    try:
        if pauses:
            _pausers.add(threading.get_ident())
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
            _pausers.discard(threading.get_ident())
        gc.collect(0)


def _resume_in_child() -> None:
    if _pausers - {threading.get_ident()}:
        _pausers.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
