"""Jobs in memory: each one's record, a pool's table of them, and the failures that nobody reads."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import heapq
import itertools
import operator
import threading
import weakref
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from supervisors import ActorSystem
from supervisors.lowlevel import Throttle, Timer, guarded
from tasc import names
from tasc.errors import RemoteError, TascError
from tasc.execution.call import Call, fairly
from tasc.execution.env import ExecutionEnv, call_at_exit, cancel_at_exit
from tasc.jobs.job import FailedAttempt, Job, JobFuture, JobSummary, as_share
from tasc.jobs.lifecycle import (
    BLOCKED,
    CANCELLED,
    DELAYED,
    DOING,
    ENDS,
    PURGED,
    RESCHEDULE,
    RETRYING,
    UNDER_WAY,
    WAITING,
    JobState,
    JobStatus,
    Verdict,
)
from tasc.jobs.partitions import Seat, forbid_waiting_behind_caller
from tasc.jobs.request import JobFilter, Shown
from tasc.jobs.settings import JobSettings

if TYPE_CHECKING:
    from tasc.jobs.dispatcher import Dispatcher
    from tasc.jobs.group_run import GroupRun

KEPT_SUMMARIES = 1000
GRACE_SECONDS = 2.0
"""How long a failure may go unread before it is logged."""
_ID = operator.attrgetter("id")

_ids = itertools.count(1)


@dataclass(slots=True, eq=False, repr=False, init=False, kw_only=True)
class JobRecord(JobFuture):
    """A job as its pool sees it. Its owner moves it along and assigns to it, holding `lock`."""

    is_durable = False

    owner: Dispatcher
    settings: JobSettings
    work: Any
    """The function, its args and its kwargs."""
    takes_results: bool
    """True if a job among its arguments stands for that job's result."""
    handle: Any
    """The caller's `Job`, for as long as the pool may have to hand it out.

    After that it is `None`, so that dropping the `Job` frees it at once.
    """
    call: Call | None
    """The attempt that waits or runs. Any other is ignored."""
    timer: Timer | None
    deadline: Timer | None
    group: GroupRun | None
    abandoned: tuple[Any, ...]
    """Attempts that are kept for its group, which may have to undo them."""
    is_in_doubt: bool
    """True if an attempt failed in a way that may have had its effect."""
    dependants: dict[JobRecord, None] | None
    progress: Any
    errors: tuple[FailedAttempt, ...]
    is_hook: bool
    """True if it is the `on_failure` of another job."""
    _code: tuple[object, ...]

    def __init__(self, owner: Dispatcher, work: Any, settings: JobSettings) -> None:
        JobState.__init__(self)
        self.id, self.lock, self.handle = next(_ids), guarded(RLock()), Job(self)
        self.name = names.of_job(work[0])
        self.owner, self.work, self.settings = owner, work, settings
        has_key = settings.key is not None or settings.once is not None
        self._code = _code_of(work[0]) if has_key else ()
        self.takes_results = self.is_in_doubt = self.is_hook = False
        self.abandoned, self.errors, self.progress = (), (), None
        self.call = self.timer = self.deadline = self.ended_as = self.result = self.error = None
        self.group = self.dependants = self.callbacks = self._waiters = self._future_waiters = None

    @property
    def first_due(self) -> float:
        first_step: float = self.steps[1]
        return self.due or first_step

    @property
    def key(self) -> Hashable:
        """What it holds among its pool's jobs, if anything. A key belongs to its function."""
        settings = self.settings
        if settings.key is None and settings.once is None:
            return None
        return self.name, self._code, settings.key, settings.once

    @property
    def partition(self) -> str | None:
        return self.settings.partition

    def needs(self, seat: Seat) -> bool:
        unseen, seen = [self], {self}
        for job in unseen:  # It grows by what each one waits for.
            if job.ended_as is None and (job.owner, job.partition) == seat:
                return True
            blockers = set(job.blockers or ()) - seen
            seen |= blockers
            unseen += blockers
        return False

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _, args, kwargs = self.work or (None, (), {})
        return args, dict(kwargs)

    def saved_progress(self) -> Any:
        return copy.deepcopy(self.progress)

    def failed_attempts(self) -> tuple[FailedAttempt, ...]:
        return self.errors

    def matches(self, wanted: JobFilter, shown: Shown | None = None) -> bool:
        """`shown` gives the part of its arguments that may be searched."""
        error = self.error  # It may be that of a dependency.
        error_text = None if error is None or wanted.error is None else str(RemoteError.of(error))
        labels = self.id, self.settings.key, self.settings.once
        function, args, kwargs = self.work or (None, (), {})
        if shown is not None and wanted.search is not None:
            args, kwargs = shown(function, args, kwargs)
        arguments = *args, *kwargs, *kwargs.values()
        return wanted.fits(self.name, error_text, self.partition, labels, arguments)

    def cancel(self, aborts: bool) -> None:
        self.owner.cancel(self, aborts)

    def retry(self, handle: Job[Any]) -> NoReturn:
        raise TascError(
            f"{self} is in memory, and only a durable job can be retried; queue it anew"
        )

    def mark_read(self) -> None:
        self.owner.unread.forget(self.id)

    # Those who wait for its end. These methods take the lock themselves.

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        executor = self.owner.executor
        executor.env.forbid_inherited()
        group = self.group
        if group is not None and timeout is None:
            group.forbid_waiting_inside()
        if timeout != 0:
            forbid_waiting_behind_caller(self)
            if blocking_call is not None:
                executor.env.forbid_blocking(blocking_call, "await job")
            self.owner.hurry([self])
        return executor if self.status is WAITING else None

    def add_dependant(self, job: JobRecord) -> bool:
        """False if this job has ended already."""
        with self.lock:
            if self.ended_as is None:
                self.dependants = self.dependants or {}
                self.dependants[job] = None
            return self.ended_as is None

    def remove_dependant(self, job: JobRecord) -> None:
        with self.lock:
            if self.dependants is not None:
                self.dependants.pop(job, None)

    def take_links(self) -> tuple[dict[JobRecord, bool], dict[JobRecord, None]]:
        """Once it has ended: the jobs that it waited for, and those that wait for it."""
        with self.lock:
            dependants, self.dependants = self.dependants, None
            return self.take_blockers(), dependants or {}


