"""Running primitives on small arrays whose elements may be expressions in the inputs' extents.

Such an array holds objects. A whole number is an `Extent` in any type, even as a float or a
boolean, for as long as the type holds it exactly: only polynomials can be proved equal.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lamina.ir.dtypes import DType
from lamina.ir.extents import SYMBOLIC, deferred, greatest, least, may_exceed, same, simplified
from lamina.ir.graph import Node
from lamina.ir.primitives.elementwise import Cast, Elementwise
from lamina.ir.primitives.indexing import Gather
from lamina.ir.primitives.reduction import Reduce
from lamina.ir.tensor import Spec


def array_of(numbers: Iterable[Any], spec: Spec) -> np.ndarray:
    """An array of `numbers`, which is an ordinary one if none of them is an expression."""
    entries = simplified(tuple(numbers))
    dtype = spec.dtype if SYMBOLIC.isdisjoint(map(type, entries)) else object
    return np.fromiter(entries, dtype, len(entries)).reshape(spec.shape)


def as_whole(number: Any) -> Any:
    """`number`, as an int if it is a plain float without a fraction."""
    return int(number) if type(number) is float and number.is_integer() else number


def evaluate(node: Node, operands: list[np.ndarray]) -> np.ndarray:
    """The result of a primitive that computes or moves elements, rounded to its type."""
    primitive: Any = node.operator
    spec, types = node.outputs[0].spec, tuple([x.dtype for x in node.inputs])
    if all(x.dtype != object for x in operands):
        return np.asarray(primitive.evaluate(*operands)).astype(spec.dtype, copy=False)
    if isinstance(primitive, Elementwise | Cast):
        columns = [np.broadcast_to(x, spec.shape).ravel().tolist() for x in operands]
        return array_of(
            map(functools.partial(_element, primitive, types, spec.dtype), *columns), spec
        )
    if isinstance(primitive, Reduce):
        step = functools.partial(_element, Elementwise(primitive.function), types * 2, spec.dtype)
        axes = primitive.axes
        rows = np.moveaxis(operands[0], axes, range(-len(axes), 0)).reshape(
            math.prod(spec.shape), -1
        )
        return array_of([functools.reduce(step, row) for row in rows.tolist()], spec)
    if isinstance(primitive, Gather):
        operands = [operands[0], operands[1].astype(types[1])]
    return array_of(primitive.evaluate(*operands).ravel().tolist(), spec)


def _element(primitive: Elementwise | Cast, types: tuple[DType, ...], dtype: DType, *x: Any) -> Any:
    function = primitive.function if isinstance(primitive, Elementwise) else "cast"
    if function == "where" and type(x[0]) not in SYMBOLIC:
        return x[1] if x[0] else x[2]
    whole = [as_whole(n) for n in x]
    rules = _ON_BOOLEANS if dtype.kind == "b" else _ON_WHOLE_NUMBERS
    if (
        function in rules
        and not SYMBOLIC.isdisjoint(map(type, x))
        and all(isinstance(n, int) for n in whole)
        and (result := rules[function](*whole)) is not None
        and _is_exact(result, dtype)
    ):
        return result
    return computed(primitive, types, dtype, x)


@deferred
def computed(primitive: Any, types: tuple[DType, ...], dtype: DType, x: tuple[Any, ...]) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(primitive.evaluate(*map(np.asarray, x, types))).astype(dtype).item()


def _is_exact(n: int, dtype: DType) -> bool:
    if dtype.kind == "b":
        return True
    if dtype.kind == "f":
        most = 2 << np.finfo(dtype).nmant
        return -most <= n <= most
    return np.iinfo(dtype).min <= n <= np.iinfo(dtype).max


_is_less, _is_equal = deferred(operator.lt), deferred(operator.eq)


def _less(a: int, b: int) -> Any:
    """A sign is guarded, since it hardly ever changes and rounding towards zero asks for it."""
    is_settled = not may_exceed(b - a, 0) or not may_exceed(a - b, -1)
    return a < b if is_settled or same(b, 0) else _is_less(a, b)


def _equal(a: int, b: int) -> Any:
    """Exporters compare each extent with -1, which none is. That too is guarded."""
    is_settled = not may_exceed(b - a, -1) or not may_exceed(a - b, -1) or same(a, b)
    return a == b if is_settled or same(b, -1) else _is_equal(a, b)


_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["cast", "floor", "ceil", "rint"], operator.pos),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": abs,
    "floor_divide": lambda a, b: a // b if b else None,
    "remainder": lambda a, b: a % b if b else None,
    "maximum": greatest,
    "minimum": least,
    "where": lambda condition, a, b: b + condition * (a - b),
}
"""The functions whose results stay polynomials. NumPy computes the others for each new shape."""
_ON_BOOLEANS: dict[str, Callable[..., Any]] = {
    "less": _less,
    "less_equal": lambda a, b: 1 - _less(b, a),
    "equal": _equal,
    "not_equal": lambda a, b: 1 - _equal(a, b),
    "invert": lambda a: 1 - a,
    "bitwise_and": operator.mul,
    "bitwise_or": lambda a, b: a + b - a * b,
}
"""Likewise for those that give booleans."""
