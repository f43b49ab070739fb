"""The kernel cache holds code that gets executed, and must never be needed."""

import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import lamina as lm
from lamina import nn
from lamina.backends.cpu import target
from lamina.backends.cpu.codegen import cache, jit

from .scripts import finish, posix, run, start

NAME, CODE = cache.name_for("a kernel"), b"code" * 100
CALL = """
model = network()
assert np.allclose(model(x), model(x, backend="numpy"), atol=1e-4)
print(jit.statistics.compiled)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMINA_CACHE_DIR", os.fspath(tmp_path / "cache"))
    cache.store(NAME, CODE)
    assert cache.load(NAME) == CODE
    return cache.directory()


@posix
def test_it_is_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMINA_CACHE_DIR", os.fspath(tmp_path))
    mask = os.umask(0)
    try:
        cache.store(NAME, CODE)
    finally:
        os.umask(mask)
    paths = cache.directory(), cache.directory() / NAME
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600]


@posix
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(folder, mode):
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="other users"):
        assert cache.load(NAME) is None
    cache.store(cache.name_for("another"), CODE)
    assert os.listdir(folder) == [NAME]


@posix
def test_another_users_folder_is_not_used(folder):
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1), pytest.warns(UserWarning):
        assert cache.load(NAME) is None


def replaced_by(make):
    return lambda path: make(path, path.rename(path.parent.parent / "moved"))


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
    "writable": lambda path: path.chmod(0o666),
    "link": replaced_by(Path.symlink_to),
    "pipe": replaced_by(lambda path, _: os.mkfifo(path)),
}


@posix
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_ignored_and_then_replaced(folder, damage):
    DAMAGE[damage](folder / NAME)
    assert cache.load(NAME) is None
    cache.store(NAME, CODE)
    assert cache.load(NAME) == CODE


def test_an_entry_holds_only_under_its_own_name(folder):
    other = cache.name_for("another")
    (folder / NAME).rename(folder / other)
    assert cache.load(other) is None


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (target, "host", lambda: target.Machine("x86_64-unknown-linux-gnu", "another", "")),
        (cache.llvmlite.binding, "llvm_version_info", (1, 0, 0)),
        (cache, "_SOURCE", b"another"),
    ],
)
def test_names_follow_the_processor_llvm_and_the_source(owner, name, value, monkeypatch):
    monkeypatch.setattr(cache, "_generator", cache._generator.__wrapped__)
    assert cache.name_for("a kernel") == NAME
    monkeypatch.setattr(owner, name, value)
    assert cache.name_for("a kernel") != NAME


def test_each_change_of_the_code_generator_counts(tmp_path):
    copy = shutil.copytree(Path(lm.__file__).parent, tmp_path / "lamina")
    digests = {cache._source_digest(copy)}
    for name in ("backends/cpu/kernels/conv/winograd/scheme.py", "ir/primitives/elementwise.py"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        digests.add(cache._source_digest(copy))
    assert len(digests) == 3


def test_it_stays_within_its_size_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 40 * cache.BLOCK)
    cache._allowance.clear()
    (folder / "notes.txt").write_text("not ours")
    os.utime(folder / "notes.txt", (0, 0))
    for number in range(200):
        cache.store(name := cache.name_for(number), CODE)
        os.utime(folder / name, (number, number))
        assert cache.load(NAME) == CODE
        assert len(os.listdir(folder)) <= 40
    assert (folder / "notes.txt").exists()


def test_processes_fill_it_together_and_repair_it(tmp_path):
    place = {"LAMINA_CACHE_DIR": tmp_path / "cache"}
    counts = [int(finish(each)) for each in [start(tmp_path, CALL, **place) for _ in range(4)]]
    entries = list((tmp_path / "cache" / "kernels").iterdir())
    assert sum(counts) >= len(entries) > 0
    assert run(tmp_path, CALL, **place) == "0\n"
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-50] + bytes(50 * [1]))
    assert int(run(tmp_path, CALL, **place)) == len(entries)


@posix
def test_a_home_that_cannot_be_written(tmp_path):
    (home := tmp_path / "home").touch()  # a file: permissions would not stop the superuser
    assert int(run(tmp_path, CALL, HOME=home, XDG_CACHE_HOME="", LAMINA_CACHE_DIR="")) > 0


@posix
def test_a_full_disk_leaves_no_drafts(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert int(run(tmp_path, limit + CALL, LAMINA_CACHE_DIR=tmp_path)) > 0
    assert not os.listdir(tmp_path / "kernels")


def test_names_never_become_llvm_text_or_markup(tmp_path, monkeypatch, capsys):
    name = '[/odd] odd"}\ndefine @odd {0} %odd'

    class Named(nn.Layer):
        def forward(self, x):
            return x[name] * self.get_parameter(name, 3, initializer=1.0)

    monkeypatch.setenv("LAMINA_CACHE_DIR", os.fspath(tmp_path))
    monkeypatch.setattr(jit, "_addresses", {})
    model, x = Named(name=name), np.ones((4, 3), np.float32)
    metrics = {"[/odd]": lm.losses.mse}
    trainer = lm.Trainer(model, loss=lm.losses.mse, optimizer=lm.optim.SGD(0.1), metrics=metrics)
    with mock.patch.object(jit.llvm, "parse_assembly", wraps=jit.llvm.parse_assembly) as parse:
        trainer.fit({name: x}, x)
    assert parse.call_count > 2
    assert not any("odd" in call.args[0] for call in parse.call_args_list)
    assert "[/odd]" in "".join(capsys.readouterr())
