"""Layers that reshape arrays, and that merge or pick from tables."""

from collections.abc import Hashable, Sequence
from typing import Any

from lamina import ir
from lamina.ir.composites.basic import ReshapeSamples, ResidualAdd
from lamina.nn.layer import Layer, require_layer
from lamina.nn.layers.builtin import ArrayLayer, Builtin
from lamina.tables import Activity


class Identity(Builtin):
    """Passes on any array or table."""

    operator = ir.Identity


class Flatten(ArrayLayer):
    """Merges every axis after the batch."""

    operator = ir.Flatten


class Reshape(ArrayLayer):
    """Gives each sample of a batch `shape`: `Reshape(4, -1)` or `Reshape((4, -1))`."""

    def __init__(self, *shape: int | Sequence[int], name: str | None = None) -> None:
        super().__init__(name=name)
        self.shape: Any = shape[0] if len(shape) == 1 else shape
        self.operator()

    def operator(self) -> ir.Operator:
        listed = isinstance(self.shape, tuple | list)
        return ReshapeSamples(tuple(self.shape) if listed else (self.shape,))


class Add(Builtin):
    """The sum of a table's arrays, which broadcast."""

    operator = ir.CAddTable


class Join(Builtin):
    """A table's arrays, concatenated along `axis`.

    With `input_dims`, `axis` counts within one sample of that rank, batched or not.
    """

    takes_keys_in_order = True

    def __init__(
        self, axis: int, *, input_dims: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.axis, self.input_dims = axis, input_dims
        self.operator()

    def operator(self) -> ir.Operator:
        return ir.JoinTable(self.axis, self.input_dims)


class Select(Builtin):
    """One entry of a table, by position or by key."""

    def __init__(self, index: Hashable, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.index = index
        self.operator()

    def operator(self) -> ir.Operator:
        return ir.SelectTable(self.index)


class Residual(Layer):
    """`body(x) + shortcut(x)`, or `body(x) + x`. The two must have the same shape."""

    has_parameters = False

    def __init__(
        self, body: Layer, shortcut: Layer | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.body = require_layer(body)
        self.shortcut = None if shortcut is None else require_layer(shortcut)

    def forward(self, x: Activity) -> Activity:
        return ResidualAdd()(self.body(x), x if self.shortcut is None else self.shortcut(x))
