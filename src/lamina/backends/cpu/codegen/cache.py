"""Machine code on disk. It gets executed, so only the user's own, unchanged entries are used."""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import stat
import warnings
from collections import Counter
from pathlib import Path

import llvmlite.binding
import numpy as np
import platformdirs

import lamina.errors
from lamina import atomic
from lamina.backends.cpu import target

CAPACITY = 256 << 20
"""Bytes. Beyond this, the least recently used entries are deleted."""
BLOCK = 4096
"""What even a small file takes up."""

_OURS = re.compile(r"k[0-9a-f]{40}(\.[0-9a-f]{16})?")
"""Entries and their temporary files. Nothing else is ever deleted."""
_UNAVAILABLE = OSError, RuntimeError
"""RuntimeError means no home folder. Without the cache, only the first call is slower."""
_allowance: Counter[Path] = Counter()
"""How much this process may write before it looks at a folder's size again."""


def _source_digest(package: Path) -> bytes | None:
    """A hash of the source that generates kernels, or None if the package comes without it."""
    folders = package / "backends" / "cpu", package / "ir" / "primitives"
    digest = hashlib.sha256()
    try:
        for source in [
            package / "memory.py",
            *(p for f in folders for p in sorted(f.rglob("*.py"))),
        ]:
            digest.update(source.read_bytes())
    except OSError:
        return None
    return digest.digest()


# Read at once: after an upgrade under a running process, the files are no longer what runs.
_SOURCE = _source_digest(Path(lamina.errors.__file__).parent)


@functools.cache
def _generator() -> bytes:
    """Everything but the key that decides what code is generated."""
    versions = llvmlite.__version__, llvmlite.binding.llvm_version_info, np.__version__
    return repr((_SOURCE, versions, target.host())).encode()


def name_for(key: object) -> str:
    """The symbol, and the file name, of the kernel with `key`."""
    return "k" + hashlib.sha256(_generator() + repr(key).encode()).hexdigest()[:40]


def directory() -> Path:
    chosen = os.environ.get("LAMINA_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_path("lamina")) / "kernels"


def _is_private(status: os.stat_result) -> bool:
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name == "nt" or (status.st_uid == os.geteuid() and not shared)


def _folder() -> Path:
    """The folder, if it is private."""
    if _SOURCE is None:
        raise FileNotFoundError
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        _warn(folder)
        raise PermissionError
    return folder


@functools.cache
def _warn(folder: Path) -> None:
    warnings.warn(
        f"the kernel cache {folder} is not used, because other users could put code in it; make it "
        "yours alone (chmod 700), or set LAMINA_CACHE_DIR",
        stacklevel=1,
    )


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _opener(path: str, flags: int) -> int:
    # A link could lead to another of the user's files, and a pipe would block.
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0), 0o600)


def load(name: str) -> bytes | None:
    """The object code stored under `name`, unless it is absent, damaged or not the user's own."""
    with contextlib.suppress(*_UNAVAILABLE), open(_folder() / name, "rb", opener=_opener) as file:
        # Check the open file, since whoever can write a parent folder could swap the path.
        status = os.fstat(file.fileno())
        if _is_private(status) and stat.S_ISREG(status.st_mode) and status.st_size < CAPACITY:
            checksum, code = file.read(32), file.read()
            if checksum == _checksum(name, code):
                with contextlib.suppress(OSError):
                    os.utime(file.name)
                return code
    return None


def store(name: str, code: bytes) -> None:
    """Keep `code` if the disk allows. Other processes see all of it or nothing."""
    with contextlib.suppress(*_UNAVAILABLE):
        folder = _folder()
        _allowance[folder] -= len(code) + BLOCK
        if _allowance[folder] < 0:
            _allowance[folder] = CAPACITY // 16
            _trim(folder, CAPACITY - _allowance[folder] - len(code) - BLOCK)
        temporary = folder / f"{name}.{secrets.token_hex(8)}"
        with atomic.replacing(folder / name, temporary, _opener) as file:
            file.write(_checksum(name, code) + code)


def _trim(folder: Path, room: int) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be trimming too
            if _OURS.fullmatch(entry.name):
                status = entry.stat(follow_symlinks=False)
                entries.append((status.st_mtime, status.st_size + BLOCK, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
