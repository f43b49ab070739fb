"""What traced Python read may change, and the next call sees it."""

import argparse
import array
import collections
import contextvars
import dataclasses
import datetime
import enum
import functools
import logging
import math
import multiprocessing
import os
import random
import sys
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import lamina as lm
from lamina import backends, nn
from lamina.backends.cpu.codegen import jit
from lamina.errors import ArgumentError, TraceError

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
SCALE, KEY = 1.0, "1.0"
settings = types.ModuleType("settings")


def mapped(function):
    return nn.Identity().map(function)


def settled(model, x=X):
    """The result once calls repeat, and so go by the native shortcut."""
    return [model(x) for _ in range(6)][-1]


def helper(x):
    return x * SCALE


def decorated(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x)

    return wrapper


@dataclasses.dataclass
class Options:
    scale: float = 1.0
    shared = 1.0

    @property
    def doubled(self):
        return 2 * self.scale

    def apply(self, x):
        return x * self.scale

    def __call__(self, x):
        return self.apply(x)

    @classmethod
    def scaled(cls, x):
        return x * cls.shared

    @staticmethod
    def helped(x):
        return helper(x)


class Slotted:
    __slots__ = ("scale",)


class Dotted(dict):
    __getattr__ = dict.__getitem__


def setting_global(function):
    return function, lambda value: globals().update(SCALE=value)


def closure():
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: sum([x * scale for _ in range(1)]), change


def attribute(holder, function, name="scale"):
    return functools.partial(function, holder), functools.partial(setattr, holder, name)


def attribute_in_closure(holder):
    return lambda x: x * holder.scale, functools.partial(setattr, holder, "scale")


def item(holder, key, function):
    return lambda x: x * function(holder), functools.partial(holder.__setitem__, key)


def direct_item():
    state = {"inner": [0, {"scale": 1.0}]}
    return lambda x: x * state["inner"][1]["scale"], lambda v: state["inner"][1].update(scale=v)


def column():
    frame = pd.DataFrame({"scale": [0.0], "note": ["text"]})
    return lambda x: x * frame["scale"].sum() / len(frame), functools.partial(
        frame.__setitem__, "scale"
    )


def computed_global():
    """In a module of its own: all its globals are guarded, and this one's reach every test."""
    names = {"__name__": "script"}
    exec("def function(x): return x * globals()['scale'.upper()]", names)
    return names["function"], functools.partial(names.__setitem__, "SCALE")


def method(pick):
    options = Options()
    return pick(options), functools.partial(setattr, options, "scale")


def default_argument():
    options = Options()
    return lambda x, given=options: x * given.scale, functools.partial(setattr, options, "scale")


def length():
    entries = []
    return lambda x: x * len(entries), lambda n: entries.__init__([0] * int(n))


def environment(read):
    def change(value):
        os.environ["LAMINA_TEST_SCALE"] = str(value)

    return lambda x: x * float(read()), change


def other_weights():
    other = nn.Linear(1, bias=False).build(np.ones((1, 1)))

    def change(value):
        other.load_state_dict({"weight": [[value]]})

    return lambda x: x * other(np.ones((1, 1), np.float32)), change


@functools.singledispatch
def dispatched(value):
    return 0


dispatched.register(int, lambda value: SCALE)


class Validating:
    """Assigns as pydantic does."""

    def __setattr__(self, name, value):
        object.__setattr__(self, "__dict__", {**vars(self), name: value})


def times_value(shared, x):
    return x * shared.value


def referred(reference, x):
    return x * reference().scale


def first_of(functions, x):
    return next(iter(functions))(x)


def context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda x: x * variable.get(), variable.set


def added_later():
    kind = type("Settings", (), {})

    def change(value):
        kind.scale = value
        if value == 1:
            del kind.scale

    return lambda x: x * getattr(kind, "scale", 1), change


def viewed(make, read):
    table = {}
    view = make(table)
    return lambda x: x * read(view), functools.partial(table.__setitem__, "scale")


def global_key():
    table = {"1.0": 1.0, "5.0": 5.0, "3.0": 3.0}
    return lambda x: x * table[KEY], lambda value: globals().update(KEY=str(value))


