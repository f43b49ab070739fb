"""How files are replaced: their modes, what killed writers leave, and the memory that it takes."""

import os
import stat
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import lamina as lm
from lamina import nn
from lamina.train.storage import files

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and signals")
ARRAYS = {"w": np.arange(6, dtype=np.float32)}
X = np.ones((4, 2048), np.float32)


@pytest.mark.parametrize("seed", range(10))
def test_any_arrays_agree_with_the_safetensors_library(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("lamina.train.storage.safetensors.BLOCK_BYTES", 64)
    random, arrays = np.random.default_rng(seed), {}
    for number in range(12):
        shape = random.integers(0, 7, random.integers(4))
        dtype = random.choice(["?", "u1", "i2", "f2", "f4", "i8", "f8"])
        array = np.asarray(random.uniform(0, 99, shape), dtype)
        array = array.transpose(random.permutation(array.ndim))
        arrays[f"é{number}"] = array[::-2] if array.ndim and number % 3 == 0 else array
    files.write(tmp_path / "ours", arrays, {"names": "a, b"})
    dense = {key: array.copy() for key, array in arrays.items()}
    safetensors.numpy.save_file(dense, tmp_path / "theirs")
    ours, theirs = files.read(tmp_path / "ours"), files.read(tmp_path / "theirs")
    for found in (ours, theirs, safetensors.numpy.load_file(tmp_path / "ours")):
        assert found.keys() == arrays.keys()
        for key, array in arrays.items():
            np.testing.assert_array_equal(found[key], array, strict=True)
    assert (ours.metadata, theirs.metadata) == ({"names": "a, b"}, {})


@pytest.mark.parametrize("part", [b"income", b'metadata"', b"metadata_crc32"])
def test_damaged_metadata_is_noticed(part, tmp_path):
    files.write(path := tmp_path / "w", ARRAYS, {"names": "income"})
    head, _, tail = path.read_bytes().rpartition(part)
    path.write_bytes(head + b"x" + part[1:] + tail)
    with pytest.raises(lm.LaminaError, match="checksum"):
        files.read(path)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444])
def test_overwriting_keeps_the_mode(mode, tmp_path):
    files.write(path := tmp_path / "w", ARRAYS)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    with files.replacing(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    assert stat.S_IMODE(path.stat().st_mode) == mode


@posix
def test_a_save_removes_the_partial_file_of_a_killed_writer_and_not_of_a_live_one(tmp_path):
    code = (
        "import os, sys, lamina as lm; os.fsync = lambda _: (print(flush=True), input()); "
        "lm.save_weights(lm.nn.Linear(2).build([1.0]), sys.argv[1])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "other"], **pipes) as writer:
        try:
            assert writer.stdout.readline()
            with files.replacing(tmp_path / "slow"):
                files.write(tmp_path / "w", ARRAYS)
                assert len([*tmp_path.glob("*.partial")]) == 2
        finally:
            writer.kill()
    (tmp_path / ".lamina-0123.partial").touch()  # one that has no lock file
    files.write(tmp_path / "w", ARRAYS)
    assert sorted(os.listdir(tmp_path)) == ["slow", "w"]


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_copies_nothing_and_loading_copies_once(tmp_path):
    model, size, path = nn.Linear(1024) >> nn.Linear(2048), 16 << 20, tmp_path / "w"
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.Adam())
    trainer.step(X, X)
    assert peak_of(lambda: lm.save_weights(model, path)) < size / 4
    assert peak_of(lambda: trainer.save(path)) < size / 4
    assert peak_of(lambda: lm.load_weights(model, path)) < 1.6 * size
    assert peak_of(lambda: trainer.restore(path)) < 3.1 * size


def test_running_out_of_memory_is_our_error(tmp_path, monkeypatch):
    lm.save_weights(model := nn.Linear(2).build(X), path := tmp_path / "w")
    monkeypatch.setattr("zlib.crc32", lambda *_: np.empty(1 << 62, np.uint8))
    for act in (lm.save_weights, lm.load_weights):
        with pytest.raises(lm.LaminaError, match="w': out of memory"):
            act(model, path)
    assert os.listdir(tmp_path) == ["w"]


def test_a_save_during_training_holds_one_moment(tmp_path):
    model = nn.Linear(64, weight_init=0, bias_init=0)
    trainer = lm.Trainer(model, loss=lambda out, y: -out.sum() / 4, optimizer=lm.optim.SGD(1))
    trainer.step(X, X)  # each step adds 1 to every parameter
    done = threading.Event()

    def train():
        while not done.is_set():
            trainer.step(X, X)

    (thread := threading.Thread(target=train)).start()
    try:
        for number in range(10):
            trainer.save(tmp_path / str(number))
    finally:
        done.set(), thread.join()
    for path in tmp_path.iterdir():
        trainer.restore(path)
        assert all((each == model.current_step).all() for each in model.state_dict().values())
