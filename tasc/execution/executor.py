"""Admits calls up to a limit, runs them on the actor system's workers, and times them out.

A *slot* is the right to run one call. A *lane* is a worker that takes calls from the backlog for
a while. Whoever removes a call from `running` decides its fate: its own thread as it returns, or
a timeout or a cancellation just before.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from types import CoroutineType
from typing import Protocol

from supervisors.lowlevel import Timer, Waiters, block, wake_all
from tasc.errors import Stuck, TimedOut
from tasc.execution.call import UNFINISHED, Call, running_call, tidied
from tasc.execution.env import ExecutionEnv
from tasc.settings.durations import format_duration

CALLS_IN_A_TURN = 64  # Then the worker serves the other schedulers and actors.
MAX_ABANDONED_EACH = 3
MAX_ABANDONED = 256

_set_running_call = running_call.set


class Backlog(Protocol):
    def append(self, call: Call, /) -> None: ...
    def popleft(self) -> Call: ...
    def __len__(self) -> int: ...


class Executor:
    """The calls of one scheduler or pool. The backlog is unbounded."""

    def __init__(self, env: ExecutionEnv, limit: int, backlog: Backlog | None = None) -> None:
        self.env = env
        self.limit = limit
        self.backlog: Backlog = deque() if backlog is None else backlog
        self.running: dict[Call, bool] = {}
        self.abandoned: dict[Call, bool] = {}
        """The calls that have not returned, and whether each was cancelled or else timed out."""
        self.draining = False
        """While true, a call ends unstarted unless it `runs_while_draining`."""
        self._workers = env.system.workers
        self._now = env.system.clock.monotonic
        self._slots = [None] * limit
        self._summoned = False
        self._idlers: Waiters = []
        self._alarm: Timer | None = None
        self._alarm_at = math.inf
        # Off the hot path. It orders a timeout, a cancellation and a late return of one call.
        self._lock = threading.Lock()

    def submit(self, call: Call) -> None:
        try:
            self.backlog.append(call)
            # A lane clears the flag, and returns its slot, before it looks at the backlog.
            if not self._summoned and self._slots:
                self._summon()
        except BaseException:  # A Ctrl-C may have left the flag up, with no lane on its way.
            self._summon()
            raise

    def cancel(self, call: Call) -> None:
        """Afterwards the call is `abandoned`, or it is over, or it will never start."""
        self._abandon(call, None)

    def allow(self, call: Call, seconds: float) -> None:
        """Start a running call's timeout again."""
        call.deadline = deadline = self._now() + seconds
        self._set_alarm(deadline)

    def refusal(self, abandoned: int) -> Stuck | None:
        """Why a task or job with this many abandoned calls may start no more, if it may not."""
        if abandoned < (1 if len(self.abandoned) >= MAX_ABANDONED else MAX_ABANDONED_EACH):
            return None
        return Stuck(
            f"not started, since {abandoned} abandoned call(s) have not returned; give blocking "
            'calls a timeout of their own, or use isolation="process", which can be killed'
        )

    def is_idle(self) -> bool:
        # The backlog is read on both sides: a call may leave it, or end and add one, in between.
        return not self.backlog and len(self._slots) == self.limit and not self.backlog

    def wait_until_idle(self, deadline: float) -> bool:
        """Block until no call waits or runs, or until `time.monotonic()` reaches the deadline."""
        return self._wait_for(self.is_idle, deadline)

    def wait_for_cancelled(self, deadline: float) -> bool:
        """Likewise, until the calls that were cancelled, not timed out, have returned."""
        return self._wait_for(lambda: not any(list(self.abandoned.values())), deadline)

    def cancel_all(self) -> None:
        for call in list(self.running):
            self.cancel(call)

    def _wait_for(self, ready: Callable[[], bool], deadline: float) -> bool:
        while not block(self._idlers, ready, deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                return False
        return True

    def close(self) -> None:
        with self._lock:
            self._alarm_at = math.inf
            if self._alarm is not None:
                self._alarm.cancel()

    # Running

    def _summon(self) -> None:
        self._summoned = True
        self._workers.submit(self._lane)

    def _lane(self) -> None:
        self._summoned = False
        backlog, slots, running, now = self.backlog, self._slots, self.running, self._now
        thread = threading.get_ident()
        for _ in range(CALLS_IN_A_TURN):
            try:
                slots.pop()
            except IndexError:
                break
            try:
                call = backlog.popleft()
            except IndexError:
                self._free_slot()
                break
            # This call may block, so another lane must stand ready for the rest.
            if backlog and not self._summoned and slots:
                self._summon()
            call.token = call.place = thread
            call.started = started = now()
            call.deadline = deadline = started + call.timeout
            running[call] = True
            if deadline < self._alarm_at:
                self._set_alarm(deadline)
            # Read after entering `running`: `cancel` sets the flag first and then looks there.
            if not call.cancelled and (not self.draining or call.runs_while_draining):
                context = Context()
                context.run(_set_running_call, call)
                try:
                    value = context.run(call.function, *call.args)
                except BaseException as error:
                    call.error = error
                else:
                    if type(value) is CoroutineType:
                        call.token = call
                        self._workers.busy.add(call)
                        self.env.loop.run(call, value, context)
                        continue
                    call.value, call.error = value, None
            self._finish(call)
        call = context = value = None  # type: ignore[assignment]  # A kept error keeps this frame.
        if backlog and not self._summoned and slots:
            self._summon()

    def finish_coroutine(self, call: Call) -> None:
        self._finish(call)
        if self.backlog and not self._summoned:
            self._summon()
        self._workers.busy.discard(call)
        call.token = call.place = None

    def _finish(self, call: Call) -> None:
        call.function = call.args = None  # type: ignore[assignment]
        if call.error is not None and call.error is not UNFINISHED:
            tidied(call.error)
        if self.running.pop(call, False):
            try:
                call.on_end()
            finally:
                self._slots.append(None)  # Last, so that "idle" means that all was reported.
                if self._idlers:
                    wake_all(self._idlers)
        else:
            self._workers.busy.add(call.token)  # A manual clock may have given up on it.
            self._arrive(call)

    def _free_slot(self) -> None:
        self._slots.append(None)
        if self.backlog and not self._summoned:
            self._summon()
        wake_all(self._idlers)

    # Abandoning

    def _abandon(self, call: Call, timeout: TimedOut | None) -> None:
        with self._lock:
            if timeout is None:
                call.cancelled = True
            if not self.running.pop(call, False):
                return
            call.abandoned, call.arrivals = True, 0
            self.abandoned[call] = timeout is None
        try:
            call.signal()
            call.on_abandon(timeout)
        finally:
            self._arrive(call)
            self._free_slot()

    def _arrive(self, call: Call) -> None:
        # Both the abandoning and the return come here, so `on_late_return` follows `on_abandon`.
        with self._lock:
            call.arrivals += 1
            if call.arrivals == 1:
                return
            self.abandoned[call] = True  # Still listed, until what follows it has been submitted.
        try:
            call.on_late_return()
        finally:
            del self.abandoned[call]
        wake_all(self._idlers)

    def _set_alarm(self, deadline: float) -> None:
        with self._lock:
            if deadline < self._alarm_at:
                if self._alarm is not None:
                    self._alarm.cancel()
                self._alarm_at = deadline
                timers = self.env.system.timers
                self._alarm = timers.at(deadline, self._workers.submit, self._patrol)

    def _patrol(self) -> None:
        # Cleared first: a call that starts now is either in the list below or sets its own alarm.
        self._alarm_at = math.inf
        now, calls = self._now(), list(self.running)
        overdue = [call for call in calls if call.deadline <= now]
        later = (call.deadline for call in calls if call.deadline > now)
        self._set_alarm(min(later, default=math.inf))
        for call in overdue:
            self._abandon(
                call, TimedOut(f"{call} ran past its timeout of {format_duration(call.timeout)}")
            )
