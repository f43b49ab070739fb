"""Holding the compiled path against NumPy in float64."""

import numpy as np
from nn.comparison import normal

import lamina as lm
from lamina import tables


def methods(layer, x, backward=False):
    return " | ".join(kernel.description for kernel in lm.explain(layer, x, backward).kernels)


def widened(x):
    return tables.map_leaves(lambda a: np.float64(a) if a.dtype.kind == "f" else a, x)


def assert_near(actual, expected, tolerance=2e-5):
    """Within `tolerance` of the largest finite value, and not finite in the same places."""
    for ours, theirs in zip(*(tables.flatten(each)[0] for each in (actual, expected)), strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def check_both_passes(layer, x):
    expected = layer(widened(x), backend="numpy")
    assert_near(layer(x), expected)
    cotangent = tables.map_leaves(lambda y: normal(*y.shape, seed=1), expected)
    reference = lm.forward_backward(layer, widened(x), cotangent, backend="numpy")
    assert_near(lm.forward_backward(layer, x, cotangent), reference)
