"""What a group does as its members end: it goes on, stops the rest, or undoes them all."""

import itertools
import logging
import threading
from typing import Any

from supervisors.lowlevel import Timer, Waiters, guarded, wake_all
from tasc.errors import TascError
from tasc.jobs import lifecycle as to
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.errors import GroupFailed, group_failed
from tasc.jobs.follow_up import follow_up
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import ENDS, QUEUED, SUCCESS, UNDOING, JobStatus
from tasc.jobs.record import JobRecord
from tasc.jobs.rollback import Rollback, survey
from tasc.jobs.settings import GroupSettings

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

    def close(self, admits: bool) -> "GroupRun":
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
