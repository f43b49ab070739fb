"""Where NumPy's result is exact, so is ours."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lamina as lm
from lamina import nn

pytestmark = pytest.mark.every_target

FLOATS = [np.float32, np.float64]


def assert_equals_numpy(function, *operands):
    """Results and the signs of zeros agree, in the operands' own types."""
    types = [x.dtype for x in operands]
    layer = nn.Identity().map(lambda given: function(*map(np.astype, given, types)))
    with np.errstate(all="ignore"):
        found, expected = layer(list(operands)), function(*operands)
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def pairs(values, dtype):
    return np.array([*itertools.product(values, values)], dtype).T.copy()


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_that_fit_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(b, e, b**e) for b in range(-300, 300) for e in range(64) if abs(b**e) < limit]
    cases += [(2.0, e, 2.0**e) for e in range(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)]
    cases += [(b**4, e / 4, b**e) for b in range(1, 64) for e in range(12) if b**e < limit]
    base, exponent, expected = np.array(cases, dtype).T
    layer = nn.Identity().map(lambda given: given[0].astype(dtype) ** given[1])
    np.testing.assert_array_equal(layer([base, exponent]), expected, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_other_powers_are_within_a_unit_of_the_last_place(dtype):
    random = np.random.default_rng(0)
    base = np.exp(random.normal(size=4000) * np.logspace(-5, 1, 4000)).astype(dtype)
    exponent = (random.uniform(-80, 80, 4000) / np.log(base.astype(float) + 1e-12)).astype(dtype)
    layer = nn.Identity().map(lambda given: given[0].astype(dtype) ** given[1])
    keep = base != 1
    found, expected = layer([base[keep], exponent[keep]]), base[keep] ** exponent[keep]
    np.testing.assert_array_max_ulp(found, expected, 1 if dtype is np.float32 else 4)
    special = [0.0, -0.0, 1, -1, 4, -4, 0.25, 2.0**100, -(2.0**100), np.inf, -np.inf, np.nan]
    base, exponent = pairs(special, dtype)
    keep = (exponent != 0.25) | (base != 4)
    assert_equals_numpy(np.power, base[keep & (base != 0.25)], exponent[keep & (base != 0.25)])


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8, np.uint8, np.uint64])
def test_powers_of_integers_are_integers(dtype):
    base, exponent = pairs([0, 1, 2, 3, 7, 15, 19, 21, 31, 62, 63, 64, 127], dtype)
    assert_equals_numpy(np.power, base, exponent)
    assert_equals_numpy(lambda b, k: (-b) ** k + 2**k, base, exponent)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_negative_power_of_an_integer_is_an_error(backend):
    with pytest.raises(lm.LaminaError, match=r"exponent -3 at \[1\] is negative"):
        nn.Identity().map(lambda k: 2**k)(np.array([1, -3]), backend=backend)


@pytest.mark.parametrize("dtype", FLOATS)
def test_logarithms_and_roots_of_powers_are_exact(dtype):
    def computed(function, x):
        return nn.Identity().map(lambda x: function(x.astype(dtype)))(np.array(x, dtype))

    tens, twos, cubes = np.arange(-36, 39), np.arange(-126, 128), np.arange(-255, 256)
    np.testing.assert_array_equal(computed(np.log10, [float(f"1e{n}") for n in tens]), tens)
    np.testing.assert_array_equal(computed(np.log2, 2.0**twos), twos)
    np.testing.assert_array_equal(computed(np.exp2, twos), 2.0**twos)
    np.testing.assert_array_equal(computed(np.cbrt, cubes**3), cubes)
    np.testing.assert_array_equal(computed(np.cbrt, cubes**3 / 2**30), cubes / 2**10)


def test_the_digits_of_large_integers_are_counted():
    n = np.array([10**k + offset for k in range(1, 14) for offset in (-1, 0, 1)])
    digits = nn.Identity().map(lambda n: np.floor(np.log10(n)).astype(int) + 1)(n)
    assert digits.tolist() == [len(str(each)) for each in n]
    powers = nn.Identity().map(lambda k: (10.0**k).astype(int))(np.arange(19))
    assert powers.tolist() == [10**k for k in range(19)]


@pytest.mark.parametrize("function", [np.divide, np.floor_divide, np.remainder, np.fmod])
@pytest.mark.parametrize("dtype", FLOATS)
def test_divisions_of_floats(function, dtype):
    sizes = [0.0, 0.1, 0.3, 1, 1.6, 3, 7, 41, 49, 60, 3e7, 1.7e9, 1e15, np.inf]
    assert_equals_numpy(function, *pairs([*sizes, *(-x for x in sizes), np.nan], dtype))


