"""Counts beyond what float32 holds, and probabilities that might pass for logits."""

import numpy as np
import pytest
from nn.comparison import normal
from scipy.special import expit

import lamina as lm
from lamina import metrics, nn, ops


def evaluated(model, x, y, measures, loss=lambda output, y: output.mean()):
    trainer = lm.Trainer(model, loss=loss, optimizer=lm.optim.SGD(0), metrics=measures)
    return trainer.evaluate(x, y)


def test_counts_are_exact_beyond_float32():
    shape = 256, 300, 300
    scores, y, mask = np.ones(shape, np.int8), np.ones(shape, bool), np.ones(shape, bool)
    y[:, :30], mask[0, -1, -1] = False, False
    right, count = 20_735_999, 23_039_999
    measures = {
        "matrix": lambda output, y: metrics.confusion_matrix(output, y, threshold=0),
        "accuracy": lambda output, y: metrics.accuracy(output, y, threshold=0),
        "precision": lambda output, y: metrics.precision(output, y, threshold=0, average="micro"),
        "own": lambda output, y: ((y[0] & y[1]).sum(), y[1].sum()),
        "tokens": lambda output, y: metrics.Statistic(y[1].sum(), int),
    }
    results = evaluated(nn.Identity(), scores, (y, mask), measures, lm.losses.l1)
    assert results["matrix"].tolist() == [[0, count - right], [0, right]]
    assert results["accuracy"] == results["precision"] == results["own"] == right / count
    assert results["tokens"] == count and results["loss"] == (count - right) / count


def test_a_mean_over_many_elements_does_not_stall():
    x = np.ones((256, 300, 300), np.int8)
    results = evaluated(nn.Identity().map(lambda x: x * 0.1), x, 0 * x, [], lm.losses.l1)
    assert results["loss"] == pytest.approx(0.1, rel=1e-5)


LOGITS = normal(40, 1)
FLAGS = LOGITS[:, 0] > 0
PROBABILITIES = {
    "indexed": nn.Sigmoid().map(lambda p: p[:, 0]),
    "views": (nn.Sigmoid() >> nn.Flatten()).map(lambda p: p.T.reshape(-1)),
    "gathered": nn.Sigmoid().map(lambda p: p[np.arange(40), 0]),
    "dropout": (nn.Sigmoid() >> nn.Dropout()).map(np.squeeze),
    "hard": nn.Hardsigmoid().map(np.ravel),
    "clipped": lambda x: ops.sigmoid(x[:, 0]).clip(1e-7, 1 - 1e-7),
    "a clipped line": lambda x: (x[:, 0] + 0.5).clip(0, 1),
    "by hand": lambda x: 1 / (1 + np.exp(-x[:, 0])),
    "tanh": lambda x: (np.tanh(x[:, 0]) + 1) / 2,
    "complement": lambda x: 1 - ops.sigmoid(-x[:, 0]),
    "ensemble": lambda x: np.concatenate([ops.sigmoid(k * x) for k in (1, 2, 3)], 1).mean(1),
    "softmax": lambda x: ops.softmax(x * np.float32([0, 1]))[:, 1],
    "exponent": lambda x: np.exp(ops.log_softmax(x * np.float32([0, 1])))[:, 1],
}


def layer_of(end):
    return end if isinstance(end, nn.Layer) else nn.Identity().map(end)


@pytest.mark.parametrize("end", PROBABILITIES.values(), ids=PROBABILITIES)
def test_probabilities_are_not_taken_for_logits(end):
    assert evaluated(layer_of(end), LOGITS, FLAGS, [metrics.accuracy])["accuracy"] == 1
    with pytest.raises(lm.LaminaError, match="holds probabilities"):
        evaluated(layer_of(end), LOGITS, FLAGS, [], lm.losses.binary_cross_entropy)


@pytest.mark.parametrize(
    "end",
    [
        lambda x: x * ops.sigmoid(x),
        lambda x: 8 * ops.sigmoid(x) - 4,
        lambda x: np.where(x > 9, ops.sigmoid(x), x),
        lambda x: np.log(ops.sigmoid(x)),
        lambda x: x.clip(-1, 1),
        np.tanh,
    ],
)
def test_other_scores_are_not_taken_for_probabilities(end):
    loss = lm.losses.binary_cross_entropy
    assert evaluated(layer_of(end), LOGITS, LOGITS > 0, [metrics.accuracy], loss)["accuracy"] == 1


def test_plain_arrays_of_probabilities_and_of_logits():
    assert metrics.accuracy(expit(LOGITS[:, 0]), FLAGS) == 1
    assert metrics.accuracy(LOGITS[:, 0] / 9, FLAGS) == 1
    loss = lm.losses.binary_cross_entropy([0.0, 1.0], [1.0, 1.0])
    assert loss == pytest.approx(-np.log(expit([0, 1])).mean())


def test_cross_entropy_refuses_a_softmax_behind_views():
    model = nn.Softmax(1).map(lambda p: p.transpose(0, 2, 1)[:, -1])
    with pytest.raises(lm.LaminaError, match="without its last Softmax"):
        evaluated(model, normal(4, 3, 5), np.zeros(4, int), [], lm.losses.cross_entropy)


def test_several_labels_need_a_threshold():
    with pytest.raises(lm.LaminaError, match=r"several labels at \[1\].*threshold"):
        metrics.f1(normal(2, 3), [[0, 1, 0], [1, 0, 1]])
