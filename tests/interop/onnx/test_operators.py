"""Combinations of attributes, and older opsets, that ONNX's own tests leave out."""

import numpy as np
import pytest

import lamina as lm

from .models import assert_agrees, normal, reference, single

SEEDS = pytest.mark.parametrize("seed", range(24))


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.rank = seed % 3 + 1

    def choice(self, *options):
        return options[self.random.integers(len(options))]

    def per_axis(self, low, high):
        return self.random.integers(low, high + 1, self.rank).tolist()

    def padding(self):
        mode = self.choice("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if mode == "NOTSET":
            return {"pads": self.per_axis(0, 1) + self.per_axis(0, 1)}
        return {"auto_pad": mode}

    def dilated(self):
        padding = self.padding()
        return padding | {"dilations": self.per_axis(1, 1 + ("pads" in padding))}


@SEEDS
def test_convolution(seed):
    draw = Draw(seed)
    group = draw.choice(1, 2, 4)
    x = normal(2, 4, *draw.per_axis(5, 8))
    weight, bias = normal(8, 4 // group, *draw.per_axis(1, 3)), draw.choice(None, normal(8))
    options = draw.dilated() | {"strides": draw.per_axis(1, 3), "group": group}
    assert_agrees(single("Conv", x, weight, bias, **options), x)


@SEEDS
def test_transposed_convolution(seed):
    draw = Draw(seed)
    group, strides = draw.choice(1, 2), draw.per_axis(1, 2)
    x, weight = normal(2, 4, *draw.per_axis(3, 5)), normal(4, 3, *draw.per_axis(2, 4))
    extra = [draw.choice(0, stride - 1) for stride in strides]
    options = draw.dilated() | {"strides": strides, "group": group, "output_padding": extra}
    assert_agrees(single("ConvTranspose", x, weight, normal(3 * group), **options), x)


@SEEDS
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_pooling(kind, seed):
    draw = Draw(seed)
    x = normal(2, 3, *draw.per_axis(5, 9))
    options = {"kernel_shape": draw.per_axis(2, 3), "strides": draw.per_axis(1, 2)}
    if kind == "MaxPool":
        options |= draw.dilated() | {"outputs": draw.choice(1, 2)}
    else:
        options |= draw.padding() | {"count_include_pad": draw.choice(0, 1)}
    ceil_mode = draw.choice(0, "pads" in options)
    assert_agrees(single(kind, x, opset=22, ceil_mode=int(ceil_mode), **options), x)


@SEEDS
def test_resize(seed):
    draw = Draw(seed)
    x = normal(1, 2, 5, 8)
    scales = np.float32([1, 1, draw.choice(0.6, 1.5, 2), draw.choice(0.5, 1.25, 3)])
    sizes = np.array([1, 2, draw.choice(3, 7, 10), draw.choice(4, 11)])
    model = single(
        "Resize",
        x,
        *draw.choice((None, scales), (None, None, sizes)),
        mode=("nearest", "linear", "cubic")[seed % 3],
        nearest_mode=draw.choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        coordinate_transformation_mode=draw.choice(
            "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
        ),
    )
    assert_agrees(model, x)


@pytest.mark.parametrize(
    "transformation",
    [
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
        *("align_corners", "asymmetric", "tf_crop_and_resize"),
    ],
)
def test_nearest_cells_at_awkward_scales(transformation):
    draw = Draw(len(transformation))
    for _ in range(150):
        extent, tenths = draw.random.integers(4, 40), draw.choice(*range(3, 10), *range(13, 35))
        x = np.arange(extent, dtype=np.float32)[None]
        roi = np.float32([0, draw.choice(-0.1, 0, 0.3), 1, draw.choice(0.7, 1, 1.1)])
        sizes = np.array([1, extent * tenths // 10])
        model = single(
            "Resize",
            x,
            *draw.choice((roi, np.float32([1, tenths / 10])), (roi, None, sizes)),
            opset=19,
            nearest_mode=draw.choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
            coordinate_transformation_mode=transformation,
        )
        found = lm.load_onnx(model)(x, backend="numpy")
        np.testing.assert_array_equal(found, reference(model, x)[0], strict=True)


@SEEDS
def test_recurrence(seed):
    draw = Draw(seed)
    kind, gates = [("RNN", 1), ("GRU", 3), ("LSTM", 4)][seed % 3]
    direction = draw.choice("forward", "reverse", "bidirectional")
    count, x = 1 + (direction == "bidirectional"), normal(5, 3, 4)
    weights = [normal(count, gates * 6, width) / 2 for width in (4, 6)]
    optional = [normal(count, gates * 12), np.int32([2, 5, 1]), normal(count, 3, 6)]
    options = draw.choice({}, {"clip": 0.7}) | {"direction": direction, "hidden_size": 6}
    if kind == "GRU":
        options["linear_before_reset"] = draw.choice(0, 1)
    if kind == "LSTM":
        optional += [normal(count, 3, 6, seed=1), normal(count, 18)]
        options["input_forget"] = draw.choice(0, 1)
    given = [draw.choice(each, each, None) for each in optional]
    assert_agrees(single(kind, x, *weights, *given, outputs=2 + (kind == "LSTM"), **options), x)


X = normal(2, 3, 4, 5)
STATISTICS = normal(3), normal(3, seed=1), normal(3, seed=2), normal(3) ** 2
OLDER = {
    "Softmax": single("Softmax", X, opset=11),
    "LogSoftmax": single("LogSoftmax", X, opset=9, axis=2),
    "Clip": single("Clip", X, opset=9, min=-0.5),
    "Slice": single("Slice", X, opset=9, starts=[1, -3], ends=[2**62, -1], axes=[1, 3]),
    "Pad": single("Pad", X, opset=9, pads=[0, 0, 1, -1, 0, 1, 2, 0], value=1.5),
    "Split": single("Split", X, opset=11, axis=-1, split=[2, 3], outputs=2),
    "Unsqueeze": single("Unsqueeze", X, opset=11, axes=[-1, 0]),
    "ReduceSum": single("ReduceSum", X, opset=11, axes=[1, -1], keepdims=0),
    "ReduceMax": single("ReduceMax", X, opset=13),
    "Dropout": single("Dropout", X, opset=10, ratio=0.3),
    "BatchNormalization": single("BatchNormalization", X, *STATISTICS, opset=9),
    "Upsample": single("Upsample", X, np.float32([1, 1, 2, 3]), opset=9, mode="linear"),
    "Resize 10": single("Resize", X, np.float32([1, 1, 1.5, 0.6]), opset=10),
    "Resize 11": single("Resize", X, np.float32([]), np.float32([1, 1, 2, 2]), opset=11),
    "MaxPool": single("MaxPool", X, opset=9, kernel_shape=[2, 3], pads=[0, 1, 1, 1]),
    "AveragePool": single("AveragePool", X, opset=9, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    "ArgMax": single("ArgMax", X, opset=9),
}


@pytest.mark.parametrize("name", OLDER)
def test_an_older_opset_keeps_its_meaning(name):
    assert_agrees(OLDER[name], X)


def test_an_even_lrn_window_leans_forward():
    x = np.float32([1, 2, 3]).reshape(1, 3, 1, 1)
    y = lm.load_onnx(single("LRN", x, size=2, alpha=2.0, beta=1.0, bias=1.0))(x)
    np.testing.assert_allclose(y.ravel(), [1 / 6, 1 / 7, 3 / 10], rtol=1e-6)


def test_large_integers_stay_exact():
    x = np.array([2**62 + 1, -(2**53) - 1, 7])
    for kind, expected in [("Add", x + 2), ("Div", [2**61, -(2**52), 3]), ("Max", x.clip(2))]:
        np.testing.assert_array_equal(lm.load_onnx(single(kind, x, 2))(x), expected)
