"""A training step split in two programs, gradients and update, with a flat buffer between them.

The buffer holds the loss's total and count and the number of samples; then each running statistic
times the samples; then each gradient times the count. So buffers may simply be added, whether they
come from several batches or from several machines, and their sum stands for one large batch.
Sequential state, such as a counter, also passes from each batch of a `step` to the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from lamina.errors import ShapeError, StateError
from lamina.ir import context, dtypes
from lamina.ir.composites.noise import derived_key
from lamina.ir.context import Origin, Phase
from lamina.ir.graph import Graph
from lamina.ir.parameter import Parameter
from lamina.ir.primitives.elementwise import cast
from lamina.ir.primitives.leaves import Input, Read, as_tensor
from lamina.ir.tensor import Tensor
from lamina.nn import tracing
from lamina.nn.gradients import Learned
from lamina.tables import Activity
from lamina.train.objectives.measures import Mean, flat
from lamina.train.objectives.tally import Readings
from lamina.train.step import graphs
from lamina.train.step.graphs import Layout
from lamina.train.step.learner import Learner


class SplitStep:
    """`gradients` changes nothing, and `apply` is all or nothing."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def gradients(self, x: Activity, y: Activity, part: int = 0) -> tuple[np.ndarray, Readings]:
        """A fresh buffer with this batch's sums, and its readings.

        Each batch of one update needs its own `part`, or they would share their noise.
        """
        sums, readings = self._added(x, y, part, None)
        return sums[0], readings

    def _added(
        self, x: Activity, y: Activity, part: int, onto: list[np.ndarray] | None
    ) -> tuple[list[np.ndarray], Readings]:
        """The buffer and the sequential state, after this batch has followed those of `onto`."""
        given = {"x": x, "y": y, "part": np.int64(part), "onto": onto}
        results = self._run("gradients", self._record_gradients, given)
        count = 1 + len(self._laid_out().sequential)
        return results[:count], results[count:]

    def zeros(self, x: Activity, y: Activity) -> np.ndarray:
        """The buffer of no samples, for a model that takes batches like this. Nothing is run."""
        self._backward(x, y)
        return np.zeros(sum(map(math.prod, self._laid_out().shapes())), np.float32)

    def apply(self, buffer: np.ndarray, *sequential: np.ndarray) -> float:
        """Make the update that `buffer` and any `sequential` state stand for. Returns the loss."""
        return float(self._run("apply", self._record_apply, [buffer, *sequential])[0])

    def step(self, batches: Iterable[tuple[Activity, Activity]]) -> tuple[float, list[Readings]]:
        """One update from all of `batches`: the mean loss, and the readings of each."""
        sums, found = None, []
        for part, (x, y) in enumerate(batches):
            sums, readings = self._added(x, y, part, sums)
            found.append(readings)
        if sums is None:
            raise ShapeError("there are no batches to learn from")
        return self.apply(*sums), found

    def _run(
        self, purpose: str, record: Callable[[Activity], Graph], given: Activity
    ) -> list[np.ndarray]:
        self._learner.follow_optimizer()
        program, arrays = self._learner.programs.find(purpose, record, given)
        return program.executable(*arrays)

    def _laid_out(self) -> Layout:
        if self._learner.layout is None:
            raise StateError("the buffer has no layout until a batch was seen")
        return self._learner.layout

    def _backward(self, x: Activity, y: Activity) -> graphs.Backward:
        passed = self._learner.backward(x, y, with_metrics=True)
        learned = {key: entry.parameter for key, entry in passed.learned.items()}
        if (layout := Layout([*passed.statistics], learned)) != self._learner.layout:
            self._learner.layout = layout
            self._learner.programs.clear()
        return passed

    def _record_gradients(self, given: Activity) -> Graph:
        passed = self._backward(given["x"], given["y"])
        with context.setting(context.origin, Origin(phase=Phase.BACKWARD)):
            part, onto = tracing.placeholders((given["part"], given["onto"]))
            readings = passed.readings()
            sums = [
                cast(readings[0], dtypes.FLOAT),
                *(value * passed.samples for value in passed.statistics.values()),
                *(entry.gradient * passed.weight for entry in passed.learned.values()),
            ]
            layout, latest = self._laid_out(), {}
            if onto is not None:
                sums = [a + b for a, b in zip(sums, layout.split(onto[0]), strict=True)]
                latest = dict(zip(layout.sequential, onto[1:], strict=True))
            inputs = passed.graph.inputs, part, onto
            state = [passed.statistics[each] for each in layout.sequential]
            outputs = [flat(*sums, dtype=dtypes.FLOAT), *state, *readings]
            graph = Graph(inputs, outputs, passed.graph.effects, passed.graph.mode)
            if latest:
                graph = _reading(graph, latest)
            return graphs.keyed(graph, derived_key(self._learner.noise_key(), part))

    def _record_apply(self, example: list[np.ndarray]) -> Graph:
        layout = self._laid_out()
        with context.setting(context.origin, Origin(phase=Phase.UPDATE)):
            buffer, *sequential = inputs = [Input(x.shape, x.dtype)() for x in example]
            (total, weight, samples), *sums = layout.split(buffer)
            parts = iter(sums)
            statistics = {held: next(parts) / samples for held in layout.statistics}
            statistics.update(zip(layout.sequential, sequential, strict=False))
            share = Mean()(1.0, weight)
            learned = {
                key: Learned(held, as_tensor(held), next(parts) * share)
                for key, held in layout.learned.items()
            }
            loss = total * share
            return Graph(inputs, loss, self._learner.commit(loss, learned, statistics))


def _reading(graph: Graph, values: dict[Parameter, Tensor]) -> Graph:
    """`graph`, with `values` in the place of their parameters."""
    return graph.rewrite(
        lambda node, _: (
            values.get(read.parameter) if isinstance(read := node.operator, Read) else None
        )
    )
