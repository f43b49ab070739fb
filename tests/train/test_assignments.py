"""An assignment to a trainer, an optimiser or a schedule acts, or is an error."""

import os

import numpy as np
import pytest
from nn.comparison import normal

import lamina as lm
from lamina import nn
from lamina.train.optimization.schedules import (
    Cosine,
    Exponential,
    Plateau,
    Polynomial,
    Step,
    WarmUp,
)

X, Y = normal(8, 3), normal(8, 2, seed=1)


def network():
    lm.seed(0)
    return (nn.Linear(3) >> nn.Linear(2)).build(X)


def trainer_of(model, **options):
    return lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1), **options)


@pytest.mark.parametrize("name", ["clip_norm", "clip_value", "lr_scale", "train", "metrics"])
def test_an_assigned_option_acts_like_a_given_one(name):
    def run(assigns):
        trainer = trainer_of(model := network())
        trainer.fit(X, Y, shuffle=False)
        values = {"lr_scale": {"0": 0.5}, "train": [model[1]], "metrics": [lm.metrics.mae]}
        if assigns:
            setattr(trainer, name, values.get(name, 0.01))
        else:
            trainer = trainer_of(model, **{name: values.get(name, 0.01)})
        assert getattr(trainer, name)
        return trainer.fit(X, Y, shuffle=False), model.state_dict()

    np.testing.assert_equal(run(True), run(False))


def test_where_and_how_often_to_save_can_be_assigned(tmp_path):
    trainer = trainer_of(network())
    trainer.checkpoint_dir, trainer.checkpoint_every, trainer.keep_checkpoints = tmp_path, 1, 2
    trainer.fit(X, Y, batch_size=2)
    assert sorted(os.listdir(tmp_path)) == [f"step-00000000{n}.safetensors" for n in (3, 4)]
    trainer.checkpoint_dir = None
    with pytest.raises(lm.LaminaError, match="while fit is running"):
        trainer.fit(X, Y, on_epoch=lambda *_: setattr(trainer, "log_dir", tmp_path))
    trainer.log_dir = tmp_path / "logs"
    trainer.fit(X, Y)
    assert os.listdir(tmp_path / "logs")


def test_a_refused_assignment_to_a_trainer_changes_nothing():
    trainer = trainer_of(network(), clip_norm=1, lr_scale={"0": 2})
    for name in ("clip_nrom", "clip_norm", "model", "learning_rate", "checkpoint_every", "train"):
        with pytest.raises(lm.LaminaError):
            setattr(trainer, name, -1)
    with pytest.raises(TypeError):
        trainer.lr_scale["0"] = 3
    assert (trainer.clip_norm, trainer.lr_scale, trainer.train) == (1, {"0": 2}, None)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_only_optimizers_of_ones_own_take_any_attribute(name):
    kind = getattr(lm.optim, name)
    with pytest.raises(lm.LaminaError, match=r"no option 'learning_rate'.*lr.*weight_decay"):
        kind(0.1).learning_rate = 0.5
    own = type("Own", (kind,), {"__module__": __name__})(0.1)
    own.learning_rate = 0.5
    assert own.settings()["learning_rate"] == 0.5


@pytest.mark.parametrize(
    "schedule",
    [Step(1, 0.5, every=1), Exponential(1, 0.5), Polynomial(1, 9), Cosine(1, 9), WarmUp(1, 1)],
)
@pytest.mark.parametrize("name", ["lr", "misspelt"])
def test_a_compiled_schedule_is_fixed(schedule, name):
    with pytest.raises(lm.LaminaError, match="is fixed"):
        setattr(schedule, name, 2)
    assert schedule(0) == 1


def test_a_plateau_follows_its_attributes():
    trainer = trainer_of(network())
    trainer.optimizer.lr = plateau = Plateau(0.1)
    trainer.step(X, Y)
    plateau.lr = 0
    assert trainer.step(X, Y) == trainer.step(X, Y)
    for name in ("factor", "patiense"):
        with pytest.raises(lm.LaminaError, match=name):
            setattr(plateau, name, 2)
