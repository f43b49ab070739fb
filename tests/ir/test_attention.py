"""Attention in the forms that people write is recognised, and means what it means in PyTorch."""

import math
from random import Random

import numpy as np
import pytest
import torch
from fuzz import settings
from torch.nn.functional import scaled_dot_product_attention as sdpa

import lamina as lm
from lamina import backends, nn, ops
from lamina.ir.primitives.attention import Attention
from lamina.ir.primitives.leaves import Iota

BATCH, HEADS, QUERIES, KEYS, SIZE = 3, 4, 6, 9, 8
LOWEST = torch.finfo(torch.float32).min


def scores(q, k):
    return q @ k.mT / math.sqrt(SIZE)


def keys(tokens):
    return tokens.bool()[:, None, None]


def past(offset=0):
    return torch.arange(KEYS) <= torch.arange(QUERIES)[:, None] + offset


def additive(seen, fill=LOWEST):
    return torch.where(seen, 0.0, fill)


def repeated(x):
    return x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def expanded_mask(q, k, v, tokens, bias):
    inverted = 1.0 - tokens[:, None, None].expand(-1, 1, QUERIES, -1).float()
    return (scores(q, k) + inverted.masked_fill(inverted.bool(), LOWEST)).softmax(-1) @ v


def heads_in_the_batch(q, k, v, tokens, bias):
    products = torch.bmm(q.flatten(0, 1) * 0.3, k.flatten(0, 1).mT).view(-1, HEADS, QUERIES, KEYS)
    weights = (products + additive(keys(tokens))).flatten(0, 1).softmax(-1)
    return torch.bmm(weights, v.flatten(0, 1))


def two_fills(q, k, v, tokens, bias):
    return (torch.where(past(), scores(q, k), LOWEST) + additive(keys(tokens))).softmax(-1) @ v


FORMS = {
    "sdpa": ("mask", lambda q, k, v, tokens, bias: sdpa(q, k, v, keys(tokens))),
    "causal groups": (
        "ends",
        lambda q, k, v, *_: sdpa(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
    ),
    "sdpa with a masked bias": (
        "mask bias",
        lambda q, k, v, tokens, bias: sdpa(q, k, v, torch.where(keys(tokens), bias, LOWEST)),
    ),
    "window": (
        "mask starts ends",
        lambda q, k, v, tokens, bias: sdpa(q, k, v, past(3) & ~past(-1) & keys(tokens)),
    ),
    "eager": (
        "mask ends bias",
        lambda q, k, v, tokens, bias: (
            (scores(q, repeated(k)) + bias + additive(past(3) & keys(tokens))).softmax(-1)
            @ repeated(v)
        ),
    ),
    "scaled mask": (
        "mask bias",
        lambda q, k, v, tokens, bias: (
            ((q * 0.5) @ (k.mT * 0.7) + (1.0 - tokens[:, None, None].float()) * LOWEST).softmax(-1)
            @ v
        ),
    ),
    "tril": (
        "ends",
        lambda q, k, v, *_: (
            scores(q, k).masked_fill(torch.ones(QUERIES, KEYS).tril() == 0, -math.inf).softmax(-1)
            @ v
        ),
    ),
    "any mask": (
        "pairs",
        lambda q, k, v, tokens, bias: scores(q, k).masked_fill(bias > -1, -1e9).softmax(-1) @ v,
    ),
    "temperature, and a bias for each key": (
        "bias",
        lambda q, k, v, tokens, bias: (q @ k.mT * bias[:, :1, :1] + bias[:, :1]).softmax(-1) @ v,
    ),
    "soft cap": (
        "ends",
        lambda q, k, v, *_: ((scores(q, k) / 2).tanh() * 2 + additive(past())).softmax(-1) @ v,
    ),
    "one matrix": ("", lambda q, k, v, *_: scores(q[0, 0], k[0, 0]).softmax(-1) @ v[0, 0]),
    "expanded mask": ("mask bias", expanded_mask),
    "heads in the batch": ("mask", heads_in_the_batch),
    "two fills": ("ends bias", two_fills),
}


class Form(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, tokens, bias):
        return self.function(q, k, v, tokens, bias)


def example():
    """One sample is padded on the left, and one is all padding."""
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((BATCH, HEADS, n, SIZE), "f") for n in (QUERIES, KEYS, KEYS))
    tokens = np.array([[1] * 7 + [0] * 2, [0] * 5 + [1] * 4, [0] * KEYS])
    return q, k, v, tokens, random.standard_normal((HEADS, QUERIES, KEYS), "f")


def fused(layer, x, mode=lm.Mode.INFERENCE):
    nodes = backends.prepare(lm.trace(layer, x, mode)).nodes
    return [node for node in nodes if isinstance(node.operator, Attention)]


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_narrowed_and_agrees_with_pytorch(name):
    (operands, function), x = FORMS[name], example()
    layer = lm.from_torch(Form(function), *map(torch.tensor, x))
    (node,) = fused(layer, x)
    assert node.operator.given[3:] == tuple(operands.split())
    assert (node.inputs[1].shape[2] == 2) == (name in ("causal groups", "eager"))

    tensors = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in x]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = function(*tensors)
    cotangent = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(cotangent)
    output, shares, _ = lm.forward_backward(layer, x, cotangent.numpy())
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5, equal_nan=False)
    for share, tensor in zip(shares, tensors, strict=True):
        if tensor.grad is not None:
            np.testing.assert_allclose(share, tensor.grad, 1e-4, 1e-4, equal_nan=False)


