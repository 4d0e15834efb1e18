"""Holds an executor's backlog back while it is paused, or over its rate."""

import threading
from collections.abc import Callable

from supervisors import ActorSystem
from supervisors.lowlevel import guarded

TOKEN_TOLERANCE = 1e-3
"""A token this close to whole counts as whole, since times are rounded to a microsecond."""


class Gate:
    """A token bucket that starts full, and calls `on_open` whenever a call may start again."""

    def __init__(
        self, system: ActorSystem, rate: float | None, burst: int, on_open: Callable[[], object]
    ) -> None:
        self.is_paused = self._is_refilling = False
        self._timers, self._now, self._on_open = system.timers, system.clock.monotonic, on_open
        self._rate, self._burst = rate, burst
        self._tokens, self._filled_at = float(burst), self._now()
        self._lock = guarded(threading.Lock())  # Two workers must not spend one token.

    @property
    def is_shut(self) -> bool:
        return self.is_paused or self._is_refilling

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._on_open()

    def admit(self) -> bool:
        """Spend a token, if a call may start now."""
        if self.is_paused or self._rate is None:
            return not self.is_paused
        with self._lock:
            now = self._now()
            self._tokens = min(self._burst, self._tokens + (now - self._filled_at) * self._rate)
            self._filled_at = now
            if self._tokens >= 1 - TOKEN_TOLERANCE:
                self._tokens -= 1
                return True
            if not self._is_refilling:
                self._is_refilling = True
                self._timers.after((1 - self._tokens) / self._rate, Gate._end_refill, self)
            return False

    def refund(self) -> None:
        with self._lock:
            self._tokens += 1

    def _end_refill(self) -> None:
        self._is_refilling = False
        self._on_open()
