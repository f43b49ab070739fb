"""Cutting a recurrence's batch into bands, each of which one thread takes through all steps.

Sharing every step would make threads wait for each other, and pass their results between caches.
"""

from dataclasses import dataclass

from lamina.backends.cpu.target import Target
from lamina.ir.primitives.host import HostCall
from lamina.ir.recurrence.bodies import Body
from lamina.ir.recurrence.loops import Loop
from lamina.ir.recurrence.rows import resized

LEAST_ROWS, MOST_BANDS = 8, 16


@dataclass(frozen=True, eq=False)
class BandedLoop(Loop):
    """A loop whose body holds one of `bands` equal parts of the rows."""

    bands: int = 1


def banded(loop: Loop, steps: int, target: Target) -> Loop:
    """`loop`, in bands if its rows divide into such, and every core can keep all its weights."""
    body, rows = loop.body, loop.body.rows or 1
    lowest = max(LEAST_ROWS, rows // MOST_BANDS)
    height = next((n for n in range(lowest, min(2 * lowest, rows // 2) + 1) if rows % n == 0), None)
    if height is None or steps < 2 or not body.carries or not suits_one_core(body, target):
        return loop
    return BandedLoop(body.derived(resized, height), loop.capacity, loop.reverse, rows // height)


def suits_one_core(body: Body, target: Target) -> bool:
    """Whether a thread can run `body` by itself, with all that it captures in its second cache."""
    operators = [tensor.node.operator for tensor in body.varying]
    is_cached = 4 * sum(x.size for x in body.captured) <= target.level2 // 2
    return is_cached and not any(isinstance(operator, HostCall | Loop) for operator in operators)