def labels():
    series = pd.Series([1.0, 5.0, 3.0])
    return lambda x: x * series.loc["on"], lambda value: setattr(
        series, "index", ["on" if each == value else str(each) for each in series]
    )


def mask():
    values = np.ma.array([1.0, 5.0, 3.0])
    return lambda x: x * values.sum(), lambda value: setattr(values, "mask", values.data != value)


SOURCES = {
    "global": lambda: setting_global(lambda x: x * SCALE),
    "global of a helper": lambda: setting_global(lambda x: helper(x)),
    "decorated": lambda: setting_global(decorated(helper)),
    "through math": lambda: setting_global(lambda x: x * math.sqrt(SCALE**2)),
    "static method": lambda: setting_global(lambda x: Options.helped(x)),
    "branch": lambda: setting_global(lambda x: x if SCALE == 1 else x * SCALE),
    "closure": closure,
    "attribute": lambda: attribute_in_closure(Options()),
    "slot": lambda: attribute_in_closure(Slotted()),
    "namespace": lambda: attribute_in_closure(argparse.Namespace()),
    "module": lambda: attribute_in_closure(settings),
    "argument": lambda: attribute(Options(), lambda options, x: x * options.scale),
    "property": lambda: attribute(Options(), lambda options, x: x * options.doubled / 2),
    "getattr": lambda: attribute(Options(), lambda o, x: x * getattr(o, "".join("scale"))),
    "asdict": lambda: attribute(Options(), lambda o, x: x * dataclasses.asdict(o)["scale"]),
    "class": lambda: attribute(Options, lambda kind, x: kind.scaled(x), "shared"),
    "class of an object": lambda: (
        functools.partial(lambda options, x: x * options.shared, Options()),
        functools.partial(setattr, Options, "shared"),
    ),
    "bound method": lambda: method(lambda options: options.apply),
    "callable": lambda: method(lambda options: options),
    "default argument": default_argument,
    "item": direct_item,
    "get": lambda: item({}, "scale", lambda table: table.get("scale")),
    "dotted dict": lambda: item(Dotted(), "scale", lambda table: table.scale),
    "user dict": lambda: item(collections.UserDict(), "scale", lambda table: table["scale"]),
    "long list": lambda: item([0] * 100, 70, sum),
    "deque": lambda: item(collections.deque([0]), 0, sum),
    "length": length,
    "array": lambda: item(np.ones(3), slice(None), lambda array: array),
    "strided array": lambda: item(np.ones(6)[::2], slice(None), lambda array: array.mean()),
    "series": lambda: item(pd.Series([1.0]), 0, lambda series: series.sum()),
    "column": column,
    "torch tensor": lambda: item(torch.ones(1), 0, lambda tensor: tensor.item()),
    "environment": lambda: environment(lambda: os.environ["LAMINA_TEST_SCALE"]),
    "getenv": lambda: environment(lambda: os.getenv("LAMINA_TEST_SCALE")),
    "globals": lambda: setting_global(lambda x: x * globals()["SCALE"]),
    "computed global": computed_global,
    "single dispatch": lambda: setting_global(lambda x: x * dispatched(1)),
    "thread-local": lambda: attribute_in_closure(threading.local()),
    "context variable": context_variable,
    "replaced __dict__": lambda: attribute_in_closure(Validating()),
    "shared value": lambda: attribute(multiprocessing.RawValue("d"), times_value, "value"),
    "weak reference": lambda: method(lambda o: functools.partial(referred, weakref.ref(o))),
    "weak proxy": lambda: method(lambda o: attribute_in_closure(weakref.proxy(o))[0]),
    "key": lambda: method(lambda o: functools.partial(first_of, {o.apply: 1})),
    "object array": lambda: method(lambda o: functools.partial(first_of, np.array([o.apply]))),
    "added later": added_later,
    "read-only view": lambda: viewed(types.MappingProxyType, lambda view: view["scale"]),
    "view of values": lambda: viewed(dict.values, sum),
    "global key": global_key,
    "counter": lambda: item(collections.Counter(), "scale", lambda table: table["scale"]),
    "buffer": lambda: item(array.array("d", [0]), 0, sum),
    "labels": labels,
    "mask": mask,
    "another model": other_weights,
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_next_call_sees_a_change(source):
    function, change = SOURCES[source]()
    model = mapped(function)
    with mock.patch.dict(os.environ):
        for value in (1.0, 5.0, 3.0, 1.0):
            change(value)
            np.testing.assert_allclose(model(X), X * value, rtol=1e-6)
            np.testing.assert_allclose(settled(model), X * value, rtol=1e-6)
            np.testing.assert_allclose(model(X[:1]), X[:1] * value, rtol=1e-6)


def test_a_module_that_the_trace_is_the_first_to_import(tmp_path, monkeypatch):
    def function(x):
        from late_settings import scale

        return (lambda: x * scale)()

    (tmp_path / "late_settings.py").write_text("scale = 1")
    monkeypatch.syspath_prepend(tmp_path)
    model = mapped(function)
    with mock.patch.dict(sys.modules):
        settled(model)
        sys.modules["late_settings"].scale = 5
        np.testing.assert_array_equal(model(X), 5 * X)


def test_predict_mixes_no_old_and_new_programs():
    function, change = closure()
    model = mapped(function)
    model(np.ones((256, 1)))
    change(5)
    assert (model.predict(np.ones((300, 1))) == 5).all()


class Stack(nn.Layer):
    gain = 1.0

    def __init__(self):
        self.blocks, self.options = [nn.Linear(3), nn.Linear(3)], {"shift": 0.0}

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.gain * x + self.options["shift"]


class Inherited(Stack):
    def forward(self, x):
        return super().forward(x)


def stacked(model, x):
    for block in model.blocks:
        x = block(x)
    return model.gain * x + model.options["shift"]


@pytest.mark.parametrize("kind", [Stack, Inherited])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks.__setitem__(1, nn.Linear(2)),
        lambda model: model.blocks.append(nn.Tanh()),
        lambda model: model.blocks.pop(),
        lambda model: model.blocks.reverse(),
        lambda model: model.options.update(shift=3),
        lambda model: vars(model).update(options={"shift": 2}),
        lambda model: vars(model).update(gain=3),
        lambda model: setattr(Stack, "gain", 2.0),
    ],
)
def test_changes_inside_a_layer(kind, change):
    model = kind()
    with mock.patch.object(Stack, "gain", 1.0):
        before = settled(model)
        change(model)
        found = model(X)
        np.testing.assert_allclose(found, stacked(model, X), atol=1e-5)
    assert found.shape != before.shape or not np.allclose(found, before)


