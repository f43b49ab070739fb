"""Batches that the user's code makes, and that a resumed run must find again."""

import sys
import zlib
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from lamina.errors import located
from lamina.ir import dtypes
from lamina.nn import inputs
from lamina.tables import Activity
from lamina.train.data.sources import Batch


class Checksums:
    """Of the batches of one epoch, as far as they have been read."""

    def __init__(self, with_contents: bool) -> None:
        self.order = 0
        """Covers the targets alone, which augmentation seldom changes."""
        self.contents = 0 if with_contents else None
        """Covers all samples, and is the same in any order and for any batch size."""

    def reading(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        with closing(batches):
            for x, y in batches:
                targets = _arrays(y, "y")
                for array in targets:
                    self.order = zlib.crc32(array.data, self.order)
                if self.contents is not None:
                    self.contents += _sum_over_samples(_arrays(x, "x") + targets)
                yield x, y


def _arrays(table: Activity, role: str) -> list[np.ndarray]:
    with located(role):
        return [np.atleast_1d(dtypes.canonical_array(leaf)) for leaf in inputs.flatten(table)[0]]


def _sum_over_samples(arrays: list[np.ndarray]) -> int:
    checksums = [0] * max(map(len, arrays), default=0)
    for array in arrays:
        for index, row in enumerate(array[:, None]):
            checksums[index] = zlib.crc32(row.data, checksums[index])
    return sum(checksums)


class Shuffler:
    """The random generator that orders `batches`, if they are PyTorch's `DataLoader`."""

    def __init__(self, batches: Any = None) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._generator: Any = None
        if self._torch and isinstance(batches, self._torch.utils.data.DataLoader):
            own = getattr(batches.sampler, "generator", None) or batches.generator
            self._generator = own or self._torch.default_generator

    def state(self) -> np.ndarray | None:
        return np.asarray(self._generator.get_state()) if self._generator else None

    def restore(self, state: np.ndarray | None) -> None:
        if self._generator and state is not None:
            self._generator.set_state(self._torch.tensor(state))