def _code_of(function: Any) -> tuple[object, ...]:
    """Tells apart two lambdas of one name, and two functions under one decorator's wrapper."""
    while isinstance(function, functools.partial):
        function = function.func
    layers = [function]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It is not bound yet.
            layers.append(cell.cell_contents)
    return tuple(each.__code__ for each in layers if isinstance(each, FunctionType))


def _fields_of(job: JobRecord, share: object = None) -> tuple[Any, ...]:
    """Those of a `JobSummary`, which is too slow to make at the end of every job."""
    why = f"cancelled {job.cancel_reason}" if job.status is CANCELLED else job.error_text
    at = job.steps[-1] if job.steps else 0.0
    return job.id, job.name, job.status, job.attempts, at, why, job.settings.partition, share


def summary_of(job: JobRecord) -> JobSummary:
    return JobSummary._make(_fields_of(job, as_share(job.progress)))


def _first(jobs: dict[int, JobRecord], count: int, walk: Callable[[Any], Any]) -> list[JobRecord]:
    """The walk begins inside `list`, or another thread could change the dict after it has begun."""
    not_yet_begun = itertools.chain.from_iterable(map(walk, [jobs.values()]))
    return list(itertools.islice(not_yet_begun, count))


def _newest(jobs: dict[int, JobRecord], before: float) -> Iterator[JobRecord]:
    """Those with a lower id, the highest first, even if they leave the table meanwhile."""
    # A job gets its id before it is added, and threads overtake each other.
    records = sorted(jobs.values(), key=_ID)
    del records[bisect.bisect_left(records, before, key=_ID) :]
    return fairly(reversed(records))


