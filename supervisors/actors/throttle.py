"""A limit on how many log events of one kind are written."""

import threading

from supervisors.actors.timers import Timer, Timers
from supervisors.locks import guarded
from supervisors.log import Log


class Throttle:
    """Logs the first few events of each name in a window, then how many more there were."""

    BURST = 10
    WINDOW_SECONDS = 10.0

    def __init__(self, log: Log, timers: Timers, **fields: object) -> None:
        self._log = log
        self._timers = timers
        self._fields = fields
        self._counts: dict[str, int] = {}
        self._window: Timer | None = None
        # A count added during a flush would never be reported.
        self._lock = guarded(threading.Lock())

    def emit(self, level: int, event: str, **fields: object) -> None:
        with self._lock:
            count = self._counts[event] = self._counts.get(event, 0) + 1
            if self._window is None:
                self._window = self._timers.after(self.WINDOW_SECONDS, Throttle.flush, self)
        if count <= self.BURST:
            self._log.emit(level, event, **self._fields, **fields)

    def flush(self) -> None:
        """End the window, and report what it held back."""
        with self._lock:
            counts, self._counts = self._counts, {}
            if self._window is not None:
                self._window.cancel()
                self._window = None
        for event, count in counts.items():
            if count > self.BURST:
                self._log.warning(
                    "log_events_suppressed", **self._fields, name=event, count=count - self.BURST
                )
