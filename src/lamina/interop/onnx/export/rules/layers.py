"""Dense layers, activations and normalisation, as the operators that runtimes fuse."""

from collections.abc import Callable
from typing import Any

from lamina import ir
from lamina.interop.onnx.export.draft import Draft
from lamina.interop.onnx.export.rules.table import rule
from lamina.ir import context, dtypes
from lamina.ir.composites import activations
from lamina.ir.composites.normalization import Standardize
from lamina.ir.precision import is_float64_data
from lamina.ir.tensor import Tensor


def on_floats(node: Any) -> bool:
    return all(x.dtype == dtypes.FLOAT for x in node.inputs)


def _may_round(node: Any) -> bool:
    """Whether a normalisation may take its input as float32."""
    return on_floats(node) and not is_float64_data(node.inputs[0])


@rule(ir.Linear, when=lambda node: on_floats(node) and node.inputs[0].ndim == 2)
def _linear(onnx: Draft, node: Any, *arguments: Tensor | None) -> str:
    return onnx("Gemm", *arguments, transB=1)


_UNARY: dict[type, Callable[[Any], tuple[str, dict[str, Any]]]] = {
    ir.SoftMax: lambda op: ("Softmax", {"axis": int(op.axis)}),
    ir.LogSoftMax: lambda op: ("LogSoftmax", {"axis": int(op.axis)}),
    activations.GELU: lambda op: ("Gelu", {"approximate": op.approximate}),
    activations.ELU: lambda op: ("Elu", {"alpha": float(op.alpha)}),
    activations.LeakyReLU: lambda op: ("LeakyRelu", {"alpha": float(op.negative_slope)}),
    activations.Hardswish: lambda op: ("HardSwish", {}),
}


@rule(*_UNARY, when=on_floats)
def _unary(onnx: Draft, node: Any, x: Tensor) -> str:
    operator, attributes = _UNARY[type(node.operator)](node.operator)
    return onnx(operator, x, **attributes)


@rule(activations.Softplus, when=lambda node: on_floats(node) and node.operator.beta == 1)
def _softplus(onnx: Draft, node: Any, x: Tensor) -> str:
    return onnx("Softplus", x)


def _is_plain_batch_norm(node: Any) -> bool:
    norm = node.operator
    channels_second = norm.channel_axis(node.inputs[0]) == 1
    return _may_round(node) and channels_second and not context.is_training(norm.training)


@rule(ir.SpatialBatchNormalization, when=_is_plain_batch_norm)
def _batch_norm(
    onnx: Draft, node: Any, x: Tensor, mean: Tensor, variance: Tensor, *affine: Tensor | None
) -> str:
    weight, bias = _affine(mean, *affine)
    eps = float(node.operator.eps)
    return onnx("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def _affine(model: Tensor, weight: Any = None, bias: Any = None) -> tuple[Any, Any]:
    count = model.shape[0]
    return [1.0] * count if weight is None else weight, [0.0] * count if bias is None else bias


@rule(ir.LayerNormalization, when=lambda node: _may_round(node) and len(node.inputs) == 3)
def _layer_norm(onnx: Draft, node: Any, *arguments: Tensor) -> str:
    norm = node.operator
    return onnx("LayerNormalization", *arguments, axis=-norm.dimensions, epsilon=float(norm.eps))


@rule(Standardize, when=lambda node: on_floats(node) and node.operator.grouping.size == 1)
def _standardize(onnx: Draft, node: Any, x: Tensor, weight: Any, bias: Any) -> str:
    """In two passes, which need no float64."""
    centred = onnx("Sub", x, onnx("ReduceMean", x, node.operator.axes))
    variance = onnx("ReduceMean", onnx("Mul", centred, centred), node.operator.axes)
    y = onnx("Div", centred, onnx("Sqrt", onnx("Add", variance, float(node.operator.eps))))
    y = y if weight is None else onnx("Mul", y, weight)
    return y if bias is None else onnx("Add", y, bias)
