"""Inputs on which frameworks are known to go wrong."""

import numpy as np
import onnx
import pytest

import lamina as lm
from lamina import ir, nn

from .comparison import assert_close, assert_values, normal

NAN, INF = np.nan, np.inf
TRAINING = lm.Mode.TRAINING


@pytest.fixture(params=["cpu", "numpy"])
def backend(request):
    return request.param


def row(*values):
    return np.float32(values).reshape(1, 1, 1, -1)


def test_ceil_mode_drops_a_window_that_lies_in_the_padding(backend):
    layer = nn.MaxPool((1, 2), padding=(0, 1), ceil_mode=True)
    assert_values(layer(row(1, 2, 3), backend=backend), [1, 3])


def test_ceil_overhang_stays_out_of_the_divisor(backend):
    layer = nn.AvgPool((1, 3), stride=2, padding=(0, 1), ceil_mode=True)
    assert_values(layer(row(2, 4, 6, 8), backend=backend), [2, 6, 4])


def test_same_padding_allows_for_dilation(backend):
    options = {"padding": "same", "dilation": 2, "bias": False, "weight_init": 1}
    ones = row(1, 1, 1, 1, 1)
    assert_values(nn.Conv2d(1, (1, 3), **options)(ones, backend=backend), [2, 2, 3, 2, 2])
    assert_values(nn.Conv1d(1, 3, **options)(ones[0], backend=backend), [2, 2, 3, 2, 2])


def test_relu_keeps_nan_fused_or_not(backend):
    x, unit = row(NAN, -2, 3), {"weight_init": 1, "bias_init": 0}
    assert_values(nn.ReLU()(x, backend=backend), [NAN, 0, 3])
    assert_values((nn.Conv2d(1, 1, **unit) >> nn.ReLU())(x, backend=backend), [NAN, 0, 3])
    assert_values((nn.Linear(1, **unit) >> nn.ReLU())(x.T, backend=backend), [NAN, 0, 3])


def test_max_pool_keeps_nan(backend):
    x = row(1, NAN, NAN, NAN, -INF, -INF)
    y, grad_input, _ = lm.forward_backward(nn.MaxPool((1, 2)), x, row(1, 2, 3), backend=backend)
    assert_values(y, [NAN, NAN, -INF])
    assert_values(grad_input, [0, 1, 2, 0, 3, 0])


def test_padding_never_takes_the_gradient_of_a_maximum(backend):
    layer, x = nn.MaxPool((1, 2), padding=(0, 1)), row(-INF, -INF)
    assert_values(lm.forward_backward(layer, x, row(1, 2), backend=backend)[1], [1, 2])


