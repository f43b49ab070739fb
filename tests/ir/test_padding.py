"""Tokens that no result depends on are not computed, and no result shows it."""

import numpy as np
import pytest
import torch

import lamina as lm
from lamina import backends, nn
from lamina.backends.cpu.execute.plan import Plan
from lamina.ir.primitives.indexing import Compact
from tests.planning import plans_made

WIDTH, CLASSES = 16, 5


class Encoder(nn.Layer):
    """Two blocks on `(x, real)`, whose result `head` reads."""

    def __init__(self, head, causal=False, dropout=0.0):
        self.head, self.dropout = head, nn.Dropout(dropout)
        self.attention = [nn.MultiHeadAttention(2, causal=causal, dropout=dropout) for _ in "ab"]
        self.mlp = [nn.Linear(24) >> nn.GELU() >> nn.Linear(WIDTH) for _ in "ab"]
        self.norm, self.out = [nn.LayerNorm() for _ in "ab"], nn.Linear(CLASSES)

    def forward(self, given):
        x, real = given
        x = x + self.get_parameter("positions", (64, WIDTH))[: x.shape[1]]
        for attention, mlp, norm in zip(self.attention, self.mlp, self.norm, strict=True):
            x = norm(x + attention(query=x, key_padding_mask=real == 0))
            x = x + self.dropout(mlp(x))
        return self.head(self.out(x), real)


HEADS = {
    "first": lambda y, real: y[:, 0],
    "first and last": lambda y, real: y[:, 0] + y[:, -1],
    "mean": lambda y, real: (y * real[..., None]).sum(1) / (real.sum(1, keepdims=True) + 1),
    "maximum": lambda y, real: np.where(real[..., None] > 0, y, -9.0).max(1),
    "flat": lambda y, real: np.where(real.reshape(-1, 1) == 0, 0, y.reshape(-1, CLASSES)),
    "time first": lambda y, real: y.swapaxes(0, 1).reshape(-1, CLASSES) * real.T.reshape(-1, 1),
    "picked": lambda y, real: y.reshape(-1, CLASSES)[real.sum(1)],
}
SHAPES = [(3, 7), (5, 5), (2, 33), (1, 9), (4, 2), (2, 1), (7, 13)]


def batch(random, shape):
    """Padded on the right, on the left, in between, or wholly."""
    real = (random.random(shape) < random.random((shape[0], 1)) * 1.2).astype(np.int64)
    real[::2] = np.sort(real[::2])[:, :: random.choice([-1, 1])]
    real[0, 0] = 0  # so that "picked" stays within range
    return random.standard_normal((*shape, WIDTH), np.float32), real


def assert_close(found, expected):
    for a, b in zip(lm.tables.leaves(found), lm.tables.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * max(np.abs(b).max(), 1))


@pytest.fixture
def computed(monkeypatch):
    """The numbers of tokens that the calls so far have packed."""
    counts, bound = [], Plan.bound

    def recording(plan, binding):
        calls = [entry.action for entry in plan.entries if entry.description == "pick tokens"]
        counts.extend(binding.at(call.operands[2].value) for call in calls)
        return bound(plan, binding)

    monkeypatch.setattr(Plan, "bound", recording)
    return counts


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_results_and_gradients_are_those_of_the_dense_graph(head, causal, computed):
    model, random = Encoder(HEADS[head], causal, 0.25), np.random.default_rng(0)
    for shape in SHAPES:
        x = batch(random, shape)
        y = model(x)
        assert_close(y, model(x, backend="numpy"))
        cotangent, runs = random.standard_normal(y.shape, np.float32), []
        for backend in ("cpu", "numpy"):
            lm.seed(1)
            runs.append(lm.forward_backward(model, x, cotangent, backend=backend))
        assert_close(*runs)
    assert computed


def test_only_live_tokens_are_computed_and_one_plan_serves_all_counts(computed):
    model, random = Encoder(HEADS["mean"]), np.random.default_rng(0)
    with plans_made() as made:
        for shape in [(3, 7), (5, 5), (2, 33), (3, 7)]:
            x, real = batch(random, shape)
            model((x, real))
            assert computed[-1] == real.sum()
    assert len(made) == 2  # the model's, and the one that counts


def test_work_on_the_mask_itself_asks_for_no_tokens(computed):
    def head(y, real):  # as Hugging Face's models read their masks
        flags = (real != 0).ravel()[lm.ops.arange(real.size)]
        return HEADS["mean"](y, real) + flags.sum()

    x, real = batch(np.random.default_rng(0), (3, 7))
    Encoder(head)((x, real))
    assert computed == [real.sum()]


def test_after_the_last_attention_a_classifier_computes_one_token_a_sample(computed):
    x, real = batch(np.random.default_rng(0), (6, 20))
    Encoder(HEADS["first"])((x, real))
    assert sorted(computed) == [6, (real | (np.arange(20) == 0)).sum()]


