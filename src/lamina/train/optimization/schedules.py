"""Learning rates that change. Each is a traced function of the steps taken so far."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeAlias

import numpy as np

from lamina.errors import ArgumentError, AssignmentError, ShapeError, located
from lamina.ir.options import is_built_in, real, unknown_option, whole
from lamina.ir.parameter import Parameter
from lamina.ir.primitives.elementwise import apply, as_float, where
from lamina.ir.primitives.leaves import as_tensor
from lamina.ir.tensor import Tensor
from lamina.nn.tracing import computed

__all__ = ["Cosine", "Exponential", "Plateau", "Polynomial", "Step", "WarmUp"]

Rate: TypeAlias = float | Callable[[Tensor], Any]
"""A learning rate, or a traced function to it from the number of steps taken so far."""


def rate_at(lr: Rate, step: Tensor) -> Tensor:
    with located("the learning rate"):
        rate = as_float(lr(step) if callable(lr) else lr)
        if rate.shape:
            raise ShapeError(f"expected a scalar, but got shape {rate.shape}")
    return rate


def value_at(lr: Rate, step: int) -> float:
    return float(computed(rate_at(lr, as_tensor(step))))


class Schedule:
    """On a plain number, a schedule gives its rate as a float."""

    def rate(self, step: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, step: Tensor | int) -> Any:
        return self.rate(step) if isinstance(step, Tensor) else value_at(self, step)


@dataclass(unsafe_hash=True)
class _Fixed(Schedule):
    """A schedule whose options are compiled into the step, and so are set only once."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_option = any(name == option.name for option in fields(self))
        if name in vars(self) if is_option else is_built_in(type(self)):
            raise AssignmentError(
                f"{name} cannot be assigned, since a {type(self).__name__} schedule is fixed; give "
                "optimizer.lr a new one"
            )
        super().__setattr__(name, value)


@dataclass(unsafe_hash=True)
class _Decay(_Fixed):
    lr: float
    factor: float
    _: KW_ONLY
    every: int

    def __post_init__(self) -> None:
        real(self.lr, "lr", 0), whole(self.every, "every")
        if not real(self.factor, "factor", 0, 1):
            raise ArgumentError("factor must be above 0")

    def after(self, periods: Tensor) -> Tensor:
        # Not a power: a factor such as 0.999999 is mostly rounding error in float32.
        return self.lr * apply("exp", periods * math.log(self.factor))


class Step(_Decay):
    """`lr`, multiplied by `factor` after each `every` steps."""

    def rate(self, step: Tensor) -> Tensor:
        return self.after(step // self.every)


@dataclass(unsafe_hash=True)
class Exponential(_Decay):
    """`lr * factor ** (step / every)`."""

    _: KW_ONLY
    every: int = 1

    def rate(self, step: Tensor) -> Tensor:
        return self.after(step / self.every)


@dataclass(unsafe_hash=True)
class _Descent(_Fixed):
    lr: float
    steps: int
    _: KW_ONLY
    end: float = 0.0

    def __post_init__(self) -> None:
        real(self.lr, "lr", 0), real(self.end, "end", 0), whole(self.steps, "steps")

    def height(self, ahead: Tensor) -> Tensor:
        """From the share of the steps that is left, the share of the descent that is."""
        raise NotImplementedError

    def rate(self, step: Tensor) -> Tensor:
        ahead = apply("relu", self.steps - step) / self.steps
        return self.end + (self.lr - self.end) * self.height(ahead)


@dataclass(unsafe_hash=True)
class Polynomial(_Descent):
    """From `lr` to `end` in `steps`, as `(1 - step / steps) ** power`. It stays at `end`."""

    _: KW_ONLY
    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real(self.power, "power", 0)

    def height(self, ahead: Tensor) -> Tensor:
        return ahead**self.power


class Cosine(_Descent):
    """From `lr` to `end` in `steps`, along half a cosine wave. It stays at `end`."""

    def height(self, ahead: Tensor) -> Tensor:
        return apply("sin", ahead * (math.pi / 2)) ** 2


@dataclass(unsafe_hash=True)
class WarmUp(_Fixed):
    """Rises in `steps` equal parts to `lr`, a number or a schedule that starts only then."""

    lr: Rate
    steps: int

    def __post_init__(self) -> None:
        whole(self.steps, "steps")
        if not callable(self.lr):
            real(self.lr, "lr", 0)

    def rate(self, step: Tensor) -> Tensor:
        share = where(step < self.steps, (step + 1) / self.steps, 1)
        return share * rate_at(self.lr, apply("relu", step - self.steps))


class Plateau(Schedule):
    """`lr`, multiplied by `factor` whenever more than `patience` epochs have brought no progress.

    Progress is a value below the best by the share `threshold` of it. `fit` reports each epoch.
    """

    lr: float
    factor: float
    patience: int
    threshold: float
    end: float

    def __init__(
        self,
        lr: float,
        factor: float = 0.1,
        *,
        patience: int = 10,
        threshold: float = 1e-4,
        end: float = 0.0,
    ) -> None:
        self._rate = Parameter(np.float32(0))
        self._best, self._waited, self._cuts = math.inf, 0, 0
        self._configure(lr, factor, patience, threshold, end)

    def _configure(
        self, lr: float, factor: float, patience: int, threshold: float, end: float
    ) -> None:
        vars(self).update(
            lr=real(lr, "lr", 0),
            factor=real(factor, "factor", 0, 1),
            patience=whole(patience, "patience", 0),
            threshold=real(threshold, "threshold", 0, 1),
            end=real(end, "end", 0, lr),
        )
        self._set_rate()

    def _set_rate(self) -> None:
        self._rate.assign(max(self.lr * self.factor**self._cuts, self.end))

    def __setattr__(self, name: str, value: Any) -> None:
        options = Plateau.__annotations__
        if name in options:
            self._configure(**{each: getattr(self, each) for each in options} | {name: value})
        elif name.startswith("_") or name == "state" or not is_built_in(type(self)):
            super().__setattr__(name, value)
        else:
            raise unknown_option(self, name, options)

    def rate(self, step: Tensor) -> Tensor:
        return as_tensor(self._rate)

    def observe(self, value: float) -> None:
        """Take in an epoch's result, where lower is better."""
        best, waited, cuts = self.state
        if value < best * (1 - math.copysign(self.threshold, best)):
            self.state = value, 0, cuts
        else:
            self.state = (
                (best, 0, cuts + 1) if waited >= self.patience else (best, waited + 1, cuts)
            )

    @property
    def state(self) -> tuple[float, int, int]:
        """The best value, the epochs since then or the last cut, and the number of cuts."""
        return self._best, self._waited, self._cuts

    @state.setter
    def state(self, state: tuple[float, int, int]) -> None:
        self._best, self._waited, self._cuts = state
        self._set_rate()


def plateau_in(lr: Rate) -> Plateau | None:
    """The part of `lr` that needs to hear of each epoch."""
    if isinstance(lr, WarmUp):
        return plateau_in(lr.lr)
    return lr if isinstance(lr, Plateau) else None
