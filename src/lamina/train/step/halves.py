"""A training step in two compiled halves, with one flat buffer of sums between them.

The buffer holds the loss's total and count and the number of samples; then each running statistic
times the samples; then each gradient times the count. So buffers may simply be added, whether they
come from several batches or from several machines, and their sum stands for one large batch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lamina.errors import ShapeError, StateError
from lamina.ir import context, dtypes
from lamina.ir.composites.noise import derived_key
from lamina.ir.context import Origin, Phase
from lamina.ir.graph import Graph
from lamina.ir.parameter import Parameter
from lamina.ir.primitives.elementwise import cast
from lamina.ir.primitives.leaves import Input, as_tensor
from lamina.ir.tensor import Tensor
from lamina.nn import tracing
from lamina.nn.gradients import Learned
from lamina.tables import Activity
from lamina.train.objectives.measures import Mean, flat
from lamina.train.objectives.tally import Readings
from lamina.train.step import graphs

if TYPE_CHECKING:
    from lamina.train.step.learner import Learner


class Layout(NamedTuple):
    statistics: list[Parameter]
    learned: dict[str, Parameter]

    def shapes(self) -> list[tuple[int, ...]]:
        return [(3,), *(each.shape for each in (*self.statistics, *self.learned.values()))]

    def split(self, buffer: Tensor) -> list[Tensor]:
        ends = [0, *itertools.accumulate(map(math.prod, self.shapes()))]
        if buffer.shape != (ends[-1],):
            raise ShapeError(f"this model's buffer holds {ends[-1]} floats, not {buffer.shape}")
        spans = zip(ends, ends[1:], self.shapes(), strict=False)
        return [buffer[start:stop].reshape(shape) for start, stop, shape in spans]


class Halves:
    """`gradients` changes nothing, and `apply` is all or nothing."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def gradients(
        self, x: Activity, y: Activity, part: int = 0, onto: np.ndarray | None = None
    ) -> tuple[np.ndarray, Readings]:
        """A fresh buffer with this batch's sums added to those of `onto`, and its readings.

        Each batch of one update needs its own `part`, or they would share their noise.
        """
        given = {"x": x, "y": y, "part": np.int64(part), "onto": onto}
        buffer, *readings = self._run("gradients", self._record_gradients, given)
        return buffer, readings

    def zeros(self, x: Activity, y: Activity) -> np.ndarray:
        """The buffer of no samples, for a model that takes batches like this. Nothing is run."""
        self._backward(x, y)
        return np.zeros(sum(map(math.prod, self._laid_out().shapes())), np.float32)

    def apply(self, buffer: np.ndarray) -> float:
        """Make the update that `buffer` stands for. Returns the mean loss."""
        return float(self._run("apply", self._record_apply, buffer)[0])

    def step(self, batches: Iterable[tuple[Activity, Activity]]) -> tuple[float, list[Readings]]:
        """One update from all of `batches`: the mean loss, and the readings of each."""
        buffer, found = None, []
        for part, (x, y) in enumerate(batches):
            buffer, readings = self.gradients(x, y, part, buffer)
            found.append(readings)
        if buffer is None:
            raise ShapeError("there are no batches to learn from")
        return self.apply(buffer), found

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
            if onto is not None:
                sums = [a + b for a, b in zip(sums, self._laid_out().split(onto), strict=True)]
            inputs = passed.graph.inputs, part, onto
            outputs = [flat(*sums, dtype=dtypes.FLOAT), *readings]
            graph = Graph(inputs, outputs, passed.graph.effects, passed.graph.mode)
            return graphs.keyed(graph, derived_key(self._learner.noise_key(), part))

    def _record_apply(self, example: np.ndarray) -> Graph:
        layout = self._laid_out()
        with context.setting(context.origin, Origin(phase=Phase.UPDATE)):
            buffer = Input(example.shape)()
            (total, weight, samples), *sums = layout.split(buffer)
            parts = iter(sums)
            statistics = {held: next(parts) / samples for held in layout.statistics}
            share = Mean()(1.0, weight)
            learned = {
                key: Learned(held, as_tensor(held), next(parts) * share)
                for key, held in layout.learned.items()
            }
            loss = total * share
            return Graph(buffer, loss, self._learner.commit(loss, learned, statistics))
