"""`sequence_reverse`, `sequence_mask` and `sequence_last`, on arrays and inside graphs."""

import functools

import numpy as np
import pytest
from vectors import assert_same, cases

import lamina as lm
from lamina import nn
from nn.comparison import normal
from tests.planning import plans_made

FUNCTIONS = {
    "SequenceReverse": lm.sequence_reverse,
    "SequenceMask": lm.sequence_mask,
    "SequenceLast": lm.sequence_last,
}
EACH_FUNCTION = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
MXNET = cases("mxnet")

WE_REFUSE = {
    "reverse_fractional_lengths": "length 2.7 of row 0",  # MXNet truncates it
    "mask_length_over_T": "length 5.0 of row 0",  # MXNet leaves the row unmasked
}
WE_ACCEPT = {
    "reverse_axis1",  # MXNet reverses only axis 0
    "reverse_lengths_flag_false",  # we have no use_sequence_length to contradict the arguments
    "reverse_flag_without_lengths",
}


def traced(function, **options):
    """A layer from `[data]` or `[data, lengths]`."""
    return nn.Identity().map(lambda given: function(*given, **options))


def row_by_row(function, data, lengths, axis, value=0):
    """The definitions, in plain NumPy."""
    rows = np.array(data if axis else data.swapaxes(0, 1))
    lengths = [rows.shape[1]] * len(rows) if lengths is None else map(int, lengths)
    last = np.zeros(rows.shape[:1] + rows.shape[2:], rows.dtype)
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if function is lm.sequence_reverse:
            row[:length] = row[:length][::-1].copy()
        elif function is lm.sequence_mask:
            row[length:] = value
        elif length:
            last[index] = row[length - 1]
    return last if function is lm.sequence_last else rows if axis else rows.swapaxes(0, 1)


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", MXNET)
def test_mxnet(name):
    case = MXNET[name]
    function, options = FUNCTIONS[case["op"]], {"axis": 0} | case["args"]
    options.pop("use_sequence_length", None)
    given = case["input"] if isinstance(case["input"], list) else [case["input"]]
    layer = traced(function, **options)
    for run in (lambda: function(*given, **options), lambda: layer(given)):
        if name in WE_ACCEPT:
            assert_same(run(), row_by_row(function, *[*given, None][:2], options["axis"]))
        elif name in WE_REFUSE or "error" in case:
            with pytest.raises(lm.LaminaError, match=WE_REFUSE.get(name)):
                run()
        else:
            assert_same(run(), case["output"])
    if "grad_input" in case and name not in WE_REFUSE:
        assert_same(
            lm.forward_backward(layer, given, case["grad_output"])[1][0], case["grad_input"]
        )


@EACH_FUNCTION
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("lengths", [None, [2, 0, 4]])
def test_gradients_are_the_transposed_map(function, axis, lengths):
    """This covers `sequence_last` without lengths, whose backward pass crashes MXNet."""
    data = normal(*((3, 4, 2) if axis else (4, 3, 2)))
    weights = normal(*function(data, lengths, axis=axis).shape, seed=1)
    units = np.eye(data.size).reshape(-1, *data.shape)
    expected = [(row_by_row(function, unit, lengths, axis) * weights).sum() for unit in units]
    gradient = lm.forward_backward(traced(function, axis=axis), [data, lengths], weights)[1][0]
    assert_same(gradient, np.float32(expected).reshape(data.shape))


@EACH_FUNCTION
@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", ">i4", "f8", "u8", np.longdouble])
def test_arrays_keep_their_dtype_and_their_bits(function, dtype):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(0).integers(0, 100, (3, 4, 5)).astype(dtype)
    if dtype.kind == "f":
        data /= 7
        data[0, :2, :3] = np.finfo(dtype).smallest_subnormal, np.nan, np.finfo(dtype).max
    elif dtype.kind != "b":
        data[0, :2] = np.iinfo(dtype).max
    options = {"value": 1} if function is lm.sequence_mask else {}
    expected = row_by_row(function, data, [2, 0, 4], 1, **options)
    assert_identical(function(data, [2, 0, 4], axis=1, **options), expected)


@EACH_FUNCTION
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "shape", [(5, 3), (1, 1), (40, 37, 19), (3, 4, 2, 1, 3), (0, 3, 2), (3, 0, 2), (2, 3, 0)]
)
def test_any_rank_and_extent(function, axis, shape):
    data = normal(*shape)
    drawn = np.random.default_rng(0).integers(0, shape[axis] + 1, shape[1 - axis])
    for lengths in (None, drawn):
        expected = row_by_row(function, data, lengths, axis)
        assert_identical(function(data, lengths, axis=axis), expected)
        assert_identical(traced(function, axis=axis)(data, lengths), expected)


@EACH_FUNCTION
def test_one_plan_serves_all_shapes(function):
    random = np.random.default_rng(0)
    with plans_made() as made:
        for shape in [(4, 4, 4), *random.integers(2, 40, (8, 3)).tolist()]:
            data, lengths = normal(*shape), random.integers(shape[1] + 1, size=shape[0])
            assert_identical(
                function(data, lengths, axis=1), row_by_row(function, data, lengths, 1)
            )
    assert len(made) <= 1  # another test may have made it


