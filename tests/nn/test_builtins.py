"""Each built-in layer over its options: output and all gradients."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lamina as lm
from lamina import nn

from .comparison import assert_close, check, normal

IMAGES = normal(2, 4, 7, 6)
ROWS = normal(5, 6)
SEQUENCES = normal(2, 4, 9)
VOLUMES = normal(2, 4, 5, 4, 6)
FORMATS = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])


def check_images(layer, function, x, mode=lm.Mode.TRAINING, axis=-3):
    """`check`, where `function` and `x` are channels-first whatever the layer's format."""
    if layer.data_format != "NHWC":
        return check(layer, function, x, mode)

    def wrapped(x, **state):
        return function(x.movedim(-1, axis), **state).movedim(axis, -1)

    return check(layer, wrapped, np.moveaxis(x, axis, -1), mode)


def calling(function, **options):
    return lambda x, **state: function(x, **state, **options)


ACTIVATIONS = [
    (nn.ReLU(), F.relu),
    (nn.ReLU6(), F.relu6),
    (nn.Tanh(), torch.tanh),
    (nn.Sigmoid(), torch.sigmoid),
    (nn.SiLU(), F.silu),
    (nn.Mish(), F.mish),
    (nn.Hardsigmoid(), F.hardsigmoid),
    (nn.Hardswish(), F.hardswish),
    (nn.GELU(), F.gelu),
    (nn.GELU("tanh"), calling(F.gelu, approximate="tanh")),
    (nn.ELU(0.5), calling(F.elu, alpha=0.5)),
    (nn.Softplus(2.0), calling(F.softplus, beta=2.0)),
    (nn.LeakyReLU(0.2), calling(F.leaky_relu, negative_slope=0.2)),
    (nn.Softmax(), calling(F.softmax, dim=-1)),
    (nn.Softmax(0), calling(F.softmax, dim=0)),
    (nn.LogSoftmax(), calling(F.log_softmax, dim=-1)),
    (nn.LogSoftmax(0), calling(F.log_softmax, dim=0)),
]
EACH_ACTIVATION = pytest.mark.parametrize(
    ("layer", "function"), ACTIVATIONS, ids=[repr(layer) for layer, _ in ACTIVATIONS]
)


@EACH_ACTIVATION
def test_activation(layer, function):
    check(layer, function, 4 * ROWS)


@EACH_ACTIVATION
def test_activation_at_kinks_and_far_out(layer, function):
    x = np.resize(np.float32([0, 3, -3, 6, 30, -30, 100, -100, 1e4, -1e4]), ROWS.shape)
    tensor = torch.tensor(x).double().requires_grad_()
    y = function(tensor)
    y.backward(torch.tensor(ROWS).double())
    found = lm.forward_backward(layer, x, ROWS)[:2]
    assert_close(found, (y.detach().numpy(), tensor.grad.numpy()))


@FORMATS
@pytest.mark.parametrize("per_channel", [False, True])
def test_prelu(per_channel, data_format):
    check_images(nn.PReLU(per_channel=per_channel, data_format=data_format), F.prelu, IMAGES)


@pytest.mark.parametrize(("x", "bias"), [(ROWS, True), (ROWS[0], True), (IMAGES, False)])
def test_linear(x, bias):
    check(nn.Linear(3, bias=bias), lambda x, weight, bias=None: F.linear(x, weight, bias), x)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32])
def test_embedding(dtype):
    indices, grad_output = np.array([[4, 0, 4], [1, 4, 2]]), normal(2, 3, 6)
    weight = torch.tensor(ROWS, requires_grad=True)
    y = F.embedding(torch.tensor(indices), weight)
    y.backward(torch.tensor(grad_output))
    layer = nn.Embedding(5, 6, weight_init=ROWS)
    output, _, grads = lm.forward_backward(layer, indices.astype(dtype), grad_output)
    assert_close((output, grads), (y.detach().numpy(), {"weight": weight.grad.numpy()}))


@FORMATS
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (3, {}),
        (1, {"stride": 2}),
        ((3, 2), {"stride": (2, 1), "padding": (1, 2)}),
        (3, {"padding": "same", "dilation": (2, 1)}),
        (2, {"padding": "valid", "groups": 2, "dilation": 2}),
        (3, {"padding": 1, "groups": 4}),
    ],
    ids=str,
)
def test_conv2d(kernel, options, data_format):
    layer = nn.Conv2d(8, kernel, data_format=data_format, **options)
    check_images(layer, calling(F.conv2d, **options), IMAGES)