@pytest.mark.parametrize("function", [np.floor_divide, np.remainder, np.fmod])
@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_divisions_of_integers(function, dtype):
    limits = np.iinfo(dtype)
    assert_equals_numpy(function, *pairs([0, 1, -1, 7, -7, 60, limits.min, limits.max], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_remainders_are_exact(dtype):
    random = np.random.default_rng(0)
    b = (random.normal(size=5000) * 10.0 ** random.integers(-9, 9, 5000)).astype(dtype)
    quotients = np.logspace(-1, 1.2 * np.finfo(dtype).precision, 5000).astype(dtype)
    for a in (b * quotients, b * np.rint(quotients), -b * np.rint(quotients)):
        assert_equals_numpy(np.remainder, a, b)
        assert_equals_numpy(np.fmod, a, b)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(
    "options", [{}, {"stride": 1, "padding": 1}, {"stride": 2, "padding": 1, "ceil_mode": True}]
)
def test_max_pooling_keeps_integers(options, backend):
    layer = nn.MaxPool(3, **options)
    steps = np.random.default_rng(0).integers(100, size=(2, 3, 8, 7))
    expected = F.max_pool2d(torch.tensor(steps).double(), 3, **options).long().numpy()
    for start in np.int64(-(2**62)), np.int32(2**24), np.uint64(2**63), np.uint8(3), np.int8(-99):
        found = layer(start + steps.astype(start.dtype), backend=backend)
        np.testing.assert_array_equal(found, start + expected.astype(start.dtype), strict=True)


def test_the_average_of_equal_values_is_that_value():
    for size in range(1, 64):
        assert nn.AvgPool((1, size))(np.ones((1, 1, size), np.float32)) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "n @ np.eye(4, dtype=int), np.einsum('ij,ij->i', n, n % 2), np.dot(n[0], n[1] % 3)",
        "n.cumsum(1), n.sum(0), n.max(1), n.argmax(1), np.ptp(n, 1), np.trace(n), np.diff(n)",
        "np.pad(n, 1, constant_values=2**55 + 1), np.pad(n, 1, 'edge'), np.full_like(n, 2**55 + 1)",
        "np.where(n % 2 == 0, n, 2**55 + 1), np.clip(n, 2**55 + 3, 2**55 + 9), np.maximum(n, n[0])",
        "np.round(n), np.floor(n), np.trunc(n), abs(-n), np.sign(n), np.fmax(n, 1), n // 7",
        "np.nansum(n, 0), np.nan_to_num(n), np.select([n % 2 == 1], [n], 2**55 + 1), np.tril(n)",
        "m > 16777220.5, m == 16777217.0, m <= np.float32(16777220), np.isclose(m, m[0], 0, 0.5)",
        "np.rint(m).astype(int), m.mean(1).astype(int), (m / 1).astype(int), (m * 0.5).astype(int)",
    ],
)
def test_large_integers_stay_exact(expression):
    def results(given):
        return list(eval(expression, {"np": np, **given}))

    steps = np.arange(12).reshape(3, 4) * 5 % 12
    given = {"n": 2**55 + steps, "m": 2**24 + steps}
    for found, expected in zip(nn.Identity().map(results)(given), results(given), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_sequence_operators_keep_large_integers():
    n, lengths = 2**55 + np.arange(6).reshape(2, 3), np.array([3, 2])

    def results(given):
        masked = lm.sequence_mask(*given, axis=1, value=2**55 + 1)
        return [masked, lm.sequence_last(*given, axis=1), lm.sequence_reverse(*given, axis=1)]

    for found in (results((n, lengths)), nn.Identity().map(results)((n, lengths))):
        offsets = [(y - 2**55).tolist() for y in found]
        assert offsets == [[[0, 1, 2], [3, 4, 1]], [2, 4], [[2, 1, 0], [4, 3, 5]]]


def test_a_cast_to_float16_rounds():
    halves = np.arange(0, 0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.r_[halves, (halves[1:] + halves[:-1]) / 2, halves * 1.0003, 65519, 65520, 1e30, np.nan]
    x = np.float32([x, -x])
    assert_equals_numpy(lambda x: x.astype(np.float16).astype(np.float32), x)


def test_unsigned_sums_do_not_turn_negative():
    assert_equals_numpy(np.cumsum, np.array([2**63, 1, 2**62], np.uint64))
