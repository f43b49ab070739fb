"""lm.utils: BigDL's recorded answers, then what they leave open."""

import collections
import copy

import numpy as np
import pytest
from vectors import assert_same, bigdl, cases

import lamina as lm
from lamina import nn, tables, utils

CASES = cases("utils")


def floats(*values):
    return np.array(values, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


def built(module):
    """The model of a case, built on the input that its first layer declares."""
    args = module.get("modules", [module])[0]["args"]
    return bigdl.layer(module).build(np.ones((2, args.get("inputSize") or args["nOutput"])))


FUNCTIONS = {
    "t => t.cmul(t)": lambda t: np.multiply(t, t, out=t),
    "t => t.clone().zero()": np.zeros_like,
    "(a, b) => a.cmul(b)": lambda a, b: np.multiply(a, b, out=a),
}

CALLS = {
    "shuffle": lambda src, permutation, buffer=None: utils.shuffle(
        src,
        [axis - 1 if axis else 99 for axis in permutation],  # BigDL has no axis 0
        buffer,
    ),
    "recursiveAdd": utils.recursive_add,
    "recursiveCopy": utils.recursive_copy,
    "recursiveFill": utils.recursive_fill,
    "recursiveResizeAs": utils.recursive_resize_as,
    "zeroTableCopy": lambda t1, t2: utils.zero_table_copy(t1, t2),
    "recursiveTensorApply1": lambda x, func: utils.recursive_tensor_apply1(x, FUNCTIONS[func]),
    "recursiveTensorApply2": lambda x, y, func: utils.recursive_tensor_apply2(
        x, y, FUNCTIONS[func]
    ),
    "getNamedModules": lambda model: utils.get_named_modules(bigdl.layer(model)),
    "isLayerwiseScaled": lambda model: utils.is_layerwise_scaled(bigdl.layer(model)),
    "copyModule": lambda src, dst: utils.copy_module(built(src), built(dst)).state_dict(),
    "calculateFwdBwdTime": lambda times: utils.calculate_fwd_bwd_time(
        [(None, *pair) for pair in times]
    ),
}

KINDS = {"Sequential": "Compose", "ConcatTable": "Concatenate"}

# A NumPy array cannot safely change its shape, so these return a view or a new array instead.
RETURNS_ANOTHER = {"shuffle_buffer", "resize_shrink", "resize_grow", "resize_reshape"}


def corrected(name):
    """A fresh copy of the case, with the right answer where BigDL's is not."""
    case = copy.deepcopy(CASES[name])
    if name == "shuffle_small_sizes":  # BigDL bounds the axes by the largest extent, not the rank
        return case | {"error": None, "output": floats(0, 2, 4, 6, 1, 3, 5, 7).reshape(2, 2, 2)}
    if name == "resize_table_shrinks_by_3":  # BigDL removes only every other surplus entry
        return case | {"output": [floats(1)], "args_after": {"target": [floats(1)]}}
    if name == "time_empty":  # BigDL refuses, but an empty sum is zero
        return case | {"error": None, "output": [0, 0]}
    if name == "scaled_empty_container":  # a chain without layers cannot be made at all
        return case | {"error": "needs at least one layer"}
    if name in RETURNS_ANOTHER:
        return case | {"args_after": {}, "returns_arg": None}
    return case


def test_all_cases_are_there():
    assert len(CASES) == 51


@pytest.mark.parametrize("name", CASES)
def test_recorded_answer(name):
    case = corrected(name)
    call, args = CALLS[case["op"]], case["args"]
    expected = copy.deepcopy(args) | case.get("args_after", {})
    if case.get("error"):
        with pytest.raises(lm.LaminaError):
            call(**args)
    elif case["op"] == "getNamedModules":
        kinds = {key: layer.layer_type for key, layer in call(**args).items()}
        assert kinds == {key: KINDS.get(kind, kind) for key, kind in case["output"].items()}
    elif case["op"] == "copyModule":
        output, dst = case["output"], args["dst"]
        if "modules" in dst:
            children = zip(dst["modules"], output, strict=True)
            after = dst | {"modules": [child | {"params": values} for child, values in children]}
        else:
            after = dst | {"params": output}
        assert_same(call(**args), bigdl.state(after))
    else:
        result = call(**args)
        if "output" in case:
            assert_same(result, case["output"])
        if case.get("returns_arg"):
            assert result is args[case["returns_arg"]]
    for key in args.keys() & {"x", "y", "src", "target", "t1", "t2", "buffer"}:
        if case["op"] != "copyModule":
            assert_same(args[key], expected[key])


def test_dicts_match_by_key_and_tuples_match_lists():
    y = {"a": floats(1), "b": (floats(2), None)}
    assert utils.recursive_add(y, {"b": [floats(10), None], "a": [20]}, 2) is y
    assert_same(y, {"a": floats(41), "b": [floats(22), None]})


@pytest.mark.parametrize("alpha", [2, 1, -0.1, 1e-35, 1e39])
def test_a_sum_does_not_depend_on_strides(alpha):
    x = np.float32([3e38, 1e-3, *np.random.default_rng(0).normal(size=99)])
    with np.errstate(over="ignore"):
        expected = np.float32(-x + alpha * np.float64(x))
    for y in (-x, (-x).repeat(2)[::2]):
        np.testing.assert_array_equal(utils.recursive_add(y, x, alpha), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.uint64, np.bool_])
