"""Whatever depends only on unchanging weights is prepared once, in no more copies than needed."""

import numpy as np
import pytest

import lamina as lm
from lamina import nn
from lamina.ir.context import Phase
from lamina.ir.primitives.leaves import as_tensor

from .plans import normal, passes, traced

ROWS, WIDTH = 1536, 96
TABLE_BYTES = 4 * ROWS * WIDTH
IDS = np.array([[3, 1500, 7], [0, 3, 900]])


class Reader(nn.Layer):
    def __init__(self, function, shape=(ROWS, WIDTH)):
        super().__init__()
        self.function, self.shape = function, shape

    def forward(self, x):
        return self.function(x, self.get_parameter("table", self.shape))


def reader(function, x, shape=(ROWS, WIDTH)):
    return Reader(function, shape).build(x).load_state_dict({"table": normal(*shape)})


def tied(ids, table):
    return np.tanh(table[ids]) @ table.T


def close(found, expected):
    return np.allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())


def test_a_tied_output_layer_is_packed_once_and_follows_its_table():
    model = reader(tied, IDS)
    explanation = lm.explain(model, IDS)
    assert explanation.arena_bytes < TABLE_BYTES / 8
    assert TABLE_BYTES <= explanation.prepared_bytes < 1.1 * TABLE_BYTES
    assert close(model(IDS), tied(IDS, normal(ROWS, WIDTH)))
    model.load_state_dict({"table": normal(ROWS, WIDTH, seed=1)})
    assert close(model(IDS), tied(IDS, normal(ROWS, WIDTH, seed=1)))


def test_a_tied_table_trains_as_in_pytorch_and_prediction_follows():
    import torch

    model, table = reader(tied, IDS), torch.tensor(normal(ROWS, WIDTH), requires_grad=True)
    trainer = lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=lm.optim.SGD(0.5))
    optimizer, ids = torch.optim.SGD([table], 0.5), torch.tensor(IDS)
    for _ in range(3):
        logits = torch.tanh(table[ids]) @ table.T
        assert close(model(IDS), logits.detach().numpy())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten()).backward()
        optimizer.step()
        trainer.step(IDS, IDS[:, ::-1])


def test_the_gradients_of_a_tied_table_are_added_without_transposing():
    kernels = lm.explain(reader(tied, IDS), IDS, backward=True).kernels
    descriptions = [k.description for k in kernels if k.origins[0].phase is Phase.BACKWARD]
    assert "scatter rows" in descriptions and "transpose" not in descriptions


def test_a_frozen_table_is_not_copied_in_training():
    model = reader(lambda x, table: (table[IDS] * x) @ table.T, x := normal(WIDTH)).freeze()
    assert lm.explain(model, x, backward=True).arena_bytes < TABLE_BYTES / 2
    for seed in (0, 1):
        model.load_state_dict({"table": normal(ROWS, WIDTH, seed=seed)})
        for found, expected in zip(passes(model, x), passes(model, x, "numpy"), strict=True):
            assert close(found, expected)
    assert lm.explain(model.unfreeze(), x, backward=True).prepared_bytes == 0


def test_a_table_that_was_stored_for_a_product_is_copied_once_for_lookups():
    model = reader(lambda x, w: w[x] if x.dtype.kind == "i" else x @ w.T, x := normal(2, WIDTH))
    model(x)
    explanation = lm.explain(model, IDS)
    assert explanation.prepared_bytes == TABLE_BYTES and explanation.arena_bytes < TABLE_BYTES / 8
    for seed in (1, 2):
        model.load_state_dict({"table": (table := normal(ROWS, WIDTH, seed=seed))})
        assert np.array_equal(model(IDS), table[IDS])


SMALL = IDS % 40
VIEWS = {
    "rows and columns": (lambda i, w: w[i].sum() + w.T[i].sum(), SMALL, 1),
    "some columns": (lambda i, w: w[:, :48][i], IDS, 1 / 2),
    "some rows": (lambda i, w: w[100:][i], SMALL, 0),
    "reversed rows": (lambda i, w: w[::-1][i], IDS, 1),
    "a reshape that copies": (lambda i, w: w[i].sum() + w.T.reshape(ROWS, -1)[i], IDS, 1),
    "a tiling": (lambda i, w: np.tile(w, (2, 1))[i], IDS, 2),
    "one view twice": (lambda i, w: w[::-1][i] + w[::-1][i // 2], IDS, 1),
    "a constant": (lambda i, w: w[i].sum() + as_tensor(CONSTANT).T[i], IDS, 1),
}
CONSTANT = normal(WIDTH, ROWS, seed=3)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_prepared_only_if_a_lookup_would_copy_it(name):
    function, ids, copies = VIEWS[name]
    model = reader(function, ids)
    explanation = lm.explain(model, ids)
    assert explanation.prepared_bytes == copies * TABLE_BYTES
    assert explanation.arena_bytes < TABLE_BYTES / 4
    assert close(model(ids), model(ids, backend="numpy"))


def test_a_weight_in_two_layouts_never_has_the_input_transposed():
    model = reader(lambda x, w: x * w + w.T, x := normal(5, 64, 64, seed=1), (64, 64))
    explanation = lm.explain(model, x)
    assert explanation.prepared_bytes == 4 * 64 * 64  # one copy, and not one for each sample
    assert len(explanation.kernels) == 1 and explanation.arena_bytes < x.nbytes / 2
    assert close(model(x), x * normal(64, 64) + normal(64, 64).T)


def test_a_broadcast_is_not_prepared():
    model = reader(lambda x, w: x + np.broadcast_to(w, x.shape), x := normal(9, 64), (64,))
    assert lm.explain(model, x).prepared_bytes == 0


def test_a_weight_that_two_products_share_is_packed_once():
    layer, x = nn.Linear(WIDTH, bias=False), normal(4, WIDTH)
    once = lm.explain(layer, x).prepared_bytes
    assert lm.explain(layer >> traced(np.tanh) >> layer, x).prepared_bytes == once > 0