class JobTable:
    """Which jobs a pool has, and what it remembers of those that have ended.

    `unfinished` is unbounded without `max_backlog`, and `retained` is bounded by time alone.
    """

    def __init__(self, system: ActorSystem) -> None:
        self.unfinished: dict[int, JobRecord] = {}
        self.retained: dict[int, JobRecord] = {}
        self.groups: dict[GroupRun, None] = {}
        self.keys: dict[Hashable, Job[Any]] = {}
        self.followed: dict[Hashable, JobRecord] = {}
        """By key: the unfinished job that had started when a debounced repeat came."""
        self.group_keys: dict[Hashable, GroupRun] = {}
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
        unready += sum(counts[each] for each in (DELAYED, BLOCKED, RESCHEDULE, RETRYING))
        return unready + max(counts[WAITING] + counts[DOING] + ready - size, 0)

    def summaries(self, limit: int) -> list[JobSummary]:
        """Of a million jobs, those that would be next and those that have just ended."""
        unfinished = _first(self.unfinished, limit, iter)
        retained = _first(self.retained, limit, reversed)[::-1]
        members = [job for group in list(self.groups)[:limit] for job in group.members[:limit]]
        live = map(summary_of, (*unfinished, *retained, *members))
        return list({each.id: each for each in (*self._recent_summaries(), *live)}.values())

    def newest(self, status: JobStatus | None, before: float) -> Iterator[JobSummary]:
        """Those with this status and a lower id than `before`, of all that are remembered."""
        tables = [{job.id: job for group in list(self.groups) for job in group.members}]
        # In the order in which a job passes through them, or one that ends meanwhile is in none.
        if status is None or (status not in ENDS and self.counts[status]):
            tables.append(self.unfinished)
        if status is None or status in ENDS:
            tables.append(self.retained)
        records = heapq.merge(*[_newest(each, before) for each in tables], key=_ID, reverse=True)
        recent = [each for each in self._recent_summaries() if each.id < before]
        live = (summary_of(job) for job in records if status in (None, job.status))
        both = heapq.merge(sorted(recent, reverse=True), live, key=_ID, reverse=True)
        for _, (job, *_) in itertools.groupby(both, _ID):
            if status in (None, job.status):
                yield job

    def matches(self, job: JobSummary, wanted: JobFilter, shown: Shown) -> bool:
        """Of a job that is no longer kept, only the summary can be searched."""
        record = self.unfinished.get(job.id) or self.retained.get(job.id)
        if record is not None:
            # Hiding secrets is slow, so only a job that matches without it is tried with it.
            return record.matches(wanted) and record.matches(wanted, shown)
        return wanted.fits(job.name, job.error, job.partition, [job.id], ())

    def partition_backlogs(self) -> Counter[str]:
        jobs = fairly(list(self.unfinished.values()), 3000)
        return Counter(filter(None, (job.partition for job in jobs if job.status is WAITING)))

    def _recent_summaries(self) -> Iterator[JobSummary]:
        return map(JobSummary._make, self._recent.copy())

    def add(self, job: JobRecord) -> None:
        self.unfinished[job.id] = job
        if (key := job.key) is not None:
            with self._freeing:
                self.keys[key] = job.handle

    def oldest_waiting_since(self) -> float | None:
        waiting = (job for job in list(self.unfinished.values()) if job.status is WAITING)
        return min((job.steps[-1] for job in waiting), default=None)

    # The job's lock is held for the rest.

    def move(self, job: JobRecord, status: JobStatus) -> None:
        before = job.status
        job.move(status, self._now())
        self.counts[status] += 1  # No lock: under the GIL no thread switch falls inside these.
        if before in UNDER_WAY:
            self.counts[before] -= 1

    def close_entry(self, job: JobRecord) -> None:
        """The job has ended, and its waiters are about to hear."""
        if self.followed and self.followed.get(job.key) is job:
            del self.followed[job.key]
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
            job.handle = None
        else:
            self._timers.after(job.settings.retention, self._purge, job)

    def _purge(self, job: JobRecord) -> None:
        with job.lock:
            del self.retained[job.id]
            self._free_key(job)
            self.move(job, PURGED)
            job.handle = None

    def _free_key(self, job: JobRecord) -> None:
        with self._freeing:
            if self.keys.get(job.key, False) is job.handle:
                del self.keys[job.key]


class _Failure(NamedTuple):
    job: weakref.ref[Any]
    name: str
    verdict: Verdict
    timer: Timer


class Unread:
    """A failure is logged when its job is dropped, or after the grace, unless it is read first."""

    def __init__(self, env: ExecutionEnv, throttle: Throttle) -> None:
        self._env = env
        self._throttle = throttle
        self._failures: dict[int, _Failure] = {}

    def add(self, job: JobRecord, verdict: Verdict) -> None:
        id, env = job.id, self._env

        def report_soon(_: object) -> None:
            if not env.is_inherited:
                # On a worker, since the collector may interrupt the holder of the throttle's lock.
                env.system.workers.submit(lambda: self._report(id))

        timer = env.system.timers.after(GRACE_SECONDS, report_soon, None)
        handle = weakref.ref(job.handle, report_soon)
        self._failures[id] = _Failure(handle, job.name, verdict, timer)

    def forget(self, id: int) -> _Failure | None:
        failure = self._failures.pop(id, None)
        if failure is not None:
            failure.timer.cancel()
            if not self._failures:
                cancel_at_exit(self.report_all)
        return failure

    def close(self) -> None:
        """No more will come. A failure whose job is still held may be read until the exit."""
        call_at_exit(self.report_all)
        for id, failure in list(self._failures.items()):
            if failure.job() is None:
                self._report(id)
        if not self._failures:
            cancel_at_exit(self.report_all)

    def report_all(self) -> None:
        for id in list(self._failures):
            self._report(id)
        self._throttle.flush()

    def _report(self, id: int) -> None:
        if (failure := self.forget(id)) is not None:
            verdict, name = failure.verdict, failure.name
            self._throttle.emit(
                verdict.level, verdict.event, job=id, function=name, **verdict.fields
            )
