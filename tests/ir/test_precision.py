"""Float64 inputs and large integers keep their digits through arithmetic, as in NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lamina as lm
from lamina import backends, nn
from lamina.ir.primitives.elementwise import Elementwise

EPOCH = 1_700_000_000
STEPS = np.random.default_rng(0).integers(1, 40, (3, 19)).cumsum(1)
TIMES = {
    "float64": EPOCH + STEPS + 0.25,
    "int64": EPOCH + STEPS,
    "int32": (EPOCH + STEPS).astype(np.int32),
}
EXPRESSIONS = [
    "t - 1.7e9",
    "(t + -1.7e9) / 7",
    "t - np.linspace(1.7e9, 1.7e9 + 1, 19)",
    "t - np.float64(1700000000.1)",
    "t - t.mean()",
    "(t - t.mean(1, keepdims=True)) / t.std(1, keepdims=True)",
    "(t - t.min()) / (t.max() - t.min() + 0.5)",
    "t.var(0)",
    "np.diff(t * 1.0)",
    "np.diff(t, prepend=1.7e9)",
    "np.diff(np.log(t)) * 1e8",
    "t % 86400.0",
    "t // 60.0 % 60",
    "np.fmod(-t, 60.0)",
    "np.floor(t / 60) - 28333333",
    "np.sin(2 * np.pi * t / 3600) + np.cos(t * 0.1)",
    "t > 1700000100.5",
    "t == t[:, 3:4] * 1.0",
    "np.argmax(t / 2, 1)",
    "(t / 1).astype(np.int64)",
    "np.clip(t, 1700000050.0, 1700000200.0) - 1.7e9",
    "np.where(t % 2 < 1, t, 1700000000.5) - 1.7e9",
    "np.concatenate([t.T[::-1], t.T * 1.0])[[0, 5, 20]] - 1.7e9",
    "np.pad(t * 1.0, 1, constant_values=1700000001) - 1.7e9",
    "np.cumsum(t / 1, 1) % 1000",
    "np.average(t, 1, np.linspace(0.1, 1, 19)) - 1.7e9",
    "(t * 1e40) / 1e45",
    "t.astype(np.float32) - np.float32(1.7e9)",
]


def mapped(function):
    return nn.Identity().map(function)


def float64_work(model, x):
    graph, _ = backends.primitive_form(backends.prepare(lm.trace(model, x)))
    nodes = [node for node in graph.nodes if any(y.dtype == np.float64 for y in node.outputs)]
    return [node.operator.function for node in nodes if isinstance(node.operator, Elementwise)]


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.every_target
def test_arithmetic_comes_before_narrowing(kind):
    def results(t):
        return [eval(expression, {"np": np, "t": t}) for expression in EXPRESSIONS]

    found = mapped(results)(TIMES[kind])
    for expression, y, wanted in zip(EXPRESSIONS, found, results(TIMES[kind]), strict=True):
        assert y.dtype == (np.float32 if wanted.dtype.kind == "f" else wanted.dtype), expression
        np.testing.assert_allclose(
            y, wanted, 1e-6 * (y.dtype.kind == "f"), 2e-6, err_msg=expression
        )


def test_every_way_of_calling_keeps_the_digits():
    model, t = mapped(lambda t: t - 1.7e9), TIMES["float64"]
    with lm.debug():
        debugged = model(t)
    replayed = nn.GraphLayer(lm.trace(model, t))(t)
    others = [model(t.tolist()), model(t.astype(">f8")), model(t.astype(np.longdouble))]
    for y in [*(model(t) for _ in range(6)), model.predict(t), debugged, replayed, *others]:
        np.testing.assert_array_equal(y, np.float32(STEPS + 0.25), strict=True)
    np.testing.assert_array_equal((nn.NumpyLayer(np.sort) >> model)(t), STEPS + 0.25)
    assert lm.losses.mse(t, t + 3) == 9


def test_gradients_pass_through_python_that_gets_float64():
    layer, x = nn.NumpyLayer(np.square, lambda x, dy: 2 * x * dy), np.array([0.5, 3])
    y, grad_input, _ = lm.forward_backward(layer, x, np.ones(2))
    np.testing.assert_array_equal([y, grad_input], np.float32([[0.25, 9], [1, 6]]), strict=True)


@pytest.mark.parametrize("cast", [nn.Identity(), mapped(lambda t: t.astype(np.float64))])
@pytest.mark.parametrize(
    ("layer", "reference"), [(nn.MaxPool, F.max_pool2d), (nn.AvgPool, F.avg_pool2d)]
)
def test_a_difference_from_pooled_values_is_exact(layer, reference, cast):
    t = torch.tensor(np.random.default_rng(0).permuted(TIMES["float64"][None], axis=2))
    expected = t.requires_grad_()[..., 1:-1, 1:-1] - reference(t, 3, 1)
    expected.sum().backward()
    pool = layer(3, stride=1)
    model = cast >> mapped(lambda t: t[..., 1:-1, 1:-1] - pool(t))
    y, grad_input, _ = lm.forward_backward(model, t.detach().numpy(), np.ones(expected.shape))
    np.testing.assert_allclose(y, expected.detach(), 1e-6, 1e-6)
    np.testing.assert_allclose(grad_input, t.grad, atol=1e-6)


def test_a_float64_input_equals_what_float32_operators_pass_on():
    x, pool, clamp = np.random.default_rng(0).uniform(size=(1, 1, 8)), nn.MaxPool(1), nn.ReLU6()
    assert mapped(lambda x: (x == pool(x)) & (x == clamp(x)))(x).all()


def test_fit_sees_a_float64_array_that_is_refilled():
    t, model = np.zeros((32, 1)), Forecast(None)
    y = t.copy()
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.5))
    trainer.fit(t, y, epochs=2, batch_size=8, on_epoch=lambda *_: y.fill(5))
    assert model.state_dict()["delay"] == 5


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_cast_to_float64_holds_up_to_the_result(backend):
    def results(t):
        wide = t.astype(np.float64)
        return [wide % 60, wide + 0.1, wide - np.full(19, 1.7e9 + 0.1), t.mean(dtype=np.float64)]

    for t in TIMES.values():
        for y, wanted in zip(mapped(results)(t, backend=backend), results(t), strict=True):
            np.testing.assert_allclose(y, wanted, 1e-15, strict=True)


@pytest.mark.parametrize(
    "name",
    ["exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tanh", "cbrt", "arctan"],
)
def test_functions_of_float64_have_its_accuracy(name):
    function = getattr(np, name)
    x = np.r_[np.outer([-1, 1], np.logspace(-20, 2.8, 200)).ravel(), 0, np.inf, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        expected = function(x)
    np.testing.assert_allclose(mapped(lambda x: function(x.astype(float)))(x), expected, 1e-13)


MODELS = {
    "linear": lambda: nn.Linear(5) >> nn.LayerNorm() >> nn.Softmax(),
    "convolution": lambda: nn.Conv2d(4, 3) >> nn.BatchNorm() >> nn.MaxPool(2),
    "recurrence": lambda: mapped(lambda x: x[:, 0]) >> nn.RNN(nn.LSTMCell(4)) >> nn.Select(0),
    "residual": lambda: nn.Residual(nn.Linear(6)) >> nn.LayerNorm() >> nn.Residual(nn.Linear(6)),
    "activations": lambda: (
        nn.Concatenate(
            *(nn.ReLU(), nn.LeakyReLU(), nn.PReLU(), nn.GELU(), nn.ELU(), nn.Hardswish()),
            *(nn.Tanh(), nn.Sigmoid(), nn.Softplus()),
        )
        >> nn.Join(1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_network_gives_the_bits_that_float32_does(name):
    model, random = MODELS[name](), np.random.default_rng(0)
    x = random.normal(size=(3, 2, 6, 6))
    cotangent = random.normal(size=model(x).shape)
    wide = lm.forward_backward(model, x, cotangent)
    narrow = lm.forward_backward(model, np.float32(x), np.float32(cotangent))
    for pair in zip(*map(lm.tables.leaves, (wide, narrow)), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
    assert float64_work(model, x) == float64_work(model, np.float32(x))


@pytest.mark.parametrize("name", MODELS)
def test_a_network_takes_what_was_cast_to_float64(name):
    model, x = MODELS[name](), np.random.default_rng(0).normal(size=(3, 2, 6, 6))
    cotangent = np.ones_like(model(x))
    wide = lm.forward_backward(mapped(lambda x: x.astype(float)) >> model, x, cotangent)
    for pair in zip(wide[:2], lm.forward_backward(model, x, cotangent), strict=False):
        np.testing.assert_allclose(*pair, 1e-4, 1e-5)


def test_a_mask_of_integers_leaves_float32_data_in_float32():
    def pooled(given):
        x, mask = given["x"], given["mask"][..., None]
        return x - (x * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)

    given = {"x": np.ones((2, 5, 8), np.float32), "mask": np.ones((2, 5), np.int64)}
    assert not float64_work(mapped(pooled), given)


@pytest.mark.parametrize("kind", ["float64", "int64"])
@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (nn.LayerNorm, lambda t: F.layer_norm(t, t.shape[-1:])),
        (lambda: nn.BatchNorm(momentum=0), lambda t: F.batch_norm(t, None, None, training=True)),
        (lambda: nn.GroupNorm(1), lambda t: F.group_norm(t, 1)),
    ],
)
def test_normalisation_centres_before_it_narrows(layer, reference, kind):
    cotangent = np.random.default_rng(1).normal(size=STEPS.shape)
    t = torch.tensor(STEPS, dtype=torch.float64, requires_grad=True)
    expected = reference(t)
    expected.backward(torch.tensor(cotangent))
    y, grad_input, _ = lm.forward_backward(layer(), TIMES[kind], cotangent)
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5)
    if kind == "float64":
        np.testing.assert_allclose(grad_input, np.float32(t.grad), atol=1e-5, strict=True)


class Forecast(nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, t):
        t = t if self.dtype is None else t.astype(self.dtype)
        return t + self.get_parameter("delay", (), initializer=0.0)


@pytest.mark.parametrize("dtype", [None, np.float64])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loss_subtracts_before_it_narrows(dtype, shuffle):
    t, model = TIMES["float64"].reshape(-1, 1), Forecast(dtype)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.25))
    assert trainer.evaluate(t, t + 3)["loss"] == 9
    trainer.fit(t, t + 3, epochs=6, batch_size=16, shuffle=shuffle)
    assert model.state_dict()["delay"] == pytest.approx(3, 1e-5)


@pytest.mark.parametrize("first", [lambda t: t.astype(np.float64), lambda t: t])
def test_a_cell_that_takes_differences_gets_float64(first):
    class Gaps(nn.Cell):
        def initial_state(self, batch):
            return np.full((batch, 1), EPOCH + 0.1)

        def forward(self, pair):
            now, before = pair
            return now - before, now

    t = TIMES["float64"][..., None]
    gaps, last = (mapped(first) >> nn.RNN(Gaps()))(t)
    np.testing.assert_allclose(gaps, np.diff(t, axis=1, prepend=EPOCH + 0.1), rtol=1e-7)
    np.testing.assert_array_equal(last, t[:, -1])


LARGE = [
    *("t + 0.3", "t - u", "t * 1.001", "t / 0.7", "-t", "abs(t)", "np.maximum(t, t[::-1])"),
    *("t[:, ::-1]", "np.roll(t, 2, 1)", "np.where(u > 0, t, t + 5)", "(t + t.mean(0)) / 2"),
    *("t.max(1, keepdims=True) + u", "np.floor(t)", "np.stack([t, t + u]).mean(0)", "t + u * 3"),
]
SMALL = ["t - t.mean()", "np.diff(t)", "t - t[:, :1]", "np.sin(t / 7)", "t.std(1)", "t % 1000.5"]


@pytest.mark.parametrize("seed", range(30))
def test_random_arithmetic_agrees_with_numpy(seed):
    random = np.random.default_rng(seed)
    steps = [*random.choice(LARGE, random.integers(1, 6)), random.choice(SMALL)]

    def function(given):
        t, u = given
        for step in steps:
            t = eval(step, {"np": np, "t": t, "u": u})
        return t

    given = TIMES[random.choice(["float64", "int64"])], random.normal(size=STEPS.shape)
    np.testing.assert_allclose(mapped(function)(given), function(given), 1e-6, 1e-5, err_msg=steps)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_takes_its_differences_first(name):
    times, seeds = torch.tensor(EPOCH + STEPS / 64, requires_grad=True), np.sin(STEPS)
    (expected := getattr(F, name)(times, -1)).backward(torch.tensor(seeds))
    y, gradient, _ = lm.forward_backward(mapped(getattr(lm.ops, name)), times.detach(), seeds)
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(gradient, times.grad, atol=1e-5)


def test_the_area_under_the_curve_ranks_float64_scores():
    scores, y = 1 - np.array([4e-9, 2e-9, 3e-9, 1e-9]), np.array([0, 0, 1, 1])
    options = {"loss": lm.losses.mse, "optimizer": lm.optim.SGD(1), "metrics": [lm.metrics.auc]}
    assert lm.metrics.auc(scores, y) == 0.75
    assert lm.Trainer(nn.Identity(), **options).evaluate(scores, y)["auc"] == 0.75


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_batch_norm_refuses_what_its_running_mean_cannot_follow(times):
    x, y = times.T, np.ones(times.T.shape)
    with pytest.raises(lm.LaminaError, match="subtract an offset"):
        lm.forward_backward(nn.BatchNorm(), x, y)
    lm.forward_backward(mapped(lambda t: t - 1.7e9) >> nn.BatchNorm(), x, y)
    lm.forward_backward(nn.BatchNorm(), x * 0 + EPOCH, y)
    lm.forward_backward(nn.BatchNorm(), EPOCH + 1e4 * STEPS.T, y)


def test_a_shuffled_step_converts_only_its_own_rows(monkeypatch):
    graphs, compile_graph = [], backends.cpu.compile_graph
    monkeypatch.setattr(
        backends.cpu,
        "compile_graph",
        lambda *given: graphs.append(given[0]) or compile_graph(*given),
    )
    x = EPOCH + np.arange(96.0)[:, None]
    model = mapped(lambda t: t - 1.7e9) >> nn.Linear(1, weight_init=1.0, bias_init=0.0)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))
    assert trainer.fit(x, x - EPOCH, progress=False) == [{"loss": 0}]
    (graph,) = graphs
    assert {y for node in graph.nodes for y in node.outputs if y.shape[:1] == (96,)} == {
        *graph.inputs[:2]
    }


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_measures_keep_the_digits_of_their_data(times):
    metrics = {
        "all": lambda _, y: lm.metrics.Statistic(y, np.asarray, joined=True),
        "sums": lambda _, y: lm.metrics.Statistic(y.sum(0), np.asarray),
    }
    options = {"loss": lm.losses.l1, "optimizer": lm.optim.SGD(1), "metrics": metrics}
    results = lm.Trainer(nn.Identity(), **options).evaluate(times + 1, times, batch_size=2)
    np.testing.assert_equal(results, {"loss": 1, "all": times, "sums": times.sum(0)})
    assert lm.losses.l1(times + 1, times) == 1


@pytest.mark.parametrize("product", [np.matmul, np.dot, lambda a, b: np.einsum("ij,jk", a, b)])
def test_a_product_of_what_was_cast_to_float64_stays_so(product):
    times, differences = TIMES["float64"], np.diff(np.eye(19))
    found = mapped(lambda t: product(t.astype(float), differences))(times)
    np.testing.assert_array_equal(found, np.diff(times), strict=True)


def test_padding_keeps_the_digits_of_its_value():
    t, lengths = EPOCH + np.array([[1.0, 2.0, 3.0]]), np.array([2])
    padded = mapped(lambda x: lm.sequence_mask(*x, axis=1, value=EPOCH + 7.0) - EPOCH)
    assert padded(t, lengths).tolist() == [[1, 2, 7]]