def test_dtypes_are_kept(dtype):
    def zeros():
        return [np.zeros(2, dtype), np.zeros((), dtype)]

    ones = [np.ones(2, np.float32), np.float32(1)]
    for result in (
        utils.recursive_add(zeros(), ones),
        utils.recursive_copy(zeros(), ones),
        utils.recursive_fill(zeros(), 1.0),
    ):
        assert_same(result, [np.ones(2, dtype), np.ones((), dtype)])
    assert_same(utils.recursive_resize_as(None, zeros()), zeros())
    assert_same(utils.zero_table_copy([np.ones(1, dtype), np.ones(3, dtype)], ones), zeros())
    assert utils.shuffle(np.ones((2, 3), dtype), (1, 0)).dtype == dtype


def test_integer_sums_are_exact():
    y = [np.array([2**62 + 1]), np.array([2**64 - 2], np.uint64), np.array([200], np.uint8)]
    utils.recursive_add(y, [np.array([-2]), np.array([-1]), np.array([100], np.uint8)], -1.0)
    assert [array.item() for array in y] == [2**62 + 3, 2**64 - 1, 100]
    assert utils.recursive_add(np.array([1]), np.array([4]), 0.5) == 3


def test_overlapping_arguments():
    a, b = floats(1), floats(2)
    assert_same(utils.recursive_copy([a, b], [b, a]), [floats(2), floats(1)])
    assert_same(utils.recursive_add([a, b], [b, a], 10), [floats(12), floats(21)])
    assert_same(utils.recursive_add([a, a], [floats(1), floats(2)]), [floats(15), floats(15)])
    row = floats(1, 2, 3, 4)
    utils.recursive_add(row[1:], row[:-1])
    assert_same(row, floats(1, 3, 5, 7))
    square = row.reshape(2, 2)
    assert utils.shuffle(square, (1, 0), square) is square
    assert_same(row, floats(1, 5, 3, 7))


def test_strided_targets_are_written_through():
    whole = np.zeros((2, 4))
    utils.recursive_copy(whole[:, ::2].T, np.arange(4))
    assert whole.tolist() == [[0, 0, 2, 0], [1, 0, 3, 0]]


PAIRED = [utils.recursive_add, utils.recursive_copy]


