"""One worker's part of the data: on its disk, and cut into its shares of the global batches."""

import mmap
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, functions

from lamina.errors import ShapeError
from lamina.ir.tensor import Shape
from lamina.spark.columns import Field
from lamina.spark.group import Group
from lamina.spark.rows import Rows, is_sequence, placeholder
from lamina.tables import Activity
from lamina.train.data.sources import Batching
from lamina.train.storage import files

ROW_ID = "id"
ROW_BITS = 33
"""Spark's row ids hold the partition above these bits, and the place in it below."""


def numbered(frame: DataFrame) -> DataFrame:
    """With ids, by which a worker restores the order that a shuffle leaves to chance."""
    return frame.withColumn(ROW_ID, functions.monotonically_increasing_id())


def dealt(frame: DataFrame, workers: int) -> DataFrame:
    """`numbered` rows handed out in turn, so that any run of them is spread evenly."""
    ids = frame[ROW_ID]
    turn = ids % (1 << ROW_BITS) + functions.shiftright(ids, ROW_BITS)
    return frame.repartitionById(workers, (turn % workers).cast("int"))


def detached(frame: DataFrame, workers: int) -> DataFrame:
    """The same partitions of `numbered` rows, but as the start of a new stage."""
    return frame.repartitionById(workers, functions.shiftright(frame[ROW_ID], ROW_BITS).cast("int"))


class _Spill:
    """An array that grows in a nameless file. The system keeps as much in memory as fits."""

    def __init__(self, folder: Path, dtype: np.typing.DTypeLike) -> None:
        self._file, self._dtype = tempfile.TemporaryFile(dir=folder), dtype  # noqa: SIM115

    def append(self, array: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(array, self._dtype).data)

    def mapped(self) -> np.ndarray:
        with self._file as file:
            file.flush()
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
        return np.frombuffer(content, self._dtype)


class Shard:
    """Reads all of `batches`, which have a column for each of `fields` and then the ids."""

    def __init__(
        self, batches: Iterable[pa.RecordBatch], fields: Sequence[Field], group: Group, folder: Path
    ) -> None:
        self._group = group
        with files.attempting("keep the rows in", folder):
            ids = _Spill(folder, np.int64)
            spills = [[_Spill(folder, kind) for kind in (f.dtype, "i4", "i4")] for f in fields]
            shapes: list[set[Shape]] = [set() for _ in fields]
            for batch in filter(len, batches):
                ids.append(batch[ROW_ID].to_numpy())
                for field, array, parts, seen in zip(fields, batch, spills, shapes, strict=False):
                    rows = field.read(array)
                    seen.add(rows.shape)
                    for spill, part in zip(
                        parts, (rows.values, rows.indices, rows.counts), strict=True
                    ):
                        spill.append(part)
            self._ids = ids.mapped()
            stored = [[spill.mapped() for spill in parts] for parts in spills]
        self.order = np.argsort(self._ids)
        self._sizes = np.concatenate(group.gather(np.array([len(self.order)])))
        if not self._sizes.any():
            raise no_rows()
        self.columns = [
            Rows(self._agreed(field, seen), values, indices, counts.reshape(-1, 3), field.order)
            for field, seen, (values, indices, counts) in zip(fields, shapes, stored, strict=True)
        ]

    def _agreed(self, field: Field, seen: set[Shape]) -> Shape:
        """The shape of the rows, which a worker without any learns from the others."""
        found = self._group.gather(np.array(field.common_shape(seen) if seen else (), np.int64))
        return field.common_shape(found[rank].tolist() for rank in np.flatnonzero(self._sizes))

    def example(self, rows: Rows) -> Activity:
        """A batch of one of the columns to trace with, which is the same on every worker."""
        longest = rows.longest if is_sequence(rows.shape) else 0
        steps = np.concatenate(self._group.gather(np.array([longest]))).max()
        return placeholder(rows.shape, rows.values.dtype, int(steps))

    def bounds(self, batch_size: int, is_dealt: bool, in_pairs: bool) -> np.ndarray:
        """Where in `order` this worker's share of each batch starts, and where the last ends.

        With `in_pairs` no share is a single row, from which batch norm cannot learn.
        """
        overall = np.array(Batching(batch_size).bounds(int(self._sizes.sum())))
        bounds = self._consecutive(overall) if is_dealt else self._proportional(overall)
        if in_pairs and 1 in np.diff(bounds) and (count := len(self.order)) > 1:
            bounds = np.where(bounds // 2 == count // 2, count, bounds // 2 * 2)
        sizes = self._group.add(np.diff(bounds))
        return np.concatenate([[0], bounds[1:][sizes > 0]])

    def _consecutive(self, overall: np.ndarray) -> np.ndarray:
        """Batches are runs of the DataFrame's rows, however many workers there are."""
        partitions, places = np.divmod(self._ids[self.order], 1 << ROW_BITS)
        count = np.concatenate(self._group.gather(partitions[-1:])).max() + 1
        sizes = self._group.add(np.bincount(partitions, minlength=count))
        return np.searchsorted((sizes.cumsum() - sizes)[partitions] + places, overall)

    def _proportional(self, overall: np.ndarray) -> np.ndarray:
        """Each worker in turn takes its fraction of what those before it left of a batch."""
        for rank in range(self._group.rank + 1):
            taken: np.ndarray = overall * self._sizes[rank] // max(self._sizes[rank:].sum(), 1)
            overall = overall - taken
        return taken


def no_rows() -> ShapeError:
    return ShapeError("the DataFrame has no rows to learn from")
