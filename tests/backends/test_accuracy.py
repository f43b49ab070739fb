"""What the fast paths must not cost: outliers stay local, and functions are good to a few ulp."""

import numpy as np
import pytest
import torch
from fuzz import settings
from fuzz.trial import TOLERANCE, distance

import lamina as lm
from lamina import nn, ops

from .plans import calls, normal, traced

OUTLIERS = [1e2, 3e2, 1e3, 1e4, 1e6, 1e8, 1e19, 1e20, -1e38, np.inf, np.nan]


def convolution(channels, size, side):
    layer, x = (
        nn.Conv2d(channels, size, padding="same", bias=False),
        normal(2, channels, side, side),
    )
    assert any("Winograd" in description for description, _ in calls(layer, x))
    return layer, x, torch.tensor(layer.state_dict()["weight"], dtype=torch.float64)


@pytest.mark.parametrize(
    ("target", "channels", "size", "side"),
    [("avx2", 32, 3, 18), ("avx512", 48, 5, 13), ("neon", 260, 3, 9)],
)
def test_winograd_keeps_an_outlier_within_its_windows(target, channels, size, side):
    with settings.environment(target, checking=False):
        layer, clean, weight = convolution(channels, size, side)
        for number, outlier in enumerate(OUTLIERS * 3):
            x, (row, column) = clean.copy(), (number * 5 % side, number * 7 % side)
            x[1, slice(None) if number % 2 else number % channels, row, column] = outlier
            expected = torch.conv2d(torch.tensor(x).double(), weight, padding="same").numpy()
            rows, columns = (abs(np.arange(side) - at) <= size // 2 for at in (row, column))
            reached, found = rows[:, None] & columns, layer(x)
            assert distance(found[..., ~reached], expected[..., ~reached]) < TOLERANCE, outlier
            if not abs(outlier) > 1e30 or np.isinf(outlier):  # float32 itself may overflow
                assert distance(found, expected) < TOLERANCE, outlier


@pytest.mark.parametrize(
    ("target", "size", "stride"), [("avx512", 7, 2), ("avx2", 5, 2), ("neon", 11, 4)]
)
def test_strided_winograd_keeps_an_outlier_within_its_windows(target, size, stride):
    layer, clean = nn.Conv2d(64, size, stride=stride, padding=2, bias=False), normal(1, 4, 80, 83)
    with settings.environment(target, checking=False):
        assert any("Winograd" in description for description, _ in calls(layer, clean))
        weight = torch.tensor(layer.state_dict()["weight"], dtype=torch.float64)
        for number, outlier in enumerate(OUTLIERS * 6):
            x = clean.copy()
            x[0, number % 4, number * 5 % 80, number * 7 % 83] = outlier
            expected, reached = (
                torch.conv2d(torch.tensor(images).double(), taps, None, stride, 2).numpy()
                for images, taps in ((x, weight), (x != clean, abs(weight)))
            )
            assert distance(layer(x)[reached == 0], expected[reached == 0]) < TOLERANCE, outlier


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_winograd_keeps_a_non_finite_cotangent_within_its_windows(special):
    with settings.environment("avx2", checking=False):
        layer, x, weight = convolution(32, 3, 18)
        cotangent = normal(*x.shape, seed=1)
        cotangent[0, 5, 7, 8] = special
        _, found, _ = lm.forward_backward(layer, x, cotangent)
    expected = torch.conv_transpose2d(torch.tensor(cotangent).double(), weight, padding=1)
    assert distance(found, expected.numpy()) < TOLERANCE


def gradients(layer, x, cotangent):
    """Ours and PyTorch's in float64, towards the input and towards the weights."""
    _, grad_input, grads = lm.forward_backward(layer, x, cotangent)
    given = [torch.tensor(a).double().requires_grad_() for a in (x, layer.state_dict()["weight"])]
    torch.conv2d(*given, padding="same").backward(torch.tensor(cotangent).double())
    return (grad_input, given[0].grad.numpy()), (grads["weight"], given[1].grad.numpy())


@pytest.mark.parametrize("density", [1, 0.3, 0.002])
@pytest.mark.parametrize(
    ("target", "channels", "size", "side"),
    [("avx2", 32, 3, 17), ("avx512", 48, 5, 13), ("neon", 260, 3, 9)],
)
def test_winograd_keeps_a_huge_cotangent_to_itself(target, channels, size, side, density):
    with settings.environment(target, checking=False):
        layer, x, _ = convolution(channels, size, side)
        assert sum("Winograd" in text for text, _ in calls(layer, x, True, prepared=False)) >= 3
        x = np.maximum(x, 0)
        clean = normal(*x.shape, seed=1) * (np.random.default_rng(2).random(x.shape) < density)
        for number, outlier in enumerate([1e3, 1e4, 1e6, -1e8, 1e19, 1e30] * 2, 1):
            cotangent, row, column = clean.copy(), -number * 5 % side, -number * 5**number % side
            cotangent[number % 2, number, row, column : column + 1 + number // 7] = outlier
            pairs = zip(gradients(layer, x, cotangent), gradients(layer, x, clean), strict=True)
            for (found, expected), (_, usual) in pairs:
                reached = abs(expected - usual) > 1e-9
                assert distance(found[~reached], expected[~reached]) < TOLERANCE, outlier
                assert distance(found, expected) < TOLERANCE, outlier


def test_winograd_gives_zeros_where_a_window_holds_nothing_else():
    with settings.environment("avx2", checking=False):
        layer, x, weight = convolution(32, 3, 18)
        x *= np.random.default_rng(0).random((2, 1, 18, 18)) < 0.1
        x[1, :, ::4, ::5] *= 1e-25  # whose squares underflow
        expected = torch.conv2d(torch.tensor(x).double(), weight, padding="same").numpy()
        np.testing.assert_array_equal(layer(x) == 0, expected == 0)


def test_paired_products_keep_an_outlier_within_its_row():
    layer, x = nn.Linear(515, bias=False), normal(301, 517)
    x[range(len(OUTLIERS)), range(len(OUTLIERS))] = OUTLIERS
    with settings.environment("avx512-amd", checking=False):
        found = layer(x)
    expected = x.astype(np.float64) @ layer.state_dict()["weight"].T
    assert max(map(distance, found, expected)) < TOLERANCE


FUNCTIONS = {
    "exp": (np.exp, torch.exp, 2),
    "expm1": (np.expm1, torch.expm1, 3),
    "log": (np.log, torch.log, 3),
    "log1p": (np.log1p, torch.log1p, 3),
    "tanh": (np.tanh, torch.tanh, 4),
    "sigmoid": (ops.sigmoid, torch.sigmoid, 4),
    "erf": (ops.erf, torch.erf, 4),
}
"""Ours, PyTorch's, and the most units in the last place that lie between them."""
SMALLEST = np.finfo(np.float32).smallest_normal


@pytest.mark.parametrize("target", ["sse", "avx2", "avx512"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_good_to_a_few_ulp(name, target):
    ours, theirs, bound = FUNCTIONS[name]
    x = np.arange(0, 2**32, 8191, np.int64).astype(np.uint32).view(np.float32)  # all magnitudes
    dense = np.linspace(-10, 10, 200_001), np.linspace(-105, 90, 50_001)
    with np.errstate(all="ignore"):
        x = np.concatenate([x[abs(x) >= SMALLEST], *dense, [0, 1, -1, np.inf, -np.inf, np.nan]])
        x = x.astype(np.float32)
        with settings.environment(target):
            found = traced(ours)(x)
        exact = theirs(torch.tensor(x).double()).numpy()
        rounded = exact.astype(np.float32)
        ordinary = np.isfinite(rounded) & (abs(rounded) >= 2 * SMALLEST)  # denormals are flushed
        errors = abs(found - exact)[ordinary] / np.spacing(abs(rounded[ordinary]))
    assert errors.max() <= bound
    np.testing.assert_allclose(found[~ordinary], rounded[~ordinary], atol=2 * SMALLEST)
