"""One of several learners that take each step together, and so stay equal."""

from collections.abc import Sequence

import numpy as np

from lamina.spark.group import Group
from lamina.tables import Activity
from lamina.train.objectives.tally import Readings
from lamina.train.step.accumulation import SplitStep
from lamina.train.step.learner import Learner, Purpose


class Replica(Learner):
    """After `join`, `run` takes this worker's share of a batch, and reads the whole batch."""

    def join(self, group: Group, x: Activity, y: Activity) -> None:
        """Build the model for batches like this one, and take on the first worker's weights."""
        self._group, self._nothing = group, SplitStep(self).zeros(x, y)
        passed = self.backward(x, y, with_metrics=True)
        self._shapes = [reading.shape for reading in passed.graph.result]
        self.has_statistics = bool(passed.statistics)
        self.loss_sums = np.zeros(3)
        """As a `Tally` has them, of the steps since someone last set this."""
        weights = self.model.state_dict()
        for array in weights.values():
            group.broadcast(array)
        self.model.load_state_dict(weights)

    def run(self, purpose: Purpose, x: Activity, y: Activity) -> Readings:
        """`x` is None if the share is empty."""
        readings = super().run(purpose, x, y) if self._group.size == 1 else self._together(x, y)
        self.loss_sums = self.loss_sums + readings[0]
        return readings

    def _together(self, x: Activity, y: Activity) -> Readings:
        own: Sequence[np.ndarray | None] = [None] * len(self._shapes)
        if x is None:
            buffer = np.zeros_like(self._nothing)
        else:
            buffer, (_, *own) = SplitStep(self).gradients(x, y, part=self._group.rank)
        SplitStep(self).apply(self._group.add(buffer))
        _, *readers = self.measures.readers.values()
        metrics = [
            self._joined(reading, shape) if reader.joined else self._added(reading, shape)
            for reader, reading, shape in zip(readers, own, self._shapes, strict=True)
        ]
        return [buffer[:3].copy(), *metrics]

    def _added(self, reading: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
        total = np.zeros(shape)
        return self._group.add(total if reading is None else np.add(total, reading, out=total))

    def _joined(self, reading: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
        parts = self._group.gather(np.zeros(0, np.float32) if reading is None else reading)
        return np.concatenate(parts).reshape(-1, *shape[1:])
