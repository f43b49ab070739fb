"""A run that is stopped in any way, and resumed, ends with the bits of one that was not."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

import lamina as lm
from lamina.train.step.learner import Learner
from train import resumable
from train.resumable import X, Y, fit, trainer_in
from train.test_weights import FIXTURES, full_disk, mutations

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def saved(folder):
    return sorted(folder.glob("step-*"))


def newest(folder):
    """Weights, optimiser, random state and history: all of it is in there."""
    return safetensors.numpy.load_file(saved(folder)[-1])


def batches(epoch):
    rows = np.random.default_rng(epoch).permutation(100)
    return ((X[part], Y[part]) for part in np.split(rows, 10))


@pytest.mark.parametrize(
    ("data", "options"),
    [((), {}), ((), {"accumulate": 3}), ((batches,), {})],
    ids=["arrays", "accumulated", "function"],
)
def test_each_checkpoint_leads_to_the_same_end(data, options, tmp_path):
    whole = trainer_in(tmp_path / "whole", checkpoint_every=2, keep_checkpoints=99)
    history = fit(whole, *data, **options)
    for path in saved(tmp_path / "whole")[::4] + saved(tmp_path / "whole")[-1:]:
        (folder := tmp_path / path.stem).mkdir()
        shutil.copy(path, folder)
        lm.seed(99)
        resumed = trainer_in(folder)
        np.testing.assert_equal(fit(resumed, *data, **options), history)
        np.testing.assert_equal(resumed.model.state_dict(), whole.model.state_dict())
        np.testing.assert_equal(newest(folder), newest(tmp_path / "whole"))


def stop_at_random(folder, number, random):
    """Start a run without end, and send it a signal soon after it has finished another epoch."""
    command = [sys.executable, resumable.__file__, folder, "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(b"epoch") for line in process.stdout), process.stderr.read()
            time.sleep(random.uniform(0, 0.02))
            process.send_signal(number)
            output, errors = map(bytes.decode, process.communicate(timeout=300))
        finally:
            process.kill()
    assert process.returncode == -number and "damaged" not in errors, errors
    return output


def assert_ends_as_undisturbed(folder):
    epochs, whole = int(saved(folder)[-1].stem[5:]) // 10 + 2, folder.with_name("whole")
    fit(trainer_in(whole, checkpoint_every=None), epochs=epochs, progress=False)
    lm.seed(99)
    fit(trainer_in(folder), epochs=epochs, progress=False)
    np.testing.assert_equal(newest(folder), newest(whole))
    assert len(os.listdir(folder)) == 3


@posix
def test_a_run_survives_being_killed_twenty_times(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(20):
        stop_at_random(tmp_path / "killed", signal.SIGKILL, random)
    assert_ends_as_undisturbed(tmp_path / "killed")


@posix
def test_a_run_survives_real_signals_and_ends_as_they_ask(tmp_path):
    random = np.random.default_rng(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        output = stop_at_random(tmp_path / "stopped", number, random)
        step = int(saved(tmp_path / "stopped")[-1].stem[5:])
        assert f"stopped, with a checkpoint of step {step};" in output
    assert_ends_as_undisturbed(tmp_path / "stopped")


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def interruption(request):
    """A signal that raises KeyboardInterrupt, and so spares the test's process."""
    previous = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    signal.signal(request.param, previous)


@pytest.mark.parametrize(("where", "step"), [("step", 13), ("data", 13), ("validation", 20)])
def test_a_signal_takes_a_checkpoint_at_once(interruption, where, step, tmp_path, monkeypatch):
    history = fit(trainer_in(tmp_path / "whole"), batches)
    lm.seed(0)
    trainer, run = trainer_in(tmp_path / "cut", checkpoint_every=None), Learner.run

    def press(place):
        if (place, trainer.model.current_step) == (where, step):
            signal.raise_signal(interruption)

    def watched(learner, purpose, x, y):
        readings = run(learner, purpose, x, y)
        press("validation" if purpose.name == "EVALUATE" else "step")
        return readings

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "run", watched)
        fit(trainer, lambda epoch: (press("data") or b for b in batches(epoch)), prefetch=False)
    assert saved(tmp_path / "cut")[-1].name == f"step-{step:09}.safetensors"
    assert signal.getsignal(interruption) is signal.default_int_handler
    np.testing.assert_equal(fit(trainer_in(tmp_path / "cut"), batches), history)


@pytest.mark.parametrize(
    ("data", "accumulate"),
    [(lambda: (X, Y), 1), (lambda: (X, Y), 3), (lambda: (batches(0),), 1)],
    ids=["arrays", "accumulated", "iterator"],
)
def test_a_run_that_was_stopped_after_its_last_step(data, accumulate, tmp_path, monkeypatch):
    def run(folder):
        trainer = trainer_in(tmp_path / folder, checkpoint_every=1)
        history = fit(trainer, *data(), epochs=1, validation=None, accumulate=accumulate)
        return history, trainer.model.state_dict()

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("lamina.train.fit.progress.Progress.end_training", sys.exit)
        run("cut")
    lm.seed(0)
    np.testing.assert_equal(run("whole"), run("cut"))


