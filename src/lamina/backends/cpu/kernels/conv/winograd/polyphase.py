"""Polyphase decomposition: strided and dilated convolutions as dense ones, which Winograd needs."""

import math
from typing import NamedTuple

from lamina.ir.primitives.movement import pad
from lamina.ir.primitives.windows import Window, Windows, slid_shape
from lamina.ir.tensor import Shape, Tensor
from lamina.rounding import divide_up


class SpaceToDepth(NamedTuple):
    """Removes a stride, by taking *cells* of `stride` × `stride` pixels as channels."""

    size: int
    stride: int

    @staticmethod
    def of(windows: Windows) -> "SpaceToDepth":
        return SpaceToDepth(windows[0].size, windows[0].stride)

    @property
    def taps(self) -> int:
        """How many cells a window reaches into, along an axis."""
        return math.ceil(self.size / self.stride)

    @property
    def whole(self) -> int:
        """How many cells it covers entirely."""
        return self.size // self.stride

    @property
    def spare(self) -> int:
        """How many pixels of its last cell it leaves out."""
        return -self.size % self.stride

    def dense(self, windows: Windows) -> Windows:
        return windows if self.stride == 1 else (Window(self.taps), Window(self.taps))

    def shape(self, images: Shape, windows: Windows) -> Shape:
        """The shape of `cells(images)`."""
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
        """The gradient of the original weights, from that of `weights(...)`."""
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


class SpaceToBatch(NamedTuple):
    """Removes a dilation, by taking each interleaved grid of pixels as an image of its own."""

    shape: Shape
    windows: Windows

    @staticmethod
    def suits(windows: Windows) -> bool:
        return all(1 in (window.stride, window.dilation) for window in windows)

    @property
    def dense(self) -> Windows:
        """The windows on a grid. They keep the padding that makes whole steps."""
        rows, columns = (
            w._replace(dilation=1, before=w.before // w.dilation, after=w.after // w.dilation)
            for w in self.windows
        )
        return rows, columns

    def split(self, x: Tensor) -> Tensor:
        margins = [(w.before % w.dilation, w.after % w.dilation) for w in self.windows]
        return self.split_outputs(pad(x, ((0, 0), *margins, (0, 0))))

    def split_outputs(self, y: Tensor) -> Tensor:
        """Each grid as an image of its own."""
        (count, height, width, depth), (down, across) = y.shape, self._steps
        if down == across == 1:
            return y
        y = pad(y, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
        extents = divide_up(height, down), divide_up(width, across)
        grids = y.reshape(count, extents[0], down, extents[1], across, depth)
        return grids.transpose(0, 2, 4, 1, 3, 5).reshape(-1, *extents, depth)

    def merged(self, y: Tensor) -> Tensor:
        (_, height, width, depth), (down, across) = y.shape, self._steps
        if down == across == 1:
            return y
        grids = y.reshape(-1, down, across, height, width, depth).transpose(0, 3, 1, 4, 2, 5)
        _, rows, columns, _ = slid_shape(self.windows, self.shape, depth)
        whole: Tensor = grids.reshape(-1, height * down, width * across, depth)[:, :rows, :columns]
        return whole

    @property
    def _steps(self) -> tuple[int, int]:
        return self.windows[0].dilation, self.windows[1].dilation