@FORMATS
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 2, 1), {"stride": (2, 1, 3), "padding": (1, 2, 0)}),
        (3, {"padding": "same", "dilation": (2, 1, 1), "groups": 2}),
        ((2, 3, 3), {"padding": 1, "groups": 4}),
    ],
    ids=str,
)
def test_conv3d(kernel, options, data_format):
    layer = nn.Conv3d(4, kernel, data_format=data_format, **options)
    x = VOLUMES[0] if kernel == 3 else VOLUMES
    check_images(layer, calling(F.conv3d, **options), x, axis=-4)


@FORMATS
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (SEQUENCES, {"size": 13, "mode": "linear"}),
        (SEQUENCES, {"scale_factor": 0.6, "mode": "nearest-exact"}),
        (IMAGES, {"scale_factor": 2}),
        (IMAGES, {"size": (9, 4)}),
        (IMAGES, {"scale_factor": 1.5, "mode": "bilinear", "align_corners": True}),
        (IMAGES, {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
        (IMAGES, {"scale_factor": (0.7, 1.3), "mode": "bicubic"}),
        (normal(2, 9, 5, 7), {"scale_factor": 2.2}),  # enough channels to move whole pixels
        (normal(2, 9, 5, 7), {"size": (11, 6), "mode": "bilinear"}),
        (VOLUMES, {"scale_factor": (2, 1, 1.5), "mode": "trilinear"}),
    ],
)
def test_upsample(x, options, data_format):
    layer = nn.Upsample(data_format=data_format, **options)
    check_images(layer, calling(F.interpolate, **options), x, axis=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Upsample(), "either size or scale_factor"),
        (lambda: nn.Upsample(4, scale_factor=2), "either size or scale_factor"),
        (lambda: nn.Upsample(scale_factor=0), "above 0"),
        (lambda: nn.Upsample(2.5), "size must be a whole number"),
        (lambda: nn.Upsample(4, mode="area"), "mode must be one of"),
        (lambda: nn.Upsample(4, align_corners=True), "align_corners"),
        (lambda: nn.Upsample(4, mode="bilinear")(VOLUMES), "2 spatial axes"),
        (lambda: nn.Upsample(scale_factor=(2, 2))(VOLUMES), "does not fit"),
        (lambda: nn.Upsample(scale_factor=0.1)(IMAGES), "cannot be resized"),
        (lambda: nn.Conv3d(2, (3, 3)), "kernel_size"),
        (lambda: nn.Conv3d(2, (6, 1, 1))(VOLUMES), "does not fit"),
        (lambda: nn.Conv3d(2, 1)(SEQUENCES), "NCDHW"),
    ],
)
def test_mistakes_with_volumes_and_upsampling(mistake, message):
    with pytest.raises(lm.LaminaError, match=message):
        mistake()


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("window", [2, (1, 3, 2)])
@pytest.mark.parametrize(
    ("kind", "function"), [(nn.MaxPool, F.max_pool3d), (nn.AvgPool, F.avg_pool3d)]
)
def test_pooling_of_volumes(kind, function, window, data_format):
    layer = kind(window, ceil_mode=True, data_format=data_format)
    check_images(layer, calling(function, kernel_size=window, ceil_mode=True), VOLUMES, axis=1)


def test_conv2d_same_pads_more_at_the_end():
    def function(x, weight):
        return F.conv2d(F.pad(x, (0, 1, 1, 1)), weight, stride=2)

    check(nn.Conv2d(8, 3, stride=2, padding="same", bias=False), function, IMAGES)


def test_conv2d_without_propagate_back():
    first = lm.forward_backward(nn.Conv2d(8, 3, propagate_back=False), IMAGES, normal(2, 8, 5, 4))
    second = lm.forward_backward(nn.Conv2d(8, 3), IMAGES, normal(2, 8, 5, 4))
    assert not first[1].any()
    assert_close(first[2], second[2])


@FORMATS
@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 2}, {"padding": "same", "dilation": 2, "groups": 2}]
)
def test_conv1d(options, data_format):
    layer = nn.Conv1d(6, 3, data_format=data_format, **options)
    check_images(layer, calling(F.conv1d, **options), SEQUENCES, axis=-2)


@pytest.mark.parametrize(
    ("options", "data_format"),
    [
        ({}, "NCHW"),
        ({"stride": 2, "padding": 1, "output_padding": (1, 0)}, "NHWC"),
        ({"stride": (4, 1), "groups": 2, "padding": (3, 0)}, "NCHW"),
        ({"dilation": 2, "output_padding": 1}, "NCHW"),
        ({"stride": 2, "groups": 4}, "NCHW"),
    ],
    ids=str,
)
def test_conv_transpose2d(options, data_format):
    layer = nn.ConvTranspose2d(4, 3, data_format=data_format, **options)
    check_images(layer, calling(F.conv_transpose2d, **options), IMAGES)


