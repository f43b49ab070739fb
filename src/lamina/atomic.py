"""Replacing a file so that readers see either all of the old one or all of the new one."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(
    target: Path, temporary: Path, opener: Callable[[str, int], int] | None = None
) -> Iterator[BinaryIO]:
    """Create `temporary`, and rename it to `target` once it is written. A failure removes it."""
    try:
        with open(temporary, "xb", opener=opener) as file:
            yield file
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
