"""Importing a module: each mode is recorded, converted and checked, or else refused."""

import collections
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from lamina import tables
from lamina.errors import ArgumentError, ConversionError, located
from lamina.interop.torch.check import Check
from lamina.interop.torch.example import Example
from lamina.interop.torch.layer import TorchModule
from lamina.interop.torch.program import Call, Program, Reference, Slot
from lamina.interop.torch.recording import Recording, refusal
from lamina.interop.torch.state import State
from lamina.interop.torch.values import array_of, constant_call, example_of
from lamina.interop.torch.variants import SEVERAL, variants
from lamina.ir.parameter import Parameter

_LARGE = 2**25
"""An example whose results have more elements in all is checked on its first rows."""


def imported(module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> TorchModule:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ArgumentError(
            f"expected a torch.nn.Module written in Python, but got {type(module).__name__}"
        )
    if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
        raise ArgumentError("the module is lazy and has no weights yet; call it once first")
    with torch.inference_mode(False):
        return _Import(Example(module, arguments, named)).finished()


class _Import:
    def __init__(self, example: Example) -> None:
        self.example, self.state = example, State(example.module)
        kinds = {path: type(each).__name__ for path, each in example.module.named_modules()}
        slots = example.structure.fill(
            example_of(x, example.precision) for x in example.tensors.values()
        )
        self.layer = TorchModule(kinds, slots)
        self.refusals: dict[bool, ConversionError] = {}

    def finished(self) -> TorchModule:
        """The layer. A mode that is refused raises when it is used, unless both are."""
        for key in self.state.persistent:
            with located(f"key {key!r}"):
                array_of(self.state.tensors[key].detach().flatten()[:0])
        recordings = {}
        for training in (False, True):
            try:
                recordings[training] = variants(self.example, self.state, training)
            except ConversionError as error:
                self.refusals[training] = error
        self._hold_state([each for found in recordings.values() for each in found])
        for training, found in recordings.items():
            try:
                self.layer.adopt(training, self._program(found, training))
            except ConversionError as error:
                self.refusals[training] = error
        if len(self.refusals) == 2:
            raise self.refusals[False]
        for training, cause in self.refusals.items():
            self.layer.refuse(training, str(cause))
        return self.layer

    def _hold_state(self, recordings: list[Recording]) -> None:
        """Give the layer the persistent tensors, and others that carry values between calls."""
        state, held = self.state, dict.fromkeys(self.state.persistent)
        self.updated = updated = {key for each in recordings for key in each.updates}
        while fresh := (updated & _keys_read(recordings, held)) - held.keys():
            held |= dict.fromkeys(sorted(fresh))
        self.held = held.keys()
        copies: dict[torch.Tensor, Parameter] = {}
        for key in held:
            tensor = state.tensors[key]
            # A frozen parameter that the module itself updates is a buffer in all but name.
            learns = isinstance(tensor, torch.nn.Parameter) and (
                tensor.requires_grad or key not in updated
            )
            if tensor not in copies:
                copies[tensor] = Parameter(array_of(tensor), trainable=learns)
            in_frozen_norm = key.rpartition(".")[0] in state.frozen_norms
            frozen = in_frozen_norm or (learns and not tensor.requires_grad)
            self.layer.hold(
                key, copies[tensor], frozen=frozen, optional=key not in state.persistent
            )

    def _program(self, recordings: list[Recording], training: bool) -> Program:
        """The first recording must pass, unless the example is too small to train on."""
        programs, errors = [], []
        for recording in recordings:
            try:
                programs.append(self._checked(recording, training))
            except ConversionError as error:
                errors.append(error)
                is_lone = _batch_size(recording.example) == 1 and _has_lone_statistics(
                    recording.program
                )
                if not programs and not (training and is_lone):
                    break
        if not programs:
            raise errors[0]
        return replace(programs[0], alternatives=tuple(programs[1:]))

    def _checked(self, recording: Recording, training: bool) -> Program:
        program = self._linked(recording, training)
        self.layer.survey(program, recording.example.shapes)
        fits = program.conditions.hold_for(self.example.shapes)
        example = self.example if fits else recording.example
        if (axis := example.batch_axis) is not None:
            extent = example.extent(axis)
            if training and extent == 1 and _has_lone_statistics(program):
                extent = SEVERAL
            elif _volume(program) > _LARGE:
                extent = min(extent, 2)
            resized = example.resized(dict.fromkeys(example.like(axis), extent))
            example = resized if program.conditions.hold_for(resized.shapes) else example
        gradient_refusal = None
        for line in recording.hooks:
            gradient_refusal = refusal("its backward pass has a hook; remove that", line)
        check = Check(
            self.layer, program, replace(recording, example=example), self.state, training
        )
        gradient_refusal = check.run(with_gradients=gradient_refusal is None) or gradient_refusal
        if gradient_refusal is not None:
            if training:
                raise gradient_refusal
            program.gradient_refusal = str(gradient_refusal)
        return program

    def _linked(self, recording: Recording, training: bool) -> Program:
        """The program with its assignments, and with constants for what the layer does not hold."""
        program, state = recording.program, self.state
        for key, line in recording.inspected.items():
            if key in self.held or key in self.updated:
                raise refusal(f"it makes Python values of {key!r}, which can change", line)
        updates = {}
        for key, (value, line) in recording.updates.items():
            if key not in self.held:
                continue
            if value is None:
                cause = "gives it another shape or type, or it shares its memory with another"
                raise refusal(f"{key!r} cannot be kept: a call {cause}", line)
            if not training:
                raise refusal(f"a call changes {key!r}, which only a training step can do", line)
            if (
                isinstance(tensor := state.tensors[key], torch.nn.Parameter)
                and tensor.requires_grad
            ):
                raise refusal(f"a call changes {key!r}, which only the optimiser can do", line)
            if tensor.dtype == torch.float64 != self.example.precision:
                raise refusal(f"a call changes {key!r}, which cannot be kept in float64", line)
            updates[state.keys[tensor]] = value
        needed = program.needed([*tables.leaves(program.result), *updates.values()])
        implied = _implied_by_batch_norm(program, needed)
        for key, value in updates.items():
            if value not in implied:
                program.call("assignment", key, value)
        for position in needed:
            if (call := program.calls[position]).target == "parameter":
                program.calls[position] = self._reading(call)
        return program.pruned()

    def _reading(self, call: Call) -> Call:
        (key,), _ = call.arguments
        tensor = self.state.tensors[key]
        if key not in self.held:
            return constant_call(tensor)
        is_weight = isinstance(tensor, torch.nn.Parameter) or key in self.updated
        if tensor.dtype != torch.float64 or is_weight:
            return call
        return Call("float64", ((array_of(tensor).copy(), key), {}))


def _keys_read(recordings: list[Recording], held: Iterable[str]) -> set[str]:
    """The keys that the results depend on, or the updates of those that are `held`."""
    keys = set()
    for each in recordings:
        updates = [each.updates.get(key, [None])[0] for key in held]
        needed = each.program.needed(tables.leaves([each.program.result, updates]))
        calls = (each.program.calls[position] for position in needed)
        keys |= {call.arguments[0][0] for call in calls if call.target == "parameter"}
    return keys


def _implied_by_batch_norm(program: Program, needed: set[int]) -> set[Reference]:
    """The updates of statistics that only one batch norm uses, which advances them by itself."""
    users = collections.defaultdict(list)
    for position in sorted(needed):
        for reference in program.calls[position].references:
            users[reference].append(position)
    return {
        Reference(positions[1])
        for reference, positions in users.items()
        if [program.calls[each].target for each in (reference.position, *positions)]
        == ["parameter", "aten.batch_norm", "lamina.running_statistic"]
    }


def _batch_size(example: Example) -> int | None:
    return None if (axis := example.batch_axis) is None else example.extent(axis)


def _shapes(calls: Iterable[Call]) -> list[tuple[int, ...]]:
    return [call.example.shape or () for call in calls if isinstance(call.example, Slot)]


def _volume(program: Program) -> int:
    return sum(map(math.prod, _shapes(program.calls)))


def _has_lone_statistics(program: Program) -> bool:
    """Whether one sample gives a batch norm too few values to train on, or to show anything."""
    norms = _shapes(call for call in program.calls if call.target == "aten.batch_norm")
    return any(math.prod(shape[2:]) < SEVERAL for shape in norms)
