"""Holding a recording against the eager module, so that what nobody foresaw is refused.

Both make two calls: on the example, and then on a variation of it, with a backward pass. Examples
are often zeros, on which most mistakes vanish and gradients are a matter of convention.
A module that keeps something in an attribute gets a larger input in between, since what it keeps
may depend on the sizes that it has seen.
"""

import itertools
from typing import Any

import numpy as np
import torch

from lamina.errors import ConversionError, LaminaError
from lamina.interop.torch import lines
from lamina.interop.torch.eager import Eager
from lamina.interop.torch.example import Example
from lamina.interop.torch.layer import TorchModule
from lamina.interop.torch.lines import refusal
from lamina.interop.torch.program import Program
from lamina.interop.torch.replica import Replica, fingerprint, pattern
from lamina.interop.torch.session import Recording
from lamina.interop.torch.state import State
from lamina.interop.torch.values import array_of

Readings = dict[str, Any]
"""The fingerprints of outputs, state and gradients, by description. None is no gradient."""

_TOLERANCE = 1e-4
_TRIALS = 8
_MARGIN = 8
"""A difference is put down to rounding if it is within this factor of what rounding can do."""
_GRADIENT = "the gradient of"


class Check:
    """`program` is `recording`, linked to the state of `layer`."""

    def __init__(
        self,
        layer: TorchModule,
        program: Program,
        recording: Recording,
        state: State,
        training: bool,
    ) -> None:
        self.layer, self.program, self.recording = layer, program, recording
        self.state, self.training = state, training
        self.line = lines.line_of_function(state.module.forward)

    def run(self, larger: Example | None, with_gradients: bool) -> ConversionError | None:
        """Raises if results or state differ. If only gradients do, it gives their refusal."""
        calls, expected = self._evidence(larger, with_gradients)
        differentiates = any(map(_is_gradient, expected))
        try:
            return self._compare(self._ours(calls, differentiates), expected, calls)
        except _NoGradient as error:
            results = {name: x for name, x in expected.items() if not _is_gradient(name)}
            self._compare(self._ours(calls, False), results, calls)
            return refusal(*error.args)

    def _evidence(
        self, larger: Example | None, with_gradients: bool
    ) -> tuple[list[list[torch.Tensor]], Readings]:
        """The inputs of the calls and PyTorch's readings, for a variation that suits the module."""
        given = [*self.recording.example.tensors.values()]
        variations = [
            [_varied(x, i, signs) for i, x in enumerate(given)] for signs in (True, False)
        ]
        openings = [[given, [*larger.tensors.values()]], [given]] if larger else [[given]]
        # Some operators work only on inputs that need no gradient.
        choices = itertools.product(openings, [True, False], [*variations, given])
        for opening, to_inputs, last in choices:
            calls, self._to_inputs = [*opening, last], to_inputs
            try:
                readings = self._theirs(calls, with_gradients)
            except Exception as error:
                failure = error
                continue
            results = (x for name, x in readings.items() if f"call {len(calls)}" in name)
            if last is given or not any(np.isnan(x).any() for x in results):
                return calls, readings
        cause, line = lines.first_line(failure), lines.line_of_error(failure)
        raise refusal(f"in PyTorch it fails on the example: {cause}", line) from failure

    def _theirs(self, calls: list[Any], with_gradients: bool, trial: int = 0) -> Readings:
        with Eager(self.recording, self.state, trial, self._to_inputs).running() as eager:
            return self._readings(eager, calls, with_gradients)

    def _ours(self, calls: list[Any], with_gradients: bool) -> Readings:
        arrays = [[array_of(x) for x in inputs] for inputs in calls]
        try:
            return self._readings(Replica(self.layer, self.program), arrays, with_gradients)
        except LaminaError as error:
            kind = _NoGradient if with_gradients else refusal
            raise kind(error.args[0], self.line) from error

    def _readings(self, runner: Any, calls: list[Any], with_gradients: bool) -> Readings:
        readings: Readings = {}
        runner.switch(self.training)
        for number, inputs in enumerate(calls, 1):
            outputs, gradients = runner.call(inputs, with_gradients and number == len(calls))
            found = {f"output {index} of call {number}": y for index, y in enumerate(outputs)}
            for key in self.layer.buffer_keys():
                if key not in self.recording.switched:
                    found[f"{key!r} after call {number}"] = runner.value(key)
            readings |= {name: fingerprint(x) for name, x in found.items()}
            readings |= {f"{_GRADIENT} {name!r}": x for name, x in gradients.items()}
        if self.training and self.recording.changes_attributes and self.layer.can_predict:
            runner.switch(False)
            for index, y in enumerate(runner.call(calls[0], False)[0]):
                readings[f"output {index} of a prediction after training"] = fingerprint(y)
        return readings

    def _compare(self, ours: Readings, theirs: Readings, calls: Any) -> ConversionError | None:
        errors = self._errors(ours, theirs)
        with_gradients = any(map(_is_gradient, theirs))
        # What varies by itself would pass for rounding.
        if errors and not self._errors(self._theirs(calls, with_gradients), theirs):
            for trial in range(1, _TRIALS + 1):
                errors = errors and self._beyond_rounding(errors, theirs, calls, trial)
        if not errors:
            return None
        name = min(errors, key=_is_gradient)
        found = refusal(f"{name} differs from PyTorch's on the example", self.line)
        if not _is_gradient(name):
            raise found
        return found

    def _errors(self, ours: Readings, theirs: Readings) -> dict[str, float]:
        """The distances that are too large to pass without a closer look."""
        sizes = {name: 0 if x is None else _norm(x[np.isfinite(x)]) for name, x in theirs.items()}
        tolerance = max(_TOLERANCE, 2 * self.recording.epsilon)
        # A gradient that cancels, as that of a bias before a batch norm, is all rounding error.
        floor = tolerance**1.5 * max(map(sizes.__getitem__, filter(_is_gradient, sizes)), default=0)
        errors = {name: _distance(ours.get(name), x) for name, x in theirs.items()}
        return {
            name: error
            for name, error in errors.items()
            if error > tolerance * sizes[name] + floor * _is_gradient(name)
        }

    def _beyond_rounding(
        self, errors: dict[str, float], theirs: Readings, calls: Any, trial: int
    ) -> dict[str, float]:
        """Deep networks amplify rounding, which shows when PyTorch's own inputs are nudged."""
        try:
            nudged = self._theirs(calls, any(map(_is_gradient, theirs)), trial)
        except Exception:  # a nudge may take an input out of its range
            return errors
        return {
            name: error
            for name, error in errors.items()
            if error > _MARGIN * _distance(nudged.get(name), theirs[name])
        }


class _NoGradient(Exception):
    """Our backward pass cannot be made."""


def _is_gradient(name: str) -> bool:
    return name.startswith(_GRADIENT)


def _varied(x: torch.Tensor, index: int, signs: bool) -> torch.Tensor:
    """`x` with noise of its own spread. Without `signs` it is slight, and only upwards."""
    if not x.is_floating_point() or not x.numel():
        return x
    values = array_of(x)
    finite = values[np.isfinite(values)].astype(np.float64)
    spread = (finite.std() if finite.size else 0) or 1
    noise = pattern(values.shape, index + 1)
    return torch.tensor(values + spread * (2 * noise - 1 if signs else noise / 16)).to(x.dtype)


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.ravel()))


def _distance(a: np.ndarray | None, b: np.ndarray | None) -> float:
    """How far `a` is from `b`. None is a gradient of zero, and NaN in `b` says nothing."""
    if a is None or b is None:
        given = a if b is None else b
        return 0 if given is None else _norm(given[~np.isnan(given)])
    if a.shape != b.shape:
        return np.inf
    differs = (a != b) & ~np.isnan(b)
    distance = _norm(a[differs] - b[differs])
    return np.inf if np.isnan(distance) else distance
