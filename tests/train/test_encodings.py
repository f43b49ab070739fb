"""`LengthBatches` on tokenizers' dicts, against Hugging Face's own padding and PyTorch."""

import numpy as np
import pytest
import torch
import transformers

import lamina as lm
from lamina import nn
from lamina.errors import ArgumentError, LaminaError, ShapeError

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *"abcdefgh"]
PAD = WORDS.index("[PAD]")
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS[5:], length)) for length in RANDOM.integers(1, 12, 14)]


def tokenizer(side="right"):
    return transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}, padding_side=side)


FORMS = {
    "ragged": {},
    "lists": {"padding": True},
    "arrays": {"padding": "max_length", "max_length": 40, "return_tensors": "np"},
    "tensors": {"padding": True, "return_tensors": "pt"},
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", FORMS)
def test_a_batch_is_what_the_tokenizer_gives_for_its_rows(form, side):
    tokenize, extra = tokenizer(side), {"return_special_tokens_mask": True}
    encoding = tokenize(TEXTS, TEXTS[::-1], **FORMS[form], **extra)
    options = {"value": PAD, "padding_side": side} if form == "ragged" else {}
    seen = []
    for x, rows in lm.LengthBatches(encoding, np.arange(len(TEXTS)), batch_size=4, **options):
        pairs = [TEXTS[row] for row in rows], [TEXTS[::-1][row] for row in rows]
        expected = tokenize(*pairs, padding=True, **extra)
        assert {key: array.tolist() for key, array in x.items()} == dict(expected)
        assert list(x) == list(expected)
        seen += rows.tolist()
    assert sorted(seen) == list(range(len(TEXTS)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("padded", [False, True])
def test_labels_for_each_token_stay_with_their_tokens(side, padded):
    encoding = tokenizer(side)(TEXTS, padding=True)
    encoding["labels"] = tokenizer(side)(TEXTS, padding=padded)["input_ids"]
    for x, y in lm.LengthBatches(encoding, batch_size=3, target_padding=-100):
        assert "labels" not in x
        assert np.array_equal(y, np.where(x["attention_mask"], x["input_ids"], -100))


def only_batch(encoding, **options):
    ((x, _),) = lm.LengthBatches(encoding, shuffle=False, **options)
    return {key: array.tolist() for key, array in x.items()}


def test_unusual_masks_and_fields():
    assert only_batch({"input_ids": [[5, 6], [7]]}) == {
        "input_ids": [[7, 0], [5, 6]],
        "attention_mask": [[1, 0], [1, 1]],
    }
    encoding = {
        "input_ids": [[1, 1, 1, 1, 1], [1, 1, 4, 1, 1], [1, 5, 6, 7, 1]],
        "attention_mask": [[0, 0, 0, 0, 0], [0, 0, 1, 0, 0], [0, 1, 0, 1, 0]],
        "decoder_input_ids": np.arange(15).reshape(3, 5),
    }
    assert only_batch(encoding) == {
        "input_ids": [[1, 1, 1], [4, 1, 1], [5, 6, 7]],
        "attention_mask": [[0, 0, 0], [1, 0, 0], [1, 0, 1]],
        "decoder_input_ids": encoding["decoder_input_ids"].tolist(),
    }
    assert only_batch(encoding, padding_side="left")["input_ids"][1] == [1, 1, 4]


def test_an_imported_model_predicts_evaluates_and_fits():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=16, **sizes)
    module = transformers.BertForSequenceClassification(config).eval()
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model = lm.from_torch(module, **tokenizer()(["a b"], return_tensors="np"))
    labels = [int("a" in text) for text in TEXTS]
    with torch.no_grad():
        whole = tokenizer()(TEXTS, padding=True, return_tensors="pt")
        expected = module(**whole, labels=torch.tensor(labels))

    batches = lm.LengthBatches(tokenizer()(TEXTS), labels, batch_size=8, shuffle=False, value=PAD)
    assert np.allclose(model.predict(batches)["logits"], expected.logits, atol=1e-5)
    trainer = lm.Trainer(
        model,
        loss=lambda output, y: lm.losses.cross_entropy(output["logits"], y),
        optimizer=lm.optim.Adam(0.01),
    )
    assert trainer.evaluate(batches)["loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    trainer.fit(batches, epochs=10, progress=False)
    assert trainer.evaluate(batches)["loss"] < expected.loss.item()


@pytest.mark.parametrize("side", ["left", "right"])
def test_predictions_for_each_token_come_back_in_place(side):
    encoding = tokenizer(side)(TEXTS, padding=True, return_tensors="np")
    model = nn.Identity().map(lambda x: x["input_ids"] * x["attention_mask"])
    found = model.predict(lm.LengthBatches(encoding, batch_size=3))
    assert np.array_equal(found, encoding["input_ids"] * encoding["attention_mask"])


def test_an_answer_s_position_needs_padding_on_the_right():
    right, left = (tokenizer(side)(TEXTS, padding=True) for side in ("right", "left"))
    for encoding in (right, left):
        encoding["start_positions"] = [
            ids.index(WORDS.index("[SEP]")) for ids in encoding.input_ids
        ]
    for x, _ in lm.LengthBatches(right, batch_size=4):
        named = np.take_along_axis(x["input_ids"], x["start_positions"][:, None], 1)
        assert (named == WORDS.index("[SEP]")).all()
    with pytest.raises(ArgumentError, match="start_positions counts from the first column"):
        lm.LengthBatches(left)


def test_predict_takes_plain_sequences_too():
    sequences = [RANDOM.normal(size=(length, 3)) for length in (9, 1, 20, 4, 13, 2)]
    model = nn.RNN(nn.GRUCell(4))
    expected = model(*lm.pad_sequences(sequences))
    found = model.predict(lm.LengthBatches(sequences, batch_size=2))
    assert all(np.allclose(a, b, atol=1e-6) for a, b in zip(found, expected, strict=True))


def test_predict_refuses_results_that_it_cannot_join():
    batches = lm.LengthBatches(tokenizer()(TEXTS), batch_size=3)
    for function in (lambda ids: ids.sum(), lambda ids: ids[:, 1:], lambda ids: ids.T):
        with pytest.raises(ShapeError, match="predict joins"):
            nn.Select("input_ids").map(function).predict(batches)


def test_fit_refuses_batches_without_targets():
    model = nn.Select("input_ids") >> nn.Embedding(len(WORDS), 2)
    trainer = lm.Trainer(model, loss=lm.losses.cross_entropy, optimizer=lm.optim.SGD(0.1))
    with pytest.raises(LaminaError):
        trainer.fit(lm.LengthBatches(tokenizer()(TEXTS)), progress=False)


IDS = {"input_ids": [[1, 2], [3]]}


@pytest.mark.parametrize(
    ("encoding", "options", "error", "message"),
    [
        ({"ids": [[1]]}, {}, ArgumentError, "input_ids"),
        ({"input_ids": [1, 2]}, {}, ShapeError, "axis of steps"),
        (IDS | {"attention_mask": [[1, 1]]}, {}, ShapeError, "2 rows"),
        (IDS | {"attention_mask": [[1, 1], [1, 0]]}, {}, ShapeError, "row 1"),
        (IDS | {"attention_mask": [[1, 2], [1]]}, {}, ArgumentError, "0 or 1"),
        (IDS | {"other": [[1, 1], [1]]}, {}, LaminaError, "other"),
        (IDS | {"other": [1, 1, 1]}, {}, ShapeError, "other has 3"),
        (IDS | {"labels": [[1, 1], [1]]}, {}, LaminaError, "target_padding"),
        (IDS | {"labels": [[1], [1]]}, {"target_padding": -1}, ShapeError, "its target has 1"),
        (IDS | {"labels": [0, 1]}, {"targets": [0, 1]}, ArgumentError, "both"),
        (IDS, {"padding_side": "up"}, ArgumentError, "padding_side"),
        (IDS, {"time_major": True}, ArgumentError, "samples first"),
        ([[1, 2], [3]], {"padding_side": "left"}, ArgumentError, "on the right"),
    ],
)
def test_bad_input_is_refused(encoding, options, error, message):
    with pytest.raises(error, match=message):
        lm.LengthBatches(encoding, **options)
