"""Metrics against scikit-learn, at any batch size."""

import functools
from functools import partial

import numpy as np
import pytest
from nn.comparison import assert_close, normal
from scipy.special import expit, softmax
from sklearn import metrics as reference

import lamina as lm
from lamina import metrics, nn

COUNT = 60
LABELS = np.arange(COUNT) * 7 % 9 % 4
SCORES = normal(COUNT, 4) + np.eye(4, dtype=np.float32)[LABELS]
FLAGS = np.int64(normal(COUNT, 4, seed=1) + SCORES > 0.5)
RATES = {"precision": reference.precision_score, "recall": reference.recall_score}
RATES["f1"] = reference.f1_score


def check(cases, scores, y, model=None):
    """`cases` maps names to our metric and the expected value."""
    trainer = lm.Trainer(
        model or nn.Identity(),
        loss=lambda *_: 0.0,
        optimizer=lm.optim.SGD(0),
        metrics={name: metric for name, (metric, _) in cases.items()},
    )
    expected = {"loss": 0, **{name: value for name, (_, value) in cases.items()}}
    for size in (7, COUNT):
        assert_close(trainer.evaluate(scores, y, batch_size=size), expected, 1e-6)
    assert_close(trainer.fit(scores, y, batch_size=7, progress=False), [expected], 1e-6)
    if model is None:
        for metric, value in cases.values():
            assert_close(metric(scores, y), value, 1e-6)


def rates(actual, predicted, averages, **options):
    return {
        f"{name} {average}": (
            partial(getattr(metrics, name), average=average, **options),
            theirs(actual, predicted, average=average, zero_division=0),
        )
        for name, theirs in RATES.items()
        for average in averages
    }


def of_classes(scores, labels, **options):
    predicted = scores.argmax(1)
    shares = softmax(np.float64(scores), 1)
    expected = {
        metrics.accuracy: reference.accuracy_score(labels, predicted),
        metrics.f1: reference.f1_score(labels, predicted, average="macro"),
        metrics.confusion_matrix: reference.confusion_matrix(labels, predicted),
        metrics.auc: reference.roc_auc_score(labels, shares, multi_class="ovr"),
    }
    top = reference.top_k_accuracy_score(labels, scores, k=2)
    cases = {ours.__name__: (partial(ours, **options), value) for ours, value in expected.items()}
    return cases | {"top": (partial(metrics.top_k_accuracy, k=2, **options), top)}


def test_many_classes():
    averages = ("macro", "micro", "weighted", None)
    check(of_classes(SCORES, LABELS) | rates(LABELS, SCORES.argmax(1), averages), SCORES, LABELS)
    assert metrics.auc(softmax(SCORES, 1), LABELS) == pytest.approx(metrics.auc(SCORES, LABELS))


def test_sequences_with_a_mask_or_an_ignored_label():
    mask = np.arange(3) < np.arange(20)[:, None] % 4
    scores = np.where(mask[..., None], SCORES.reshape(20, 3, 4), np.nan)
    labels, kept = np.where(mask, LABELS.reshape(20, 3), -1), mask.ravel()
    check(of_classes(SCORES[kept], LABELS[kept]), scores, (labels, mask))
    cases = of_classes(SCORES[kept], LABELS[kept], axis=1, ignore_index=-1)
    for metric, value in cases.values():
        assert_close(metric(scores.swapaxes(1, 2), labels), value, 1e-6)


@pytest.mark.parametrize("form", ["vector", "column", "sigmoid", "two classes"])
def test_yes_or_no(form):
    logits, flags = np.round(SCORES[:, 0], 1), FLAGS[:, 0]  # with ties
    cases = {name: (getattr(metrics, name), RATES[name](flags, logits > 0)) for name in RATES}
    cases["accuracy"] = metrics.accuracy, reference.accuracy_score(flags, logits > 0)
    cases["auc"] = metrics.auc, reference.roc_auc_score(flags, logits)
    cases["matrix"] = metrics.confusion_matrix, reference.confusion_matrix(flags, logits > 0)
    given = {
        "vector": (logits, flags > 0),
        "column": (logits[:, None], flags[:, None]),
        "sigmoid": (logits, flags, nn.Sigmoid()),
        "two classes": (np.stack([0 * logits, logits], 1), flags),
    }
    check(cases, *given[form])


def test_several_labels_at_once():
    shares = expit(SCORES)
    check(rates(FLAGS, shares > 0.7, ("macro", "micro", None), threshold=0.7), shares, FLAGS)


def test_regression():
    y = normal(COUNT, 4, seed=2)
    errors = SCORES.ravel(), y.ravel()
    cases = {
        "mae": (metrics.mae, reference.mean_absolute_error(*errors)),
        "rmse": (metrics.rmse, reference.root_mean_squared_error(*errors)),
    }
    check(cases, SCORES, y)


def test_classes_that_never_occur_and_ties():
    scores = np.float32([[2, 1, 0], [0, 3, 0], [1, 1, 0], [0, 1, 0]])
    labels = [0, 1, 0, 0]
    assert metrics.accuracy(scores, labels) == metrics.top_k_accuracy(scores, labels, k=1) == 0.75
    assert metrics.accuracy(scores, np.eye(3)[[0, 1, 1, 0]]) == 0.5
    expected = reference.f1_score(labels, [0, 1, 0, 1], average="macro")
    assert metrics.f1(scores, labels) == pytest.approx(expected)
    assert np.isnan(metrics.auc(scores[:, 0], [1, 1, 1, 1]))


def test_a_statistic_of_ones_own():
    def median_error(output, y):
        return metrics.Statistic(abs(output - y), np.median, joined=True)

    expected = np.median(abs(SCORES - FLAGS))
    check({"median": (median_error, expected)}, SCORES, FLAGS, nn.Identity())


@pytest.mark.parametrize("model", [nn.Identity, lambda: nn.NumpyLayer(np.copy)])
def test_given_scores_that_may_be_probabilities_need_a_threshold(model):
    def accuracy(scores, **options):
        metrics = [functools.partial(lm.metrics.accuracy, **options)]
        trainer = lm.Trainer(
            model(), loss=lm.losses.mse, optimizer=lm.optim.SGD(1), metrics=metrics
        )
        return trainer.evaluate(np.float32(scores), np.float32([0, 1, 0, 1]))["accuracy"]

    with pytest.raises(lm.LaminaError, match=r"threshold=0\.5"):
        accuracy([0.1, 0.9, 0.2, 0.8])
    assert accuracy([0.1, 0.9, 0.2, 0.8], threshold=0.5) == 1
    assert accuracy([-1, 0.3, -2, 4]) == accuracy([0, 1, 0, 1]) == 1
