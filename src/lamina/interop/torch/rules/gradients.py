"""What changes a gradient, and leaves the value alone."""

from typing import Any

from lamina.interop.torch.rules.table import rule
from lamina.ir.composites.basic import StopGradient
from lamina.ir.composites.surrogates import StraightThrough, Undifferentiable, with_gradient
from lamina.ir.recurrence.bodies import arguments_like
from lamina.ir.tensor import Tensor

rule("detach")(lambda x: StopGradient()(x) if isinstance(x, Tensor) else x)
rule("straight_through", "lamina")(StraightThrough())
rule("cotangent", "lamina")(lambda value: arguments_like([value])[0])
rule("custom_gradient", "lamina")(with_gradient)


@rule("undifferentiable", "lamina")
def _undifferentiable(values: list[Tensor], sources: list[Tensor], reason: str) -> list[Any]:
    return [Undifferentiable(reason)(value, *sources) for value in values]
