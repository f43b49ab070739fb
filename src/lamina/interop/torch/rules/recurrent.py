"""PyTorch's recurrent layers, as scans over the steps that our own cells take."""

import functools
from typing import Any

import numpy as np

from lamina import ir, ops
from lamina.interop.torch.rules.table import rule
from lamina.ir.functions.shapes import concatenate, stack
from lamina.ir.recurrence.cells import Weights, gru_step, lstm_step
from lamina.ir.tensor import Tensor


def _step(kind: str, x: Tensor, state: Any, *given: Tensor | None, projection: Any = None) -> Any:
    """The next state. `given` is `(w_ih, w_hh, b_ih, b_hh)`, perhaps without the biases."""
    weights = Weights(*([each for each in given[side::2] if each is not None] for side in (0, 1)))
    if kind == "lstm":
        h, c = lstm_step(weights, x, *state)
        return h if projection is None else ir.Linear()(h, projection), c
    if kind == "gru":
        return gru_step(weights, x, state)
    return (ops.relu if kind == "rnn_relu" else np.tanh)(weights.summed(x, state))


def _scanned(kind: str, weights: list[Tensor], projection: Any, x: Tensor, state: Any) -> Any:
    state = _step(kind, x, state, *weights, projection=projection)
    return state[0] if kind == "lstm" else state, state


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    rule(f"{_kind}_cell")(functools.partial(_step, _kind))


@rule("recurrence", "lamina")
def _recurrence(
    kind: str, x: Tensor, state: list[Tensor], parameters: list[Tensor], *options: Any
) -> list[Tensor]:
    """The outputs, and then each part of the state as [layers * directions, batch, features]."""
    has_biases, layers, dropout, train, bidirectional, batch_first = options
    directions, own = 1 + bidirectional, 4 if has_biases else 2
    count = len(parameters) // (layers * directions)
    finals = []
    for layer in range(layers):
        x = ir.Dropout(dropout, True)(x) if layer and train and dropout else x
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = parameters[index * count : (index + 1) * count]
            initial = tuple(part[index] for part in state)
            y, final = ir.recur(
                functools.partial(
                    _scanned, kind, weights[:own], weights[own] if count > own else None
                ),
                x,
                initial if kind == "lstm" else initial[0],
                time_major=not batch_first,
                reverse=bool(direction),
            )
            outputs.append(y)
            finals.append(final if kind == "lstm" else [final])
        x = concatenate(outputs, -1)
    return [x, *map(stack, zip(*finals, strict=True))]
