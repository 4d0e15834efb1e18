"""A sleep inside a call, on the system's clock. To a manual clock a sleeping call is idle."""

import math
import threading
from typing import Self

from supervisors import ActorSystem
from supervisors.lowlevel import Timer, Waiters, block, guarded, suspend, wake_all
from tasc.execution.call import Call


class Sleep:
    def __init__(
        self, call: Call, system: ActorSystem, seconds: float, *, ends_on_signal: bool
    ) -> None:
        self._call = call
        self._system = system
        self._seconds = seconds
        self._ends_on_signal = ends_on_signal
        self._timer: Timer | None = None
        self._waiters: Waiters = []
        self._over = seconds <= 0
        # If the timer fires before the sleep starts, the call must stay marked busy, or
        # `ManualClock` advances too early.
        self._lock = guarded(threading.Lock())

    def __enter__(self) -> Self:
        if 0 < self._seconds < math.inf:
            self._timer = self._system.timers.after(self._seconds, Sleep._wake, self)
        if self._ends_on_signal:
            self._call.watch(self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        self._wake()
        if self._timer is not None:
            self._timer.cancel()
        if self._ends_on_signal:
            self._call.unwatch(self._wake)

    def wait(self) -> None:
        self._mark_idle()
        block(self._waiters, lambda: self._over, None)

    async def await_end(self) -> None:
        self._mark_idle()
        await suspend(self._waiters, lambda: self._over)

    def _mark_idle(self) -> None:
        with self._lock:
            if not self._over and self._call_goes_on():
                self._system.workers.release(self._call.token)

    def _wake(self) -> None:
        with self._lock:
            if not self._over and self._call_goes_on():
                self._system.workers.hold(self._call.token)
            self._over = True
        wake_all(self._waiters)

    def _call_goes_on(self) -> bool:
        """False in a thread or an asyncio task that has outlived the call which started it."""
        return self._call.function is not None
