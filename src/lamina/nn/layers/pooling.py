"""Layers that change the resolution: pooling and upsampling."""

from dataclasses import replace
from typing import Any

from lamina import ir
from lamina.ir.composites.resize import Resize
from lamina.ir.composites.spatial import Padding, Sizes
from lamina.ir.tensor import Tensor
from lamina.nn.layers.channels import ChannelLayer


class _Pool(ChannelLayer):
    def __init__(
        self,
        window: Sizes | None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        data_format: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.window, self.stride, self.padding = window, stride, padding
        self.ceil_mode, self.data_format = ceil_mode, data_format
        self.operator()

    def _geometry(self) -> dict[str, Any]:
        sizes = self.window, self.stride, self.padding
        return {
            "dimensions": 3
            if any(isinstance(x, tuple | list) and len(x) == 3 for x in sizes)
            else 2,
            "window": self.window,
            "stride": self.stride,
            "padding": self.padding,
            "ceil_mode": self.ceil_mode,
            "data_format": self.resolved_format,
        }

    def transform(self, x: Tensor) -> Any:
        operator: Any = self.operator()
        return (replace(operator, dimensions=3) if x.ndim == 5 else operator)(self.images(x))


class MaxPool(_Pool):
    """The maximum of each window. `stride` defaults to `window`, and `window=None` is global."""

    def operator(self) -> ir.SpatialMaxPooling:
        return ir.SpatialMaxPooling(**self._geometry())


class AvgPool(_Pool):
    """The mean of each window, or without `divide` its sum. The geometry is that of `MaxPool`.

    Padding counts towards the divisor if `count_include_pad`; ceil mode's overhang never does.
    """

    def __init__(
        self,
        window: Sizes | None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divide: bool = True,
        data_format: str | None = None,
        name: str | None = None,
    ) -> None:
        self.count_include_pad, self.divide = count_include_pad, divide
        super().__init__(
            window,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            data_format=data_format,
            name=name,
        )

    def operator(self) -> ir.SpatialAveragePooling:
        return ir.SpatialAveragePooling(
            **self._geometry(), count_include_pad=self.count_include_pad, divide=self.divide
        )


class Upsample(ChannelLayer):
    """Resizes a batch of sequences, images or volumes to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic" or "trilinear". It is
    kept as `interpolation`, since every layer's `mode` says whether it trains.
    """

    def __init__(
        self,
        size: Sizes | None = None,
        *,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        data_format: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.size, self.scale_factor, self.interpolation = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor
        self.data_format = data_format
        self.operator()

    def describe(self) -> str:
        return f"{super().describe()}, mode={self.interpolation!r}"

    def operator(self) -> Resize:
        return Resize(
            size=self.size,
            scale_factor=self.scale_factor,
            mode=self.interpolation,
            align_corners=self.align_corners or False,
            recompute_scale_factor=self.recompute_scale_factor or False,
            data_format=self.resolved_format,
        )

    def transform(self, x: Tensor) -> Any:
        return self.operator()(self.images(x) if x.ndim == 4 else x)
