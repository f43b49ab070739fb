"""Event files for TensorBoard."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamina.errors import needs_extra
from lamina.train.storage import files


class EventLog:
    """One file in `folder`. Whatever earlier files say of steps after `step` is superseded."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        self._append(step=step + 1, session_log={"status": "START"})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._append(step=step, summary={"value": entries})

    def _append(self, **fields: Any) -> None:
        # Not TensorBoard's file writer: a killed run would lose what its thread still held.
        with needs_extra("tensorboard"):
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        event = Event(wall_time=time.time(), **fields)
        with files.attempting("write", self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
