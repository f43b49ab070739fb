"""Importing a module: each mode is recorded, converted and checked, or else refused."""

import contextlib
import gc
import itertools
import math
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from lamina.errors import ArgumentError, ConversionError, ShapeError
from lamina.interop.torch.check import Check
from lamina.interop.torch.example import Example
from lamina.interop.torch.layer import TorchModule
from lamina.interop.torch.lines import refusal
from lamina.interop.torch.linking import Linker
from lamina.interop.torch.program import Call, Program, Slot
from lamina.interop.torch.session import Recording
from lamina.interop.torch.state import State
from lamina.interop.torch.values import example_of
from lamina.interop.torch.variants import SEVERAL, variants
from lamina.ir.tensor import Shape
from lamina.nn.names import COLUMNS, KEYS
from lamina.nn.record import Names, record_of

_LARGE = 2**25
"""An example whose results have more elements in all is checked on its first rows."""
_importing = threading.RLock()
"""Recording changes some of PyTorch's settings for the whole process."""


def imported(module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> TorchModule:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ArgumentError(
            f"expected a torch.nn.Module written in Python, but got {type(module).__name__}"
        )
    if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
        raise ArgumentError("the module is lazy and has no weights yet; call it once first")
    with _importing, torch.inference_mode(False):
        layer = _layer_for(Example(module, arguments, named))
    if layer.training_refusal or layer.inference_refusal:
        gc.collect()  # the errors are in cycles with their frames, which hold the layer
    return layer


def _layer_for(example: Example) -> TorchModule:
    if example.is_wider_than_weights:  # either the module needs that, or it cannot take it
        with contextlib.suppress(ConversionError):
            return _Import(example).finished()
    return _Import(example.narrowed()).finished()


class _Import:
    def __init__(self, example: Example) -> None:
        self.example, self.state = example, State(example.module)
        self.recordings: dict[bool, list[Recording]] = {}
        self.refusals: dict[bool, ConversionError] = {}
        for training in (False, True):
            try:
                self.recordings[training] = variants(example, self.state, training)
            except ConversionError as error:
                self.refusals[training] = error
        kinds = {path: type(each).__name__ for path, each in example.module.named_modules()}
        slots = [example_of(x, example.precision) for x in example.tensors.values()]
        self.layer = TorchModule(kinds, example.structure.fill(slots), example.is_out_of_order)
        record_of(self.layer).names = _names(example)
        self.linker = Linker(self.state, [*itertools.chain(*self.recordings.values())])
        self.linker.copy_state(self.layer)

    def finished(self) -> TorchModule:
        """The layer. A mode that is refused raises when it is used, unless both are."""
        for training, found in self.recordings.items():
            try:
                self.layer.adopt(training, self._program(found, training))
            except ConversionError as error:
                self.refusals[training] = error
        if len(self.refusals) == 2:
            raise self.refusals[False]
        for training, cause in self.refusals.items():
            self.layer.refuse(training, str(cause))
        return self.layer

    def _program(self, recordings: list[Recording], training: bool) -> Program:
        """The first recording must pass, unless its example is too small to train on."""
        programs, errors = [], []
        for recording in recordings:
            try:
                programs.append(self._checked(recording, training))
            except ConversionError as error:
                errors.append(error)
                if not (programs or (training and _is_lone(recording.example, recording.program))):
                    break
        if not programs:
            raise errors[0]
        return replace(programs[0], alternatives=tuple(programs[1:]))

    def _checked(self, recording: Recording, training: bool) -> Program:
        program = self.linker.linked(recording, training)
        self.layer.survey(program, recording.example.shapes)
        recording = replace(recording, example=self._probe(recording, program, training))
        check = Check(self.layer, program, recording, self.state, training)
        larger = self._larger(recording.example, program) if recording.changes_attributes else None
        obstacle = check.run(larger, with_gradients=not recording.hooks)
        if recording.hooks:
            obstacle = refusal("a hook on the backward pass cannot be imported", recording.hooks[0])
        if obstacle is not None and training:
            raise obstacle
        return replace(program, gradient_refusal=str(obstacle or ""))

    def _probe(self, recording: Recording, program: Program, training: bool) -> Example:
        """What to check `program` on: the user's example, where that suits."""
        holds_for = program.conditions.hold_for
        example = self.example if holds_for(self.example.shapes) else recording.example
        if training and _is_lone(example, program):
            resized = example.with_batch(SEVERAL)
        elif sum(map(math.prod, _shapes(program.calls))) > _LARGE and example.batch_size > 2:
            resized = example.with_batch(2)
        else:
            return example
        return resized if holds_for(resized.shapes) else example

    def _larger(self, example: Example, program: Program) -> Example | None:
        """`example` with one more entry on each axis where `program` takes that, if on any."""
        larger = example
        axes = [(name, axis) for name, x in example.tensors.items() for axis in range(x.ndim)]
        for group in dict.fromkeys(map(example.like, filter(example.extent, axes))):
            candidate = larger.resized({axis: example.extent(axis) + 1 for axis in group})
            with contextlib.suppress(ConversionError, ShapeError):
                self.layer.survey(program, candidate.shapes)
                larger = candidate
        return None if larger is example else larger


def _names(example: Example) -> tuple[Names, ...]:
    """The columns of the example's frames. They are noted by place, which the keys' order fixes."""
    found = [Names(COLUMNS, place, each) for place, each in enumerate(example.columns) if each]
    keys = tuple(map(str, example.structure.keys))
    return (Names(KEYS, 0, keys), *found) if found and len(keys) > 1 else tuple(found)


def _shapes(calls: Iterable[Call]) -> list[Shape]:
    return [call.example.shape or () for call in calls if isinstance(call.example, Slot)]


def _is_lone(example: Example, program: Program) -> bool:
    """Whether it is one sample, which gives a batch norm too few values to train on."""
    norms = _shapes(call for call in program.calls if call.target == "aten.batch_norm")
    return example.batch_size == 1 and any(math.prod(shape[2:]) < SEVERAL for shape in norms)
