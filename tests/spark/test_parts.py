"""What needs no Java: Params, reading and spilling Arrow, and the link to the driver."""

import dataclasses
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch

import lamina as lm
from lamina import nn
from lamina.spark import Estimator, link, scoring
from lamina.spark.columns import Field
from lamina.spark.group import Group
from lamina.spark.shards import Shard


def field(shape=None):
    return Field("x", np.dtype(np.float32), shape, "inputShape")


def read(rows, shape=None):
    return field(shape).read(pa.array(rows))


@pytest.mark.parametrize(
    "params",
    [
        {"batchSize": 0},
        {"epochs": 1.5},
        {"inputShape": [3, -1]},
        {"inputShape": 3},
        {"optimizer": "adam"},
        {"task": "ranking"},
        {"handleInvalid": "ignore"},
        {"featureNames": "age"},
        {"batch_size": 3},
    ],
    ids=str,
)
def test_a_bad_param_is_named(params):
    with pytest.raises(lm.LaminaError, match=next(iter(params))):
        Estimator(**params)


@pytest.mark.parametrize(
    ("rows", "shape", "message"),
    [
        ([[1.0, None]], None, "null"),
        ([[[1.0], None]], None, "null"),
        ([[1.0, float("nan")]], None, "holds nan"),
        ([[1e300]], None, "1e.300, which is no finite float32"),
        ([[1.0], [1.0, 2.0]], None, r"rows of 1 and 2 numbers.*inputShape=\[-1\]"),
        ([[1.0] * 5], (2, 2), "a row of 5 numbers"),
        ([[1.0] * 5], (-1, 2), "a row of 5 numbers"),
        ([[[1.0], [1.0, 2.0]]], None, "inner arrays of 1 and 2"),
        ([[[1.0] * 3] * 2], (-1, 2), r"steps of shape \(3,\)"),
    ],
)
def test_bad_rows(rows, shape, message):
    with pytest.raises(lm.LaminaError, match=f"column 'x'.*{message}"):
        read(rows, shape)


def test_nested_arrays_bring_their_shape():
    x = np.arange(24.0).reshape(4, 2, 3)
    np.testing.assert_array_equal(read(x.tolist()).take(np.array([3, 0])), x[[3, 0]])


def test_sequences_are_padded_with_zeros():
    x, lengths = read([[[1, 2]], [], [[3, 4], [5, 6]]], (-1, 2)).take(np.array([2, 1, 0]))
    assert x.tolist() == [[[3, 4], [5, 6]], [[0, 0], [0, 0]], [[1, 2], [0, 0]]]
    assert lengths.tolist() == [2, 0, 1]


def test_a_shard_is_not_held_in_memory(tmp_path):
    def batches():
        for number in range(64):
            values = pa.array(np.full(1 << 18, number, np.float32))
            rows = pa.ListArray.from_arrays(np.arange(0, 1 + (1 << 18), 1 << 12), values)
            yield pa.record_batch({"x": rows, "id": np.arange(64) - 64 * number})

    task = SimpleNamespace(
        partitionId=lambda: 0, getTaskInfos=lambda: [SimpleNamespace(address="")]
    )
    tracemalloc.start()
    try:
        shard = Shard(batches(), [field()], Group(task, is_local=True), tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20  # of 64 MB
    assert shard.columns[0].take(shard.order[[0, -1]]).mean(1).tolist() == [63, 0]


def test_the_driver_hears_only_holders_of_the_link():
    heard = []
    with link.listening("127.0.0.1", "127.0.0.1", lambda *message: heard.append(message)) as way:
        dataclasses.replace(way, token="another").send("step", b"1")
        way.send("step", b"2")
    assert heard == [("step", b"2")] and way.failure is None


def test_a_message_that_fails_stops_no_later_one():
    heard = []

    def receive(kind, body):
        if body == b"lost":
            raise BrokenPipeError
        heard.append(kind)

    with link.listening("127.0.0.1", "127.0.0.1", receive) as way:
        for kind in ("step", "checkpoint"):
            way.send(kind, b"lost")
            way.send("checkpoint", b"")
            way.send("step", b"")
    assert heard == ["checkpoint", "step"] * 2 and way.failure


def test_a_driver_that_never_answers_takes_a_small_share_of_the_time(monkeypatch):
    way, now, tried = link.Link("127.0.0.1", 0, ""), [0.0], []

    def time_out(kind, body):
        tried.append(kind)
        now[0] += link.TIMEOUT_SECONDS
        raise TimeoutError

    monkeypatch.setattr(link, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(way, "_post", time_out)
    for _ in range(3600):
        now[0] += 1
        way.send("step", b"")
        way.send("checkpoint", b"")
    assert tried[:2] == ["step", "checkpoint"] and tried.count("checkpoint") > 2
    assert now[0] < 1.3 * 3600


def test_workers_meet_over_libuv_where_gloo_has_no_tcp():
    gloo = mock.Mock(**{"transport_tcp_available.return_value": False, "transport.tcp": None})
    task = SimpleNamespace(
        partitionId=lambda: 0, getTaskInfos=lambda: [SimpleNamespace(address="")] * 2
    )
    with mock.patch("xoscar.collective.xoscar_pygloo", gloo):
        Group(task, is_local=True)
    gloo.transport.uv.attr.assert_called_once_with("127.0.0.1")
    device = gloo.transport.uv.CreateDevice.return_value
    gloo.rendezvous.Context().connectFullMesh.assert_called_once_with(mock.ANY, device)


@pytest.mark.parametrize("seed", range(10))
def test_a_row_is_invalid_if_reading_it_alone_fails(seed):
    random, shape = np.random.default_rng(seed), [None, (2, 2), (-1, 2)][seed % 3]

    def drawn(depth):
        if random.random() < 0.04:
            return None
        if depth == 0:
            return float(random.choice([1, np.nan, np.inf, 1e300], p=[0.94, 0.02, 0.02, 0.02]))
        return [drawn(depth - 1) for _ in range(random.choice([2, 2, 0, 3]) if depth == 2 else 2)]

    def fails(row):
        try:
            field(shape).read(row)
        except lm.LaminaError:
            return True
        return False

    array = pa.array([drawn(2) for _ in range(60)])[7:]
    expected = [fails(array[at : at + 1]) for at in range(len(array))]
    assert field(shape).invalid(array).tolist() == expected and len(set(expected)) == 2


@pytest.mark.parametrize(
    ("task", "width", "squashing"),
    [("classification", 1, nn.Sigmoid), ("auto", 3, nn.Softmax), ("multilabel", 3, nn.Sigmoid)],
)
def test_probabilities_are_not_squashed_twice(task, width, squashing):
    x = np.random.default_rng(0).standard_normal((9, width), np.float32)
    logits = torch.tensor(np.hstack([0 * x, x]) if width == 1 else x)
    expected = logits.sigmoid() if task == "multilabel" else logits.softmax(1)
    options = scoring.Options(4, task, with_probability=True, passes_invalid=False)
    for model in (nn.Identity(), squashing(), squashing().map(np.log)):
        found = scoring.score(model, [field()], [pa.array(x.tolist())], options)
        np.testing.assert_allclose(found.field("probability").tolist(), expected, atol=1e-6)
        if task != "multilabel":
            assert found.field("prediction").tolist() == expected.argmax(1).tolist()
