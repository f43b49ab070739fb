"""Sizes at which kernels are known to go wrong: ragged vectors, fast convolution, huge arrays."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lamina as lm
from lamina import nn

from .comparison import assert_close, normal


@pytest.mark.parametrize("channels", range(1, 41))
def test_every_channel_count_grouped_and_depthwise(channels):
    for groups, inputs in [(2, 2 * channels), (channels, channels)]:
        x, cotangent = normal(2, inputs, 4, 5), normal(2, inputs, 4, 5, seed=1)
        layer = nn.Conv2d(inputs, 3, padding=1, groups=groups, bias=False, data_format="NCHW")
        found = lm.forward_backward(layer, x, cotangent)
        given = [torch.tensor(a, requires_grad=True) for a in (x, layer.state_dict()["weight"])]
        y = F.conv2d(*given, padding=1, groups=groups)
        grad_input, grad_weight = torch.autograd.grad(y, given, torch.tensor(cotangent))
        assert_close(found, (y.detach(), grad_input, {"weight": grad_weight}), 1e-4)


@pytest.mark.parametrize("outlier", [1e8, np.nan, np.inf])
@pytest.mark.every_target
def test_an_outlier_stays_within_its_windows(outlier):
    layer = nn.Conv2d(64, 3, padding=1, bias=False, weight_init=1)
    ones = np.ones((2, 64, 24, 24), np.float32)
    assert "winograd" in str(lm.explain(layer, ones)).lower()
    x = ones.copy()
    x[1, 5, 9, 10] = outlier
    # With a symmetric kernel, the input's gradient is the same convolution.
    expected = F.conv2d(torch.tensor(x).double(), torch.ones(64, 64, 3, 3).double(), padding=1)
    y, grad_input, _ = lm.forward_backward(layer, x, x)
    np.testing.assert_allclose(layer(x), expected, rtol=2e-5)
    np.testing.assert_allclose(y, expected, rtol=2e-5)
    # Cotangents are sparse by nature, so their rounding is in proportion to a tile's largest.
    slack = 2e-5 * outlier if np.isfinite(outlier) else 0
    np.testing.assert_allclose(grad_input, expected, rtol=2e-5, atol=slack)


def memory():
    known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 0


large = pytest.mark.skipif(memory() < 12 * 2**30, reason="needs 12 GiB of memory")


def zeros_but_the_last(shape, dtype):
    """Pages that are only read take no memory."""
    x = np.zeros(shape, dtype)
    x.flat[-1] = 3
    return x


@large
def test_floats_past_two_to_the_31_bytes():
    x = zeros_but_the_last((2**11 + 1, 64, 64, 64), np.float32)
    unit, layout = {"weight_init": 1, "bias": False}, {"data_format": "NHWC"}
    for layer in [
        nn.Linear(1, **unit),
        nn.Conv2d(1, 2, stride=2, **unit, **layout),
        nn.MaxPool(16, **layout),
    ]:
        y = layer(x)
        assert y.flat[-1] == y.sum() == 3


@large
def test_arrays_past_two_to_the_31_elements():
    x = zeros_but_the_last((2**15 + 1, 2**16), np.uint8)
    picks = nn.Identity().map(
        lambda x: [x[-1, -1], x.max(1)[-1], x[np.array([0, 2**15]), -1].max()]
    )
    assert picks(x) == [3, 3, 3]
    y = nn.Identity().map(lambda x: x + x)(x)
    assert y[-1, -1] == 6 and not y[0].any()
