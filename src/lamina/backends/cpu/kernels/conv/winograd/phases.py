"""A strided convolution is a dense one on *cells*: squares of pixels, taken as channels."""

import math
from typing import NamedTuple

from lamina.ir.primitives.movement import pad
from lamina.ir.primitives.windows import Window, Windows, slid_shape
from lamina.ir.tensor import Shape, Tensor


class Phases(NamedTuple):
    """For square windows of `size` pixels, and cells of `stride`. A stride of 1 changes nothing."""

    size: int
    stride: int

    @staticmethod
    def of(windows: Windows) -> "Phases":
        return Phases(windows[0].size, windows[0].stride)

    @property
    def taps(self) -> int:
        """How many cells a window reaches into, along an axis."""
        return math.ceil(self.size / self.stride)

    @property
    def whole(self) -> int:
        """How many it covers."""
        return self.size // self.stride

    @property
    def spare(self) -> int:
        """How many pixels of its last cell it leaves out."""
        return -self.size % self.stride

    def dense(self, windows: Windows) -> Windows:
        return windows if self.stride == 1 else (Window(self.taps), Window(self.taps))

    def shape(self, images: Shape, windows: Windows) -> Shape:
        """That of the cells."""
        if self.stride == 1:
            return images
        count, height, width, depth = slid_shape(windows, images, images[3] * self.stride**2)
        return count, height + self.taps - 1, width + self.taps - 1, depth

    def cells(self, x: Tensor, windows: Windows) -> Tensor:
        if self.stride == 1:
            return x
        sides = [extent * self.stride for extent in self.shape(x.shape, windows)[1:3]]
        # Pixels that no window reads must not add their rounding error to a gradient.
        height, width = (
            side - self.spare - w.before for side, w in zip(sides, windows, strict=True)
        )
        x = x[:, :height, :width]
        pairs = zip(windows, sides, x.shape[1:3], strict=True)
        margins = [(w.before, side - w.before - extent) for w, side, extent in pairs]
        return self._folded(pad(x, ((0, 0), *margins, (0, 0))), 1)

    def weights(self, weights: Tensor) -> Tensor:
        """For cells, with zeros where a window ends within one."""
        if self.stride == 1:
            return weights
        spare = (0, self.spare)
        return self._folded(pad(weights, (spare, spare, (0, 0), (0, 0))), 0)

    def gradient(self, gradient: Tensor) -> Tensor:
        """That towards the weights, from that towards `weights(...)`."""
        if self.stride == 1:
            return gradient
        side, columns = self.taps * self.stride, gradient.shape[3]
        split = gradient.reshape(self.taps, self.taps, self.stride, -1).transpose(0, 2, 1, 3)
        found: Tensor = split.reshape(side, side, -1, columns)[: self.size, : self.size]
        return found

    def _folded(self, x: Tensor, axis: int) -> Tensor:
        """`x` with the squares of `axis` and the next one moved into the channels after them."""
        before, (height, width, _), after = x.shape[:axis], x.shape[axis:][:3], x.shape[axis + 3 :]
        down, across = height // self.stride, width // self.stride
        squares = x.reshape(math.prod(before) * down, self.stride, across, -1)
        return squares.transpose(0, 2, 1, 3).reshape(*before, down, across, -1, *after)
