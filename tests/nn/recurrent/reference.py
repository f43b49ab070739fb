"""Running a step function over sequences in float64 PyTorch, and holding a layer against it."""

import numpy as np
import torch

import lamina as lm
from lamina import nn, tables
from nn.comparison import assert_close, normal, randomized

LENGTHS = np.array([2, 4, 0, 1, 4])


def padded(lengths, time, *features, value=np.nan):
    """Batch-major sequences, with `value` in their padding."""
    x = normal(len(lengths), time, *features)
    x[np.arange(time) >= np.reshape(lengths, (-1, 1))] = value
    return x


def random_like(table, seed):
    leaves, structure = tables.flatten(table)
    return structure.fill(normal(*np.shape(x), seed=seed + at) for at, x in enumerate(leaves))


def zipped(function, *parts):
    """`function` of the leaves that face each other."""
    columns = [tables.aligned(parts[0], part) for part in parts]
    return tables.flatten(parts[0])[1].fill(map(function, *columns))


def unrolled(step, x, lengths, state, reverse=False, mixes_rows=False):
    """Each step on the rows that it has or, if `mixes_rows`, on all, with zeros as padding."""
    outputs = {}
    for t in range(x.shape[1])[:: -1 if reverse else 1]:
        alive = torch.arange(len(x)) if lengths is None else torch.where(t < lengths)[0]
        if mixes_rows:
            result = step(torch.zeros_like(x[:, t]).index_copy(0, alive, x[alive, t]), state)
            y, update = _rows(result, alive)
        else:
            y, update = step(*_rows((x[:, t], state), alive))
        blank = tables.map_leaves(lambda y: y.new_zeros(len(x), *y.shape[1:]), y)
        outputs[t], state = _replaced((blank, state), alive, (y, update))
    return zipped(lambda *ys: torch.stack(ys, 1), *map(outputs.get, sorted(outputs))), state


def _rows(table, rows):
    return tables.map_leaves(lambda tensor: tensor[rows], table)


def _replaced(table, rows, values):
    return zipped(lambda old, new: old.index_copy(0, rows, new), table, values)


def _tensor(array):
    tensor = torch.tensor(array)
    return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor


def check(layer, function, given, mode=lm.Mode.TRAINING, backend="cpu"):
    """Compare results and all gradients with `function(parameters, *given)` in PyTorch."""
    held = tables.map_leaves(_tensor, randomized(layer, given).state_dict())
    inputs = tables.map_leaves(_tensor, given)
    result = function(held, *inputs)
    expected = tables.map_leaves(lambda y: y.detach().numpy(), result)
    cotangents = random_like(expected, 50)
    terms = zipped(lambda y, weights: (y * torch.tensor(weights)).sum(), result, cotangents)
    sum(tables.flatten(terms)[0]).backward()
    learning = {key: held[key] for key in layer.collection("trainable")}
    gradients = tables.map_leaves(
        lambda x: np.zeros(x.shape) if x.grad is None else x.grad.numpy(), (inputs, learning)
    )
    assert all(np.isfinite(x).all() for x in tables.flatten((expected, gradients))[0])
    assert_close(layer(given, mode=mode, backend=backend), expected, 1e-4)
    actual = lm.forward_backward(layer, given, cotangents, mode, backend)
    assert_close(actual, (expected, *gradients), 1e-4)
    assert_close(layer.state_dict(), tables.map_leaves(lambda x: x.detach().numpy(), held))


def check_cell(cell, step, x, lengths=LENGTHS, *, reverse=False, mixes_rows=False, **options):
    """Compare `nn.RNN(cell)`, from a random state, with `step(parameters, x, state)`."""

    def function(held, x, lengths, state):
        parameters = below(held, "cell")
        return unrolled(
            lambda *pair: step(parameters, *pair), x, lengths, state, reverse, mixes_rows
        )

    state = random_like(nn.StackedCell([cell]).initial_state(len(x))[0], 10)
    check(nn.RNN(cell, reverse=reverse), function, (x, lengths, state), **options)


def below(parameters, path):
    """The parameters under `path`, by the rest of their keys."""
    inside = [key for key in parameters if key.startswith(f"{path}.")]
    return {key.removeprefix(f"{path}."): parameters[key] for key in inside}


def gru(p, x, h):
    h = torch.gru_cell(x, h, p["weight_ih"], p["weight_hh"], p["bias_ih"], p["bias_hh"])
    return h, h


def lstm(p, x, state, activation=torch.tanh, **options):
    """TensorFlow's LSTM cell, on PyTorch's parameters."""

    def clipped(value, option):
        return value.clamp(-options[option], options[option]) if option in options else value

    h, c = state
    gates = x @ p["weight_ih"].T + p["bias_ih"] + h @ p["weight_hh"].T + p["bias_hh"]
    i, f, g, o = gates.chunk(4, 1)
    i = torch.sigmoid(i + p.get("weight_ci", 0) * c)
    f = torch.sigmoid(f + p.get("weight_cf", 0) * c + options.get("forget_bias", 0))
    c = clipped(f * c + i * activation(g), "cell_clip")
    h = torch.sigmoid(o + p.get("weight_co", 0) * c) * activation(c)
    h = clipped(h @ p["weight_hr"].T, "projection_clip") if "weight_hr" in p else h
    return h, (h, c)
