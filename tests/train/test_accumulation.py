"""A split step, and gradient accumulation on top of it."""

import copy
from functools import partial

import numpy as np
import pytest
from nn.comparison import assert_close, normal

import lamina as lm
from lamina import nn
from lamina.train.step.accumulation import SplitStep

X, Y = normal(22, 2, 4, 4), np.arange(22) % 3


def trainer_of(*middle, **options):
    convolution = nn.Conv2d(3, 3, weight_regularizer=lm.L1L2(l2=0.1))
    return lm.Trainer(
        convolution.compose(*middle, nn.Tanh(), nn.Flatten(), nn.Linear(3)).build(X),
        loss=partial(lm.losses.cross_entropy, weight=[1, 2, 3], ignore_index=0),
        optimizer=lm.optim.Adam(0.01),
        metrics=[lm.metrics.accuracy, lm.metrics.auc],
        **options,
    )


def test_accumulated_batches_are_one_large_batch():
    small = trainer_of(clip_norm=0.5)
    large = copy.deepcopy(small)
    options = {"epochs": 3, "progress": False}
    lm.seed(2)
    found = small.fit(X, Y, batch_size=4, accumulate=4, **options)
    lm.seed(2)
    assert_close(list(found), list(large.fit(X, Y, batch_size=16, **options)))
    loss = small.step_over([(X[:1], Y[:1]), (X[1:], Y[1:])])  # nothing in the first counts
    assert loss == pytest.approx(large.step(X, Y), rel=1e-5)
    assert_close(small.model.state_dict(), large.model.state_dict())
    assert small.model.current_step == large.model.current_step == 7


def test_uneven_and_empty_shards_are_weighted_by_their_samples():
    model = nn.Linear(1, bias=False, weight_init=0)
    first = lm.Trainer(model, loss=lambda output, _: output.mean(), optimizer=lm.optim.SGD(1))
    workers = [copy.deepcopy(first)._learner for _ in range(3)]
    ones, five = np.ones((3, 1)), np.full((1, 1), 5.0)
    total = (
        SplitStep(workers[0]).gradients(ones, ones)[0]
        + SplitStep(workers[1]).gradients(five, five)[0]
    )
    total += SplitStep(workers[2]).zeros(five, five)
    assert total.dtype == np.float32 and total.tolist() == [0, 4, 4, 8]
    for worker in workers:
        SplitStep(worker).apply(total)
        assert worker.model.state_dict() == {"weight": -2}


def test_running_statistics_are_averaged_and_wait_for_the_update():
    trainer = lm.Trainer(nn.BatchNorm().build(X), loss=lm.losses.mse, optimizer=lm.optim.SGD(0))
    with pytest.raises(FloatingPointError):
        trainer.step_over([(X, X), (X, X * np.nan)])
    assert not trainer.model.state_dict()["running_mean"].any()
    trainer.step_over([(X[:4], X[:4]), (X[4:], X[4:])])
    assert_close(trainer.model.state_dict()["running_mean"], 0.1 * X.mean((0, 2, 3)))


def test_each_part_has_its_own_noise():
    split = SplitStep(trainer_of(nn.Dropout())._learner)
    first, again, second = (split.gradients(X, Y, part)[0] for part in (0, 0, 1))
    assert (first == again).all() and (first != second).any()


def test_freezing_and_options_act_on_the_next_update():
    halved = trainer_of()
    whole = copy.deepcopy(halved)
    for change in (lambda t: t, lambda t: t.model.freeze("0"), lambda t: t.model.unfreeze()):
        for trainer in (halved, whole):
            change(trainer)
            trainer.optimizer.lr /= 2
        halved.step_over([(X, Y)]), whole.step(X, Y)
        assert_close(halved.model.state_dict(), whole.model.state_dict())