def test_a_replaced_layer_is_the_one_that_trains():
    model = Stack()
    trainer = lm.Trainer(model, loss=lambda out, y: (out**2).mean(), optimizer=lm.optim.SGD(0.01))
    for _ in range(3):
        trainer.step(X, X)
    old, new = model.blocks[1], nn.Linear(2).build(X)
    model.blocks[1], weights = new, [old.state_dict()["weight"], new.state_dict()["weight"]]
    trainer.step(X, X)
    assert (old.state_dict()["weight"] == weights[0]).all()
    assert (model.state_dict()["blocks.1.weight"] != weights[1]).all()


def test_a_layer_outside_the_model_and_a_list_of_a_built_in():
    leaky, shape = nn.LeakyReLU(0.5), [3, 1]
    model = mapped(lambda x: leaky(-x)) >> nn.Reshape(shape)
    settled(model)
    leaky.negative_slope = 2.0
    np.testing.assert_array_equal(settled(model), -2 * X[:, :, None])
    shape.reverse()
    np.testing.assert_array_equal(model(X), -2 * X[:, None])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loss_that_on_epoch_anneals(accumulate, shuffle):
    weight, x = 0, np.ones((8, 2), np.float32)

    def anneal(epoch, results):
        nonlocal weight
        weight += 1

    trainer = lm.Trainer(
        nn.Linear(1),
        loss=lambda out, y: 0 * out.mean() + weight,
        metrics={"twice": lambda out, y: y.mean() * 2 * weight},
        optimizer=lm.optim.SGD(0.1),
    )
    options = {"batch_size": 2, "accumulate": accumulate, "shuffle": shuffle, "progress": False}
    history = trainer.fit(x, x, epochs=4, on_epoch=anneal, validation=(x, x), **options)
    assert [[row[name] for row in history] for name in ("loss", "val_loss", "twice")] == [
        [0, 1, 2, 3],
        [0, 1, 2, 3],
        [0, 2, 4, 6],
    ]


