"""Reading pandas frames and series, without importing pandas."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, DTypeError, NonFiniteError

label_check: ContextVar[Callable[[tuple[str, ...]], None] | None] = ContextVar(
    "label_check", default=None
)
"""While a layer is traced on frames, this gets the last axis's labels of each pandas constant."""


class Stacked(np.ndarray[Any, Any]):
    """Frames in one array, with the names of their columns. What is made from it has none."""

    columns: tuple[str, ...] | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


def is_frame(value: object) -> bool:
    return hasattr(value, "iloc")


def frame_array(frame: Any) -> np.ndarray:
    """The values in row-major order. An error names the column that holds text or a gap."""
    if check := label_check.get():
        check(labels(frame.axes[-1]))
    values: np.ndarray = frame.to_numpy()
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "f" and np.isnan(values).any()):
        values = _column(frame) if frame.ndim == 1 else _by_type(frame)
    return np.ascontiguousarray(values)


def labels(axis: Any) -> tuple[str, ...]:
    """An index's labels as text, in which form they are compared and saved."""
    return tuple(map(str, axis.tolist()))


def columns(value: Any) -> tuple[str, ...] | None:
    """The names of the columns, if `value` is a table of pandas, Polars or Arrow."""
    if isinstance(value, Stacked):
        return value.columns
    if is_frame(value):
        return labels(value.columns) if value.ndim == 2 else None
    if hasattr(type(value), "__array__") and hasattr(type(value), "schema"):
        return tuple(value.column_names if hasattr(value, "column_names") else value.columns)
    return None


def require_same_order(values: Sequence[Any], axis: str) -> None:
    """Frames are read by position, which would pair the same labels in another order wrongly."""
    found = [getattr(value, axis) for value in values if is_frame(value) and hasattr(value, axis)]
    for index, ours in enumerate(found):
        for theirs in found[:index]:
            if len(ours) == len(theirs) and not ours.equals(theirs) and ours.isin(theirs).all():
                raise ArgumentError(
                    f"two frames or series have the same {axis} in different orders; align them "
                    "with reindex(), or use to_numpy() to pair them by position"
                )


def _by_type(frame: Any) -> np.ndarray:
    """Mixed, nullable or faulty columns. pandas is slow for each column, so types go together."""
    places: dict[Any, list[int]] = {}
    for place, dtype in enumerate(frame.dtypes.tolist()):
        places.setdefault(dtype, []).append(place)
    blocks = []
    for dtype, alike in places.items():
        part = frame.take(alike, axis=1)
        plain = np.dtype(getattr(dtype, "numpy_dtype", dtype if dtype.kind in "biuf" else object))
        if plain.kind in "biuf" and not part.isna().to_numpy().any():
            blocks.append(part.to_numpy(plain))
        else:
            blocks.append(np.stack([_column(series) for _, series in part.items()], axis=1))
    if not blocks:
        return np.zeros(frame.shape)
    order = np.argsort(np.concatenate([*places.values()]))
    return np.concatenate(blocks, axis=1).take(order, axis=1)


def _column(series: Any) -> np.ndarray:
    name = "the series" if series.name is None else f"the column {series.name!r}"
    if (missing := series.isna()).any():
        raise NonFiniteError(
            f"{name} has no value in row {str(missing.idxmax())!r}; use dropna() or fillna(), or "
            "to_numpy() if the model is made for NaN"
        )
    values: np.ndarray = series.infer_objects().to_numpy()
    if values.dtype.kind not in "biuf":
        raise DTypeError(
            f"{name} holds {series.dtype}, not numbers; leave it out, or encode it, such as with "
            "astype('category').cat.codes"
        )
    return values
