"""Memory planning: giving the buffers of a plan their offsets in one arena."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from lamina.backends.cpu.builder.buffers import ARENA, Buffer, Strided
from lamina.memory import ALIGNMENT
from lamina.rounding import round_up

SMALL = 8 << 10  # a buffer of fewer bytes does not take a large bin away from others
LARGE = 128 << 10  # packing a buffer of fewer bytes tightly would save little
MOST_PACKED = 512  # tight packing takes quadratic time
SPARE_RATIO, SPARE_BYTES = 1.05, 4 << 20  # bins may exceed a tight layout by either of these

Layout = tuple[dict[Buffer, int], int]
"""Each buffer's offset, and the end of the arena."""


def _room(buffer: Buffer) -> int:
    return round_up(max(buffer.size, 1), ALIGNMENT)


def allow_in_place(sources: list[Strided], sinks: list[Strided], read: list[Strided]) -> None:
    """Let sinks overwrite the sources that have their layout and are read in no other way."""
    counts = Counter(array.buffer for array in (*read, *sinks))
    free = [x for x in sources if x.is_whole and counts[x.buffer] == 1]
    for sink in sinks:
        if sink.buffer and sink.is_whole:
            alike = (x.buffer for x in free if (x.shape, x.dtype) == (sink.shape, sink.dtype))
            sink.buffer.may_replace = tuple(filter(None, alike))


def place(uses: Sequence[Iterable[Buffer]], start: int) -> int:
    """Give offsets from `start` on to the arena's buffers, and return where the arena ends.

    `uses` lists the buffers of each instruction. A buffer is live from its first use to its last.
    If it can, a result overwrites an input that dies there, because that memory is in the cache.
    """
    lives: dict[Buffer, range] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.slot == ARENA:
                lives[buffer] = range(lives[buffer].start if buffer in lives else time, time + 1)
    spans: dict[Buffer, range] = {}
    roots: dict[Buffer, Buffer] = {}  # the first buffer of each chain that overwrites in place
    for buffer, life in lives.items():
        allowed = (roots[old] for old in buffer.may_replace if old in roots and len(life) > 1)
        root = roots[buffer] = next((r for r in allowed if spans[r].stop == life.start + 1), buffer)
        spans[root] = range(spans.get(root, life).start, life.stop)
    offsets, end = _layout(spans, start)
    for buffer, root in roots.items():
        buffer.offset = offsets[root]
    return end


def _layout(lives: dict[Buffer, range], start: int) -> Layout:
    """Bins run faster, so they are used unless they take much more memory than tight packing."""
    binned = _in_bins(lives, start)
    break_even = min(binned[1] / SPARE_RATIO, binned[1] - SPARE_BYTES)
    # No layout is below the peak of live bytes, so most plans need not try to pack.
    if start + _peak(lives) >= break_even:
        return binned
    packed = _packed(lives, start)
    return binned if packed[1] >= break_even else packed


def _peak(lives: dict[Buffer, range]) -> int:
    births = [(life.start, _room(buffer)) for buffer, life in lives.items()]
    deaths = [(life.stop, -_room(buffer)) for buffer, life in lives.items()]
    return max(itertools.accumulate((size for _, size in sorted(births + deaths)), initial=0))


def _packed(lives: dict[Buffer, range], start: int) -> Layout:
    """Best fit by decreasing size for the large buffers, after bins for the others."""
    large = heapq.nlargest(MOST_PACKED, (b for b in lives if b.size >= LARGE), lambda b: b.size)
    skipped = set(large)
    offsets, start = _in_bins({b: life for b, life in lives.items() if b not in skipped}, start)
    for number, buffer in enumerate(large):
        life, top, gaps = lives[buffer], start, []
        live = [b for b in large[:number] if life.start in lives[b] or lives[b].start in life]
        for other in sorted(live, key=offsets.__getitem__):
            if offsets[other] - top >= _room(buffer):
                gaps.append((offsets[other] - top, top))
            top = max(top, offsets[other] + _room(other))
        offsets[buffer] = min(gaps, default=(0, top))[1]
    return offsets, max((offsets[b] + _room(b) for b in large), default=start)


def _in_bins(lives: dict[Buffer, range], start: int) -> Layout:
    """Linear scan: each buffer takes the free bin that fits best, and is centred in it.

    Threads divide a buffer in order. Centring makes each write mostly where it wrote before, so
    that it need not fetch those cache lines from another core.
    """
    bins: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, bin), sorted
    active: list[tuple[int, int]] = []  # (end of life, bin), a heap
    for buffer, life in lives.items():
        while active and active[0][0] <= life.start:
            _, index = heapq.heappop(active)
            bisect.insort(free, (sizes[index], index))
        size = _room(buffer)
        best = min(bisect.bisect_left(free, (size, 0)), len(free) - 1)
        if free and not size < SMALL < free[best][0]:
            _, index = free.pop(best)
        else:
            index = len(sizes)
            sizes.append(0)
        bins[buffer], sizes[index] = index, max(sizes[index], size)
        heapq.heappush(active, (life.stop, index))
    starts = list(itertools.accumulate(sizes, initial=start))
    margins = {b: round_up((sizes[index] - _room(b)) // 2, ALIGNMENT) for b, index in bins.items()}
    return {b: starts[index] + margins[b] for b, index in bins.items()}, starts[-1]
