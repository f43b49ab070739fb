"""Resize and Upsample: where in the input each of ONNX's options puts the cells of the result."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from lamina.errors import ShapeError
from lamina.interop.onnx.limits import affordable
from lamina.interop.onnx.rules import rule
from lamina.ir.composites.resize import Interpolation, nearest
from lamina.ir.composites.sequences import widened
from lamina.ir.dtypes import DOUBLE
from lamina.ir.functions.shapes import normalize_axes
from lamina.ir.primitives.elementwise import apply, where
from lamina.ir.primitives.leaves import as_tensor, constant
from lamina.ir.tensor import Tensor

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

LONGEST_AXIS = 1 << 24
"""Cells. Beyond this, float32 coordinates no longer tell neighbours apart."""

TIE = 1e-6
"""A coordinate this near to the middle between two cells lies on it, as in ONNX Runtime."""

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Stretch(NamedTuple):
    """How `extent` cells become `size`. The crop runs from `start` to `end`, as fractions."""

    extent: int
    size: int
    scale: float
    start: float
    end: float

    def sources(self, transformation: Transformation) -> Any:
        """Where in the input each cell of the result lies.

        Each step rounds to float32 as ONNX Runtime's does, since the last bit may pick the cell.
        """
        extent, size, scale, start, end = np.array(self, np.float32)
        cells, last = np.arange(self.size, dtype=np.float32), extent - 1
        centres = (cells + 0.5) / scale
        match transformation:
            case "half_pixel_symmetric":
                offset = extent / 2 * (1 - size / (scale * extent))
                return (offset + (cells.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
            case "pytorch_half_pixel":
                return (centres - 0.5) * (size > 1)
            case "tf_half_pixel_for_nn":
                return centres
            case "align_corners":
                return cells * last / max(size - 1, 1)
            case "asymmetric":
                return cells / scale
            case "tf_crop_and_resize" if size > 1:
                return start * last + cells * (end - start) * last / (size - 1)
            case "tf_crop_and_resize":
                return cells + (start + end) / 2 * last
        return centres - 0.5


def _sizes(
    extents: Sequence[int], scales: list[float] | None, sizes: list[int] | None, policy: str
) -> tuple[list[float], list[int]]:
    """The scales and the sizes, from whichever were given."""
    given = scales or sizes or []
    if bool(scales) == bool(sizes) or len(given) != len(extents) or min(*given, *extents) <= 0:
        raise ShapeError(f"expected positive scales or sizes for the extents {list(extents)}")
    if scales:  # in float32, where 0.7 times 10 is 7
        return scales, [
            int(np.float32(scale * n)) for scale, n in zip(scales, extents, strict=True)
        ]
    ratios = np.array(given, np.float32) / np.array(extents, np.float32)
    if policy == "stretch":
        return ratios.tolist(), list(map(int, given))
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return [float(scale)] * len(extents), [int(float(scale * n) + 0.5) for n in extents]


@rule("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Transformation = "asymmetric",
    nearest_mode: Rounding | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    version: int,
) -> Tensor:
    """The defaults here are what opset 10 does, which has none of these options."""
    roi, scales = (None, roi) if version < 11 else (roi, scales)
    chosen, crops = normalize_axes(axes or None, x.shape), "crop" in coordinate_transformation_mode
    extents = [x.shape[axis] for axis in chosen]
    scales, sizes = _sizes(extents, scales, sizes, keep_aspect_ratio_policy)
    bounds = roi if crops and roi else [0.0] * len(chosen) + [1.0] * len(chosen)
    if max(affordable(tuple(sizes), 1)) > LONGEST_AXIS:
        raise ShapeError(f"an axis may be resized to {LONGEST_AXIS} cells, not to {max(sizes)}")
    if len(bounds) != 2 * len(chosen):
        raise ShapeError(f"{bounds} is not a start and an end for each of the axes {chosen}")
    cubic = cubic_coeff_a if mode == "cubic" else None

    y, stretches = x, map(_Stretch, extents, sizes, scales, bounds, bounds[len(chosen) :])
    for axis, stretch in zip(chosen, stretches, strict=True):
        if stretch == (stretch.size, stretch.extent, 1, 0, 1):
            continue
        sources = stretch.sources(coordinate_transformation_mode).astype(np.float64)
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if stretch.scale < 1 else "floor")
            cells = _ROUNDINGS[rounding](sources).clip(0, stretch.extent - 1)
            times = stretch.size // stretch.extent
            is_repeat = np.array_equal(cells, np.arange(stretch.extent).repeat(times))
            y = y.repeat(times, axis) if is_repeat else nearest(y, axis, constant(cells, DOUBLE))
        else:
            squeeze = min(stretch.scale, 1) if antialias else 1
            interpolation = Interpolation(cubic, squeeze, bool(exclude_outside))
            affordable((2 * interpolation.reach, len(sources), y.size // y.shape[axis]))
            # Antialiasing may need many taps.
            y = interpolation(y, axis, constant(sources, DOUBLE), unroll=False)
        if crops:
            outside = as_tensor((sources < 0) | (sources > stretch.extent - 1))
            y = where(widened(outside, y.ndim - axis), extrapolation_value, y)
    if y.dtype == x.dtype or x.dtype.kind not in "iu":
        return y
    return apply("rint", y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


@rule("Upsample")
def upsample(x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear"]) -> Tensor:
    return resize(x, scales, mode=mode, version=10)
