"""Dynamic axes: a file is right at each size that it takes, and takes those that the model does."""

import itertools
import math
from math import sqrt

import numpy as np
import onnx
import pytest
import torch

import lamina as lm
from lamina import nn

from .test_traced import traced

PLANE = {"input": {0: "batch", 2: "height", 3: "width"}}
TABLE = np.sin(np.arange(512))
LENGTHS = [*range(1, 12), 31, 50, 51, 64, 511, 512, 513, 600]


def test_the_last_steps_of_a_longer_sequence(exported, normal):
    file = exported(traced(lambda x: x[:, -512:].mean(axis=1)), normal(1, 20, 3))
    file.check(normal(1, 600, 3), normal(3, 512, 3), normal(2, 1, 3))
    assert "If" not in file.operators


class UNet(nn.Layer):
    def __init__(self, upsample):
        super().__init__()
        self.down = [nn.Conv2d(2, 3, padding=1) >> nn.ReLU() for _ in range(3)]
        self.up = [upsample() for _ in range(2)]
        self.merge = [nn.Conv2d(2, 3, padding="same") for _ in range(2)]
        self.pool = nn.MaxPool(2)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(x := down(x))
            x = self.pool(x)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(np.concatenate([up(x), skips.pop()], 1))
        return x


@pytest.mark.parametrize(
    "upsample",
    [
        lambda: nn.ConvTranspose2d(2, 2, stride=2),
        lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
)
def test_a_u_net_takes_sides_that_divide_by_four(upsample, exported, normal):
    file = exported(UNet(upsample), normal(1, 1, 16, 16), dynamic_axes=PLANE)
    assert file.outputs == {"output": ["batch", 2, "height", "width"]}
    assert "If" not in file.operators
    file.check(normal(2, 1, 4, 36), normal(1, 1, 40, 8))
    file.check_agrees(*(normal(1, 1, *sides) for sides in [(18, 16), (16, 17), (2, 4), (7, 7)]))
    file.check_import(normal(2, 1, 12, 20))


def shortened(x):
    assert x.shape[1] % 3 == 0 or x.shape[1] < 5
    return x[:, : x.shape[1] // 3].sum(1)


FOLLOWED = {
    "a short slice": lambda x: x[:, :20].mean(1),
    "empty slices": lambda x: x[:, 2:].sum(1) + x[:, -3::-2].sum(1) + x[:, 5:1:-1].sum(1),
    "an index": lambda x: x[:, 4] - x[:, -7],
    "floor division": lambda x: x * ((5 - x.shape[1]) // 3) + (7 - x.shape[1]) % 4,
    "a varying divisor": lambda x: x * (100 // x.shape[1]) + x.shape[1] % (x.shape[0] + 1),
    "rounding": lambda x: x * round(x.shape[1] / 2) + math.ceil(x.shape[1] * -0.3),
    "int and float": lambda x: x[:, : int(x.shape[1] * 0.7) + 1].astype(float) / float(len(x)),
    "math": lambda x: x * sqrt(x.shape[1]) + math.log(x.shape[1]) * np.exp(-x.shape[1]),
    "min and max": lambda x: x[:, : min(x.shape[1], 9)] * max(x.shape),
    "a product": lambda x: x.reshape(int(np.prod(x.shape))),
    "an array": lambda x: x[..., None] * (np.arange(2) / x.shape[1] + np.array(x.shape)),
    "a range": lambda x: x + np.sin(np.arange(0, x.shape[1] / 4, 0.25)) + np.eye(*x.shape, 1),
    "float64 arrays": lambda x: (
        x + (np.arange(x.shape[1]) * 0.29).astype(int) + np.cos(np.arange(x.shape[1]) * 1e4 / 3)
    ),
    "a cast array": lambda x: x * np.arange(x.shape[1]).astype(float),
    "a float64 range": lambda x: x * np.floor(np.arange(0.1, x.shape[1], 1.0) * 10 - 1),
    "NumPy's types": lambda x: (x / np.sqrt(np.float32(x.shape[1]))).astype(np.float32),
    "a tiled array": lambda x: np.concatenate([np.tile(TABLE[:2], (len(x), 1)), x], 1),
    "a table": lambda x: x + TABLE[: x.shape[1]] * TABLE[np.arange(x.shape[1]) // 2],
    "an assertion": shortened,
    "a branch": lambda x: np.tanh(x) if x.shape[1] > 50 else x * 2,
    "a branch on 1": lambda x: np.tanh(x) if len(x) == 1 else x,
    "a branch on one extent": lambda x: x + (x.shape[1] == 512),
    "a branch on a remainder": lambda x: x[:, 1:] if x.shape[1] % 2 else -x,
    "a branch on a float": lambda x: x * (2 if 1 / x.shape[1] < 0.01 else 3),
    "a branch on both axes": lambda x: x.T if x.shape[0] >= x.shape[1] else x,
    "a scalar": lambda x: x[:, 3].sum(),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_at_every_size(name, exported, normal):
    file = exported(traced(FOLLOWED[name]), normal(1, 9), dynamic_axes={"input": {0: "n", 1: "t"}})
    file.check_agrees(*(normal(*shape) for shape in itertools.product((1, 3), LENGTHS)))
    file.check_import(normal(2, 12))
    assert np.__name__ == "numpy" and sqrt is math.sqrt and not {"len", "int"} & globals().keys()


class Masked(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mask = np.tri(16, dtype=bool)

    def forward(self, x):
        time = x.shape[1]
        return np.where(self.mask[:time, :time], x @ x.mT, 0)


def test_an_attribute_that_is_cut_to_size(exported, normal):
    model = Masked()
    mask, file = model.mask, exported(model, normal(1, 5, 2))
    file.check_agrees(*(normal(2, time, 2) for time in (1, 7, 16, 17)))
    assert model.mask is mask


def test_a_change_through_a_view_is_noticed(exported, normal):
    def shifted(x):
        offsets = np.zeros(x.shape)
        tail = offsets[:, 1:]
        tail += 1
        return x + offsets

    with pytest.raises(lm.errors.ConversionError, match="computes something else"):
        exported(traced(shifted), np.zeros((2, 6)))


def assigned_mask(x):
    mask = np.zeros(x.shape)
    mask[:, 1:] = 1
    return x * mask


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: sum(x[:, step] for step in range(x.shape[1])), "plain number for the axis"),
        (lambda x: x + np.hanning(x.shape[1]), "plain number for the axis"),
        (lambda x: x * {6: 1}.get(x.shape[1], 2), "plain number for the axis"),
        (lambda x: x.sum(1) if x.shape[1] > 50 else x, "changes the results"),
        (assigned_mask, "cannot be changed"),
    ],
)
def test_what_cannot_follow_an_axis_is_refused_until_it_is_fixed(
    function, message, exported, normal
):
    pattern = rf"Map.*{message}.*'time' out of dynamic_axes \(.*test_sizes.py, line \d+\)"
    with pytest.raises(lm.errors.ConversionError, match=pattern):
        exported(traced(function), normal(2, 6))
    exported(traced(function), normal(2, 6), dynamic_axes={}).check(normal(2, 6))


def test_sizes_that_no_trace_covers_fail_in_the_runtime(exported, normal):
    file = exported(
        traced(lambda x: -x if x.shape[0] * 3 == 1000 + x.shape[1] else x), normal(2, 6)
    )
    file.check(normal(400, 199))
    with pytest.raises(Exception, match="does not take these extents of batch, time"):
        file(normal(400, 200))


def test_a_squeezed_result_keeps_its_dynamic_axis(exported, normal):
    file = exported(nn.Linear(1).map(np.squeeze), normal(1, 3))
    file.check(normal(4, 3))
    np.testing.assert_allclose(file(x := normal(1, 3))[0], [file.model(x)], rtol=1e-5, strict=True)
    assert "If" not in file.operators


def test_axes_of_one_name_must_be_equal(exported, normal):
    model = traced(lambda pair: (pair[0] + pair[1]).mean(0))
    file = exported(model, [normal(4, 1), normal(4, 1)])
    with pytest.raises(Exception, match="does not take these extents"):
        file([normal(1, 1), normal(3, 1)])


def test_an_empty_batch_passes_but_an_empty_mean_does_not(exported, normal):
    file = exported(nn.Linear(2).map(lambda x: x.mean(1)), normal(1, 5, 3))
    assert file(normal(0, 5, 3))[0].shape == (0, 2)
    with pytest.raises(Exception, match="does not take these extents"):
        file(normal(2, 0, 3))


def test_a_file_without_guards_has_no_check_and_computes_each_size_once(exported, normal):
    file = exported(traced(lambda x: [x * k / x.shape[1] ** 0.5 for k in (2, 3)]), normal(1, 5))
    assert file.operators.count("Shape") == file.operators.count("Pow") == 1


class Pyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Conv2d(1, 2, 3, stride=2, padding=1)

    def forward(self, x):
        y = torch.nn.functional.interpolate(self.down(x), size=x.shape[2:], mode="bilinear")
        return (x + y).flatten(2)[..., -40:] * x.shape[3] ** -0.5


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("route", ["torch", "onnx"])
def test_an_import_matches_its_original(route, exported, normal, tmp_path):
    torch.manual_seed(0)
    module, x = Pyramid(), normal(2, 1, 9, 12)
    if route == "torch":
        model = lm.from_torch(module, x)
    else:
        options = {"input_names": ["input"], "dynamic_axes": PLANE, "dynamo": False}
        torch.onnx.export(module, torch.from_numpy(x), tmp_path / "original.onnx", **options)
        model = lm.load_onnx(tmp_path / "original.onnx")
    file = exported(model, x, dynamic_axes=PLANE)
    for shape in [(1, 1, 7, 8), (3, 1, 30, 5), (2, 1, 16, 16)]:
        expected = module(torch.from_numpy(x := normal(*shape))).detach()
        np.testing.assert_allclose(file(x)[0], expected, atol=1e-5)


def test_a_shape_that_depends_on_values_is_refused(tmp_path, normal):
    header = '<ir_version: 9, opset_import: ["": 20]> g (float[n] x, int64[1] k) => (float[m] y)'
    onnx.save(onnx.parser.parse_model(header + "{ y = Tile(x, k) }"), tmp_path / "tile.onnx")
    model = lm.load_onnx(tmp_path / "tile.onnx")
    with pytest.raises(lm.errors.ConversionError, match="depends on the values"):
        lm.export_onnx(model, tmp_path / "out.onnx", normal(3), np.array([2]))


class Growing(nn.Layer):
    def __init__(self):
        self.room, self.table = 100, TABLE[:100]

    def forward(self, x):
        if self.room < len(TABLE) and x.shape[1] > self.room:
            self.room, self.table = len(TABLE), TABLE.copy()
        return x + self.table[: x.shape[1]]


def test_a_table_that_the_model_replaces_stays_in_step_with_its_size(exported, normal):
    file = exported(model := Growing(), normal(2, 3), dynamic_axes={"input": {1: "time"}})
    assert type(model.table) is np.ndarray and len(model.table) == model.room
    file.check(*(normal(2, length) for length in (3, 100, 101, 512)))


def test_no_traced_tensor_gets_into_a_cache(exported, normal):
    tables = {}

    def forward(x):
        if (length := x.shape[1]) not in tables:
            tables[length] = np.arange(length, dtype=np.float32)
        return x + tables[length]

    with pytest.raises(lm.errors.ConversionError, match="plain number"):
        exported(traced(forward), normal(2, 3), dynamic_axes={"input": {1: "time"}})
    assert {type(table) for table in tables.values()} == {np.ndarray}


def test_evenly_spaced_numbers(exported, normal):
    def forward(x):
        length = x.shape[1]
        x = x @ np.identity(length) + np.linspace(0, 1, length, endpoint=False)
        return x + np.linspace(-3, length, length) + np.linspace(-7, 9.5, length, dtype=int)

    file = exported(traced(forward), normal(2, 3), dynamic_axes={"input": {1: "time"}})
    file.check(*(normal(2, length) for length in LENGTHS))
