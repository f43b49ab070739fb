"""Steps that touch only the used rows of an embedding give what PyTorch's dense ones give."""

import numpy as np
import pytest
import torch

import lamina as lm
from lamina import nn
from lamina.backends.cpu.kernels import indexing

COUNT = 5000


class Pairs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(COUNT, 19)

    def forward(self, x):
        return (self.table(x[:, :3]) * self.table(x[:, 3:])).sum((1, 2))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_repeated_rows_and_shared_tables_follow_pytorch(name, clip_norm):
    random = np.random.default_rng(0)
    model = Pairs().build(np.zeros((8, 6), np.int64))
    weight = torch.tensor(model.state_dict()["table.weight"], requires_grad=True)
    theirs = getattr(torch.optim, name)([weight], 0.01)
    optimizer = getattr(lm.optim, name)(0.01)
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=optimizer, clip_norm=clip_norm)
    for _ in range(5):
        x = random.choice([0, 1, 7, 64, 900, 901, COUNT - 1], (8, 6))
        y = random.standard_normal(8, np.float32)
        theirs.zero_grad()
        output = (weight[x[:, :3]] * weight[x[:, 3:]]).sum((1, 2))
        torch.nn.functional.mse_loss(output, torch.from_numpy(y)).backward()
        torch.nn.utils.clip_grad_norm_(weight, clip_norm or np.inf)
        theirs.step()
        trainer.step(x, y)
    np.testing.assert_allclose(model.state_dict()["table.weight"], weight.detach(), atol=1e-5)


def test_no_gradient_has_the_size_of_the_table(monkeypatch):
    scattered, launch = [], indexing.launch

    def watched(builder, kernel, table, *rest):
        scattered.extend([table.shape] * (kernel is indexing.scatter_rows))
        launch(builder, kernel, table, *rest)

    monkeypatch.setattr(indexing, "launch", watched)
    trainer = lm.Trainer(Pairs(), loss=lm.losses.mse, optimizer=lm.optim.Adagrad())
    trainer.step(np.ones((8, 6), np.int64), np.ones(8))
    assert scattered == [(48, 19)]


def test_a_failed_step_writes_no_row():
    x = np.arange(48).reshape(8, 6)
    model = Pairs().build(x)
    before = model.state_dict()["table.weight"]
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1))
    with pytest.raises(lm.LaminaError, match="not finite"):
        trainer.step(x, np.array([np.inf, *range(7)]))
    np.testing.assert_array_equal(model.state_dict()["table.weight"], before)


def test_a_batch_without_indices_leaves_the_table_alone():
    x = np.zeros((3, 0), np.int64)
    model = (nn.Embedding(100, 4).map(lambda rows: rows.sum(1)) >> nn.Linear(1)).build(x)
    key, before = next(iter(model.state_dict().items()))
    lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1)).step(x, np.ones((3, 1)))
    np.testing.assert_array_equal(model.state_dict()[key], before)
