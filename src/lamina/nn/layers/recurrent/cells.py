"""The built-in cells. They are ordinary traced Python, with PyTorch's parameters."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from lamina.errors import ArgumentError, ShapeError
from lamina.ir.options import real, whole
from lamina.ir.primitives.elementwise import as_float
from lamina.ir.recurrence.cells import Activation, Weights, clipped, gru_step, linear, lstm_step
from lamina.ir.tensor import Shape, Tensor
from lamina.nn.layers.dense import Weighted, WeightOptions
from lamina.nn.layers.recurrent.cell import Cell, conforming, pair_of, traced_state
from lamina.nn.parameters import Initializer, fan_in_uniform
from lamina.ops import sigmoid
from lamina.tables import Activity


class _Gated(Weighted, Cell):
    """A cell of `units` whose `gates` each see the input and the last output."""

    gates = 1

    def __init__(
        self, units: int, *, activation: Activation = np.tanh, **options: Unpack[WeightOptions]
    ) -> None:
        super().__init__(**options)
        self.units, self.activation = units, activation
        self.check()

    def check(self) -> None:
        whole(self.units, "units")
        if not callable(self.activation) or isinstance(self.activation, type):
            raise ArgumentError(
                f"activation must be a function such as np.tanh, not {self.activation!r}"
            )

    @property
    def outputs(self) -> int:
        return self.units

    def initial_state(self, batch: int) -> Activity:
        return np.zeros((whole(batch, "batch", 0), self.outputs), np.float32)

    def default_initializer(self, name: str, weight_shape: Shape) -> Initializer:
        return fan_in_uniform(self.units)

    def forward(self, pair: Activity) -> tuple[Tensor, Activity]:
        self.check()
        x, state = pair_of(pair)
        if not isinstance(x, Tensor) or x.ndim != 2:
            raise ShapeError(f"each step must be one array of [batch, features], but is {x}")
        batch = x.shape[0]
        return self.step(as_float(x), conforming(state, traced_state(self, batch), batch))

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Activity]:
        raise NotImplementedError

    def gate_weights(self, x: Tensor, h: Tensor) -> Weights:
        rows = self.gates * self.units
        inward = self.weights(x, (rows, x.shape[1]), (rows,), "_ih")
        return Weights(inward, self.weights(h, (rows, h.shape[1]), (rows,), "_hh"))


class RNNCell(_Gated):
    """`h = activation(W_ih x + b_ih + W_hh h + b_hh)`. The state is `h`."""

    def step(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.activation(self.gate_weights(x, h).summed(x, h))
        return h, h


class LSTMCell(_Gated):
    """Long short-term memory, with the gates in the order i, f, g, o. The state is `(h, c)`.

    `forget_bias` is added to f. `peepholes` let i and f see the old cell and o the new one,
    through `weight_ci`, `weight_cf` and `weight_co`. `projection` maps the output to that many
    features, through `weight_hr`. The clips bound the cell and the projected output.
    """

    gates = 4

    def __init__(
        self,
        units: int,
        *,
        forget_bias: float = 0.0,
        peepholes: bool = False,
        cell_clip: float | None = None,
        projection: int | None = None,
        projection_clip: float | None = None,
        activation: Activation = np.tanh,
        **options: Unpack[WeightOptions],
    ) -> None:
        self.forget_bias, self.peepholes, self.cell_clip = forget_bias, peepholes, cell_clip
        self.projection, self.projection_clip = projection, projection_clip
        super().__init__(units, activation=activation, **options)

    def check(self) -> None:
        super().check()
        real(self.forget_bias, "forget_bias")
        for name in ("cell_clip", "projection_clip"):
            if getattr(self, name) is not None and real(getattr(self, name), name) <= 0:
                raise ArgumentError(f"{name} must be above 0, or None for no clipping")
        if self.projection is not None:
            whole(self.projection, "projection")
        elif self.projection_clip is not None:
            raise ArgumentError("projection_clip needs a projection")

    @property
    def outputs(self) -> int:
        return self.projection or self.units

    def initial_state(self, batch: int) -> Activity:
        return super().initial_state(batch), np.zeros((batch, self.units), np.float32)

    def step(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Activity]:
        h, c = state
        weights, peeping = self.gate_weights(x, h), "fio" if self.peepholes else ""
        h, c = lstm_step(
            weights,
            x,
            h,
            c,
            activations=(sigmoid, self.activation, self.activation),
            peepholes={at: self.weights(c, (self.units,), None, f"_c{at}")[0] for at in peeping},
            forget_bias=self.forget_bias,
            cell_clip=self.cell_clip,
        )
        if self.projection:
            weight = self.weights(h, (self.projection, self.units), None, "_hr")[0]
            h = clipped(linear(h, weight), self.projection_clip)
        return h, (h, c)

    def map_visible(self, function: Callable[[Activity], Activity], state: Activity) -> Activity:
        return function(state[0]), state[1]


class GRUCell(_Gated):
    """The gated recurrent unit, with the gates in the order r, z, n. The state is `h`.

    The candidate sees `r * (W_hn h + b_hn)`, as in PyTorch, or without `reset_after` it sees
    `W_hn (r * h) + b_hn`, as in TensorFlow and by default in ONNX.
    """

    gates = 3

    def __init__(
        self,
        units: int,
        *,
        reset_after: bool = True,
        activation: Activation = np.tanh,
        **options: Unpack[WeightOptions],
    ) -> None:
        self.reset_after = reset_after
        super().__init__(units, activation=activation, **options)

    def step(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        weights, activations = self.gate_weights(x, h), (sigmoid, self.activation)
        h = gru_step(weights, x, h, activations=activations, reset_after=self.reset_after)
        return h, h