def test_even_lrn_windows_lean_either_way(backend):
    x, options = np.float32([1, 2, 3]).reshape(1, 3, 1, 1), {"alpha": 2, "beta": 1, "k": 1}
    assert_values(nn.LRN(2, **options)(x, backend=backend), [1 / 2, 1 / 3, 3 / 14])
    as_in_onnx = nn.Identity().map(ir.SpatialCrossMapLRN(2, leans_forward=True, **options))
    assert_values(as_in_onnx(x, backend=backend), [1 / 6, 1 / 7, 3 / 10])


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 6), (13, 1 / 3)])
def test_an_imported_softmax_follows_its_opset(opset, share, tmp_path):
    text = f"""<ir_version: 8, opset_import: ["": {opset}]>
        softmax (float[1, 2, 3] x) => (float[1, 2, 3] y) {{ y = Softmax(x) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "softmax.onnx")
    assert_values(lm.load_onnx(tmp_path / "softmax.onnx")(np.zeros((1, 2, 3))), [share] * 6)


def test_batch_norm_refuses_one_value_per_channel(backend):
    layer = nn.BatchNorm().build([[7.0]])
    with pytest.raises(lm.LaminaError, match=r"BatchNorm: .* more than one value per channel"):
        lm.forward_backward(layer, [[7.0]], [[1.0]], backend=backend)
    assert layer.state_dict() == {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}


@pytest.mark.parametrize(
    ("make", "shape"),
    [(nn.LayerNorm, (1, 3)), (nn.BatchNorm, (3, 1)), (lambda: nn.GroupNorm(1), (1, 3))],
)
def test_variance_does_not_cancel(make, shape, backend):
    x = np.float32([50000, 50002, 50004]).reshape(shape)
    assert_values(make()(x, mode=TRAINING, backend=backend), [-1.2247, 0, 1.2247])


def test_folding_leaves_other_users_alone(backend):
    norm = nn.BatchNorm(eps=0, weight_init=3)
    model = nn.Conv2d(1, 1, bias=False, weight_init=2) >> norm + nn.Identity()
    assert_values(model(row(1), backend=backend), [6, 2])


def test_nothing_is_folded_in_training(backend):
    model = nn.Conv2d(1, 1, bias=False, weight_init=1) >> nn.BatchNorm()
    assert_values(model(row(1, 3).T, mode=TRAINING, backend=backend), [-1, 1])


def network():
    features = nn.Conv2d(4, 3, padding=1) >> nn.BatchNorm() >> nn.ReLU() >> nn.MaxPool(2)
    return features >> nn.Flatten() >> nn.Linear(3) >> nn.Softmax()


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


def misaligned(x, _):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "held",
    [
        pytest.param(lambda x, _: x.T.copy().T, id="transposed"),
        pytest.param(lambda x, _: x[::-1, :, ::-1].copy()[::-1, :, ::-1], id="reversed"),
        pytest.param(lambda x, _: x.repeat(2, -1)[..., ::2], id="strided"),
        pytest.param(lambda x, _: np.broadcast_to(x, x.shape), id="read-only"),
        pytest.param(lambda x, _: x.astype(x.dtype.newbyteorder()), id="byte-swapped"),
        pytest.param(lambda x, _: x.astype(np.float64), id="float64"),
        pytest.param(lambda x, _: x.tolist(), id="lists"),
        misaligned,
        mapped,
    ],
)
def test_memory_layout_does_not_matter(held, tmp_path):
    model, x = network(), normal(2, 2, 4, 4)
    expected, given = model(x), held(x, tmp_path)
    np.testing.assert_array_equal(model(given), expected)
    np.testing.assert_array_equal(model.predict(given), expected)
    np.testing.assert_array_equal(given, x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.bool_])
def test_whole_numbers_become_floats_only_in_float_arithmetic(dtype):
    x = (normal(2, 2, 4, 4) > 0).astype(dtype)
    model = network()
    assert_close(model(x), model(x.astype(np.float32)))
    assert (nn.Flatten() + nn.Flatten() >> nn.Join(1))(x).dtype == dtype


def test_empty_batches(backend):
    model, x = network() >> nn.LayerNorm(), np.empty((0, 2, 4, 4), np.float32)
    assert model(x, backend=backend).shape == model.predict(x).shape == (0, 3)
    _, grad_input, grads = lm.forward_backward(
        model, x, np.empty((0, 3)), lm.Mode.EVALUATION, backend
    )
    assert grad_input.shape == x.shape
    assert len(grads) == 8 and not any(value.any() for value in grads.values())


@pytest.mark.parametrize("make", [nn.ReLU, nn.Identity, nn.Flatten, lambda: nn.Linear(3)])
def test_outputs_are_fresh(make, backend):
    layer, x = make(), np.ones((2, 3), np.float32)
    both = layer + layer
    first, again = both(x, backend=backend)
    kept = first.copy()
    both(2 * x, backend=backend)
    again += 1
    x += 1
    np.testing.assert_array_equal(first, kept)


def test_a_division_by_zero_for_no_element_leaves_gradients_at_zero():
    class Ratio(nn.Layer):
        def forward(self, x):
            return self.get_parameter("top", (4, 1)) / np.zeros_like(x)

    empty = np.zeros((0, 4, 3), np.float32)
    np.testing.assert_array_equal(lm.forward_backward(Ratio(), empty, empty)[2]["top"], 0)
