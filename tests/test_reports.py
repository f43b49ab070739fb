"""`lm.explain` and `lm.profile`. Kernel names and durations are the compiler's business."""

import numpy as np
import pytest

import lamina as lm
from lamina import nn

pytestmark = pytest.mark.every_target

ROWS = np.random.default_rng(0).standard_normal((5, 32), np.float32)
REPORTS = pytest.mark.parametrize("report", [lm.explain, lm.profile])


def perceptron():
    return nn.Linear(16) >> nn.ReLU() >> nn.Linear(3, name="head")


def flops(report):
    return sum(kernel.flops for kernel in report.kernels)


def test_explain_shows_what_is_fused():
    model = perceptron()
    explanation = lm.explain(model, ROWS)
    groups = [{origin.layer for origin in kernel.origins} for kernel in explanation.kernels]
    assert {model[0], model[1]} in groups
    lines = repr(explanation).splitlines()
    assert len(lines) == len(groups) + 1
    assert "'head'" in lines[-2] and lines[-1].startswith(f"{len(groups)} kernels; parameters")


def test_explain_counts_arithmetic_and_memory():
    model = perceptron()
    small, large = lm.explain(model, ROWS), lm.explain(model, np.ones((5000, 32)))
    assert flops(small) == 2 * 5 * (32 * 16 + 16 * 3)
    assert flops(lm.explain(model, ROWS, backward=True)) == 3 * flops(small)
    assert small.parameter_bytes == sum(array.nbytes for array in model.state_dict().values())
    assert large.parameter_bytes == small.parameter_bytes
    assert large.arena_bytes >= small.arena_bytes > 0


def test_a_loop_is_listed_once_and_counted_at_every_step():
    model = nn.RNN(nn.LSTMCell(8))
    short, long = (lm.explain(model, np.ones((3, time, 4))) for time in (10, 1000))
    assert len(short.kernels) == len(long.kernels)
    assert flops(long) == 2 * 3 * 1000 * (4 + 8) * 32


@pytest.mark.parametrize("backward", [False, True])
def test_profile_shares_the_kernels_time_among_layers(backward):
    model = perceptron()
    profile = lm.profile(model, ROWS, backward, repeats=3)
    assert [layer for layer, _, _ in profile.times] == [model, *model.layers]
    for layer, forward_ns, backward_ns in profile.times[1:]:
        assert forward_ns > 0 and (backward_ns > 0) == backward, layer
    total = sum(kernel.nanoseconds for kernel in profile.kernels)
    shared = sum(lm.utils.calculate_fwd_bwd_time(profile.times))
    assert 0 <= total - shared < 4 * len(profile.kernels)  # shares are rounded down
    explained = lm.explain(model, ROWS, backward).kernels
    assert [k.description for k in profile.kernels] == [k.description for k in explained]
    assert repr(profile).endswith(f"{total / 1e3:.1f} in all")


def test_a_shared_layer_is_listed_once():
    shared = nn.Linear(32)
    model = shared >> nn.Tanh() >> shared
    assert [layer for layer, _, _ in lm.profile(model, ROWS).times] == [model, shared, model[1]]


@REPORTS
def test_the_model_and_the_seed_are_left_alone(report):
    model = (nn.Linear(4) >> nn.BatchNorm() >> nn.Dropout(0.5)).build(ROWS)
    before = model.state_dict()
    lm.seed(1)
    expected = model(ROWS, mode=lm.Mode.TRAINING)
    lm.seed(1)
    report(model, ROWS, backward=True)
    np.testing.assert_array_equal(model(ROWS, mode=lm.Mode.TRAINING), expected)
    np.testing.assert_equal(model.state_dict(), before)


def test_only_profile_runs_the_model():
    calls = []
    model = nn.NumpyLayer(lambda x: calls.append(x) or x)
    for report, runs in ((lm.explain, False), (lm.profile, True)):
        assert "Python" in repr(report(model, ROWS))
        assert any(np.array_equal(x, ROWS) for x in calls) == runs


@REPORTS
def test_tables_lists_and_empty_batches(report):
    sequences = {"x": np.ones((2, 3, 4)), "lengths": [3, 1]}
    assert report(nn.RNN(nn.GRUCell(4)), sequences, backward=True).kernels
    assert flops(report(perceptron(), ROWS[:0])) == 0


@REPORTS
def test_names_stay_text(report):
    assert "\x1b" not in repr(report(nn.Linear(2, name="a\x1b[31m"), ROWS))


def test_errors():
    for report in (lm.explain, lm.profile):
        with pytest.raises(lm.LaminaError, match="expected a layer"):
            report(np.tanh, ROWS)
    with pytest.raises(lm.LaminaError, match="repeats"):
        lm.profile(perceptron(), ROWS, repeats=0)
    with pytest.raises(lm.LaminaError, match="index 7"):
        lm.profile(nn.Embedding(4, 2), [1, 7])
