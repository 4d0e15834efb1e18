"""Which jobs a pool has, and what it remembers of those that have ended."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from supervisors import ActorSystem
from supervisors.lowlevel import guarded
from tasc.execution.fair import fairly
from tasc.jobs import lifecycle as to
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import CANCELLED, ENDS, UNDER_WAY, JobStatus
from tasc.jobs.record import JobRecord
from tasc.jobs.views import JobSummary

KEPT_SUMMARIES = 1000


def _fields_of(job: JobRecord) -> tuple[Any, ...]:
    why = f"cancelled {job.cancel_reason}" if job.status is CANCELLED else job.error_text
    return job.id, job.name, job.status, job.attempts, job.steps[-1] if job.steps else 0.0, why


def summary_of(job: JobRecord) -> JobSummary:
    return JobSummary(*_fields_of(job))


def _first(jobs: dict[int, JobRecord], count: int, walk: Callable[[Any], Any]) -> list[JobRecord]:
    """The walk begins inside `list`, or another thread could change the dict after it has begun."""
    return list(itertools.islice(itertools.chain.from_iterable(map(walk, [jobs.values()])), count))


class JobTable:
    """`unfinished` is unbounded without `max_backlog`, and `retained` is bounded by time alone."""

    def __init__(self, system: ActorSystem) -> None:
        self.unfinished: dict[int, JobRecord] = {}
        self.retained: dict[int, JobRecord] = {}
        self.groups: dict[Any, None] = {}
        self.keys: dict[Hashable, Job[Any]] = {}
        self.group_keys: dict[Hashable, Any] = {}
        self.counts = dict.fromkeys(JobStatus, 0)
        """How many jobs have each status; for an end, how many have ever reached it."""
        # Two callers must not take one key or the last place.
        self.admitting = guarded(threading.RLock())
        # A job may end just as it hands its key to its successor.
        self._freeing = guarded(threading.Lock())
        self._recent: deque[tuple[Any, ...]] = deque(maxlen=KEPT_SUMMARIES)
        self._timers, self._now = system.timers, system.clock.time

    def is_empty(self) -> bool:
        return not self.unfinished and not self.groups

    def backlog_with(self, size: int, ready: int, unready: int) -> int:
        """How many jobs would be left without a worker, if these were added."""
        counts = self.counts
        unready += sum(
            counts[each] for each in (to.DELAYED, to.BLOCKED, to.RESCHEDULE, to.RETRYING)
        )
        return unready + max(counts[to.WAITING] + counts[to.DOING] + ready - size, 0)

    def summaries(self, limit: int) -> list[JobSummary]:
        """Of a million jobs, those that would be next and those that have just ended."""
        unfinished = _first(self.unfinished, limit, iter)
        retained = _first(self.retained, limit, reversed)[::-1]
        members = [job for group in list(self.groups)[:limit] for job in group.members[:limit]]
        live = map(_fields_of, (*unfinished, *retained, *members))
        return list({each[0]: JobSummary(*each) for each in (*self._recent.copy(), *live)}.values())

    def newest(self, status: JobStatus | None, before: float) -> Iterator[JobSummary]:
        """Those with this status and a lower id than `before`, of all that are remembered."""
        # Read before the ended ones, or a job that ends meanwhile would be among neither.
        latest = _first(self.unfinished, 1000, reversed)
        members = [job for group in list(self.groups) for job in group.members]
        ended = {each[0]: each for each in self._recent.copy()}
        ended |= {job.id: _fields_of(job) for job in [*self.retained.values(), *members]}
        has_none = status is not None and (status in ENDS or not self.counts[status])
        unfinished = () if has_none else fairly(self._newest_unfinished(latest))
        is_wanted = (job for job in unfinished if status in (None, job.status))
        live = (_fields_of(job) for job in is_wanted if job.id < before and job.id not in ended)
        for each in heapq.merge(sorted(ended.values(), reverse=True), live, reverse=True):
            if each[0] < before and status in (None, each[2]):
                yield JobSummary(*each)

    def _newest_unfinished(self, first: list[JobRecord]) -> Iterator[JobRecord]:
        """Most readers stop early, and a copy of a million would hold the GIL for long."""
        yield from first
        if len(first) == 1000:
            yield from (j for j in reversed(list(self.unfinished.values())) if j.id < first[-1].id)

    def add(self, job: JobRecord) -> None:
        self.unfinished[job.id] = job
        if (key := job.key) is not None:
            with self._freeing:
                self.keys[key] = job.handle

    def remove(self, job: JobRecord) -> None:
        self.unfinished.pop(job.id, None)

    def oldest_waiting_since(self) -> float | None:
        waiting = (job for job in list(self.unfinished.values()) if job.status is to.WAITING)
        return min((job.steps[-1] for job in waiting), default=None)

    def hold_group_key(self, key: Hashable, group: object) -> Any:
        """Returns the group that has the key now."""
        return group if key is None else self.group_keys.setdefault(key, group)

    def free_group_key(self, key: Hashable, after: float | None) -> None:
        if after is None:
            del self.group_keys[key]
        else:
            self._timers.after(after, self.group_keys.pop, key)

    def add_group(self, group: object) -> None:
        self.groups[group] = None

    def remove_group(self, group: object) -> None:
        self.groups.pop(group, None)

    # The job's lock is held for the rest.

    def move(self, job: JobRecord, status: JobStatus) -> None:
        before = job.status
        job.move(status, self._now())
        self.counts[status] += 1  # No lock: under the GIL no thread switch falls inside these.
        if before in UNDER_WAY:
            self.counts[before] -= 1

    def close_entry(self, job: JobRecord) -> None:
        """The job has ended, and its waiters are about to hear."""
        if job.settings.retention is not None:
            self.retained[job.id] = job
        elif job.settings.key is not None:
            self._free_key(job)
        if job.group is None:
            self.archive(job)

    def archive(self, job: JobRecord) -> None:
        """The job's status is final, but for purging."""
        if job.settings.retention is None:
            self._recent.append(_fields_of(job))
            job.forget_handle()
        else:
            self._timers.after(job.settings.retention, self._purge, job)

    def _purge(self, job: JobRecord) -> None:
        with job.lock:
            del self.retained[job.id]
            self._free_key(job)
            self.move(job, to.PURGED)
            job.forget_handle()

    def _free_key(self, job: JobRecord) -> None:
        with self._freeing:
            if self.keys.get(job.key, False) is job.handle:
                del self.keys[job.key]
