"""Holding back Ctrl-C and SIGTERM until a run's state is whole, and saved."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class Interrupted(BaseException):
    """Unwinds the run. Like KeyboardInterrupt, it passes a user's `except Exception`."""


class Interruptions:
    """While `held`, a signal is only noted, and `release` acts on it. A second acts at once."""

    def __init__(self) -> None:
        self.held = False
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def release(self) -> None:
        self.held = False
        if self._received:
            raise Interrupted

    def run(self, work: Callable[[], None], save: Callable[[], None]) -> None:
        """A signal ends `work`, calls `save`, and then has the effect that it would have had."""
        try:
            self._install()
            work()
            self.held = True  # from here on, nothing would catch `Interrupted`
        except Interrupted:
            save()
        finally:
            self._uninstall()
        if self._received:
            signal.raise_signal(self._received)
            if self._previous[self._received] is signal.SIG_DFL:
                raise SystemExit(128 + self._received)  # a container's first process ignores it

    def _install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._previous[number] = handler
                    signal.signal(number, self._receive)

    def _uninstall(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        # A forked worker inherits this handler. Schedulers may repeat SIGTERM, and mean no haste.
        if os.getpid() != self._process or (self._received and number == signal.SIGINT):
            self._uninstall()
            signal.raise_signal(number)
        elif not self._received:
            self._received = number
            # The same signal may kill a DataLoader's workers, and its handler would then raise.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
            if not self.held:
                raise Interrupted
