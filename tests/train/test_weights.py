"""Weights files: ours, other libraries', and damaged ones."""

import errno
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from nn.comparison import assert_close, normal

import lamina as lm
from lamina import nn
from lamina.train.storage import files

X = normal(4, 2, 3, 3)
FIXTURES = Path(__file__).parent / "fixtures"


def network(classes=3):
    return nn.Conv2d(4, 2) >> nn.BatchNorm() >> nn.Flatten() >> nn.Linear(classes)


@pytest.fixture
def saved(tmp_path):
    model = network()
    model(X)  # which lets the kernels choose how the weights are stored
    lm.save_weights(model, path := tmp_path / "new folder" / "net.safetensors")
    return model, path


def test_weights_come_back_in_any_reader_built_or_not(saved):
    model, path = saved
    np.testing.assert_equal(safetensors.numpy.load_file(path), model.state_dict())
    for other in (network(), network().build(X)):
        np.testing.assert_equal(lm.load_weights(other, str(path))(X), model(X))
    assert os.listdir(path.parent) == [path.name]


def test_format_version_1_stays_readable():
    model = lm.load_weights(nn.Linear(2), FIXTURES / "weights-1.safetensors")
    assert model(np.float32([1, 10, 100])).tolist() == [210.5, 542.5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_pytorch_files_load(dtype, tmp_path):
    layers = torch.nn.Conv2d(2, 4, 2), torch.nn.BatchNorm2d(4), torch.nn.Flatten()
    twin = torch.nn.Sequential(*layers, torch.nn.Linear(16, 3)).eval().to(dtype)
    safetensors.torch.save_file(twin.state_dict(), tmp_path / "theirs", {"format": "pt"})
    model = lm.load_weights(network(), tmp_path / "theirs")
    assert_close(model(X), twin.float()(torch.tensor(X)).detach().numpy())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "checksum"),
        (lambda path: path.write_bytes(pickle.dumps({})), "pickle"),
        (lambda path: torch.save({}, path), "torch.save"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda path: lm.save_weights(network(5).build(X), path), r"'3.bias' has shape \(5,\)"),
        (lambda path: lm.save_weights(nn.Linear(2).build(X), path), "'0.weight' is missing"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(saved, spoil, message):
    model, path = network().build(X), saved[1]
    before = model.state_dict()
    spoil(path)
    with pytest.raises(lm.LaminaError, match=rf"net\.safetensors'.*{message}"):
        lm.load_weights(model, path)
    np.testing.assert_equal(model.state_dict(), before)


def test_an_unbuilt_model_names_the_file_when_it_is_built(saved):
    with pytest.raises(lm.LaminaError, match=r"net\.safetensors'.*'3.bias' has shape"):
        lm.load_weights(network(5), saved[1])(X)


def test_a_newer_format_is_refused(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", "2")
        lm.save_weights(*saved)
    with pytest.raises(lm.LaminaError, match=r"format version '2'.*upgrade"):
        lm.load_weights(*saved)


def mutations(content, count):
    random = np.random.default_rng(0)
    header = 8 + int.from_bytes(content[:8], "little")
    for _ in range(count):
        at = random.integers(random.choice([8, header, header, len(content)]))
        pieces = random.bytes(1), b"%d" % random.integers(10), b"", b"-", b"null", b"9" * 19
        piece, end = pieces[random.integers(6)], at + random.choice([0, 1, 1, 1, 4, len(content)])
        mutant = content[:at] + piece + content[end:]
        yield mutant
        if at >= 8 and end < header:  # and with a length that fits, so that the header is parsed
            yield (header - 8 + len(mutant) - len(content)).to_bytes(8, "little") + mutant[8:]


@pytest.mark.parametrize("ours", [True, False])
def test_mutated_files_give_a_result_or_our_error(saved, ours):
    model, path = saved
    state = model.state_dict()
    for mutant in mutations(path.read_bytes() if ours else safetensors.numpy.save(state), 600):
        path.write_bytes(mutant)
        try:
            lm.load_weights(model, path)
        except lm.LaminaError as error:
            assert path.name in str(error) and str(error).isprintable()
        else:
            if not ours:  # without a checksum, changed numbers are just other numbers
                state = model.state_dict()
        np.testing.assert_equal(model.state_dict(), state)


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    path = saved[1]
    before = path.read_bytes()
    with pytest.raises(lm.LaminaError, match="it is a folder"):
        lm.save_weights(saved[0], path.parent)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(lm.LaminaError, match=r"cannot write .*net\.safetensors.*No space"):
        lm.save_weights(network().build(X), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
