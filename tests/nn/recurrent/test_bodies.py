"""The scan's passes on bodies of every awkward form. Each formula runs in PyTorch as it is."""

import numpy as np
import pytest
import torch

from lamina import nn

from .reference import LENGTHS, check_cell, padded

WIDTH = 4


class Formula(nn.Cell):
    """`formula(m, p, x, *state)`, where `m` is NumPy and `p(name, *shape)` a parameter."""

    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def initial_state(self, batch):
        return [np.zeros((batch, WIDTH))] * (self.formula.__code__.co_argcount - 3)

    def forward(self, pair):
        x, state = pair
        y, *state = self.formula(
            np, lambda name, *shape: self.get_parameter(name, shape), x, *state
        )
        return y, state


def dense(m, p, x, name="w"):
    return m.tanh(x @ p(name, x.shape[-1], WIDTH))


def twice(y):
    return y, y


def heads(x):
    return x.reshape(len(x), 2, 2)


def softmax(m, x):
    return m.exp(x) / m.exp(x).sum(axis=-1, keepdims=True)


def attending(m, p, x, h):
    memory = p("memory", 6, WIDTH)
    return twice(softmax(m, (x + h) @ memory.T) @ memory)


def two_layers(m, p, x, a, b):
    a = dense(m, p, x + a)
    b = dense(m, p, dense(m, p, a, "between") + b)
    return dense(m, p, m.concatenate([x, a, b], axis=1), "out"), a, b


SEPARATE = {
    "stateless": lambda m, p, x: (dense(m, p, x),),
    "input as output": lambda m, p, x, h: (x, dense(m, p, h + x)),
    "old state as output": lambda m, p, x, h: (h, dense(m, p, h + x)),
    "input as state": lambda m, p, x, h: (dense(m, p, h), x),
    "unchanged state": lambda m, p, x, h: (dense(m, p, x * h), h),
    "unread state": lambda m, p, x, h: twice(dense(m, p, x)),
    "unread input": lambda m, p, x, h: twice(dense(m, p, h)),
    "constant state": lambda m, p, x, h: (x * h, m.ones_like(h)),
    "constant output": lambda m, p, x, h: (m.ones_like(h), h + x),
    "parameter as state": lambda m, p, x, h: (x * h, m.broadcast_to(p("b", WIDTH), h.shape)),
    "parameter as output": lambda m, p, x, h: (m.broadcast_to(p("b", WIDTH), h.shape), h + x),
    "swapped states": lambda m, p, x, a, b: (a * x, b, a),
    "rotated states": lambda m, p, x, a, b, c: (a, b, c, dense(m, p, a + x)),
    "delay line": lambda m, p, x, a, b: (dense(m, p, b), x, a),
    "equal states": lambda m, p, x, a, b: (a, *twice(dense(m, p, a * b + x))),
    "table of outputs": lambda m, p, x, h: ({"a": [h, h], "b": x.sum(axis=1)}, h * x),
    "state in two products": lambda m, p, x, h: twice(dense(m, p, dense(m, p, h) + x)),
    "product of the state alone": lambda m, p, x, h: (x + h, h @ p("w", WIDTH, WIDTH)),
    "shifted features": lambda m, p, x, h: twice(m.roll(h, 1, 1) + x),
    "flipped features": lambda m, p, x, h: (x * h, m.flip(h, (1,))),
    "joined product": lambda m, p, x, h: twice(dense(m, p, m.concatenate([x, h], axis=1))),
    "join with a constant": lambda m, p, x, h: twice(
        dense(m, p, m.concatenate([x, m.ones_like(x), h], axis=1))
    ),
    "computed weight": lambda m, p, x, h: twice(m.tanh((x + h) @ m.exp(p("w", WIDTH, WIDTH) - 2))),
    "scalar weight": lambda m, p, x, h: twice(p("a") * h + (1 - p("a")) * x),
    "vector product": lambda m, p, x, h: twice(m.tanh(x * (h @ p("v", WIDTH))[:, None])),
    "rows of several entries": lambda m, p, x, h: twice(
        m.tanh((x + h).reshape(-1, 2) @ p("w", 2, 2) + p("b", 2)).reshape(h.shape)
    ),
    "weight on each head": lambda m, p, x, h: twice(
        m.tanh(heads(x + h) @ p("w", 2, 2) * p("g", 2, 1)).reshape(h.shape)
    ),
    "weight on the left": lambda m, p, x, h: twice((p("w", 2, 2) @ heads(x + h)).reshape(h.shape)),
    "batched weights": lambda m, p, x, h: twice(
        (heads(x + h)[:, :, None] @ p("w", 2, 2, 2)).reshape(h.shape)
    ),
    "product within rows": lambda m, p, x, h: twice(m.tanh(heads(h) @ heads(x)).reshape(h.shape)),
    "transposed product": lambda m, p, x, h: twice(m.tanh(p("w", WIDTH, WIDTH) @ (x + h).T).T),
    "einsum": lambda m, p, x, h: twice(m.tanh(m.einsum("bi,bj,ijk->bk", x, h, p("w", 4, 4, 4)))),
    "stacked on a new first axis": lambda m, p, x, h: twice(m.stack([x, h]).mean(axis=0)),
    "picked features": lambda m, p, x, h: twice(m.tanh(h[:, [2, 0, 0, 1]] + x)),
    "cumulative sum": lambda m, p, x, h: twice(m.tanh(m.cumsum(h * x, 1))),
    "maximum": lambda m, p, x, h: twice(x + m.amax(h, axis=1, keepdims=True)),
    "choice": lambda m, p, x, h: twice(m.where(x > 0, dense(m, p, h), x)),
    "undefined at zero": lambda m, p, x, h: twice(dense(m, p, h + x / (x * x).sum(1)[:, None])),
    "attention": attending,
    "two layers": two_layers,
}
MIXING = {
    "mean of the batch": lambda m, p, x, h: twice(dense(m, p, x + h - (x * h).mean(axis=0))),
    "mean of everything": lambda m, p, x, h: twice(dense(m, p, x + h) * h.mean()),
    "first row": lambda m, p, x, h: twice(dense(m, p, x + h[0])),
    "flipped rows": lambda m, p, x, h: twice(m.flip(h, (0,)) + x),
    "attention among rows": lambda m, p, x, h: twice(softmax(m, h @ x.T) @ dense(m, p, h)),
    "a parameter for each row": lambda m, p, x, h: twice(m.tanh(x + h * p("g", len(x), 1))),
    "reshaped across rows": lambda m, p, x, h: twice(h.reshape(WIDTH, -1).T + x),
}
FORMULAS = SEPARATE | MIXING


def check_formula(name, x, lengths, **options):
    def step(parameters, x, state):
        y, *state = FORMULAS[name](torch, lambda name, *_: parameters[name], x, *state)
        return y, state

    check_cell(Formula(FORMULAS[name]), step, x, lengths, mixes_rows=name in MIXING, **options)


@pytest.mark.parametrize("name", FORMULAS)
def test_ragged(name):
    check_formula(name, padded(LENGTHS, 4, WIDTH), LENGTHS)
