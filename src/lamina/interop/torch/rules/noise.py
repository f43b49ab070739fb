"""Random numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lamina import ops
from lamina.interop.torch.rules.table import rule

Draw = Callable[[Any], Any]


def random_rules(uniform: Draw, normal: Draw) -> dict[str, Callable[..., Any]]:
    """The random operators by name, in terms of two sources that take a shape."""
    return {
        "rand": lambda shape, **_: uniform(shape),
        "randn": lambda shape, **_: normal(shape),
        "rand_like": lambda x, **_: uniform(x.shape),
        "randn_like": lambda x, **_: normal(x.shape),
        "uniform": lambda x, low=0, high=1, **_: uniform(x.shape) * (high - low) + low,
        "normal": lambda x, mean=0, std=1, **_: normal(x.shape) * std + mean,
        "exponential": lambda x, rate=1, **_: -np.log1p(-uniform(x.shape)) / rate,
    }


for _name, _function in random_rules(ops.random_uniform, ops.random_normal).items():
    rule(_name)(_function)


@rule("bernoulli.*")
def _bernoulli(x: Any, p: Any = None, generator: None = None) -> Any:
    return np.less(ops.random_uniform(x.shape), x if p is None else p)
