"""What the built-in layers share: each records one operator, made from its attributes."""

import inspect
from collections.abc import Iterator
from typing import Any

from lamina.errors import ShapeError
from lamina.ir.graph import Operator
from lamina.ir.tensor import Tensor
from lamina.nn.layer import Layer
from lamina.tables import Activity


class Builtin(Layer):
    """A layer that keeps each option of its constructor in an attribute of the same name."""

    has_parameters = False

    def operator(self) -> Operator:
        """The operator that the attributes now describe.

        Making one checks them, so constructors end with a call to this.
        """
        raise NotImplementedError

    def forward(self, x: Activity) -> Activity:
        return self.operator()(x)

    def describe(self) -> str:
        shown = {}
        for option in _options(type(self)):
            value = vars(self).get(option.name, option.default)
            plain = isinstance(value, int | float | str | tuple | None)
            if plain and value != option.default:
                required = option.default is option.empty
                shown[option.name] = repr(value) if required else f"{option.name}={value!r}"
        return ", ".join(shown.values())


def _options(kind: type) -> Iterator[inspect.Parameter]:
    """The constructor's parameters, with those that it passes on as `**options`."""
    for base in kind.__mro__:
        if issubclass(base, Builtin) and "__init__" in vars(base):
            options = inspect.signature(base.__init__).parameters.values()
            yield from options
            if all(option.kind is not option.VAR_KEYWORD for option in options):
                return


class ArrayLayer(Builtin):
    """A layer that takes one array, and never a table."""

    def forward(self, x: Activity) -> Activity:
        if not isinstance(x, Tensor):
            raise ShapeError(
                f"expected one array, but got the table {x}; combine its entries with nn.Add or "
                "nn.Join, or pick one with nn.Select"
            )
        return self.transform(x)

    def transform(self, x: Tensor) -> Any:
        return self.operator()(x)
