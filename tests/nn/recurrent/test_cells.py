"""The built-in cells and wrappers, against PyTorch's packed RNNs and against their formulas."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import lamina as lm
from lamina import nn, tables
from nn.comparison import assert_close, assert_values, normal, randomized

from .reference import LENGTHS, below, check, check_cell, gru, lstm, padded, random_like, zipped

KINDS = {
    "LSTM": (lambda: nn.LSTMCell(5), torch.nn.LSTM, {}),
    "GRU": (lambda: nn.GRUCell(5), torch.nn.GRU, {}),
    "RNN": (lambda: nn.RNNCell(5), torch.nn.RNN, {}),
    "projected": (lambda: nn.LSTMCell(5, projection=2), torch.nn.LSTM, {"proj_size": 2}),
    "unbiased LSTM": (lambda: nn.LSTMCell(5, bias=False), torch.nn.LSTM, {"bias": False}),
    "unbiased GRU": (lambda: nn.GRUCell(5, bias=False), torch.nn.GRU, {"bias": False}),
    "ReLU": (lambda: nn.RNNCell(5, activation=lm.ops.relu), torch.nn.RNN, {"nonlinearity": "relu"}),
}
X = padded(LENGTHS, 4, 3)


class Deep(nn.Layer):
    """PyTorch's stacked bidirectional network: each level sees both directions of the last."""

    def __init__(self, make, time_major):
        super().__init__()
        self.levels = [nn.Bidirectional(make(), make(), time_major=time_major) for _ in range(2)]

    def forward(self, given):
        x, lengths, states = given
        x, first = self.levels[0](x, lengths, states[:2])
        x, second = self.levels[1](x, lengths, states[2:])
        return x, [*first, *second]


def packed(module, prefixes):
    """`module` with our arguments and results. `prefixes` are our keys for each of its cells."""

    def function(held, x, lengths, states):
        weights = {
            key + suffix: value
            for suffix, prefix in prefixes.items()
            for key, value in below(held, prefix).items()
        }
        first, time = module.batch_first, x.shape[int(module.batch_first)]
        if lengths is not None:
            x = pack_padded_sequence(x, lengths, first, enforce_sorted=False)
        start = zipped(lambda *parts: torch.stack(parts), *states)
        y, end = torch.func.functional_call(module, weights, (x, start), strict=True)
        if lengths is not None:
            y, _ = pad_packed_sequence(y, first, total_length=time)
        return y, [tables.map_leaves(operator.itemgetter(at), end) for at in range(len(states))]

    return function


def check_packed(kind, lengths, time, bidirectional, time_major=False, **options):
    make, module, extras = KINDS[kind]
    module = module(3, 5, 2, batch_first=not time_major, bidirectional=bidirectional, **extras)
    if bidirectional:
        layer, sides = Deep(make, time_major), {"": "fw", "_reverse": "bw"}
        prefixes = {f"_l{n}{s}": f"levels.{n}.{sides[s]}_cell" for n in (0, 1) for s in sides}
    else:
        layer = nn.RNN(nn.StackedCell([make(), make()]), time_major=time_major)
        prefixes = {f"_l{n}": f"cell.cells.{n}" for n in (0, 1)}
    x = normal(3, time, 3) if lengths is None else padded(lengths, time, 3)
    states = random_like([make().initial_state(len(x))] * len(prefixes), 10)
    given = x.swapaxes(0, 1) if time_major else x, lengths, states
    check(layer, packed(module.double(), prefixes), given, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_packed_sequences(kind, bidirectional):
    check_packed(kind, np.array([2, 5, 1, 5, 3]), 6, bidirectional)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("lengths", "time", "options"),
    [
        (np.array([2, 4, 1]), 4, {"time_major": True}),
        (None, 4, {"time_major": True}),
        (None, 4, {}),
        (np.array([3]), 4, {}),
        (np.array([1, 1]), 1, {}),
        (np.random.default_rng(0).integers(1, 12, 43), 11, {}),
        (np.array([2, 4, 1]), 4, {"backend": "numpy"}),
    ],
    ids=["time first", "time first, full", "full", "one row", "one step", "many rows", "numpy"],
)
def test_layouts_and_sizes(kind, lengths, time, options):
    check_packed(kind, lengths, time, True, **options)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "projected"])
def test_parameters_start_as_in_pytorch(kind):
    make, module, extras = KINDS[kind]
    state = below(nn.RNN(make()).build(X).state_dict(), "cell")
    theirs = {key[:-3]: value.shape for key, value in module(3, 5, **extras).state_dict().items()}
    assert {key: value.shape for key, value in state.items()} == theirs
    peaks = [abs(value).max() * 5**0.5 for value in state.values()]
    assert min(peaks) > 0.2 and 0.9 < max(peaks) <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"forget_bias": 1.0},
        {"peepholes": True},
        {"cell_clip": 0.3},
        {"projection": 2, "projection_clip": 0.1},
        {"forget_bias": 1, "peepholes": True, "cell_clip": 0.5, "projection": 7},
    ],
    ids="+".join,
)
def test_tensorflows_lstm(options):
    check_cell(nn.LSTMCell(5, **options), lambda *given: lstm(*given, **options), X)


