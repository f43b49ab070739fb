"""Combining and calling layers, and writing one's own."""

import dataclasses

import numpy as np
import pytest

import lamina as lm
from lamina import nn

from .comparison import assert_close, assert_values, check, normal

X = normal(5, 6)


class Custom(nn.Layer):
    """A layer whose forward is `function(layer, x)`."""

    def __init__(self, function, **attributes):
        self.function, self.traces = function, []
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        self.traces.append(x)
        return self.function(self, x)


def times(factor):
    return Custom(lambda self, x: x * self.factor, factor=factor)


def test_compose_runs_left_to_right():
    a, b = nn.ReLU(), times(-2)
    assert_close((a >> b)(X), -2 * np.maximum(X, 0))
    assert_close(b.compose(a, b)(X), -2 * np.maximum(-2 * X, 0))


def test_concatenate_gives_a_flat_list():
    a, b, c = times(1), times(2), times(3)
    for model in (a + b + c, a + (b + c), a + [b, c], a.concatenate(b, c)):  # noqa: RUF005
        result = model(X)
        assert type(result) is list
        assert_close(result, [X, 2 * X, 3 * X])
    assert_close((a + b >> nn.Add())(X), 3 * X)


def test_chains_flatten_unless_named_and_leave_their_operands():
    chain = nn.Linear(2) >> nn.ReLU()
    longer = chain >> nn.Linear(3, bias=False)
    assert (len(chain), len(longer)) == (2, 3)
    assert list(longer.build(X).state_dict()) == ["0.weight", "0.bias", "2.weight"]
    assert longer[0] is chain[0] and longer[:2].layers == chain.layers
    chain.name = "block"
    assert list((nn.ReLU() >> chain).state_dict()) == ["1.0.weight", "1.0.bias"]


def test_map_is_traced_and_differentiated():
    model = (nn.Tanh() + nn.Linear(6, bias=False)).map(lambda pair: np.exp(pair[0]) * pair[1])
    check(model, lambda x, layer_1_weight: x.tanh().exp() * (x @ layer_1_weight.T), X)


def test_repr_and_names():
    model = nn.Conv2d(8, 3, padding="same", name="stem") >> nn.ReLU() + nn.Dropout(0.25)
    assert repr(model).splitlines() == [
        "Compose()",
        "  0: Conv2d(8, 3, padding='same', name='stem')",
        "  1: Concatenate()",
        "    0: ReLU()",
        "    1: Dropout(p=0.25)",
    ]
    assert (model[0].name, model[0].layer_type, model[1].name) == ("stem", "Conv2d", "Concatenate")


def test_a_child_may_hold_its_parent():
    child = times(2)
    child.parent = parent = child >> nn.ReLU()
    assert_close(parent(X), np.maximum(2 * X, 0))
    assert "parent: ..." in repr(parent)


def test_several_inputs_are_a_table():
    assert_close(nn.Select(1)(X, 2 * X), 2 * X)
    assert_close(nn.Select("mask")(ids=X, mask=2 * X), 2 * X)
    table = {"a": (X, [X > 0]), "b": None}
    np.testing.assert_equal(nn.Identity()(table), table)


def test_children_inherit_the_mode_unless_given_one():
    numbers = {mode: float(number) for number, mode in enumerate(lm.Mode)}
    child = Custom(lambda self, x: x * 0 + numbers[self.mode])
    parent = Custom(lambda self, x: [child(x), child(x, mode=lm.Mode.EVALUATION)], child=child)
    for mode in [None, *lm.Mode]:
        expected = [numbers[mode or lm.Mode.INFERENCE], numbers[lm.Mode.EVALUATION]]
        assert_values(parent(np.ones(1), mode=mode), expected)
    assert [mode for mode in lm.Mode if mode.is_training] == [lm.Mode.TRAINING]


