"""The workers of one barrier stage, joined by Gloo's collectives."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import numpy as np
from pyspark import BarrierTaskContext

from lamina.errors import StateError, needs_extra

LOOPBACK = "127.0.0.1"
MEETING = timedelta(minutes=1)
PATIENCE = timedelta(days=7)
"""A slow worker is no failure. Spark notices a dead one, and then ends the others."""


class WorkerLost(StateError):
    """Another worker left, for a reason that it or Spark will give."""


class _Rendezvous:
    """Gloo's store. All workers set as many keys, so each `set_tcp` can be one `allGather`."""

    def __init__(self, task: BarrierTaskContext) -> None:
        self._task = task
        self._entries: dict[str, bytes] = {}

    def set_tcp(self, key: str, value: bytes) -> None:
        for entry in self._task.allGather(f"{key} {value.hex()}"):
            name, digits = entry.split()
            self._entries[name] = bytes.fromhex(digits)

    def get_tcp(self, key: str) -> bytes:
        return self._entries[key]

    def wait(self, keys: list[str]) -> None:
        """They all came with `set_tcp`."""


class Group:
    """Every worker must make the same calls in the same order. Only numbers are exchanged."""

    def __init__(self, task: BarrierTaskContext, is_local: bool) -> None:
        addresses = [info.address for info in task.getTaskInfos()]
        self.rank, self.size = task.partitionId(), len(addresses)
        if self.size == 1:
            return
        with needs_extra("spark"):
            from xoscar.collective import xoscar_pygloo as gloo
        host = LOOPBACK if is_local else _host(addresses[self.rank])
        self._gloo, self._context = gloo, gloo.rendezvous.Context(self.rank, self.size)
        self._context.setTimeout(MEETING)
        # Gloo's own TCP transport exists only on Linux. Elsewhere xoscar builds the one on libuv.
        transport = gloo.transport.tcp if gloo.transport_tcp_available() else gloo.transport.uv
        try:
            device = transport.CreateDevice(transport.attr(host))
            self._context.connectFullMesh(gloo.rendezvous.CustomStore(_Rendezvous(task)), device)
        except RuntimeError as error:
            raise WorkerLost(
                f"the worker on {host} could not connect to the others; executors must be able to "
                f"reach each other on any TCP port ({error})"
            ) from error
        self._context.setTimeout(PATIENCE)

    def add(self, array: np.ndarray) -> np.ndarray:
        """Make a contiguous `array` the sum of everyone's, with the same bits on each worker."""
        if self.size > 1 and array.size:
            kind = getattr(self._gloo, f"gloo{array.dtype.name.title()}")
            self._call("allreduce", array, array, kind)
        return array

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrite a contiguous `array` with the first worker's."""
        if self.size > 1 and array.size:
            octets = array.reshape(-1).view(np.uint8)
            self._call("broadcast", octets, octets, self._gloo.glooUint8)

    def gather(self, array: np.ndarray) -> list[np.ndarray]:
        """Everyone's `array`, flattened. They may differ in size."""
        sizes = self.add(np.where(np.arange(self.size) == self.rank, array.size, 0))
        table = np.zeros((self.size, sizes.max()), array.dtype)
        table[self.rank, : array.size] = array.ravel()
        return [row[:size] for row, size in zip(self.add(table), sizes, strict=True)]

    def _call(self, name: str, source: np.ndarray, target: np.ndarray, kind: object) -> None:
        assert source.flags.c_contiguous and target.flags.writeable
        addresses = source.ctypes.data, target.ctypes.data
        try:
            getattr(self._gloo, name)(self._context, *addresses, source.size, kind)
        except RuntimeError as error:
            raise WorkerLost(f"worker {self.rank} lost touch with another: {error}") from error

    def close(self) -> None:
        if self.size > 1:
            self._context.closeConnections()
            del self._context


@contextlib.contextmanager
def joined(task: BarrierTaskContext, is_local: bool) -> Iterator[Group]:
    """If the block fails, leaving the group ends the others' wait with `WorkerLost`."""
    with _never_preempting(), contextlib.closing(Group(task, is_local)) as group:
        yield group
        with contextlib.suppress(WorkerLost):  # closing discards what others have yet to read
            group.add(np.zeros(group.size))


@contextlib.contextmanager
def _never_preempting() -> Iterator[None]:
    """Linux's batch policy for this thread, which Gloo's network thread inherits.

    That thread spins while ours holds a lock. With no core to spare, it would else push ours aside
    and spin for a whole time slice, which is several times as long as a small all-reduce.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _host(address: str) -> str:
    """Spark gives a host, perhaps with a port, and IPv6 addresses in brackets."""
    return address[1:].partition("]")[0] if address[0] == "[" else address.partition(":")[0]