def test_schedules_optimisers_and_regularisers_follow_too():
    state = {"rate": 0.0, "step": 1.0, "penalty": 0.0}

    class Constant(lm.optim.Optimizer):
        def update(self, param, grad, own, lr, step):
            return param - lr * state["step"] + 0 * grad, own

    model = nn.Linear(1, weight_init=0, weight_regularizer=lambda w: 0 * w.sum() + state["penalty"])
    optimizer = Constant(lm.schedules.WarmUp(lambda step: state["rate"], steps=1))
    trainer = lm.Trainer(model, loss=lambda out, y: 0 * out.mean(), optimizer=optimizer)
    found = []
    for change in ({}, {}, {"rate": 1.0}, {"step": 3.0}, {"penalty": 7.0}):
        state.update(change)
        found.append((trainer.step(X, X), model.state_dict()["weight"][0, 0]))
    assert found == [(0, 0), (0, 0), (0, -1), (0, -4), (7, -7)]


def test_on_epoch_refills_a_float64_array():
    x, y = np.ones((8, 2)), np.zeros((8, 1))
    trainer = lm.Trainer(
        nn.Linear(1), loss=lambda out, y: (0 * out + y).mean(), optimizer=lm.optim.SGD(0.1)
    )
    history = trainer.fit(x, y, epochs=3, on_epoch=lambda epoch, _: y.fill(epoch + 1))
    assert [row["loss"] for row in history] == [0, 1, 2]


class Leaky(nn.Cell):
    def __init__(self, options):
        self.options = options

    def initial_state(self, batch):
        return np.zeros((batch, 3), np.float32)

    def forward(self, pair):
        state = self.options.scale * pair[1] + pair[0]
        return state, state


def test_a_number_that_keeps_changing_compiles_nothing():
    options, steps = Options(), np.stack([X, X], 1)
    dropout = nn.Dropout(0.1)
    trainer = lm.Trainer(
        nn.Linear(3) >> dropout,
        loss=lambda out, y: math.exp(-options.scale) + 0 * out.mean(),
        optimizer=lm.optim.SGD(0.1, momentum=0.5),
    )
    scaled, rnn = mapped(options), nn.RNN(Leaky(options))
    shifted = mapped(lambda t: t - (1.7e9 + options.scale))

    def check(value):
        options.scale, dropout.p = value, 0.2 + value / 10
        trainer.optimizer.momentum = 0.6 + value / 10
        np.testing.assert_allclose(scaled(X), X * value, rtol=1e-6)
        np.testing.assert_allclose(rnn(steps)[1], X * value + X, rtol=1e-6)
        np.testing.assert_allclose(shifted(np.array([1.7e9 + 10])), [10 - value], rtol=1e-6)
        assert trainer.step(X, X) == pytest.approx(math.exp(-value))

    check(0.125), check(0.25)
    kernels = jit.statistics.compiled + jit.statistics.loaded
    with mock.patch.object(backends, "compile_graph", side_effect=AssertionError("planned")):
        for value in (0.0, 0.3, 0.5, 1.0, 2.0, 3.0):
            check(value)
    assert jit.statistics.compiled + jit.statistics.loaded == kernels