def test_length_zero():
    reversed_rows = lm.sequence_reverse([[1, 2, 3], [4, 5, 6]], [0, 2], axis=1)
    assert reversed_rows.tolist() == [[1, 2, 3], [5, 4, 6]]
    assert lm.sequence_last([[8, 9], [6, 7]], [0, 1], axis=1).tolist() == [0, 6]


@EACH_FUNCTION
def test_bad_lengths_name_their_row(function):
    data = normal(2, 2)
    for run in (functools.partial(function, axis=1), traced(function, axis=1)):
        for length in (3, -1, 1.5, np.nan, np.inf, 2**32 + 1):
            with pytest.raises(lm.LaminaError, match=r"of row 1 is not a whole number from 0 to 2"):
                run(data, [1, length])
        for lengths in (2, [2], [[2], [2]]):
            with pytest.raises(lm.LaminaError, match=r"lengths of shape \(2,\)"):
                run(data, lengths)
        with pytest.raises(lm.LaminaError, match="booleans"):
            run(data, [True, False])
        assert_identical(run(data, [1.0, 2.0]), run(data, np.uint8([1, 2])))


@EACH_FUNCTION
def test_any_strides(function, tmp_path):
    data = normal(4, 3, 6)
    np.save(tmp_path / "data.npy", data)
    mapped, lengths = np.load(tmp_path / "data.npy", mmap_mode="r"), np.arange(8)[::-2] // 2
    spread = np.broadcast_to(data[:, :1], data.shape)
    for view in (mapped, data[::-1, :, ::2], np.asfortranarray(data), spread):
        result = function(view, lengths, axis=1)
        assert_identical(result, row_by_row(function, view, lengths, 1))
        assert result.flags.writeable and not np.shares_memory(result, view)
    assert_identical(data, normal(4, 3, 6))


@EACH_FUNCTION
def test_results_are_fresh(function):
    data = np.ones((2, 2))
    first = function(data, axis=0)
    function(2 * data, axis=0)
    assert (first == 1).all() and not np.shares_memory(first, data)


def test_out_may_overlap_the_arguments():
    for choose in (lambda x: x[:3], lambda x: x[1:], lambda x: x[:3].T, lambda x: 0 * x[:3]):
        memory = np.array([[2, 3, 1], [4, 5, 6], [7, 8, 9], [0, 0, 0]])
        data, lengths, out = memory[:3], memory[0], choose(memory)
        assert lm.sequence_reverse(data, lengths, axis=1, out=out) is out
        assert out.tolist() == [[3, 2, 1], [6, 5, 4], [7, 8, 9]]


def test_a_failed_call_leaves_out_alone():
    data = normal(2, 3)
    with pytest.raises(lm.LaminaError, match="row 1"):
        lm.sequence_reverse(data, [3, 4], axis=1, out=data)
    assert_identical(data, normal(2, 3))


def test_traced_arguments_mix_with_arrays():
    ids = np.int32([[1, 2], [3, 4]])
    masked = nn.Identity().map(lambda x: lm.sequence_mask(x, [1, 2], axis=1, value=-1.0))(ids)
    assert_identical(masked, np.int32([[1, -1], [3, 4]]))
    last = nn.Identity().map(lambda lengths: lm.sequence_last(ids, lengths, axis=1))([1, 2])
    assert_identical(last, np.int32([1, 4]))
    learned = nn.Identity().map(lambda value: lm.sequence_mask(ids, [0, 1], axis=1, value=value))
    output, gradient, _ = lm.forward_backward(learned, 0.5, np.ones((2, 2)))
    assert output.tolist() == [[0.5, 0.5], [3, 0.5]] and gradient == 3


def test_debugging_allows_nan_padding():
    with lm.debug():
        assert np.isnan(lm.sequence_mask([[1.0]], [0], axis=1, value=np.nan))


GRID = np.ones((2, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lm.sequence_last(GRID, axis=-1), "0 or 1"),
        (lambda: lm.sequence_last(GRID, axis=True), "0 or 1"),
        (lambda: lm.sequence_last([1, 2], axis=0), r"shape \(2,\)"),
        (lambda: lm.sequence_last([[1, 2], [3]], axis=0), "rectangular"),
        (lambda: lm.sequence_last([["a"]], axis=0), "dtype"),
        (lambda: lm.sequence_mask(GRID, axis=0, value=-1), "uint8 cannot hold the value -1"),
        (lambda: lm.sequence_mask(GRID, axis=0, value=np.nan), "cannot hold the value nan"),
        (lambda: lm.sequence_mask(GRID, axis=0, value=[1, 2, 3]), "one number"),
        (lambda: lm.sequence_reverse(GRID, axis=0, out=GRID.T.copy()), r"shape \(3, 2\)"),
        (lambda: lm.sequence_reverse(GRID, axis=0, out=np.ones((2, 3))), "float64"),
        (lambda: lm.sequence_reverse(GRID, axis=0, out=GRID.tolist()), "NumPy array"),
        (lambda: lm.sequence_reverse(GRID, axis=0, out=np.broadcast_to(GRID, (2, 3))), "written"),
        (lambda: traced(lm.sequence_reverse, axis=0, out=GRID)([GRID]), "traced"),
    ],
)
def test_errors(call, message):
    with pytest.raises(lm.LaminaError, match=message):
        call()
