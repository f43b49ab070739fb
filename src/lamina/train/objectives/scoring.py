"""The last step of the metrics that are no means. It runs once an epoch, on what was tallied."""

import math
from typing import Any

import numpy as np

AVERAGES = ("auto", "binary", "macro", "micro", "weighted", None)


def hit_rate(counts: np.ndarray, balance: float, average: str | None, exclusive: bool) -> Any:
    """From each class's hits, predictions and samples: precision at `balance` 1, recall at 0.

    Half way between them lies F1. With nothing to divide by, a class scores 0.
    """
    hits, predicted, actual = counts.sum(1, keepdims=True) if average == "micro" else counts
    chances = balance * predicted + (1 - balance) * actual
    rates = np.divide(hits, chances, out=np.zeros(len(hits)), where=chances > 0)
    if average is None:
        return rates
    if average in ("binary", "micro"):
        return float(rates[-1])
    seen = (predicted + actual > 0) | (not exclusive)
    weights = actual if average == "weighted" else seen
    return float(np.average(rates, weights=weights)) if weights.any() else 0.0


def area_under_curve(rows: np.ndarray) -> float:
    """From rows of a label (-1 if it does not count) and scores. NaN if just one class occurs."""
    rows = rows[rows[:, 0] >= 0].astype(float)
    labels, scores = rows[:, 0], rows[:, 1:]
    if scores.shape[1] <= 2:
        margin = scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores[:, 0]
        return _area(margin, labels == 1)
    if not ((scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=1e-3)):
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)  # they are logits
    areas = [_area(scores[:, int(label)], labels == label) for label in np.unique(labels)]
    return float(np.mean(areas)) if areas else math.nan


def _area(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative, where a tie counts half."""
    yes, no = np.sort(scores[positive]), np.sort(scores[~positive])
    if not (len(yes) and len(no)) or np.isnan(scores).any():
        return math.nan
    beaten = np.searchsorted(no, yes, "left").sum() + np.searchsorted(no, yes, "right").sum()
    return float(beaten / (2 * len(yes) * len(no)))
