"""Memory planning: giving the buffers of a plan their offsets in one arena."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lamina.backends.cpu.builder.buffers import ARENA, Buffer, Strided
from lamina.ir.extents import deferred
from lamina.memory import ALIGNMENT
from lamina.rounding import round_up

SMALL = 8 << 10  # a buffer of fewer bytes does not take a large bin away from others
LARGE = 128 << 10  # packing a buffer of fewer bytes tightly would save little
MOST_PACKED = 512  # tight packing takes quadratic time
SPARE_RATIO, SPARE_BYTES = 1.05, 4 << 20  # bins may exceed a tight layout by either of these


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
    kinds = {size: kind for kind, size in enumerate(dict.fromkeys(b.size for b in spans))}
    planner = _Planner([_Block(life, kinds[buffer.size]) for buffer, life in spans.items()], start)
    end, *found = deferred(planner.offsets)(tuple(kinds))
    offsets = dict(zip(spans, found, strict=True))
    for buffer, root in roots.items():
        buffer.offset = offsets[root]
    return end


class _Block(NamedTuple):
    """Memory that is needed during `life`. Few sizes differ, so `kind` numbers them."""

    life: range
    kind: int


class _Layout(NamedTuple):
    """Which blocks share memory. It is right at any sizes, and tight at those it was made for."""

    bins: list[list[int]]
    """For each bin, the kinds of its blocks."""
    stacked: list[tuple[int, list[int]]]
    """For each block that is packed tightly, its kind, and those of them that it must lie above."""
    places: list[int]
    """For each block, its place among the kinds of all bins and then `stacked`."""

    def offsets(self, rooms: list[int], start: int) -> tuple[int, ...]:
        """The end of the arena, and then each block's offset. A block is centred in its bin.

        Threads divide a buffer in order. Centring makes each write mostly where it wrote before,
        so that it need not fetch those cache lines from another core.
        """
        found = []
        for kinds in self.bins:
            size = max(map(rooms.__getitem__, kinds))
            for kind in kinds:
                found.append(start + ((size - rooms[kind]) // 2 & -ALIGNMENT))
            start += size
        ends: list[int] = []
        for kind, below in self.stacked:
            found.append(max([ends[other] for other in below], default=start))
            ends.append(found[-1] + rooms[kind])
        return max(ends, default=start), *map(found.__getitem__, self.places)


class _Planner:
    """Keeps a layout for each fourfold range of sizes. Addresses never change a result."""

    def __init__(self, blocks: list[_Block], start: int) -> None:
        self._blocks, self._start = blocks, start
        self._layouts: dict[int, _Layout] = {}

    def offsets(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        rooms = [round_up(size or 1, ALIGNMENT) for size in sizes]
        if (scale := (sum(rooms) // LARGE).bit_length() // 2) not in self._layouts:
            self._layouts[scale] = _best_layout(self._blocks, rooms)
        return self._layouts[scale].offsets(rooms, self._start)


def _best_layout(blocks: list[_Block], rooms: list[int]) -> _Layout:
    """Bins run faster, so they are used unless they take much more memory than tight packing."""
    binned = _layout(blocks, rooms, [])
    size = binned.offsets(rooms, 0)[0]
    break_even = min(size / SPARE_RATIO, size - SPARE_BYTES)
    # No layout is below the peak of live bytes, so most plans need not try to pack.
    if _peak(blocks, rooms) >= break_even:
        return binned
    large = (number for number, block in enumerate(blocks) if rooms[block.kind] >= LARGE)
    packed = _layout(
        blocks, rooms, heapq.nlargest(MOST_PACKED, large, lambda n: rooms[blocks[n].kind])
    )
    return binned if packed.offsets(rooms, 0)[0] >= break_even else packed


def _peak(blocks: list[_Block], rooms: list[int]) -> int:
    births = [(life.start, rooms[kind]) for life, kind in blocks]
    deaths = [(life.stop, -rooms[kind]) for life, kind in blocks]
    return max(itertools.accumulate((size for _, size in sorted(births + deaths)), initial=0))


def _layout(blocks: list[_Block], rooms: list[int], large: list[int]) -> _Layout:
    """The blocks whose numbers are in `large` packed tightly, after bins for the others."""
    skipped = set(large)
    bins = _in_bins({n: block for n, block in enumerate(blocks) if n not in skipped}, rooms)
    cells = sorted({(index, blocks[number].kind) for number, index in bins.items()})
    stacked = _packed({number: blocks[number] for number in large}, rooms)
    order = {number: at for at, number in enumerate(stacked)}
    places = {cell: at for at, cell in enumerate(cells)}
    return _Layout(
        [[kind for _, kind in own] for _, own in itertools.groupby(cells, lambda cell: cell[0])],
        [(blocks[n].kind, [order[other] for other in below]) for n, below in stacked.items()],
        [
            places[bins[number], block.kind] if number in bins else len(cells) + order[number]
            for number, block in enumerate(blocks)
        ],
    )


def _packed(blocks: dict[int, _Block], rooms: list[int]) -> dict[int, list[int]]:
    """Best fit in the given order. Lists the blocks from the lowest, each with those below it."""
    offsets: dict[int, int] = {}
    meets: dict[int, list[int]] = {number: [] for number in blocks}
    for number, (life, kind) in blocks.items():
        top, gaps = 0, []
        live = [n for n in offsets if life.start in blocks[n].life or blocks[n].life.start in life]
        for other in sorted(live, key=offsets.__getitem__):
            if offsets[other] - top >= rooms[kind]:
                gaps.append((offsets[other] - top, top))
            top = max(top, offsets[other] + rooms[blocks[other].kind])
        offsets[number] = min(gaps, default=(0, top))[1]
        for other in live:
            lower, upper = sorted((other, number), key=offsets.__getitem__)
            meets[upper].append(lower)
    stacked = {}
    for number in sorted(blocks, key=offsets.__getitem__):
        below, implied = list[int](), set[int]()  # what is below one below needs no mention
        for other in sorted(meets[number], key=offsets.__getitem__, reverse=True):
            if other not in implied:
                below.append(other)
                implied.update(meets[other])
        stacked[number] = below
    return stacked


def _in_bins(blocks: dict[int, _Block], rooms: list[int]) -> dict[int, int]:
    """Linear scan: each block takes the free bin that fits best. Gives each one's bin."""
    bins: dict[int, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, bin), sorted
    active: list[tuple[int, int]] = []  # (end of life, bin), a heap
    for number, (life, kind) in blocks.items():
        while active and active[0][0] <= life.start:
            _, index = heapq.heappop(active)
            bisect.insort(free, (sizes[index], index))
        size = rooms[kind]
        best = min(bisect.bisect_left(free, (size, 0)), len(free) - 1)
        if free and not size < SMALL < free[best][0]:
            _, index = free.pop(best)
        else:
            index = len(sizes)
            sizes.append(0)
        bins[number], sizes[index] = index, max(sizes[index], size)
        heapq.heappush(active, (life.stop, index))
    return bins