def test_a_tensor_without_elements_is_not_packed():
    def head(y, real):
        nothing = y[..., :0].reshape(*y.shape[:2], 0, 1)[..., 0]
        return np.concatenate([y, nothing], 2)[:, 0]

    model, x = Encoder(head), batch(np.random.default_rng(0), (3, 7))
    assert_close(model(x), model(x, backend="numpy"))


def test_padded_positions_that_are_returned_keep_their_values(computed):
    model, x = Encoder(lambda y, real: y), batch(np.random.default_rng(0), (3, 7))
    assert_close(model(x), model(x, backend="numpy"))
    assert not computed


def test_a_float_mask_keeps_its_gradient():
    model, (x, real) = Encoder(HEADS["mean"]), batch(np.random.default_rng(0), (3, 7))
    given, cotangent = (x, real.astype(np.float32)), np.ones((3, CLASSES), np.float32)
    found, expected = (
        lm.forward_backward(model, given, cotangent, backend=b) for b in ("cpu", "numpy")
    )
    assert_close(found, expected)


def test_a_masked_loss_trains_on_its_tokens_alone(computed):
    x, real = batch(np.random.default_rng(0), (4, 9))
    labels, losses = np.random.default_rng(1).integers(0, CLASSES, real.shape), []
    for passes in (backends.BEFORE_AUTODIFF, backends.BEFORE_AUTODIFF[:-1]):
        lm.seed(0)
        trainer = lm.Trainer(
            Encoder(lambda y, _: y), loss=lm.losses.cross_entropy, optimizer=lm.optim.SGD(0.5)
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backends, "BEFORE_AUTODIFF", passes)
            losses.append([trainer.step((x, real), (labels, real > 0)) for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert computed == [real.sum()]


class Filled(torch.nn.Module):
    """Hides keys with a finite number, so a sample without any averages all its values."""

    def __init__(self, causal):
        super().__init__()
        self.causal, self.linears = (
            causal,
            torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)),
        )

    def forward(self, x, real):
        hidden = real[:, None, None] == 0
        if self.causal:
            positions = torch.arange(x.shape[1])
            hidden = hidden | (positions > positions[:, None])
        for linear in self.linears[:2]:
            heads = linear(x).unflatten(2, (2, -1)).transpose(1, 2)
            weights = (heads @ heads.mT).masked_fill(hidden, -1e30).softmax(-1)
            x = x + (weights @ heads).transpose(1, 2).flatten(2)
        return self.linears[2](x)[:, 0]


class Standard(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 24, 0, batch_first=True)

    def forward(self, x, real):
        y = self.layer(x, src_key_padding_mask=real == 0)
        return y.masked_fill(real[..., None] == 0, 0).sum(1)


@pytest.mark.parametrize("make", [lambda: Filled(False), lambda: Filled(True), Standard])
def test_imports_agree_with_pytorch(make, computed):
    module, random = make(), np.random.default_rng(0)
    model = lm.from_torch(module, *map(torch.from_numpy, batch(random, (3, 7))))
    for shape in [(3, 7), (5, 5), (2, 33), (7, 13)]:
        x, real = batch(random, shape)
        real[1] = 0
        assert_close(model(x, real), module(*map(torch.from_numpy, (x, real))).detach().numpy())
    assert computed


class Barred(nn.Layer):
    """A constant bias of -inf can leave a query no keys but those that a finite number hides."""

    def __init__(self, allowed):
        self.allowed, self.linears = allowed, [nn.Linear(WIDTH) for _ in "qkv"]

    def forward(self, given):
        x, real = given
        query, key, value = (linear(x)[:, None] for linear in self.linears)
        bias = np.where(self.allowed(lm.ops.arange(x.shape[1])), 0, -np.inf).astype(np.float32)
        scores = np.where(real[:, None, None] == 0, -1e30, query @ key.swapaxes(2, 3) + bias)
        return (lm.ops.softmax(scores, -1) @ value)[:, 0, 0]


@pytest.mark.parametrize("allowed", [lambda n: n < 2, lambda n: (n + n[:, None]) % 3 == 0])
def test_a_constant_bias_may_hide_keys_too(allowed, computed):
    model, x = Barred(allowed), batch(np.random.default_rng(0), (3, 5))[0]
    given = x, np.array([[0, 0, 1, 0, 1], [1, 1, 1, 0, 0], [1, 0, 0, 0, 0]])
    assert_close(model(given), model(given, backend="numpy"))
    assert computed


@pytest.mark.parametrize("count", [3, 4, 6])
def test_spare_room_goes_to_the_first_of_the_other_tokens(count):
    flags = np.array([0, 1, 0, 0, 1, 1], bool)
    sources, places = nn.Identity().map(Compact(count))(flags)
    assert sources.tolist() == sorted([1, 4, 5, 0, 2, 3][:count])
    assert places.tolist() == [sources.tolist().index(n) if n in sources else -1 for n in range(6)]
    np.testing.assert_array_equal(Compact(count).evaluate(flags)[1], places)
