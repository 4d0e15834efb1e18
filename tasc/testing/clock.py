"""A clock that tests move by hand."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from datetime import datetime, timedelta

from supervisors import ActorSystem, Clock
from supervisors.lowlevel import guarded, run_or_repair, run_shielded
from tasc.errors import InvalidSetting, TascError
from tasc.execution.call import running_call
from tasc.execution.env import envs
from tasc.execution.sleep import Sleep
from tasc.settings import options
from tasc.settings.durations import Duration, to_seconds

_TOLERANCE = 5e-7  # Sums of floats miss by less, and no duration is finer than a microsecond.


class ManualClock(Clock):
    """A `clock` for `Runtime` that stands still until it is advanced.

    `start` is a datetime with a zone, or ISO 8601 text; by default it is the present. A call that
    blocks on anything but this clock is given `patience` real seconds, and then taken to be hung.
    """

    def __init__(self, start: datetime | str | None = None, *, patience: float = 5.0) -> None:
        moment = datetime.now().astimezone().replace(microsecond=0) if start is None else start
        if isinstance(moment, str):
            moment = options.read_one("start", moment, options.iso_time)
        if not isinstance(moment, datetime) or moment.utcoffset() is None:
            raise InvalidSetting("start", start, 'give a zone, as in "2025-01-01T00:00Z"')
        if not isinstance(patience, int | float):
            raise InvalidSetting("patience", patience, "pass a number of seconds")
        self._zone = moment.tzinfo
        self._wall_at_zero = self._wall = moment.timestamp()
        self._elapsed = 0.0
        self._patience = patience
        self._systems: weakref.WeakSet[ActorSystem] = weakref.WeakSet()
        self._advancing = guarded(threading.Lock())  # Only one thread may fire timers.

    def monotonic(self) -> float:
        return self._elapsed

    def time(self) -> float:
        return self._wall

    def drives(self, system: ActorSystem) -> bool:
        self._systems.add(system)
        return True

    def now(self) -> datetime:
        """The wall clock, in the zone of `start`."""
        return datetime.fromtimestamp(self._wall, self._zone)

    def advance(self, duration: Duration = "0s") -> None:
        """Settle pending work, run all that falls due in order, and return when all is idle.

        A task with a zero interval runs once.
        """
        seconds = 0.0 if duration == 0 else options.read_one("duration", duration, to_seconds)
        self._check_may_block()
        self._move_shielded(self._advance, seconds)

    async def aadvance(self, duration: Duration = "0s") -> None:
        """Like `advance`, while the event loop goes on. For tests under `async with`."""
        import asyncio

        await asyncio.to_thread(self.advance, duration)

    def jump_wall(self, delta: timedelta) -> None:
        """Move the wall clock alone, either way, and run what that makes due."""
        if not isinstance(delta, timedelta):
            raise InvalidSetting("delta", delta, "pass a timedelta")
        self._check_may_block()
        self._move_shielded(self._jump_wall, delta.total_seconds())

    def sleep(self, seconds: float) -> None:
        """In a callback or a job: block on this clock, deaf to cancellation, as a hung call is."""
        call = running_call.get(None)
        if call is None:
            raise TascError("sleep() is for callbacks and jobs; a test calls advance()")
        call.executor.env.forbid_blocking("sleep()", "await tasc.current().asleep()")
        with Sleep(call, call.executor.env.system, seconds, ends_on_signal=False) as sleep:
            sleep.wait()

    def _move_shielded(self, move: Callable[[float], None], seconds: float) -> None:
        """Timers fire inside `move`, so an interrupt ends it only between two of them."""
        is_interrupted = threading.Event()

        def run() -> None:
            with self._advancing, contextlib.suppress(InterruptedError):
                self._is_interrupted = is_interrupted.is_set
                self._settle()
                move(seconds)

        run_or_repair(is_interrupted.set, run_shielded, run)

    def _advance(self, seconds: float) -> None:
        end = round(self._elapsed + seconds, 6)
        for system in list(self._systems):
            system.timers.begin_step()
        self._run_until(end)

    def _jump_wall(self, seconds: float) -> None:
        self._wall_at_zero += seconds
        self._wall += seconds
        for system in list(self._systems):
            system.timers.fire_due()
        self._run_until(self._elapsed)

    def _check_may_block(self) -> None:
        for env in list(envs):
            if env.system.clock is self:
                env.forbid_blocking("advance()", "await aadvance()")
                if env.is_inside():
                    raise TascError(
                        "a callback would wait for itself; move the clock from the test"
                    )

    def _run_until(self, end: float) -> None:
        while True:
            self._settle()
            times = [system.timers.earliest() for system in list(self._systems)]
            steady = min((pair[0] for pair in times), default=math.inf)
            wall = min((pair[1] for pair in times), default=math.inf)
            when = min(steady, wall - self._wall_at_zero)
            if when > end + _TOLERANCE:
                self._move_to(end)
                return
            self._move_to(when)
            if wall - self._wall_at_zero <= self._elapsed + _TOLERANCE:
                self._wall = max(self._wall, wall)
            for system in list(self._systems):
                system.timers.fire_due()

    def _move_to(self, elapsed: float) -> None:
        self._elapsed = max(self._elapsed, elapsed)
        self._wall = max(self._wall, round(self._wall_at_zero + self._elapsed, 6))

    def _settle(self) -> None:
        # The default system too, since that is where a subscriber from `Actor.start` runs.
        pools = [system.workers for system in (*self._systems, ActorSystem.default())]
        seen, since, pause = None, time.monotonic(), 0.0
        while not self._is_interrupted():
            turns = [pool.turns for pool in pools]
            busy = [pool.holds() for pool in pools]
            # Work that passed from one pool to another in between shows in `turns`.
            if not any(busy) and not any(pool.holds() for pool in pools):
                if turns == [pool.turns for pool in pools]:
                    return
            elif (turns, busy) != seen:
                seen, since, pause = (turns, busy), time.monotonic(), 0.0
            elif time.monotonic() - since > self._patience:
                for pool, tokens in zip(pools, busy, strict=True):
                    for token in tokens:
                        pool.release(token)
            time.sleep(pause)
            pause = min(pause * 2 + 2e-5, 0.005)
        raise InterruptedError
