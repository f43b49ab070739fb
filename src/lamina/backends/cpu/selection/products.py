"""The method for a matrix product, and for a convolution that is computed as one."""

import math
from typing import Any, NamedTuple

from lamina.backends.cpu.kernels.gemm import pairs
from lamina.backends.cpu.kernels.gemm.matmul import Product
from lamina.backends.cpu.kernels.gemm.sparse import convolution as sparse
from lamina.backends.cpu.kernels.gemm.sparse import row as sparse_row
from lamina.backends.cpu.kernels.gemm.tile import Form, Pack, panel_vectors, runs_down
from lamina.backends.cpu.kernels.geometry import POINT
from lamina.backends.cpu.selection.density import density
from lamina.backends.cpu.selection.gradients import weight_gradient
from lamina.backends.cpu.target import Target
from lamina.ir.primitives.matmul import flipped
from lamina.ir.primitives.windows import Windows
from lamina.ir.tensor import Tensor
from lamina.rounding import divide_up

PLAIN_CYCLES = 0.57
"""What a vector's multiply-add takes in a plain product, with its share of all else."""


class Setting(NamedTuple):
    """What a choice depends on, besides the operands."""

    target: Target
    fixed: bool
    """Whether the right operand is prepared ahead."""
    in_loop: bool
    """There, products keep to one method, so that no new length needs a new kernel."""


def matrix_product(setting: Setting, a: Tensor, b: Tensor) -> Any:
    """`product`, turned round if that suits how the operands lie."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if a.ndim == b.ndim == 2 and not setting.fixed:
        if runs_down(a) and depth > 256:  # a long sum over samples
            x, cotangent = (matrix.reshape(1, 1, depth, -1) for matrix in (flipped(a), b))
            return weight_gradient(setting.target, x, cotangent, POINT, 1).reshape(rows, columns)
        if runs_down(b) and max(2 * rows * (depth + columns), 4096) < depth * columns:
            # Turning the small operand and the result is cheaper than turning `b`.
            return flipped(product(setting, flipped(b), flipped(a)))
    return product(setting, a, b)


def product(setting: Setting, a: Tensor, b: Tensor) -> Any:
    rows = a.size // a.shape[-1] if b.ndim == 2 else a.shape[-2]
    if b.ndim == 2:
        is_ready = (
            setting.fixed
            and not runs_down(b)
            and sparse_row.is_profitable(setting.target, *b.shape)
        )
        if rows == 1 and is_ready and density(a) < 1:
            return sparse_row.SparseProduct()(a, b, _probes(b))
        if not runs_down(a) and (y := shortened(setting, a, b, POINT, rows)) is not None:
            return y
    right, form = right_operand(setting, b, rows)
    return Product(form)(a, right)


def right_operand(setting: Setting, matrix: Tensor, rows: int) -> tuple[Tensor, Form]:
    """That of a plain product with `rows` rows, packed if that pays."""
    columns = matrix.shape[-1]
    target = setting.target.narrowed(columns)
    vectors = panel_vectors(target, columns, matrix.shape[-2])
    width = vectors * target.lanes
    scattered = columns > width and 4 * matrix.size > target.level1
    packed = (
        runs_down(matrix)
        or (scattered and rows >= 128)
        or (setting.fixed and (columns > width or columns % target.lanes > 0))
    )
    return Pack(width)(matrix) if packed else matrix, Form(columns, vectors, packed)


def shortened(setting: Setting, x: Tensor, matrix: Tensor, windows: Windows, rows: int) -> Any:
    """A product by one of the methods that multiply less, or None if none of them pays."""
    (target, fixed, in_loop), (depth, columns) = setting, matrix.shape
    plain = rows * depth * divide_up(columns, target.lanes) * PLAIN_CYCLES
    if sparse_cycles(setting, x, matrix, rows) < plain:
        form = Form(columns, sparse.panel_vectors(target, columns), True)
        packed = Pack(form.vectors * target.lanes)(matrix)
        return sparse.SparseConvolution(windows, form)(x, packed, _probes(matrix))
    if in_loop or not pairs.is_profitable(target, rows, depth, columns, fixed):
        return None
    return pairs.PairedConvolution(windows, columns)(x, pairs.balanced_panels(target, matrix))


def sparse_cycles(setting: Setting, x: Tensor, weight: Tensor, rows: int) -> float:
    if setting.in_loop or (share := density(x)) == 1:
        return math.inf
    target, channels, columns = setting.target, x.shape[-1], weight.shape[-1]
    taps = weight.size // (channels * columns)
    packing = 0 if setting.fixed else 12 * weight.size / target.lanes  # and probing
    return sparse.cycles(target, rows, taps, channels, columns, share) + packing


def _probes(matrix: Tensor) -> Tensor:
    return (matrix * 0).sum(1)
