"""How much of the machine this process may use, by its own limits and by its container's."""

import contextlib
import ctypes
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def available_cores(root: Path = ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = _group_limits(root, ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in limits)])


def memory_limit(root: Path = ROOT) -> int:
    """In bytes. Swap does not count: kernels that ran from it would never finish."""
    limits = [limit for (limit,) in _group_limits(root, ["memory.max"], ["memory.limit_in_bytes"])]
    if sys.platform != "win32":
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            limits.append(resource.getrlimit(kind)[0])
    return min([limit for limit in limits if limit > 0], default=1 << 47)


def _group_limits(root: Path, unified: list[str], legacy: list[str]) -> Iterator[list[int]]:
    """The numbers in these files of the process's control group, and of each group above it."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents):
                folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # "max" and -1 are no limit
                    texts = [(folder / n).read_text() for n in (legacy if controllers else unified)]
                    numbers = [int(word) for word in " ".join(texts).split()]
                    if min(numbers) > 0:
                        yield numbers


def release_code(library: str) -> None:
    """On Linux, unmap a library's code and constants. Pages that are needed again come back."""
    # Only mappings that cannot be written, and never were: the others no longer match the file.
    pattern = rf"^(\w+)-(\w+) r-.p .*/{re.escape(library)}\n(?:[A-Z].*\n)*?Anonymous: +(\d+)"
    with contextlib.suppress(OSError):
        for *span, changed in re.findall(
            pattern.encode(), Path("/proc/self/smaps").read_bytes(), re.M
        ):
            start, end = (int(address, 16) for address in span)
            if int(changed) == 0:
                advise = ctypes.CDLL(None).madvise
                advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
