"""Whole epochs, evaluation and prediction."""

import functools
import re

import numpy as np
import pytest
import torch
from nn.comparison import assert_close, normal

import lamina as lm
from lamina import nn

X = normal(50, 6)
Y = X[:, :3].argmax(1)
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in range(0, 50, 16)]


def classifier(*middle, lr=0.05, **options):
    lm.seed(1)
    return lm.Trainer(
        nn.Linear(4).compose(*middle, nn.Tanh(), nn.Linear(3)).build(X),
        loss=lm.losses.cross_entropy,
        optimizer=lm.optim.Adam(lr),
        **{"metrics": [lm.metrics.accuracy]} | options,
    )


def test_fit_learns_and_reports(capsys):
    trainer = classifier(nn.BatchNorm())
    history = trainer.fit(X, Y, epochs=30, batch_size=16, validation=(X[:20], Y[:20]))
    assert list(history[0]) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history[-1]["loss"] < history[0]["loss"] and trainer.evaluate(X, Y)["accuracy"] > 0.8
    assert history[-1]["val_loss"] == trainer.evaluate(X[:20], Y[:20], batch_size=16)["loss"]
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(history) == 30 and lines[-1].startswith("epoch 30/30  loss ")


@pytest.mark.parametrize(
    "data", [(X, Y), (BATCHES,), (lambda epoch: iter(BATCHES),)], ids=["arrays", "list", "function"]
)
def test_fit_is_a_loop_of_steps(data, capsys):
    fitted, stepped = classifier(nn.Dropout(0.25)), classifier(nn.Dropout(0.25))
    history = fitted.fit(*data, epochs=2, batch_size=16, shuffle=False, progress=False)
    for results in history:
        total = sum(stepped.step(x, y) * len(x) for x, y in BATCHES)
        assert results["loss"] == pytest.approx(total / 50, rel=1e-5)
    assert_close(fitted.model.state_dict(), stepped.model.state_dict())
    assert not capsys.readouterr().out


def test_each_epoch_shuffles_anew_and_sees_every_sample_once():
    seen = []
    watcher = nn.NumpyLayer(lambda x: seen.append(x[:, 0]) or x)
    x = np.arange(50, dtype=np.float32)[:, None]
    model = watcher >> nn.Linear(1, weight_init=1, bias_init=0)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0))
    trainer.fit(x, x, batch_size=25, progress=False)
    seen.clear()
    assert trainer.fit(x, x, epochs=2, batch_size=25, progress=False) == [{"loss": 0}] * 2
    first, second = np.reshape(seen, (2, 50)).tolist()
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_a_seed_fixes_a_whole_run():
    runs = [classifier(nn.Dropout(0.25)).fit(X, Y, epochs=2, batch_size=16) for _ in range(2)]
    assert runs[0] == runs[1]


def test_a_last_batch_of_one_joins_the_one_before():
    trainer = classifier(nn.BatchNorm())
    trainer.fit(X[:33], Y[:33], batch_size=16)
    assert trainer.model.current_step == 2
    assert all(np.isfinite(value).all() for value in trainer.model.state_dict().values())


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 2), (2, 1), (3, 1)])
def test_a_given_last_batch_of_one_is_left_out_only_for_batch_norm(accumulate, steps):
    lone, trainer = (X[:1], Y[:1]), classifier(nn.BatchNorm())
    with pytest.warns(match="left out a last batch of one sample") as warned:
        trainer.fit([*BATCHES[:2], lone], accumulate=accumulate)
    assert trainer.model.current_step == steps and (
        accumulate > 1 or warned[0].filename == __file__
    )
    for batches in ([lone], [BATCHES[0], lone, BATCHES[1]]):
        with pytest.raises(lm.LaminaError, match="more than one value per channel"):
            trainer.fit(batches, accumulate=accumulate)
    (plain := classifier()).fit([*BATCHES[:2], lone])
    assert plain.model.current_step == 3


