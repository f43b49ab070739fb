"""Matrix and tensor products."""

from typing import Any

from lamina.errors import ShapeError
from lamina.interop.onnx.patterns import without_scale
from lamina.interop.onnx.rules import rule
from lamina.ir import dtypes
from lamina.ir.composites.basic import Linear
from lamina.ir.functions.einsum import einsum
from lamina.ir.primitives.movement import broadcast
from lamina.ir.tensor import Tensor

LARGEST_MOVED_SCALE = 1024
"""A factor further from 1 may be there to keep the product within float32's range."""

rule("Einsum")(lambda *operands, equation: einsum(equation, *operands))


@rule("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if min(a.ndim, b.ndim) < 3 or a.dtype.kind != "f":
        return a @ b
    # Exporters scale queries and keys, at a pass over each. Scaling the scores costs none.
    (left, first), (right, second) = without_scale(a), without_scale(b)
    if not all(1 / LARGEST_MOVED_SCALE <= abs(x) <= LARGEST_MOVED_SCALE for x in (first, second)):
        return a @ b
    return _scaled(left @ right, first * second)


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Any:
    if b.ndim != 2:
        raise ShapeError(f"the second factor must be a matrix, but has shape {b.shape}")
    a, weight = a.mT if transA and a.ndim > 1 else a, b if transB else b.T
    c = c if beta else None
    is_plain = alpha == 1 and (c is None or (beta == 1 and c.shape == weight.shape[:1]))
    if is_plain and a.dtype == dtypes.FLOAT:
        return Linear()(a, weight, c)
    y = _scaled(a @ weight.T, alpha)
    return y if c is None else broadcast(y + _scaled(c, beta), y.shape)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor  # integers stay exact