@pytest.mark.parametrize("function", PAIRED)
@pytest.mark.parametrize(
    ("target", "source", "message"),
    [
        (floats(1, 2), floats(1), r"y\[1\] has shape \(2,\) and x\[1\] has shape \(1,\)"),
        ({"a": floats(1)}, {"b": floats(1)}, r"y\[1\] has the keys \['a'\], but x\[1\]"),
        ([floats(1)], [floats(1)] * 2, r"y\[1\] has length 1, but x\[1\] has length 2"),
        ([floats(1)], {0: floats(1)}, r"y\[1\] is a list or tuple, but x\[1\] is a dict"),
        (None, floats(1), r"y\[1\] is None"),
        (read_only(floats(1)), floats(1), r"y\[1\] is read-only"),
        ([1.0], floats(1), r"y\[1\] .* must be a NumPy array"),
        (floats(1), np.array(["a"]), r"x\[1\]: expected floats"),
        (np.array([0]), floats(0.5), r"y\[1\]: int64 cannot hold the value 0.5"),
        (np.array([0]), floats(np.nan), "cannot hold the value nan"),
        (np.array([0]), floats(2.0**63), "int64 cannot hold"),
        (np.array([0], np.uint8), np.array([-1]), "uint8 cannot hold the value -1"),
        (np.array([False]), np.array([2]), "bool cannot hold the value 2"),
        (floats(0), np.array([1e300]), "float32 cannot hold"),
    ],
)
def test_a_bad_pair_changes_nothing(function, target, source, message):
    y = [floats(1), target]
    before = copy.deepcopy(y)
    with pytest.raises(lm.LaminaError, match=message):
        function(y, [floats(5), source])
    np.testing.assert_equal(y, before)


def test_a_sum_that_overflows_changes_nothing():
    twice = np.array([100], np.int8)
    with pytest.raises(lm.LaminaError, match=r"y\[1\]: int8 cannot hold the value 140"):
        utils.recursive_add([twice, twice], [[20], [20]])
    assert twice == 100


def test_a_bad_fill_changes_nothing():
    x = {"a": floats(1), "b": np.array([1])}
    with pytest.raises(lm.LaminaError, match=r"x\['b'\]: int64 cannot hold the value 2.5"):
        utils.recursive_fill(x, 2.5)
    with pytest.raises(lm.LaminaError, match="value must be one number"):
        utils.recursive_fill(x, [1, 2])
    assert x == {"a": 1, "b": 1}


def test_apply_checks_everything_before_the_first_call():
    calls = []
    with pytest.raises(lm.LaminaError, match=r"x\[1\] has shape"):
        utils.recursive_tensor_apply2([floats(1)] * 2, [floats(1), floats(1, 2)], calls.append)
    with pytest.raises(lm.LaminaError, match=r"x\[1\]"):
        utils.recursive_tensor_apply1([floats(1), "text"], calls.append)
    with pytest.raises(lm.LaminaError, match="fn must be a function"):
        utils.recursive_tensor_apply1([], None)
    assert not calls


def test_a_table_that_contains_itself():
    loop = [floats(1)]
    loop.append(loop)
    for call in (lambda: utils.recursive_fill(loop, 0), lambda: utils.zero_table_copy([], loop)):
        with pytest.raises(lm.LaminaError, match="contains itself"):
            call()
    assert loop[0] == 1


def test_resizing_reuses_memory_and_containers():
    Pair = collections.namedtuple("Pair", "h c")
    large, kept = np.arange(6.0), floats(7)
    target = {"old": floats(1), "state": (large, kept)}
    src = {"state": Pair(np.ones((2, 2)), floats(0)), "new": Pair(floats(3), None)}
    assert utils.recursive_resize_as(target, src) is target
    assert list(target) == ["state", "new"]
    assert np.shares_memory(target["state"][0], large) and target["state"][1] is kept
    assert large.shape == (6,) and target["state"][0].shape == (2, 2)
    assert target["new"] == Pair(0, None) and isinstance(target["new"], Pair)


def test_resizing_a_list_that_occurs_twice():
    shared = [floats(1)]
    src = [[floats(0)], [floats(0), floats(0, 0)]]
    result = utils.recursive_resize_as([shared, shared], src)
    assert tables.map_leaves(np.shape, result) == tables.map_leaves(np.shape, src)


