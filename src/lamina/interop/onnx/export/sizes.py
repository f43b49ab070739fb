"""Expressions in the extents of the inputs, as ONNX arithmetic on vectors of one element."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lamina.errors import ConversionError
from lamina.interop.onnx import expressions
from lamina.interop.onnx.export.draft import Draft, Literal, Operand
from lamina.interop.onnx.export.rules.arithmetic import elementwise
from lamina.ir.dtypes import BOOL, DOUBLE, INT, DType
from lamina.ir.extents import SYMBOLIC, Extent
from lamina.ir.extents.scope import Atom, Guard
from lamina.ir.primitives.elementwise import Cast

FUNCTIONS: dict[Callable[..., Any], str] = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "divide",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.pow: "power",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
    operator.eq: "equal",
    operator.lt: "less",
    operator.le: "less_equal",
    min: "minimum",
    max: "maximum",
    round: "rint",
    math.floor: "floor",
    math.ceil: "ceil",
    math.trunc: "trunc",
    math.sqrt: "sqrt",
    math.exp: "exp",
    math.log: "log",
}
"""The elementwise function for each kind of atom."""
PRIMITIVE = inspect.unwrap(expressions.computed)
"""The function of the atoms that hold a step of an imported model's shape arithmetic."""
_RELATIONS = {">=": "GreaterOrEqual", "==": "Equal", "!=": "Equal"}
_KEEPING_SIGN = ("Add", "Mul", "Div", "Min", "Max", "Shape")


class Sizes(Draft):
    """The steps that a file starts with. Each is made once, and is safe at any input shapes."""

    def __init__(self, like: Draft, places: Sequence[tuple[str, int]]) -> None:
        """`places` holds an input and an axis for each symbol."""
        super().__init__(like.numbers)
        self._places = places
        self._made: dict[Any, Any] = {}
        self._natural: set[str] = set()
        """The values that are never negative, even where guards fail."""

    def constant(self, value: Any, dtype: DType | None = None) -> str:
        if (key := (repr(value), dtype)) not in self._made:
            self._made[key] = super().constant(value, dtype)
            if np.all(np.asarray(value) >= 0):
                self._natural.add(self._made[key])
        return str(self._made[key])

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        names = [*map(self.name_of, operands)]
        if (key := (operator, *names, *attributes.items())) not in self._made:
            self._made[key] = super().__call__(operator, *names, **attributes)
            is_natural = (any if operator == "Max" else all)(n in self._natural for n in names)
            if operator == "Shape" or (is_natural and operator in _KEEPING_SIGN):
                self._natural.add(self._made[key])
        return str(self._made[key])

    def extent(self, name: str, axis: int) -> str:
        return self("Shape", name, start=axis, end=axis + 1)

    def literal(self, literal: Literal) -> str:
        """A scalar or a vector, some of whose numbers are expressions."""
        value, dtype = literal
        if not isinstance(value, tuple):
            return self("Reshape", self.number(value, dtype), self.constant([], INT))
        return self("Concat", *[self.number(entry, dtype) for entry in value], axis=0)

    def holds(self, guard: Guard) -> str:
        left, relation, right = guard
        outcome = self(_RELATIONS[relation], self.number(left, INT), [right])
        return self("Not", outcome) if relation == "!=" else outcome

    def joined(self, operator: str, operands: Iterable[str]) -> str:
        return functools.reduce(functools.partial(self, operator), dict.fromkeys(operands))

    def number(self, x: Any, dtype: DType) -> str:
        if type(x) not in SYMBOLIC:
            return self.constant([x], dtype)
        if type(x) is not Extent:
            return self.cast(self._atom(x.atom), DOUBLE, dtype)
        terms = []
        for monomial, coefficient in x.terms:
            factors = [self._atom(x.scope.atoms[number]) for number in monomial]
            factors += [self.constant([coefficient], INT)] * (coefficient != 1 or not monomial)
            terms.append(functools.reduce(functools.partial(self, "Mul"), factors))
        return self.cast(functools.reduce(functools.partial(self, "Add"), terms), INT, dtype)

    def _atom(self, atom: Atom) -> str:
        """As float64 or int64, which is how Python computed it."""
        if atom not in self._made:
            is_symbol = atom.function is None
            self._made[atom] = (
                self.extent(*self._places[atom.arguments[0]]) if is_symbol else self._call(atom)
            )
        return str(self._made[atom])

    def _call(self, atom: Atom) -> str:
        result = DOUBLE if isinstance(atom.value, float) else INT
        if atom.function is PRIMITIVE:
            primitive, types, dtype, arguments = atom.arguments
            operands = [*map(self.number, arguments, types)]
            if isinstance(primitive, Cast):
                return self.cast(self.cast(operands[0], types[0], dtype), dtype, result)
            return self.cast(self._apply(primitive.function, types[-1], *operands), dtype, result)
        function, arguments = FUNCTIONS.get(atom.function), atom.arguments  # type: ignore[arg-type]
        if function == "rint" and arguments[1:] == (None,):
            arguments = arguments[:1]
        if function is None or (function in ("rint", "log") and len(arguments) > 1):
            name = getattr(atom.function, "__name__", atom.function)
            raise ConversionError(
                f"ONNX cannot compute {name}() of a size; leave that axis out of dynamic_axes"
            )
        dtype = DOUBLE if any(isinstance(x, float) for x in arguments) else result
        operands = [self.number(x, dtype) for x in arguments]
        if function == "trunc" or (dtype == INT and function in ("floor", "ceil", "rint")):
            return self.cast(operands[0], dtype, INT)
        y = self._apply(function, dtype, *operands)
        return self.cast(y, BOOL if type(atom.value) is bool else dtype, result)

    def _apply(self, function: str, dtype: DType, *operands: str) -> str:
        if function in ("floor_divide", "remainder") and dtype.kind != "f":
            dividend, divisor = operands
            if divisor not in self.literals:  # a division by 0 would end the runtime's process
                is_zero = self("Equal", divisor, self.constant([0], dtype))
                divisor = self("Add", divisor, self.cast(is_zero, BOOL, dtype))
            operands = dividend, divisor
            if function == "floor_divide" and self._natural.issuperset(operands):
                return self("Div", *operands)
        return elementwise(self, function, dtype, *operands)
