"""Calling, streaming, replaying and pickling recurrent layers, and their errors."""

import copy
import pickle

import numpy as np
import pytest
import torch

import lamina as lm
from lamina import nn, tables
from nn.comparison import assert_close, normal, randomized

from .reference import LENGTHS, below, padded, random_like

X = padded(LENGTHS, 4, 3)
INFERENCE, TRAINING = lm.Mode.INFERENCE, lm.Mode.TRAINING


def stack():
    dropped = nn.DropoutWrapper(nn.GRUCell(5), output_p=0.5)
    return nn.StackedCell([nn.LSTMCell(5), nn.ResidualWrapper(dropped)])


def test_each_sequence_is_treated_as_if_alone():
    rnn = randomized(nn.Bidirectional(nn.LSTMCell(5), nn.GRUCell(2)), X)
    cotangents = random_like(rnn(X, LENGTHS), 1)
    cotangents[0][np.isnan(X[..., 0])] = np.nan
    (y, states), (dx, _), grads = lm.forward_backward(rnn, (X, LENGTHS), cotangents)
    for row, length in enumerate(LENGTHS):
        steps = np.s_[row : row + 1, :length]
        ends = tables.map_leaves(lambda x, rows=steps[0]: x[rows], (states, cotangents[1]))
        *alone, share = lm.forward_backward(rnn, X[steps], (cotangents[0][steps], ends[1]))
        assert_close(alone, ((y[steps], ends[0]), dx[steps]))
        assert not y[row, length:].any() and not dx[row, length:].any()
        lm.utils.recursive_add(grads, share, -1)
    assert_close(grads, tables.map_leaves(np.zeros_like, grads))


def test_the_ways_to_pass_arguments():
    rnn, x = nn.RNN(nn.LSTMCell(5)), normal(2, 3, 4)
    expected, zeros = rnn(x), rnn.cell.initial_state(2)
    assert_close(rnn(x, [3, 3]), expected)
    assert_close(rnn(x, [3.0, 3.0], list(zeros)), expected)
    assert_close(rnn(x, None, [np.int32(zeros[0]).tolist(), zeros[1]]), expected)
    assert_close(rnn(state=zeros, x=x), expected)
    assert_close(rnn(x=np.asfortranarray(x), lengths=np.uint8([3, 3])), expected)
    assert_close(rnn.predict((x, [3, 3]), batch_size=1), expected)
    assert_close(rnn(x > 0), rnn(np.float32(x > 0)))


def test_a_sequence_can_be_run_in_pieces():
    rnn = nn.RNN(stack())
    head, state = rnn(X[:, :1], LENGTHS.clip(max=1))
    tail, state = rnn(X[:, 1:], (LENGTHS - 1).clip(0), state)
    assert_close((np.concatenate([head, tail], 1), state), rnn(X, LENGTHS))


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((0, 4), None), ((0, 4), []), ((2, 0), None), ((2, 0), [0, 0]), ((2, 4), [0, 0])],
)
def test_nothing_to_do(shape, lengths):
    rnn, x = nn.RNN(nn.LSTMCell(5)), np.full((*shape, 3), np.nan)
    state, cotangent = (random_like(rnn.cell.initial_state(len(x)), seed) for seed in (1, 3))
    lengths = None if lengths is None else np.array(lengths)
    result, gradients, grads = lm.forward_backward(
        rnn, (x, lengths, state), (np.ones((*shape, 5)), cotangent)
    )
    assert_close(result, (np.zeros((*shape, 5)), state))
    assert_close(gradients[::2], (np.zeros(x.shape), cotangent))
    assert_close(grads, tables.map_leaves(np.zeros_like, rnn.state_dict()))
    assert rnn(x, None if lengths is None else lengths.tolist())[0].shape == (*shape, 5)


