"""Which jobs a pool has, and what it remembers of those that have ended."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisors.lowlevel import Timers, summary
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import (
    BLOCKED,
    CANCELLED,
    DELAYED,
    DOING,
    PURGED,
    RESCHEDULE,
    RETRYING,
    SUCCESS,
    WAITING,
    JobStatus,
)

if TYPE_CHECKING:
    from tasc.jobs.group import Group

KEPT_RECORDS = 1000


class JobRecord(NamedTuple):
    """A job without its arguments or its result."""

    id: int
    name: str
    status: JobStatus
    attempts: int
    at: float
    error: str | None


def record_of(job: Job[Any]) -> JobRecord:
    status, why = job._status, None
    if status is CANCELLED:
        why = f"cancelled {job._cancel_reason}"
    elif (error := job._root_error()) is not None:
        why = summary(error)
    at = job._steps[-1] if job._steps else 0.0
    return JobRecord(job._id, job._name, status, job._attempts, at, why)


class JobTable:
    """`unfinished` is unbounded without `max_backlog`, and `retained` is bounded by time alone."""

    def __init__(self, timers: Timers) -> None:
        self.unfinished: dict[int, Job[Any]] = {}
        self.retained: dict[int, Job[Any]] = {}
        self.groups: dict[Group, None] = {}
        self.recent: deque[tuple[Any, ...]] = deque(maxlen=KEPT_RECORDS)
        self.keys: dict[Hashable, Job[Any]] = {}
        self.counts = dict.fromkeys(JobStatus, 0)
        """How many jobs have each status; for an end, how many have ever reached it."""
        self.calling_back: dict[int, int] = {}
        """Ended jobs whose callbacks have yet to return, each with the thread that calls them."""
        self.admitting = threading.RLock()  # Two callers must not take one key or the last place.
        self._timers = timers

    def is_empty(self) -> bool:
        return not self.unfinished and not self.groups

    def backlog_with(self, size: int, ready: int, unready: int) -> int:
        """How many jobs would be left without a worker, if these were added."""
        counts = self.counts
        unready += counts[DELAYED] + counts[BLOCKED] + counts[RESCHEDULE] + counts[RETRYING]
        return unready + max(counts[WAITING] + counts[DOING] + ready - size, 0)

    def open_entry(self, job: Job[Any]) -> None:
        with job._condition:  # A member that is cancelled just now must not stay listed for ever.
            if not job.done():
                self.unfinished[job._id] = job
                if job._options.key is not None:
                    self.keys[job._options.key] = job

    def close_entry(self, job: Job[Any]) -> None:
        """The job has ended, and its waiters are about to hear. Its lock is held."""
        options = job._options
        if options.retention is not None:
            self.retained[job._id] = job
        elif options.key is not None:
            self._free_key(job)
        if job._group is None:
            self.archive(job)

    def archive(self, job: Job[Any]) -> None:
        """The job's status is final, but for purging."""
        retention = job._options.retention
        if retention is not None:
            self._timers.after(retention, self._purge, job)
        elif job._status is SUCCESS:  # A bare tuple, since every job pays for this.
            self.recent.append((job._id, job._name, SUCCESS, job._attempts, job._steps[-1], None))
        else:
            self.recent.append(record_of(job))

    def ended(self) -> list[JobRecord]:
        return [JobRecord(*fields) for fields in self.recent.copy()]

    def records(self) -> list[JobRecord]:
        jobs = self.retained.copy() | self.unfinished.copy()
        for group in list(self.groups):
            jobs |= {job._id: job for job in group.jobs}
        ended = [record for record in self.ended() if record.id not in jobs]
        return sorted([*ended, *map(record_of, jobs.values())])

    def _purge(self, job: Job[Any]) -> None:
        with job._condition:
            del self.retained[job._id]
            self._free_key(job)
            job._move(PURGED)

    def _free_key(self, job: Job[Any]) -> None:
        if self.keys.get(job._options.key) is job:
            del self.keys[job._options.key]
