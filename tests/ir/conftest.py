"""Each case is an expression. It runs once traced and compiled, and once on NumPy's own arrays."""

import numpy as np
import pytest

import lamina as lm
from lamina import nn


def _operands():
    random = np.random.default_rng(0)
    floats = {
        "x": random.normal(size=(2, 3, 4)),
        "y": random.normal(size=(3, 4)),
        "w": random.normal(size=(4, 5)),
        "v": random.normal(size=4),
        "s": np.array(0.7),
        "square": random.normal(size=(4, 4)),
        "long": random.normal(size=37),
        "positive": random.uniform(0.2, 3, (3, 4)),
        "unit": random.uniform(-0.9, 0.9, (3, 4)),
        "empty": np.zeros((0, 4)),
        "special": np.array([0.0, -0.0, 1, -1, 0.5, -2.5, np.inf, -np.inf, np.nan]),
        "wide": np.outer([-1, 1], np.logspace(-30, 30, 241)),
    }
    return {name: array.astype(np.float32) for name, array in floats.items()} | {
        "n": random.integers(-9, 10, (3, 4)),
        "i": np.array([[1, -1], [0, -2]]),
        "j": np.array([2, -3], np.int32),
        "k": np.array(-1),
        "small": np.array([1, 0, 2], np.uint8),
        "flags": random.random((3, 4)) < 0.5,
    }


OPERANDS = _operands()
WITHOUT_SLOPE = {"special", "wide"}


class Case:
    """An expression in the names of `OPERANDS`."""

    def __init__(self, expression):
        self.code = compile(f"({expression})", expression, "eval")
        self.inputs = {name: OPERANDS[name] for name in OPERANDS if name in self.code.co_names}
        self.layer = nn.Identity().map(self.results)

    def results(self, inputs):
        result = eval(self.code, {"np": np, "ops": lm.ops, **inputs})
        return list(result) if isinstance(result, list | tuple) else [result]

    def expected(self, **changed):
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in self.results(self.inputs | changed)]

    def slope(self, name, seeds, step=1e-6):
        """The gradient towards one input, by central differences of NumPy in float64."""
        precise = {key: x.astype(float) for key, x in self.inputs.items() if x.dtype.kind == "f"}
        slope = np.zeros(precise[name].shape)
        for position in np.ndindex(slope.shape):
            for sign in (1, -1):
                moved = precise[name].copy()
                moved[position] += sign * step
                for result, seed in zip(
                    self.expected(**precise | {name: moved}), seeds, strict=True
                ):
                    slope[position] += sign * np.sum(result * seed) / (2 * step)
        return slope


def _matches_numpy(expression, rtol=1e-5, atol=2e-6):
    case, random = Case(expression), np.random.default_rng(1)
    expected = case.expected()
    seeds = [random.normal(size=result.shape) for result in expected]
    sloped = [name for name, x in case.inputs.items() if x.dtype.kind == "f"]
    if not WITHOUT_SLOPE.isdisjoint(sloped) or all(x.dtype.kind != "f" for x in expected):
        sloped = []
    if sloped:
        results, gradients, _ = lm.forward_backward(case.layer, case.inputs, seeds)
    else:
        results = case.layer(case.inputs)
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            is_cast = "float" in case.code.co_names and result.dtype == np.float64
            wanted = wanted if is_cast else wanted.astype(np.float32)
            np.testing.assert_allclose(result, wanted, rtol, atol, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)
    for name in sloped:
        np.testing.assert_allclose(gradients[name], case.slope(name, seeds), 2e-4, 2e-5)


def _refused(expression, error, message):
    case = Case(expression)
    with pytest.raises(error, match=message):
        case.layer(case.inputs)


@pytest.fixture
def matches_numpy():
    """Asserts that an expression has NumPy's values, shapes, types and slopes."""
    return _matches_numpy


@pytest.fixture
def refused():
    """Asserts that an expression raises an error with a message."""
    return _refused
