"""Threads take turns with parameters, so that no call sees half of a step or half of a load.

Those who only read run together, and so do those whose parameters differ. Others go in the order
in which they came. The queue relies on each list operation being atomic, and so needs no lock: a
turn that meets no other costs a fraction of a microsecond.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from threading import Lock, get_ident
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lamina.ir import parameter
from lamina.ir.parameter import Parameter

T = TypeVar("T")

Turn: TypeAlias = tuple[Any, int, "Claim"]
"""A lock that is held until the turn ends, its thread, and its claim."""

STUCK_SECONDS = 1.0
"""After so long, a waiting reader looks again for turns that it may overtake."""

_queue: list[Turn] = []
_paused: dict[Turn, list[Turn]] = {}
"""The turns that are running a user's Python, each with the readers that have overtaken it."""
_resuming: set[Turn] = set()
_overtaking = Lock()
_writes = parameter.writes.data


class Claim:
    """The parameters that some work reads, and those that it writes."""

    def __init__(self, reads: Iterable[Parameter] = (), writes: Iterable[Parameter] = ()) -> None:
        self.writes = frozenset(writes)
        self.touches = self.writes.union(reads)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """`work(*arguments)`, once all conflicting work that came earlier has ended."""
        turn = (Lock(), get_ident(), self)
        with turn[0]:
            try:
                _queue.append(turn)
                if _queue[0] is not turn:
                    _wait(turn)
                if self.writes:
                    _writes[0] += 1  # a native shortcut takes no turn, and watches this instead
                return work(*arguments)
            finally:
                try:  # noqa: SIM105 (Ctrl-C could land inside a context manager)
                    _queue.remove(turn)
                except ValueError:  # Ctrl-C came before the turn was queued
                    pass

    def conflicts(self, other: "Claim") -> bool:
        """Whether `other` writes what this one uses."""
        return not self.touches.isdisjoint(other.writes)


def _wait(turn: Turn) -> None:
    queue = _queue.copy()
    earlier, (_, own_thread, claim) = queue[: queue.index(turn)], turn
    if any(thread == own_thread for _, thread, _ in earlier):
        return  # Python inside a graph calls a model: the others may be waiting for it
    is_stuck = False
    while True:
        ahead = _overtake(turn, earlier, is_stuck) if _paused and not claim.writes else earlier
        if all(_ends(other, STUCK_SECONDS) for other in ahead if _clash(turn, other)):
            return
        earlier, is_stuck = [other for other in earlier if other in _queue], True


def _clash(first: Turn, second: Turn) -> bool:
    return first[2].conflicts(second[2]) or second[2].conflicts(first[2])


def _ends(turn: Turn, seconds: float = -1) -> bool:
    """Wait for the end of `turn`. Returns whether it came in time."""
    has_ended = False
    try:
        has_ended = bool(turn[0].acquire(timeout=seconds))
        return has_ended
    finally:
        if has_ended:
            turn[0].release()


def _overtake(reader: Turn, earlier: list[Turn], is_stuck: bool) -> list[Turn]:
    """`earlier` without the turns that cannot go on before a paused one does.

    That one may be waiting for this reader, as when a NumpyLayer calls a model on a thread pool.
    It has written nothing yet, since assignments come last. One that is about to resume is
    overtaken only as a last resort, or a stream of readers would starve it.
    """
    with _overtaking:
        passable = {other for other in _paused if is_stuck or other not in _resuming}
        held: list[Turn] = []
        for other in earlier:
            if other in passable or any(_clash(other, each) for each in held):
                held.append(other)
        if any(_clash(reader, other) for other in held):
            for other in passable.intersection(held):
                _paused[other].append(reader)
    return [other for other in earlier if other not in held]


@contextmanager
def paused() -> Iterator[None]:
    """Let readers overtake this thread's turn within the block, and then wait for them."""
    own = [turn for turn in _queue.copy() if turn[1] == get_ident() and turn not in _paused]
    try:
        with _overtaking:
            _paused.update({turn: [] for turn in own})
        yield
    finally:
        _resuming.update(own)
        while readers := _readers_ahead(own):
            for reader in readers:
                _ends(reader)


def _readers_ahead(own: list[Turn]) -> list[Turn]:
    """Those that have overtaken these turns and still run. With none left, the pause is over."""
    with _overtaking:
        readers = [reader for turn in own for reader in _paused.get(turn, ()) if reader in _queue]
        for turn in () if readers else own:
            _paused.pop(turn, None)
            _resuming.discard(turn)
        return readers


def assign(values: Mapping[Parameter, np.ndarray]) -> None:
    """Other threads see all of `values`, or none."""
    Claim(writes=values).run(lambda: list(map(Parameter.assign, values, values.values())))


class _Everything(Claim):
    """Reads all parameters."""

    def conflicts(self, other: Claim) -> bool:
        return bool(other.writes)


_forks: dict[int, Turn] = {}


def pause_writers() -> None:
    """Before `fork`, so that a child inherits no half-written parameters."""
    turn = _forks[get_ident()] = (Lock(), get_ident(), _Everything())
    turn[0].acquire()
    _queue.append(turn)
    _wait(turn)


def resume_writers(in_child: bool) -> None:
    global _overtaking
    turn = _forks.pop(get_ident())
    _queue.remove(turn)
    turn[0].release()
    if in_child:  # which has no other thread
        _queue[:] = [other for other in _queue if other[1] == turn[1]]
        _overtaking = Lock()
        kept = _paused.keys() & _queue
        _paused.clear()
        _resuming.clear()
        _paused.update({other: [] for other in kept})
