"""Whole networks, at sizes other than the example's."""

import pytest
import torch
import transformers
from torch import nn

import lamina as lm

from .comparison import assert_predicts, assert_trains


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.head(y.relu_().mean((2, 3)).view(len(x), -1))


def test_a_residual_network_trains_and_predicts_natively():
    module = Block()
    model = lm.from_torch(module, torch.randn(1, 4, 8, 8))
    assert_trains(model, module, torch.randn(3, 4, 6, 7))
    assert_predicts(model, module, torch.randn(2, 4, 5, 9))


def test_convolutions_and_batch_norms_become_operators_that_fold():
    x = torch.randn(1, 4, 8, 8)
    graph = lm.trace(lm.from_torch(Block(), x), x)
    assert "SpatialConvolution" in repr(graph) and "SpatialBatchNormalization" in repr(graph)
    assert "SpatialBatchNormalization" not in repr(lm.ir.folding.fold_batch_norm(graph))


@pytest.mark.parametrize(
    ("kind", "options", "backend"),
    [
        (nn.LSTM, {"batch_first": True}, "cpu"),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2}, "numpy"),
        (nn.GRU, {"num_layers": 2, "batch_first": True, "bidirectional": True}, "numpy"),
        (nn.GRU, {"bias": False}, "numpy"),
        (nn.RNN, {}, "numpy"),
        (nn.RNN, {"nonlinearity": "relu"}, "numpy"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_are_scans(kind, options, backend):
    module = kind(3, 5, **options)
    model = lm.from_torch(module, torch.randn(2, 4, 3))
    assert_trains(model, module, torch.randn(6, 7, 3), backend)
    assert_predicts(model, module, torch.randn(1, 1, 3), backend=backend)
    short, long = (lm.trace(model, torch.zeros(size, size, 3)) for size in (3, 30))
    assert len(short.nodes) == len(long.nodes)


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (nn.LSTM, [(4, 2, 3), (1, 2, 5)]),
        (nn.LSTM, [(4, 3), (1, 5)]),
        (nn.LSTMCell, [(2, 3), (2, 5)]),
    ],
)
def test_a_given_state(kind, shapes):
    module, x, state = kind(3, 5), torch.randn(shapes[0]), tuple(torch.randn(2, *shapes[1]))
    assert_predicts(lm.from_torch(module, x, state), module, x, state, backend="numpy")


SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
QUIET = {"intermediate_size": 12, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXT = {"vocab_size": 20, "max_position_embeddings": 16, "initializer_range": 0.5, **SMALL}


def tokens(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(2, 20, mask.shape) * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    ("kind", "options", "backend"),
    [
        ("bert", QUIET, "cpu"),
        ("roberta", QUIET, "numpy"),
        ("distilbert", {"hidden_dim": 12, "dropout": 0.0, "attention_dropout": 0.0}, "numpy"),
    ],
)
def test_text_encoders_on_padded_batches(kind, options, backend):
    module = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **TEXT, **options)
    )
    model = lm.from_torch(module, **tokens(5))
    assert_predicts(model, module, **tokens(9, 2, 6), backend=backend)
    assert_trains(model, module, tokens(3, 7), "numpy")
    with pytest.raises(lm.LaminaError):
        model(tokens(17), backend=backend)


def test_a_classifier_with_dropout_is_imported_on_a_padded_batch():
    config = transformers.DistilBertConfig(**TEXT, hidden_dim=12)
    module = transformers.DistilBertForSequenceClassification(config)
    model = lm.from_torch(module, **tokens(5, 2))
    assert not model.training_refusal
    assert_predicts(model, module, **tokens(3, 7), backend="numpy")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("vit", {"image_size": 32, "patch_size": 8, **SMALL, **QUIET}),
        ("resnet", {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    ],
)
def test_image_classifiers(kind, options):
    module = transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(kind, **options)
    )
    model = lm.from_torch(module, torch.randn(1, 3, 32, 32))
    assert_trains(model, module, torch.randn(3, 3, 32, 32), "numpy")
    assert_predicts(model, module, torch.randn(2, 3, 32, 32), backend="numpy")