def test_a_pinned_mode_reaches_built_ins():
    inner = nn.Dropout(1) >> nn.Identity()
    assert not Custom(lambda _, x: inner(x, mode=lm.Mode.TRAINING), inner=inner)(X).any()
    calm = Custom(lambda _, x: inner(x, mode=lm.Mode.INFERENCE), inner=inner)
    assert_close(calm(X, mode=lm.Mode.TRAINING), X)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("mode", lm.Mode)
def test_a_call_changes_nothing(mode, backend):
    norm = nn.BatchNorm().build(X)
    pinned = Custom(lambda _, x: norm(x, mode=lm.Mode.TRAINING), norm=norm)
    before = norm.state_dict()
    norm(X, mode=mode, backend=backend)
    pinned(X, mode=mode, backend=backend)
    lm.Trainer(pinned, loss=lm.losses.mse, optimizer=lm.optim.SGD(1)).evaluate(X, X)
    np.testing.assert_equal(norm.state_dict(), before)


def test_the_numpy_back_end_keeps_float64():
    result = nn.Tanh()(np.float64(X), backend="numpy")
    np.testing.assert_array_equal(result, np.tanh(np.float64(X)), strict=True)


def test_forward_runs_once_per_mode():
    layer = times(2)
    for _ in range(2):
        layer(X), layer(X + 1), layer(X[:2]), layer(X, mode=lm.Mode.TRAINING)
        times(3)  # changes to other layers do not count
    assert len(layer.traces) == 2


def test_setting_an_attribute_reaches_every_model_that_holds_the_layer():
    layer, slope = times(2), nn.LeakyReLU(0.5)
    model = nn.Identity() >> nn.Residual(layer >> slope)
    assert_values([layer([-1.0]), model([-1.0])], [-2, -2])
    layer.factor = 4
    assert_values([layer([-1.0]), model([-1.0])], [-4, -3])
    slope.negative_slope = 0.25
    assert_values(model([-1.0]), [-2])
    model[1].body = nn.Identity()
    assert_values(model([-1.0]), [-2])


def test_a_dataclass_is_a_layer():
    @dataclasses.dataclass
    class Block(nn.Layer):
        inner: nn.Layer

        def forward(self, x):
            return np.tanh(self.inner(x))

    block = Block(nn.Linear(3, bias=False))
    check(block, lambda x, inner_weight: (x @ inner_weight.T).tanh(), X)


def test_get_parameter():
    def forward(self, x):
        weight = self.get_parameter("weight", (x.shape[1], 594), collections="decayed")
        given = self.get_parameter("given", 2, initializer=[1, 2], trainable=False)
        made = self.get_parameter("made", (), initializer=np.ones, collections=["decayed", "b"])
        count = self.get_parameter("count", (1,), dtype=np.int32)
        return (x @ weight).sum() + given.sum() + made + count

    layer = Custom(forward).build(X)
    state = layer.state_dict()
    assert 0.099 < abs(state["weight"]).max() <= 0.1  # Glorot's bound for fans of 600
    assert (state["given"].tolist(), state["made"], state["count"]) == ([1, 2], 1, 0)
    assert (state["given"].dtype, state["count"].dtype) == (np.float32, np.int32)
    assert list(layer.collection("decayed")) == list(layer.collection("trainable"))
    assert list(lm.forward_backward(layer, X, [1.0], backend="numpy")[2]) == ["weight", "made"]


def asking(*reuses):
    def forward(self, x):
        return sum(x * self.get_parameter("w", (), initializer=2, reuse=each) for each in reuses)

    return Custom(forward)


def test_reuse():
    layer = asking(lm.Reuse.CREATE_ONLY, lm.Reuse.REUSE_ONLY, lm.Reuse.REUSE_OR_CREATE)
    assert_values(lm.forward_backward(layer, [5.0], [1.0])[2]["w"], [15])
    assert_values(layer([1.0, 2.0]), [6, 12])  # tracing again is not creating again
    with pytest.raises(lm.LaminaError, match="'w' exists already"):
        asking(lm.Reuse.REUSE_OR_CREATE, lm.Reuse.CREATE_ONLY)(X)
    with pytest.raises(lm.LaminaError, match="'w' does not exist"):
        asking(lm.Reuse.REUSE_ONLY)(X)


