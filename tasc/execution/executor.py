"""Admits calls up to a limit, runs them on the actor system's workers, and times them out.

A *slot* is the right to run one call. A worker *drains* the backlog for as long as it finds a slot
and a call. Whoever removes a call from `running` decides its fate: its own thread as it returns, or
a timeout or a cancellation just before.
"""

import functools
import itertools
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Mapping
from contextvars import Context
from typing import Protocol

from supervisors import ActorSystem
from supervisors.lowlevel import Timer, Waiters, block, guarded, is_coroutine, wake_all
from tasc.errors import BadResult, Stuck, TimedOut
from tasc.execution.call import (
    UNFINISHED,
    Call,
    check_has_run,
    may_be_deferred,
    running_call,
    tidied,
)
from tasc.execution.env import ExecutionEnv, surround
from tasc.log import log
from tasc.options import format_duration

CALLS_IN_A_TURN = 64  # Then the worker serves the other schedulers and actors.
MAX_ABANDONED_EACH = 3
MAX_ABANDONED = 256
TOKEN_TOLERANCE = 1e-3
"""A token this close to whole counts as whole, since times are rounded to a microsecond."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
LATE_SECONDS, STAYING_SECONDS = 0.25, 5.0

_set_running_call = running_call.set


class CallQueue(Protocol):
    """A `deque`, or a pool's backlog, which orders its calls and may hold them back."""

    def append(self, call: Call, /) -> None: ...
    def popleft(self) -> Call: ...
    def __len__(self) -> int: ...


