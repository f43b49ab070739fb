"""Adding up what the batches of an epoch measured, and comparing epochs by the results."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lamina.errors import ShapeError
from lamina.train.objectives.measures import ratio

Results: TypeAlias = dict[str, Any]
Readings: TypeAlias = list[np.ndarray]
"""What one batch measured. First the loss's total and count and the samples, then each metric."""

BACKLOG = 1 << 12
"""How many numbers may wait. Adding them up batch by batch would cost a small step a tenth more."""


class Reader(NamedTuple):
    """How a measure's readings combine, and what they then mean. As in `Statistic`."""

    finish: Callable[[np.ndarray], Any]
    joined: bool


class Tally:
    """The readings so far. `readers` may fill up later, when the first batch is traced."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers
        self._parts: dict[str, list[np.ndarray]] = {}
        self._waiting: list[Readings] = []
        self._patience = 1
        self._resumed: Results = {}

    def add(self, readings: Readings) -> None:
        self._waiting.append(readings)
        if len(self._waiting) >= self._patience:
            self._catch_up()

    def _catch_up(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting, self._resumed = self._waiting, [], {}
        self._patience = BACKLOG // sum(reading.size for reading in waiting[0])
        for (name, reader), new in zip(
            self._readers.items(), zip(*waiting, strict=True), strict=True
        ):
            parts = self._parts.setdefault(name, [])
            parts += new
            if reader.joined:
                continue
            try:
                # One at a time, so that the bits do not depend on when the sums were asked for.
                parts[:] = [np.array(parts, float).cumsum(0)[-1]]
            except ValueError:
                raise ShapeError(f"the {name} has other shapes in some batches") from None

    def sums(self) -> dict[str, np.ndarray]:
        """Each measure's readings, combined."""
        self._catch_up()
        parts = self._parts.items()
        return {name: np.concatenate(each) if len(each) > 1 else each[0] for name, each in parts}

    def results(self) -> Results:
        sums = self.sums()
        return self._resumed or {name: self._readers[name].finish(sums[name]) for name in sums}

    def resume(self, sums: Mapping[str, np.ndarray], results: Results) -> None:
        """Go on from another tally's `sums`. Its `results` hold until a batch is added."""
        self._parts, self._resumed = {name: [each] for name, each in sums.items()}, results

    def loss_sums(self) -> np.ndarray:
        """The loss's total and count, and the number of samples."""
        self._catch_up()
        return self._parts.get("loss", [np.zeros(3)])[0]

    def loss(self) -> float:
        return ratio(self.loss_sums())


def scalars(results: Results) -> dict[str, float]:
    """`results` without the arrays among them."""
    return {name: float(value) for name, value in results.items() if np.isscalar(value)}  # type: ignore[arg-type]


class Goal(NamedTuple):
    """The result by which epochs are compared."""

    name: str
    sign: int
    """1 where lower is better, and -1 where higher is."""

    def cost(self, results: Results) -> float:
        value = self.sign * scalars(results).get(self.name, math.nan)
        return math.inf if math.isnan(value) else value


class Standing(NamedTuple):
    """The first epoch with the best result so far."""

    goal: Goal
    epoch: int
    cost: float
    since: int
    """How many epochs there were when it was measured. Patience counts from there."""

    @classmethod
    def of(cls, goal: Goal, history: list[Results]) -> "Standing":
        cost, epoch = min((goal.cost(results), epoch) for epoch, results in enumerate(history))
        return cls(goal, epoch, cost, epoch + 1)
