"""Between padded sequences, as callers hold them, and the arrays that a scan steps through."""

from dataclasses import dataclass

from lamina.ir.composites.sequences import real_steps, rearranged, widened
from lamina.ir.primitives.elementwise import where
from lamina.ir.primitives.leaves import Iota
from lamina.ir.recurrence.loops import Schedule
from lamina.ir.tensor import Tensor


@dataclass
class Stacking:
    """Steps whole and in the caller's order, for a body that mixes rows. Padding becomes zero."""

    time: int
    batch: int
    time_major: bool
    lengths: Tensor | None

    @property
    def capacity(self) -> int:
        return self.time

    @property
    def offsets(self) -> Tensor:
        return Iota((self.time + 1,))() * (self.capacity // self.time)  # type: ignore[no-any-return]

    def turned(self, x: Tensor) -> Tensor:
        return x if self.time_major else x.swapaxes(0, 1)

    def _masked(self, x: Tensor) -> Tensor:
        if self.lengths is None:
            return x
        return where(widened(real_steps(self.lengths, self.time, 0), x.ndim), x, x.dtype.type(0))

    def pack(self, x: Tensor) -> Tensor:
        return self._masked(self.turned(x))

    def unpack(self, y: Tensor) -> Tensor:
        return self.turned(self._masked(y)) if y.shape[1:2] == (self.batch,) else y

    def sort(self, carry: Tensor) -> Tensor:
        return carry

    def unsort(self, carry: Tensor) -> Tensor:
        return carry


class FullPacking(Stacking):
    """Sequences of one length need only their steps first."""

    @property
    def capacity(self) -> int:
        return self.time * self.batch

    def pack(self, x: Tensor) -> Tensor:
        return self.turned(x).reshape(self.capacity, *x.shape[2:])

    def unpack(self, y: Tensor) -> Tensor:
        return self.turned(y.reshape(self.time, y.shape[0] // self.time, *y.shape[1:]))


class RaggedPacking(FullPacking):
    """Rows sorted by length, without their padding."""

    def __init__(self, time: int, batch: int, time_major: bool, lengths: Tensor) -> None:
        super().__init__(time, batch, time_major, lengths)
        self._offsets: Tensor
        schedule = Schedule(time, time_major)(lengths)
        self._offsets, self._order, self._ranks, self._sources, self._places = schedule

    @property
    def offsets(self) -> Tensor:
        return self._offsets

    def pack(self, x: Tensor) -> Tensor:
        return rearranged(x.reshape(self.capacity, *x.shape[2:]), self._sources, self._places)

    def unpack(self, y: Tensor) -> Tensor:
        rows = y.reshape(self.capacity, y.size // self.capacity)
        outer = (self.time, self.batch) if self.time_major else (self.batch, self.time)
        inner = y.shape[1:] if y.shape[0] == self.capacity else rows.shape[1:]
        return rearranged(rows, self._places, self._sources).reshape(*outer, *inner)

    def sort(self, carry: Tensor) -> Tensor:
        return rearranged(carry, self._order, self._ranks)

    def unsort(self, carry: Tensor) -> Tensor:
        return rearranged(carry, self._ranks, self._order)
