"""The tiled kernels against the dense formula, on the edges of their chunks, panels and blocks."""

import numpy as np
import pytest
from fuzz import settings
from nn.comparison import normal

import lamina as lm
from backends.kernels.reference import assert_near, check_both_passes, widened
from lamina import nn
from lamina.ir.primitives.attention import Attention, Guard, Hidden, Operands

LOWEST = float(np.finfo(np.float32).min)
LENGTHS = [(1, 1), (1, 100), (3, 20), (5, 7), (17, 33), (129, 97), (140, 200)]
CASES = {
    "plain": (Attention(0.2), "", 64, 80),
    "padding": (Attention(0.3, guard=Guard.BLIND), "mask starts ends wanted", 13, 3),
    "finite fill": (Attention(0.3, Hidden(LOWEST, False, False)), "mask ends pairs bias", 16, 32),
    "dropout": (Attention(0.3, Hidden(LOWEST), dropout=0.25, gain=4 / 3), "mask seed", 8, 8),
}


def layer_of(attention):
    return nn.Identity().map(lambda x: attention.of(Operands(**x)))


def operands(names, size, value_size, queries, keys, seed=0):
    """The samples have most of their keys, the first few, and none."""
    random = np.random.default_rng(seed)
    ends = np.arange(queries) + random.integers(-2, 4, (3, 1)) + max(keys - queries, 0)
    optional = {
        "mask": np.stack([random.random(keys) < 0.8, np.arange(keys) < 5, np.zeros(keys, bool)]),
        "starts": ends - 110,
        "ends": ends,
        "pairs": random.random((3, 1, queries, keys)) < 0.9,
        "bias": normal(1, 2, queries, keys, seed=seed),
        "wanted": random.random((3, queries)) < 0.7,
        "seed": np.array(2**40 + seed),
    }
    return {
        "query": normal(3, queries, 2, size, seed=seed + 1),
        "key": normal(3, keys, 1, size, seed=seed + 2),
        "value": normal(3, keys, 1, value_size, seed=seed + 3),
    } | {name: optional[name] for name in names.split()}


def check(name, lengths):
    attention, *options = CASES[name]
    layer = layer_of(attention)
    for queries, keys in lengths:
        x = operands(*options, queries, keys)
        if keys > 1:
            check_both_passes(layer, x)
        else:  # the gradients of queries and keys are zero, and so give no scale
            assert_near(layer(x), layer(widened(x), backend="numpy"))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    with settings.environment(lm.backends.cpu.target.current().name):
        check(name, LENGTHS)


def test_the_gradient_of_a_few_long_heads_is_summed_in_parts():
    check("padding", [(650, 150)])


@pytest.mark.every_target
def test_every_target():
    check("padding", LENGTHS[-3:])


@pytest.mark.parametrize("name", ["padding", "finite fill"])
def test_what_is_not_finite_spreads_as_in_the_formula(name):
    attention, *options = CASES[name]
    layer, random = layer_of(attention), np.random.default_rng(0)
    for seed in range(12):
        x = operands(*options, 40, 37, seed)
        cotangent = normal(3, 40, 2, options[2])
        spoilt = [x["query"], x["key"], x["value"], cotangent][seed % 4]
        spoilt[0].flat[random.integers(spoilt[0].size)] = np.nan
        found = lm.forward_backward(layer, x, cotangent)
        assert_near(found, lm.forward_backward(layer, widened(x), cotangent, backend="numpy"))
        assert np.isfinite(found[0][1:]).all() and np.isfinite(found[1]["key"][1:]).all()


def test_a_mild_fill_does_not_hide_a_large_score():
    layer, x = layer_of(Attention(1.0, Hidden(-1e4))), operands("mask", 1, 1, 1, 9)
    x["query"][:], x["key"][:, -1] = 1, 2e4
    np.testing.assert_allclose(layer(x)[1, 0, 0], x["value"][1, -1, 0], rtol=1e-6)


def test_the_bits_are_the_same_on_any_number_of_threads():
    attention, *options = CASES["padding"]
    x, results = operands(*options, 600, 300), []
    for threads in (1, 2, 5):
        with settings.on_threads(threads), settings.on_cores(threads):
            results.append(lm.forward_backward(layer_of(attention), x, normal(3, 600, 2, 3)))
    np.testing.assert_equal(results[1:], results[:1] * 2)


@pytest.mark.parametrize("backward", [False, True])
def test_memory_is_linear_in_the_length(backward):
    def arena(length):
        x = {"query": normal(1, length, 16), "key_padding_mask": np.zeros((1, length), bool)}
        return lm.explain(layer, x, backward).arena_bytes

    layer = nn.MultiHeadAttention(2, causal=True, dropout=0.1)
    assert arena(16_001) < 4.5 * arena(4_000) < 4.5 * 4_000 * 1_000
