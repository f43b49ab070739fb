"""Pooling of the types that float32 cannot hold, and that the pooling kernels so cannot take."""

from dataclasses import dataclass

from lamina.ir.composite import Composite
from lamina.ir.primitives.elementwise import where
from lamina.ir.primitives.movement import Concatenate, Slice, along, full
from lamina.ir.primitives.reduction import neutral
from lamina.ir.primitives.windows import Windows, slid_shape
from lamina.ir.tensor import Spec, Tensor


@dataclass(frozen=True)
class WindowFold(Composite):
    """Folds each window of [batch, height, width, channels] with add or maximum, tap by tap."""

    function: str
    windows: Windows

    def expand(self, x: Tensor) -> Tensor:
        shape = slid_shape(self.windows, x.shape, x.shape[3])
        for axis in (2, 1):  # in this order, the first maximum takes the gradient
            window, x = self.windows[axis - 1], self._padded(x, axis)
            cells = [window.cells(tap, shape[axis]) for tap in range(window.size)]
            x, *others = [Slice(along(x.shape, axis, range(x.shape[axis])[at]))(x) for at in cells]
            for seen in others:
                x = x + seen if self.function == "add" else where((seen <= x) | (x != x), x, seen)
        return x

    def _padded(self, x: Tensor, axis: int) -> Tensor:
        window, fill = self.windows[axis - 1], neutral(self.function, x.dtype)
        before, after = (
            full((*x.shape[:axis], cells, *x.shape[axis + 1 :]), fill, x.dtype)
            for cells in (window.before, window.after)
        )
        return Concatenate(axis)(before, x, after) if window.before or window.after else x

    def infer(self, x: Tensor) -> Spec:
        return Spec(slid_shape(self.windows, x.shape, x.shape[3]), x.dtype)
