"""Jobs in memory: each one's record, a pool's table of them, and the failures that nobody reads."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import logging
import threading
import weakref
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from supervisors import ActorSystem
from supervisors.lowlevel import Throttle, Timer, guarded
from tasc import names
from tasc.execution.call import Call, fairly
from tasc.execution.env import ExecutionEnv, call_at_exit, cancel_at_exit
from tasc.execution.executor import Executor
from tasc.jobs import lifecycle as to
from tasc.jobs.job import Job, JobFuture
from tasc.jobs.lifecycle import CANCELLED, ENDS, UNDER_WAY, WAITING, JobState, JobStatus
from tasc.jobs.settings import JobSettings
from tasc.jobs.views import JobSummary

# A job as its pool sees it. Its `Dispatcher` moves it along and assigns to it, holding `lock`.

_ids = itertools.count(1)


class JobOwner(Protocol):
    """The `Dispatcher` of a job's pool."""

    name: str
    key_prefix: str
    executor: Executor
    processes: Any

    def cancel(self, job: JobRecord, aborts: bool) -> None: ...
    def hurry(self, jobs: list[JobRecord]) -> None: ...
    def mark_read(self, job: JobRecord) -> None: ...
    def begin(self, call: Any) -> Any: ...
    def on_outcome(self, call: Any, error: BaseException | None) -> None: ...
    def on_dependency_done(self, job: JobRecord, dependency: JobRecord) -> list[JobRecord]: ...
    def on_late_return(self, call: Any) -> None: ...
    def remove_finished(self, job: JobRecord) -> None: ...


class GroupHooks(Protocol):
    """The group that a job is a member of."""

    is_stopping: bool

    def forbid_waiting_inside(self) -> None: ...
    def member_ending(self, job: JobRecord) -> None: ...
    def member_ended(self, job: JobRecord) -> list[JobRecord]: ...
    def late_return(self) -> None: ...


@dataclass(slots=True, eq=False, repr=False, init=False, kw_only=True)
class JobRecord(JobFuture):
    owner: JobOwner
    settings: JobSettings
    work: Any
    """The function, its args and its kwargs."""
    takes_results: bool
    """True if a job among its arguments stands for that job's result."""
    handle: Any
    """The caller's `Job`, for as long as the pool may have to hand it out."""
    call: Call | None
    """The attempt that waits or runs. Any other is ignored."""
    timer: Timer | None
    deadline: Timer | None
    group: GroupHooks | None
    abandoned: tuple[Any, ...]
    """Attempts that are kept for its group, which may have to undo them."""
    is_in_doubt: bool
    """True if an attempt failed in a way that may have had its effect."""
    dependants: dict[JobRecord, None] | None
    _code: tuple[object, ...]

    def __init__(
        self, owner: JobOwner, work: Any, settings: JobSettings, new_handle: Callable[..., Any]
    ) -> None:
        JobState.__init__(self)
        self.id, self.lock, self.handle = next(_ids), guarded(RLock()), new_handle(self)
        self.name = names.of_job(work[0])
        self.owner, self.work, self.settings = owner, work, settings
        has_key = settings.key is not None or settings.once is not None
        self._code = _code_of(work[0]) if has_key else ()
        self.takes_results, self.is_in_doubt, self.abandoned = False, False, ()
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

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _, args, kwargs = self.work or (None, (), {})
        return args, dict(kwargs)

    def cancel(self, aborts: bool) -> None:
        self.owner.cancel(self, aborts)

    def mark_read(self) -> None:
        self.owner.mark_read(self)

    def depend_on(self, needs: dict[JobRecord, bool], takes_results: bool) -> None:
        self.block_on(needs)
        self.takes_results = takes_results

    def forget_handle(self) -> None:
        """So that dropping the `Job` frees it at once."""
        self.handle = None

    def set_group(self, group: GroupHooks | None) -> None:
        self.group, self.abandoned = group, ()
        if group is None:
            self.forget_work()

    def forget_work(self) -> None:
        self.work = None

    def doubt(self) -> None:
        self.is_in_doubt = True

    def keep_abandoned(self, call: Call) -> None:
        self.abandoned += (call,)

    # Those who wait for its end. These methods take the lock themselves.

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        executor = self.owner.executor
        executor.env.forbid_inherited()
        if (group := self.group) is not None and timeout is None:
            group.forbid_waiting_inside()
        if timeout != 0:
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


# Which jobs a pool has, and what it remembers of those that have ended.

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


# Logs the failures that nobody reads.

GRACE_SECONDS = 2.0


class _Failure(NamedTuple):
    job: weakref.ref[Any]
    name: str
    attempts: int
    error: BaseException
    timer: Timer


class Unread:
    """A failure is logged when its job is dropped, or after the grace, unless it is read first."""

    def __init__(self, env: ExecutionEnv, throttle: Throttle) -> None:
        self._env = env
        self._throttle = throttle
        self._failures: dict[int, _Failure] = {}

    def add(self, job: JobRecord, error: BaseException) -> None:
        id, env = job.id, self._env

        def report_soon(_: object) -> None:
            if not env.is_inherited:
                # On a worker, since the collector may interrupt the holder of the throttle's lock.
                env.system.workers.submit(lambda: self._report(id))

        timer = env.system.timers.after(GRACE_SECONDS, report_soon, None)
        handle = weakref.ref(job.handle, report_soon)
        self._failures[id] = _Failure(handle, job.name, job.attempts, error, timer)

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
            self._throttle.emit(
                logging.ERROR,
                "job_failed",
                job=id,
                function=failure.name,
                attempts=failure.attempts,
                error=failure.error,
                exc_info=failure.error,
            )
