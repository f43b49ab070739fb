"""Losses against PyTorch, and the targets that losses and metrics refuse."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nn.comparison import assert_close, normal

import lamina as lm
from lamina import nn

LOGITS, LABELS = 3 * normal(8, 3), np.arange(8) % 3
SHARES = torch.tensor(normal(8, 3, seed=1)).softmax(1).numpy()
WEIGHT = [0.5, 2.0, 1.0]


class Free(nn.Layer):
    """Its output is its parameter, so a step of SGD shows the gradient of the loss."""

    def __init__(self, value):
        self.value = value

    def forward(self, x):
        return self.get_parameter("output", self.value.shape, initializer=self.value)


def loss_and_gradient(loss, output, y):
    shift = Free(np.zeros_like(output))  # beside large outputs, the gradient would be rounded
    model = shift + nn.Identity() >> nn.Add()
    value = lm.Trainer(model, loss=loss, optimizer=lm.optim.SGD(1)).step(output, y)
    return value, -shift.state_dict()["output"]


def compare(ours, theirs, output, y):
    tensor = torch.tensor(output, requires_grad=True)
    expected = theirs(tensor, torch.tensor(y))
    expected.backward()
    assert_close(loss_and_gradient(ours, output, y), (expected.item(), tensor.grad.numpy()))
    assert ours(output, y) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (LABELS, {}),
        (LABELS, {"weight": WEIGHT}),
        (LABELS, {"ignore_index": 1}),
        (LABELS, {"label_smoothing": 0.2}),
        (
            np.where(LABELS, LABELS, -9),
            {"weight": WEIGHT, "ignore_index": -9, "label_smoothing": 0.2},
        ),
        (SHARES, {}),
        (SHARES, {"weight": WEIGHT, "label_smoothing": 0.2}),
    ],
)
def test_cross_entropy(y, options):
    theirs = options | ({"weight": torch.tensor(WEIGHT)} if "weight" in options else {})
    ours = partial(lm.losses.cross_entropy, **options)
    compare(ours, partial(F.cross_entropy, **theirs), LOGITS, y)


def test_cross_entropy_along_another_axis():
    ours = partial(lm.losses.cross_entropy, axis=1)
    compare(ours, F.cross_entropy, normal(2, 3, 4), LABELS.reshape(2, 4))


def test_cross_entropy_of_large_logits():
    compare(lm.losses.cross_entropy, F.cross_entropy, np.round(100 * LOGITS) / 2, LABELS)
    assert lm.losses.cross_entropy([[0, -np.inf, 0]], [0]) == pytest.approx(np.log(2))


def test_a_batch_that_is_all_ignored_has_no_loss():
    loss = partial(lm.losses.cross_entropy, ignore_index=1)
    assert_close(loss_and_gradient(loss, LOGITS, np.ones(8, int)), (0, 0 * LOGITS))


def test_mse():
    compare(lm.losses.mse, F.mse_loss, LOGITS, SHARES)
    assert lm.losses.mse(np.uint8([0]), np.uint8([200])) == 40000


def of_log_softmax(ours, theirs):
    return (
        lambda output, y: ours(lm.ops.log_softmax(output), y),
        lambda output, y: theirs(output.log_softmax(-1), y),
    )


SIGNS = np.sign(normal(8, 3, seed=2))
PAIRS = {
    "mse": (lm.losses.mse, F.mse_loss, SHARES),
    "l1": (lm.losses.l1, F.l1_loss, SHARES),
    "huber": (partial(lm.losses.huber, delta=0.5), partial(F.huber_loss, delta=0.5), SHARES),
    "cross-entropy": (lm.losses.cross_entropy, F.cross_entropy, LABELS),
    "soft cross-entropy": (lm.losses.cross_entropy, F.cross_entropy, SHARES),
    "binary": (lm.losses.binary_cross_entropy, F.binary_cross_entropy_with_logits, SHARES),
    "weighted binary": (
        partial(lm.losses.binary_cross_entropy, pos_weight=WEIGHT),
        partial(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(WEIGHT)),
        np.maximum(SIGNS, 0),
    ),
    "nll": (
        *of_log_softmax(
            partial(lm.losses.nll, weight=WEIGHT, ignore_index=0),
            partial(F.nll_loss, weight=torch.tensor(WEIGHT), ignore_index=0),
        ),
        LABELS,
    ),
    "kl": (
        *of_log_softmax(lm.losses.kl_divergence, partial(F.kl_div, reduction="batchmean")),
        np.float32(SHARES > 0.3) / (SHARES > 0.3).sum(1, np.float32, keepdims=True),
    ),
    "hinge": (lm.losses.hinge, lambda x, y: F.margin_ranking_loss(x, 0 * x, y, margin=1), SIGNS),
    "hinge of classes": (lm.losses.hinge, F.multi_margin_loss, LABELS),
    "cosine": (lm.losses.cosine, lambda x, y: F.cosine_embedding_loss(x, y, torch.ones(1)), SIGNS),
}


@pytest.mark.parametrize("name", PAIRS)
def test_twenty_steps_follow_pytorch(name):
    ours, theirs, y = PAIRS[name]
    model, tensor = Free(LOGITS), torch.tensor(LOGITS, requires_grad=True)
    trainer = lm.Trainer(model, loss=ours, optimizer=lm.optim.SGD(1))
    optimizer = torch.optim.SGD([tensor], 1)
    for _ in range(20):
        optimizer.zero_grad()
        (expected := theirs(tensor, torch.tensor(y))).backward()
        optimizer.step()
        assert trainer.step(LOGITS, y) == pytest.approx(expected.item(), rel=1e-4)
    assert_close(model.state_dict()["output"], tensor.detach().numpy(), 1e-4)


@pytest.mark.parametrize("name", [name for name in PAIRS if name not in ("nll", "kl")])
def test_masked_steps_of_a_sequence_may_hold_anything(name):
    ours, theirs, y = PAIRS[name]
    mask = np.arange(4) < np.array([[3], [1]])
    kept = mask.ravel()
    tensor = torch.tensor(LOGITS, requires_grad=True)
    (expected := theirs(tensor[kept], torch.tensor(y[kept]))).backward()
    output, y = LOGITS.copy(), np.float32(y).copy()
    output[~kept], y[~kept] = np.nan, np.nan
    output, y = output.reshape(2, 4, 3), y.reshape(2, 4, *y.shape[1:])
    assert ours(output, y, mask=np.uint8(mask)) == pytest.approx(expected.item(), rel=1e-5)

    model = Free(np.nan_to_num(output)).map(lambda free: free + 0 * output)
    lm.Trainer(model, loss=ours, optimizer=lm.optim.SGD(1)).step(output, (y, mask))
    gradient = np.nan_to_num(output) - model.state_dict()["layer.output"]
    assert_close(gradient.reshape(8, 3), tensor.grad.numpy())


def test_binary_cross_entropy_of_large_logits_and_of_a_sigmoid():
    loss = lm.losses.binary_cross_entropy
    compare(loss, F.binary_cross_entropy_with_logits, np.round(100 * LOGITS), SHARES)
    with pytest.raises(lm.LaminaError, match="without its last Sigmoid"):
        lm.Trainer(nn.Sigmoid(), loss=loss, optimizer=lm.optim.Adam()).step(LOGITS, SHARES)


@pytest.mark.parametrize(
    ("function", "output", "y", "options", "message"),
    [
        (lm.losses.mse, LOGITS[:, :1], LOGITS[:, 0], {}, r"\(8, 1\) but y has shape \(8,\)"),
        (lm.losses.mse, [LOGITS], LOGITS, {}, "compares one array with another"),
        (lm.losses.cross_entropy, LOGITS[:, :1], 0 * LABELS, {}, "fewer than two classes"),
        (lm.losses.cross_entropy, LOGITS, LOGITS, {}, r"not within \[0, 1\]"),
        (lm.losses.cross_entropy, LOGITS, LABELS, {"weight": [1, 2]}, "there are 3 classes"),
        (lm.losses.cross_entropy, LOGITS, LABELS, {"weight": [1, 2, -1]}, "0 or more"),
        (lm.losses.cross_entropy, LOGITS, LABELS, {"label_smoothing": 2}, "label_smoothing"),
        (lm.losses.cross_entropy, LOGITS, SHARES, {"ignore_index": 0}, "needs class indices"),
        (lm.metrics.accuracy, LOGITS, LABELS[:, None], {}, r"y has shape \(8, 1\)"),
        (lm.losses.binary_cross_entropy, LOGITS, SIGNS, {}, r"not within \[0, 1\]"),
        (lm.losses.binary_cross_entropy, LOGITS[:, :1], LABELS > 0, {}, "broadcasting"),
        (lm.losses.nll, LOGITS, LABELS, {}, "end the model with LogSoftmax"),
        (lm.losses.kl_divergence, SHARES, SHARES, {}, "end the model with LogSoftmax"),
        (lm.losses.hinge, LOGITS, SHARES, {}, "1 for yes"),
        (lm.losses.mse, LOGITS, (SHARES, LABELS), {}, "the mask must hold 0 and 1"),
        (lm.losses.mse, LOGITS, SHARES, {"mask": [True] * 3}, "covers the first axes"),
        (lm.metrics.f1, LOGITS, LABELS, {"average": "mean"}, "average must be"),
        (lm.metrics.f1, LOGITS, LABELS, {"average": "binary"}, "needs two classes"),
        (lm.metrics.auc, LOGITS[:, 0], LABELS, {}, "y must hold 0 and 1"),
        (lm.metrics.accuracy, LOGITS, LABELS + 1, {}, "label 3"),
    ],
)
def test_bad_targets(function, output, y, options, message):
    with pytest.raises(lm.LaminaError, match=message):
        function(output, y, **options)


@pytest.mark.parametrize(
    "end",
    [nn.Softmax(), nn.Softmax() >> nn.Identity(), nn.Softmax() + nn.ReLU() >> nn.Select(0)],
)
def test_cross_entropy_refuses_a_softmax(end):
    trainer = lm.Trainer(
        nn.Linear(3) >> end, loss=lm.losses.cross_entropy, optimizer=lm.optim.Adam()
    )
    with pytest.raises(lm.LaminaError, match="without its last Softmax"):
        trainer.step(LOGITS, LABELS)


def test_a_loss_must_be_a_scalar():
    with pytest.raises(
        lm.LaminaError, match=r"the loss: expected a scalar, but got shape \(8, 3\)"
    ):
        loss_and_gradient(lambda output, y: output - y, LOGITS, SHARES)
