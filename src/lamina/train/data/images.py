"""Labelled photographs in a folder, read as they are needed."""

from __future__ import annotations

import copy
import hashlib
import os
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, AssignmentError, FileError, StateError
from lamina.ir.options import Pair, is_built_in, pair, real, unknown_option
from lamina.train.data import pixels
from lamina.train.storage import files

SUFFIXES = {f".{name.lower()}" for name in (*pixels.FORMATS, "JPG", "JFIF", "TIF", "PGM", "HEIC")}
"""Files are known by their contents. But one with such a name is missed if it cannot be read."""
_ASSIGNABLE = ("size", "crop", "flip", "grey", "levels", "paths", "labels")


class ImageFolder:
    """The images below `folder`, which has a folder for each class. `fit` and `evaluate` take it.

    Each is scaled to cover `size`, and cut to its middle. Of that, `crop` keeps a window, which
    training places at random, and `flip` has training mirror half of them. Images come as floats
    within [0, 1], channels first. `classes` gives the names their numbers; by default they are
    sorted. `levels` are the values of black and white in images of over 8 bits.
    """

    def __init__(
        self,
        folder: files.PathLike,
        size: Pair,
        *,
        crop: Pair | None = None,
        flip: bool = False,
        grey: bool = False,
        classes: Sequence[str] | None = None,
        levels: tuple[float, float] | None = None,
    ) -> None:
        self._set_window(size, crop)
        self.flip, self.grey, self.levels = flip, grey, levels
        self._root = files.path_of(folder, "folder").absolute()
        found = _scan(self._root)
        self._classes = [*found]
        self.paths = [path for paths in found.values() for path in paths]
        counts = [len(paths) for paths in found.values()]
        self.labels = np.repeat(np.arange(len(found), dtype=np.int64), counts)
        self._draws = 0.0, 1.0
        """The range of `_draw` that earlier splits have left to these images."""
        if classes is not None:
            self._renumber(classes)

    def __setattr__(self, name: str, value: Any) -> None:
        is_known = name in _ASSIGNABLE or name.startswith("_") or hasattr(type(self), name)
        if is_built_in(type(self)) and not is_known:
            raise unknown_option(self, name, _ASSIGNABLE)
        super().__setattr__(name, _checked_levels(value) if name == "levels" else value)

    @property
    def size(self) -> tuple[int, int]:
        return self._size

    @size.setter
    def size(self, size: Pair) -> None:
        self._set_window(size, self._crop)

    @property
    def crop(self) -> tuple[int, int]:
        return self._crop or self._size

    @crop.setter
    def crop(self, crop: Pair | None) -> None:
        self._set_window(self._size, crop)

    def _set_window(self, size: Pair, crop: Pair | None) -> None:
        whole, window = pair(size, "size"), None if crop is None else pair(crop, "crop")
        if window and np.greater(window, whole).any():
            raise ArgumentError(f"a crop of {window} does not fit in the size {whole}")
        self._size, self._crop = whole, window

    @property
    def classes(self) -> list[str]:
        """The names, in the order of their numbers."""
        return [*self._classes]

    @classes.setter
    def classes(self, _: Any) -> None:
        raise AssignmentError("the labels would not follow; use with_classes(names)")

    def with_classes(self, classes: Sequence[str]) -> ImageFolder:
        """The same images, numbered by `classes`, which must name each class that has any."""
        twin = self._part(np.ones(len(self), bool))
        twin._renumber(classes)
        return twin

    def _renumber(self, classes: Sequence[str]) -> None:
        names = [*classes]
        numbers = {_normalized(str(name)): number for number, name in enumerate(names)}
        if isinstance(classes, str) or len(numbers) < len(names):
            raise ArgumentError(f"classes must be a list of distinct names, not {classes!r}")
        new = np.array([numbers.get(_normalized(name), -1) for name in self._classes], np.int64)
        if unknown := [self._classes[old] for old in np.unique(self.labels) if new[old] < 0]:
            raise ArgumentError(
                f"{files.quoted(self._root)} has images of {unknown}, which are not among the "
                f"classes {names}"
            )
        self._classes, self.labels = [*map(str, names)], new[self.labels]

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images in {len(self.classes)} classes)"

    def split(self, share: float) -> tuple[ImageFolder, ImageFolder]:
        """The rest, and about `share` of the images for validation.

        An image's side follows from its path within the folder, whatever other images there are.
        """
        share, (low, high) = real(share, "share", 0, 1), self._draws
        limit = low + share * (high - low)
        held_out = np.array([self._draw(path) < limit for path in self.paths], bool)
        if held_out.all() or not held_out.any():
            raise ArgumentError(f"a share of {share} of {len(self)} images leaves one part empty")
        rest, part = self._part(~held_out), self._part(held_out)
        rest._draws, part._draws = (limit, high), (low, limit)
        return rest, part

    def _draw(self, path: Path) -> float:
        """A number that is uniform within [0, 1), and the same for this image on any system."""
        name = _normalized(Path(os.path.relpath(path, self._root)).as_posix())
        digest = hashlib.sha256(name.encode(errors="surrogateescape")).digest()
        return int.from_bytes(digest[:6], "big") / 2**48

    def _part(self, chosen: np.ndarray) -> ImageFolder:
        part = copy.copy(self)
        part.paths = [self.paths[row] for row in np.flatnonzero(chosen)]
        part.labels = self.labels[chosen]
        return part

    def read(
        self, paths: Iterable[files.PathLike], random: np.random.Generator | None = None
    ) -> np.ndarray:
        """Any image files as a batch, prepared as for evaluation or, with `random`, training."""
        chosen = [paths] if isinstance(paths, str | os.PathLike) else [*paths]
        (height, width), slack = self.crop, np.subtract(self.size, self.crop)
        batch = np.empty((len(chosen), 1 if self.grey else 3, height, width), np.float32)
        for row, path in zip(batch, chosen, strict=True):
            image = pixels.decoded(files.path_of(path), self.size, self.grey, self.levels)
            top, left = random.integers(slack + 1) if random else slack // 2
            window = image[top : top + height, left : left + width].transpose(2, 0, 1)
            mirrored = random and self.flip and random.random() < 0.5
            row[...] = window[..., ::-1] if mirrored else window
        return batch

    def batch(
        self, rows: np.ndarray, random: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if len(self.paths) != len(self.labels):
            raise StateError(f"there are {len(self.paths)} paths, but {len(self.labels)} labels")
        return self.read([self.paths[row] for row in rows], random), np.take(self.labels, rows)


def _checked_levels(levels: Any) -> tuple[float, float] | None:
    if levels is None:
        return None
    if np.shape(levels) != (2,) or real(levels[0], "levels") == real(levels[1], "levels"):
        raise ArgumentError(f"levels are the two values of black and white, not {levels!r}")
    return float(levels[0]), float(levels[1])


def _normalized(name: str) -> str:
    """Some file systems store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _is_hidden(name: str) -> bool:
    """Whether a system or a tool, and not the user, put this there."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _scan(root: Path) -> dict[str, list[Path]]:
    """The images of each class. One without any is listed too, so that the others' numbers hold."""
    found: dict[str, list[Path]] = {}
    unreadable = []
    with files.attempting("read the folder", root):
        folders = sorted(each.name for each in root.iterdir() if each.is_dir())
        for name in (name for name in folders if not _is_hidden(name)):
            found[name] = []
            for path in sorted((root / name).rglob("*"), key=lambda path: path.parts):
                if not path.is_file() or any(map(_is_hidden, path.relative_to(root).parts)):
                    continue
                try:
                    with pixels.opened(path):
                        found[name].append(path)
                except FileError:
                    unreadable += [files.quoted(path)] * (path.suffix.lower() in SUFFIXES)
    if unreadable:
        listed = ", ".join(unreadable[:5] + ["..."] * (len(unreadable) > 5))
        warnings.warn(f"left out {len(unreadable)} unreadable images: {listed}", stacklevel=3)
    if not any(found.values()):
        raise FileError(
            f"{files.quoted(root)} has no folders with images; it needs one for each class, as in "
            "photos/cats/1.jpg"
        )
    return found