def test_what_was_not_read_traces_nothing_again():
    traces, memo, count, log = [], {}, [0], logging.getLogger("lamina.test")
    options = types.SimpleNamespace(scale=2.0, step=0, data=np.zeros(10), table={"a": 1, "b": 1})

    def function(x):
        traces.append(x.shape)
        count[0] += 1
        log.debug("tracing")
        ones = memo.setdefault(len(x), np.ones((len(x), 1)))
        return ones * x * options.scale * options.table["a"] / len(options.data)

    model = mapped(function) >> nn.Linear(1)
    trainer = lm.Trainer(model, loss=lambda out, y: out.mean(), optimizer=lm.optim.SGD(0.1))
    for step in range(5):
        trainer.step(X, X), model(X), model(X[:1])
        options.step = options.data[0] = options.table["b"] = step
        options.scale = float("2")
    assert len(traces) == 4  # the step's again, once the model's second trace has filled the memo


def test_what_forward_assigns_does_not_trace_for_ever():
    traces, features = [], {}

    class Keeping(nn.Layer):
        def forward(self, x):
            traces.append(x.shape)
            self.size = len(x)
            features["scaled"] = x * self.get_parameter("gain", 3)
            return features["scaled"].reshape(self.size, 3)

    model = Keeping()
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))
    wrapped = model >> nn.Softmax()
    for _ in range(10):
        trainer.step(X, X), model(X), model(X[:1]), wrapped(X)
    assert len(traces) <= 8
    np.testing.assert_allclose(model(X), X * model.state_dict()["gain"])


def test_data_that_is_near_but_not_read_is_not_compared():
    data, words = np.ones((100, 3), np.float32), dict.fromkeys(map(str, range(100)), 1)
    options = argparse.Namespace(scale=1, data=data)
    loader = torch.utils.data.DataLoader(list(data), batch_size=100)

    class Words(nn.Layer):
        def __init__(self):
            self.vectors, self.words, self.options = data, words, options

        def forward(self, x):
            table = self.get_parameter("table", self.vectors.shape, initializer=self.vectors)
            other = self.get_parameter("other", data.shape, initializer=data * 1, trainable=False)
            x = x * table[0] * other[0] * len(self.words) / len(self.vectors) / len(loader)
            return Options.apply(self.options, x * self.words.get("1") * getattr(self, "gain", 1))

    model = Words()
    np.testing.assert_allclose(model(X), X)
    data[:], words["2"], loader.dataset[0] = 2, 2, None
    with mock.patch.object(lm.nn.tracing, "trace", side_effect=AssertionError("traced")):
        np.testing.assert_allclose(model(X), X)
    model.gain = 2
    np.testing.assert_allclose(model(X), 2 * X)


class Refusing:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    "make",
    [
        Refusing,
        lambda: enum.Enum("Kind", "A B"),
        lambda: weakref.proxy(Options()),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).to_sparse(),
        torch.nn.UninitializedParameter,
        lambda: torch.ones(2, dtype=torch.bfloat16),
        lambda: {"a": 1}.items(),
        pd.DataFrame,
    ],
)
def test_unusual_objects_neither_fail_nor_trace_again(make):
    value, traces = make(), []

    def function(x):
        traces.append(x.shape)
        return x if x.ndim else (value.a, value["a"], len(value), vars(value))

    np.testing.assert_array_equal(settled(mapped(function)), X)
    assert len(traces) == 1


def test_a_lifted_number_gives_the_bits_of_a_constant():
    """A resumed run has as a constant what the first run had come to read from memory."""
    x, options, found = GENERATOR.normal(size=(16, 5)), Options(), []
    for earlier in ([], [1.1, 1.2]):
        model = nn.Linear(5, weight_init=0.1, bias_init=0).build(x)
        start = model.state_dict()
        trainer = lm.Trainer(
            model,
            loss=lambda out, y: (abs(out / options.scale - y) ** options.scale).mean(),
            optimizer=lm.optim.SGD(0.1),
        )
        for options.scale in [*earlier, 1.7]:
            model.load_state_dict(start)
            trainer.step(x, x)
        found.append(model.state_dict()["weight"])
    np.testing.assert_array_equal(*found)


def test_a_users_layer_keeps_the_native_shortcut():
    model = Stack()
    settled(model)
    with mock.patch.object(nn.Layer, "_call", side_effect=AssertionError("no shortcut")):
        found = model(X)
    np.testing.assert_allclose(found, stacked(model, X), atol=1e-5)


