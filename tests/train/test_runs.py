"""Runs that meet other runs, other trainers or other data."""

import gc
import os
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from nn.comparison import normal

import lamina as lm
from lamina import nn
from lamina.train.objectives.tally import Goal

X = normal(32, 3)
Y = X.sum(1, keepdims=True)


class Own(nn.Layer):
    def __init__(self):
        self.first, self.last = nn.Linear(3), nn.Linear(1)

    def forward(self, x):
        return self.last(self.first(x))


def trainer_of(model, folder=None, **options):
    optimizer = lm.optim.SGD(0.05)
    return lm.Trainer(
        model, loss=lm.losses.mse, optimizer=optimizer, checkpoint_dir=folder, **options
    )


@pytest.mark.parametrize("action", ["evaluate", "step"])
@pytest.mark.parametrize("other", [lambda m: m >> nn.Tanh(), lambda m: m.first], ids=["up", "down"])
def test_another_trainer_leaves_the_count_of_steps_alone(other, action, tmp_path):
    def on_epoch(*_):
        getattr(trainer_of(second := other(model)), action)(X, second(X))

    model = Own()
    trainer_of(model, tmp_path).fit(X, Y, epochs=5, batch_size=16, on_epoch=on_epoch)
    assert model.current_step == model.last.current_step == 10
    assert max(os.listdir(tmp_path)) == "step-000000010.safetensors"
    resumed = Own()
    assert len(trainer_of(resumed, tmp_path).fit(X, Y, resume=True)) == 5
    assert resumed.current_step == resumed.last.current_step == 10


def test_trainers_that_share_layers_count_their_own_steps():
    part = nn.Linear(1)
    whole = nn.Linear(3) >> part
    inner, outer = trainer_of(part), trainer_of(whole)
    for trainer in (outer, inner, outer, outer, inner):
        trainer.step(X, Y)
    assert (whole.current_step, whole[0].current_step, part.current_step) == (3, 3, 2)


def test_a_layer_that_joins_later_counts_the_models_steps():
    trainer = trainer_of(model := Own())
    trainer.step(X, Y)
    model.last = nn.Linear(1)
    trainer.step(X, Y)
    assert model.last.current_step == model.current_step == 2