def test_conv_transpose2d_same():
    def function(x, **state):
        return F.conv_transpose2d(x, **state, stride=2)[..., :14, :12]

    check(nn.ConvTranspose2d(4, 3, stride=2, padding="same"), function, IMAGES)


WINDOWS = pytest.mark.parametrize(
    ("window", "options", "data_format"),
    [
        (2, {}, "NCHW"),
        (2, {"ceil_mode": True}, "NHWC"),
        ((3, 2), {"stride": (1, 3), "padding": (1, 0)}, "NHWC"),
        (3, {"stride": 2, "padding": 1, "ceil_mode": True}, "NCHW"),
    ],
    ids=str,
)


@WINDOWS
def test_max_pool(window, options, data_format):
    layer = nn.MaxPool(window, data_format=data_format, **options)
    check_images(layer, calling(F.max_pool2d, kernel_size=window, **options), IMAGES)


@WINDOWS
@pytest.mark.parametrize("variant", [{}, {"count_include_pad": False}, {"divide": False}], ids=str)
def test_avg_pool(window, options, data_format, variant):
    layer = nn.AvgPool(window, data_format=data_format, **options, **variant)
    theirs = {"divisor_override": 1} if "divide" in variant else variant
    check_images(layer, calling(F.avg_pool2d, kernel_size=window, **options, **theirs), IMAGES)


@FORMATS
def test_global_pools(data_format):
    for kind, function in [(nn.MaxPool, torch.amax), (nn.AvgPool, torch.mean)]:
        reduce = calling(function, dim=(2, 3), keepdim=True)
        check_images(kind(None, data_format=data_format), reduce, IMAGES)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_pool_geometry_follows_pytorch(size):
    x = normal(1, 1, size, 5)
    for window, stride, padding in np.ndindex(4, 4, 2):
        if stride and padding * 2 <= window > 0 and window <= size + 2 * padding:
            options = {"stride": stride, "padding": padding, "ceil_mode": True}
            for kind, function in [(nn.MaxPool, F.max_pool2d), (nn.AvgPool, F.avg_pool2d)]:
                expected = function(torch.tensor(x), window, **options).numpy()
                assert_close(kind(window, **options)(x, backend="numpy"), expected)


@pytest.mark.parametrize("mode", [lm.Mode.TRAINING, lm.Mode.EVALUATION])
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (IMAGES, {}),
        (IMAGES, {"data_format": "NHWC", "eps": 0.1, "momentum": 0.4}),
        (SEQUENCES, {"affine": False}),
        (ROWS, {"bias": False}),
    ],
    ids=["images", "channels last", "sequences", "rows"],
)
def test_batch_norm(x, options, mode):
    numbers = {key: options[key] for key in options.keys() & {"eps", "momentum"}}
    function = calling(F.batch_norm, training=mode.is_training, **numbers)
    check_images(nn.BatchNorm(**options), function, x, mode)


@pytest.mark.parametrize("mode", [lm.Mode.TRAINING, lm.Mode.INFERENCE])
@pytest.mark.parametrize(
    ("first", "function", "x"),
    [
        (functools.partial(nn.Conv2d, 8, 3), F.conv2d, IMAGES),
        (functools.partial(nn.Linear, 3), F.linear, ROWS),
        (functools.partial(nn.Linear, 4), F.linear, SEQUENCES),  # the channels are not the features
    ],
    ids=["convolution", "linear", "linear on sequences"],
)
def test_batch_norm_after_weights(first, function, x, mode):
    def block(x, p0_weight, p0_bias, **norm):
        norm = {key.removeprefix("p1_"): value for key, value in norm.items()}
        y = function(x, p0_weight, p0_bias)
        return F.relu(F.batch_norm(y, **norm, training=mode.is_training))

    check(first() >> nn.BatchNorm() >> nn.ReLU(), block, x, mode)


@pytest.mark.parametrize(
    ("x", "options"), [(ROWS, {}), (ROWS, {"affine": False}), (IMAGES, {"dimensions": 2})]
)
def test_layer_norm(x, options):
    shape = x.shape[-options.get("dimensions", 1) :]
    check(
        nn.LayerNorm(eps=0.1, **options), calling(F.layer_norm, normalized_shape=shape, eps=0.1), x
    )


@pytest.mark.parametrize(
    ("groups", "x", "options"),
    [(2, IMAGES, {}), (4, IMAGES, {"data_format": "NHWC"}), (1, SEQUENCES, {"affine": False})],
)
def test_group_norm(groups, x, options):
    check_images(nn.GroupNorm(groups, **options), calling(F.group_norm, num_groups=groups), x)