def guarded(weights):
    return np.where(np.isnan(weights), 0, weights)


@pytest.mark.parametrize("guard", [guarded, lambda weights: weights])
@pytest.mark.parametrize("spoilt", range(3))
def test_nan_and_empty_rows_spread_as_they_do_in_the_formula(guard, spoilt):
    def attention(q, k, v, tokens, softmax=ops.softmax):
        return guard(softmax(q @ k.mT + np.where(tokens[:, None, None], 0, -np.inf))) @ v

    layer, x = nn.Identity().map(lambda x: attention(*x)), example()[:4]
    assert fused(layer, x)
    x[spoilt][0, 1, -1, 2] = np.nan  # as a key or a value, it is hidden
    expected = attention(*x, lambda scores: torch.tensor(scores).softmax(-1).numpy())
    assert np.isfinite(expected[1]).all()
    for backend in ("cpu", "numpy"):
        np.testing.assert_allclose(layer(x, backend=backend), expected, atol=1e-5)


def test_a_mask_that_is_an_array_is_narrowed_by_its_values():
    def attention(x):
        seen = np.tri(20, dtype=bool)[KEYS - QUERIES : KEYS, :KEYS]
        return ops.softmax(np.where(seen, x[0] @ x[1].mT, -np.inf)) @ x[2]

    layer, x = nn.Identity().map(attention), example()[:3]
    assert fused(layer, x)[0].operator.given[3:] == ("ends",)
    expected = sdpa(*map(torch.tensor, x), past(KEYS - QUERIES), scale=1)
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


def test_dropout_draws_the_same_noise_fused_or_not():
    def attention(x, shares):
        weights = ops.dropout(ops.softmax(x[0] @ x[1].mT), 0.3)
        return weights @ x[2] + (0 * weights.sum() if shares else 0)

    x, results = example()[:3], []
    for shares in (False, True):
        layer = nn.Identity().map(lambda x, shares=shares: attention(x, shares))
        assert len(fused(layer, x, lm.Mode.TRAINING)) == (not shares)
        lm.seed(0)
        output, gradients, _ = lm.forward_backward(layer, x, x[0])
        results.append([output, *gradients])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (ops.softmax(products := q @ k.mT) @ v, products),
        lambda q, k, v: ((weights := ops.softmax(q @ k.mT)) @ v, weights),
        lambda q, k, v: ops.softmax(q @ k.mT, 2) @ v,
        lambda q, k, v: ops.softmax(np.tanh(q @ k.mT + 1)) @ v,
    ],
)
def test_a_near_miss_is_left_alone(function):
    assert not fused(nn.Identity().map(lambda x: function(*x)), example()[:3])


def random_attention(seed, q, k, v, tokens, bias):
    random, (rows, columns) = Random(seed), (np.arange(QUERIES)[:, None], np.arange(KEYS))
    if random.random() < 0.7:
        rows, columns = Iota((QUERIES, 1))(), Iota((KEYS,))()

    def condition():
        offset = random.randint(-2, 4)
        x = random.choice(
            [
                lambda: tokens[:, None, None] != 0,
                lambda: columns <= rows + offset,
                lambda: rows - columns < offset,
                lambda: columns < rows + tokens.sum(1)[:, None, None, None] - 4,
                lambda: columns < rows + (bias[:, :1, :1] > 0),
                lambda: np.tril(np.ones_like(bias[0]), offset) == 1,
                lambda: rows >= offset,
                lambda: bias > 0,
                lambda: condition() & condition(),
                lambda: condition() | condition(),
            ]
        )()
        return ~x if random.random() < 0.2 else x

    def hidden(x):
        fill, seen = random.choice([LOWEST, -np.inf]), condition()
        return np.where(seen, x, fill) if random.random() < 0.5 else np.where(~seen, fill, x)

    steps = [
        hidden,
        lambda x: x + hidden(0.0),
        lambda x: hidden(bias) + x,
        lambda x: x + (hidden(hidden(0.0)) + bias[:, :1]),
        lambda x: x + (1 - tokens[:, None, None].astype(np.float32)) * LOWEST,
        lambda x: x + bias,
        lambda x: x / 2,
    ]
    x = q @ k[:, : random.choice([1, HEADS])].mT
    for step in random.choices(steps, k=random.randint(1, 3)):
        x = step(x)
    return ops.softmax(x) @ v[: random.choice([1, BATCH])]


def test_random_masks_mean_the_same_fused_or_not():
    x, count = example(), 0
    for seed in range(150):
        layers = [nn.Identity().map(lambda x, s=seed: random_attention(s, *x)) for _ in range(2)]
        count += len(fused(layers[0], x))
        output, shares, _ = lm.forward_backward(layers[0], x, x[0], backend="numpy")
        with settings.without_passes():
            expected, due, _ = lm.forward_backward(layers[1], x, x[0], backend="numpy")
        for ours, theirs in zip([output, *shares], [expected, *due], strict=True):
            if theirs is not None:
                np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=f"seed {seed}")
    assert count > 120
