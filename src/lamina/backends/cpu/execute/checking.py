"""The checking mode, `LAMINA_CHECK=1`: no stray access of a kernel goes unnoticed.

Every buffer, input and output gets memory of its own that ends at a guard page, and is poisoned
afresh for each call. A read of what nobody wrote then shows as NaN.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from lamina.backends.cpu.builder.buffers import ARENA, Buffer
from lamina.backends.cpu.builder.calls import SCRATCH_BYTES
from lamina.errors import StateError
from lamina.fences import Fences
from lamina.memory import SLACK


def fence(buffers: Iterable[Buffer], frame: int) -> Fences:
    """Give offsets to the arena's buffers. The regions are the frame, those, and the scratch."""
    own = [buffer for buffer in dict.fromkeys(buffers) if buffer.slot == ARENA]
    fences = Fences([frame, *(each.size + SLACK * each.overread for each in own), SCRATCH_BYTES])
    for buffer, start in zip(own, fences.starts[1:-1], strict=True):
        buffer.offset = start - fences.starts[0]
    return fences


@contextmanager
def fenced(
    arena: Fences, inputs: list[np.ndarray], outputs: list[np.ndarray]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """The address of a new arena, and the arrays to run on in place of the caller's."""
    given = Fences([array.nbytes for array in inputs + outputs])
    regions, copies = arena.build(), given.build()
    originals = [np.frombuffer(array.tobytes(), np.uint8) for array in inputs]
    for copy, original in zip(copies, originals, strict=False):
        copy[:] = original
    yield regions[0].ctypes.data, copies
    if not all(map(np.array_equal, copies, originals)):
        raise StateError("a kernel wrote to an input; this is a fault in Lamina")
    if not arena.is_intact(regions) or not given.is_intact(copies):
        raise StateError("a kernel wrote before the start of a buffer; this is a fault in Lamina")
    for output, copy in zip(outputs, copies[len(inputs) :], strict=True):
        output[...] = copy.view(output.dtype).reshape(output.shape)
