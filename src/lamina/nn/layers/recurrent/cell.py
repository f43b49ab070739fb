"""The contract of a cell."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from lamina import tables
from lamina.errors import ArgumentError, ShapeError, TraceError
from lamina.ir.context import Mode
from lamina.ir.options import is_whole
from lamina.ir.tensor import Tensor
from lamina.nn import tracing
from lamina.nn.layer import Layer, require_layer
from lamina.nn.record import walk
from lamina.tables import Activity

Step = Callable[[Activity, Activity], tuple[Activity, Activity]]


class Cell(Layer):
    """A layer from `(input, state)` to `(output, state)`, for one step of a batch.

    Subclass it, and write `forward` and `initial_state`. The state is any table.
    """

    def initial_state(self, batch: int) -> Activity:
        """The state that `batch` sequences start from, as arrays with a row for each."""
        raise TraceError("this cell has no initial_state(self, batch) method")

    def map_visible(self, function: Callable[[Activity], Activity], state: Activity) -> Activity:
        """`state` with `function` applied to the part that dropout may touch: by default, all."""
        return function(state)

    def create_cell(self, mode: Mode, input_shape: Sequence[int]) -> Step:
        """The compiled `step(x, state)` for inputs of `input_shape`, on the live weights."""
        shape = tuple(input_shape) if isinstance(input_shape, Sequence) else ()
        if not shape or not all(is_whole(extent, 0) for extent in shape):
            raise ArgumentError(f"input_shape must be (batch, features), not {input_shape!r}")
        step: Step = functools.partial(self, mode=mode)
        self._programs.find(
            self,
            mode,
            lambda example: tracing.read_only(tracing.trace(self, example, mode)),
            (np.zeros(shape, np.float32), self.initial_state(shape[0])),
        )
        return step


def initial_state(layer: Layer, batch: int) -> Activity:
    """The state of a cell, or of the first one in a layer made with `>>`, `+` or `map`."""
    return require_cell(layer).initial_state(batch)


def require_cell(layer: Layer) -> Cell:
    for _, each in walk(require_layer(layer)):
        if isinstance(each, Cell):
            return each
    raise ArgumentError(f"expected an nn.Cell, or a layer built on one, but got {layer.layer_type}")


def pair_of(
    value: Activity, role: str = "a cell takes (input, state)"
) -> tuple[Activity, Activity]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ShapeError(f"{role}, but got {value}; nn.RNN runs a cell over whole sequences")
    return value[0], value[1]


def stepped(cell: Layer, x: Activity, state: Activity) -> tuple[Activity, Activity]:
    return pair_of(cell(x, state), "a cell must give (output, state)")


def conforming(state: Activity, model: Activity) -> Activity:
    """`state` with the structure of `model`, whose shapes it must have."""
    leaves, structure = tables.flatten(model)
    given: list[Tensor] | None = tables.aligned(model, state)
    if given is None or [x.shape for x in given] != [np.shape(leaf) for leaf in leaves]:
        shapes = structure.fill(str(np.shape(leaf)) for leaf in leaves)
        raise ShapeError(
            f"the state must have the shapes {shapes}, but is {state}".replace("'", "")
        )
    return structure.fill(given)
