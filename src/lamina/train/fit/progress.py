"""Showing how an epoch goes: as a bar, as plain lines, and as events for TensorBoard."""

import math
import os
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamina.errors import needs_extra
from lamina.train.objectives.tally import Results, Tally, scalars
from lamina.train.storage import files

REDRAW_SECONDS = 0.1
LINE_SECONDS = 30.0
BAR_CELLS = 20


class Progress:
    """Of one epoch of `total` steps. Call `show` after a step once the clock has passed `due`.

    The bar is one line that a carriage return redraws, which notebooks understand too.
    """

    def __init__(self, title: str, total: int | None, tally: Tally, visible: bool) -> None:
        self._title, self._total, self._tally = title, total, tally
        self._visible = visible and sys.stdout is not None
        self._terminal = self._visible and sys.stdout.isatty() and os.getenv("TERM") != "dumb"
        self._redraws = self._terminal or type(sys.stdout).__module__.startswith("ipykernel")
        self._began, self._drawn = time.monotonic(), 0
        self._first: tuple[float, int, float] | None = None
        """The time, steps and samples after the first step, which may have had to compile."""
        self._speed: list[str] = []
        self.due = 0.0 if self._visible else math.inf

    def show(self, steps: int) -> None:
        now, is_first = time.monotonic(), self._first is None
        self._first = self._first or (now, steps, self._tally.loss_sums()[2])
        self.due = now + (REDRAW_SECONDS if self._redraws else LINE_SECONDS)
        parts = [f"{steps}/{self._total}" if self._total else f"step {steps}"]
        parts += [f"loss {self._tally.loss():.4g}", *self._throughput()]
        if self._total and not is_first:
            pace = (now - self._first[0]) / (steps - self._first[1])
            parts.append(f"{_duration(pace * max(self._total - steps, 0))} left")
        if self._redraws:
            self._draw(parts, steps)
        elif not is_first:
            print(self._title, *parts, sep="  ", flush=True)

    def _throughput(self) -> list[str]:
        if self._first is None:
            return []
        seconds, samples = time.monotonic() - self._first[0], self._tally.loss_sums()[2]
        if samples == self._first[2] or not seconds:
            return []
        rate = (samples - self._first[2]) / seconds
        return [f"{rate:,.0f} samples/s" if rate >= 10 else f"{rate:.2g} samples/s"]

    def _width(self) -> int | None:
        return shutil.get_terminal_size().columns - 1 if self._terminal else None

    def _draw(self, parts: list[str], steps: int) -> None:
        # A line that wrapped could not be redrawn.
        width = self._width() or 100
        cells = min(BAR_CELLS, width - len(self._title) - 58)  # room for the longest figures
        if self._total and cells >= 5:
            unicode = (sys.stdout.encoding or "").lower().startswith("utf")
            full, empty = "█░" if unicode else "#-"
            parts = [(full * (cells * steps // self._total)).ljust(cells, empty)[:cells], *parts]
        line = "  ".join([self._title, *parts]).ljust(self._drawn)[:width]
        print(f"\r{line}", end="", flush=True)
        self._drawn = len(line)

    def end_training(self) -> None:
        """Stop the throughput's clock, which validation should not slow."""
        self._speed = self._throughput()

    def close(self) -> None:
        """Erase the bar."""
        if self._drawn:
            print(f"\r{' ' * self._drawn}\r", end="", flush=True)
            self._drawn = 0

    def summarize(self, results: Results) -> None:
        figures = [f"{name} {value:.4g}" for name, value in scalars(results).items()]
        seconds = time.monotonic() - self._began
        lines, width = [self._title], self._width() or math.inf
        for figure in (*figures, *self._speed, f"{seconds:.1f} s"):
            if len(lines[-1]) + 2 + len(figure) > width:  # the terminal would break it anywhere
                lines.append(" " * len(self._title))
            lines[-1] += f"  {figure}"
        if self._visible:
            print(*lines, sep="\n", flush=True)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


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