def test_a_run_that_went_back_resumes_from_where_it_ended(tmp_path):
    trainer = trainer_of(Own(), tmp_path / "run")

    def on_epoch(epoch, _):
        if epoch in (0, 4):
            (trainer.restore if epoch else trainer.save)(tmp_path / "early")

    history = trainer.fit(X, Y, epochs=6, on_epoch=on_epoch)
    resumed = trainer_of(Own(), tmp_path / "run")
    assert resumed.fit(X, Y, resume=True) == history
    np.testing.assert_equal(resumed.model.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_in_use_is_refused(resume, tmp_path):
    def batches(_):  # before the first checkpoint
        with pytest.raises(lm.LaminaError, match="in use by another run"):
            trainer_of(Own(), tmp_path).fit(X, Y, resume=resume)
        return [(X, Y)]

    trainer_of(Own(), tmp_path).fit(batches)
    assert os.listdir(tmp_path) == ["step-000000001.safetensors"]


FORKING = """
import os, sys, numpy as np, lamina as lm
def batches(epoch):
    if os.fork() == 0:  # as a loader's worker
        print(flush=True)
    os.read(0, 1), os._exit(0)
options = dict(loss=lm.losses.mse, optimizer=lm.optim.SGD(1), checkpoint_dir=sys.argv[1])
lm.Trainer(lm.nn.Linear(1), **options).fit(batches)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_run_frees_its_folder_though_its_workers_live(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKING, tmp_path], **pipes) as run:
        assert run.stdout.readline()
        with pytest.raises(lm.LaminaError, match="in use by another run"):
            trainer_of(Own(), tmp_path).fit(X, Y)
        run.kill()
        assert run.wait() == -signal.SIGKILL
        assert len(trainer_of(Own(), tmp_path).fit(X, Y)) == 1
    assert len(os.listdir(tmp_path)) == 1


def test_a_finished_run_resumes_from_a_read_only_folder(tmp_path):
    history = trainer_of(Own(), tmp_path).fit(X, Y)
    tmp_path.chmod(0o555)
    try:
        assert trainer_of(Own(), tmp_path).fit(X, Y, resume=True) == history
    finally:
        tmp_path.chmod(0o755)


@pytest.mark.parametrize("form", ["arrays", "batches", "validated"])
def test_the_best_weights_are_those_for_the_present_data(form, tmp_path):
    def run(y, epochs):
        data = ([(X, y)],) if form == "batches" else (X, y)
        options = {"validation": (X, y)} if form == "validated" else {}
        trainer = trainer_of(nn.Linear(1), tmp_path)
        history = trainer.fit(*data, epochs=epochs, patience=3, resume=True, **options)
        return history, trainer.evaluate(X, y)["loss"]

    run(Y, 40)
    history, loss = run(-Y, 50)
    assert len(history) == 50
    assert loss <= 1.0001 * min(each.get("val_loss", each["loss"]) for each in history[40:])


def test_patience_that_comes_with_a_resume_restores_an_epoch_of_its_own(tmp_path):
    trainer_of(nn.Linear(1), tmp_path).fit(X, Y, epochs=3, validation=(X, -Y))
    trainer = trainer_of(nn.Linear(1), tmp_path)
    history = trainer.fit(X, Y, epochs=9, validation=(X, -Y), patience=2, resume=True)
    assert len(history) == 6 and trainer.evaluate(X, -Y)["loss"] == history[3]["val_loss"]


def test_an_epoch_does_not_go_over_those_before_it(tmp_path, monkeypatch):
    costs, cost = [], Goal.cost
    monkeypatch.setattr(Goal, "cost", lambda *given: costs.append(1) or cost(*given))
    trainer = trainer_of(nn.Linear(1))
    trainer.optimizer.lr = lm.schedules.Plateau(0.01)
    trainer.fit(X, Y, epochs=100, patience=100, progress=False)
    assert len(costs) <= 200


def test_a_dropped_trainer_is_freed_without_the_collector(tmp_path):
    gc.disable()
    try:
        trainer = trainer_of(Own(), tmp_path)
        trainer.fit(X, Y, validation=(X, Y), patience=1), trainer.step_over([(X, Y)])
        parts = [weakref.ref(each) for each in (trainer._learner, trainer._learner.updates)]
        del trainer
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


def loader(y=Y, **options):
    samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    return torch.utils.data.DataLoader(samples, batch_size=8, shuffle=True, **options)


def keep_only(folder, step):
    for path in folder.iterdir():
        if path.name != f"step-{step:09}.safetensors":
            path.unlink()


@pytest.mark.parametrize("step", [2, 4, 7])
@pytest.mark.parametrize("own", [False, True])
def test_a_shuffling_loader_resumes_with_the_same_bits(own, step, tmp_path):
    def run(seed):
        torch.manual_seed(seed)
        batches = loader(generator=torch.Generator().manual_seed(seed) if own else None)
        trainer = trainer_of(Own(), tmp_path, checkpoint_every=1, keep_checkpoints=99)
        return trainer.fit(batches, epochs=3, patience=2, resume=True), trainer.model.state_dict()

    whole = run(0)
    keep_only(tmp_path, step)
    np.testing.assert_equal(run(1), whole)


def test_batches_in_another_order_are_refused_within_an_epoch(tmp_path):
    def run(seed, noise):
        parts = np.random.default_rng(seed).permutation(32).reshape(4, 8)
        trainer = trainer_of(Own(), tmp_path, checkpoint_every=1)
        return trainer.fit([(X[rows] + noise, Y[rows]) for rows in parts], resume=True)

    run(0, 0)
    keep_only(tmp_path, 2)
    with pytest.raises(lm.LaminaError, match="samples would be repeated and skipped"):
        run(1, 0)
    assert len(run(0, 0.01)) == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_arrays_in_another_order_are_refused_within_an_epoch(shuffle, tmp_path):
    def run(x, y):
        trainer = trainer_of(Own(), tmp_path, checkpoint_every=1, keep_checkpoints=99)
        return trainer.fit(x, y, epochs=2, batch_size=8, shuffle=shuffle, resume=True)

    whole = run(X, Y)
    keep_only(tmp_path, 6)
    with pytest.raises(lm.LaminaError, match="samples would be repeated and skipped"):
        run(X[::-1], Y[::-1])
    assert run(X, Y) == whole
    keep_only(tmp_path, 4)
    assert len(run(X[::-1], Y[::-1])) == 2  # between epochs, any order will do


def test_batches_are_told_from_slightly_other_ones(tmp_path):
    def run(y):
        trainer = trainer_of(nn.Linear(1), tmp_path)
        trainer.optimizer.lr = 0
        return len(trainer.fit(loader(y), epochs=99, patience=2, resume=True))

    epochs = run(Y)
    assert run(Y) == epochs  # in another order, they are the same data
    assert run(Y * 1.01) >= epochs + 2


def test_another_number_of_samples_is_refused_within_an_epoch(tmp_path):
    trainer_of(Own(), tmp_path, checkpoint_every=1).fit(X, Y, batch_size=8)
    keep_only(tmp_path, 2)
    with pytest.raises(lm.LaminaError, match="samples=32, but now it is 30"):
        trainer_of(Own(), tmp_path).fit(X[2:], Y[2:], batch_size=8, resume=True)
