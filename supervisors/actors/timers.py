"""One thread that fires every timer of a system.

Other threads only append to a queue; the heaps belong to whoever fires. So adding a timer takes
no lock that workers could pile up behind.
"""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Any

from supervisors.actors.lifetime import Wakeup
from supervisors.interrupts import guarded, run_shielded
from supervisors.log import Log, log

MAX_SLEEP = 1.0  # Bounds how late a jump of the wall clock, or a suspend, is noticed.
MIN_SLEEP = 0.001  # Timers this close together share one wake-up.
MIN_STEP_BACK = 60.0  # The wall clock counts as set back only by more than this.

_WHEN, _ORDER, _CALLBACK, _ARGUMENT, _LINE = range(5)


class Timer(list[Any]):
    """A call that is waiting for its time. It is a list so that the heap compares it in C."""

    __slots__ = ()

    @property
    def when(self) -> float:
        when: float = self[_WHEN]
        return when

    def cancel(self) -> None:
        """Drop the call. One that is being fired at this moment may still happen."""
        if self[_CALLBACK] is not None:
            self[_CALLBACK] = self[_ARGUMENT] = None
            self[_LINE].cancelled += 1


class _Timeline:
    """The timers that follow one clock."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.incoming: deque[Timer] = deque()
        self.heap: list[Timer] = []
        self.cancelled = 0
        self.wakes_at = math.inf

    def tidy(self) -> float:
        """Take in new timers, shed cancelled ones, and return the earliest time."""
        # Count first, or a timer added and cancelled meanwhile could stay in the heap uncounted.
        heap, incoming, cancelled = self.heap, self.incoming, self.cancelled
        for _ in range(len(incoming)):
            heappush(heap, incoming.popleft())
        if cancelled * 2 > len(heap):
            self.cancelled -= cancelled
            heap[:] = [timer for timer in heap if timer[_CALLBACK] is not None]
            heapify(heap)
        while heap and heap[0][_CALLBACK] is None:
            heappop(heap)
            self.cancelled -= 1
        return float(heap[0][_WHEN]) if heap else math.inf

    def fire_due(self) -> None:
        self.tidy()
        heap, now = self.heap, self.now()
        while heap and heap[0][_WHEN] <= now:
            timer = heappop(heap)
            # The argument is read first: `cancel` clears it last.
            argument, callback = timer[_ARGUMENT], timer[_CALLBACK]
            if callback is None:
                self.cancelled -= 1
                continue
            timer[_CALLBACK] = timer[_ARGUMENT] = None
            try:
                callback(argument)
            except Exception as error:
                log.error("timer_failed", exc_info=error)


class Timers:
    """Calls `callback(argument)` at a time, on the timer thread. Callbacks must not block."""

    def __init__(self, monotonic: Callable[[], float], wall_time: Callable[[], float]) -> None:
        self._monotonic, self._wall_time = monotonic, wall_time
        self.driven = False
        """True when a manual clock fires the timers, and there is no thread."""
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child has no timer thread, and none of the actors."""
        self._steady = _Timeline(self._monotonic)
        self._wall = _Timeline(self._wall_time)
        self._next_step = _Timeline(self._monotonic)
        self._order = itertools.count()
        self._wakeup = Wakeup()
        # Two first timers must not start a thread each.
        self._has_thread = guarded(threading.Lock())
        self._closed = False
        self._step_watchers: list[Callable[[], object]] = []
        self._wall_offset = self._wall_time() - self._monotonic()

    def __len__(self) -> int:
        """How many timers are held, cancelled ones that are not yet shed included."""
        return sum(len(line.heap) + len(line.incoming) for line in (self._steady, self._wall))

    def after(self, seconds: float, callback: Callable[[Any], object], argument: object) -> Timer:
        return self.at(self._monotonic() + seconds, callback, argument)

    def at(
        self, when: float, callback: Callable[[Any], object], argument: object, wall: bool = False
    ) -> Timer:
        """Fire when the monotonic clock, or with `wall` the wall clock, reaches `when`."""
        line = self._wall if wall else self._steady
        timer = Timer((when, next(self._order), callback, argument, line))
        line.incoming.append(timer)
        if when < line.wakes_at and not self.driven:
            self.wake()
        return timer

    def next_step(self, callback: Callable[[Any], object], argument: object) -> Timer:
        """Fire when a manual clock is next advanced, so that a zero delay cannot loop for ever."""
        timer = Timer((-math.inf, next(self._order), callback, argument, self._next_step))
        self._next_step.incoming.append(timer)
        return timer

    def begin_step(self) -> None:
        """For a manual clock: fire the timers that waited for this step."""
        self._next_step.fire_due()

    def watch_steps_back(self, watcher: Callable[[], object]) -> None:
        """Call it, as a timer is called, when the wall clock has been set back by over a minute."""
        self._step_watchers.append(watcher)

    def unwatch_steps_back(self, watcher: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):
            self._step_watchers.remove(watcher)

    def fire_due(self) -> None:
        """Fire the timers whose time has come. Only one thread may call this."""
        before, self._wall_offset = self._wall_offset, self._wall_time() - self._monotonic()
        if self._wall_offset < before - MIN_STEP_BACK:
            for watcher in self._step_watchers.copy():
                watcher()
        self._steady.fire_due()
        self._wall.fire_due()

    def earliest(self) -> tuple[float, float]:
        """The next time on the monotonic clock and on the wall clock, for whoever fires."""
        return self._steady.tidy(), self._wall.tidy()

    def wake(self) -> None:
        """Make the thread look at its timers, starting it if need be."""
        if not self._has_thread.locked() and not self._closed:
            run_shielded(self._start_thread)
        self._wakeup.notify()

    def close(self) -> None:
        self._closed = True
        self._wakeup.notify()

    def _start_thread(self) -> None:
        if self._has_thread.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name="actor-timers", daemon=True).start()
            except RuntimeError as error:  # The caller is halfway through a change, and goes on.
                self._has_thread.release()
                if threading.main_thread().is_alive():
                    log.error("timer_failed", exc_info=error)

    def _serve(self) -> None:
        lines = (self._steady, self._wall)
        while not self._closed:
            self.fire_due()
            sleep = min(MAX_SLEEP, *(line.tidy() - line.now() for line in lines))
            sleep = max(sleep, MIN_SLEEP) if sleep > 0 else 0
            for line in lines:
                line.wakes_at = line.now() + sleep
            # A timer added since `tidy` compared itself with the old `wakes_at`.
            if any(line.incoming for line in lines):
                sleep = min(sleep, MIN_SLEEP)
            self._wakeup.wait(sleep)
        for line in lines:
            line.heap.clear()
            line.incoming.clear()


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
