"""Making one ONNX model of many drafts, and saving it."""

import os
import uuid
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lamina import atomic
from lamina.errors import ConversionError, FileError, located
from lamina.interop.onnx.export.axes import Group
from lamina.interop.onnx.export.draft import ADVICE, Draft, Scope, Step
from lamina.interop.onnx.export.formulas import (
    Apply,
    Extent,
    Formula,
    NoFormula,
    Series,
    array_formula,
)

OPSET = 20


def assembled(drafts: Sequence[Draft], axes: Mapping[str, Group], title: str) -> onnx.ModelProto:
    assembly, first = _Assembly(drafts), drafts[0]
    for name, (place, *_) in axes.items():
        assembly.titles[assembly.shape(first.inputs[place.input])[place.axis]] = name
    graph = assembly.graph(title, first.inputs, first.steps, first.outputs)
    parameters = {name: each for each, name in first.parameters.items() if name in assembly.read}
    size = sum(each.view.nbytes for each in parameters.values())
    if size + sum(array.nbytes for array in assembly.arrays.values()) > 2**31 - 2**24:
        raise ConversionError(f"one ONNX file holds under 2 GiB, but the weights take {size} bytes")
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="lamina")
    for name, array in ({n: each.view for n, each in parameters.items()} | assembly.arrays).items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def save(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """All or nothing, so that a failure does not cost the file that was there."""
    target = Path(path).resolve()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with atomic.replacing(target, partial) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error


class _Assembly:
    """Copies the steps of the first draft, with formulas for the constants that others change."""

    def __init__(self, drafts: Sequence[Draft]) -> None:
        self.drafts, self.first = drafts, drafts[0]
        self.titles: dict[Series, str] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.read: set[str] = set()
        self._array_names: dict[tuple[Any, ...], str] = {}
        self._nodes: list[onnx.NodeProto] = []
        # A body sees what its parents hold, but not the reverse.
        self._extents: ChainMap[Series, Extent] = ChainMap()
        self._computed: ChainMap[tuple[Any, ...], str] = ChainMap()

    def shape(self, name: str) -> list[Series]:
        return list(zip(*(draft.specs[name].shape for draft in self.drafts), strict=True))

    def graph(
        self, title: str, inputs: list[str], steps: list[Step], outputs: Mapping[str, str]
    ) -> onnx.GraphProto:
        outer = self._nodes, self._extents, self._computed
        self._nodes = []
        self._extents, self._computed = self._extents.new_child(), self._computed.new_child()
        self._measure(inputs)
        for step in steps:
            with located(step.label):
                self._add(
                    step.operator, map(self._value, step.inputs), step.outputs, step.attributes
                )
            self._nodes[-1].name = f"{step.label} {step.outputs[0]}".strip()
            self._measure(step.outputs)
        for name, value in outputs.items():
            self._add("Identity", [self._value(value)], [name], {})
        graph = helper.make_graph(
            self._nodes,
            title,
            [self._declaration(name, name) for name in inputs],
            [self._declaration(name, value) for name, value in outputs.items()],
        )
        self._nodes, self._extents, self._computed = outer
        return graph

    def _declaration(self, name: str, value: str) -> onnx.ValueInfoProto:
        shape = [
            series[0] if len(set(series)) == 1 else self.titles.get(series)
            for series in self.shape(value)
        ]
        return helper.make_tensor_value_info(
            name, self._attribute(self.first.specs[value].dtype), shape
        )

    def _measure(self, names: Iterable[str]) -> None:
        """Let later formulas use the extents of these values."""
        for name in names:
            for axis, series in enumerate(self.shape(name) if name in self.first.specs else ()):
                if len(set(series)) > 1:
                    self._extents.setdefault(series, Extent(name, axis))

    def _add(
        self, operator: str, inputs: Iterable[str], outputs: Sequence[str], attributes: Any
    ) -> None:
        inputs = list(inputs)
        self.read.update(inputs)
        values = {name: self._attribute(value) for name, value in attributes.items() if value != []}
        self._nodes.append(helper.make_node(operator, inputs, outputs, **values))

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Scope):
            outputs = {self.first.fresh_name(): name for name in value.outputs}
            return self.graph("step", value.inputs, value.steps, outputs)
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    def _value(self, name: str) -> str:
        if name not in self.first.literals:
            return name
        values, dtype = (
            [each.literals[name].value for each in self.drafts],
            self.first.literals[name].dtype,
        )
        try:
            formula = array_formula(values, self._extents)
        except NoFormula:
            raise ConversionError(
                f"a constant of shape {values[0].shape} depends on a dynamic axis in a way that "
                f"ONNX cannot follow; compute it from traced tensors, {ADVICE}"
            ) from None
        if isinstance(formula, np.ndarray):
            return self._evaluated(formula.astype(dtype))
        is_wide = dtype.itemsize == 8 and dtype.kind == values[0].dtype.kind
        return self._evaluated(formula if is_wide else (Apply("Cast", (("to", dtype),)), formula))

    def _evaluated(self, formula: Formula) -> str:
        if isinstance(formula, str):
            return formula
        if isinstance(formula, Extent):
            span = ("start", formula.axis), ("end", formula.axis + 1)
            return self._evaluated((Apply("Shape", span), formula.value))
        if not isinstance(formula, tuple):
            array = np.asarray(formula)
            identity = array.dtype, array.shape, array.tobytes()
            name = self._array_names.setdefault(identity, self.first.fresh_name())
            self.arrays[name] = array
            return name
        head = formula[0] if isinstance(formula[0], Apply) else Apply(formula[0], ())
        operands = [*map(self._evaluated, formula[1:])]
        key = (head, *operands)
        if key not in self._computed:
            self._computed[key] = self.first.fresh_name()
            self._add(head.operator, operands, [self._computed[key]], dict(head.attributes))
        return self._computed[key]
