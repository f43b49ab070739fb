"""Holding a layer against PyTorch, and against its own finite differences."""

import numpy as np
import torch

import lamina as lm
from lamina import tables


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=2e-5):
    pairs = zip(tables.flatten(actual)[0], tables.aligned(actual, expected), strict=True)
    for one, other in pairs:
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def assert_values(actual, expected, tolerance=1e-4):
    """The elements of one array, in row-major order."""
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=tolerance, atol=tolerance)


def randomized(layer, x):
    """`layer`, built, without the ones and zeros that would hide a missing factor or term."""
    state = layer.build(x).state_dict()
    drawn = {key: normal(*state[key].shape, seed=at) / 2 for at, key in enumerate(state, 1)}
    positive = {key: abs(drawn[key]) + 0.5 for key in drawn if key.endswith("running_var")}
    return layer.load_state_dict(drawn | positive)


def check(layer, function, x, mode=lm.Mode.TRAINING):
    """Compare output, gradients and statistics with `function(x, **state)` in PyTorch.

    Dots in the keys of the state become underscores, and leading digits gain a "p".
    """
    state = randomized(layer, x).state_dict()
    check_differences(layer, x, mode)
    layer.load_state_dict(state)

    learning = layer.collection("trainable").keys()
    held = {key: torch.tensor(state[key]).double().requires_grad_(key in learning) for key in state}
    inputs = tables.map_leaves(lambda array: torch.tensor(array).double().requires_grad_(), x)
    names = {key: "p" * key[0].isdigit() + key.replace(".", "_") for key in held}
    y = function(inputs, **{names[key]: value for key, value in held.items()})
    grad_output = normal(*y.shape, seed=99)
    y.backward(torch.tensor(grad_output).double())
    wanted = inputs, {key: held[key] for key in learning}
    gradients = tables.map_leaves(lambda t: 0 * t.detach() if t.grad is None else t.grad, wanted)
    expected = tables.map_leaves(lambda tensor: tensor.detach().numpy(), (y, *gradients))

    output = layer(x, mode=mode)
    assert output.dtype == np.float32
    assert_close(output, expected[0])
    assert_close(lm.forward_backward(layer, x, grad_output, mode), expected)
    assert_close(layer.state_dict(), {key: value.detach().numpy() for key, value in held.items()})


def check_differences(layer, x, mode):
    """On the float64 reference, each gradient must predict the change along a direction."""
    x, state = tables.map_leaves(np.float64, x), layer.state_dict()
    weights = normal(*layer(x, mode=mode, backend="numpy").shape, seed=98)
    _, grad_input, grads = lm.forward_backward(layer, x, weights, mode, backend="numpy")

    def objective(x, changes):
        layer.load_state_dict(state | changes)
        return (layer(x, mode=mode, backend="numpy") * weights).sum()

    def compare(gradient, ahead, behind, rise):
        run = np.float64(ahead) - np.float64(behind)
        scale = abs(gradient * run).sum()
        assert abs((gradient * run).sum() - rise) <= 1e-5 * scale + 1e-12

    leaves, structure = tables.flatten(x)
    for index, gradient in enumerate(tables.aligned(x, grad_input)):
        step = 1e-6 * normal(*gradient.shape, seed=97)
        ends = leaves[index] + step, leaves[index] - step
        moved = [structure.fill([*leaves[:index], end, *leaves[index + 1 :]]) for end in ends]
        compare(gradient, *ends, objective(moved[0], {}) - objective(moved[1], {}))
    for key, gradient in grads.items():
        # Parameters are stored in float32, so the step is measured after rounding.
        ends = [state[key] + sign * normal(*gradient.shape, seed=96) for sign in (2e-6, -2e-6)]
        compare(gradient, *ends, objective(x, {key: ends[0]}) - objective(x, {key: ends[1]}))