def test_other_activations():
    cell = nn.LSTMCell(5, activation=np.sin)
    check_cell(cell, lambda *given: lstm(*given, activation=torch.sin), X)


@pytest.mark.parametrize("bias", [True, False])
def test_gru_with_the_reset_before_the_product(bias):
    def step(p, x, h):
        (x_r, x_z, x_n) = F.linear(x, p["weight_ih"], p.get("bias_ih")).chunk(3, 1)
        (w_r, w_z, w_n), (b_r, b_z, b_n) = p["weight_hh"].chunk(3), [0, 0, 0]
        if bias:
            b_r, b_z, b_n = p["bias_hh"].chunk(3)
        r, z = torch.sigmoid(x_r + h @ w_r.T + b_r), torch.sigmoid(x_z + h @ w_z.T + b_z)
        h = z * h + (1 - z) * torch.sin(x_n + (r * h) @ w_n.T + b_n)
        return h, h

    check_cell(nn.GRUCell(5, reset_after=False, bias=bias, activation=np.sin), step, X)


@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.2311), (False, 0.3808)])
def test_the_two_grus_differ(reset_after, expected):
    rnn = nn.RNN(nn.GRUCell(1, reset_after=reset_after, weight_init=0, bias_init=0))
    rnn.build(np.zeros((1, 1, 1))).load_state_dict({"cell.bias_hh": [0, 0, 1]}, strict=False)
    assert_values(rnn(np.zeros((1, 1, 1)))[0], [expected])


@pytest.mark.parametrize(
    ("units", "ours", "theirs"),
    [
        (3, operator.add, operator.add),
        (4, nn.Join(-1), lambda x, y: torch.cat([x, y], 1)),
        (4, lambda x, y: x[:, :1] * y, lambda x, y: x[:, :1] * y),
    ],
    ids=["added", "joined", "own"],
)
def test_residuals(units, ours, theirs):
    def step(p, x, states):
        y, first = gru(below(p, "cells.0.cell"), x, states[0])
        y, second = lstm(below(p, "cells.1"), theirs(x, y), states[1])
        return y, [first, second]

    cell = nn.StackedCell([nn.ResidualWrapper(nn.GRUCell(units), ours), nn.LSTMCell(5)])
    check_cell(cell, step, X)


@pytest.mark.parametrize("width", [3, 1])
def test_a_residual_never_broadcasts(width):
    x = normal(2, 3, width)
    for addition in (operator.add, np.add, nn.Add()):
        with pytest.raises(lm.LaminaError, match=f"width {width} .* width 4"):
            nn.RNN(nn.ResidualWrapper(nn.LSTMCell(4), addition)).build(x)
    joined = nn.RNN(nn.ResidualWrapper(nn.LSTMCell(4), nn.Join(-1)))
    assert joined(x)[0].shape == (2, 3, width + 4)


def test_cells_in_a_chain_pass_on_output_and_state():
    def step(p, x, h):
        return gru(below(p, "1"), *gru(below(p, "0"), x, h))

    check_cell(nn.GRUCell(5) >> nn.GRUCell(5), step, X)


def test_cells_side_by_side_and_mapped():
    def merge(results):
        (y, h), (other_y, other_h) = results
        return y * other_y, (h + other_h) / 2

    def step(p, x, h):
        return merge([gru(below(p, f"layer.{index}"), x, h) for index in (0, 1)])

    check_cell((nn.GRUCell(5) + nn.GRUCell(5)).map(merge), step, X)


def test_layers_before_and_after_a_cell():
    def step(p, x, state):
        y, state = lstm(below(p, "1"), F.linear(x, **below(p, "0.0.1")), state)
        return F.linear(y, **below(p, "2.0.1")), state

    def on_first(layer):
        return (nn.Select(0) >> layer) + nn.Select(1)

    check_cell(on_first(nn.Linear(2)) >> nn.LSTMCell(5) >> on_first(nn.Linear(6)), step, X)


def test_one_cell_used_twice_sums_its_gradients():
    def step(p, x, states):
        y, first = gru(below(p, "cells.0"), x, states[0])
        y, second = gru(below(p, "cells.0"), y, states[1])
        return y, [first, second]

    check_cell(nn.StackedCell([nn.GRUCell(3)] * 2), step, X)


def test_frozen_and_regularised_cells():
    cell = nn.StackedCell([nn.GRUCell(5), nn.GRUCell(5, weight_regularizer=lm.L1L2(0, 2))])
    rnn = randomized(nn.RNN(cell), X).freeze("cell.cells.0")
    zeros = tables.map_leaves(np.zeros_like, rnn(X, LENGTHS))
    grads, state = lm.forward_backward(rnn, (X, LENGTHS), zeros)[2], rnn.state_dict()
    expected = {key: 2 * state[key] * ("weight" in key) for key in state if "cells.1" in key}
    assert_close(grads, expected)
