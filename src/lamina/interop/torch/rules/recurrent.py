"""PyTorch's recurrent layers, as scans over our own cells."""

import functools
from collections.abc import Sequence
from typing import Any

from lamina import ir, ops
from lamina.interop.torch.rules.table import rule
from lamina.ir.functions.shapes import concatenate, stack
from lamina.ir.tensor import Shape, Tensor
from lamina.nn.layers.recurrent.cells import GRUCell, LSTMCell, RNNCell


def _cell(kind: str, weights: Sequence[Any], projection: Tensor | None = None) -> Any:
    """A cell that computes with `(w_ih, w_hh, b_ih, b_hh)` in place of parameters of its own."""
    given = {"_ih": weights[0::2], "_hh": weights[1::2], "_hr": [projection]}

    def borrowed(x: Tensor, shape: Shape, bias_shape: Shape | None, suffix: str) -> list[Tensor]:
        return [tensor for tensor in given[suffix] if tensor is not None]

    rows = len(weights[0])
    cell: Any
    if kind == "lstm":
        cell = LSTMCell(rows // 4, projection=None if projection is None else len(projection))
    elif kind == "gru":
        cell = GRUCell(rows // 3)
    else:
        cell = RNNCell(rows, activation=ops.relu) if kind == "rnn_relu" else RNNCell(rows)
    cell.weights = borrowed
    return cell


def _step(kind: str, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    return _cell(kind, weights).step(x, state)[1]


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
                _cell(kind, weights[:own], *weights[own:]).step,
                x,
                initial if kind == "lstm" else initial[0],
                time_major=not batch_first,
                reverse=bool(direction),
            )
            outputs.append(y)
            finals.append(final if kind == "lstm" else [final])
        x = concatenate(outputs, -1)
    return [x, *map(stack, zip(*finals, strict=True))]
