"""One graph, compiled and held against the NumPy back end in float64."""

from contextlib import ExitStack
from random import Random
from unittest import mock

import numpy as np

import lamina as lm
from lamina import tables
from lamina.backends.cpu import target
from lamina.backends.numpy import NumpyInterpreter
from lamina.errors import NonFiniteError
from lamina.ir.primitives.elementwise import Cast, Elementwise
from lamina.nn.record import held_parameters

from . import settings
from .graphs import RandomModel

TOLERANCE = 1e-4
"""Of an array's largest value."""
RATE = 0.5
AGREED, SENSITIVE = "agreed", "sensitive to rounding"

SUMS = ("MatMul", "Convolution", "TransposedConvolution", "ConvolutionWeightGradient", "RowProduct")
EXACT = {"maximum", "minimum", "negative", "absolute", "relu", "floor", "ceil", "rint", "where"}


class Trial:
    def __init__(self, structure, size):
        fixed, free = Random(f"trial {structure}"), Random(f"trial {structure} {size}")
        self.task = fixed.choice(["inference"] * 2 + ["gradients"] * 3 + ["step"])
        self.mode = fixed.choice([lm.Mode.TRAINING, lm.Mode.TRAINING, lm.Mode.INFERENCE])
        self.mode = {"inference": lm.Mode.INFERENCE, "step": lm.Mode.TRAINING}.get(
            self.task, self.mode
        )
        self.target = fixed.choice([*target.TARGETS, "avx2", "avx512-amd"])
        self.options = [
            option
            for option, probability in (
                (settings.without_passes, 0.2),
                (settings.finely_cut, 0.7),
                (settings.small_caches, 0.3),
                (settings.eager_pairs, 0.7),
                (settings.eager_skipping, 0.3),
                (settings.eager_slicing, 0.5),
                (settings.many_cores, 0.6),
            )
            if fixed.random() < probability
        ]
        self.checking = size % 2 == 0
        lm.seed(structure)
        self.model = RandomModel(structure, is_noisy=self.task != "step")
        self.has_specials = free.random() < 0.25
        self.dtype = fixed.choice([np.float32, np.float32, np.float64])
        self.x = self.model.inputs(size, self.has_specials, self.dtype)
        if self.task == "step" and not all(array.size for array in self.x.values()):
            self.task = "gradients"  # an empty batch has no loss
        self.generator = np.random.default_rng(free.getrandbits(32))

    def __str__(self):
        options = "".join(f", {option.__name__}" for option in self.options)
        shape, model = f"{self.x['x'].dtype}{list(self.x['x'].shape)}", self.model.describe()
        return f"{self.task} on {self.target} in {self.mode.value}{options}; {shape} {model}"

    def run(self):
        """AGREED or SENSITIVE. A fault raises."""
        with settings.environment(self.target, self.checking), np.errstate(all="ignore"):
            outputs = lm.trace(self.model, self.x, self.mode).outputs
            self.cotangents = [
                np.asarray(self.generator.standard_normal(y.shape), np.float32) for y in outputs
            ]
            self.parameters = {key: h.parameter for key, h in held_parameters(self.model).items()}
            self.initial = self.state()
            with ExitStack() as stack:
                for option in self.options:
                    stack.enter_context(option())
                found = self.compiled()
            rewritten = self.called("numpy") if self.has_specials else {}
            self.model.structure += 0  # so that the reference is traced anew
            with settings.without_passes(), settings.without_widening():
                return self.judged(found, rewritten)

    def state(self):
        return {key: parameter.numpy() for key, parameter in self.parameters.items()}

    def reset(self):
        lm.seed(0)
        for key, parameter in self.parameters.items():
            parameter.assign(self.initial[key])

    def loss(self, outputs, cotangents):
        return sum((y * slope).sum() for y, slope in zip(outputs, cotangents, strict=True))

    def compiled(self):
        trainer = lm.Trainer(self.model, loss=self.loss, optimizer=lm.optim.SGD(RATE))
        runs = []
        for count in settings.THREADS:
            with settings.on_threads(count):
                runs.append(self.stepped(trainer) if self.task == "step" else self.called("cpu"))
        for count, run in zip(settings.THREADS[1:], runs[1:], strict=True):
            for name, array in run.items():
                assert array.tobytes() == runs[0][name].tobytes(), (
                    f"{name} differs on {count} threads"
                )
        return runs[0]

    def stepped(self, trainer):
        self.reset()
        try:
            trainer.step(self.x, self.cotangents)
        except NonFiniteError:
            assert all(map(np.array_equal, self.state().values(), self.initial.values()))
            return {"refused": np.ones(())}
        return {"refused": np.zeros(())} | self.state()

    def called(self, backend):
        """All that the call gives and changes, by name."""
        self.reset()
        wide = np.float64 if backend == "numpy" else self.dtype
        x, cotangents = tables.map_leaves(
            lambda a: a.astype(wide) if a.dtype.kind == "f" else a, (self.x, self.cotangents)
        )
        if self.task == "inference":
            return {f"output {n}": y for n, y in enumerate(self.model(x, backend=backend))}
        outputs, slopes, grads = lm.forward_backward(self.model, x, cotangents, self.mode, backend)
        state = self.state()
        if self.task == "step" and backend == "numpy":
            state |= {key: self.initial[key] - RATE * grad for key, grad in grads.items()}
            checked = [self.loss(outputs, cotangents), *state.values()]
            refused = not all(np.isfinite(np.float32(array)).all() for array in checked)
            return {"refused": np.array(float(refused))} | ({} if refused else state)
        return (
            {f"output {n}": y for n, y in enumerate(outputs)}
            | {f"gradient of {key}": slopes[key] for key in ("x", "other")}
            | {f"gradient of {key}": grad for key, grad in grads.items()}
            | {key: state[key] for key, each in self.parameters.items() if not each.trainable}
        )

    def judged(self, found, rewritten):
        """An error is excused only if rounding as float32 does moves the reference as far."""
        expected = self.called("numpy")
        for name in rewritten.keys() & expected.keys():
            if name.startswith("gradient"):  # a pass may spare a zero cotangent a NaN factor
                expected[name] = np.where(np.isnan(expected[name]), rewritten[name], expected[name])
        errors = {name: distance(found.get(name), expected[name]) for name in expected}
        errors = {name: error for name, error in errors.items() if error > TOLERANCE}
        if not errors:
            return AGREED
        for attempt in range(24):
            with rounding(self.generator, attempt):
                shaken = self.called("numpy")
            errors = {
                name: error
                for name, error in errors.items()
                if error > 8 * distance(shaken.get(name), expected[name])
            }
            if not errors:
                return SENSITIVE
        self.found, self.expected = found, expected
        raise AssertionError(", ".join(f"{name} is off by {e:.2g}" for name, e in errors.items()))


