"""Cells that users write, with other layers, noise and checks inside them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lamina as lm
from lamina import ir, nn
from nn.comparison import assert_close, normal

from .reference import LENGTHS, below, check, check_cell, gru, padded, unrolled

X = padded(LENGTHS, 4, 3)
TRAINING = lm.Mode.TRAINING


class Own(nn.Cell):
    """`h = step(x, h, *layers)`, where `h` has `shape` for each row."""

    def __init__(self, shape, step, *layers):
        super().__init__()
        self.shape, self.step, self.layers = shape, step, layers

    def initial_state(self, batch):
        return np.zeros((batch, *self.shape))

    def forward(self, pair):
        h = self.step(*pair, *self.layers)
        return h, h


def check_own(cell, step, x=X, **options):
    """`step(x, h, *parameters of each layer)` is the cell's in PyTorch."""

    def paired(p, x, h):
        h = step(x, h, *(below(p, f"layers.{index}") for index in range(len(cell.layers))))
        return h, h

    check_cell(cell, paired, x, **options)


def joined(x, h, layer):
    return np.tanh(layer(np.concatenate([x, h], axis=1)))


def part(p, index):
    return below(p, str(index))


def test_layer_norm():
    def step(x, h, p):
        return F.layer_norm(F.linear(torch.cat([x, h], 1), **part(p, 0)), [6], **part(p, 1)).tanh()

    check_own(Own([6], joined, nn.Linear(6) >> nn.LayerNorm()), step)


@pytest.mark.parametrize("mode", [TRAINING, lm.Mode.EVALUATION])
@pytest.mark.parametrize("lengths", [LENGTHS, None])
def test_batch_norm_advances_its_statistics_at_each_step(mode, lengths):
    def step(x, h, p):
        y = F.linear(torch.cat([x, h], 1), **part(p, 0))
        held = {key: v.detach() if "running" in key else v for key, v in part(p, 1).items()}
        return F.batch_norm(y, **held, training=mode.is_training).tanh()

    cell = Own([6], joined, nn.Linear(6) >> nn.BatchNorm())
    check_own(cell, step, np.nan_to_num(X), lengths=lengths, mode=mode, mixes_rows=True)


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions(groups):
    def step(x, h, p):
        return F.conv2d(torch.cat([x, h], 1), **p, padding=1, groups=groups).tanh()

    cell = Own([2, 5, 6], joined, nn.Conv2d(2, 3, padding=1, groups=groups))
    check_own(cell, step, padded(LENGTHS, 4, 4, 5, 6))


def test_pooling_and_transposed_convolutions():
    def step(x, h, p):
        pooled = F.max_pool2d(torch.cat([x, h], 1), 2)
        return F.avg_pool2d(F.conv_transpose2d(pooled, **part(p, 1), stride=2), 3, 1, 1).tanh()

    down, up = nn.MaxPool(2), nn.ConvTranspose2d(2, 2, stride=2)
    cell = Own([2, 4, 6], joined, down >> up >> nn.AvgPool(3, stride=1, padding=1))
    check_own(cell, step, padded(LENGTHS, 4, 1, 4, 6))


def test_an_embedding_checks_real_steps_only():
    ids = np.array([[1, 2, -1, -1], [0, 5, 5, 3], [9] * 4, [4, 9, 9, 9], [1, 1, 1, 2]])
    cell = Own([3], lambda x, h, table: np.tanh(table(x) + h), nn.Embedding(6, 3))
    check_own(cell, lambda x, h, p: (p["weight"][x] + h).tanh(), ids)
    with pytest.raises(lm.LaminaError, match=r"index 9 at \[3, 1\]"):
        nn.RNN(cell)(ids, [2, 4, 0, 2, 4])


def test_a_choice_fed_back_through_an_embedding():
    cell = Own([3], lambda x, h, table: table(h.argmax(axis=1)) + x, nn.Embedding(3, 3))
    check_own(cell, lambda x, h, p: p["weight"][h.argmax(1)] + x)


def test_python_inside_a_cell():
    sine = nn.NumpyLayer(np.sin, lambda x, dy: np.cos(x) * dy)
    cell = Own([4], joined, nn.Linear(4) >> sine)
    check_own(cell, lambda x, h, p: F.linear(torch.cat([x, h], 1), **part(p, 0)).sin().tanh())


@pytest.mark.parametrize("ragged", [False, True])
def test_an_rnn_inside_a_cell(ragged):
    inner = np.array([2, 1, 0, 2, 1]) if ragged else None

    def step(x, h, p):
        lengths = torch.tensor(inner) if ragged else None
        return unrolled(lambda *pair: gru(below(p, "cell"), *pair), x, lengths, h)[1]

    cell = Own([4], lambda x, h, rnn: rnn(x, inner, h)[1], nn.RNN(nn.GRUCell(4)))
    check_own(cell, step, padded(LENGTHS, 4, 2, 3), mixes_rows=True)


def test_recur_attends_to_tensors_from_outside():
    def attend(memory, x, h):
        h = (memory * (memory * (x + h)[:, None]).sum(axis=2, keepdims=True)).mean(axis=1) / 4
        return h, h

    def ours(given):
        x, lengths, memory = given
        return ir.recur(lambda *pair: attend(memory, *pair), x, memory[:, 0], lengths)

    def theirs(_, x, lengths, memory):
        return unrolled(lambda *pair: attend(memory, *pair), x, lengths, memory[:, 0], False, True)

    check(nn.Identity().map(ours), theirs, (X, LENGTHS, normal(5, 6, 3)))


