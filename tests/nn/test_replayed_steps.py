"""A replayed graph reads the step counters that the traced model read."""

import pickle

import numpy as np

import lamina as lm
from lamina import nn

X = np.zeros((2, 1), np.float32)


class Clock(nn.Layer):
    def forward(self, x):
        return x * 10 + self.current_step + 0 * self.get_parameter("w", 1)


def trained(model, steps):
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.0))
    for _ in range(steps):
        trainer.step(X, X)
    return model


def test_each_trained_part_keeps_its_count():
    first, second = trained(Clock(), 2), trained(Clock(), 3)
    replayed = nn.GraphLayer(lm.trace(first >> second, X))
    assert replayed.state_dict().keys() == {"0.w", "1.w"}
    assert (replayed(X) == 23).all() and (pickle.loads(pickle.dumps(replayed))(X) == 23).all()
    trained(second, 1)
    assert (replayed(X) == 24).all()


def test_a_surrounding_trainer_gives_its_count():
    model = nn.GraphLayer(lm.trace(Clock(), X)) >> nn.Identity()
    assert (trained(model, 3)(X) == 3).all()
