"""Running cells over batches of sequences."""

import functools
from typing import Any

import numpy as np

from lamina import ir, tables
from lamina.errors import ShapeError
from lamina.ir.primitives.elementwise import as_float
from lamina.ir.recurrence.driver import recur, sequence_extents
from lamina.ir.tensor import Tensor
from lamina.nn import tracing
from lamina.nn.layer import Layer
from lamina.nn.layers.recurrent.cell import conforming, require_cell, stepped, traced_state
from lamina.tables import Activity

ARGUMENTS = ("x", "lengths", "state")


class _Driver(Layer):
    has_parameters = False

    def __init__(self, *, time_major: bool, name: str | None) -> None:
        super().__init__(name=name)
        self.time_major = time_major

    def describe(self) -> str:
        return "time_major=True" if self.time_major else ""

    def arguments(self, given: Activity) -> tuple[Activity, Activity, Activity]:
        """`x`, `(x, lengths)` or `(x, lengths, state)`, in order or by name, as all three."""
        if isinstance(given, dict) and "x" in given and given.keys() <= set(ARGUMENTS):
            given = [given.get(name) for name in ARGUMENTS]
        parts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        x, lengths, state = [*parts, None, None, None][:3]
        if isinstance(lengths, list | tuple) and not lengths:  # those of an empty batch
            lengths = tracing.tensors_of(np.zeros(0, int))
        is_misnamed = isinstance(x, dict) and any(y.ndim < 2 for y in tables.flatten(x)[0])
        if len(parts) > 3 or tables.is_table(lengths) or is_misnamed:
            raise ShapeError(
                f"expected x, (x, lengths) or (x, lengths, state), but got {given}; a state "
                "without lengths is (x, None, state)"
            )
        return x, lengths, state

    def run(
        self, cell: Layer, x: Activity, lengths: Tensor | None, state: Activity, reverse: bool
    ) -> tuple[Activity, Activity]:
        _, batch = sequence_extents(tables.flatten(x)[0], bool(self.time_major))
        default = traced_state(cell, batch)
        if state is None:
            state = default
        else:
            models = tables.flatten(default)[0]
            leaves, structure = tables.flatten(conforming(state, default, batch))
            pairs = zip(leaves, models, strict=True)
            state = structure.fill(
                as_float(x) if model.dtype.kind == "f" else x for x, model in pairs
            )
        step = functools.partial(stepped, cell)
        return recur(step, x, state, lengths, time_major=bool(self.time_major), reverse=reverse)


class RNN(_Driver):
    """Runs `cell` over `x`, `(x, lengths)` or `(x, lengths, state)`. Gives `(outputs, state)`.

    `x` is [batch, time, ...], or with `time_major` [time, batch, ...]. Past a sequence's length
    its output is zero and its state is held. With `reverse`, each is read from its last step.
    """

    def __init__(
        self,
        cell: Layer,
        *,
        time_major: bool = False,
        reverse: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(time_major=time_major, name=name)
        require_cell(cell)
        self.cell, self.reverse = cell, reverse

    def forward(self, given: Activity) -> tuple[Activity, Activity]:
        return self.run(self.cell, *self.arguments(given), bool(self.reverse))


class Bidirectional(_Driver):
    """`RNN` both ways. Outputs are joined on the last axis, and the state is the pair of theirs."""

    def __init__(
        self, fw_cell: Layer, bw_cell: Layer, *, time_major: bool = False, name: str | None = None
    ) -> None:
        super().__init__(time_major=time_major, name=name)
        require_cell(fw_cell), require_cell(bw_cell)
        self.fw_cell, self.bw_cell = fw_cell, bw_cell

    def forward(self, given: Activity) -> tuple[Activity, Activity]:
        x, lengths, states = self.arguments(given)
        states = (None, None) if states is None else states
        if not isinstance(states, list | tuple) or len(states) != 2:
            raise ShapeError(f"the state must be (forward state, backward state), not {states}")
        ahead, fw_state = self.run(self.fw_cell, x, lengths, states[0], False)
        behind, bw_state = self.run(self.bw_cell, x, lengths, states[1], True)
        (firsts, structure), seconds = tables.flatten(ahead), tables.aligned(ahead, behind)
        if seconds is None or any(y.ndim < 3 for y in firsts):
            raise ShapeError(f"the outputs {ahead} and {behind} cannot be joined by their features")
        return structure.fill(map(ir.JoinTable(-1), firsts, seconds)), (fw_state, bw_state)
