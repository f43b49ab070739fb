"""State dicts, sharing, copies, gradient scales and freezing."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import lamina as lm
from lamina import nn

from .comparison import assert_close, normal, randomized

X, DY = normal(5, 6), normal(5, 3)


def network():
    return nn.Linear(4) >> nn.BatchNorm() >> nn.Tanh() >> nn.Linear(3)


def grads_of(model):
    return lm.forward_backward(model, X, DY)[2]


class Tree(nn.Layer):
    def __init__(self):
        super().__init__(name="tree")
        self.stem = nn.Linear(3, bias=False, name="ignored")
        self.blocks = [nn.ReLU(), {"last": nn.Linear(3, bias=False)}]
        self.extra = nn.Linear(3, bias=False)

    def forward(self, x):
        y = self.blocks[1]["last"](self.stem(x))
        return y + self.extra(x) if self.mode.is_training else y


def test_keys_follow_attributes_and_positions():
    tree = Tree().build(X)
    assert list(tree.state_dict()) == ["stem.weight", "blocks.1.last.weight"]
    assert list(grads_of(tree)) == ["stem.weight", "blocks.1.last.weight", "extra.weight"]


@pytest.mark.parametrize("is_built", [False, True])
def test_a_child_that_only_training_calls_can_be_loaded(is_built):
    source, target = Tree(), Tree()
    expected = source(X, mode=lm.Mode.TRAINING)
    (target.build(X) if is_built else target).load_state_dict(source.state_dict())
    target(X)
    assert_close(target.state_dict(), source.state_dict())
    assert_close(target(X, mode=lm.Mode.TRAINING), expected)


def test_a_child_that_neither_model_called_is_not_missed():
    tree = Tree().load_state_dict(Tree().build(X).state_dict()).build(X)
    assert "extra.weight" in grads_of(tree)


def test_a_replaced_child_is_unbuilt():
    tree = Tree().build(X)
    state = tree.state_dict()
    tree.stem = nn.Linear(3, bias=False)
    with pytest.raises(lm.LaminaError, match="Linear at 'stem' has no parameters yet"):
        tree.state_dict()
    assert_close(tree.load_state_dict(state).build(X).state_dict(), state)


def test_state_dicts_are_copies_both_ways():
    model = network()
    before, state = model(X), model.state_dict()
    state["3.bias"] += 1
    assert_close(model(X), before)
    unbuilt = network().load_state_dict(state)
    model.load_state_dict(state)
    state["3.bias"] += 1
    assert_close([model(X), unbuilt(X)], [before + 1, before + 1])


def test_loading_reaches_folded_weights():
    model = network()
    model(X)
    assert_close(randomized(model, X)(X), model(X, backend="numpy"))


def spoiled(state):
    del state["0.bias"]
    return state | {"3.weight": np.ones((3, 5)), "3.gain": np.ones(3)}


PROBLEMS = [r"'0.bias' is missing", r"'3.gain' is extra", r"'3.weight' has shape \(3, 5\)"]


def test_loading_names_every_problem_and_changes_nothing():
    model = network().build(X)
    before = model.state_dict()
    for problem in PROBLEMS:
        with pytest.raises(lm.LaminaError, match=problem):
            model.load_state_dict(spoiled(network().build(X).state_dict()))
    np.testing.assert_equal(model.state_dict(), before)


def test_an_unbuilt_layer_checks_at_build():
    good = network().build(X).state_dict()
    model = network().load_state_dict(spoiled(dict(good)))
    for problem in PROBLEMS:
        with pytest.raises(lm.LaminaError, match=problem):
            model(X)
    with pytest.raises(lm.LaminaError, match="Linear at '0' has no parameters yet"):
        model.state_dict()
    np.testing.assert_equal(model.load_state_dict(good).build(X).state_dict(), good)


@pytest.mark.parametrize("is_built", [False, True])
def test_loose_loading(is_built):
    model = network().build(X) if is_built else network()
    model.load_state_dict({"3.bias": [1, 2, 3], "unknown": 0}, strict=False)
    assert model.build(X).state_dict()["3.bias"].tolist() == [1, 2, 3]


class Counter(nn.Layer):
    def forward(self, x):
        return x * self.get_parameter("scale", ()) + self.get_parameter("count", (), dtype=np.int8)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("values", [(1, 0.5), (1, 300), (1e300, 1)])
def test_loading_never_loses_a_value(values, is_built):
    layer = Counter().build(X) if is_built else Counter()
    before = layer.collection("trainable")
    with pytest.raises(lm.LaminaError, match=r"key '(scale|count)': \w+ cannot hold the value"):
        layer.load_state_dict(dict(zip(["scale", "count"], values, strict=True))).build(X)
    assert layer.collection("trainable") == before


def test_one_object_shares_weights_and_equal_names_do_not():
    shared, first, second = (nn.Linear(6, name="same") for _ in range(3))
    tied, free = (shared >> shared).build(X), (first >> second).build(X)
    assert list(tied.state_dict()) == ["0.weight", "0.bias"]
    assert (first(X) != second(X)).all()
    lm.utils.copy_module(shared, first), lm.utils.copy_module(shared, second)
    one, two = (lm.forward_backward(model, X, X)[2] for model in (tied, free))
    assert_close(one, {key: two[key] + two[key.replace("0", "1")] for key in one})


def test_a_shared_batch_norm_advances_at_each_use():
    norm = nn.BatchNorm()
    lm.forward_backward(norm + norm, X, [X, X])
    assert_close(norm.state_dict()["running_mean"], 0.19 * X.mean(0))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_keep_sharing_and_settings(clone):
    shared, x = nn.Conv2d(2, 3, padding=1), normal(2, 2, 4, 4)
    model = (shared >> nn.BatchNorm() >> shared).freeze("0.bias").scale_gradients(2, 3)
    assert list(clone(model).build(x).state_dict()) == list(model.build(x).state_dict())
    expected, twin = model(x), clone(model)
    assert twin[0] is twin[2] is not shared
    np.testing.assert_array_equal(twin(x), expected)
    np.testing.assert_equal(lm.forward_backward(twin, x, x), lm.forward_backward(model, x, x))
    expected = model(x)
    assert (randomized(twin, x)(x) != expected).any()
    np.testing.assert_array_equal(model(x), expected)


def test_a_shallow_copy_has_its_own_options_and_shares_the_weights():
    layer = nn.LayerNorm()
    expected, twin = layer(X), copy.copy(layer)
    twin.eps = 100.0
    assert_close(twin(X), nn.LayerNorm(eps=100.0)(X))
    assert_close(layer(X), expected)
    twin.load_state_dict({"bias": np.ones(6)}, strict=False)
    assert_close(layer(X), expected + 1)


def test_a_layer_from_another_process_follows_its_attributes():
    # Two fresh processes count their changes alike, so the count must not travel in the pickle.
    start = "import pickle, sys; from lamina import nn; "
    save = "pickle.dump(nn.LeakyReLU(1.0), sys.stdout.buffer)"
    load = (
        "layer = pickle.load(sys.stdin.buffer); layer([-1.0], backend='numpy'); "
        "layer.negative_slope = 2.0; print(layer([-1.0], backend='numpy'))"
    )
    saved = subprocess.check_output([sys.executable, "-c", start + save])
    assert (
        subprocess.check_output([sys.executable, "-c", start + load], input=saved).strip()
        == b"[-2.]"
    )


def test_scales_reach_children_and_include_regularisers():
    model = nn.Linear(4, weight_regularizer=lm.L1L2(0.1, 0.2)) >> nn.Residual(nn.LayerNorm())
    output, grad_input, plain = lm.forward_backward(model, X, X[:, :4])
    scaled = {key: value * (3 if "bias" in key else 0.5) for key, value in plain.items()}
    model.scale_gradients(weight=0.5, bias=3)
    assert_close(lm.forward_backward(model, X, X[:, :4]), (output, grad_input, scaled))


def test_the_word_bias_makes_a_parameter_a_bias():
    class Sum(nn.Layer):
        def forward(self, x):
            return sum((self.get_parameter(n, ()) for n in ("bias_ih", "out_bias", "biased")), x)

    grads = lm.forward_backward(Sum().scale_gradients(2, 3), [0.0], [1.0])[2]
    assert grads == {"bias_ih": 3, "out_bias": 3, "biased": 2}


def test_regularisers_add_their_gradient():
    weight = np.float32([[-2, 0, 3]])
    layer = nn.Linear(1, weight_init=weight, weight_regularizer=lm.L1L2(l1=0.5, l2=0.1))
    layer.bias_init, layer.bias_regularizer = 2, lambda bias: (bias**3).sum()
    grads = lm.forward_backward(layer, np.ones((1, 3)), [[0.0]])[2]
    assert_close(grads, {"weight": np.array([[-0.7, 0, 0.8]]), "bias": np.array([12])})


def test_freezing_by_prefix():
    model = network()
    everything = grads_of(model)
    rest = grads_of(model.freeze("0", "3.bias"))
    assert_close(rest, {key: everything[key] for key in ("1.weight", "1.bias", "3.weight")})
    assert list(grads_of(model.freeze().unfreeze("0.weight"))) == ["0.weight"]
    assert list(grads_of(model.unfreeze())) == list(everything)
    with pytest.raises(lm.LaminaError, match="no key starts with '7'"):
        model.freeze("0", "7")
    assert list(model.collection("trainable")) == list(everything)


def test_a_prefix_is_whole_words():
    model = nn.Compose(*[nn.Linear(6, bias=False) for _ in range(11)]).build(X).freeze("1")
    assert model.state_dict().keys() - model.collection("trainable") == {"1.weight"}


def test_a_frozen_batch_norm_uses_and_keeps_its_statistics():
    norm = randomized(nn.BatchNorm(), X).freeze()
    before = norm.state_dict()
    assert_close(lm.forward_backward(norm, X, X)[0], norm(X))
    np.testing.assert_equal(norm.state_dict(), before)
