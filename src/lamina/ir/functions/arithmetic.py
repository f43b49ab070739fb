"""NumPy's elementwise arithmetic: signs, powers, rounding and limits."""

import functools
import math
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, RangeError
from lamina.ir import dtypes
from lamina.ir.composites.checks import Checked
from lamina.ir.functions.calls import traces
from lamina.ir.functions.logic import isnan, signbit
from lamina.ir.options import integer
from lamina.ir.primitives.elementwise import (
    FUNCTIONS,
    Domain,
    apply,
    as_float,
    cast,
    promote,
    where,
)
from lamina.ir.primitives.movement import full
from lamina.ir.tensor import Tensor

LONGEST_PRODUCT = 8
"""The highest power of a float that is multiplied out, which is faster and more exact."""
_NO_INVERSE = "integers have no negative powers; convert with astype first"

for _name, _function in FUNCTIONS.items():
    if isinstance(_function.meaning, np.ufunc):
        traces(_function.meaning)(functools.partial(apply, _name))

traces(np.positive, np.copy)(lambda x: x)
traces(np.square)(lambda x: x * x)
traces(np.fabs)(lambda x: abs(as_float(x)))
traces(np.reciprocal)(lambda x: cast(1 / x, x.dtype))
traces(np.divmod)(lambda a, b: (apply("floor_divide", a, b), apply("remainder", a, b)))
traces(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
traces(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
traces(np.fmax)(lambda a, b: _ignoring_nan("maximum", a, b))
traces(np.fmin)(lambda a, b: _ignoring_nan("minimum", a, b))
traces(np.floor)(lambda x: _rounded("floor", x))
traces(np.ceil)(lambda x: _rounded("ceil", x))
traces(np.trunc)(lambda x: where(x < 0, _rounded("ceil", x), _rounded("floor", x)))


def _ignoring_nan(function: str, a: Any, b: Any) -> Tensor:
    return where(isnan(a), b, where(isnan(b), a, apply(function, a, b)))


def _rounded(function: str, x: Tensor) -> Tensor:
    return apply(function, x) if x.dtype.kind == "f" else x


def negated_where(condition: Tensor, x: Tensor) -> Tensor:
    """`x` or `-x`. As an absolute value it has slope 1 at zero, which odd functions need."""
    return where(condition, -x, x)


@traces(np.sign)
def sign(x: Tensor) -> Tensor:
    return where(isnan(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


@traces(np.copysign)
def copysign(magnitude: Any, signed: Any) -> Tensor:
    return negated_where(signbit(signed), abs(as_float(magnitude)))


@traces(np.heaviside)
def heaviside(x: Any, at_zero: Any) -> Tensor:
    x = as_float(x)
    return where(x == 0, at_zero, apply("relu", sign(x)))


@traces(np.fmod)
def fmod(a: Any, b: Any) -> Tensor:
    a, b = promote([a, b], Domain.NUMBER)
    if a.dtype.kind == "f":
        return negated_where(signbit(a), negated_where(signbit(a), a) % abs(b))
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@traces(np.power)
def power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, np.number):
        exponent = exponent.item()
    if not (isinstance(base, Tensor) and isinstance(exponent, int | float)):
        base, exponent = promote([base, exponent], Domain.NUMBER)
        if exponent.dtype.kind == "i":
            message = f"the exponent {{value}} at {{position}} is negative: {_NO_INVERSE}"
            exponent = Checked(RangeError, message)(exponent, exponent < 0)
        return apply("power", base, exponent)
    if base.dtype.kind != "f" and isinstance(exponent, int):
        if exponent < 0:
            raise ArgumentError(_NO_INVERSE)
        return _multiplied_out(promote([base], Domain.NUMBER)[0], exponent)
    if abs(exponent) == 0.5:
        root = apply("sqrt", base)
        return root if exponent > 0 else 1 / root
    if abs(exponent) in range(LONGEST_PRODUCT + 1):
        return _multiplied_out(as_float(base) if exponent >= 0 else 1 / base, abs(int(exponent)))
    return apply("power", base, exponent)


traces(np.float_power)(lambda base, exponent: power(as_float(base), exponent))


def _multiplied_out(base: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return base if exponent else full(base.shape, 1, base.dtype)
    even = _multiplied_out(base * base, exponent // 2)
    return even * base if exponent % 2 else even


@traces(np.round, np.around)
def round_to(x: Tensor, decimals: int = 0) -> Tensor:
    scale = 10 ** abs(integer(decimals, "decimals"))
    if x.dtype.kind == "f":
        step = float(scale)
        return apply("rint", x * step) / step if decimals >= 0 else apply("rint", x / step) * step
    if decimals >= 0:
        return x
    wide = cast(x, dtypes.INT)  # a float32 would lose digits
    below, rest = wide // scale, wide % scale
    up = 2 * rest + (below & 1) > scale  # a tie goes to the even neighbour
    return cast((below + up) * scale, x.dtype)


@traces(np.clip)
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """On a limit the whole gradient goes to `x`, as in PyTorch."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("np.clip takes each limit once: as a_min and a_max, or as min and max")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None:
        x = where(apply("less_equal", low, x) | isnan(x), x, low)
    if high is not None:
        x = where(apply("less_equal", x, high) | isnan(x), x, high)
    return x
