"""The driver's side of training: submit the barrier job, watch it, and start it again if lost."""

import functools
import json
import pickle
import re
import time
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
from pyspark.sql import DataFrame

from lamina.errors import FileError, LaminaError, StateError
from lamina.spark import cluster, link, shards, worker
from lamina.spark.group import WorkerLost
from lamina.train.fit.progress import Progress
from lamina.train.objectives.tally import Tally
from lamina.train.storage import files

CHECKPOINT_NAME = "checkpoint.safetensors"
LOSSES = re.compile(r"ExecutorLostFailure|FetchFailed|Python worker exited unexpectedly")
"""How Spark words the failures that are no fault of the data or the code."""


class _NeedsShuffle(Exception):
    """A barrier stage cannot regroup partitions, as `coalesce` and `union` do."""


class Watcher:
    """Shows what the first worker reports, and keeps its latest checkpoint."""

    def __init__(self, visible: bool, folder: Path | None, resume: bool) -> None:
        self._visible, self._tally = visible, Tally({})
        self._progress: Progress | None = None
        self._file: Path | None = None
        self.checkpoint: bytes | None = None
        if folder is not None:
            self._file = file = folder / CHECKPOINT_NAME
            with files.attempting("read", file):
                self.checkpoint = file.read_bytes() if file.exists() else None
            if self.checkpoint is not None and not resume:
                raise StateError(
                    f"{files.quoted(file.parent)} holds a checkpoint already; go on from it with "
                    "resume=True, where epochs is the total, or choose another checkpointDir"
                )
            if self.checkpoint is not None:
                files.read(file)  # so that damage is reported under this name

    def receive(self, kind: str, body: bytes) -> None:
        if kind == "checkpoint":
            return self._keep(body)
        facts = json.loads(body)
        self._tally.resume({"loss": np.array(facts["sums"])}, {})
        if kind == "begin":
            self.close()  # the last epoch's end may have been lost
            self._progress = Progress(facts["title"], facts["total"], self._tally, self._visible)
        elif self._progress and kind == "end":
            self._progress.end_training()
            self._progress.close()
            self._progress.summarize(facts["results"])
            self._progress = None
        elif self._progress and time.monotonic() >= self._progress.due:
            self._progress.show(facts["steps"])
        return None

    def _keep(self, checkpoint: bytes) -> None:
        self.checkpoint = checkpoint
        if self._file:
            try:
                with files.replacing(self._file) as file:
                    file.write(checkpoint)
            except FileError as error:
                warnings.warn(f"{error}; the checkpoint is in memory alone", stacklevel=1)

    def close(self) -> None:
        if self._progress:
            self._progress.close()


def train(
    frame: DataFrame, job: worker.Job, workers: int, retries: int, watcher: Watcher
) -> worker.Trained:
    """`frame` has a partition for each worker. A new checkpoint renews the `retries`."""
    context, failures = frame.sparkSession.sparkContext, 0
    cluster.await_slots(context, workers)
    while True:
        checkpoint = watcher.checkpoint
        try:
            return _attempt(frame, job, watcher)
        except _NeedsShuffle:
            frame = shards.detached(frame, workers)
            continue
        except WorkerLost as error:
            failures = failures + 1 if watcher.checkpoint is checkpoint else 1
            if failures > retries:
                raise StateError(f"training gave up, with maxRetries={retries}: {error}") from error
            start = "the last checkpoint" if watcher.checkpoint else "the start"
            warnings.warn(f"{error}; training resumes from {start}", stacklevel=4)
        cluster.await_slots(context, workers, after_loss=True)


def _attempt(frame: DataFrame, job: worker.Job, watcher: Watcher) -> worker.Trained:
    context = frame.sparkSession.sparkContext
    listening = link.listening(*cluster.driver_addresses(context), watcher.receive)
    with closing(watcher), listening as way_back:
        attempt = worker.Attempt(job, cluster.is_local(context), way_back, watcher.checkpoint)
        shipped = context.broadcast(cluster.pickled(attempt))
        task = functools.partial(worker.train, shipped)
        try:
            rows = frame.mapInArrow(task, worker.OUTCOME_SCHEMA, barrier=True).collect()
        except Exception as error:
            if loss := LOSSES.search(str(error)):
                raise WorkerLost(f"a worker was lost ({loss[0]})") from error
            if "BarrierJobUnsupportedRDDChainException" in str(error):
                raise _NeedsShuffle from error
            if "BarrierJobRunWithDynamicAllocationException" in str(error):
                raise StateError(
                    "training is a barrier job, which Spark does not run under dynamic allocation; "
                    "start the session with spark.dynamicAllocation.enabled=false"
                ) from error
            raise
        finally:
            shipped.destroy()
    outcomes = [pickle.loads(row.outcome) for row in rows]
    if errors := [each for each in outcomes if isinstance(each, LaminaError)]:
        raise min(errors, key=lambda error: isinstance(error, WorkerLost))  # the cause comes first
    if not outcomes:  # Spark runs no task for a plan that it knows to be empty
        raise shards.no_rows()
    trained: worker.Trained = outcomes[0]
    if trained.link_failure:
        warnings.warn(
            f"some progress or checkpoints did not reach the driver at {trained.link_failure}",
            stacklevel=5,
        )
    return trained
