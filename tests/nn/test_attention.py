"""Attention against PyTorch, forward and backward."""

import itertools

import numpy as np
import pytest
import torch
from planning import plans_made

import lamina as lm
from lamina import nn

BATCH, QUERIES, KEYS, WIDTH, HEADS = 3, 5, 7, 8, 2
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def padding(keys):
    return np.arange(keys) >= np.array([[keys], [2], [1]])


def future(queries, keys):
    return np.triu(np.ones((queries, keys), bool), 1)


def assert_matches(layer, module, inputs, reference):
    """`reference` takes the inputs as PyTorch tensors, by name."""
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.4, generator=torch.Generator().manual_seed(parameter.numel()))
    layer.load_state_dict(module.state_dict())
    tensors = {name: torch.tensor(x, requires_grad=x.dtype != bool) for name, x in inputs.items()}
    expected = reference(**tensors)
    cotangent = normal(*expected.shape)
    expected.backward(torch.from_numpy(cotangent))
    output, towards_inputs, gradients = lm.forward_backward(layer, inputs, cotangent)
    close = {"rtol": 1e-4, "atol": 1e-4}
    np.testing.assert_allclose(output, expected.detach(), **close)
    np.testing.assert_allclose(layer(inputs), expected.detach(), **close)
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            np.testing.assert_allclose(towards_inputs[name], tensor.grad, **close)
    assert gradients.keys() == module.state_dict().keys()
    for key, parameter in module.named_parameters():
        np.testing.assert_allclose(gradients[key], parameter.grad, **close, err_msg=key)


@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"key_padding_mask": padding(KEYS), "attn_mask": future(QUERIES, KEYS)},
        {"attn_mask": normal(BATCH * HEADS, QUERIES, KEYS)},
    ],
    ids=["plain", "boolean", "additive"],
)
@pytest.mark.parametrize("widths", [(WIDTH, WIDTH), (3, 4)])
def test_cross_attention(masks, widths):
    module = torch.nn.MultiheadAttention(
        WIDTH, HEADS, kdim=widths[0], vdim=widths[1], batch_first=True
    )
    inputs = {
        "query": normal(BATCH, QUERIES, WIDTH),
        "key": normal(BATCH, KEYS, widths[0]),
        "value": normal(BATCH, KEYS, widths[1]),
    }
    assert_matches(nn.MultiHeadAttention(HEADS), module, inputs | masks, lambda **x: module(**x)[0])


@pytest.mark.parametrize("bias", [True, False])
def test_causal_self_attention(bias):
    module = torch.nn.MultiheadAttention(WIDTH, HEADS, bias=bias, batch_first=True)
    mask = torch.from_numpy(future(KEYS, KEYS))
    assert_matches(
        nn.MultiHeadAttention(HEADS, bias=bias, causal=True),
        module,
        {"query": normal(BATCH, KEYS, WIDTH)},
        lambda query: module(query, query, query, attn_mask=mask)[0],
    )


@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "activation": "gelu"}, {"bias": False}], ids=str
)
def test_encoder_layer(options):
    options = {"dim_feedforward": 12, "dropout": 0.0, **options}
    module = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, batch_first=True, **options)
    assert_matches(
        nn.TransformerEncoderLayer(HEADS, **options),
        module,
        {"x": normal(BATCH, KEYS, WIDTH), "key_padding_mask": padding(KEYS)},
        lambda x, key_padding_mask: module(x, src_key_padding_mask=key_padding_mask),
    )


def test_a_sequence_that_is_all_padding_stays_finite():
    layer, x = nn.MultiHeadAttention(HEADS), normal(2, 3, WIDTH)
    inputs = {"query": x, "key_padding_mask": np.array([[False] * 3, [True] * 3])}
    output, towards_inputs, gradients = lm.forward_backward(layer, inputs, np.ones_like(x))
    assert not output[1].any() and not towards_inputs["query"][1].any()
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_dropout_acts_on_the_weights_and_only_in_training():
    layer, x = nn.MultiHeadAttention(1, dropout=0.25, bias=False), np.ones((4000, 1, 1), np.float32)
    layer.load_state_dict({"in_proj_weight": np.ones((3, 1)), "out_proj.weight": np.ones((1, 1))})
    np.testing.assert_allclose(layer(x), 1)
    lm.seed(0)
    noisy = layer(x, mode=lm.Mode.TRAINING)
    np.testing.assert_allclose(np.unique(noisy), [0, 4 / 3], rtol=1e-6)
    assert (noisy == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_encoder_dropout_of_one_leaves_the_residual_path():
    layer = nn.TransformerEncoderLayer(HEADS, dim_feedforward=4, dropout=1.0, norm_first=True)
    x = normal(2, 3, WIDTH)
    np.testing.assert_array_equal(layer(x, mode=lm.Mode.TRAINING), x)
    assert not np.allclose(layer(x), x)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"query": normal(2, 3, 7)}, "do not make 2 heads"),
        ((normal(2, 3, 8), np.ones((2, 3), bool)), "masks are passed by name"),
        ({"query": normal(2, 3, 8), "mask": np.ones((2, 3), bool)}, "optionally key, value"),
        ({"query": normal(2, 3, 8), "key_padding_mask": np.ones((2, 3), int)}, "mask == 0"),
        ({"query": normal(2, 3, 8), "key_padding_mask": np.ones((1, 3), bool)}, r"shape \(2, 3\)"),
    ],
)
def test_wrong_inputs_are_explained(inputs, message):
    with pytest.raises(lm.LaminaError, match=message):
        nn.MultiHeadAttention(HEADS)(inputs)


def test_one_trace_serves_all_batches_and_lengths():
    """Also those that happen to equal each other, or the number of heads."""
    layer = nn.MultiHeadAttention(HEADS, causal=True)

    def inputs(batch, queries, keys):
        hidden = np.arange(keys) > np.arange(batch)[:, None]
        x = {"query": normal(batch, queries, WIDTH), "key": normal(batch, keys, WIDTH)}
        return x | {"key_padding_mask": hidden}

    layer(inputs(2, 2, 2), backend="numpy")
    with plans_made() as made:
        for sizes in itertools.product((2, 3), (2, 3, 5), (2, 3, 5)):
            x = inputs(*sizes)
            np.testing.assert_allclose(layer(x), layer(x, backend="numpy"), atol=1e-5)
    assert len(made) == 2  # the layer's, and the one that counts the keys