@pytest.mark.parametrize(("size", "data_format"), [(3, "NCHW"), (2, "NHWC"), (9, "NCHW")])
def test_lrn(size, data_format):
    options = {"size": size, "alpha": 0.5, "beta": 0.6, "k": 2.0}
    layer = nn.LRN(data_format=data_format, **options)
    check_images(layer, calling(F.local_response_norm, **options), IMAGES)


@pytest.mark.parametrize(
    ("layer", "function", "x"),
    [
        (nn.Identity(), torch.clone, ROWS),
        (nn.Flatten(), lambda x: x.flatten(1), IMAGES),
        (nn.Reshape(3, -1), lambda x: x.reshape(5, 3, 2), ROWS),
        (nn.Reshape((2, 3)), lambda x: x.reshape(5, 2, 3), ROWS),
        (nn.Add(), lambda x: x[0] + x[1] + x[2], [ROWS, ROWS[0], ROWS[:, :1]]),
        (nn.Add(), lambda x: x["a"] + x["b"], {"a": ROWS, "b": ROWS**2}),
        (nn.Join(0), torch.cat, (ROWS, ROWS[:2])),
        (nn.Join(0, input_dims=1), calling(torch.cat, dim=1), [ROWS, ROWS[:, :1]]),
        (nn.Select(-1), lambda x: x[-1], [IMAGES, ROWS]),
        (nn.Select("b"), lambda x: x["b"], {"b": ROWS, "a": IMAGES}),
        (nn.Residual(nn.Tanh()), lambda x: x.tanh() + x, ROWS),
        (nn.Residual(nn.Tanh(), nn.ReLU()), lambda x: x.tanh() + x.relu(), ROWS),
    ],
)
def test_structure(layer, function, x):
    check(layer, function, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(8, 3) >> nn.BatchNorm() >> nn.MaxPool(2) >> nn.AvgPool(2) >> nn.LRN(3),
        lambda: nn.ConvTranspose2d(4, 3) >> nn.GroupNorm(2) >> nn.PReLU(per_channel=True),
    ],
)
def test_one_image_is_a_batch_of_one(make):
    model = make()
    assert_close(model(IMAGES[0]), model(IMAGES)[0])


def test_dropout():
    x, layer = np.ones((100, 100), np.float32), nn.Dropout(0.25)
    output, grad_input, _ = lm.forward_backward(layer, x, x)
    assert_close(np.unique(output), np.array([0, 4 / 3]))
    assert abs((output == 0).mean() - 0.25) < 0.02
    assert_close(grad_input, output)
    assert (layer(x, mode=lm.Mode.TRAINING) != output).any()
    assert (layer(x) == 1).all() and (layer(x, mode=lm.Mode.EVALUATION) == 1).all()
    assert not nn.Dropout(1)(x, mode=lm.Mode.TRAINING).any()


def test_noise_follows_the_seed_and_differs_between_uses():
    dropout, x = nn.Dropout(), np.ones((100, 100), np.float32)
    twice, results = dropout + dropout, []
    for backend in ("cpu", "numpy"):
        lm.seed(5)
        results.append(twice(x, mode=lm.Mode.TRAINING, backend=backend))
    np.testing.assert_array_equal(*results)
    assert 0.45 < (results[0][0] != results[0][1]).mean() < 0.55


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (lambda: nn.Linear(600), lambda: torch.nn.Linear(6, 600), ROWS),
        (lambda: nn.Conv2d(600, 3, groups=2), lambda: torch.nn.Conv2d(4, 600, 3, groups=2), IMAGES),
        (lambda: nn.Conv1d(600, 3), lambda: torch.nn.Conv1d(4, 600, 3), SEQUENCES),
        (lambda: nn.ConvTranspose2d(600, 3), lambda: torch.nn.ConvTranspose2d(4, 600, 3), IMAGES),
        (lambda: nn.Embedding(600, 6), lambda: torch.nn.Embedding(600, 6), [0]),
        (nn.BatchNorm, lambda: torch.nn.BatchNorm2d(4), IMAGES),
        (nn.LayerNorm, lambda: torch.nn.LayerNorm(6), ROWS),
        (nn.PReLU, torch.nn.PReLU, ROWS),
    ],
)
def test_keys_layouts_and_initial_values_are_pytorchs(ours, theirs, x):
    expected = {key: value.numpy() for key, value in theirs().state_dict().items()}
    state = ours().build(x).state_dict()
    assert list(state) == [key for key in expected if key != "num_batches_tracked"]
    for key, value in state.items():
        spread = float(expected[key].std())
        assert value.std() == pytest.approx(spread, rel=0.1)
        assert value.mean() == pytest.approx(expected[key].mean(), abs=spread / 4)
    assert_close(
        ours().load_state_dict(expected).build(x).state_dict(), {k: expected[k] for k in state}
    )