def test_a_failed_step_says_where_it_was():
    labels = np.where(np.arange(50) == 41, 3, Y)
    with pytest.raises(lm.LaminaError, match=r"label 3 at \[\d+\]") as raised:
        classifier().fit(X, labels, batch_size=16)
    place = int(re.search(r"at \[(\d+)\]", str(raised.value))[1])
    rows = re.fullmatch(r"in step \d of epoch 1, on the rows \[(.*)\]", raised.value.__notes__[0])
    assert rows[1].split(", ")[place] == "41"


def test_evaluate_is_exact_over_uneven_batches_and_changes_nothing():
    trainer = classifier(nn.BatchNorm(), nn.Dropout())
    options = {"weight": [1, 5, 0.2], "ignore_index": 0}
    trainer.loss = functools.partial(lm.losses.cross_entropy, **options)
    before, logits = trainer.model.state_dict(), trainer.model(X)
    expected = {"loss": trainer.loss(logits, Y), "accuracy": (logits.argmax(1) == Y).mean()}
    assert trainer.evaluate(X, Y, batch_size=16) == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate(iter(BATCHES)) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_equal(trainer.model.state_dict(), before)


def test_tables_of_data_and_measures_of_ones_own():
    def positive_mean(output, y):
        return np.where(y["a"] > 0, output, 0).sum(), (y["a"] > 0).sum()

    trainer = lm.Trainer(
        nn.Add(),
        loss=lambda output, y: abs(output - y["a"]).mean(),
        optimizer=lm.optim.SGD(0.1),
        metrics={"positive": positive_mean},
    )
    expected = {"loss": abs(2 * X).mean(), "positive": 3 * X[X > 0].mean()}
    (results,) = trainer.fit([X, 2 * X], {"a": X}, batch_size=16)
    assert results == pytest.approx(expected, rel=1e-5)


def test_predict():
    model = classifier(nn.BatchNorm(), nn.Dropout()).model
    assert_close(model.predict(X, batch_size=16), model(X))
    both = nn.Select("x") >> model + nn.Identity()
    assert_close(both.predict({"x": X}, batch_size=16), [model(X), X])
    with pytest.raises(lm.LaminaError, match="joins batches along the first axis"):
        model.map(lambda y: y.sum(0)).predict(X, batch_size=16)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[1:]), {}, "x has 50 samples, but y has 49"),
        ((X[:0], Y[:0]), {}, "no samples"),
        (([X, X[1:]], Y), {}, "the same number of samples"),
        ((X,), {}, "expected both x and y"),
        (([],), {}, "no batches"),
        (([X],), {}, r"must give \(x, y\) pairs"),
        ((iter(BATCHES),), {"epochs": 2}, "used up after one epoch"),
        ((X, Y), {"epochs": 2, "validation": iter(BATCHES)}, "validation: an iterator"),
        ((X, Y), {"validation": (X, Y[1:])}, "validation: x has 50 samples"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"epochs": 1.5}, "epochs"),
        ((X, Y), {"accumulate": 0}, "accumulate"),
        ((X, Y), {"patience": -1}, "patience"),
        ((X, Y), {"on_epoch": [print]}, "on_epoch must be a function"),
        ((X, Y), {"on_epoch": lambda results: None}, "on_epoch must be a function"),
        ((torch.tensor(X).requires_grad_(), Y), {}, "x: NumPy cannot read this Tensor.*detach"),
        ((np.ma.masked_greater(X, 1), Y), {}, "x: the array has masked entries"),
        ((torch.utils.data.TensorDataset(torch.tensor(X)),), {}, "wrap it in a DataLoader"),
        ((X, Y), {"maximize": "val_accuracy"}, "no result 'val_accuracy'"),
    ],
)
def test_bad_data_is_refused_before_the_first_step(data, options, message):
    trainer = classifier()
    with pytest.raises(lm.LaminaError, match=message):
        trainer.fit(*data, **options)
    assert trainer.model.current_step == 0
