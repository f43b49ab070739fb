import numpy as np
import pytest
from fuzz.settings import on_threads
from nn.comparison import normal

from backends.kernels.reference import check_both_passes, methods
from lamina import nn


def stack():
    return nn.StackedCell([nn.GRUCell(70), nn.LSTMCell(33), nn.ResidualWrapper(nn.RNNCell(33))])


MODELS = {
    "stack": lambda: nn.RNN(stack()),
    "both directions": lambda: nn.Bidirectional(nn.LSTMCell(40), nn.GRUCell(24)),
    "two stacks": lambda: nn.Bidirectional(stack(), stack()),
}


@pytest.mark.parametrize("lengths", [None, [41], [7, 0, 41, 19]])
@pytest.mark.parametrize("name", MODELS)
def test_small_loops_run_side_by_side(name, lengths):
    x = normal(len(lengths or [0]), 41, 9)
    model, given = MODELS[name](), (x, np.array(lengths)) if lengths else x
    assert "side by side" in methods(model, given)
    check_both_passes(model, given)


def test_the_bits_do_not_depend_on_the_threads():
    model, x, results = MODELS["two stacks"](), normal(2, 300, 9), []
    for threads in (1, 2, 5):
        with on_threads(threads):
            results += [model(x) for _ in range(5)]
    np.testing.assert_equal(results[1:], results[:-1])


def test_python_in_a_loop_over_parameters_runs_at_every_call():
    factor = [1.0]

    class Scaled(nn.Layer):
        def __init__(self):
            super().__init__()
            self.scale = nn.NumpyLayer(lambda a: a * factor[0])
            self.rnn = nn.RNN(nn.RNNCell(3, activation=lambda a: self.scale(a)))

        def forward(self, x):
            return np.tanh(self.rnn(self.get_parameter("queries", (2, 4, 3)))[0]) + x

    model, x = Scaled(), normal(2, 4, 3)
    before, factor[0] = model(x), 2.0
    assert (model(x) != before).any()
    np.testing.assert_allclose(model(x), model(x, backend="numpy"), atol=1e-5)