def test_damaged_checkpoints_are_passed_over(tmp_path):
    history = fit(trainer_in(tmp_path))
    before, paths = newest(tmp_path), saved(tmp_path)
    paths[-1].write_bytes(paths[-1].read_bytes()[:-1])
    with pytest.warns(match=rf"{paths[-1].name}' is damaged.* resuming from .*{paths[-2].name}"):
        np.testing.assert_equal(fit(trainer_in(tmp_path)), history)
    np.testing.assert_equal(newest(tmp_path), before)
    for path in paths:
        path.write_bytes(b"")
    with pytest.raises(lm.LaminaError, match="no checkpoint can be resumed"):
        fit(trainer_in(tmp_path))


def test_mutated_checkpoints_give_a_result_or_our_error(tmp_path):
    path, trainer = tmp_path / "mutant", trainer_in(tmp_path)
    content = (FIXTURES / "checkpoint-1.safetensors").read_bytes()
    unsigned = safetensors.numpy.save(safetensors.numpy.load(content))
    trainer.restore(FIXTURES / "checkpoint-1.safetensors")
    state = trainer.model.build(X).state_dict()
    for mutant in [*mutations(content, 300), *mutations(unsigned, 100)]:
        path.write_bytes(mutant)
        try:
            trainer.restore(path)
        except lm.LaminaError as error:
            assert "mutant" in str(error)
        np.testing.assert_equal(trainer.model.state_dict(), state)


def test_a_full_disk_loses_no_checkpoint(tmp_path, monkeypatch):
    fit(trainer_in(tmp_path, keep_checkpoints=1), epochs=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(lm.LaminaError, match="No space"):
        fit(trainer_in(tmp_path, keep_checkpoints=1))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@posix
def test_a_write_that_the_system_cuts_short_loses_no_checkpoint(tmp_path):
    fit(trainer_in(tmp_path, keep_checkpoints=1), epochs=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code = (
        "import resource, sys, resumable; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); "
        "resumable.fit(resumable.trainer_in(sys.argv[1], keep_checkpoints=1))"
    )
    command = [sys.executable, "-B", "-c", code, tmp_path]
    run = subprocess.run(command, cwd=FIXTURES.parent, capture_output=True, text=True)
    assert "FileError: cannot write" in run.stderr and "step-000000012" in run.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_format_version_1_stays_resumable(tmp_path):
    """The fixture is step 24 of `resumable`, and the figures are from the run that wrote it."""
    shutil.copy(FIXTURES / "checkpoint-1.safetensors", tmp_path / "step-24.safetensors")
    lm.seed(99)
    losses = [results["loss"] for results in fit(trainer_in(tmp_path))]
    assert losses == pytest.approx([0.9305, 0.55797, 0.55669, 0.41095], rel=1e-3)


def test_what_on_epoch_changed_is_kept_unless_the_user_chose_anew(tmp_path):
    def run(folder, epochs, lr=0.08):
        trainer = trainer_in(tmp_path / folder, optimizer=lm.optim.Adam(lr))
        trainer.model.freeze("0")

        def on_epoch(epoch, _):
            trainer.optimizer.lr /= 2
            if epoch == 0:
                trainer.model.unfreeze().freeze("4.bias")

        fit(trainer, epochs=epochs, on_epoch=on_epoch)
        return trainer.optimizer.lr

    run("whole", 4), lm.seed(0)
    assert [run("parts", epochs) for epochs in (1, 2, 4)] == [0.04, 0.02, 0.005]
    np.testing.assert_equal(newest(tmp_path / "parts"), newest(tmp_path / "whole"))
    assert [run("parts", epochs, lr=0.5) for epochs in (5, 6)] == [0.25, 0.125]


def test_a_run_that_was_ended_stays_ended(tmp_path):
    for _ in range(2):
        assert len(fit(trainer_in(tmp_path), on_epoch=lambda epoch, _: True)) == 1
    assert len(fit(trainer_in(tmp_path), epochs=2)) == 2


def test_a_loop_of_ones_own_saves_and_restores(tmp_path):
    first, second, path = trainer_in(tmp_path), trainer_in(tmp_path), tmp_path / "mine"
    first.step(X, Y), first.save(path)
    expected = [first.step(X, Y) for _ in range(3)]
    for trainer in (first, second):
        trainer.restore(path)
        assert [trainer.step(X, Y) for _ in range(3)] == expected
    lm.load_weights(second.model, path)
    lm.save_weights(second.model, path)
    with pytest.raises(lm.LaminaError, match="holds weights alone"):
        second.restore(path)


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    shutil.copy(FIXTURES / "checkpoint-1.safetensors", tmp_path / "step-24.safetensors")
    options = {"loss": lm.losses.cross_entropy, "optimizer": lm.optim.Adam()}
    for run, message in [
        (lambda: trainer_in(tmp_path).fit(X, Y), "holds checkpoints already"),
        (lambda: fit(trainer_in(tmp_path), batch_size=20), "with batch_size=10, but now it is 20"),
        (lambda: fit(trainer_in(tmp_path, optimizer=lm.optim.SGD(1))), "state of 'Adam'"),
        (lambda: fit(lm.Trainer(lm.nn.Linear(3), checkpoint_dir=tmp_path, **options)), "step-24"),
        (lambda: fit(lm.Trainer(lm.nn.Linear(3), **options)), "needs a trainer with a checkpoint"),
        (lambda: fit(trainer_in(tmp_path / "step-24.safetensors")), "cannot use the folder"),
    ]:
        with pytest.raises(lm.LaminaError, match=message):
            run()
    assert len(saved(tmp_path)) == 1