def test_a_change_by_another_thread_during_the_trace_is_seen():
    options = Options()

    def change_meanwhile(x):
        thread = threading.Thread(target=lambda: (setattr(options, "scale", 5.0), change()))
        thread.start(), thread.join()
        return x

    leaky = nn.LeakyReLU(1.0)
    for first, change in ((mapped(options), tuple), (leaky, None)):
        options.scale = 1.0
        change = change or functools.partial(setattr, leaky, "negative_slope", 5.0)
        model = first >> nn.NumpyLayer(change_meanwhile)
        model(-X)
        np.testing.assert_array_equal(model(-X), -5 * X)


def test_large_arrays_are_followed_with_a_warning_unless_read_only():
    data = np.zeros(9_000_000)
    model = mapped(lambda x: x + data.max())
    with pytest.warns(UserWarning, match="read-only"):
        model(X)
        data[-1] = 2
        np.testing.assert_array_equal(model(X), X + 2)
    data.setflags(write=False)
    np.testing.assert_array_equal(mapped(lambda x: x + data.max())(X), X + 2)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.normal(size=x.shape),
        lambda x: x + GENERATOR.normal(),
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x if random.random() < 0.7 else -x,
        lambda x: x[:, random.randrange(3)],
        lambda x: x + datetime.datetime.now().microsecond,
        lambda x: x + torch.rand(1).item(),
        lambda x: x + time.perf_counter_ns() % 1_000_003,
    ],
)
def test_random_numbers_that_would_be_drawn_once_are_refused(function):
    random.seed(0)
    with pytest.raises(TraceError, match=r"lm\.ops\.random_uniform"):
        mapped(function)(X)


def test_random_numbers_may_give_initial_values_and_seeded_constants():
    class Projection(nn.Layer):
        def forward(self, x):
            weight = self.get_parameter("weight", 3, initializer=np.random.normal(size=3))
            return x * weight + np.random.default_rng(1).normal(size=3)

    model = Projection()
    found, constant = model(X), np.random.default_rng(1).normal(size=3)
    np.testing.assert_allclose(found, X * model.state_dict()["weight"] + constant, atol=1e-6)


@pytest.mark.parametrize(
    ("option", "value"),
    [("causal", True), ("num_heads", 4), ("layer_norm_eps", 0.5), ("activation", "gelu")],
)
def test_an_option_of_an_encoder_layer_acts(option, value):
    x, options = GENERATOR.normal(size=(2, 5, 8)), {"num_heads": 2, "dim_feedforward": 8}
    layer = nn.TransformerEncoderLayer(**options)
    before = layer(x)
    twin = nn.TransformerEncoderLayer(**options | {option: value})
    setattr(layer, option, value)
    # A scale that has changed multiplies the queries and not the scores, which rounds otherwise.
    np.testing.assert_allclose(layer(x), twin.load_state_dict(layer.state_dict())(x), atol=1e-5)
    assert not np.allclose(layer(x), before)


def test_a_wrapped_model_keeps_its_step():
    class Warming(nn.Layer):
        def forward(self, x):
            return 0 * x * self.get_parameter("gain", ()) + self.current_step

    model = Warming() >> nn.Identity()
    lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1)).fit(X, X, epochs=3)
    for wrapped in (model, model >> nn.ReLU(), model.map(abs)):
        assert (wrapped(X) == 3).all()


def test_an_assignment_that_would_do_nothing_is_an_error():
    class Scaled(nn.Layer):
        def forward(self, x):
            return x * self.get_parameter("scale", ())

    for layer, name in [
        (nn.Conv2d(2, 3), "strides"),
        (nn.Linear(2) >> nn.ReLU(), "training"),
        (nn.RNN(nn.GRUCell(2)), "hidden_size"),
        (nn.Linear(2).build(X), "weight_init"),
        (nn.BatchNorm().build(X), "running_mean_init"),
        (Scaled().build(X), "scale"),
    ]:
        with pytest.raises(ArgumentError, match="would do nothing"):
            setattr(layer, name, 1)
