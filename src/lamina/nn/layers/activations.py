"""Activation functions and dropout."""

from typing import Any

from lamina import ir
from lamina.ir import context
from lamina.ir.composites import activations
from lamina.ir.tensor import Shape, Tensor
from lamina.nn.layers.builtin import ArrayLayer
from lamina.nn.layers.channels import ChannelLayer
from lamina.nn.layers.dense import Weighted
from lamina.nn.parameters import Initializer, Regularizer


class ReLU(ArrayLayer):
    """`max(x, 0)`. NaN stays NaN."""

    operator = ir.ReLU


class ReLU6(ArrayLayer):
    """`x` clipped to [0, 6]."""

    operator = activations.ReLU6


class Tanh(ArrayLayer):
    """The hyperbolic tangent."""

    operator = activations.Tanh


class Sigmoid(ArrayLayer):
    """`1 / (1 + exp(-x))`."""

    operator = activations.Sigmoid


class SiLU(ArrayLayer):
    """`x * sigmoid(x)`."""

    operator = activations.SiLU


class Mish(ArrayLayer):
    """`x * tanh(softplus(x))`."""

    operator = activations.Mish


class Hardsigmoid(ArrayLayer):
    """`x / 6 + 1 / 2` clipped to [0, 1]."""

    operator = activations.Hardsigmoid


class Hardswish(ArrayLayer):
    """`x * hardsigmoid(x)`."""

    operator = activations.Hardswish


class GELU(ArrayLayer):
    """`x * Φ(x)`, where Φ is the normal distribution function, or with "tanh" a fit to it."""

    def __init__(self, approximate: str = "none", *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.approximate = approximate
        self.operator()

    def operator(self) -> ir.Operator:
        return activations.GELU(self.approximate)


class ELU(ArrayLayer):
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.alpha = alpha
        self.operator()

    def operator(self) -> ir.Operator:
        return activations.ELU(self.alpha)


class Softplus(ArrayLayer):
    """`log(1 + exp(beta * x)) / beta`."""

    def __init__(self, beta: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.beta = beta
        self.operator()

    def operator(self) -> ir.Operator:
        return activations.Softplus(self.beta)


class LeakyReLU(ArrayLayer):
    """`x` above zero, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.negative_slope = negative_slope
        self.operator()

    def operator(self) -> ir.Operator:
        return activations.LeakyReLU(self.negative_slope)


class PReLU(Weighted, ChannelLayer):
    """A leaky ReLU that learns its slope, `weight`: one in all, or one `per_channel`."""

    def __init__(
        self,
        *,
        per_channel: bool = False,
        data_format: str | None = None,
        weight_init: Initializer = None,
        weight_regularizer: Regularizer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            bias=False, weight_init=weight_init, weight_regularizer=weight_regularizer, name=name
        )
        self.per_channel, self.data_format = per_channel, data_format
        self.operator()

    def default_initializer(self, name: str, weight_shape: Shape) -> Initializer:
        return 0.25

    def operator(self) -> activations.PReLU:
        return activations.PReLU(data_format=self.resolved_format)

    def transform(self, x: Tensor) -> Any:
        operator = self.fitted(self.operator(), x) if self.per_channel else self.operator()
        slopes = operator.channels(x) if self.per_channel else 1
        return operator(x, *self.weights(x, (slopes,), ()))


class _AlongAxis(ArrayLayer):
    def __init__(self, axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = axis
        self.operator()


class Softmax(_AlongAxis):
    """`exp(x)`, scaled to sum to 1 along `axis`."""

    def operator(self) -> ir.Operator:
        return ir.SoftMax(self.axis)


class LogSoftmax(_AlongAxis):
    """The logarithm of `Softmax`, computed without underflow."""

    def operator(self) -> ir.Operator:
        return ir.LogSoftMax(self.axis)


class Dropout(ArrayLayer):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.p = p
        self.operator()

    def operator(self) -> ir.Operator:
        return ir.Dropout(self.p, context.pinned_training())
