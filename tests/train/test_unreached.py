"""Parameters that no gradient reaches, against PyTorch, whose optimisers pass over them."""

import numpy as np
import pytest
import torch
from nn.comparison import assert_close, normal

import lamina as lm
from lamina import nn

X, Y = normal(8, 3), normal(8, 3, seed=1)
OPTIMIZERS = {
    "AdamW": {"weight_decay": 0.5},
    "SGD": {"momentum": 0.9, "weight_decay": 0.5},
    "RMSprop": {"momentum": 0.9, "weight_decay": 0.5},
}
BARRIERS = {
    "stop_gradient": lambda a, b, stop: a + stop(b),
    "unused": lambda a, b, stop: a,
    "argmax": lambda a, b, stop: a + b.argmax(1)[:, None],
    "comparison": lambda a, b, stop: a * (b > 0),
    "zero, but reached": lambda a, b, stop: a + 0 * b,
    "floor": lambda a, b, stop: a + library(b).floor(b * b),
    "round": lambda a, b, stop: a + library(b).round(b),
    "sign": lambda a, b, stop: a + library(b).sign(b),
}


def library(x):
    return torch if isinstance(x, torch.Tensor) else np


@pytest.mark.parametrize("accumulated", [False, True])
@pytest.mark.parametrize("barrier", BARRIERS.values(), ids=BARRIERS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_parameter_rests_while_no_gradient_reaches_it(name, barrier, accumulated):
    model = (nn.Linear(3) + nn.Linear(3)).build(X)
    twin = torch.nn.ModuleList([torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)])
    twin.load_state_dict({key: torch.tensor(value) for key, value in model.state_dict().items()})
    ours = getattr(lm.optim, name)(0.01, **OPTIMIZERS[name])
    theirs = getattr(torch.optim, name)(twin.parameters(), 0.01, **OPTIMIZERS[name])
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=ours)

    def both(a, b, stop):
        return a + b

    for join in (both, barrier, both):  # the first step leaves momentum behind
        trainer.loss = lambda out, y, join=join: lm.losses.mse(join(*out, lm.ops.stop_gradient), y)
        trainer.step_over([(X, Y)]) if accumulated else trainer.step(X, Y)
        theirs.zero_grad()
        output = join(*(layer(torch.tensor(X)) for layer in twin), torch.detach)
        torch.nn.functional.mse_loss(output, torch.tensor(Y)).backward()
        theirs.step()
        for key, value in model.state_dict().items():
            assert_close(value, twin.state_dict()[key].numpy())


def test_forward_backward_gives_zeros_where_no_gradient_arrives():
    grads = lm.forward_backward(nn.Linear(3).map(lm.ops.stop_gradient), X, Y)[2]
    assert len(grads) == 2 and not any(each.any() for each in grads.values())


def test_the_zero_slope_of_a_step_meets_no_infinite_one():
    model = nn.Linear(3).map(lambda y: np.floor(np.sqrt(y * 0)))
    assert not lm.forward_backward(model, X, Y)[1].any()


@pytest.mark.parametrize("barrier", ["stop_gradient", "unused", "argmax"])
def test_a_parameter_within_a_cell_rests_too(barrier):
    class Cell(nn.Cell):
        def __init__(self):
            super().__init__()
            self.used, self.other = nn.Linear(3), nn.Linear(3)

        def initial_state(self, batch):
            return X[:batch] * 0

        def forward(self, pair):
            x, h = pair  # `used` reaches the output only through the state
            return BARRIERS[barrier](h, self.other(x), lm.ops.stop_gradient), self.used(x + h)

    x = normal(4, 4, 3)
    model = nn.RNN(Cell()).map(lambda result: result[0]).build(x)
    before = model.state_dict()
    lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.AdamW(0.1)).step(x, x)
    for key, value in model.state_dict().items():
        assert (value == before[key]).all() == ("other" in key), key