class Executor:
    """The calls of one scheduler or pool. The backlog is unbounded."""

    def __init__(self, env: ExecutionEnv, limit: int, backlog: CallQueue | None = None) -> None:
        self.env = env
        self.backlog: CallQueue = deque() if backlog is None else backlog
        self.running: dict[Call, bool] = {}
        self.slots = Slots(limit, self.running)
        self.abandoned: dict[Call, bool] = {}
        """The calls whose return is unreported. A stop waits for those that map to true."""
        self.abandoned_by_subject = Counter[Hashable]()
        self.draining = False
        """While true, a call ends unstarted unless it `runs_while_draining`."""
        self.on_lend: Callable[[], object] | None = None
        """For an owner whose backlog is elsewhere."""
        self._workers = env.system.workers
        self._now = env.system.clock.monotonic
        self._is_waking = False
        self._idlers: Waiters = []
        self._alarm: Timer | None = None
        self._alarm_at = math.inf
        self._process_timeouts = ProcessTimeouts()
        # Off the hot path. It orders a timeout, a cancellation and a late return of one call.
        self._lock = guarded(threading.Lock())

    def submit(self, call: Call) -> None:
        try:
            self.backlog.append(call)
            # `_drain` clears the flag, and frees its slot, before it looks at the backlog.
            if not self._is_waking and self.slots.free:
                self._wake_worker()
        except BaseException:  # An interrupt may have left the flag set, with no worker woken.
            self._wake_worker()
            raise

    def cancel(self, call: Call) -> None:
        """Afterwards the call is `abandoned`, or it is over, or it will never start."""
        self._abandon(call, None)

    def cancel_all(self) -> None:
        for call in list(self.running):
            self.cancel(call)

    def has_timed_out(self, call: Call) -> bool:
        """Of an abandoned call that still runs. False if it was cancelled."""
        return self.abandoned.get(call) is False

    def extend_timeout(self, call: Call, seconds: float) -> None:
        """Start a running call's timeout again."""
        call.deadline = deadline = self._now() + seconds
        self._set_alarm(deadline)

    def recheck_backlog(self) -> None:
        """After a slot was freed, or a backlog that held its calls back has some to give."""
        if not self._is_waking and self.backlog:
            self._wake_worker()
        wake_all(self._idlers)

    def resize(self, limit: int) -> None:
        self.slots.resize(limit)
        self.recheck_backlog()

    def lend_slot(self, call: Call) -> None:
        """Let another call run while this one waits. `slots.reclaim` must follow."""
        if self.slots.lend(call):
            self.recheck_backlog()
            if self.on_lend is not None:
                self.on_lend()

    def refusal(self, abandoned: int) -> Stuck | None:
        """Why a task or job with this many abandoned calls may start no more, if it may not."""
        limit = 1 if len(self.abandoned) >= MAX_ABANDONED else MAX_ABANDONED_EACH
        if abandoned < limit:
            return None
        return Stuck(
            f"not started, since {abandoned} abandoned call(s) have not returned; give blocking "
            'calls a timeout of their own, or use isolation="process", which can be killed'
        )

    def is_idle(self) -> bool:
        # The backlog is read on both sides: a call may leave it, or end and add one, in between.
        return not self.backlog and self.slots.are_all_free() and not self.backlog

    def wait_until_idle(self, deadline: float) -> bool:
        """Block until no call waits or runs, or until `time.monotonic()` reaches the deadline."""
        return self._wait_for(self.is_idle, deadline)

    def wait_for_cancelled(self, deadline: float) -> bool:
        """Likewise, until the calls that were cancelled, not timed out, have returned."""
        return self._wait_for(lambda: not any(list(self.abandoned.values())), deadline)

    def close(self) -> None:
        with self._lock:
            self._alarm_at = math.inf
            if self._alarm is not None:
                self._alarm.cancel()

    def _wait_for(self, ready: Callable[[], bool], deadline: float) -> bool:
        while not block(self._idlers, ready, deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                return False
        return True

    # Running

    def finish(self, call: Call, value: object, error: BaseException | None) -> None:
        """Take the outcome of a coroutine, on its event loop."""
        if error is None and may_be_deferred(value):
            try:
                check_has_run(value)
            except BadResult as refusal:
                value, error = None, refusal
        call.value, call.error = value, error
        if error is None:
            self._finish_coroutine(call)
        else:  # Reporting an error calls its `__str__`, which must not hold up the loop.
            self._workers.submit(functools.partial(self._finish_coroutine, call))

    def _wake_worker(self) -> None:
        self._is_waking = True
        self._workers.submit(self._drain)

    def _drain(self) -> None:
        self._is_waking = False
        backlog, free, running, now = self.backlog, self.slots.free, self.running, self._now
        thread, around = threading.get_ident(), self.env.around
        for _ in range(CALLS_IN_A_TURN):
            try:
                free.pop()
            except IndexError:
                break
            try:
                call = backlog.popleft()
            except IndexError:
                self.slots.give_back(None)
                self.recheck_backlog()
                break
            # This call may block, so another worker must stand ready for the rest.
            if not self._is_waking and free and backlog:
                self._wake_worker()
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
                    if around and call.is_users_code:
                        value = context.run(surround, around, call.function, call.args)
                    else:
                        value = context.run(call.function, *call.args)
                    if type(value) is not tuple and may_be_deferred(value):
                        if is_coroutine(value):
                            call.token = call
                            self._workers.hold(call)
                            self.env.loop.run(call, value, context)
                            continue
                        check_has_run(value)
                    call.value, call.error = value, None
                except BaseException as error:
                    call.error = error
            self._finish(call)
        call = context = value = None  # type: ignore[assignment]  # A kept error keeps this frame.
        if not self._is_waking and free and backlog:
            self._wake_worker()

    def _finish_coroutine(self, call: Call) -> None:
        self._finish(call)
        if not self._is_waking and self.backlog:
            self._wake_worker()
        self._workers.release(call)
        call.token = call.place = None

    def _finish(self, call: Call) -> None:
        call.function = call.args = None
        if call.error is not None and call.error is not UNFINISHED:
            tidied(call.error)
        if self.running.pop(call, False):
            try:
                call.on_end()
            finally:  # The slot is freed last, so that "idle" means that all was reported.
                if call.lends_slot or self.slots.owed:
                    self.slots.give_back(call)
                else:
                    self.slots.free.append(None)
                if self._idlers:
                    wake_all(self._idlers)
        else:
            self._workers.hold(call.token)  # A manual clock may have given up waiting for it.
            self._arrive(call)

    # Abandoning

    def _abandon(self, call: Call, timeout: TimedOut | None) -> None:
        with self._lock:
            if timeout is None:
                call.cancelled = True
            if not self.running.pop(call, False):
                return
            call.abandoned, call.arrivals = True, 0
            self.abandoned[call] = timeout is None
            self.abandoned_by_subject[call.subject] += 1
        try:
            call.signal()
            call.on_abandon(timeout)
        finally:
            self._arrive(call)
            self.slots.give_back(call)
            self.recheck_backlog()

    def _arrive(self, call: Call) -> None:
        """Two threads call this: one after `on_abandon`, and the call's own as it returns.

        The later one reports the return, so that `on_late_return` always follows `on_abandon`.
        """
        with self._lock:
            call.arrivals += 1
            if call.arrivals == 1:
                return
            # A stop must wait for it now, since `on_late_return` may submit a `terminate`.
            self.abandoned[call] = True
            left = self.abandoned_by_subject[call.subject] - 1
            if left > 0:
                self.abandoned_by_subject[call.subject] = left
            else:
                del self.abandoned_by_subject[call.subject]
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
                self._alarm = timers.at(deadline, self._workers.submit, self._expire_overdue)

    def _expire_overdue(self) -> None:
        # Cleared first: a call that starts now is either in the list below or sets its own alarm.
        self._alarm_at = math.inf
        now, calls = self._now(), list(self.running)
        overdue = [call for call in calls if call.deadline <= now]
        later = (call.deadline for call in calls if call.deadline > now)
        self._set_alarm(min(later, default=math.inf))
        for call in overdue:  # A worker each, since a job's done-callback may block.
            self._workers.submit(functools.partial(self._time_out, call))

    def _time_out(self, call: Call) -> None:
        limit = format_duration(call.timeout)
        if hasattr(call.place, "kill"):  # It is in a worker process.
            self._process_timeouts.note(call.deadline, call.timeout, call.info().log_fields)
        self._abandon(call, TimedOut(f"{call} ran past its timeout of {limit}"))


class Slots:
    """An executor's limit on calls at once, which leaves out those that wait for another call."""

    def __init__(self, limit: int, running: Container[Call]) -> None:
        self.free = [None] * limit
        """To pop from it is to take a slot."""
        self._limit = limit
        self._running = running
        self._waits: dict[Call, int] = {}
        """The calls that have lent their slot. A coroutine can be in several waits at once."""
        self.owed = 0
        """How many calls went on after a wait though no slot was free."""
        # A call may time out while it lends or reclaims its slot.
        self._lock = guarded(threading.Lock())

    @property
    def lent(self) -> int:
        return len(self._waits)

    def is_lent_by(self, call: Call | None) -> bool:
        return call in self._waits

    def are_all_free(self) -> bool:
        return len(self.free) - self.owed == self._limit and not self._waits

    def resize(self, limit: int) -> None:
        """For calls that lend their slots, since only those pay what is owed as they end."""
        with self._lock:
            more, self._limit = limit - self._limit, limit
            for _ in range(-more):
                self._take_or_owe()
        for _ in range(more):
            self.give_back(None)

    def give_back(self, call: Call | None) -> None:
        """Free the slot of a call that has left `running`, unless the call had lent it."""
        if self._waits or self.owed:
            with self._lock:
                if call is not None and self._waits.pop(call, None) is not None:
                    return
                if self.owed:
                    self.owed -= 1
                    return
        self.free.append(None)

    def lend(self, call: Call) -> bool:
        """Begin a wait. Says whether that freed a slot."""
        with self._lock:
            had_slot = call not in self._waits
            self._waits[call] = self._waits.get(call, 0) + 1
            # Read after marking: `give_back` looks at the marks only once the call has left.
            if had_slot and call not in self._running:
                del self._waits[call]
                return False
        if had_slot:
            self.give_back(None)
        return had_slot

    def reclaim(self, call: Call) -> None:
        """End a wait. It never blocks: the calls that have the slots may need this one's locks."""
        with self._lock:
            if self._waits.get(call, 0) > 1:
                self._waits[call] -= 1
            elif call in self._waits:
                self._take_or_owe()
                del self._waits[call]

    def _take_or_owe(self) -> None:
        try:
            self.free.pop()
        except IndexError:
            self.owed += 1


class Gate:
    """Holds a backlog back while it is paused, or over its rate.

    It is a token bucket that starts full, and calls `on_open` whenever a call may start again.
    """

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


# Signs that a limit is what holds the work up. Each is logged once, with its remedy.


class LateRuns:
    """It hears of each late run that ends while others wait for `max_concurrency`."""

    def __init__(self, scheduler: str, limit: int, uses_processes: bool) -> None:
        self._scheduler, self.limit = scheduler, limit
        self._first = self._last = -math.inf
        """When the first and the last run of the present spell of them ended."""
        self._signs = itertools.count()  # Of several threads, only one draws the 0.
        condition = " if they wait and do not compute" if uses_processes else ""
        self._remedy = f"raise max_concurrency{condition}, spread them with jitter, or run fewer"

    def note(self, now: float, late: float, took: float) -> None:
        started = now - took
        if started > self._last + STAYING_SECONDS:
            self._first = now
        self._last = now
        if now - self._first >= STAYING_SECONDS and next(self._signs) == 0:
            log.warning(
                "runs_wait_for_max_concurrency",
                scheduler=self._scheduler,
                max_concurrency=self.limit,
                late=format_duration(round(late, 2)),
                remedy=self._remedy,
            )


class ProcessTimeouts:
    """It hears of each call that times out in a worker process."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=CORES + 1)
        self._signs = itertools.count()

    def note(self, now: float, timeout: float, fields: Mapping[str, object]) -> None:
        self._times.append(now)
        have_overlapped = len(self._times) > CORES and now - self._times[0] < timeout
        if have_overlapped and next(self._signs) == 0:
            owner = "pool" if "pool" in fields else "scheduler"
            limit = "size" if owner == "pool" else "max_concurrency"
            remedy = f"if they compute, they starved each other; set {limit} to {CORES}, the cores"
            log.warning("process_calls_timed_out_together", **{owner: fields[owner]}, remedy=remedy)