def test_lengths_are_data_and_leave_nothing_behind():
    rnn = nn.Bidirectional(stack(), stack())
    cotangents = random_like(rnn(X, LENGTHS), 1)
    lm.forward_backward(rnn, (X, np.full(5, 4)), cotangents, INFERENCE)  # NaN all over its memory
    actual, expected = (
        lm.forward_backward(rnn, (X, LENGTHS), cotangents, INFERENCE, backend)
        for backend in ("cpu", "numpy")
    )
    assert_close(actual, expected)


def test_ten_thousand_steps():
    rnn, x = nn.RNN(nn.GRUCell(4)), normal(2, 10_000, 3)
    theirs, state = torch.nn.GRU(3, 4, batch_first=True), rnn.build(x).state_dict()
    theirs.load_state_dict({f"{k}_l0": torch.tensor(v) for k, v in below(state, "cell").items()})
    with torch.no_grad():
        assert_close(rnn(x)[0], theirs(torch.tensor(x))[0].numpy())


def test_streaming_follows_the_live_weights():
    cell, x = stack(), normal(2, 6, 3)
    step, rnn = cell.create_cell(INFERENCE, (2, 3)), nn.RNN(cell)
    assert len(cell.state_dict()) == 8

    def streamed():
        state, outputs = cell.initial_state(2), []
        for t in range(6):
            y, state = step(x[:, t], state)
            outputs.append(y)
        return np.stack(outputs, 1), state

    before = streamed()
    assert_close(before, rnn(x))
    trainer = lm.Trainer(rnn >> nn.Select(0), loss=lm.losses.mse, optimizer=lm.optim.SGD(1.0))
    trainer.step(x, np.ones((2, 6, 5)))
    assert not np.allclose(streamed()[0], before[0])
    assert_close(streamed(), rnn(x))
    randomized(rnn, x).cell.cells[0].forget_bias = 2.0
    assert_close(streamed(), rnn(x))


def test_streaming_keeps_its_mode():
    cell = nn.DropoutWrapper(nn.RNNCell(99), output_p=0.5)
    for mode in lm.Mode:
        y, _ = cell.create_cell(mode, (1, 3))(normal(1, 3), cell.initial_state(1))
        assert y.all() != mode.is_training


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_a_graph_replays_at_other_shapes_and_modes(batch):
    rnn = nn.Bidirectional(stack(), nn.GRUCell(2, reset_after=False))
    replay = nn.GraphLayer(lm.trace(rnn, (X[:batch], LENGTHS[:batch])))
    assert replay.state_dict().keys() == rnn.state_dict().keys()
    for layer in (replay, pickle.loads(pickle.dumps(replay))):
        for given in ((padded([7, 3], 7, 3), [7, 3]), (X[:1], [2])):
            cotangents, results = random_like(rnn(given), 1), []
            for each in (layer, rnn):
                lm.seed(2)
                results.append(lm.forward_backward(each, given, cotangents))
            assert_close(*results)


def test_pickles_and_copies():
    rnn = nn.Bidirectional(stack(), nn.RNNCell(2, activation=lm.ops.relu))
    expected = rnn(X, LENGTHS)
    twins = pickle.loads(pickle.dumps(rnn)), copy.deepcopy(rnn)
    randomized(rnn, X)
    for twin in twins:
        assert_close(twin(X, LENGTHS), expected)
    step = pickle.loads(pickle.dumps(twins[0].bw_cell.create_cell(INFERENCE, (5, 3))))
    assert_close(step(X[3:4, 0], np.zeros((1, 2)))[0], expected[1][1][3:4])


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("length", [3, -1, 1.5, np.nan, -(2**62), 2**40])
def test_a_bad_length_names_its_row(length, backend):
    rnn = nn.Bidirectional(nn.LSTMCell(5), nn.LSTMCell(5))
    with pytest.raises(lm.LaminaError, match="of row 1 is not a whole number from 0 to 2"):
        rnn(normal(2, 2, 3), [1, length], backend=backend)


