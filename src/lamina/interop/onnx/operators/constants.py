"""Operators whose results are known while tracing, and the branch that depends on such values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lamina.interop.onnx.files import ELEMENTS
from lamina.interop.onnx.operators.casts import unknown_element
from lamina.interop.onnx.program import Operation
from lamina.interop.onnx.rules import rule
from lamina.ir import dtypes
from lamina.ir.functions.shapes import broadcast_to
from lamina.ir.primitives.elementwise import cast
from lamina.ir.primitives.leaves import Iota, constant
from lamina.ir.tensor import Tensor


def _text(operation: Operation) -> str | None:
    is_text = any("string" in name for name in operation.attributes)
    return "tensors of string are not supported" if is_text else None


@rule("Constant", objection=_text)
def stored(**given: Any) -> Tensor:
    ((name, value),) = given.items()
    dtype = value.dtype if name == "value" else dtypes.FLOAT if "float" in name else dtypes.INT
    return constant(np.asarray(value, dtype), dtype)


@rule("ConstantOfShape")
def filled(shape: list[int], *, value: np.ndarray | None = None) -> Tensor:
    return broadcast_to(constant(0.0) if value is None else stored(value=value.reshape(())), shape)


@rule("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(np.array(x.shape[start:end], dtypes.INT))


rule("Size")(lambda x: constant(x.size))


@rule("Range")
def arange(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1) -> Any:
    first, last, step = start.item(), limit.item(), delta.item()
    count = -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step)
    steps = cast(Iota((max(count, 0),))(), start.dtype)
    return steps * constant(step, start.dtype) + constant(first, start.dtype)


@rule("EyeLike", objection=unknown_element)
def eye(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = x.shape
    diagonal = Iota((columns,))() - Iota((rows, 1))() == k
    return cast(diagonal, x.dtype if dtype is None else ELEMENTS[dtype])


@rule("If")
def branch(
    condition: bool, *, then_branch: Callable[[], Any], else_branch: Callable[[], Any]
) -> Any:
    return then_branch() if condition else else_branch()
