"""Which of a DataFrame's columns a model gets, in which order, and as which types."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from pyspark.sql import Column, DataFrame, functions, types

from lamina.errors import ArgumentError, DTypeError, located
from lamina.nn.layer import Layer
from lamina.spark.columns import Field
from lamina.spark.names import Resolver, entry_names, quoted

Names: TypeAlias = list[str] | dict[str, list[str] | None]
"""Of a Vector's entries, or of a struct's fields, each with those of its own entries."""

_DTYPES: dict[type, type] = {
    types.BooleanType: np.bool_,
    types.ByteType: np.int8,
    types.ShortType: np.int16,
    types.IntegerType: np.int32,
    types.LongType: np.int64,
    types.FloatType: np.float32,
}


class Selection(NamedTuple):
    """A column, or each field if it is a struct, and how to read it."""

    fields: list[Field]
    columns: list[Column]
    names: Names | None


def select(
    frame: DataFrame,
    name: str,
    shape: Any,
    option: str,
    model: Layer | None = None,
    names: Names | None = None,
) -> Selection:
    """In the order of `names`, which `shape` then follows too, or else of the `model`'s inputs."""
    resolver = Resolver(frame)
    whole = resolver.column(name)
    column = frame[quoted(whole.name)]
    if not isinstance(whole.dataType, types.StructType):
        wanted = names if isinstance(names, list) else None
        field = _field(resolver, name, whole, _shapes(shape, 1, name, option)[0], option, wanted)
        return Selection([field], [_plain(column, whole)], wanted or entry_names(whole))

    parts, given = whole.dataType.fields, whole.dataType.names
    with located(f"column {name!r}"):
        resolver.require_distinct(given)
        order = resolver.order(given, [*names]) if names else resolver.input_order(given, model)
    shapes = _shapes(shape, len(parts), name, option)
    if not names:
        shapes = [shapes[place] for place in order]
        names = [given[place] for place in order]
    parts = [parts[place] for place in order]
    if not isinstance(names, dict):
        names = dict(zip(names, map(entry_names, parts), strict=True))
    fields = [
        _field(resolver, f"{name}.{part.name}", part, each, option, wanted)
        for part, each, wanted in zip(parts, shapes, names.values(), strict=True)
    ]
    return Selection(fields, [_plain(column[part.name], part) for part in parts], names)


def _shapes(shape: Any, count: int, name: str, option: str) -> list[Any]:
    shapes = [None] * count if shape is None else shape if is_nested(shape) else [shape]
    if len(shapes) != count:
        raise ArgumentError(
            f"column {name!r} has {count} parts, so {option} needs as many shapes, not {shape}"
        )
    return shapes


def _field(
    resolver: Resolver,
    label: str,
    part: types.StructField,
    shape: Any,
    option: str,
    wanted: list[str] | None,
) -> Field:
    field = Field(
        label, _dtype(label, part.dataType), None if shape is None else tuple(shape), option
    )
    if not (wanted and (given := entry_names(part))) or given == wanted:
        return field
    with located(f"column {label!r}"):
        return field._replace(order=tuple(resolver.order(given, wanted)))


def _plain(column: Column, part: types.StructField) -> Column:
    return functions.unwrap_udt(column) if _is_vector(part.dataType) else column


def is_nested(shape: Sequence[Any]) -> bool:
    """Whether this is a list of shapes, one for each field of a struct."""
    return any(isinstance(entry, list | tuple) for entry in shape)


def _is_vector(kind: types.DataType) -> bool:
    return isinstance(kind, types.UserDefinedType) and kind.simpleString() == "vector"


def _dtype(name: str, kind: types.DataType) -> np.dtype:
    element = kind
    while isinstance(element, types.ArrayType):
        element = element.elementType
    if not (_is_vector(kind) or isinstance(element, types.NumericType | types.BooleanType)):
        raise DTypeError(
            f"column {name!r} is of type {kind.simpleString()}, but must hold Vectors, numbers "
            "or arrays of numbers"
        )
    return np.dtype(_DTYPES.get(type(element), np.float64))
