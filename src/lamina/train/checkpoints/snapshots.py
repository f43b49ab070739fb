"""All that a trainer's next step depends on, as the contents of one file."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lamina import randomness
from lamina.errors import DamagedFileError, FileError, StateError
from lamina.nn.record import held_parameters, record_of, walk
from lamina.train.checkpoints.weights import TRAINER, load_arrays, write_state
from lamina.train.objectives.tally import Goal, Results, Standing
from lamina.train.optimization.schedules import plateau_in
from lamina.train.step.learner import Learner, share_counter
from lamina.train.step.updates import Saved, Updates
from lamina.train.storage import files

RECORD = TRAINER + "record"
"""The key of all that is not an array, as JSON. It could outgrow the header."""
_OPTIONAL = ("standing", "fingerprint", "shuffler", "order")
"""These stand beside "position", within which some readers of this version take no more fields."""


@dataclass
class Position:
    """How far `fit` has come."""

    history: list[Results] = field(default_factory=list)
    stopped: int | None = None
    """The `epochs` of the run, if `on_epoch` ended it."""
    best_by: str | None = None
    best: dict[str, np.ndarray] = field(default_factory=dict)
    """The weights of the epoch that had the best result called `best_by`."""
    standing: Standing | None = None
    fingerprint: int | None = None
    """Of the best epoch's training data, if epochs are compared by it."""
    shuffler: np.ndarray | None = None
    """The state in which a `streams.Shuffler` begins the epoch."""

    # The epoch under way
    seed: int | None = None
    batching: dict[str, Any] = field(default_factory=dict)
    """What gives `steps` its meaning."""
    steps: int = 0
    order: int | None = None
    """The checksum of those steps' targets if the user's code made them, and otherwise of all."""
    sums: dict[str, np.ndarray] = field(default_factory=dict)
    results: Results = field(default_factory=dict)

    written: "_Encoder" = field(default_factory=lambda: _Encoder("history/"), compare=False)
    """`history` as JSON, so that each epoch is encoded once and not at every save."""


class _Encoder:
    """Values as JSON, in which the keys of `arrays` stand for their arrays."""

    def __init__(self, prefix: str = "") -> None:
        self.texts: list[str] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._prefix = TRAINER + prefix

    def add(self, value: Any) -> None:
        self.texts.append(json.dumps(value, default=self._stored))

    def _stored(self, array: Any) -> dict[str, str]:
        self.arrays[key := f"{self._prefix}{len(self.arrays)}"] = np.asarray(array)
        return {"$array": key}


def save(learner: Learner, position: Position, path: Path) -> None:
    others = [record_of(learner.model).step_counter(), *learner.updates.parameters()]
    write_state(learner.model, path, lambda: _trainer_arrays(learner, position), others)


def _trainer_arrays(learner: Learner, position: Position) -> dict[str, np.ndarray]:
    model, updates = learner.model, learner.updates
    plateau, place = plateau_in(updates.optimizer.lr), dict(vars(position))
    del place["history"], place["written"]
    written = position.written
    for results in position.history[len(written.texts) :]:
        written.add(results)
    record = {
        "model_steps": model.current_step,
        "optimizer": type(updates.optimizer).__name__,
        "optimizer_steps": int(updates.steps.view),
        "state": updates.saved({k: held.parameter for k, held in held_parameters(model).items()}),
        "plateau": plateau and plateau.state,
        "noise_seed": int(learner.seed.view),
        "generator": randomness.generator().bit_generator.state,
        "choices": choices(learner),
        "first_choices": learner.first_choices,
        **{name: place.pop(name) for name in _OPTIONAL},
        "position": place,
    }
    encoder = _Encoder()
    encoder.add(record)
    text = f'{encoder.texts[0].removesuffix("}}")}, "history": [{", ".join(written.texts)}]}}}}'
    return encoder.arrays | written.arrays | {RECORD: np.frombuffer(text.encode(), np.uint8)}


def restore(learner: Learner, path: Path) -> Position:
    """Put `learner` in the state that `path` holds. If it does not fit, nothing changes."""
    arrays, name = files.read(path, vouched=RECORD), files.quoted(path)
    if RECORD not in arrays:
        raise FileError(f"{name} holds weights alone, and no trainer; use lm.load_weights")

    def fetched(entry: dict[str, Any]) -> Any:
        return arrays[entry["$array"]] if "$array" in entry else entry

    try:
        record = json.loads(arrays[RECORD].tobytes(), object_hook=fetched)
        position = Position(**record["position"], **{name: record.get(name) for name in _OPTIONAL})
        if standing := record.get("standing"):
            position.standing = Standing(Goal(*standing[0]), *standing[1:])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{name} is damaged: its record cannot be read") from error
    optimizer = learner.updates.optimizer
    if record["optimizer"] != type(optimizer).__name__:
        raise StateError(
            f"{name} holds the state of {record['optimizer']!r}, but this trainer has "
            f"{type(optimizer).__name__!r}; to take the weights alone, use lm.load_weights"
        )
    load_arrays(learner.model, arrays, path, strict=True)

    learner.updates = updates = Updates(optimizer)
    learner.programs.clear()
    updates.loaded = {key: Saved(*saved) for key, saved in record["state"].items()}
    updates.steps.assign(record["optimizer_steps"])
    share_counter(learner.model).assign(record["model_steps"])
    learner.seed.assign(record["noise_seed"])
    randomness.generator().bit_generator.state = record["generator"]
    if (plateau := plateau_in(optimizer.lr)) and record["plateau"]:
        plateau.state = record["plateau"]
    _take_up(learner, record["choices"], record["first_choices"])
    return position


def choices(learner: Learner) -> dict[str, Any]:
    """What `on_epoch` is likely to change: the optimiser's numbers, and which layers are frozen."""
    found: dict[str, Any] = {}
    for name, value in learner.updates.optimizer.settings().items():
        parts = value if isinstance(value, tuple) else [value]
        if all(isinstance(part, numbers.Real) for part in parts):
            found[f"optimizer/{name}"] = np.asarray(value).tolist()
    for path, layer in walk(learner.model):
        record = record_of(layer)
        found[f"frozen/{path}"] = [record.frozen, sorted(record.frozen_exceptions)]
    return found


def _take_up(learner: Learner, last: Mapping[str, Any], first: Mapping[str, Any]) -> None:
    """Repeat the saved run's changes, except where the user has since chosen something new."""
    layers, present = dict(walk(learner.model)), choices(learner)
    learner.first_choices = dict(present)
    for key in present.keys() & last.keys() & first.keys():
        if present[key] not in (first[key], last[key]):
            continue
        learner.first_choices[key], value = first[key], last[key]
        kind, _, name = key.partition("/")
        if kind == "frozen":
            record = record_of(layers[name])
            record.frozen, record.frozen_exceptions = value[0], set(value[1])
            record.revise()
        elif value != present[key]:
            setattr(learner.updates.optimizer, name, tuple(value) if type(value) is list else value)
