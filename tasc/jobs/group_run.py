"""What a group does as its members end: it goes on, stops the rest, or undoes them all."""

from __future__ import annotations

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from supervisors.lowlevel import Timer, Waiters, guarded, wake_all
from tasc.errors import TascError
from tasc.jobs import lifecycle as to
from tasc.jobs.attempt import JobCall
from tasc.jobs.dispatcher import Dispatcher, follow_up, with_results
from tasc.jobs.job import GroupFailed, Job, group_failed
from tasc.jobs.lifecycle import (
    ENDS,
    QUEUED,
    RETRYING,
    SUCCESS,
    UNDO_FAILED,
    UNDOING,
    UNDONE,
    JobStatus,
    after_failed_undo,
    leaves_doubt,
)
from tasc.jobs.record import JobRecord
from tasc.jobs.settings import GroupSettings

# Undoing a failed group's members, one at a time.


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


# What a group does as its members end: it goes on, stops the rest, or undoes them all.

NOT_QUEUED = "the group is not queued until its `with` block ends; wait after it"
NOT_OPEN = "members are added inside `with pool.group() as group:`"
NEVER_QUEUED = "since its group was never queued"
REPEATED = "since a group with this key was queued before"

_ids = itertools.count(1)


class GroupRun:
    def __init__(self, dispatcher: Dispatcher, settings: GroupSettings) -> None:
        self.id, self.status = next(_ids), QUEUED
        self.members: list[JobRecord] = []
        self.handles: dict[JobRecord, Job[Any]] = {}
        self.open_on: int | None = None
        """The thread that is inside the `with` block."""
        self.is_stopping = False
        self.waiters: Waiters = []
        self._dispatcher, self._settings, self._on_error = dispatcher, settings, settings.on_error
        self._end_order: list[JobRecord] = []
        self._ends_seen = -1  # The `with` block must end too.
        self._is_out_of_time = False
        self._first_failure: JobRecord | None = None
        self._unknown: list[JobRecord] = []
        self._rollback: Rollback | None = None
        self._timer: Timer | None = None
        # Members end on many threads, and one must be the last.
        self._lock = guarded(threading.RLock())

    def has_ended(self) -> bool:
        return self.status in ENDS

    def open(self) -> None:
        self.open_on = threading.get_ident()

    def add(self, job: JobRecord) -> None:
        job.set_group(self)
        with self._lock:
            if self.open_on is None:
                raise TascError(NOT_OPEN)
            self.handles[job] = job.handle
            self.members.append(job)

    def close(self, admits: bool) -> GroupRun:
        """Queue the members, or else cancel them. Returns the group that has this one's key."""
        with self._lock:
            self.open_on = None
        table, holder = self._dispatcher.table, self
        table.add_group(self)
        try:
            if admits and (holder := table.hold_group_key(self._settings.key, self)) is self:
                if (first := self._first_failure) is not None:  # Cancelled inside the block.
                    follow_up(self._stop_for(first))
                self._dispatcher.admit(self.members)
                self.status = to.DOING
        finally:
            if self.status is QUEUED:
                why = NEVER_QUEUED if holder is self else REPEATED
                follow_up(self._dispatcher.withdraw_all(self.members, why))
            self._count_one_end()
        return holder

    def give_up(self) -> None:
        """The pool has stopped."""
        with self._lock:
            self._is_out_of_time = True
            rollback = self._rollback
        if rollback is None:
            self._undo_when_known()
        else:
            rollback.give_up()

    def failure(self) -> GroupFailed:
        handles = self.handles
        # Through `exception`, which marks each failure as read.
        errors: dict[Any, Any] = {
            handles[j]: handles[j].exception() for j in self._failed_members()
        }
        failed_undos = {} if self._rollback is None else self._rollback.errors
        undo_errors = {handles[job]: error for job, error in failed_undos.items()}
        unknown = tuple(handles[job] for job in self._unknown)
        return group_failed(self.status, errors, undo_errors, unknown, self._first_failure)

    # What the members report

    def forbid_waiting_inside(self) -> None:
        if self.open_on == threading.get_ident():
            raise TascError(NOT_QUEUED)

    def member_ending(self, job: JobRecord) -> None:
        """Under the job's lock. Other members could start between this and `member_ended`."""
        self._end_order.append(job)
        if job.status is not SUCCESS:
            self.is_stopping = self._on_error != "continue"

    def member_ended(self, job: JobRecord) -> list[JobRecord]:
        """Returns the members that this cancels."""
        with self._lock:
            if is_first := self._first_failure is None and job.ended_as is not SUCCESS:
                self._first_failure = job
        cancelled = self._stop_for(job) if is_first else []
        self._count_one_end()
        return cancelled

    def late_return(self) -> None:
        self._undo_when_known()

    def _stop_for(self, failure: JobRecord) -> list[JobRecord]:
        why = f"since {failure} of its group did not succeed"
        return self._dispatcher.withdraw_all(self.members[:], why) if self.is_stopping else []

    def _count_one_end(self) -> None:
        with self._lock:
            self._ends_seen += 1
            if self._ends_seen < len(self.members):
                return
            if self.status is QUEUED:
                self._end(to.CANCELLED)
            elif self._first_failure is None:
                self._end(SUCCESS)
            elif self._on_error != "undo":
                self._end(to.ERROR if self._failed_members() else to.CANCELLED)
            else:
                self.status = UNDOING
        self._undo_when_known()

    def _undo_when_known(self) -> None:
        """Begin the undo, unless the outcome of an abandoned member may yet become known."""
        dispatcher, system = self._dispatcher, self._dispatcher.env.system
        with self._lock:
            if self.status is not UNDOING or self._rollback is not None:
                return
            if self._timer is not None:
                self._timer.cancel()
            effects, is_out_of_time = survey(self._end_order), self._is_out_of_time
            if system.clock.monotonic() < effects.wait_until and not is_out_of_time:
                again = self._undo_when_known
                self._timer = system.timers.at(effects.wait_until, system.workers.submit, again)
                return
            self._unknown = effects.unknown
            self._rollback = rollback = Rollback(dispatcher, effects.to_undo, self._end_undo)
        for job in effects.unknown:
            dispatcher.log(logging.ERROR, "job_outcome_unknown", job)
        if is_out_of_time:
            rollback.give_up()
        else:
            rollback.undo_next()

    def _end_undo(self) -> None:
        assert self._rollback is not None
        self._end(to.UNDO_FAILED if self._unknown or self._rollback.errors else to.UNDONE)

    def _end(self, status: JobStatus) -> None:
        with self._lock:
            if self.has_ended():
                return
            for job in self.members:
                with job.lock:
                    self._dispatcher.table.archive(job)
                    job.set_group(None)
            table, key = self._dispatcher.table, self._settings.key
            if table.group_keys.get(key) is self:
                table.free_group_key(
                    key, None if self.status is QUEUED else self._settings.retention
                )
            self.status = status
        wake_all(self.waiters)
        self._dispatcher.table.remove_group(self)
        self._dispatcher.check_idle()

    def _failed_members(self) -> list[JobRecord]:
        return [job for job in self.members if job.ended_as is to.ERROR]
