"""Undoing a failed group's members, one at a time."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from supervisors.lowlevel import Timer
from tasc.errors import TascError, WorkerDied
from tasc.execution.call import CallInfo
from tasc.jobs.attempt import Attempt, JobCall
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.lifecycle import SUCCESS, UNDO_FAILED, UNDOING, UNDONE
from tasc.jobs.record import JobRecord

LATE_RETURN_TIMEOUT = 10.0


class Effects(NamedTuple):
    """What is known of the members' effects."""

    to_undo: list[tuple[JobRecord, Any]]
    """Members with their results, in the order in which they ended."""
    unknown: list[JobRecord]
    wait_until: float
    """Until this time on the monotonic clock, an unknown outcome may yet become known."""


def survey(members: Iterable[JobRecord]) -> Effects:
    """`members` are in the order in which they ended."""
    to_undo, unknown, wait_until = [], [], -math.inf
    for job in members:
        if job.settings.undo is None:
            continue
        # One reading of each call: a return between two would be in neither list.
        calls = [(call, call.has_returned) for call in job.abandoned]
        returned = [call for call, has_returned in calls if has_returned]
        running = [call for call, has_returned in calls if not has_returned]
        results = [call.value for call in returned if call.error is None]
        if job.ended_as is SUCCESS:
            results.append(job.result)
        if results:
            to_undo.append((job, results[-1]))
        # A call that is still running could redo what is undone, even if a retry has succeeded.
        if running or (not results and any(map(_was_cut_short, returned))):
            unknown.append(job)
        timeout = job.settings.timeout or math.inf
        patience = LATE_RETURN_TIMEOUT if timeout == math.inf else timeout
        wait_until = max([wait_until, *(call.abandoned_at + patience for call in running)])
    return Effects(to_undo, unknown, wait_until)


def _was_cut_short(call: Attempt) -> bool:
    # A killed process or a cancelled coroutine may have been half way through.
    return isinstance(call.error, WorkerDied) or not isinstance(call.error, Exception | None)


class _UndoCall(JobCall):
    __slots__ = ("rollback",)

    def __init__(self, rollback: Rollback, job: JobRecord, result: Any, number: int) -> None:
        super().__init__(job, number, self.invoke, (job.settings.undo, (result,), {}))
        self.rollback = rollback

    def __str__(self) -> str:
        return f"the undo of {self.job}"

    @property
    def subject(self) -> tuple[int, str]:
        return self.job.id, "undo"

    def info(self) -> CallInfo:
        info = super().info()
        return info._replace(key=f"{info.key}:undo")

    def on_end(self) -> None:
        self.rollback.take_outcome(self, self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self.rollback.take_outcome(self, timeout or TascError("the pool stopped during the undo"))


class Rollback:
    """Latest first, which puts each member after all that depended on it."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        to_undo: list[tuple[JobRecord, Any]],
        on_end: Callable[[], None],
    ) -> None:
        self.errors: dict[JobRecord, BaseException] = {}
        self._dispatcher = dispatcher
        self._remaining = list(to_undo)
        self._on_end = on_end
        self._call: _UndoCall | None = None
        self._timer: Timer | None = None
        self._lock = threading.RLock()  # A stop can come at the same moment as an outcome.

    def undo_next(self) -> None:
        with self._lock:
            if self._remaining:
                job, _ = self._remaining[-1]
                with job.lock:
                    self._dispatcher.table.move(job, UNDOING)
                self._try(1)
                return
        self._on_end()

    def give_up(self) -> None:
        """The pool has stopped, so what is not yet undone never will be."""
        with self._lock:
            call, self._call = self._call, None
            if self._timer is not None:
                self._timer.cancel()
            while self._remaining:
                self._conclude(TascError("the pool stopped before the undo was done"))
        if call is not None:
            self._dispatcher.executor.cancel(call)
        self._on_end()

    def take_outcome(self, call: _UndoCall, error: BaseException | None) -> None:
        with self._lock:
            if call is not self._call:
                return
            self._call, options = None, call.job.settings
            if error is not None and options.allows_retry(error, call.number):
                fields = {"attempt": call.number, "error": error}
                self._dispatcher.log(logging.WARNING, "undo_attempt_failed", call.job, **fields)
                delay = options.retry_backoff().delay(call.number)
                self._timer = self._dispatcher.timers.after(delay, self._try, call.number + 1)
                return
            self._conclude(error)
        self.undo_next()

    def _try(self, number: int) -> None:
        with self._lock:
            if self._remaining:
                job, result = self._remaining[-1]
                self._call = call = _UndoCall(self, job, result, number)
                self._dispatcher.executor.submit(call)

    def _conclude(self, error: BaseException | None) -> None:
        job, _ = self._remaining.pop()
        with job.lock:
            if job.status is not UNDOING:
                self._dispatcher.table.move(job, UNDOING)
            self._dispatcher.table.move(job, UNDONE if error is None else UNDO_FAILED)
        if error is not None:
            self.errors[job] = error
            self._dispatcher.log(logging.ERROR, "undo_failed", job, error=error, exc_info=error)
