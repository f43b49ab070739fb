"""Early stopping: which epoch is the best so far, and its weights."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from lamina import memory, randomness
from lamina.errors import NonFiniteError
from lamina.nn.batches import Samples
from lamina.nn.layer import Layer
from lamina.nn.state import live_state
from lamina.train.checkpoints.snapshots import Position
from lamina.train.data.images import ImageFolder
from lamina.train.objectives.tally import Goal, Results, Standing
from lamina.train.optimization.schedules import plateau_in
from lamina.train.step.learner import Learner

ROUNDING = 1e-4
"""By what share a validation result may differ on the same data, as with another batch size."""
SAMPLED_BYTES = 1 << 26
"""Of a larger array, a fingerprint covers evenly spaced rows of about this size."""


def observe(
    model: Layer, position: Position, goal: Goal, data: int | None, keeps_best: bool
) -> None:
    """Take in the latest epoch of the history. `data` is the fingerprint of what it trained on."""
    count, cost = len(position.history), goal.cost(position.history[-1])
    standing = position.standing
    if standing is None or standing.goal != goal or cost < standing.cost:
        position.standing, position.fingerprint = Standing(goal, count - 1, cost, count), data
        position.best_by, position.best = None, {}  # first, so that memory never holds both
        if keeps_best:
            position.best_by, position.best = goal.name, _copied(model)


def restore_best(model: Layer, position: Position) -> Standing | None:
    if standing := position.standing:
        if standing.cost == math.inf:
            raise NonFiniteError(
                f"{standing.goal.name} was not finite in any epoch, so none is the best and the "
                "model keeps its last weights; check the data"
            )
        model.load_state_dict(position.best)
    return standing


def resume(
    learner: Learner,
    position: Position,
    goal: Goal,
    data: Callable[[int], int | None],
    measure: Callable[[int], Results],
) -> None:
    """Make sure that the best result of a checkpoint holds for the data that the run has now.

    As of an epoch, `data` gives the training data's fingerprint, and `measure` evaluates.
    """
    best = position.standing
    if position.best_by != goal.name or (best and best.goal != goal):
        # An epoch whose weights were not kept cannot be the best.
        position.standing, position.best_by, position.best = None, None, {}
        return
    best = position.standing = best or Standing.of(goal, position.history)
    before, position.fingerprint = position.fingerprint, data(best.epoch)
    if before is not None and before == position.fingerprint:
        return
    cost = goal.cost(_with_weights(learner.model, position.best, lambda: measure(best.epoch)))
    # A result of training is a mean over moving weights, so no evaluation can confirm it.
    if not (goal.name.startswith("val_") and math.isclose(cost, best.cost, rel_tol=ROUNDING)):
        position.standing = best._replace(cost=cost, since=len(position.history))
        if plateau := plateau_in(learner.updates.optimizer.lr):
            plateau.state = cost, 0, plateau.state[2]


def fingerprint(x: Any, y: Any) -> int | None:
    """A checksum of arrays or of the list of images. For batches, see `streams.Checksums`."""
    if isinstance(x, ImageFolder):
        return zlib.crc32(ascii([[path.name for path in x.paths], x.labels.tolist()]).encode())
    return None if y is None else _checksum(Samples(x, "x").arrays + Samples(y, "y").arrays)


def order_of(x: Any, y: Any) -> int | None:
    """As `fingerprint`, but of the targets alone, which augmentation seldom changes."""
    return fingerprint(x, y) if y is None else _checksum(Samples(y, "y").arrays)


def _checksum(arrays: list[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        rows = np.ascontiguousarray(array[:: 1 + array.nbytes // SAMPLED_BYTES])
        checksum = zlib.crc32(rows.reshape(-1).data, zlib.crc32(b"%d" % len(array), checksum))
    return checksum


def _with_weights(
    model: Layer, weights: dict[str, np.ndarray], work: Callable[[], Results]
) -> Results:
    """`work()` while `model` has `weights`. Its own, and the random state, are then as before."""
    generator = randomness.generator().bit_generator
    own, state = _copied(model), generator.state
    try:
        model.load_state_dict(weights)
        return work()
    finally:
        model.load_state_dict(own)
        generator.state = state


def _copied(model: Layer) -> dict[str, np.ndarray]:
    try:
        return {key: array.copy() for key, array in live_state(model).items()}
    except MemoryError as error:
        raise memory.exhausted(error) from None
