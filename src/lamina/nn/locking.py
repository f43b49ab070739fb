"""One thread at a time traces a layer, since tracing creates its parameters.

Models that share no layer do not wait for each other. A thread takes all layers of a model at
once, so two threads never hold a part each.
"""

import os
import threading
from collections.abc import Iterator, Set
from contextlib import contextmanager

from lamina.nn.record import Record

_changed = threading.Condition()
_owners: dict[Record, int] = {}


@contextmanager
def locked(records: Set[Record]) -> Iterator[None]:
    """Hold `records` within the block. The thread may hold some of them already."""
    thread = threading.get_ident()
    new = {record for record in records if _owners.get(record) != thread}
    try:
        _acquire(new)
        yield
    finally:
        _release(new)


@contextmanager
def unlocked() -> Iterator[None]:
    """Give up all that this thread holds, while users' Python may wait for other threads."""
    thread = threading.get_ident()
    held = {record for record, owner in _owners.copy().items() if owner == thread}
    try:
        _release(held)
        yield
    finally:
        _acquire(held)


def _acquire(records: Set[Record]) -> None:
    if records:
        with _changed:
            _changed.wait_for(lambda: _owners.keys().isdisjoint(records))
            _owners.update(dict.fromkeys(records, threading.get_ident()))


def _release(records: Set[Record]) -> None:
    if records:
        with _changed:
            for record in records:
                if _owners.get(record) == threading.get_ident():  # Ctrl-C may have come first
                    del _owners[record]
            _changed.notify_all()


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    for record, owner in _owners.copy().items():
        if owner != threading.get_ident():
            del _owners[record]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