def test_a_bad_length_leaves_the_model_as_it_was():
    model = (nn.RNN(nn.GRUCell(2)) >> nn.Select(1)).build(X)
    before = model.state_dict()
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.Adam())
    with pytest.raises(lm.LaminaError, match="row 4"):
        trainer.step((X, [2, 4, 0, 1, 5]), np.ones((5, 2)))
    np.testing.assert_equal(model.state_dict(), before)


def lstm(*given, **named):
    return nn.RNN(nn.LSTMCell(2))(*given, **named)


def altered(function):
    return nn.RNN(nn.GRUCell(2).map(lambda pair: function(*pair)))(X)


class Starting(nn.Cell):
    def __init__(self, state):
        self.state = state

    def initial_state(self, batch):
        return self.state

    def forward(self, pair):
        return pair[0], pair[1] + 0.5


H = np.zeros((5, 2))
ERRORS = [
    (lambda: lstm(X, [1, 2]), r"lengths of shape \(5,\), but got shape \(2,\)"),
    (lambda: lstm(X, LENGTHS[:, None]), r"got shape \(5, 1\)"),
    (lambda: lstm(X, LENGTHS > 0), "booleans"),
    (lambda: lstm(X, (H, H)), r"\(x, None, state\)"),
    (lambda: lstm(X, None, H), r"shapes \(\(5, 2\), \(5, 2\)\)"),
    (lambda: lstm(X, None, (H, H[:1])), r"shapes \(\(5, 2\), \(5, 2\)\)"),
    (lambda: lstm(x=X, length=LENGTHS), "lengths"),
    (lambda: lstm(X[0]), r"\[batch, features\]"),
    (lambda: lstm(X[0, 0]), r"\[batch, time\]"),
    (lambda: lstm(None, LENGTHS), r"\[batch, time\]"),
    (lambda: nn.RNN(nn.GRUCell(2)).build(X)(X[..., :2]), "built for other inputs"),
    (lambda: nn.LSTMCell(2)(X), "nn.RNN runs a cell"),
    (lambda: nn.Bidirectional(nn.GRUCell(2), nn.GRUCell(2))(X, None, H), "backward state"),
    (lambda: nn.RNN(nn.Linear(2)), "expected an nn.Cell"),
    (lambda: nn.RNN(nn.LSTMCell), "expected a layer"),
    (lambda: nn.RNN(nn.Cell())(X), "initial_state"),
    (lambda: nn.RNN(Starting(np.zeros(3)))(X), "a row for each of 5"),
    (lambda: nn.RNN(Starting(0.0))(X), "a row for each of 5"),
    (lambda: nn.RNN(Starting(np.zeros(5, int)))(X), "cannot hold"),
    (lambda: altered(lambda y, h: y), r"\(output, state\)"),
    (lambda: altered(lambda y, h: (y, h[:, :1])), "a state like"),
    (lambda: altered(lambda y, h: (y.sum(), h)), "the batch"),
    (lambda: nn.StackedCell([]), "one or more"),
    (lambda: nn.StackedCell(nn.GRUCell(2)), "a list"),
    (lambda: nn.LSTMCell(0), "units"),
    (lambda: nn.LSTMCell(2, cell_clip=-1), "None for no clipping"),
    (lambda: nn.LSTMCell(2, projection_clip=1), "needs a projection"),
    (lambda: nn.RNNCell(2, activation="relu"), "function"),
    (lambda: nn.DropoutWrapper(nn.GRUCell(2), input_p=1.5), "probability"),
    (lambda: nn.ResidualWrapper(nn.GRUCell(2), "add"), "function"),
    (lambda: nn.GRUCell(2).create_cell("inference", (1, 2)), "lm.Mode"),
    (lambda: nn.GRUCell(2).create_cell(INFERENCE, (None, 2)), "input_shape"),
]


@pytest.mark.parametrize(("call", "message"), ERRORS)
def test_errors(call, message):
    with pytest.raises(lm.LaminaError, match=message):
        call()
