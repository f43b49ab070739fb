import numpy as np
import pytest
import torch

import lamina as lm
from lamina import nn

ORDINARY = [
    "x + y, 2 - x, x * v, y / positive, -x, +x, abs(x), x // 0.7, x % 0.7, 3 % positive",
    "np.square(y), np.reciprocal(positive), np.sign(y), np.fabs(y), np.deg2rad(y), np.degrees(y)",
    "y**0, y**1, y**3, y**-2, positive**0.5, positive**-0.5, y ** np.int64(2)",
    "positive**y, 2**y, positive**1.7, np.float_power(y, 2), np.cbrt(y)",
    "np.log2(positive), np.log10(positive), np.exp2(y)",
    "np.logaddexp(x, y), np.logaddexp(y, y), np.logaddexp2(y, 1)",
    "np.sinh(y), np.cosh(y), np.tan(unit)",
    "np.arctan(y), np.arcsin(unit), np.arccos(unit)",
    "np.arctan2(x, y), np.hypot(x, y), np.hypot(3, y)",
    "np.arcsinh(y), np.arccosh(1 + positive), np.arctanh(unit)",
    "np.trunc(3 * y), np.floor(y), np.ceil(y), np.round(3 * y), y.round(2), np.round(90 * y, -1)",
    "np.fmod(5 * y, unit), np.copysign(y, v), *np.divmod(y, positive)",
    "np.clip(x, -0.5, 0.5), x.clip(None, y), np.clip(x, y, None), x.clip(min=0), np.clip(0, y, 1)",
    "np.fmax(x, y), np.fmin(x, 0), np.heaviside(y, 0.5), np.nan_to_num(y), y.copy()",
    "np.where(y > 0, x, v), np.select([y > 1, y < 0], [y, unit], 7)",
    "x < y, x <= 0, x > v, 0 >= x, y == y, y != unit, np.isclose(y, y + 1e-5 * unit)",
    "np.logical_and(y, n), np.logical_or(flags, n), np.logical_xor(n, 1), np.logical_not(n)",
    "flags & (n > 0), True | flags, flags ^ flags[0], ~flags, n & 6, 1 | n, 5 ^ n, ~n",
    "n**0, n**2, n**13, np.square(n), np.sign(n), np.sign(small), n // 2, n % 4, np.fmod(n, -4)",
    "np.round(n), np.round(5 * n + 10**12, -1), n.clip(-2, 3), np.nan_to_num(n), np.isnan(n)",
    "np.reciprocal(2 * n + 1), n / 2, n**2.0, np.isfinite(n), np.exp2(n), np.arctan(n)",
    "(4 * y).astype(int), y.astype(bool), n.astype(float), n.astype('int32', copy=False)",
]

SPECIAL = [
    "np.isnan(special), np.isinf(special), np.isfinite(special), np.signbit(special)",
    "np.isposinf(special), np.isneginf(special), np.sign(special), np.trunc(special)",
    "np.nan_to_num(special), np.nan_to_num(special, nan=1, posinf=2, neginf=3)",
    "np.clip(special, -1, 1), np.clip(0, special, 1), np.heaviside(special, 0.5)",
    "np.sinh(special), np.cosh(special), np.exp2(special), np.log2(special), np.cbrt(special)",
    "np.arctan(special), np.arcsin(special), np.arccos(special)",
    "np.arcsinh(special), np.arccosh(special), np.arctanh(special)",
    "np.hypot(special, special[:, None]), np.arctan2(special, special[:, None])",
    "np.logaddexp(special, special[:, None]), np.fmod(special, special[:, None])",
    "np.fmax(special, special[:, None]), np.isclose(special, special[:, None], equal_nan=True)",
]

WIDE = [
    "np.arctan(wide), np.arcsin(wide), np.arccos(wide), np.hypot(wide, wide[::-1] * 3)",
    "np.arcsinh(wide), np.arccosh(wide), np.arctanh(wide)",
    "np.sinh(wide), np.cosh(wide), np.log2(wide), np.log10(wide), np.tan(wide.clip(-1e6, 1e6))",
]


@pytest.mark.parametrize("expression", ORDINARY + SPECIAL)
def test_matches_numpy(expression, matches_numpy):
    matches_numpy(expression)


@pytest.mark.parametrize("expression", WIDE)
def test_is_accurate_at_every_magnitude(expression, matches_numpy):
    matches_numpy(expression, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: np.clip(x, 0, 1), lambda x: x.clamp(0, 1)),
        (np.arcsinh, torch.arcsinh),
        (np.arctan, torch.arctan),
        (lambda x: np.fmod(x, 3), lambda x: x.fmod(3)),
        (lambda x: np.logaddexp(x, 1), lambda x: x.logaddexp(torch.tensor(1.0))),
        (lambda x: np.linalg.norm(x, axis=1), lambda x: x.norm(dim=1)),
        (lambda x: x.std(1), lambda x: x.std(1, correction=0)),
        (lambda x: x.prod(1), lambda x: x.prod(1)),
    ],
)
def test_gradients_at_zeros_and_ties_match_pytorch(ours, theirs):
    x = torch.tensor([[0.0, 0.0], [1.0, 0.0], [-1.0, 2.0]], requires_grad=True)
    result = theirs(x)
    result.sum().backward()
    layer = nn.Identity().map(ours)
    _, gradient, _ = lm.forward_backward(layer, x.detach().numpy(), np.ones(result.shape))
    np.testing.assert_allclose(gradient, x.grad, atol=1e-6)


def test_powers_of_two_are_exact():
    exponents = np.arange(-126, 127, dtype=np.float32)
    powers = np.ldexp(np.float32(1), exponents.astype(int))
    np.testing.assert_array_equal(nn.Identity().map(np.exp2)(exponents), powers)
    np.testing.assert_array_equal(nn.Identity().map(np.log2)(powers), exponents)


def test_finite_results_raise_no_alarm_in_debug():
    def functions(x):
        return [np.arctan2(x, x), np.hypot(x, x), np.arcsinh(x), np.logaddexp(x, 0), np.signbit(x)]

    x = np.float32([0, -1e30, 1e30, 1e-30])
    with lm.debug():
        results = nn.Identity().map(functions)(x)
    np.testing.assert_allclose(results, functions(x), rtol=1e-6)
