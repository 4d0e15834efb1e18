"""Undoing a failed group's members, one at a time."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from supervisors.lowlevel import Timer, guarded
from tasc.errors import TascError
from tasc.jobs.attempt import JobCall
from tasc.jobs.dispatcher import Dispatcher, with_results
from tasc.jobs.lifecycle import RETRYING, SUCCESS, UNDO_FAILED, UNDOING, UNDONE
from tasc.jobs.next_attempt import after_failed_undo, leaves_doubt
from tasc.jobs.record import JobRecord


class Effects(NamedTuple):
    """What is known of the members' effects."""

    to_undo: list[tuple[JobRecord, Any]]
    """Members, in the order in which they ended, each with a function and its arguments."""
    unknown: list[JobRecord]
    wait_until: float
    """Until this time on the monotonic clock, an unknown outcome may yet become known."""


def survey(members: Iterable[JobRecord]) -> Effects:
    """`members` are in the order in which they ended."""
    to_undo: list[tuple[JobRecord, Any]] = []
    unknown, wait_until = [], -math.inf
    for job in members:
        if not (settings := job.settings).can_be_undone:
            continue
        # One reading of each call: a return between two would be in neither list.
        calls = [(call, call.has_returned) for call in job.abandoned]
        returned = [call for call, has_returned in calls if has_returned]
        running = [call for call, has_returned in calls if not has_returned]
        results = [call.value for call in returned if call.error is None]
        if job.ended_as is SUCCESS:
            results.append(job.result)
        doubts = [job.is_in_doubt, *(leaves_doubt(settings, call.error) for call in returned)]
        if results and settings.undo is not None:
            to_undo.append((job, (settings.undo, results[-1:], {})))
        elif settings.undo_unknown is not None and (results or running or any(doubts)):
            _, args, kwargs = with_results(job.work) if job.takes_results else job.work
            to_undo.append((job, (settings.undo_unknown, args, kwargs)))
        # A call that is still running could redo what is undone, even if a retry has succeeded.
        if settings.undo_unknown is None and (running or (not results and any(doubts))):
            unknown.append(job)
        timeout = settings.late_return_timeout
        wait_until = max([wait_until, *(call.abandoned_at + timeout for call in running)])
    return Effects(to_undo, unknown, wait_until)


class _UndoCall(JobCall):
    __slots__ = ("rollback",)

    def __init__(self, rollback: Rollback, job: JobRecord, work: Any, number: int) -> None:
        super().__init__(job, number, self.invoke, work, is_undo=True)
        self.rollback = rollback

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
        self._lock = guarded(threading.RLock())  # A stop can come at the same moment as an outcome.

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
            # Not `while`: on 3.13, a Ctrl-C at its condition would leave the lock held.
            for _ in range(len(self._remaining)):
                self._conclude(TascError("the pool stopped before the undo was done"))
        if call is not None:
            self._dispatcher.executor.cancel(call)
        self._on_end()

    def take_outcome(self, call: _UndoCall, error: BaseException | None) -> None:
        with self._lock:
            if call is not self._call:
                return
            self._call, job = None, call.job
            if error is not None:
                status, delay = after_failed_undo(job.settings, error, call.number)
                if status is RETRYING:
                    fields = {"attempt": call.number, "error": error}
                    self._dispatcher.log(logging.WARNING, "undo_attempt_failed", job, **fields)
                if status is not UNDO_FAILED:
                    number = call.number + (status is RETRYING)
                    self._timer = self._dispatcher.timers.after(delay, self._try, number)
                    return
            self._conclude(error)
        self.undo_next()

    def _try(self, number: int) -> None:
        with self._lock:
            if self._remaining:
                self._call = call = _UndoCall(self, *self._remaining[-1], number)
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
