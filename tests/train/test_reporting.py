"""Early stopping, callbacks, and what a run shows and logs."""

import io
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lamina as lm
from lamina import nn
from train.test_fit import X, Y, classifier

CONTRARY = X, (Y + 1) % 3
"""Validation data on which learning does harm."""


@pytest.mark.parametrize(
    ("goal", "epochs"), [({}, 30), ({"maximize": "val_accuracy"}, 30), ({}, 3)], ids=str
)
def test_early_stopping_restores_the_best_weights(goal, epochs):
    trainer, states = classifier(nn.BatchNorm()), []

    def remember(epoch, results):
        assert epoch == len(states) and "val_loss" in results
        states.append(trainer.model.state_dict())

    options = {"validation": CONTRARY, "patience": 4, "on_epoch": remember}
    history = trainer.fit(X, Y, epochs=epochs, batch_size=16, **options, **goal)
    best = np.argmin([-row["val_accuracy"] if goal else row["val_loss"] for row in history])
    assert best + 1 < len(history) == min(epochs, best + 1 + 4)
    np.testing.assert_equal(trainer.model.state_dict(), states[best])


def test_a_result_that_is_never_finite_picks_no_epoch():
    trainer, plain = classifier(), classifier()
    with pytest.raises(lm.LaminaError, match="val_loss was not finite in any epoch"):
        trainer.fit(X, Y, epochs=9, shuffle=False, validation=(X * np.nan, Y), patience=2)
    plain.fit(X, Y, epochs=3, shuffle=False)
    np.testing.assert_equal(trainer.model.state_dict(), plain.model.state_dict())


def test_on_epoch_stops_the_run_with_true_alone():
    answers = [None, 17, False, np.True_]
    assert len(classifier().fit(X, Y, epochs=9, on_epoch=lambda epoch, _: answers[epoch])) == 4


def test_fit_tells_a_plateau_of_each_epoch():
    trainer = classifier(lr=lm.schedules.WarmUp(lm.schedules.Plateau(0.08, 0.5, patience=0), 1))
    losses = [row["val_loss"] for row in trainer.fit(X, Y, epochs=4, validation=CONTRARY)]
    cuts = sum(losses[at] >= min(losses[:at]) for at in range(1, 4))
    assert cuts and trainer.learning_rate == pytest.approx(0.08 / 2**cuts)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Notebook, io.StringIO])
def test_progress_suits_its_stream(stream, monkeypatch):
    monkeypatch.setattr("lamina.train.fit.progress.REDRAW_SECONDS", 0)
    monkeypatch.setattr("lamina.train.fit.progress.LINE_SECONDS", 0)
    monkeypatch.setattr("sys.stdout", stream())
    monkeypatch.setenv("COLUMNS", "80"), monkeypatch.setenv("TERM", "xterm")
    classifier().fit(X, Y, batch_size=16)
    text = sys.stdout.getvalue()
    assert re.search(r"epoch 1/1 .* 2/4  loss [\d.]+  [\d,.]+ samples/s  \d+:\d\d left", text)
    assert re.search(r"[\r\n]epoch 1/1  loss [\d.]+  accuracy [\d.]+ .* s\n$", text)
    assert "\x1b" not in text and ("\r" in text) == (stream is not io.StringIO)


def test_a_narrow_terminal_gets_whole_figures(monkeypatch):
    monkeypatch.setattr("sys.stdout", Terminal())
    monkeypatch.setenv("COLUMNS", "40"), monkeypatch.setenv("TERM", "xterm")
    (results,) = classifier().fit(X, Y, validation=(X, Y))
    text = sys.stdout.getvalue()
    assert max(map(len, text.splitlines())) < 40
    assert all(f"  {name} {value:.4g}" in text for name, value in results.items())


def test_tensorboard_reads_the_logs_without_the_steps_that_were_lost(tmp_path):
    def run(epochs):
        trainer = classifier(log_dir=tmp_path / "logs", checkpoint_dir=tmp_path)
        return trainer.fit(X, Y, epochs=epochs, batch_size=1, validation=(X, Y), resume=True)

    run(3)
    max(tmp_path.glob("step-*")).unlink()
    history = run(4)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    for name in history[0]:
        logged = events.Scalars(f"epoch/{name}")
        assert [event.step for event in logged] == [50, 100, 150, 200]
        assert [event.value for event in logged] == pytest.approx([row[name] for row in history])
    assert [event.step for event in events.Scalars("step/loss")] == [100, 200]
    assert events.Scalars("step/lr")[0].value == pytest.approx(0.05)


def test_the_plot_has_a_panel_for_each_number(tmp_path):
    metrics = [lm.metrics.accuracy, lm.metrics.confusion_matrix]
    history = classifier(metrics=metrics).fit(X, Y, epochs=3, validation=(X, Y))
    panels = history.plot(tmp_path / "history.png").axes
    assert [panel.get_title() for panel in panels] == ["loss", "accuracy"]
    assert list(panels[0].lines[1].get_ydata()) == [row["val_loss"] for row in history]
    with Image.open(tmp_path / "history.png") as image:
        assert image.format == Image.open(io.BytesIO(history.plot()._repr_png_())).format == "PNG"
    with pytest.raises(lm.LaminaError, match=r"history\.doc' must end in one of .*png"):
        history.plot(tmp_path / "history.doc")


def test_extras_are_lazy_and_named_when_missing(monkeypatch):
    code = (
        "import sys, lamina; print({'pandas', 'PIL', 'tensorboard', 'matplotlib'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    monkeypatch.setitem(sys.modules, "matplotlib.ticker", None)
    with pytest.raises(lm.LaminaError, match="its 'plot' extra"):
        lm.History([{"loss": 1.0}]).plot()


def test_summary():
    shared = nn.Linear(6, name="twice")
    summary = (shared >> shared >> nn.BatchNorm() >> nn.Linear(3).freeze()).summary(X)
    assert summary.rows[1:] == [
        ("0", "Linear 'twice'", (50, 6), 42),
        ("2", "BatchNorm", (50, 6), 24),
        ("3", "Linear", (50, 3), 21),
    ]
    assert str(summary).endswith("87 parameters (0.00 MiB), 54 of them trainable")
    assert "(2, 5, 4)" in str(nn.RNN(nn.LSTMCell(4)).summary(np.ones((2, 5, 3))))
