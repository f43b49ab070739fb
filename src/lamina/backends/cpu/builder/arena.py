"""Giving the buffers of a plan their places in one arena."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from lamina.backends.cpu.builder.buffers import ARENA, Buffer, Strided
from lamina.memory import ALIGNMENT
from lamina.rounding import round_up

SMALL = 8 << 10
"""A buffer of fewer bytes does not hold up a larger berth."""


def _room(buffer: Buffer) -> int:
    return round_up(max(buffer.size, 1), ALIGNMENT)


def allow_in_place(sources: list[Strided], sinks: list[Strided], read: list[Strided]) -> None:
    """Let sinks overwrite the sources that are laid out like them, and used in no other way."""
    counts = Counter(array.buffer for array in (*read, *sinks))
    free = [x for x in sources if x.is_whole and counts[x.buffer] == 1]
    for sink in sinks:
        if sink.buffer and sink.is_whole:
            alike = (x.buffer for x in free if (x.shape, x.dtype) == (sink.shape, sink.dtype))
            sink.buffer.may_replace = tuple(filter(None, alike))


def place(uses: Sequence[Iterable[Buffer]], start: int) -> int:
    """Give offsets from `start` on to the arena's buffers, and return where the arena ends.

    `uses` lists the buffers of each instruction. A buffer's space is free before its first use and
    after its last. If it can, it overwrites what it is made from: that memory is in the cache.
    """
    lives: dict[Buffer, range] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.slot == ARENA:
                lives[buffer] = range(lives[buffer].start if buffer in lives else time, time + 1)
    spans: dict[Buffer, range] = {}
    hosts: dict[Buffer, Buffer] = {}
    for buffer, life in lives.items():
        offered = (hosts[old] for old in buffer.may_replace if old in hosts and len(life) > 1)
        host = hosts[buffer] = next((h for h in offered if spans[h].stop == life.start + 1), buffer)
        spans[host] = range(spans.get(host, life).start, life.stop)
    end = _pack(spans, start)
    for buffer, host in hosts.items():
        buffer.offset = host.offset
    return end


def _pack(lives: dict[Buffer, range], start: int) -> int:
    """The largest buffers are packed tightly, the largest first, which takes quadratic time.

    But where it costs little space, all go `_centred`, which is faster to run.
    """
    roomy, offsets = _centred(lives, start), [buffer.offset for buffer in lives]
    large = heapq.nlargest(512, (b for b in lives if b.size >= 1 << 17), lambda b: b.size)
    packed = set(large)
    start = end = _centred({b: life for b, life in lives.items() if b not in packed}, start)
    for number, buffer in enumerate(large):
        life = lives[buffer]
        met = [b for b in large[:number] if life.start in lives[b] or lives[b].start in life]
        end = max(end, _fit(buffer, met, start))
    if roomy > max(1.05 * end, end + (4 << 20)):
        return end
    for buffer, offset in zip(lives, offsets, strict=True):
        buffer.offset = offset
    return roomy


def _fit(buffer: Buffer, others: list[Buffer], start: int) -> int:
    """Put `buffer` in the smallest gap that `others` leave, or after them. Returns its end."""
    size, gaps = _room(buffer), []
    for other in sorted(others, key=lambda other: other.offset):
        if other.offset - start >= size:
            gaps.append((other.offset - start, start))
        start = max(start, other.offset + _room(other))
    buffer.offset = min(gaps, default=(0, start))[1]
    return buffer.offset + size


def _centred(lives: dict[Buffer, range], start: int) -> int:
    """Buffers take turns in berths, each around the middle of its own.

    Threads share a buffer in order, so they then write mostly where they wrote before, and need not
    fetch those lines from each other's caches.
    """
    berths: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []
    held: list[tuple[int, int]] = []
    for buffer, life in lives.items():
        while held and held[0][0] <= life.start:
            _, berth = heapq.heappop(held)
            bisect.insort(free, (sizes[berth], berth))
        size = _room(buffer)
        best = min(bisect.bisect_left(free, (size, 0)), len(free) - 1)
        if free and not size < SMALL < free[best][0]:
            _, berth = free.pop(best)
        else:
            berth = len(sizes)
            sizes.append(0)
        berths[buffer], sizes[berth] = berth, max(sizes[berth], size)
        heapq.heappush(held, (life.stop, berth))
    starts = list(itertools.accumulate(sizes, initial=start))
    for buffer, berth in berths.items():
        buffer.offset = starts[berth] + round_up((sizes[berth] - _room(buffer)) // 2, ALIGNMENT)
    return starts[-1]
