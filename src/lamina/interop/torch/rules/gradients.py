"""What changes a gradient and leaves the value alone, and gradients as values."""

from typing import Any

from lamina.interop.torch.rules.table import require, rule
from lamina.ir import passes
from lamina.ir.autodiff import gradients
from lamina.ir.composites.basic import StopGradient
from lamina.ir.composites.noise import Noise
from lamina.ir.composites.surrogates import (
    StraightThrough,
    Undifferentiable,
    closure,
    with_gradient,
)
from lamina.ir.graph import Graph
from lamina.ir.recurrence.bodies import arguments_like, substitute
from lamina.ir.tensor import Tensor

rule("detach")(lambda x: StopGradient()(x) if isinstance(x, Tensor) else x)
rule("straight_through", "lamina")(StraightThrough())
rule("cotangent", "lamina")(lambda value: arguments_like([value])[0])
rule("custom_gradient", "lamina")(with_gradient)


@rule("vjp", "lamina")
def _pulled_back(outputs: list[Tensor], seeds: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """`torch.autograd.grad`."""
    arguments, body, captured = closure(outputs, inputs)
    graph = passes.expand(Graph(arguments, body))
    is_noisy = any(isinstance(node.operator, Noise) for node in graph.nodes)
    require(not is_noisy and not graph.effects, "differentiating noise, indexing or statistics")
    cotangents = arguments_like(seeds)
    shares = gradients([*zip(graph.outputs, cotangents, strict=True)], arguments[: len(inputs)])
    given = zip([*arguments, *cotangents], [*inputs, *captured, *seeds], strict=True)
    return substitute(shares, dict(given))


@rule("undifferentiable", "lamina")
def _undifferentiable(values: list[Tensor], sources: list[Tensor], reason: str) -> list[Any]:
    return [Undifferentiable(reason)(value, *sources) for value in values]
