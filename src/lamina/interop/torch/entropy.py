"""What the system gives anew at each call, and a recording would fix: entropy and the time."""

import contextlib
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any, NoReturn, Self
from unittest import mock

from lamina.errors import ConversionError
from lamina.interop.torch.lines import is_installed
from lamina.interop.torch.snapshot import Snapshot

RANDOMNESS = (
    "it draws or seeds random numbers outside PyTorch's operators, which would be fixed at "
    "import; use torch.rand and torch.where"
)
_CLOCKS = [
    name + unit
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time")
    for unit in ("", "_ns")
]


class _Time(float):
    """A reading of a clock. It can be computed with and logged, but decides nothing."""

    def _derived(self, *_: Any) -> Self:
        return self

    def _combined(self, other: Any) -> Any:
        return self if isinstance(other, int | float) else self._decide()

    def _decide(self, *_: Any) -> NoReturn:
        raise ConversionError("it depends on the clock, whose time would be fixed at import")

    __abs__ = __neg__ = __round__ = _derived  # type: ignore[assignment]
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _combined
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _combined
    __bool__ = __int__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _decide


@contextlib.contextmanager
def without_entropy(snapshot: Snapshot) -> Iterator[None]:
    """Within this, the module of `snapshot` can neither draw on the system nor act on the time."""
    thread: int | None = threading.get_ident()
    seed, urandom = random.Random.seed, os.urandom

    def is_users_call(depth: int) -> bool:
        """Libraries read the clock and make generators for their own ends."""
        path = sys._getframe(depth + 1).f_code.co_filename
        return threading.get_ident() == thread and not is_installed(path)

    def clock(read: Callable[[], float]) -> Callable[..., float]:
        return lambda *_: _Time(read()) if is_users_call(1) else read()

    def seeding(generator: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and (is_users_call(1) or is_users_call(2)):  # the latter through `__init__`
            raise ConversionError(RANDOMNESS)
        seed(generator, a, version)

    def drawing(size: int) -> bytes:
        is_for_uuid = sys._getframe(1).f_globals.get("__name__") == "uuid"
        if is_users_call(1 + is_for_uuid):
            raise ConversionError(RANDOMNESS)
        return urandom(size)

    def drawing_seed(size: int) -> bytes:
        """`np.random.default_rng()` and `secrets` start here."""
        if threading.get_ident() == thread:
            raise ConversionError(RANDOMNESS)
        return urandom(size)

    clocks: dict[str, Any] = {name: clock(getattr(time, name)) for name in _CLOCKS}
    stand_ins = {urandom: drawing, **{getattr(time, name): x for name, x in clocks.items()}}
    snapshot.replace(BuiltinFunctionType, lambda function: stand_ins.get(function, function))
    with (
        mock.patch.multiple(time, **clocks),
        mock.patch.object(os, "urandom", drawing),
        mock.patch.object(random, "_urandom", drawing_seed),
        mock.patch.object(random.Random, "seed", seeding),
    ):
        try:
            yield
        finally:
            thread = None  # a file that was imported meanwhile keeps the stand-ins
