"""Convolution and pooling with the options that users know, in either data format."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from lamina.errors import ArgumentError, ShapeError
from lamina.ir import dtypes
from lamina.ir.composite import Composite
from lamina.ir.composites.basic import StopGradient, per_channel
from lamina.ir.composites.pooling import WindowFold
from lamina.ir.options import Pair, pair, whole
from lamina.ir.primitives.convolution import Convolution, TransposedConvolution
from lamina.ir.primitives.elementwise import apply, as_float, cast
from lamina.ir.primitives.movement import inverse, pad, transpose
from lamina.ir.primitives.pooling import MaxPool, SumPool
from lamina.ir.primitives.windows import Window, Windows
from lamina.ir.tensor import Tensor

Padding: TypeAlias = Pair | str
DATA_FORMATS = ("NCHW", "NHWC")


@dataclass(frozen=True, kw_only=True)
class Channelled(Composite):
    """An operator that knows whether the channels come before or after the spatial axes."""

    data_format: str = "NCHW"

    def __post_init__(self) -> None:
        if self.data_format not in DATA_FORMATS:
            raise ArgumentError(f"data_format must be 'NCHW' or 'NHWC', not {self.data_format!r}")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool) and not isinstance(value, int | np.bool_):
                raise ArgumentError(f"{field.name} must be True or False, not {value!r}")
            if isinstance(value, list):  # operators are hashed, and lists cannot be
                object.__setattr__(self, field.name, tuple(value))

    def channel_axis(self, x: Tensor) -> int:
        """Raises unless `x` has a rank that the operator takes."""
        raise NotImplementedError

    def channels(self, x: Tensor) -> int:
        return x.shape[self.channel_axis(x)]


@dataclass(frozen=True, kw_only=True)
class Channelwise(Channelled):
    """An operator with a value per channel, on a batch that has `dimensions` spatial axes.

    An image may come without a batch axis.
    """

    dimensions: int = 2

    def channel_axis(self, x: Tensor) -> int:
        if x.ndim != self.dimensions + 2 and (x.ndim, self.dimensions) != (3, 2):
            raise ShapeError(
                f"expected a batch axis, channels and {self.dimensions} spatial axes, "
                f"but got shape {x.shape}"
            )
        return x.ndim - 1 - (self.dimensions if self.data_format == "NCHW" else 0)

    def spread(self, vector: Tensor | None, x: Tensor) -> Any:
        """`vector`, shaped to broadcast along the channels of `x`."""
        if vector is None:
            return None
        axis = self.channel_axis(x)
        if vector.shape != (x.shape[axis],):
            raise ShapeError(
                f"an input of shape {x.shape} has {x.shape[axis]} channels, but the values per "
                f"channel have shape {vector.shape}"
            )
        return vector.reshape(vector.shape + (1,) * (x.ndim - 1 - axis))


@dataclass(frozen=True, kw_only=True)
class Spatial(Channelled):
    """An operator on a batch of images, or on a single one."""

    spatial_axes: ClassVar[str] = "HW"
    takes_any_type: ClassVar[bool] = False
    """Whether `on_images` gets integers and booleans as they are, and not as floats."""

    def channel_axis(self, x: Tensor) -> int:
        first = self.data_format == "NCHW"
        sample = f"C{self.spatial_axes}" if first else f"{self.spatial_axes}C"
        if x.ndim - len(sample) not in (0, 1):
            raise ShapeError(f"expected the axes N{sample} or {sample}, but got shape {x.shape}")
        return x.ndim - (len(sample) if first else 1)

    def expand(self, x: Tensor, *parameters: Any) -> Tensor:
        axis = self.channel_axis(x)
        order = (*[other for other in range(x.ndim) if other != axis], axis)
        images = transpose(x if self.takes_any_type else as_float(x), order)
        single = x.ndim == len(self.spatial_axes) + 1
        try:
            y = self.on_images(images.reshape(1, *images.shape) if single else images, *parameters)
        except ShapeError as error:
            raise ShapeError(f"{error} (the input has shape {x.shape})") from None
        return transpose(y.reshape(y.shape[1:]) if single else y, inverse(order))

    def on_images(self, *arguments: Any, **_: Any) -> Tensor:
        """The operator on floats of [batch, *spatial_axes, channels]."""
        raise NotImplementedError


def _padding(padding: Padding) -> tuple[int | None, int | None]:
    """The cells on each side of each axis, where None stands for "same"."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ArgumentError(f"padding must be numbers, 'same' or 'valid', not {padding!r}")
        return (None, None) if padding == "same" else (0, 0)
    return pair(padding, "padding", least=0)


