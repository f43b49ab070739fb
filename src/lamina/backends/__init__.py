"""Turning a graph into something that runs: native code by default, or the NumPy reference."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

import numpy as np

from lamina import memory, randomness, tables
from lamina.backends import cpu
from lamina.backends.cpu import Workspace as Workspace
from lamina.backends.cpu.execute.plan import Plan
from lamina.backends.cpu.execute.shortcut import Shortcut, Test, shortcut_for
from lamina.backends.cpu.execute.shortcut import declined as declined
from lamina.backends.numpy import NumpyInterpreter
from lamina.errors import ArgumentError
from lamina.ir import context, dtypes, passes, pipeline
from lamina.ir.attention.fusion import fuse_attention
from lamina.ir.extents import Binder, Scope
from lamina.ir.folding import fold_batch_norm, pool_first
from lamina.ir.graph import Graph
from lamina.ir.parameter import Parameter
from lamina.ir.parameter_lock import Access
from lamina.ir.pipeline import Pass, skip
from lamina.ir.precision import keep_precision
from lamina.ir.primitives.effects import Assign
from lamina.ir.primitives.leaves import Read
from lamina.ir.recurrence.scan import pruning
from lamina.tables import Activity, Structure

Executable: TypeAlias = Callable[..., list[np.ndarray]]
"""Takes an array per input of its graph, applies the effects, and returns fresh outputs."""

debugging: ContextVar[bool] = ContextVar("debugging", default=False)


@contextmanager
def debug() -> Iterator[None]:
    """Run everything on NumPy, and name the operator that gives the first non-finite value."""
    with context.setting(debugging, True):
        yield


def _expand_all(graph: Graph, optimize: bool = True) -> Graph:
    return passes.expand(graph, completely=True, first=pruning(graph), optimize=optimize)


BEFORE_AUTODIFF = (
    Pass("fold-batch-norm", fold_batch_norm, minimal=skip),
    Pass("pool-first", pool_first, minimal=skip),
    Pass("expand", passes.expand, minimal=partial(passes.expand, optimize=False)),
    Pass("fuse-attention", fuse_attention, minimal=skip),
    Pass("keep-precision", keep_precision),
)
AFTER_AUTODIFF = (
    Pass("keep-precision", keep_precision),  # again, for the inputs that training has added
    Pass("expand-all", _expand_all, minimal=partial(_expand_all, optimize=False)),
    Pass("random-key", passes.add_key_input),
)
"""With `BEFORE_AUTODIFF`, the passes that all back ends share, in their order."""


def prepare(graph: Graph) -> Graph:
    """A traced graph, ready to be differentiated or compiled."""
    return pipeline.run(BEFORE_AUTODIFF, graph)


def primitive_form(graph: Graph) -> tuple[Graph, bool]:
    """`graph` as back ends take it, and whether it gained a last input, the key of its noise."""
    pipeline.check_printed_names(BEFORE_AUTODIFF + AFTER_AUTODIFF + cpu.compiler.PASSES)
    result = pipeline.run(AFTER_AUTODIFF, graph)
    return result, len(result.inputs) > len(graph.inputs)


def compile_graph(graph: Graph, backend: str, workspace: Workspace) -> Executable:
    """`graph` as a function. The CPU back end takes only `dtypes.canonical_array`s."""
    if backend not in ("cpu", "numpy"):
        raise ArgumentError(f"backend must be 'cpu' or 'numpy', not {backend!r}")
    graph, noisy = primitive_form(graph)

    access = Access(*(_parameters(graph, kind) for kind in (Read, Assign)))

    def interpret(*arrays: np.ndarray) -> list[np.ndarray]:
        precise = backend == "numpy" and any(array.dtype == dtypes.DOUBLE for array in arrays)
        try:
            return access.run(NumpyInterpreter(graph, arrays, precise, debugging.get()).run)
        except MemoryError as error:
            raise memory.exhausted(error) from None

    executable: Executable = interpret
    if backend == "cpu" and not debugging.get():
        executable = plan = cpu.compile_graph(graph, workspace)
        plan.access = access
    return Noisy(executable) if noisy else executable


def _parameters(graph: Graph, kind: type[Read | Assign]) -> list[Parameter]:
    return [node.operator.parameter for node in graph.nodes if isinstance(node.operator, kind)]


def shortcut(
    executable: Executable,
    x: Activity,
    arrays: list[np.ndarray],
    tokens: tuple[object, ...],
    tests: Sequence[Test],
    structure: Structure,
) -> Shortcut:
    """A quicker way to run `executable` again, which has just run on `arrays`, taken from `x`."""
    leaves, _ = tables.flatten(x)
    if not isinstance(executable, Plan) or list(map(id, leaves)) != list(map(id, arrays)):
        return declined
    finish = operator.itemgetter(0) if structure == tables.LEAF else structure.fill
    return shortcut_for(executable, x, tokens, tests, finish)


class Family:
    """The shapes for which all guards of `scope` hold. `executable` was compiled within it."""

    def __init__(self, scope: Scope, executable: Executable) -> None:
        self._is_noisy = isinstance(executable, Noisy)
        self._first = executable.executable if isinstance(executable, Noisy) else executable
        unknowns = self._first.template.unknowns if isinstance(self._first, Plan) else []
        self.binder = Binder(scope, unknowns)

    def executable(self, given: list[int]) -> Executable | None:
        """The one for inputs with the extents `given`, if they belong to the family."""
        if (binding := self.binder(given)) is None:
            return None
        bound = self._first.bound(binding) if isinstance(self._first, Plan) else self._first
        return Noisy(bound) if self._is_noisy else bound


class Noisy:
    """An executable whose last input is a random key, supplied afresh for each call."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return self.executable(*arrays, randomness.fresh_key())
