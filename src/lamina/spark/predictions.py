"""What a model's outputs mean for a task: classes and their probabilities, or a number."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_type

from lamina.errors import ArgumentError
from lamina.train.objectives.ranges import Interval

_VECTOR = pa.list_(pa.float64())
TYPE = pa.struct({"raw": _VECTOR, "prediction": pa.float64(), "probability": _VECTOR})
SCHEMA = from_arrow_type(TYPE)


def results(
    raw: pa.ListArray, task: str | None, with_probability: bool, interval: Callable[[], Interval]
) -> pa.StructArray:
    """Where no single number can say what the outputs mean, the prediction is null.

    `interval()` bounds the model's outputs, and so tells logits from probabilities.
    """
    prediction = probability = None
    if task and not np.ptp(raw.value_lengths()):
        values = raw.flatten().to_numpy().reshape(len(raw), -1)
        width = values.shape[1]
        if task == "classification" and width == 1:  # two classes, as in LogisticRegression
            chance = _chances(values, interval())
            probability = np.hstack([1 - chance, chance])
            pairs = np.hstack([-values, values]) if _holds_logits(interval()) else probability
            raw, prediction = _rectangle(pairs), _highest(pairs)
        elif task in ("classification", "auto") and width > 1:
            prediction = _highest(values)
            probability = _shares(values, interval()) if with_probability else None
            if task == "classification" and width == 2 and _holds_logits(interval()):
                # Spark's binary evaluator ranks by the second entry alone.
                raw = _rectangle(values - values.mean(1, keepdims=True, dtype=np.float64))
        elif task == "multilabel":
            probability = _chances(values, interval()) if with_probability else None
        elif width == 1:
            prediction = values[:, 0]
    if with_probability and probability is None:
        raise ArgumentError("probabilityCol needs a model that classifies whole rows; see task")
    parts = [
        raw,
        pa.nulls(len(raw), pa.float64()) if prediction is None else prediction,
        pa.nulls(len(raw), _VECTOR) if probability is None else _rectangle(probability),
    ]
    return pa.StructArray.from_arrays(parts, fields=[*TYPE])


def _holds_logits(interval: Interval) -> bool:
    return not (interval.holds_probabilities or interval.holds_their_logarithms)


def _highest(scores: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores).any(1), np.nan, scores.argmax(1))


def _chances(values: np.ndarray, interval: Interval) -> np.ndarray:
    """The probability that each output stands for by itself."""
    if interval.holds_probabilities:
        return values
    chances: np.ndarray = np.exp(-np.logaddexp(0, -values) if _holds_logits(interval) else values)
    return chances


def _shares(values: np.ndarray, interval: Interval) -> np.ndarray:
    """The probabilities of classes that exclude each other."""
    if not interval.holds_probabilities:
        values = np.exp(values - values.max(1, keepdims=True))
    shares: np.ndarray = values / values.sum(1, keepdims=True)
    return shares


def _rectangle(values: np.ndarray) -> pa.ListArray:
    return lists(values.ravel(), np.full(len(values), values.shape[1]))


def lists(values: np.ndarray, sizes: np.ndarray) -> pa.ListArray:
    """Consecutive runs of `values`, in the precision of Spark's Vectors."""
    offsets = pa.array(np.concatenate([[0], sizes.cumsum()]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values.astype(np.float64, copy=False))
