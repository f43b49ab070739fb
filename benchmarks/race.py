"""Timing contestants against each other: a process each, in interleaved rounds."""

import multiprocessing
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROUND_SECONDS = 0.3
SETTLE_SECONDS = 0.25
"""Long enough for the threads of the contestant before to stop spinning."""
TOLERANCE = 1e-3

_calls = []


class Result(NamedTuple):
    seconds: float
    """The median of the rounds."""
    spread: float
    """Their interquartile range, as a share of the median."""
    start: float
    """The seconds from an empty process, imports done, to the first result."""
    megabytes: float
    """The process's peak resident memory."""


def set_environment() -> None:
    """For the processes to come: no telemetry, no progress bars, and no override of a BLAS."""
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def elsewhere(function: Callable, *arguments):
    """`function(*arguments)`, in a new process."""
    with _process() as process:
        return process.submit(function, *arguments).result()


def begin(prepare: Callable) -> tuple[np.ndarray, float]:
    """The output, or the losses of two steps: the second also checks gradients and update."""
    start = time.perf_counter()
    _calls[:] = [prepare()]
    first = _calls[0]()
    seconds = time.perf_counter() - start
    outputs = np.array([first, _calls[0]()])
    for _ in range(3):  # what only repeated calls compile belongs in a warm cache too
        _calls[0]()
    return outputs, seconds


def median_seconds(call: Callable, seconds: float = ROUND_SECONDS) -> float:
    """Very short calls are timed in runs, or the clock and the list of times would be measured."""
    call()
    run, times = max(1, round(20e-6 / timeit.timeit(call, number=1))), []
    timer, end = timeit.Timer(call, "import gc; gc.enable()"), time.perf_counter() + seconds
    while time.perf_counter() < end:
        times.append(timer.timeit(run) / run)
    return statistics.median(times)


def _round() -> float:
    return median_seconds(_calls[0])


def peak_megabytes() -> float:
    """Linux only. `getrusage` would report the parent's peak, which a child inherits."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if "VmHWM" in line), np.nan)


def median_and_spread(times: list[float]) -> tuple[float, float]:
    low, middle, high = np.percentile(times, [25, 50, 75])
    return middle, (high - low) / middle


def require_agreement(title: str, outputs: dict[str, np.ndarray]) -> None:
    for name, theirs in outputs.items():
        difference = np.abs(outputs["Lamina"] - theirs).max() / np.abs(theirs).max()
        if not difference < TOLERANCE:
            raise SystemExit(f"{title}: {name} and Lamina differ by {difference:.1e}")


def processes(stack: ExitStack, names: Iterable[str]) -> dict[str, ProcessPoolExecutor]:
    return {name: stack.enter_context(_process()) for name in names}


def race(
    title: str,
    entrants: dict[str, Callable],
    rounds: int,
    running: dict[str, ProcessPoolExecutor] | None = None,
) -> dict[str, Result]:
    """Processes that are already `running` save time, but spoil the start-up and memory figures."""
    with ExitStack() as stack:
        hosts = running or processes(stack, entrants)
        begun = {name: hosts[name].submit(begin, each).result() for name, each in entrants.items()}
        require_agreement(title, {name: outputs for name, (outputs, _) in begun.items()})
        times = {name: [] for name in entrants}
        for _ in range(rounds):
            for name in entrants:
                time.sleep(SETTLE_SECONDS)
                times[name].append(hosts[name].submit(_round).result())
        results = {}
        for name in entrants:
            memory = hosts[name].submit(peak_megabytes).result()
            results[name] = Result(*median_and_spread(times[name]), begun[name][1], memory)
    return results
