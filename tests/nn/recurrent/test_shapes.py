"""One model at many batches and numbers of steps: the results, and how many plans they take."""

import copy

import numpy as np
import pytest
import torch
from interop.onnx.models import from_pytorch

import lamina as lm
from lamina import nn
from nn.comparison import assert_close, normal
from tests.planning import plans_made

from .reference import below, check, gru, lstm, padded, random_like, unrolled, zipped

SHAPES = [(3, 5), (4, 4), (2, 2), (6, 13), (7, 7), (5, 20), (13, 2), (17, 3), (37, 5), (20, 9)]
"""Batches on both sides of where bands begin, some equal to the steps or to a weight's extent."""
UNIT_SHAPES = [(1, 7), (3, 1), (1, 1)]


def shuffled(shapes):
    return np.random.default_rng(0).permutation(shapes).tolist()


def sequences(batch, time, ragged=True):
    lengths = np.random.default_rng([batch, time]).integers(time + 1, size=batch)
    return (padded(lengths, time, 3), lengths) if ragged else (normal(batch, time, 3), None)


class Starting(nn.Cell):
    """A user's cell that starts from `start(batch)`. If it `centres`, it mixes its rows."""

    def __init__(self, start=lambda batch: np.ones((batch, 5)), centres=False):
        super().__init__()
        self.start, self.centres, self.linear = start, centres, nn.Linear(5)

    def initial_state(self, batch):
        return self.start(batch)

    def forward(self, pair):
        x, h = pair
        h = np.tanh(self.linear(np.concatenate([x, h - h.mean(0) if self.centres else h], 1)))
        return h, h


def starting(held, x, lengths, start=None, centres=False):
    def step(x, h):
        joined = torch.cat([x, h - h.mean(0) if centres else h], 1)
        h = torch.nn.functional.linear(joined, **below(held, "cell.linear")).tanh()
        return h, h

    state = torch.ones(len(x), 5) if start is None else torch.tensor(start(len(x)))
    return unrolled(step, x, lengths, state.double(), mixes_rows=centres)


def stacked(held, x, lengths):
    def step(x, state):
        y, lower = lstm(below(held, "cell.cells.0"), x, state[0])
        z, upper = gru(below(held, "cell.cells.1.cell"), y, state[1])
        return y + z, [lower, upper]

    zeros = x.new_zeros(len(x), 5)
    return unrolled(step, x, lengths, [(zeros, zeros), zeros])


def bidirectional(held, x, lengths):
    def run(cell, name, state, reverse):
        return unrolled(lambda *pair: cell(below(held, name), *pair), x, lengths, state, reverse)

    zeros = x.new_zeros(len(x), 5)
    ahead, behind = run(lstm, "fw_cell", (zeros, zeros), False), run(gru, "bw_cell", zeros, True)
    return torch.cat([ahead[0], behind[0]], 2), (ahead[1], behind[1])


# The model, its formula in PyTorch, and its plans for one purpose: with bands, and without.
MODELS = {
    "stacked": (
        lambda: nn.RNN(nn.StackedCell([nn.LSTMCell(5), nn.ResidualWrapper(nn.GRUCell(5))])),
        stacked,
        2,
    ),
    "bidirectional": (lambda: nn.Bidirectional(nn.LSTMCell(5), nn.GRUCell(5)), bidirectional, 2),
    "own": (lambda: nn.RNN(Starting()), starting, 2),
    "mixing": (
        lambda: nn.RNN(Starting(centres=True)),
        lambda *given: starting(*given, centres=True),
        1,
    ),
}


@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_few_plans_serve_all_shapes(name, ragged):
    make, formula, plans = MODELS[name]
    model = make()
    with plans_made() as made:
        for shape in shuffled(SHAPES):
            check(model, formula, sequences(*shape, ragged))
    assert len(made) == 2 * plans  # forward, and forward with backward


