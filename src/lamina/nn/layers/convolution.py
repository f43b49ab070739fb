"""Convolutions along one to three axes."""

from typing import Any, Unpack

from lamina import ir
from lamina.errors import ArgumentError, ShapeError
from lamina.ir.composites.spatial import Filter, Padding, Sizes, per_axis
from lamina.ir.options import whole
from lamina.ir.tensor import Shape, Tensor
from lamina.nn.layers.channels import ChannelLayer
from lamina.nn.layers.dense import Weighted, WeightOptions


class ConvolutionOptions(WeightOptions, total=False):
    """The keyword-only options of every convolution."""

    stride: Sizes
    padding: Padding
    dilation: Sizes
    groups: int
    data_format: str | None
    propagate_back: bool


class _Convolution(Weighted, ChannelLayer):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        data_format: str | None = None,
        propagate_back: bool = True,
        **options: Unpack[WeightOptions],
    ) -> None:
        super().__init__(**options)
        self.out_channels, self.kernel_size = out_channels, kernel_size
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.data_format, self.propagate_back = data_format, propagate_back
        self._kernel()

    def operator(self) -> Filter:
        raise NotImplementedError

    def _filter(self, kind: type[Filter], **extra: Any) -> Filter:
        if whole(self.out_channels, "out_channels") % whole(self.groups, "groups"):
            raise ArgumentError(f"{self.out_channels} outputs do not make {self.groups} groups")
        return kind(
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            data_format=self.resolved_format,
            propagate_back=self.propagate_back,
            **extra,
        )

    def _kernel(self) -> Shape:
        return per_axis(self.kernel_size, self.operator().dimensions, "kernel_size")

    def _weight_shape(self, channels: int) -> Shape:
        return (self.out_channels, channels // self.groups, *self._kernel())

    def transform(self, x: Tensor) -> Any:
        operator = self.operator()
        channels = operator.channels(self.images(x) if operator.dimensions == 2 else x)
        if channels % self.groups:
            raise ShapeError(
                f"the {channels} channels of shape {x.shape} do not make {self.groups} groups"
            )
        return operator(x, *self.weights(x, self._weight_shape(channels), (self.out_channels,)))


class Conv2d(_Convolution):
    """Cross-correlates images with a `weight` of [out_channels, in / groups, height, width].

    `padding` is a number, a pair, "valid", or "same" for ⌈extent / stride⌉ outputs. Without
    `propagate_back` no gradient reaches the input, though the parameters still train.
    """

    def operator(self) -> Filter:
        return self._filter(ir.SpatialConvolution)


class Conv1d(_Convolution):
    """`Conv2d` on [batch, channels, length], or on [batch, length, channels] with "NHWC"."""

    def operator(self) -> Filter:
        return self._filter(ir.TemporalConvolution)


class Conv3d(_Convolution):
    """`Conv2d` on [batch, channels, depth, height, width], or with "NHWC" on channels last."""

    def operator(self) -> Filter:
        return self._filter(ir.SpatialConvolution, dimensions=3)


class ConvTranspose2d(_Convolution):
    """The adjoint of `Conv2d`, with a `weight` of [in, out_channels / groups, height, width].

    `output_padding` adds rows and columns at the end; "same" gives `extent * stride` outputs.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        *,
        output_padding: Sizes = 0,
        **options: Unpack[ConvolutionOptions],
    ) -> None:
        self.output_padding = output_padding
        super().__init__(out_channels, kernel_size, **options)

    def operator(self) -> Filter:
        return self._filter(ir.SpatialFullConvolution, output_padding=self.output_padding)

    def _weight_shape(self, channels: int) -> Shape:
        return (channels, self.out_channels // self.groups, *self._kernel())
