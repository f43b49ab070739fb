import itertools

import numpy as np
import pytest

from lamina.backends.cpu.builder import arena
from lamina.backends.cpu.builder.buffers import Buffer


@pytest.mark.parametrize("largest", [1 << 12, 1 << 20, 1 << 26])
@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_live_together_never_overlap(seed, largest):
    random = np.random.default_rng(seed)
    starts, lengths = random.integers(0, 40, 60), random.integers(1, 9, 60)
    lives = {
        Buffer(int(largest ** random.random())): range(start, start + length)
        for start, length in zip(starts, lengths, strict=True)
    }
    uses = [[buffer for buffer, life in lives.items() if time in life] for time in range(50)]
    end = arena.place(uses, 64)
    for live in uses:
        spans = sorted((buffer.offset, buffer.offset + buffer.size) for buffer in live)
        edges = [64, *itertools.chain(*spans), end]
        assert edges == sorted(edges)
