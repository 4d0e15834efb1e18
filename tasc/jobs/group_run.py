"""A group in memory. As its members end it goes on, stops the rest, or undoes them all."""

from __future__ import annotations

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from supervisors.lowlevel import Timer, Waiters, guarded, wake_all
from tasc.errors import TascError
from tasc.jobs.attempt import JobCall
from tasc.jobs.dispatcher import Dispatcher, follow_up
from tasc.jobs.job import NOT_OPEN, NOT_QUEUED, REPEATED, GroupFailed, Job, group_failed
from tasc.jobs.lifecycle import (
    CANCELLED,
    DOING,
    ERROR,
    QUEUED,
    RESCHEDULE,
    RETRYING,
    SUCCESS,
    UNDO_FAILED,
    UNDOING,
    UNDONE,
    JobStatus,
    after_failure,
    leaves_doubt,
)
from tasc.jobs.partitions import forbid_waiting_behind_caller
from tasc.jobs.record import JobRecord
from tasc.jobs.request import with_results
from tasc.jobs.settings import GroupSettings

NEVER_QUEUED = "since its group was never queued"

_ids = itertools.count(1)


class GroupRun:
    def __init__(self, dispatcher: Dispatcher, settings: GroupSettings) -> None:
        self.id, self.status = next(_ids), QUEUED
        self.ended_as: JobStatus | None = None
        self.members: list[JobRecord] = []
        self.open_on: int | None = None
        """The thread that is inside the `with` block."""
        self.is_stopping = False
        self._handles: dict[JobRecord, Job[Any]] = {}
        self._waiters: Waiters = []
        self._dispatcher, self.settings = dispatcher, settings
        self._end_order: list[JobRecord] = []
        self._ends_seen = -1  # The `with` block must end too.
        self._is_closed = self._is_out_of_time = False
        self._first_failure: JobRecord | None = None
        self._unknown: list[JobRecord] = []
        self._rollback: Rollback | None = None
        self._timer: Timer | None = None
        # Members end on many threads, and one must be the last.
        self._lock = guarded(threading.RLock())

    def __repr__(self) -> str:
        return f"<Group of {len(self.members)} jobs: {self.status}>"

    # What its `Group` reads

    def look(self) -> Self:
        return self

    def has_ended(self) -> bool:
        return self.ended_as is not None

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        dispatcher = self._dispatcher
        dispatcher.env.forbid_inherited()
        if not self._is_closed:
            raise TascError(NOT_QUEUED)
        if timeout != 0:
            forbid_waiting_behind_caller(*self.members)
            dispatcher.hurry(self.members)
            if blocking_call is not None:
                dispatcher.env.forbid_blocking(blocking_call, "await group")
        return dispatcher.executor

    def waiters(self) -> Waiters:
        return self._waiters

    def jobs(self) -> tuple[Job[Any], ...]:
        return tuple(self._handles[member] for member in self.members)

    def failure(self) -> GroupFailed:
        handles = self._handles
        failed = [handles[job] for job in self._failed_members()]
        # Through `exception`, which marks each failure as read.
        errors: dict[Any, Any] = {job: job.exception() for job in failed}
        failed_undos = {} if self._rollback is None else self._rollback.errors
        undo_errors = {handles[job]: error for job, error in failed_undos.items()}
        unknown = tuple(handles[job] for job in self._unknown)
        return group_failed(self.status, errors, undo_errors, unknown, self._first_failure)

    # What its block and its pool ask

    def add(self, job: JobRecord) -> None:
        job.group = self
        with self._lock:
            if self.open_on is None:
                raise TascError(NOT_OPEN)
            self._handles[job] = job.handle
            self.members.append(job)

    def close(self, admits: bool) -> GroupRun:
        """Queue the members, or else cancel them. Returns the group that has this one's key."""
        with self._lock:
            self.open_on, self._is_closed = None, True
        table, key, holder = self._dispatcher.table, self.settings.key, self
        table.groups[self] = None
        try:
            if admits and key is not None:
                holder = table.group_keys.setdefault(key, self)
            if admits and holder is self:
                if self._first_failure is not None:  # Cancelled inside the block.
                    follow_up(self._stop_for(self._first_failure))
                self._dispatcher.admit(self.members)
                self.status = DOING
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
            self.undo_when_known()
        else:
            rollback.give_up()

    # What the members report

    def forbid_waiting_inside(self) -> None:
        if self.open_on == threading.get_ident():
            raise TascError(NOT_QUEUED)

    def member_ending(self, job: JobRecord) -> None:
        """Under the job's lock. Other members could start between this and `member_ended`."""
        self._end_order.append(job)
        if job.status is not SUCCESS:
            self.is_stopping = self.settings.on_error != "continue"

    def member_ended(self, job: JobRecord) -> list[JobRecord]:
        """Returns the members that this cancels."""
        with self._lock:
            is_first = self._first_failure is None and job.ended_as is not SUCCESS
            if is_first:
                self._first_failure = job
        cancelled = self._stop_for(job) if is_first else []
        self._count_one_end()
        return cancelled

    def _stop_for(self, failure: JobRecord) -> list[JobRecord]:
        why = f"since {failure} of its group did not succeed"
        return self._dispatcher.withdraw_all(self.members[:], why) if self.is_stopping else []

    def _count_one_end(self) -> None:
        with self._lock:
            self._ends_seen += 1
            if self._ends_seen < len(self.members):
                return
            if self.status is QUEUED:
                self._end(CANCELLED)
            elif self._first_failure is None:
                self._end(SUCCESS)
            elif self.settings.on_error != "undo":
                self._end(ERROR if self._failed_members() else CANCELLED)
            else:
                self.status = UNDOING
        self.undo_when_known()

    def undo_when_known(self) -> None:
        """Begin the undo, unless the outcome of an abandoned member may yet become known."""
        dispatcher, system = self._dispatcher, self._dispatcher.env.system
        with self._lock:
            if self.status is not UNDOING or self._rollback is not None:
                return
            if self._timer is not None:
                self._timer.cancel()
            effects, is_out_of_time = survey(self._end_order), self._is_out_of_time
            if system.clock.monotonic() < effects.wait_until and not is_out_of_time:
                again = self.undo_when_known
                self._timer = system.timers.at(effects.wait_until, system.workers.submit, again)
                return
            self._unknown = effects.unknown
            self._rollback = rollback = Rollback(dispatcher, effects.to_undo, self._end_undo)
        for job in effects.unknown:
            dispatcher.log(logging.ERROR, "job_outcome_unknown", job.id, job.name)
        if is_out_of_time:
            rollback.give_up()
        else:
            rollback.undo_next()

    def _end_undo(self) -> None:
        assert self._rollback is not None
        self._end(UNDO_FAILED if self._unknown or self._rollback.errors else UNDONE)

    def _end(self, status: JobStatus) -> None:
        table = self._dispatcher.table
        with self._lock:
            if self.has_ended():
                return
            for job in self.members:
                with job.lock:
                    table.archive(job)
                    job.group, job.abandoned, job.work = None, (), None
            self._free_key()
            self.status = self.ended_as = status
        wake_all(self._waiters)
        table.groups.pop(self, None)
        self._dispatcher.check_idle()

    def _free_key(self) -> None:
        holders = self._dispatcher.table.group_keys
        key, retention = self.settings.key, self.settings.retention
        if holders.get(key) is not self:
            return
        if retention is None or self.status is QUEUED:
            del holders[key]
        else:
            self._dispatcher.timers.after(retention, holders.pop, key)

    def _failed_members(self) -> list[JobRecord]:
        return [job for job in self.members if job.ended_as is ERROR]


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
        settings = job.settings
        if not settings.can_be_undone:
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
    """Undoes members one at a time. Latest first puts each after all that depended on it."""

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
                error = TascError("the pool stopped before the undo was done")
                job = self._conclude(error)
                fields = {"error": error, "exc_info": error}
                self._dispatcher.log(logging.ERROR, "undo_failed", job.id, job.name, **fields)
        if call is not None:
            self._dispatcher.executor.cancel(call)
        self._on_end()

    def take_outcome(self, call: _UndoCall, error: BaseException | None) -> None:
        with self._lock:
            if call is not self._call:
                return
            self._call, job = None, call.job
            if error is not None:
                verdict = after_failure(job.settings, error, call.number, is_undo=True)
                if verdict.status is not RESCHEDULE:
                    self._dispatcher.log(
                        verdict.level, verdict.event, job.id, job.name, **verdict.fields
                    )
                if verdict.status is not UNDO_FAILED:
                    number = call.number + 1 if verdict.status is RETRYING else call.number
                    self._timer = self._dispatcher.timers.after(verdict.delay, self._try, number)
                    return
            self._conclude(error)
        self.undo_next()

    def _try(self, number: int) -> None:
        with self._lock:
            if self._remaining:
                self._call = call = _UndoCall(self, *self._remaining[-1], number)
                self._dispatcher.executor.submit(call)

    def _conclude(self, error: BaseException | None) -> JobRecord:
        job, _ = self._remaining.pop()
        with job.lock:
            if job.status is not UNDOING:
                self._dispatcher.table.move(job, UNDOING)
            self._dispatcher.table.move(job, UNDONE if error is None else UNDO_FAILED)
        if error is not None:
            self.errors[job] = error
        return job
