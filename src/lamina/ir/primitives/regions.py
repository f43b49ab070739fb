"""Evenly spaced positions along each axis of a tensor: what a slice takes, or a pad fills."""

import operator
from typing import Any, NamedTuple

from lamina.ir.extents import as_extent, greatest, least, same
from lamina.ir.tensor import Shape
from lamina.rounding import divide_up


class Span(NamedTuple):
    """As a `range`, but `start` and `length` may be expressions."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def of(extent: int, part: slice = slice(None)) -> "Span":
        """The positions that `part` picks from an axis of `extent`."""
        step = 1 if part.step is None else operator.index(part.step)
        if step == 0:
            raise ValueError("slice step cannot be zero")
        low, high = (0, extent) if step > 0 else (-1, extent - 1)

        def clamped(end: Any, default: int) -> Any:
            if end is None:
                return default
            end = as_extent(end)
            return greatest(end + extent, low) if end < 0 else least(end, high)

        start = clamped(part.start, low if step > 0 else high)
        distance = clamped(part.stop, high if step > 0 else low) - start
        length = greatest(divide_up(distance if step > 0 else -distance, abs(step)), 0)
        return (
            Span(0, 0) if same(length, 0) else Span(start, length, 1 if same(length, 1) else step)
        )

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    def lies_within(self, extent: int) -> bool:
        ends = (self.start, self.stop - self.step)[:: 1 if self.step > 0 else -1]
        return not self.length or (ends[0] >= 0 and ends[1] < extent)

    def as_slice(self) -> slice:
        stop = self.stop if self.stop >= 0 else None
        return slice(self.start, stop, self.step) if self.length else slice(0)


Region = tuple[Span, ...]


def whole(shape: Shape) -> Region:
    return tuple([Span(0, extent) for extent in shape])


def along(shape: Shape, axis: int, span: Span) -> Region:
    """All of `shape`, but only `span` of `axis`."""
    return (*whole(shape[:axis]), span, *whole(shape[axis + 1 :]))


def lengths(region: Region) -> Shape:
    return tuple([span.length for span in region])