def test_extents_of_0_and_1_among_others():
    make, formula, _ = MODELS["bidirectional"]
    model = make()
    for batch, time in shuffled([*UNIT_SHAPES, (0, 4), (3, 0), (3, 4), (5, 3)]):
        if batch and time:
            check(model, formula, sequences(batch, time))
        else:
            outputs, (_, h) = model(normal(batch, time, 3), np.zeros(batch, int))
            assert outputs.shape == (batch, time, 10) and h.shape == (batch, 5) and not h.any()


@pytest.mark.parametrize("name", ["stacked", "mixing"])
def test_the_bits_do_not_depend_on_earlier_shapes(name):
    def both_passes(model, shape):
        return lm.forward_backward(model, x := sequences(*shape), random_like(model(x), 0))

    model = MODELS[name][0]().build(sequences(2, 3))
    for shape in (4, 4), (9, 2):
        both_passes(model, shape)
    for shape in (5, 41), (37, 23):
        zipped(
            np.testing.assert_array_equal,
            both_passes(model, shape),
            both_passes(copy.deepcopy(model), shape),
        )


@pytest.mark.parametrize(
    "start",
    [
        lambda batch: np.full((batch, 5), 1 / batch),
        lambda batch: np.arange(batch * 5.0).reshape(batch, 5) / 9,
        lambda batch: np.outer(np.arange(batch) > 3, np.ones(5)),
    ],
    ids=["by the batch", "by the row", "only in later rows"],
)
def test_an_initial_state_that_depends_on_the_batch(start):
    model = nn.RNN(Starting(start))
    for shape in (3, 4), (4, 2), (5, 3), (2, 4):
        check(model, lambda *given: starting(*given, start), sequences(*shape))


def test_a_cell_that_notes_the_batch():
    class Noting(nn.Cell):
        def initial_state(self, batch):
            self.batch = batch
            return np.zeros((batch, 1))

        def forward(self, pair):
            return pair[0] + self.batch, pair[1]

    model = nn.RNN(Noting())
    for batch in 3, 3, 4, 5, 3, 4:
        assert (model(np.zeros((batch, 2, 1)))[0] == batch).all()


def test_a_bad_length_is_told_against_the_steps_of_its_own_call():
    model = nn.RNN(nn.GRUCell(5))
    model(sequences(3, 9))
    for run in model, lambda *given: lm.sequence_last(*given, axis=1):
        for time in 7, 4:
            with pytest.raises(lm.LaminaError, match=f"8 of row 1 .* from 0 to {time}"):
                run(normal(2, time, 3), [1, 8])


def test_training_with_dropout_takes_two_plans():
    cell = nn.DropoutWrapper(nn.LSTMCell(5), input_p=0.1, state_p=0.1)
    model = nn.RNN(cell) >> nn.Select(1) >> nn.Select(0) >> nn.Linear(2)
    trainer = lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=lm.optim.Adam())
    with plans_made() as made:
        for batch, time in shuffled([*SHAPES, (64, 500), (2, 500)]):
            assert np.isfinite(trainer.step(sequences(batch, time), np.arange(batch) % 2))
    assert len(made) == 2


def from_onnx(module, x):
    axes = {"x": {0: "batch", 1: "time"}}
    return lm.load_onnx(from_pytorch(module, x, input_names=["x"], dynamic_axes=axes))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("convert", [from_onnx, lambda m, x: lm.from_torch(m, torch.tensor(x))])
def test_imported_layers(convert, kind):
    module = kind(3, 5, 2, bidirectional=True, batch_first=True).eval()
    layer = convert(module, normal(2, 4, 3))
    with plans_made() as made, torch.no_grad():
        for shape in shuffled(SHAPES):
            x = normal(*shape, 3)
            assert_close(layer(x)[0], module(torch.tensor(x))[0].numpy())
    assert len(made) <= 2  # the import's own check may have made one


def test_a_changing_number_keeps_the_plan_of_a_recurrence():
    scale = [1.0]
    model, x = (nn.RNN(nn.GRUCell(5)) >> nn.Select(0)).map(lambda y: y * scale[0]), normal(3, 4, 3)
    first, scale[0] = model(x), 2.0
    model(x)
    with plans_made() as made:
        for scale[0] in 3.0, 4.0:
            assert_close(model(x), first * scale[0])
    assert not made
