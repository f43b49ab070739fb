"""A short seeded run, and proof that the fuzzer reaches everything and notices faults."""

import numpy as np
import pytest

import lamina as lm
from lamina import backends
from lamina.ir.graph import Primitive
from lamina.ir.primitives.elementwise import FUNCTIONS, Elementwise
from lamina.ir.recurrence.loops import Loop
from lamina.train.step.learner import Purpose

from . import runner, settings
from .trial import Trial


@pytest.mark.parametrize("first", [0, 100])
def test_random_graphs_agree_with_numpy(first):
    cases = [(structure, size) for structure in range(first, first + 22) for size in range(2)]
    faults = [found for found in runner.verdicts(cases) if found[1] == runner.FAULT]
    assert not faults, "repeat one with: python -m tests.fuzz --seed STRUCTURE --only SIZE"


def operators(graph):
    for node in graph.nodes:
        yield node.operator
        if isinstance(node.operator, Loop):
            yield from operators(node.operator.body.graph)


def concrete(kind):
    below = [each for each in kind.__subclasses__() if each.__module__.startswith("lamina.ir")]
    return {leaf for each in below for leaf in concrete(each)} if below else {kind}


def test_every_primitive_is_generated():
    missing = {kind.__name__ for kind in concrete(Primitive)} | set(FUNCTIONS)
    missing -= {"Elementwise", "RandomKey"}  # one goes by its functions, the other is an input now
    missing -= {"Number", "Compact"}  # only a trace on symbols records these
    for structure in range(2000):
        trial = Trial(structure, 0)
        if not all(array.size for array in trial.x.values()):
            continue
        outputs = lm.trace(trial.model, trial.x, lm.Mode.TRAINING).outputs
        cotangents = [np.ones(y.shape) for y in outputs]
        trainer = lm.Trainer(trial.model, loss=trial.loss, optimizer=lm.optim.SGD(0.1))
        graph = trainer._learner._record(Purpose.STEP, trial.x, cotangents)
        found = operators(backends.primitive_form(graph)[0])
        missing -= {op.function if isinstance(op, Elementwise) else op.name for op in found}
        if not missing:
            break
    assert not missing


def test_a_small_error_in_compiled_code_is_noticed():
    def rule(node, inputs):
        if node.operator == Elementwise("add") and node.outputs[0].dtype.kind == "f":
            return node.on(inputs) + (inputs[0] > 1).astype(inputs[0].dtype) / 512
        return None

    faulty = settings.with_pass("recompute", lambda graph, _: graph.rewrite(rule))
    with faulty, pytest.raises(AssertionError, match="is off by"):
        for structure in range(10):
            Trial(structure, 1).run()
