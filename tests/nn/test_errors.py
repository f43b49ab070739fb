"""Bad options and bad input: the error names the layer and the cause, and nothing changes."""

import numpy as np
import pytest

import lamina as lm
from lamina import ir, nn

from .comparison import normal

ROWS, IMAGES = normal(5, 6), normal(2, 4, 7, 6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(0), "out_features must be a whole number"),
        (lambda: nn.Linear(2, bias=np.ones(2)), "bias_init"),
        (lambda: nn.Linear(2, weight_init="glorot"), "weight_init: expected floats"),
        (lambda: nn.Linear(2, weight_regularizer=0.1), "regulariser"),
        (lambda: nn.Embedding(5, 0), "size must be a whole number"),
        (lambda: nn.Conv2d(4, (3, 3, 3)), "kernel_size"),
        (lambda: nn.Conv2d(4, 3, stride=0), "stride"),
        (lambda: nn.Conv2d(4, 3, padding="full"), "'same' or 'valid'"),
        (lambda: nn.Conv2d(4, 3, groups=3), "do not make 3 groups"),
        (lambda: nn.Conv2d(4, 3, data_format="HWC"), "data_format"),
        (lambda: nn.Conv1d(4, 3, stride=(1, 2)), "stride"),
        (lambda: nn.ConvTranspose2d(4, 3, output_padding=1), "output_padding"),
        (lambda: nn.MaxPool(2, padding=2), "over half"),
        (lambda: nn.MaxPool(2, ceil_mode="no"), "ceil_mode must be True or False"),
        (lambda: nn.BatchNorm(affine="no"), "affine must be True or False"),
        (lambda: nn.BatchNorm(momentum=2), "momentum"),
        (lambda: nn.LRN(0), "size"),
        (lambda: nn.Dropout(1.5), "probability of dropping"),
        (lambda: nn.Softmax(1.0), "axis"),
        (lambda: nn.Reshape(-1, -1), "at most one -1"),
        (lambda: nn.Join("1"), "axis"),
        (lambda: ir.JoinTable(1.5), "axis"),
        (lambda: ir.JoinTable(0, 0), "input_dims"),
        (lambda: nn.Select([0]), "one position or key"),
        (lambda: ir.SelectTable([0]), "one position or key"),
        (lambda: nn.ReLU() >> nn.ReLU, r"did you mean ReLU\(\)"),
        (lambda: nn.ReLU() + 1, "expected a layer"),
        (lambda: nn.ReLU().map(3), "needs a function"),
        (lambda: nn.NumpyLayer(None), "must be functions"),
        (lambda: lm.L1L2(-1), "l1 must be"),
        (lambda: lm.L1L2(l2="much"), "l2 must be"),
        (lambda: nn.ReLU().scale_gradients(np.nan), "weight must be a finite number"),
        (lambda: nn.ReLU().scale_gradients(bias=None), "bias must be a finite number"),
        (lambda: nn.ReLU()(), "either in order or by name"),
        (lambda: nn.ReLU()(ROWS, backend="gpu"), "'cpu' or 'numpy'"),
        (lambda: nn.ReLU()(ROWS, mode="training"), "mode must be an lm.Mode"),
        (lambda: lm.trace(nn.ReLU(), ROWS, mode="training"), "mode must be an lm.Mode"),
        (lambda: lm.forward_backward(nn.ReLU(), ROWS, ROWS, True), "mode must be an lm.Mode"),
        (lambda: lm.trace(np.tanh, ROWS), "expected a layer"),
        (lambda: lm.forward_backward(np.tanh, ROWS, ROWS), "expected a layer"),
        (lambda: lm.forward_backward(nn.ReLU(), ROWS, ROWS[0]), "grad_output is"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(lm.LaminaError, match=message):
        make()


def test_pytorchs_positional_sizes_are_refused():
    for make in (lambda: nn.Conv2d(3, 64, 3), lambda: nn.Linear(3, 4), lambda: nn.BatchNorm(3)):
        with pytest.raises(TypeError, match="positional"):
            make()


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (nn.Linear(2), np.float32(1), r"features on the last axis, but got shape \(\)"),
        (nn.Linear(2), [ROWS, ROWS], "expected one array"),
        (
            nn.Linear(2, weight_init=np.ones((6, 2))),
            ROWS,
            r"\(6, 2\), but the input needs \(2, 6\)",
        ),
        (nn.Conv2d(2, 3), ROWS, r"NCHW or CHW, but got shape \(5, 6\)"),
        (nn.Conv2d(2, 8), IMAGES, r"does not fit .*\(2, 4, 7, 6\)"),
        (nn.Conv2d(3, 1, groups=3), IMAGES, "4 channels .* do not make 3 groups"),
        (nn.Conv2d(2, 3), np.ones((8, 32, 32, 3)), "looks channels-last.*data_format"),
        (nn.MaxPool(2), np.ones((32, 32, 3)), "looks channels-last"),
        (nn.BatchNorm(), ROWS[0], "a batch axis and channels"),
        (nn.GroupNorm(3), IMAGES, "do not make 3 groups"),
        (nn.LayerNorm(dimensions=3), ROWS, "fewer than the 3 axes"),
        (nn.Softmax(2), ROWS, "has no axis 2"),
        (nn.Reshape(4), ROWS, "cannot be reshaped"),
        (nn.Add(), ROWS, "expected a list, tuple or dict"),
        (nn.Add(), [ROWS, ROWS.T], r"\(5, 6\).*\(6, 5\)"),
        (nn.Join(1), [ROWS, [ROWS]], "flat table"),
        (nn.Select("c"), {"a": ROWS}, r"keys \['a'\] has no entry 'c'"),
        (nn.Select(0), {1: ROWS, 2: ROWS}, r"keys \[1, 2\] has no entry 0"),
        (nn.Residual(nn.Linear(1)), ROWS, r"\(5, 1\) and the shortcut \(5, 6\)"),
        (nn.Embedding(5, 6), [0, 5], r"index 5 at \[1\]"),
        (nn.Embedding(5, 6), [0, -1], r"index -1 at \[1\]"),
        (nn.Embedding(5, 6), [0.5, 1], r"index 0.5 at \[0\]"),
        (nn.Embedding(5, 6), [True], "bool"),
    ],
)
def test_bad_input_names_the_layer_the_cause_and_the_line(layer, x, message):
    with pytest.raises(lm.LaminaError, match=f"^{layer.layer_type} at '1': .*{message}") as raised:
        (nn.Identity() >> layer)(x)
    assert isinstance(raised.value, ValueError | TypeError)
    assert isinstance(layer, nn.Embedding) or "test_errors.py, line" in str(raised.value)


