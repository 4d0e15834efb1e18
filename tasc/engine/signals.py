"""The signals of a process that exists to run a runtime."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any, Self

from tasc.engine.engine import Engine
from tasc.engine.reloading import begin_reload


class Signals:
    """Handlers only set flags, since they may interrupt the holder of any lock."""

    def __init__(self) -> None:
        self.should_stop = self._had_stop_signal = self._should_reload = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def take(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._handle(number, self._on_stop_signal)

    def take_sighup(self) -> None:
        if hasattr(signal, "SIGHUP"):
            self._handle(signal.SIGHUP, self._on_sighup)

    def ask_to_stop(self) -> None:
        self.should_stop = True

    def wait_for_stop(self) -> None:
        while not self.should_stop:
            time.sleep(0.1)

    def is_over(self, engine: Engine, deadline: float) -> bool:
        """To be asked often. It begins a reload if one was asked for."""
        if self._should_reload:
            self._should_reload = False
            begin_reload(engine)
        return self.should_stop or engine.is_stopping or time.monotonic() >= deadline

    def _handle(self, number: int, handler: Callable[..., None]) -> None:
        self._earlier.setdefault(number, signal.signal(number, handler) or signal.SIG_DFL)

    def _on_sighup(self, *_: object) -> None:
        if _has_lost_its_terminal():
            self.should_stop = True
        else:
            self._should_reload = True

    def _on_stop_signal(self, *_: object) -> None:
        if self._had_stop_signal:
            os.write(2, b"tasc: a second signal; exiting at once\n")
            os._exit(1)
        self.should_stop = self._had_stop_signal = True


def _has_lost_its_terminal() -> bool:
    """Closing a terminal sends SIGHUP too, and must not leave the process running unseen."""
    try:
        os.write(2, b"")
    except OSError:
        return True
    return False