@pytest.mark.parametrize(
    ("second", "message"), [(read_only(floats(1)), "is read-only"), ([floats(1)], "is a list")]
)
def test_a_bad_zeroing_changes_nothing(second, message):
    dst = [[floats(1), floats(2)], second]
    with pytest.raises(lm.LaminaError, match=rf"dst\[1\] {message}"):
        utils.zero_table_copy(dst, [[floats(0)], floats(0)])
    assert dst[0] == [1, 2]


def test_shuffle_copies():
    src = np.arange(24).reshape(2, 3, 4)[1:, ::-1]
    assert_same(utils.shuffle(src, np.array([-1, 0, 1])), src.transpose(2, 0, 1))
    assert not np.shares_memory(utils.shuffle(src, (0, 1, 2)), src)
    buffer = np.zeros(20)
    assert np.shares_memory(utils.shuffle(src, (2, 1, 0), buffer), buffer)
    assert buffer[:12].tolist() == src.T.ravel().tolist()
    with pytest.raises(lm.LaminaError, match=r"buffer: uint8 cannot hold the value -20"):
        utils.shuffle(-src, (2, 1, 0), np.zeros(12, np.uint8))


@pytest.mark.parametrize("permutation", [(0, 2), (1, -1), (0.0, 1.0), (0, 1, 1), (), 1, None])
def test_bad_permutations(permutation):
    with pytest.raises(lm.LaminaError, match=r"each of the 2 axes of shape \(3, 3\) once"):
        utils.shuffle(np.ones((3, 3)), permutation)


X = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.mark.parametrize("is_built", [True, False])
def test_copy_module_reaches_compiled_plans_and_shares_nothing(is_built):
    src, dst = (nn.Linear(2) >> nn.BatchNorm() for _ in range(2))
    lm.forward_backward(src, X, X)
    if is_built:
        dst(X)
    assert utils.copy_module(src, dst) is dst
    expected = src(X)
    lm.forward_backward(src, X, X)
    np.testing.assert_array_equal(dst(X), expected)


def test_copy_module_goes_in_order_where_keys_differ():
    src = nn.BatchNorm(running_mean_init=[1, 2], weight_init=[3, 4]).build(X)
    dst = utils.copy_module(src, (nn.ReLU() >> nn.BatchNorm()).build(X))
    assert_same(dst.state_dict(), {f"1.{key}": value for key, value in src.state_dict().items()})


def test_copy_module_is_all_or_nothing():
    dst = (nn.Linear(2) >> nn.BatchNorm(affine=False)).build(X)
    before = dst.state_dict()
    for src, message in [
        (nn.Linear(2).build(X), "dst: the statistics are"),
        (nn.Linear(3).build(X), "dst: there are 6 weights, but src has 9"),
        (nn.Linear(2), "src: Linear has no parameters yet"),
        ({}, "src: expected a layer"),
    ]:
        with pytest.raises(lm.LaminaError, match=message):
            utils.copy_module(src, dst)
    np.testing.assert_equal(dst.state_dict(), before)


def test_unnamed_modules_are_all_listed():
    model = nn.ReLU() >> nn.Residual(nn.ReLU(), nn.ReLU(name="skip"))
    found = utils.get_named_modules(model)
    assert list(found) == ["Compose", "ReLU@0", "Residual@1", "ReLU@1.body", "skip"]
    assert found["skip"] is model[1].shortcut


def test_freezing_counts_as_scaling():
    model = nn.Linear(2) >> nn.Linear(2)
    assert utils.is_layerwise_scaled(model.freeze("1.bias"))
    assert utils.is_layerwise_scaled(model.build(X))
    assert not utils.is_layerwise_scaled(model.unfreeze())
    model.scale_gradients(2)
    for layer in model:
        layer.scale_gradients(1)
    assert not utils.is_layerwise_scaled(model)


def test_times_do_not_wrap_round_and_are_checked():
    assert utils.calculate_fwd_bwd_time([(None, np.int32(2**30), 1)] * 4) == (2**32, 4)
    for entry in [(1, 2), (None, -1, 0), (None, 1, "2")]:
        with pytest.raises(lm.LaminaError, match=r"times\[1\]"):
            utils.calculate_fwd_bwd_time([(None, 1, 1), entry])