def distance(found, expected):
    """The largest error as a share of the largest value. NaN and infinities must be in place."""
    if found is None or found.shape != expected.shape:
        return np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), finite):
        return np.inf
    error = np.abs(found[finite] - expected[finite]).max(initial=0)
    return error / max(np.abs(expected[finite]).max(initial=0), 1e-30)


def rounding(generator, attempt):
    """The reference with float32's errors: plain ones at first, and then random ones."""
    exact = NumpyInterpreter.convert_node

    def convert_node(self, node, inputs):
        operator, results = node.operator, exact(self, node, inputs)
        if not results or results[0].dtype.kind != "f":
            return results
        y, function = results[0], getattr(operator, "function", None)
        if attempt and function not in EXACT:
            size = abs(y) * (abs(y) != 1) if isinstance(operator, Elementwise | Cast) else 0
            if operator.name in (*SUMS, "Reduce", "SumPool", "Unpool", "ScatterAdd"):
                size = abs(exact(self, node, [abs(x) for x in inputs])[0])
            if operator.name in SUMS and y.ndim == 4:  # Winograd also blurs a zero
                size = size + np.mean(size, where=np.isfinite(size)) * (attempt % 2)
            y = y + np.nan_to_num(size, posinf=0) * generator.uniform(-2e-7, 2e-7, y.shape)
        if node.outputs[0].dtype == np.float32:
            y = np.where(abs(y) < 2.0**-126, y * 0, np.float32(y))
        return [np.asarray(y, np.float64), *results[1:]]

    return mock.patch.object(NumpyInterpreter, "convert_node", convert_node)