def _windows(x: Tensor, size: Any, stride: Pair, dilation: Pair, padding: Padding) -> Windows:
    def fitted(window: Window, extent: int, cells: int | None) -> Window:
        if cells is not None:
            return window._replace(before=cells, after=cells)
        total = window.same_padding(extent)
        return window._replace(before=total // 2, after=total - total // 2)

    bare = map(Window, pair(size, "the window"), pair(stride, "stride"), pair(dilation, "dilation"))
    rows, columns = map(fitted, bare, x.shape[1:3], _padding(padding))
    return rows, columns


@dataclass(frozen=True, kw_only=True)
class Filter(Spatial):
    """What all convolutions share. They take `(x, weight, bias=None)`."""

    stride: Pair = 1
    padding: Padding = 0
    dilation: Pair = 1
    groups: int = 1
    propagate_back: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        pair(self.stride, "stride"), pair(self.dilation, "dilation"), _padding(self.padding)
        whole(self.groups, "groups")

    def on_images(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.ndim != x.ndim or len(weight) % self.groups:
            raise ShapeError(
                f"expected weights with {x.ndim} axes that make {self.groups} groups, "
                f"but got shape {weight.shape}"
            )
        x = x if self.propagate_back else StopGradient()(x)
        # Before any reshape, so that a back end can store the parameter in this order.
        y = self.filtered(x, transpose(as_float(weight), (*range(2, weight.ndim), 1, 0)))
        return y if bias is None else y + per_channel(bias, y.shape[-1], "bias")

    def filtered(self, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SpatialConvolution(Filter):
    """Cross-correlation, with `weight` as [outputs, inputs / groups, height, width]."""

    def filtered(self, x: Tensor, weight: Tensor) -> Tensor:
        windows = _windows(x, weight.shape[:2], self.stride, self.dilation, self.padding)
        y: Tensor = Convolution(windows, self.groups)(x, weight)
        return y


@dataclass(frozen=True, kw_only=True)
class SpatialShareConvolution(SpatialConvolution):
    """The same convolution: every kernel shares its scratch memory already."""


@dataclass(frozen=True, kw_only=True)
class TemporalConvolution(Filter):
    """Cross-correlation along one axis, with `weight` as [outputs, inputs / groups, length]."""

    spatial_axes = "L"

    def __post_init__(self) -> None:
        whole(self.stride, "stride"), whole(self.dilation, "dilation")
        if not isinstance(self.padding, str):
            whole(self.padding, "padding", least=0)
        super().__post_init__()

    def filtered(self, x: Tensor, weight: Tensor) -> Tensor:
        row = x.reshape(len(x), 1, *x.shape[1:])
        _, window = _windows(row, len(weight), self.stride, self.dilation, self.padding)
        convolution = Convolution((Window(1), window), self.groups)
        y: Tensor = convolution(row, weight.reshape(1, *weight.shape))
        return y.reshape(len(y), *y.shape[2:])


@dataclass(frozen=True, kw_only=True)
class SpatialFullConvolution(Filter):
    """Transposed convolution, with `weight` as [inputs, outputs / groups, height, width]."""

    output_padding: Pair = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        extra = pair(self.output_padding, "output_padding", least=0)
        if any(extra) and self.padding == "same":
            raise ArgumentError("padding='same' fixes the output's size, so omit output_padding")
        limits = zip(pair(self.stride, "stride"), pair(self.dilation, "dilation"), strict=True)
        if any(cells >= max(limit) for cells, limit in zip(extra, limits, strict=True)):
            raise ArgumentError("output_padding must be less than the stride or the dilation")

    def filtered(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.shape[3] != weight.shape[3]:
            raise ShapeError(f"the weights take {weight.shape[3]} channels, not {x.shape[3]}")
        windows, extents = [], []
        for window, cells, extra, extent in zip(
            _windows(x, weight.shape[:2], self.stride, self.dilation, 0),
            _padding(self.padding),
            pair(self.output_padding, "output_padding", least=0),
            x.shape[1:3],
            strict=True,
        ):
            covered = (extent - 1) * window.stride + window.span
            size = extent * window.stride if cells is None else covered - 2 * cells + extra
            before = max(0, covered - size) // 2 if cells is None else cells
            windows.append(window._replace(before=before, after=max(0, covered - before - size)))
            extents.append(size)
        if min(extents) < 1:
            raise ShapeError(f"padding of {self.padding} leaves no output")
        # Output padding past the stride adds window positions, at which there is no input.
        missing = [
            (0, window.positions(size) - extent)
            for window, size, extent in zip(windows, extents, x.shape[1:3], strict=True)
        ]
        operator = TransposedConvolution((windows[0], windows[1]), self.groups, tuple(extents))
        y: Tensor = operator(pad(x, ((0, 0), *missing, (0, 0))), weight)
        return y


@dataclass(frozen=True)
class _Pooling(Spatial):
    window: Pair | None
    """None covers the whole image."""
    _: dataclasses.KW_ONLY
    stride: Pair | None = None
    padding: Padding = 0
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        cells = _padding(self.padding)
        pair(1 if self.stride is None else self.stride, "stride")
        if self.window is not None:
            sizes = pair(self.window, "window")
            if any((side or 0) > size // 2 for side, size in zip(cells, sizes, strict=True)):
                raise ArgumentError(f"padding {self.padding} is over half of window {self.window}")

    def windows(self, x: Tensor) -> tuple[Windows, Windows]:
        """The windows as padded, and as extended by ceil mode."""
        size: Any = x.shape[1:3] if self.window is None else self.window
        windows = _windows(x, size, size if self.stride is None else self.stride, 1, self.padding)
        if any(window.before >= window.size for window in windows):
            raise ShapeError(f"padding {self.padding} leaves windows that see no cell")
        if not self.ceil_mode or self.padding == "same":
            return windows, windows
        return windows, (windows[0].rounded_up(x.shape[1]), windows[1].rounded_up(x.shape[2]))


@dataclass(frozen=True)
class SpatialMaxPooling(_Pooling):
    """Padding never wins, NaN always does, and the first maximum takes the gradient."""

    takes_any_type = True

    def on_images(self, x: Tensor) -> Tensor:
        _, windows = self.windows(x)
        if np.can_cast(x.dtype, dtypes.FLOAT):
            return cast(MaxPool(windows)(cast(x, dtypes.FLOAT))[0], x.dtype)
        largest: Tensor = WindowFold("maximum", windows)(x)
        return largest


@dataclass(frozen=True, kw_only=True)
class SpatialAveragePooling(_Pooling):
    """Padding counts towards the divisor if `count_include_pad`; ceil mode's overhang never does.

    Without `divide`, the result is each window's sum.
    """

    count_include_pad: bool = True
    divide: bool = True

    def on_images(self, x: Tensor) -> Tensor:
        padded, extended = self.windows(x)
        is_global = all(
            window.size == extent and window.before == 0 and window.positions(extent) == 1
            for window, extent in zip(extended, x.shape[1:3], strict=True)
        )
        pool = WindowFold("add", extended) if x.dtype == dtypes.DOUBLE else SumPool(extended)
        sums: Tensor = x.sum((1, 2), keepdims=True) if is_global else pool(x)
        if not self.divide:
            return sums
        counts = np.outer(*map(self._counted, padded, x.shape[1:3], sums.shape[1:3]))[..., None]
        if np.ptp(counts):
            return apply("divide", sums, counts)
        count = int(counts.max())
        is_exact = not is_global and count.bit_count() == 1  # other reciprocals would round
        return sums * (1 / count) if is_exact else sums / count

    def _counted(self, window: Window, extent: int, positions: int) -> Any:
        starts = np.arange(positions) * window.stride - window.before
        bounds = (-window.before, extent + window.after) if self.count_include_pad else (0, extent)
        return np.clip(starts + window.size, *bounds) - np.clip(starts, *bounds)
