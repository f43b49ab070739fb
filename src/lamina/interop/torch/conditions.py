"""What a recorded program assumes about the shapes of its inputs.

Where `forward` branches on a size, only one branch is recorded. Other sizes need another program.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from lamina.errors import ShapeError
from lamina.ir.extents import deferred, greatest, least
from lamina.ir.tensor import Shape

Formula: TypeAlias = int | float | str | tuple[Any, ...]
"""A number, the name of an extent, or one of `FUNCTIONS` followed by its operands."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Min": least,
    "Max": greatest,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "ToFloat": lambda number: number * 1.0,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt": deferred(math.sqrt),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
}
"""By the names of the SymPy classes in which PyTorch states its guards."""


class UnrecordedShapeError(ShapeError):
    """The module may well take these shapes, but not by the calls of this program."""


def extent_name(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"


def evaluate(formula: Formula, extents: Mapping[str, int]) -> Any:
    if isinstance(formula, tuple):
        return FUNCTIONS[formula[0]](*(evaluate(operand, extents) for operand in formula[1:]))
    return extents[formula] if isinstance(formula, str) else formula


@deferred
def _as_a_whole(formula: Formula, extents: tuple[tuple[str, int], ...]) -> bool:
    return bool(evaluate(formula, dict(extents)))


def _holds(guard: Formula, extents: Mapping[str, int]) -> bool:
    """A guard on each operand of an "Or" would part shapes for which it holds alike."""
    if isinstance(guard, tuple) and guard[0] in ("Or", "And", "Not"):
        return bool(_as_a_whole(guard, tuple(extents.items())))
    return bool(evaluate(guard, extents))


class Conditions(NamedTuple):
    shapes: dict[str, list[Formula]]
    """The extents of each input, by its name."""
    guards: dict[str, Formula]
    """What must hold for them, by its description."""

    def check(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The extents of inputs of these shapes, by name. Raises if the program does not hold."""
        inputs = list(zip(self.shapes, self.shapes.values(), shapes, strict=True))
        extents: dict[str, int] = {}
        for name, formulas, shape in inputs:
            if len(shape) != len(formulas):
                raise ShapeError(f"{name} needs {len(formulas)} axes, but has shape {shape}")
            extents |= {extent_name(name, axis): extent for axis, extent in enumerate(shape)}
        for name, formulas, shape in inputs:
            if (needed := tuple(evaluate(formula, extents) for formula in formulas)) != shape:
                raise UnrecordedShapeError(
                    f"{name} needs shape {needed}, but has shape {shape}; an extent is fixed by "
                    "the weights, by another input, or by a Python loop or int() over it"
                )
        for description, guard in self.guards.items():
            if not _holds(guard, extents):
                raise UnrecordedShapeError(
                    f"the module's code was recorded where {description}, which is false for "
                    f"shapes {', '.join(map(str, shapes))}"
                )
        return extents

    def hold_for(self, shapes: Sequence[Shape]) -> bool:
        try:
            self.check(shapes)
        except ShapeError:
            return False
        return True