@pytest.mark.parametrize(
    "x", [np.array(["a"]), ROWS.astype(complex), ROWS.astype(object), [[1.0], [2.0, 3.0]]]
)
def test_input_that_is_not_real_numbers(x):
    with pytest.raises(lm.LaminaError, match=r"^Linear 'head': .*(dtype|rectangular)"):
        nn.Linear(2, name="head")(x)


def test_an_explicit_format_is_believed():
    layer = nn.MaxPool(2, data_format="NCHW")
    assert layer(np.ones((8, 32, 32, 3)), backend="numpy").shape == (8, 32, 16, 1)


def test_another_feature_size_changes_nothing():
    model = nn.ReLU() >> nn.Linear(2, name="head")
    expected = model(ROWS)
    with pytest.raises(ValueError, match=r"Linear 'head' at '1': .*\(6, 5\).*\(2, 6\)"):
        model(ROWS.T)
    np.testing.assert_array_equal(model(ROWS), expected)


def test_a_failed_first_call_builds_nothing():
    model = nn.Linear(2) >> nn.MaxPool(2)
    with pytest.raises(lm.LaminaError, match="MaxPool at '1'"):
        model(ROWS.T)
    assert model.build(IMAGES).state_dict()["0.weight"].shape == (2, 6)


def test_bad_attributes():
    layer = nn.Conv2d(2, 3).build(IMAGES)
    for name in ("weight", "running_mean"):  # it would be ignored
        with pytest.raises(lm.LaminaError, match="load_state_dict"):
            setattr(nn.BatchNorm(), name, np.ones(2))
    with pytest.raises(lm.LaminaError, match="bias must be True or False"):
        layer.bias = np.ones(2)
    layer.stride = 0
    with pytest.raises(lm.LaminaError, match="Conv2d: stride must be"):
        layer(IMAGES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a.b"}, "without dots"),
        ({"shape": (None, 2)}, "needs a complete shape"),
        ({"shape": -1}, "needs a complete shape"),
        ({"shape": 2.5}, "needs a complete shape"),
        ({"dtype": complex}, "dtype"),
        ({"dtype": int, "initializer": 0.5}, "int64 cannot hold the value 0.5"),
        ({"reuse": True}, "reuse must be an lm.Reuse"),
        ({"regularizer": 0.1}, "regulariser"),
    ],
)
def test_bad_parameter_requests(options, message):
    class Asking(nn.Layer):
        def forward(self, x):
            return self.get_parameter(**{"name": "w", "shape": 2} | options)

    with pytest.raises(lm.LaminaError, match=message):
        Asking().build(ROWS)


@pytest.mark.parametrize("kernel", [(6, 1, 1), (1, 9, 1)])
def test_a_window_too_large_for_a_volume_is_reported_in_the_callers_shapes(kernel):
    with pytest.raises(lm.LaminaError, match="does not fit in a volume") as caught:
        nn.Conv3d(2, kernel)(np.ones((2, 4, 5, 7, 6)))
    assert str(kernel) in str(caught.value) and str(caught.value).count("the input has") == 1
