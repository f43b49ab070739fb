"""Numbers have the precision that the file gives them: no less, and in a cast no more."""

import numpy as np
import pytest
from onnx import TensorProto

import lamina as lm

from .models import normal, parsed, reference, single

TIMES = 1.7e9 + np.array([[0.25, 10, 20.5, 30], [61, 59, 3, 1e-3]])


def assert_equal(model, *inputs, rtol=0):
    expected = reference(model, *inputs)
    for backend in ("cpu", "numpy"):
        found = lm.tables.flatten(lm.load_onnx(model)(*inputs, backend=backend))[0]
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=rtol, strict=True)


def test_large_integers_keep_their_digits_as_doubles():
    text = """(int64[2] x) => (float[2] y) {
        wide = Cast<to = 11>(x) rest = Mod<fmod = 1>(wide, minute) y = Cast<to = 1>(rest) }"""
    model, x = parsed(text, minute=np.array(60.0)), np.array([1700000001, 1700000002])
    assert lm.load_onnx(model)(x).tolist() == [21, 22]
    assert_equal(model, x)


def test_doubles_are_subtracted_unrounded():
    text = """(double[2, 4] x) => (double[2, 4] since, double[2, 3] y) {
        since = Sub(x, start) y = MatMul(since, weight) }"""
    model = parsed(text, start=TIMES[0] + 0.125, weight=abs(normal(4, 3)).astype(np.float64))
    since, y = lm.load_onnx(model)(TIMES)
    np.testing.assert_array_equal(since, TIMES - TIMES[0] - 0.125, strict=True)
    np.testing.assert_allclose(y, reference(model, TIMES)[1], rtol=1e-5, strict=True)


def test_a_float_input_is_rounded_as_the_file_says():
    model = parsed("(float[2, 4] x) => (float[2, 4] y) { y = Sub(x, c) }", c=np.array(1.7e9, "f"))
    np.testing.assert_array_equal(
        lm.load_onnx(model)(TIMES), reference(model, TIMES.astype("f"))[0]
    )


ON_DOUBLES = {
    "Mod": single("Mod", TIMES, 7.1, fmod=1),
    "Pow": single("Pow", TIMES, 1.3),
    "Log": single("Log", TIMES),
    "Sin": single("Sin", TIMES),
    "Relu": single("Relu", TIMES),
    "Clip": single("Clip", TIMES, TIMES[0, 1] + 0.1, TIMES[0, 3]),
    "Softmax": single("Softmax", TIMES),
    "ArgMax": single("ArgMax", TIMES, axis=1),
    "ReduceMax": single("ReduceMax", TIMES),
    "ReduceProd": single("ReduceProd", TIMES),
    "CumSum": single("CumSum", TIMES, 1),
    "Pad": single("Pad", TIMES, [0, 1, 0, 1], TIMES[0, 0]),
    "ScatterElements": single("ScatterElements", TIMES, [[1, 0]], TIMES[:1, 2:]),
}


@pytest.mark.parametrize("name", ON_DOUBLES)
def test_an_operator_on_doubles(name):
    assert_equal(ON_DOUBLES[name], TIMES, rtol=1e-13)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float64])
@pytest.mark.parametrize("window", [[2], [2, 3], [2, 2, 2]], ids=str)
def test_max_pooling_is_exact(dtype, window):
    x = np.random.default_rng(0).integers(-128, 0, (2, 3, *[5] * len(window)))
    x = x + 2.0**40 if dtype is np.float64 else x.astype(dtype)
    options = {"kernel_shape": window, "pads": [1] * 2 * len(window), "strides": window}
    assert_equal(single("MaxPool", x, outputs=2, **options), x)


def test_powers_are_exact():
    text = "(float[N] x, float[N] n) => (int64[N] y) { p = Pow(x, n) y = Cast<to = 7>(p) }"
    x, n = np.float32([2, 2, 3, 10, -5, 49]), np.float32([15, 21, 13, 7, 9, 0.5])
    assert lm.load_onnx(parsed(text))(x, n)[0] == 32768
    assert_equal(parsed(text), x, n)
    for x, n in [([2, 3, -7, 1], [30, 19, 5, 99]), ([4, 27, 2, 10], np.float32([0.5, 2, 15, 9]))]:
        assert_equal(single("Pow", np.int32(x), n), np.int32(x))


def test_products_of_integers_are_exact():
    x = np.array([[2**24 + 1, 3], [1700000001, -1]])
    assert_equal(single("MatMul", x, np.array([[1, 3], [1, 0]])), x)


@pytest.mark.parametrize("half", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_cast_to_half_precision_rounds(half):
    # Every half, every tie between two, and the float32 values on both sides of each.
    coarse = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([coarse, coarse + 1, coarse - 1]).view(np.float32)
    x = x[~((abs(x) < np.finfo(np.float32).tiny) | np.isnan(x))]  # kernels flush denormals
    x = np.append(x, np.float32([0, np.nan]))
    text = f"(float[N] x) => (float[N] y) {{ h = Cast<to = {half}>(x) y = Cast<to = 1>(h) }}"
    assert_equal(parsed(text), x)
    _, slope, _ = lm.forward_backward(lm.load_onnx(parsed(text)), x[-9:], np.ones(9))
    assert (slope == 1).all()


def test_a_cast_like_a_half_rounds():
    text = """(float[2] x) => (float[2] y, float[2] z) {
        moved = Identity(stored)
        h = CastLike(x, moved)
        y = Cast<to = 1>(h)
        z = CastLike(x, y)
    }"""
    y, z = lm.load_onnx(parsed(text, stored=np.float16([1])))(np.float32([2049, 70000]))
    assert y.tolist() == [2048, np.inf] and z.tolist() == [2049, 70000]


@pytest.mark.parametrize("operator", ["MatMul", "Gemm", 'Einsum<equation = "ij,jk->ik">'])
def test_a_product_of_doubles_keeps_their_digits(operator):
    text = f"(double[2, 4] x) => (double[2, 3] y) {{ y = {operator}(x, differences) }}"
    assert_equal(parsed(text, differences=np.diff(np.eye(4))), TIMES)
