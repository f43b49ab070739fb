"""Optimisers: rules for one parameter, traced into the training step. The maths is PyTorch's."""

import inspect
import math
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, TraceError
from lamina.ir.options import is_built_in, real, unknown_option
from lamina.ir.primitives.elementwise import apply, as_float
from lamina.ir.tensor import Tensor
from lamina.tables import Activity
from lamina.train.optimization.schedules import Rate

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop"]

HEADROOM = 2.0**25
"""A change that stays finite times this is under half the spacing of the largest floats, so no
finite parameter can overflow by it."""


class Optimizer:
    """Subclass it, and write `update`, with `init` if it needs state. The trainer keeps that.

    Assigning any attribute acts on the next step. A number for `lr` does so without compiling.
    """

    revision = 0
    """Counts the assignments, so that a step need not look at each attribute."""

    def __init__(self, lr: Rate) -> None:
        self.lr = lr

    def init(self, param: np.ndarray) -> Activity:
        """The state that a parameter starts with: an array, a table of arrays, or None."""
        return None

    def update(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Activity]:
        """The new parameter and state. `step` numbers this parameter's updates from 1."""
        raise TraceError("this optimiser has no update(self, param, grad, state, lr, step) method")

    def witnesses(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> list[Tensor]:
        """Cheap tensors that are all finite only if `grad` and the results of `update` are.

        With them a step updates in place. Without, it has to compute aside, check, and copy.
        """
        return []

    def skips_zeros(self) -> bool:
        """Whether `update` is elementwise, and a zero gradient leaves parameter and state alone.

        If so, a step touches only those rows of an embedding that its batch uses.
        """
        return False

    def check(self, name: str, value: Any) -> None:
        """Raise if `value` makes no sense for the attribute `name`."""
        if name == "lr" and not callable(value):
            real(value, name, 0)

    def __setattr__(self, name: str, value: Any) -> None:
        self.check(name, value)
        super().__setattr__(name, value)
        super().__setattr__("revision", self.revision + 1)

    def settings(self) -> dict[str, Any]:
        """The attributes that were assigned."""
        return {name: value for name, value in vars(self).items() if name != "revision"}

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({options})"


class _BuiltIn(Optimizer):
    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        if is_built_in(type(self)) and name not in vars(self) and name not in _options(type(self)):
            raise unknown_option(self, name, _options(type(self)))
        if name in ("eps", "momentum", "weight_decay", "lr_decay", "initial_accumulator_value"):
            real(value, name, 0)
        if name in ("alpha", "rho"):
            real(value, name, 0, 1)


def _options(kind: type) -> list[str]:
    """The names that the constructors of a class and of its bases take."""
    bases = [base for base in kind.__mro__ if issubclass(base, Optimizer)]
    taken = [each for base in bases for each in inspect.signature(base).parameters.values()]
    return [*dict.fromkeys(each.name for each in taken if each.kind is not each.VAR_KEYWORD)]


class SGD(_BuiltIn):
    """`velocity = momentum * velocity + grad`, then `param -= lr * velocity`.

    `nesterov` steps along `grad + momentum * velocity` instead.
    """

    def __init__(
        self, lr: Rate, momentum: float = 0.0, *, nesterov: bool = False, weight_decay: float = 0.0
    ) -> None:
        super().__init__(lr)
        self.momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        if name == "nesterov" and value and not self.momentum:
            raise ArgumentError("nesterov needs a momentum above 0")

    def init(self, param: np.ndarray) -> Activity:
        return np.zeros_like(param) if self.momentum else None

    def skips_zeros(self) -> bool:
        return type(self).update is SGD.update and not (self.momentum or self.weight_decay)

    def _direction(self, param: Tensor, grad: Tensor, state: Activity) -> tuple[Tensor, Activity]:
        grad = _decayed(grad, param, self.weight_decay)
        if not self.momentum:
            return grad, None
        velocity = self.momentum * state + grad
        return grad + self.momentum * velocity if self.nesterov else velocity, velocity

    def update(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Activity]:
        direction, velocity = self._direction(param, grad, state)
        return param - lr * direction, velocity

    def witnesses(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> list[Tensor]:
        if type(self).update is not SGD.update:
            return []
        return [self._direction(param, grad, state)[0] * (lr * HEADROOM)]


class Adam(_BuiltIn):
    """`param -= lr * mean / (sqrt(square) + eps)`, on unbiased moving averages of the gradient."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(lr)
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        if name == "betas":
            is_pair = isinstance(value, tuple) and len(value) == 2  # a list could change unnoticed
            if not (is_pair and all(0 <= real(beta, name) < 1 for beta in value)):
                raise ArgumentError(f"betas must be a 2-tuple within [0, 1), not {value!r}")

    def init(self, param: np.ndarray) -> Activity:
        return {"mean": np.zeros_like(param), "square": np.zeros_like(param)}

    def _decay(self, param: Tensor, grad: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return param, _decayed(grad, param, self.weight_decay)

    def update(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Activity]:
        first, second = self.betas
        # Scalars, and equal for all parameters, so that the step computes them once.
        rate = lr / _bias(first, step)
        scale = 1 / apply("sqrt", _bias(second, step))

        param, grad = self._decay(param, grad, lr)
        mean = first * state["mean"] + (1 - first) * grad
        square = second * state["square"] + (1 - second) * grad * grad
        change = rate * mean / (apply("sqrt", square) * scale + self.eps)
        return param - change, {"mean": mean, "square": square}

    def witnesses(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> list[Tensor]:
        first, second = self.betas
        if type(self).update is not Adam.update or first > second or self.eps < 1e-20:
            return []
        # Gradients below 2⁶³ keep both averages finite. With such betas and eps, the change is at
        # most 2³¹ times the rate, and a rate with a finite square keeps that within the headroom.
        decayed, grad = self._decay(param, grad, lr)
        rate = lr / _bias(first, step)
        return [grad * 2.0**65, rate * rate, *([] if decayed is param else [decayed])]


class AdamW(Adam):
    """Adam, with weight decay that shrinks the parameter and leaves the gradient alone."""

    def __init__(self, lr: Rate = 1e-3, *, weight_decay: float = 1e-2, **options: Any) -> None:
        super().__init__(lr, weight_decay=weight_decay, **options)

    def _decay(self, param: Tensor, grad: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return param * (1 - lr * self.weight_decay) if self.weight_decay else param, grad


class RMSprop(_BuiltIn):
    """`param -= lr * grad / (sqrt(square) + eps)`, on a moving average of the squared gradient.

    `centered` takes the variance for `square`, and `momentum` acts on the quotient.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(lr)
        self.alpha, self.eps, self.momentum = alpha, eps, momentum
        self.centered, self.weight_decay = centered, weight_decay

    def init(self, param: np.ndarray) -> Activity:
        zeros = np.zeros_like(param)
        return zeros, zeros if self.centered else None, zeros if self.momentum else None

    def update(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Activity]:
        square, mean, velocity = state
        grad = _decayed(grad, param, self.weight_decay)
        variance = square = self.alpha * square + (1 - self.alpha) * grad * grad
        if self.centered:
            mean = self.alpha * mean + (1 - self.alpha) * grad
            variance = apply("relu", square - mean * mean)  # rounding may take it below zero
        direction = grad / (apply("sqrt", variance) + self.eps)
        if self.momentum:
            direction = velocity = self.momentum * velocity + direction
        return param - lr * direction, (square, mean, velocity)


class Adagrad(_BuiltIn):
    """`param -= lr * grad / (sqrt(total) + eps)`, on the total of all squared gradients."""

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(lr)
        self.lr_decay, self.initial_accumulator_value = lr_decay, initial_accumulator_value
        self.eps, self.weight_decay = eps, weight_decay

    def init(self, param: np.ndarray) -> Activity:
        return np.full_like(param, self.initial_accumulator_value)

    def skips_zeros(self) -> bool:
        return type(self).update is Adagrad.update and not self.weight_decay

    def update(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Activity]:
        rate = lr / (1 + (step - 1) * self.lr_decay)
        grad = _decayed(grad, param, self.weight_decay)
        total = state + grad * grad
        return param - rate * grad / (apply("sqrt", total) + self.eps), total


class Adadelta(_BuiltIn):
    """Scales the gradient by the ratio of the recent changes' size to the recent gradients'."""

    def __init__(
        self, lr: Rate = 1.0, *, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0
    ) -> None:
        super().__init__(lr)
        self.rho, self.eps, self.weight_decay = rho, eps, weight_decay

    def init(self, param: np.ndarray) -> Activity:
        return {"square": np.zeros_like(param), "change": np.zeros_like(param)}

    def update(
        self, param: Tensor, grad: Tensor, state: Activity, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Activity]:
        grad = _decayed(grad, param, self.weight_decay)
        square = self.rho * state["square"] + (1 - self.rho) * grad * grad
        delta = apply("sqrt", (state["change"] + self.eps) / (square + self.eps)) * grad
        change = self.rho * state["change"] + (1 - self.rho) * delta * delta
        return param - lr * delta, {"square": square, "change": change}


def _decayed(grad: Tensor, param: Tensor, weight_decay: float) -> Tensor:
    return grad + weight_decay * param if weight_decay else grad


def _bias(beta: float, step: Tensor) -> Tensor:
    """`1 - beta**step`, in a form that does not cancel in float32."""
    return -apply("expm1", step * math.log(beta)) if beta else as_float(1)