def test_a_changed_regulariser_acts():
    def forward(self, x):
        return x * self.get_parameter("w", (), initializer=2, regularizer=self.penalty)

    layer = Custom(forward)
    for layer.penalty, expected in [(lm.L1L2(l2=3), 6), (lm.L1L2(l1=5), 5), (None, 0)]:
        assert lm.forward_backward(layer, [1.0], [0.0])[2] == {"w": expected}


def test_current_step_counts_training_steps_without_tracing_again():
    clock = Custom(lambda self, x: x + self.current_step)
    model = nn.Linear(1, weight_init=0, bias_init=0) >> clock
    x = np.zeros((1, 1), np.float32)
    assert model(x) == 0
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0))
    assert [trainer.step(x, x) for _ in range(4)] == [0, 1, 4, 9]
    assert model(x) == clock(x) == model.current_step == clock.current_step == 4
    assert len(clock.traces) == 4


@pytest.mark.parametrize("convert", [bool, float, np.asarray])
def test_a_traced_tensor_has_no_value(convert):
    with pytest.raises(lm.LaminaError, match=r"Custom: .*np\.where.*test_composition\.py, line"):
        Custom(lambda _, x: convert(x.sum()))(X)


def test_only_layers_without_parameters_may_be_made_in_forward():
    assert_close(Custom(lambda _, x: nn.ReLU()(x))(X), np.maximum(X, 0))
    with pytest.raises(lm.LaminaError, match="make it in __init__"):
        Custom(lambda _, x: nn.Linear(2)(x))(X)


def test_debug_names_the_first_non_finite_value():
    model = nn.ReLU() >> Custom(lambda _, x: np.log(x)) >> nn.Tanh()
    assert np.isfinite(model(X)).all()
    with lm.debug(), pytest.raises(FloatingPointError, match=r"Custom at '1': .*log"):
        model(X)


def test_numpy_layer_passes_gradients_between_compiled_layers():
    sine = nn.NumpyLayer(np.sin, lambda x, dy: np.cos(x) * dy)
    model = nn.Linear(3, bias=False) >> sine >> nn.Tanh()
    check(model, lambda x, p0_weight: (x @ p0_weight.T).sin().tanh(), X)


@pytest.mark.parametrize("keys", ["ab", "ba"])
def test_numpy_layer_on_tables(keys):
    def backward(x, dy):
        found = {"a": dy["product"] * x["b"] + dy["first"], "b": dy["product"] * x["a"]}
        return {key: found[key] for key in keys}

    layer = nn.NumpyLayer(lambda x: {"product": x["a"] * x["b"], "first": x["a"]}, backward)
    check(layer >> nn.Add(), lambda x: x["a"] * x["b"] + x["a"], {"a": X, "b": X**2})


def test_numpy_layer_runs_at_every_call_on_its_own_copy():
    seen, inner = [], nn.Linear(2)

    def forward(x):
        seen.append(x)
        x *= 2
        return inner(x)

    layer, x = nn.NumpyLayer(forward), X.copy()
    assert_close([layer(x), layer(-x)], [inner(2 * X), inner(-2 * X)])
    assert_close([x, *seen[-2:]], [X, 2 * X, -2 * X])


def test_numpy_layer_errors():
    model = nn.Linear(6) >> nn.NumpyLayer(np.sin)
    with pytest.raises(lm.LaminaError, match=r"NumpyLayer at '1': .*backward\(x, dy\)"):
        lm.forward_backward(model, X, X)
    with pytest.raises(lm.LaminaError, match="not on its values"):
        nn.NumpyLayer(lambda x: x[x > 0])(X)
    inverse = nn.NumpyLayer(lambda x: x * (1 / float(x[0])))
    with pytest.raises(ZeroDivisionError):
        inverse([0.0, 1.0])
    assert_values(inverse([2.0, 1.0]), [1, 0.5])
