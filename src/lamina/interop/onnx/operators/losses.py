"""The two losses. Classes lie along axis 1."""

from typing import Literal, TypeAlias

from lamina.errors import ShapeError
from lamina.interop.onnx.operators.activations import log_softmax
from lamina.interop.onnx.rules import rule
from lamina.ir import dtypes
from lamina.ir.composites.basic import per_channel
from lamina.ir.functions.subscripts import checked_range, take_along_axis
from lamina.ir.primitives.elementwise import as_float, cast, where
from lamina.ir.primitives.movement import full
from lamina.ir.tensor import Tensor

Reduction: TypeAlias = Literal["none", "sum", "mean"]


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    logs: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: Reduction,
    ignore_index: int | None = None,
) -> Tensor:
    if logs.ndim < 2 or labels.shape != (len(logs), *logs.shape[2:]):
        raise ShapeError(f"labels of shape {labels.shape} do not fit scores of shape {logs.shape}")
    classes, labels = logs.shape[1], cast(labels, dtypes.INT)
    counts = full(labels.shape, 1, dtypes.BOOL) if ignore_index is None else labels != ignore_index
    labels = checked_range(where(counts, labels, 0), range(classes), f"{classes} classes")
    shares = as_float(counts)
    if weights is not None:
        shares = where(counts, per_channel(weights, classes, "weight")[labels], 0)
    losses = where(counts, -take_along_axis(logs, labels[:, None], 1)[:, 0] * shares, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor, *targets: Tensor, reduction: Reduction, ignore_index: int | None = None
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, 1)
    return negative_log_likelihood(
        logs, *targets, reduction=reduction, ignore_index=ignore_index
    ), logs
