"""One step of the standard recurrent cells, as traced functions of their weights."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lamina.ir.composites.activations import Sigmoid, Tanh
from lamina.ir.composites.basic import Linear
from lamina.ir.composites.sequences import Chunks
from lamina.ir.tensor import Tensor

Activation = Callable[[Any], Any]
linear, sigmoid, tanh = Linear(), Sigmoid(), Tanh()


class Weights(NamedTuple):
    """The weight, and perhaps the bias, through which the gates see the input and the state."""

    inward: list[Tensor]
    recurrent: list[Tensor]

    def summed(self, x: Tensor, h: Tensor) -> Any:
        """`W_ih x + b_ih + W_hh h + b_hh`. Both biases go with `x`, so they leave the loop."""
        (inward, *biases), (recurrent, *others) = self
        return linear(x, inward, *map(Tensor.__add__, biases, others)) + linear(h, recurrent)


def _gates(x: Tensor, order: str) -> dict[str, Tensor]:
    return dict(zip(order, Chunks(len(order))(x), strict=True))


def clipped(x: Tensor, bound: float | None) -> Tensor:
    return x if bound is None else x.clip(-bound, bound)


def lstm_step(
    weights: Weights,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    *,
    order: str = "ifgo",
    activations: tuple[Activation, ...] = (sigmoid, tanh, tanh),
    peepholes: Mapping[str, Tensor] | None = None,
    forget_bias: float = 0.0,
    coupled: bool = False,
    cell_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The next `h` and `c`. The `activations` are those of the gates, the candidate and the output.

    `order` is that of the gates in the weights. If `coupled`, the forget gate is `1 - i`.
    """
    sums = _gates(weights.summed(x, h), order)
    if forget_bias:
        sums["f"] = sums["f"] + forget_bias

    def gate(name: str, c: Tensor) -> Any:
        return activations[0](sums[name] + c * peepholes[name] if peepholes else sums[name])

    admitted = gate("i", c)
    kept = 1 - admitted if coupled else gate("f", c)
    c = clipped(kept * c + admitted * activations[1](sums["g"]), cell_clip)
    return gate("o", c) * activations[2](c), c


def gru_step(
    weights: Weights,
    x: Tensor,
    h: Tensor,
    *,
    order: str = "rzn",
    activations: tuple[Activation, ...] = (sigmoid, tanh),
    reset_after: bool = True,
) -> Any:
    """The next `h`. The `activations` are those of the gates and of the candidate `n`.

    `order` is that of the gates in the weights, and ends with `n`.
    """
    gate, inward = activations[0], _gates(linear(x, *weights.inward), order)
    if reset_after:
        recurrent = _gates(linear(h, *weights.recurrent), order)
        recalled = gate(inward["r"] + recurrent["r"]) * recurrent["n"]
    else:
        split = 2 * h.shape[1]
        recurrent = _gates(linear(h, *[part[:split] for part in weights.recurrent]), order[:2])
        reset = gate(inward["r"] + recurrent["r"]) * h
        recalled = linear(reset, *[part[split:] for part in weights.recurrent])
    candidate = activations[1](inward["n"] + recalled)
    return candidate + gate(inward["z"] + recurrent["z"]) * (h - candidate)
