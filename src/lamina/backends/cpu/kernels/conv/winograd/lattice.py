"""A dilated convolution is a dense one on each of the interleaved grids that its taps join."""

from typing import NamedTuple

from lamina.ir.primitives.movement import pad
from lamina.ir.primitives.windows import Windows, slid_shape
from lamina.ir.tensor import Shape, Tensor
from lamina.rounding import divide_up


class Lattice(NamedTuple):
    """For images of `shape` and `windows` that it `suits`. Without dilation it changes nothing."""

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
