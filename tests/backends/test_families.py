"""Each family of kernels at each vector width, with channel tails, between guard pages."""

import numpy as np
import pytest
import torch
from fuzz import settings
from fuzz.trial import TOLERANCE, distance

import lamina as lm
from lamina import nn, ops

from .plans import calls, normal, passes, traced

# The layer, its input's shape, and kernels that it must reach. No width divides these channels.
FAMILIES = {
    "elementwise": (lambda: traced(lambda x: np.tanh(x) * x[:1].T.sum(1)), (70, 37), {"loop_nest"}),
    "reductions": (
        lambda: traced(lambda x: ops.softmax(x.T) + x.max(0)[:, None] + x.sum()),
        (530, 19),
        {"loop_nest"},
    ),
    "rows": (
        lambda: traced(lambda x: x[np.arange(90) % 7 * 2]),
        (13, 21),
        {"gather_rows", "scatter_rows"},
    ),
    "matmul": (lambda: nn.Linear(67) >> nn.Tanh(), (301, 35), {"matmul", "weight_gradient"}),
    "sparse matmul": (lambda: nn.ReLU() >> nn.Linear(1027), (1, 515), {"sparse_product"}),
    "sparse convolution": (
        lambda: nn.ReLU() >> nn.Conv2d(189, (3, 2), stride=2, padding=1, dilation=(1, 2)),
        (3, 147, 9, 12),
        {"sparse_convolution"},
    ),
    "strided": (lambda: nn.Conv2d(19, 3, stride=2, padding=1), (2, 17, 9, 11), {"convolution"}),
    "grouped": (lambda: nn.Conv2d(18, 2, dilation=2, groups=2), (2, 10, 7, 6), {"convolution"}),
    "few channels": (lambda: nn.Conv2d(2, 5), (3, 3, 13, 23), {"planar_convolution"}),
    "depthwise": (
        lambda: nn.Conv2d(33, 3, padding=1, groups=33),
        (2, 33, 7, 9),
        {"reduce_window", "depthwise_weight_gradient"},
    ),
    "pooling": (
        lambda: nn.MaxPool(3, stride=2, padding=1) >> nn.AvgPool(2),
        (2, 17, 9, 9),
        {"reduce_window"},
    ),
    "winograd": (
        lambda: nn.Conv2d(45, 3, padding=1),
        (2, 37, 15, 18),
        {"winograd", "winograd_gradient", "transform_weights"},
    ),
    "staged winograd": (
        lambda: nn.Conv2d(261, 3, padding=1),
        (2, 259, 9, 10),
        {"input_stage", "output_stage", "cotangent_stage", "gradient_stage"},
    ),
    "recurrence": (
        lambda: (
            traced(lambda x: (x, np.array([5, 0, 3]))) >> nn.RNN(nn.GRUCell(11)) >> nn.Select(0)
        ),
        (3, 5, 7),
        {"sort_rows", "advance"},
    ),
}


def check(make, x, kernels):
    """The results are right, and have the same bits on any number of threads and of cores."""
    runs = []
    for count in settings.THREADS:
        lm.seed(0)
        with settings.on_threads(count), settings.on_cores(count * count):
            model = make()
            reached = {
                c.kernel.function.__name__ for b in (False, True) for _, c in calls(model, x, b)
            }
            assert kernels <= reached
            runs.append(passes(model, x))
    for expected, first, *others in zip(passes(model, x, "numpy"), *runs, strict=True):
        assert distance(first, expected) < TOLERANCE
        assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.parametrize("target", ["neon", "avx2", "avx512"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, target):
    make, shape, kernels = FAMILIES[family]
    with settings.environment(target), settings.finely_cut():
        check(make, normal(*shape), kernels)


def test_paired_products():
    with settings.environment("avx512-amd"), settings.finely_cut():
        check(lambda: nn.Linear(515), normal(301, 517), {"paired_convolution"})


def test_a_long_product_is_paired_in_parts():
    with settings.environment("avx512-amd"):
        check(lambda: nn.Linear(256), normal(2, 9, 2 * 1205), {"paired_convolution"})


def test_winners_of_one_spare_channel_stay_in_their_pixel():
    # LLVM once stored four bytes where a mask left one lane, and so overwrote the next pixel's.
    x = torch.randn(1, 17, 4, 6, requires_grad=True)
    y = torch.nn.functional.max_pool2d(x, 2)
    (expected,) = torch.autograd.grad(y, x, y)
    with settings.environment("avx512", checking=False):
        _, found, _ = lm.forward_backward(nn.MaxPool(2), x.detach().numpy(), y.detach().numpy())
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("target", ["neon", "avx2", "avx512"])
@pytest.mark.parametrize("width", [9, 10, 11, 12, 17, 20])
def test_spare_lanes_stay_out_of_a_sum(width, target):
    # They load as zeros, so they hold 0 / 0 here. LLVM once dropped the mask that keeps them out.
    class Ratios(nn.Layer):
        def forward(self, x):
            terms = x[0] / x[1] * self.get_parameter("scale", width, initializer=2.0)
            return terms, terms.sum(1)

    x = abs(normal(2, 5, width)) + 1
    with settings.environment(target):
        np.testing.assert_allclose(Ratios()(x)[1], 2 * (x[0] / x[1]).sum(1), rtol=1e-5)


def test_a_result_does_not_overwrite_what_its_kernel_also_writes():
    # A single step updates its carries in place, though nothing reads them afterwards.
    model, x = nn.RNN(nn.LSTMCell(16)) >> nn.Select(0), normal(3, 1, 5)
    with settings.environment("avx2", checking=False):
        pairs = zip(passes(model, x), passes(model, x, "numpy"), strict=True)
        assert max(distance(*pair) for pair in pairs) < TOLERANCE
