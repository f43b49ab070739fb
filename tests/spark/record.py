"""Saves stages that hold pickles, with what they computed, for `test_released.py`.

Run it for a release as `python - tests/spark/fixtures/VERSION < tests/spark/record.py`. Read from
standard input, its code is pickled by value, as a notebook's is, and names no file.
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import lamina as lm
from lamina import nn
from lamina.spark import Estimator, Model
from tests.spark.sessions import session

RANDOM = np.random.default_rng(0)
ROWS, STEPS, IMAGES = (
    RANDOM.standard_normal(shape, np.float32) for shape in [(6, 4), (6, 5, 4), (6, 2, 6, 6)]
)
ONNX = """<ir_version: 10, opset_import: ["" : 18]>
    net (float[batch, 2, 6, 6] x) => (float[batch, 3] y)
    <float[2, 2, 1, 1] kernel = {1, -1, 0.5, 2}, float[2] gain = {1, 2}, float[2] shift = {0, 1},
     float[2] mean = {0.5, 0}, float[2] variance = {1, 4}, float[4] scales = {1, 1, 2, 2},
     float[2, 3] weight = {1, -1, 0.5, -1, 1, 0.25}, float[3] bias = {0, 1, 2},
     float root = {1.4142135}, float one = {1}, float half = {0.5}, int64[1] first = {0},
     int64[1] rest = {-1}, int64[1] six = {6}> {
        a = Conv(x, kernel)
        b = BatchNormalization(a, gain, shift, mean, variance)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
        d = Resize <mode = "nearest"> (c, , scales)
        scaled = Div(d, root)
        error = Erf(scaled)
        gate = Add(error, one)
        gated = Mul(d, gate)
        e = Mul(gated, half)
        f = GlobalAveragePool(e)
        shape = Shape(x)
        rows = Gather(shape, first)
        flat = Concat <axis = 0> (rows, rest)
        g = Reshape(f, flat)
        wide = Cast <to = 11> (g)
        h = Cast <to = 1> (wide)
        is_few = LessOrEqual(rows, six)
        i = If (is_few) <then_branch = few () => (float[batch, 2] t) { t = Tanh(h) },
                         else_branch = many () => (float[batch, 2] u) { u = Relu(h) }>
        y = Gemm(i, weight, bias)
    }"""


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 4, batch_first=True)
        self.block = torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
        self.register_buffer("offset", torch.arange(4.0))

    def forward(self, x):
        y = self.block(self.lstm(x)[0] + self.offset).clone()
        y[:, 0] *= 2
        return y.reshape(x.shape[0], -1)[:, : x.shape[1]] * torch.tensor(0.5)


class Gated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.parts = [nn.Linear(4), nn.BatchNorm()]

    def forward(self, x):
        gain = self.get_parameter("gain", x.shape[-1], initializer=1.0, regularizer=lm.L1L2(0, 0.1))
        return gain * x * lm.ops.sigmoid(self.parts[1](self.parts[0](x)))


class Leaky(nn.Cell):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3)

    def initial_state(self, batch):
        return np.zeros((batch, 3), np.float32)

    def forward(self, pair):
        h = 0.5 * pair[1] + np.tanh(self.mix(np.concatenate(pair, axis=1)))
        return h, h


class Halving(lm.schedules.Schedule):
    def rate(self, step):
        return 0.05 * 0.5**step


class Heavy(lm.optim.Optimizer):
    def init(self, param):
        return np.zeros_like(param)

    def update(self, param, grad, state, lr, step):
        state = 0.9 * state + grad
        return param - lr * state, state


def quartic(output, y):
    return np.mean((output - y) ** 4)


def stages():
    """Each stage, and its input."""
    layers = torch.nn
    vision = layers.Sequential(
        *[layers.Conv2d(2, 3, 3), layers.BatchNorm2d(3), layers.ReLU(), layers.MaxPool2d(2)],
        *[layers.Upsample(scale_factor=2), layers.Flatten(), layers.Dropout(0.1)],
        layers.Linear(48, 2),
    )
    wired = nn.Conv2d(2, 3) >> nn.BatchNorm() >> nn.GELU() >> nn.MaxPool(2) >> nn.AvgPool(None)
    wired = (wired >> nn.Flatten() >> nn.Linear(3) >> nn.Softmax()).map(lambda y: y[:, :2] ** 2)
    recurrent = nn.RNN(nn.GRUCell(4)) >> nn.Select(0) >> nn.MultiHeadAttention(2)
    host = nn.NumpyLayer(np.sin, lambda x, dy: dy * np.cos(x))
    scale = 3.0
    for name, (model, x) in {
        "torch-vision": (lm.from_torch(vision, torch.tensor(IMAGES)), IMAGES),
        "torch-encoder": (lm.from_torch(Encoder(), torch.tensor(STEPS)), STEPS),
        "onnx": (lm.load_onnx(onnx.parser.parse_model(ONNX)), IMAGES),
        "layer": (Gated().build(ROWS).freeze("parts.0.bias"), ROWS),
        "cell": ((nn.RNN(Leaky()) >> nn.Select(1)).build(STEPS), STEPS),
        "map": (nn.Linear(2).map(lambda y: scale * np.tanh(y)).build(ROWS), ROWS),
        "graph": (nn.GraphLayer(lm.trace(wired, IMAGES)), IMAGES),
        "graph-recurrent": (nn.GraphLayer(lm.trace(recurrent, STEPS)), STEPS),
        "numpy": ((nn.Linear(2) >> host).build(ROWS), ROWS),
        "pending": (nn.Linear(2).load_state_dict(nn.Linear(2).build(ROWS).state_dict()), ROWS),
    }.items():
        yield name, Model(model=model, inputShape=x.shape[1:]), x
    for name, optimizer in {
        "estimator": Heavy(lm.schedules.WarmUp(Halving(), 2)),
        "estimator-adam": lm.optim.AdamW(lambda step: 0.01 / (1 + step)),
    }.items():
        model = nn.Linear(2).build(ROWS)
        yield name, Estimator(model=model, loss=quartic, optimizer=optimizer), ROWS


def record(stage, x, folder):
    stage.save(folder)
    for litter in [*folder.rglob(".*.crc"), *folder.rglob("_SUCCESS")]:
        litter.unlink()
    shutil.move(next(folder.glob("metadata/part-*")), folder / "metadata/part-00000.txt")
    model = copy.deepcopy(stage.getModel())
    before = model(x)
    options = {"loss": lm.losses.mse, "optimizer": lm.optim.SGD(0.02)}
    if isinstance(stage, Estimator):
        options = {"loss": stage.getLoss(), "optimizer": stage.getOptimizer()}
    trainer = lm.Trainer(model, **options)
    for _ in range(3):
        trainer.step(x, np.ones_like(before))
    np.savez(folder / "recorded.npz", x=x, before=before, after=model(x))


lm.seed(0)
torch.manual_seed(0)
with tempfile.TemporaryDirectory() as warehouse, session("local[1]", warehouse):
    for name, stage, x in [*stages()]:
        record(stage, x, Path(sys.argv[1]).absolute() / name)
