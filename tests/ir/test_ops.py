import numpy as np
import pytest
import torch
from torch.nn import functional

import lamina as lm
from lamina import nn, ops

PAIRS = {
    "relu": (ops.relu, torch.relu),
    "sigmoid": (ops.sigmoid, torch.sigmoid),
    "erf": (ops.erf, torch.erf),
    "gelu": (ops.gelu, functional.gelu),
    "gelu tanh": (lambda x: ops.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
    "silu": (ops.silu, functional.silu),
    "softplus": (lambda x: ops.softplus(x, 2), lambda x: functional.softplus(x, 2)),
    "rsqrt": (lambda x: ops.rsqrt(x * x + 1), lambda x: torch.rsqrt(x * x + 1)),
    "softmax": (ops.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (lambda x: ops.log_softmax(x, 0), lambda x: x.log_softmax(0)),
    "logsumexp": (ops.logsumexp, lambda x: x.logsumexp(-1)),
    "logsumexp of all": (
        lambda x: ops.logsumexp(x, None, keepdims=True),
        lambda x: x.logsumexp((0, 1), keepdim=True),
    ),
    "stop_gradient": (lambda x: x * ops.stop_gradient(x), lambda x: x * x.detach()),
    "arange": (
        lambda x: x * ops.arange(2 * x.shape[1], 0, -2) + ops.arange(3, x.shape[0] - 9).sum(),
        lambda x: x * torch.arange(10, 0, -2),
    ),
    "full": (lambda x: x * ops.full(x.shape[1:], 2.5, np.int32), lambda x: x * 2),
    "one_hot": (
        lambda x: x * ops.one_hot(x.argmax(1), 5),
        lambda x: x * functional.one_hot(x.argmax(1), 5),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_matches_pytorch(name):
    ours, theirs = PAIRS[name]
    random = np.random.default_rng(0)
    x = np.float32([*random.normal(size=(3, 5)), [0, -200, 200, 1, -1]])
    leaf = torch.tensor(x, requires_grad=True)
    expected = theirs(leaf)
    seed = random.normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.tensor(seed))
    result, gradient, _ = lm.forward_backward(nn.Identity().map(ours), x, seed)
    np.testing.assert_allclose(result, expected.detach().numpy(), 1e-5, 1e-6, strict=True)
    np.testing.assert_allclose(gradient, leaf.grad, 1e-4, 1e-5)


def test_logsumexp_of_infinities():
    x = np.float32([[-np.inf, -np.inf], [np.inf, 0], [-np.inf, 3]])
    np.testing.assert_array_equal(nn.Identity().map(ops.logsumexp)(x), [-np.inf, np.inf, 3])


def test_dropout_acts_only_in_training_and_the_gradient_shares_its_mask():
    lm.seed(0)
    layer, x = nn.Identity().map(lambda x: ops.dropout(x, 0.75)), np.ones(10_000, np.float32)
    np.testing.assert_array_equal(layer(x), x)
    result, gradient, _ = lm.forward_backward(layer, x, x)
    assert set(result) == {0, 4}
    assert np.mean(result == 0) == pytest.approx(0.75, abs=0.02)
    np.testing.assert_array_equal(gradient, result)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (ops.random_uniform, torch.distributions.Uniform(0, 1)),
        (ops.random_normal, torch.distributions.Normal(0, 1)),
    ],
)
def test_noise_is_well_distributed_independent_and_seeded(draw, distribution):
    layer = nn.Identity().map(lambda x: [draw(x.shape), draw(x.size)])
    x = np.zeros(40_000, np.float32)
    lm.seed(3)
    draws = [*layer(x), *layer(x)]
    levels = distribution.cdf(torch.tensor(np.sort(draws[0])))
    np.testing.assert_allclose(levels, np.linspace(0, 1, x.size), atol=0.01)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.02)
    lm.seed(3)
    np.testing.assert_array_equal(layer(x), draws[:2])
