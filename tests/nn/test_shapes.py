"""One plan serves a family of shapes."""

import gc
import json
import tracemalloc

import numpy as np
import pytest

import lamina as lm
from lamina import nn
from lamina.backends.cpu.codegen import jit
from lamina.backends.cpu.execute import workspace
from tests.planning import plans_made


def traced(function):
    return nn.Identity().map(function)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_new_shape_needs_no_trace_plan_or_kernel():
    model = (nn.Linear(24) >> nn.Tanh() >> nn.Linear(3)).map(lambda y: y[:, -8:].mean(1))
    model(normal(4, 9, 5))
    kernels = jit.statistics.compiled + jit.statistics.loaded
    with plans_made() as made:
        results = {shape: model(normal(*shape, 5)) for shape in [(2, 2), (5, 5), (3, 600), (97, 8)]}
    assert not made and jit.statistics.compiled + jit.statistics.loaded == kernels
    for shape, y in results.items():
        np.testing.assert_allclose(y, model(normal(*shape, 5), backend="numpy"), atol=1e-5)


FORWARDS = {
    "branch": (lambda x: x * 2 if x.shape[0] > 4 else x - 1, 2),
    "parity": (lambda x: x[1:] if x.shape[0] % 2 else x, 2),
    "loop": (lambda x: sum(x[row] for row in range(x.shape[0])), 5),
    "numpy": (lambda x: x * np.arange(x.shape[0])[:, None], 5),
    "table": (lambda x: x * {6: 3}.get(x.shape[0], 1), 5),
    "type": (lambda x: x * 2 if type(x.shape[0]) is int else x, 5),
    "narrow": (lambda x: x * float(np.array([x.shape[0] * np.uint8(100)])[0]), 5),
    "arithmetic": (lambda x: x[: x.shape[0] // 2].reshape(-1) / x.shape[0] ** 0.5, 1),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_may_use_sizes_as_numbers(name):
    (forward, plans), model = FORWARDS[name], traced(FORWARDS[name][0])
    with plans_made() as made:
        for rows in (7, 3, 6, 4, 9, 3):
            x = normal(rows, 2)
            np.testing.assert_allclose(model(x), forward(x), atol=1e-6)
    assert len(made) == plans


def test_code_that_takes_only_an_int_gets_one():
    model = traced(lambda x: x * len(json.dumps(x.shape)))
    with pytest.warns(UserWarning, match="symbols"):  # only under LAMINA_CHECK
        assert [model(np.ones(n))[0] for n in (5, 50)] == [3, 4]


@pytest.mark.parametrize("store", ["attribute", "dict", "closure"])
def test_a_size_that_a_forward_keeps_stays_what_it_was(store):
    kept = []

    class First(nn.Layer):
        def __init__(self):
            self.size, self.memo = None, {}

        def forward(self, x):
            if store == "attribute":
                self.size = self.size or x.shape[0]
                return x * self.size
            if store == "dict":
                return x * self.memo.setdefault("size", x.shape[0])
            kept.append(x.shape)
            return x * kept[0][0]

    model = First()
    assert [model(np.ones(n))[0] for n in (5, 7, 9)] == [5, 5, 5]


def test_bits_do_not_depend_on_the_shapes_before():
    def run(shapes):
        lm.seed(0)
        model = nn.Conv2d(20, 3) >> nn.ReLU() >> nn.Conv2d(40, 3).map(lambda y: y.mean((0, 2)))
        return {shape: model(normal(*shape)).tobytes() for shape in shapes}

    shapes = [(2, 16, 9, 9), (3, 16, 40, 17), (33, 16, 12, 16), (2, 16, 6, 70)]
    assert run(shapes) == run(shapes[::-1])


def test_a_shape_that_does_not_fit_is_a_clear_error_and_leaves_the_model_usable():
    model = nn.Conv2d(2, 5).map(lambda y: y[:, 0, 3])
    expected = model(normal(2, 1, 12, 12))
    with pytest.raises(lm.errors.ShapeError, match=r"window of \(5, 5\) does not fit"):
        model(normal(2, 1, 4, 12))
    with pytest.raises(lm.errors.RangeError, match=r"index 3 .* shape \(2, 2, 3, 8\)"):
        model(normal(2, 1, 7, 12))
    np.testing.assert_array_equal(model(normal(2, 1, 12, 12)), expected)


def test_a_failed_check_names_the_shape_of_its_own_call():
    model = traced(lambda given: given[0][given[1]])
    model((normal(9, 2), np.array([8, 0])))
    with plans_made() as made, pytest.raises(lm.errors.RangeError, match=r"8 at \[2\].*\(4, 3\)"):
        model((normal(4, 3), np.array([0, 1, 8])))
    assert not made


def test_many_shapes_leave_memory_flat():
    model, sizes = nn.Linear(4).map(lambda y: y.sum(1)), []
    tracemalloc.start()
    try:
        for batch in range(2, 14):
            for length in range(2, 52):
                model(np.ones((batch, length, 3), np.float32))
            if batch in (7, 13):
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 1 << 17


@pytest.mark.parametrize("lengths", [range(2, workspace.RECENT_CALLS + 2), [2] * 5])
def test_working_memory_follows_recent_calls(lengths):
    model = nn.Linear(512) >> nn.Linear(2)
    model(normal(1 << 14, 2))
    idle = model._programs._workspace.idle
    assert idle[0].size > 32 << 20
    for length in lengths:
        model(normal(length, 2))
    assert sum(arena.size for arena in idle) < 8 << 20


def test_explain_names_the_line_that_pins_an_extent():
    def forward(x):
        return x.reshape(len(x), -1)

    (line,) = lm.explain(traced(forward) >> nn.Linear(2), normal(4, 3, 2)).pins
    assert line == f"{__file__}, line {forward.__code__.co_firstlineno + 1}"
    assert not lm.explain(nn.Flatten() >> nn.Linear(2), normal(4, 3, 2)).pins
