"""Models with functions of their own."""

import copy

import numpy as np
import pytest
from onnx import parser

import lamina as lm
from lamina.errors import ConversionError, FormatError

from .models import assert_agrees, normal

X = normal(2, 3)


def with_functions(body, *functions, opset=18):
    own = "".join(
        f'<domain: "own", opset_import: ["" : {opset}, "own" : 1]> {each}' for each in functions
    )
    return parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        graph (float[2, 3] x) => (float[2, 3] y) <float[3] w = {{1, -2, 3}}> {{ {body} }} {own}"""
    )


LEAKY = "Leaky <slope: float = 0.3> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
SCALED = """Scaled <slope> (a, by) => (b) {
    w = Mul(a, by) b = own.Leaky<slope: float = @slope>(w) }"""


@pytest.mark.parametrize(
    "body",
    [
        "y = own.Leaky(x)",
        "y = own.Leaky<slope = 0.5>(x)",
        "h = own.Scaled<slope = 2.0>(x, w) y = own.Scaled<slope = 0.1>(h, w)",
        "y = own.Scaled(x, w)",
        """c = Constant<value = bool {1}>() y = If(c) <
            then_branch = a () => (float[2, 3] t) { t = own.Leaky(x) },
            else_branch = b () => (float[2, 3] e) { e = Neg(x) }>""",
    ],
    ids=["default", "attribute", "nested", "nested default", "in a branch"],
)
def test_calls_run_as_in_onnx_runtime(body):
    model = with_functions(body, LEAKY, SCALED)
    before = copy.deepcopy(model)
    assert_agrees(model, X)
    assert model == before


def test_weights_keep_their_names():
    model = lm.load_onnx(with_functions("y = own.Scaled(x, w)", LEAKY, SCALED))
    assert list(model.state_dict()) == ["w"] and model.operators == {"Mul": 1, "LeakyRelu": 1}


def test_a_function_of_another_opset_must_mean_the_same():
    softmax = "F (a) => (b) { b = Softmax(a) }"
    assert_agrees(with_functions("y = own.F(x)", softmax, opset=13), X)
    with pytest.raises(ConversionError, match="Softmax of opset 11"):
        lm.load_onnx(with_functions("y = own.F(x)", softmax, opset=11))


def tower(height, calls):
    """Each function calls the next so many times."""
    names = ["a", *(f"t{index}" for index in range(calls - 1)), "b"]
    floors = [
        f"F{floor} (a) => (b) {{ "
        + " ".join(f"{names[at + 1]} = own.F{floor + 1}({names[at]})" for at in range(calls))
        + " }"
        for floor in range(height - 1)
    ]
    return with_functions("y = own.F0(x)", *floors, f"F{height - 1} (a) => (b) {{ b = Neg(a) }}")


def test_the_deepest_nesting_runs():
    np.testing.assert_array_equal(lm.load_onnx(tower(24, 1))(X), -X)


def doubling_branches():
    twice = """F <g> (c) => (b) {
        b = If(c) <then_branch: graph = @g, else_branch: graph = @g> }"""
    call = "y = Neg(x)"
    for _ in range(22):
        call = f"y = own.F<g = g () => (float[2, 3] y) {{ {call} }}>(x)"
    return with_functions(call, twice)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tower(25, 1), "nested over 24"),
        (lambda: tower(20, 9), "expand to over"),
        (doubling_branches, "expand to over"),
        (lambda: with_functions("y = own.F(x)", "F (a) => (b) { b = own.F(a) }"), "calls itself"),
        (lambda: with_functions("y = own.Leaky(x, x)", LEAKY), "malformed"),
    ],
)
def test_what_cannot_be_inlined_is_refused(make, message):
    with pytest.raises(FormatError, match=message):
        lm.load_onnx(make())
