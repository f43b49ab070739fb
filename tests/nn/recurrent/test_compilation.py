"""Lengths and batch sizes are arguments of kernels, and steps are never unrolled."""

import numpy as np
import pytest

import lamina as lm
from lamina import nn
from lamina.backends.cpu.builder.calls import Kernel
from lamina.backends.cpu.codegen import jit
from nn.comparison import normal

pytestmark = pytest.mark.every_target

FIRST = [(32, 20), (5, 9), (2, 50), (70, 90)]
LATER = [(17, 33), (9, 12), (4, 7), (31, 21), (60, 100), (7, 300), (33, 10), (6, 19), (100, 100)]
"""No batch size equals an extent of a weight, for which kernels are specialised."""


@pytest.fixture
def kernels_of(monkeypatch):
    """The keys of the kernels that a call asks for, whether or not a cache holds them."""
    asked, address_of = [], jit.address_of
    monkeypatch.setattr(jit, "address_of", lambda *job: asked.append(job[0]) or address_of(*job))

    def kernels_of(call, *arguments):
        asked.clear()
        call(*arguments)
        return [key for key in asked if isinstance(key, Kernel)]  # not the threads' own code

    return kernels_of


def trainer():
    cell = nn.StackedCell([nn.LSTMCell(16), nn.ResidualWrapper(nn.GRUCell(16))])
    model = nn.RNN(cell) >> nn.Select(1) >> nn.Select(1) >> nn.Linear(3)
    return lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=lm.optim.Adam())


def batch(size, time):
    random = np.random.default_rng(0)
    return (normal(size, time, 8), random.integers(time + 1, size=size)), np.arange(size) % 3


def test_new_lengths_and_batch_sizes_compile_nothing(kernels_of):
    step = trainer().step
    known = {key for shape in FIRST for key in kernels_of(step, *batch(*shape))}
    assert known
    for shape in LATER:
        assert known.issuperset(kernels_of(step, *batch(*shape))), shape


def test_other_lengths_in_one_shape_are_not_even_planned(kernels_of):
    step, ((x, lengths), y) = trainer().step, batch(6, 9)
    assert kernels_of(step, (x, lengths), y)
    assert not kernels_of(step, (x, 9 - lengths), y)


def test_ten_thousand_steps_take_the_kernels_of_ten(kernels_of):
    short, long = (kernels_of(trainer().model, batch(4, time)[0]) for time in (10, 10_000))
    assert short and set(long) == set(short) and len(long) == len(short)


def test_training_on_ten_thousand_steps_only_adds_partial_sums(kernels_of):
    step = trainer().step
    short, long = (kernels_of(step, *batch(4, time)) for time in (10, 10_000))
    assert all("fold" in repr(key) for key in set(long) - set(short))
    assert len(long) < 1.2 * len(short)
