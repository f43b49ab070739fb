"""Maxima and sums over windows of [batch, height, width, channels] images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina.ir.graph import OperandAxes
from lamina.ir.primitives.elementwise import SinglePrecision
from lamina.ir.primitives.windows import Windows, padded, slid_shape, spread, taps
from lamina.ir.tensor import Spec, Tensor


@dataclass(frozen=True)
class _Pool(SinglePrecision):
    windows: Windows

    def operand_axes(self, axis: int, result: Tensor, *operands: Tensor) -> OperandAxes:
        return [axis if axis in (0, 3) else None] * len(operands)


@dataclass(frozen=True)
class MaxPool(_Pool):
    """Each window's maximum, and the number of the first tap that holds it. NaN is largest."""

    def infer(self, x: Tensor) -> tuple[Spec, Spec]:
        shape = slid_shape(self.windows, x.shape, x.shape[3])
        tap = np.min_scalar_type(self.windows[0].size * self.windows[1].size)
        return Spec(shape, x.dtype), Spec(shape, tap)

    def evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def under_taps(images: np.ndarray, fill: float) -> np.ndarray:
            return np.stack([s for _, s in taps(padded(images, self.windows, fill), self.windows)])

        seen, real = under_taps(x, -np.inf), under_taps(np.ones_like(x, bool), False)
        largest = seen.max(axis=0)
        return largest, (real & ((seen == largest) | np.isnan(seen))).argmax(axis=0)

    def gradient(self, cotangents: Any, results: Any, x: Tensor) -> list[Tensor]:
        return [Unpool(self.windows, x.shape[1:3])(cotangents[0], results[1])]


@dataclass(frozen=True)
class SumPool(_Pool):
    def infer(self, x: Tensor) -> Spec:
        return Spec(slid_shape(self.windows, x.shape, x.shape[3]), x.dtype)

    def evaluate(self, x: np.ndarray) -> Any:
        return sum(seen for _, seen in taps(padded(x, self.windows), self.windows))

    def gradient(self, cotangent: Tensor, result: Tensor, x: Tensor) -> list[Tensor]:
        return [Unpool(self.windows, x.shape[1:3])(cotangent)]


@dataclass(frozen=True)
class Unpool(_Pool):
    """Adds each value to the cells of its window: to all, or only to the `chosen` tap's."""

    extents: tuple[int, ...]

    def infer(self, y: Tensor, chosen: Tensor | None = None) -> Spec:
        return Spec((y.shape[0], *self.extents, y.shape[3]), y.dtype)

    def evaluate(self, y: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
        count = self.windows[0].size * self.windows[1].size
        shares = (y if chosen is None else np.where(chosen == tap, y, 0) for tap in range(count))
        return spread(shares, self.windows, (len(y), *self.extents, y.shape[3]))