class Learned(nn.GRUCell):
    def initial_state(self, batch):
        return np.broadcast_to(self.get_parameter("start", self.units), (batch, self.units))


def test_a_learned_initial_state():
    def function(held, x, lengths):
        p = below(held, "cell")
        return unrolled(lambda *pair: gru(p, *pair), x, lengths, p["start"].expand(len(x), -1))

    check(nn.RNN(Learned(4)), function, (X, LENGTHS))


class Counting(nn.Cell):
    def initial_state(self, batch):
        return {"count": np.arange(batch), "seen": [False] * batch, "sum": np.zeros(batch, int)}

    def forward(self, pair):
        (x, weight), state = pair
        total, seen = state["sum"] + x * weight, state["seen"] | (x == 3)
        return seen, {"sum": total, "seen": seen, "count": state["count"] + 1}


def test_tables_of_integers_and_booleans():
    ids = np.array([[1, 3, 1], [2, 2, 3]])
    outputs, state = nn.RNN(Counting())((ids, ids + 2**40), [3, 2])
    assert outputs.tolist() == [[False, True, True], [False, False, False]]
    assert {key: value.tolist() for key, value in state.items()} == {
        "count": [3, 3],
        "seen": [True, False],
        "sum": [5 * 2**40 + 11, 4 * 2**40 + 8],
    }


NOISES = {
    "for each row": lambda x, h: lm.ops.random_normal(x.shape),
    "shared by rows": lambda x, h: x * lm.ops.random_normal(x.shape[1:]),
    "beside a mean": lambda x, h: lm.ops.random_normal(x.shape) + 0 * h.mean(),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_is_fresh_at_each_step_and_follows_the_seed(name):
    rnn, given = nn.RNN(Own([50], NOISES[name])), (np.ones((3, 40, 50)), [0, 40, 40])
    lm.seed(1)
    first, second = rnn(given)[0], rnn(given)[0]
    lm.seed(1)
    assert_close(rnn(given, backend="numpy")[0], first, 1e-4)
    assert len(np.unique(first[1], axis=0)) == 40 and not np.allclose(first, second)
    assert np.array_equal(first[1], first[2]) == (name == "shared by rows")
    assert abs(first[1].mean()) < 0.1 and abs(first[1].std() - 1) < 0.1


@pytest.mark.parametrize("option", ["input_p", "output_p", "state_p"])
def test_dropout_has_the_same_mask_in_both_passes(option):
    rnn = nn.RNN(nn.DropoutWrapper(Own([200], lambda x, h: x), **{option: 0.25}))
    given, ones = (np.ones((3, 6, 200)), [6, 2, 6]), np.ones((3, 200))
    (y, h), (gradient, _), _ = lm.forward_backward(rnn, given, (given[0], ones))
    through_state = np.zeros_like(y)
    through_state[[0, 1, 2], [5, 1, 5]] = h
    assert_close(gradient, y + through_state)
    for result, drops in ((y[[0, 2]], option != "state_p"), (h, option != "output_p")):
        assert_close(np.unique(result), np.float32([0, 4 / 3] if drops else [1]))
        assert abs(result.mean() - 1) < 0.08
        assert len(np.unique(result.reshape(-1, 200), axis=0)) == (result.size // 200) ** drops
    for mode in (lm.Mode.EVALUATION, lm.Mode.INFERENCE):
        assert (rnn(given, mode=mode)[0][0] == 1).all()


def test_dropout_spares_the_memory_of_an_lstm():
    rnn = nn.RNN(nn.DropoutWrapper(nn.StackedCell([nn.LSTMCell(9)] * 2), state_p=1))
    y, states = rnn(normal(2, 3, 9), mode=TRAINING)
    assert y.all() and all(c.all() and not h.any() for h, c in states)


def test_each_dropout_draws_its_own_mask():
    def dropping():
        return nn.DropoutWrapper(Own([400], lambda x, h: x), input_p=0.5, output_p=0.5)

    y, _ = nn.Bidirectional(dropping(), dropping())(np.ones((2, 3, 400)), mode=TRAINING)
    ahead, behind = np.split(y > 0, 2, axis=-1)
    assert abs(ahead.mean() - 1 / 4) < 0.04 and abs((ahead & behind).mean() - 1 / 16) < 0.03


def test_a_cell_can_pin_the_mode_of_its_child():
    cell = Own([99], lambda x, h, drop: drop(x, mode=TRAINING), nn.Dropout(0.5))
    assert not nn.RNN(cell)(np.ones((2, 3, 99)))[0].all()


def test_debugging_names_the_cell_and_ignores_the_padding():
    rnn, x = nn.RNN(Own([3], lambda x, h: np.log(x))), np.nan_to_num(X)
    with lm.debug():
        assert np.isfinite(rnn(abs(x), LENGTHS)[0]).all()
        with pytest.raises(lm.LaminaError, match=r"Own at 'cell'.*log"):
            rnn(x, LENGTHS)
