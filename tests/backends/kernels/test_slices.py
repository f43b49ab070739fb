"""Chains that run slice by slice, and loops that run band by band."""

import numpy as np
import pytest
from fuzz import settings
from nn.comparison import normal

import lamina as lm
from backends.kernels.reference import assert_near, check_both_passes, methods, widened
from lamina import nn


def features():
    first = nn.Conv2d(24, 3, padding=1) >> nn.ReLU() >> nn.MaxPool(2)
    return (
        first >> nn.Residual(nn.Conv2d(24, 3, padding=1, groups=24)) >> nn.Conv2d(33, 3, stride=2)
    )


LOOPS = {
    "stack": lambda: nn.RNN(nn.StackedCell([nn.GRUCell(70), nn.LSTMCell(33)])),
    "both directions": lambda: nn.Bidirectional(nn.LSTMCell(40), nn.GRUCell(24)),
}


def on_many_machines(make, x):
    """The results with and without guard pages, on several numbers of threads and of cores."""
    for threads, checking in ((1, True), (2, False), (5, False)):
        lm.seed(0)
        with (
            settings.environment("avx2", checking),
            settings.on_threads(threads),
            settings.on_cores(threads),
        ):
            yield make()(x)


def test_chains_run_in_slices():
    model, x = features(), normal(96, 3, 18, 17)
    assert "slices" in methods(model, x)
    assert_near(model(x), model(widened(x), backend="numpy"))
    first, *others = on_many_machines(features, x)
    np.testing.assert_equal(others, [first] * len(others))


def test_sliced_weights_follow_their_parameters():
    model, x = features(), normal(96, 3, 18, 17)
    before = model(x)
    model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()})
    assert (model(x) != before).any()
    assert_near(model(x), model(widened(x), backend="numpy"))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_batches_run_in_bands(name, ragged):
    x, lengths = normal(27, 12, 9), np.arange(27) * 5 % 13 * (np.arange(27) % 2)
    model, given = LOOPS[name](), (x, lengths) if ragged else x
    assert "slices" in methods(model, given)
    check_both_passes(model, given)
    first, *others = on_many_machines(LOOPS[name], given)
    np.testing.assert_equal(others, [first] * len(others))
