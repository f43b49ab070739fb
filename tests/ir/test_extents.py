"""Expressions in the extents against Python's own integers."""

import copy
import json
import math
import operator
import pickle
import random

import numpy as np
import pytest

from lamina.ir import extents
from lamina.ir.extents import Binder, Extent, Scope, greatest, least, same, symbols_for
from lamina.ir.primitives.regions import Span
from lamina.rounding import divide_up, round_up

STEPS = [
    *(operator.add, operator.sub, operator.mul, least, greatest),
    lambda a, b: a // (abs(b) + 1),
    lambda a, b: a % (abs(b) + 2),
    lambda a, b: -a // 3 + b // -2,
    lambda a, b: round_up(a, 4) - divide_up(b, 2),
    lambda a, b: math.floor(a * 0.75) + math.ceil(b / 3),
    lambda a, b: a if a < b else b + 1,
    lambda a, b: a + 1 if a == b else a - b,
    lambda a, b: a // 2 if a % 2 == 0 else b,
    lambda a, b: a * 2 if a * b == 12 else a,
    lambda a, b: a if 2 * a * b == b * b + a * a else b,
    lambda a, b: b if a / 7 > 1.5 else a,
    lambda a, b: a + {3: 1}.get(b, 0) if a > 9 else a,
]


def program(seed, shape):
    draw, values = random.Random(seed), [*shape, 1, 2, 6]
    for _ in range(8):
        values.append(draw.choice(STEPS)(draw.choice(values), draw.choice(values[::-1][:6])))
    return values


def test_a_binding_is_what_the_program_computes_for_that_shape():
    draw, reused = random.Random(0), 0
    for seed in range(300):
        first, *others = ([draw.randrange(13) for _ in range(3)] for _ in range(30))
        with Scope() as scope:
            traced = program(seed, symbols_for(scope, first))
            binder = Binder(scope, extents.simplified(tuple(traced)))
        for shape in (first, *others):
            if binding := binder(shape):
                assert (
                    list(binding.values) == program(seed, shape) == list(binding.at(tuple(traced)))
                )
                reused += shape != first
            else:
                assert shape != first
    assert reused > 1000


@pytest.mark.parametrize(
    "function",
    [
        lambda n: math.floor(2 ** (n - 5)),
        lambda n: math.floor(greatest(2, 8.5 - n)),
        lambda n: abs((n - 5) ** 0.5),
        lambda n: 1 / (n - 3),
    ],
)
def test_a_type_or_an_error_that_depends_on_the_size_is_never_missed(function):
    with Scope() as scope:
        binder = Binder(scope, [function(*symbols_for(scope, (7,)))])
    assert binder([8])
    for n in range(2, 10):
        assert (binding := binder([n])) is None or binding.values == [function(n)]


@pytest.fixture
def scope():
    with Scope() as opened:
        yield opened


def test_equal_expressions_are_one_object_and_need_no_guard(scope):
    b, h, w = symbols_for(scope, (3, 10, 12))
    assert (h + 1) // 2 is (h - 1) // 2 + 1 is -(-h // 2)
    assert b * (h + 2) * (w + 2) * 8 // ((h + 2) * b) is 8 * w + 16
    assert h + -h % 4 is 4 * divide_up(h, 4)
    assert least(h, 2**63 - 1) is greatest(h, 1) is h
    assert not scope.guards


def test_an_equality_that_a_guard_holds_makes_later_expressions_equal(scope):
    (height,) = symbols_for(scope, (32,))
    half, quarter = height // 2, height // 2 // 2
    assert not same(4 * quarter, height)
    assert 2 * quarter == half and 2 * half == height
    assert same(4 * quarter, height) and same(height // 4, quarter)
    binder = Binder(scope, [quarter])
    assert binder([44]).values == [11] and binder([42]) is None


PINS = [int, float, str, hash, range, np.asarray, np.zeros, pickle.dumps, "{:d}".format, np.sqrt]


@pytest.mark.parametrize("use", [*PINS, lambda n: n.bit_length(), lambda n: [0] * n])
def test_a_use_that_cannot_be_recorded_pins(scope, use):
    (n,) = symbols_for(scope, (9,))
    assert repr(use(n)) == repr(use(9)) or use is pickle.dumps
    assert Binder(scope, [])([10]) is None


def test_it_passes_for_an_int_but_never_silently(scope):
    (n,) = symbols_for(scope, (9,))
    assert isinstance(n, int) and isinstance(1 / n, float) and type(copy.deepcopy(n)) is Extent
    with pytest.raises(TypeError):
        json.dumps(n)
    assert not scope.guards
    assert (np.ones(2, np.uint8) * n).dtype == np.uint8


def test_after_its_trace_it_is_a_number():
    with Scope() as scope:
        (n,) = symbols_for(scope, (9,))
    assert type(n + 1) is int and {9: "found"}[n] == "found" and not scope.guards


def test_a_choice_follows_the_size_class_and_not_the_first_shape():
    for first, served, refused in [(5, (3, 8), (9, 100)), (70, (9, 1000), (2, 8))]:
        with Scope() as scope:
            (n,) = symbols_for(scope, (first,))
            assert extents.is_less(n, 10) == (first <= 8)
        binder = Binder(scope, [])
        assert all(binder([n]) for n in served) and not any(binder([n]) for n in refused)


def test_a_deferred_function_branches_without_guards(scope):
    (n,) = symbols_for(scope, (9,))
    split = extents.deferred(lambda n: (n // 2, (1, 0.5)) if n % 2 else (0, (n, 1.5)))
    first, (second, share) = split(n)
    assert Binder(scope, [first + second, share])([4]).values == [4, 1.5]


def test_spans_pick_what_slices_do():
    ends = [None, -20, -3, -1, 0, 2, 20]
    for part in (slice(a, b, step) for a in ends for b in ends for step in (None, 2, -1, -3)):
        with Scope() as scope:
            binder = Binder(scope, Span.of(*symbols_for(scope, (7,)), part))
        for extent in (2, 3, 7, 24):
            assert list(range(extent)[Span(*binder([extent]).values).as_slice()]) == list(
                range(extent)[part]
            )
