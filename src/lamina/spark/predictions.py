"""What a model's outputs mean for a task: classes and their probabilities, or a number."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_type

from lamina.errors import ArgumentError
from lamina.ir.composites.activations import Sigmoid
from lamina.ir.composites.basic import SoftMax
from lamina.ir.graph import Operator

_VECTOR = pa.list_(pa.float64())
TYPE = pa.struct({"raw": _VECTOR, "prediction": pa.float64(), "probability": _VECTOR})
SCHEMA = from_arrow_type(TYPE)


def results(
    raw: pa.ListArray, task: str | None, with_probability: bool, ending: Callable[[], Operator]
) -> pa.StructArray:
    """Where no single number can say what the outputs mean, the prediction is null.

    `ending()` is the model's last operator, which tells logits from probabilities.
    """
    prediction = probability = None
    if task and not np.ptp(raw.value_lengths()):
        values = raw.flatten().to_numpy().reshape(len(raw), -1)
        width = values.shape[1]
        if task == "classification" or (task == "auto" and width > 1):
            if width == 1:  # one output stands for two classes, as in Spark's LogisticRegression
                if _is_squashed(ending()):
                    raw = _rectangle(values := np.hstack([1 - values, values]))
                else:
                    raw, values = _rectangle(np.hstack([-values, values])), values * [0, 1]
            prediction = np.where(np.isnan(values).any(1), np.nan, values.argmax(1))
            if with_probability:
                probability = _shares(values) if _is_squashed(ending()) else _softmax(values)
        elif task == "multilabel" and with_probability:
            probability = values if _is_squashed(ending()) else np.exp(-np.logaddexp(0, -values))
        elif task != "multilabel" and width == 1:
            prediction = values[:, 0]
    if with_probability and probability is None:
        raise ArgumentError("probabilityCol needs a model that classifies whole rows; see task")
    parts = [
        raw,
        pa.nulls(len(raw), pa.float64()) if prediction is None else prediction,
        pa.nulls(len(raw), _VECTOR) if probability is None else _rectangle(probability),
    ]
    return pa.StructArray.from_arrays(parts, fields=[*TYPE])


def _is_squashed(operator: Operator) -> bool:
    return isinstance(operator, Sigmoid | SoftMax)


def _softmax(logits: np.ndarray) -> np.ndarray:
    return _shares(np.exp(logits - logits.max(-1, keepdims=True)))


def _shares(weights: np.ndarray) -> np.ndarray:
    shares: np.ndarray = weights / weights.sum(-1, keepdims=True)
    return shares


def _rectangle(values: np.ndarray) -> pa.ListArray:
    return lists(values.ravel(), np.full(len(values), values.shape[1]))


def lists(values: np.ndarray, sizes: np.ndarray) -> pa.ListArray:
    """Consecutive runs of `values`, in the precision of Spark's Vectors."""
    offsets = pa.array(np.concatenate([[0], sizes.cumsum()]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values.astype(np.float64, copy=False))
