"""A pool in memory: queueing and finding its jobs, its groups' blocks, and its stop."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import Any

from supervisors import ActorSystem, Clock
from supervisors.lowlevel import run_shielded
from tasc import options
from tasc.errors import InvalidSetting, TascError
from tasc.execution.call import check_not_generator
from tasc.execution.env import ExecutionEnv, call_at_exit, cancel_at_exit, tracing
from tasc.jobs.attempt import Attempt
from tasc.jobs.dispatcher import Dispatcher, calling_back, dispatchers, end_for_caller, follow_up
from tasc.jobs.group_run import GroupRun
from tasc.jobs.job import Job, JobSummary, record_of
from tasc.jobs.lifecycle import DELAYED, ENDS, MOVES, RESCHEDULE, WAITING, JobStatus
from tasc.jobs.pool import (
    Block,
    GroupBackend,
    Pool,
    PoolBackend,
    PoolCounts,
    PoolRun,
    backend_of,
)
from tasc.jobs.record import JobRecord
from tasc.jobs.request import (
    STAND_INS,
    JobFilter,
    JobRequest,
    Jobs,
    check_arguments,
    jobs_among,
    listed,
)
from tasc.jobs.settings import (
    DURABLE_OPTIONS,
    KEEP_SECONDS,
    ONLY_DURABLE,
    GroupSettings,
    JobSettings,
    PoolSpec,
    traced,
)

_AT_SHUTDOWN = "at the shutdown of its pool"
_POSTPONED = (DELAYED, RESCHEDULE)


class MemoryPool(PoolBackend):
    WHAT_IS_KEPT = 'an ended one is kept only with retention, as in retention="1h"'
    is_durable = False

    def __init__(self, run: MemoryPoolRun) -> None:
        self.name, self.run, self.dispatcher = run.spec.name, run, run.dispatcher

    def __repr__(self) -> str:
        return f"<Pool {self.name!r} of size {self.dispatcher.spec.settings.size}>"

    def submit(self, function: Any, args: Any, kwargs: Any) -> Job[Any]:
        dispatcher = self.dispatcher
        if dispatcher.is_closed or dispatcher.env.is_inherited:  # Saves the usual job a call.
            dispatcher = self._usable()
        settings = dispatcher.spec.plain_job
        if tracing.read_headers is not None:
            settings = traced(settings, tracing.read_headers())
        record = JobRecord(dispatcher, (function, args, kwargs), settings)
        job: Job[Any] = record.handle
        dispatcher.admit([record], is_plain=dispatcher.spec.settings.max_backlog is None)
        return job

    def queue(self, request: JobRequest) -> Job[Any]:
        dispatcher = self._usable()
        record = _make_job(dispatcher, request)
        job: Job[Any] = record.handle
        return dispatcher.admit([record]) or job

    def new_batch(self, connection: object) -> Block:
        _forbid_connection(connection)
        return Block()

    def new_group(self, given: dict[str, Any], connection: object) -> GroupBackend:
        _forbid_connection(connection)
        dispatcher = self._usable()
        if given["retention"] is None:
            given["retention"] = dispatcher.spec.job_defaults.get("retention")
        record = GroupRun(dispatcher, options.read(GroupSettings, given))
        return MemoryGroup(dispatcher, record, self)

    def find_job(self, id: Any) -> Job[Any] | None:
        table = self.dispatcher.table
        record = table.unfinished.get(id)
        if record is None or record.ended_as is not None:
            record = table.retained.get(id)
        return None if record is None else record.handle

    def find_group(self, key: Hashable) -> GroupBackend | None:
        options.read(GroupSettings, {"key": key})
        record = self.dispatcher.table.group_keys.get(key)
        return None if record is None else MemoryGroup(self.dispatcher, record, None)

    def page_start(self, id: object) -> int | None:
        start = id or 0
        return start if type(start) is int else None

    def list_jobs(
        self, status: JobStatus | None, wanted: JobFilter, limit: int, start: int
    ) -> list[Job[Any]]:
        table = self.dispatcher.table
        live = {id: each for id, each in table.unfinished.copy().items() if each.ended_as is None}
        records = (each for id, each in sorted((live | table.retained).items()) if id > start)
        found = (each for each in records if status in (None, each.status))
        handles = (each.handle for each in found if not any(wanted) or each.matches(wanted))
        return list(itertools.islice(filter(None, handles), limit))

    def set_paused(self, is_paused: bool) -> None:
        run_shielded(self.dispatcher.set_paused, is_paused)

    def _usable(self) -> Dispatcher:
        self.dispatcher.check_open()
        return self.dispatcher


class StandalonePool(MemoryPool):
    """One with no runtime. It shuts down when it is dropped."""

    def __init__(self, spec: PoolSpec, clock: Clock | None) -> None:
        self._clock = clock
        self._start(spec)

    def _start(self, spec: PoolSpec) -> None:
        run = StandaloneRun(spec, self._clock)
        super().__init__(run)
        weakref.finalize(self, run.close_soon).atexit = False

    def _usable(self) -> Dispatcher:
        dispatcher = self.dispatcher
        if dispatcher.is_closed:
            dispatcher.check_open()
        elif dispatcher.env.is_inherited:
            # In a forked child it starts afresh, and its jobs stay with the parent.
            run_shielded(self._start, dispatcher.spec)
        return self.dispatcher


class MemoryGroup(GroupBackend):
    is_durable = False
    record: GroupRun

    def __init__(self, dispatcher: Dispatcher, record: GroupRun, pool: MemoryPool | None) -> None:
        self._dispatcher, self.record = dispatcher, record
        self._pool = pool  # Held until the block ends, or a standalone one might shut down.

    def open(self, is_async: bool) -> None:
        self.record.open_on = threading.get_ident()

    def is_open(self) -> bool:
        return self.record.open_on is not None

    def add(self, request: JobRequest) -> Job[Any]:
        member = _make_job(self._dispatcher, request)
        job: Job[Any] = member.handle
        self.record.add(member)
        return job

    def close(self, error: BaseException | None) -> None:
        try:
            self.record = run_shielded(self.record.close, error is None)
        finally:
            self._pool = None

    def resume(self) -> None:
        raise TascError("the group is in memory, and only a durable one can be resumed")

    def options_for(self, pool: Pool) -> dict[str, Any]:
        backend = backend_of(pool)
        if not isinstance(backend, MemoryPool) or backend.dispatcher is not self._dispatcher:
            problem = f"a group in memory has only jobs of its own pool, {self._dispatcher.name!r}"
            raise InvalidSetting("pool", pool.name, f"{problem}; queue this one outside the block")
        return {}


def _forbid_connection(connection: object) -> None:
    if connection is not None:
        raise InvalidSetting("connection", ..., ONLY_DURABLE)


def _make_job(dispatcher: Dispatcher, request: JobRequest) -> JobRecord:
    """Raises `InvalidSetting` or `NotRunning`."""
    function, args, kwargs, after, after_done, given = request
    dispatcher.check_open()
    options.read_one("function", function, options.function)
    options.read_one("function", function, check_not_generator)
    check_arguments(args, kwargs)

    settings = _read_settings(dispatcher.spec, given) if given else dispatcher.spec.plain_job
    if tracing.read_headers is not None:
        settings = traced(settings, tracing.read_headers())

    keywords = dict(kwargs or {})
    passed = [each for each in (*args, *keywords.values()) if isinstance(each, STAND_INS)]
    needs = dict.fromkeys([*_records("args", jobs_among(passed)), *_records("after", after)], True)
    for dependency in _records("after_done", after_done):
        needs.setdefault(dependency, False)
    for dependency in needs:
        if dependency.ended_as is None:  # One from before a fork would never end here.
            dependency.owner.env.forbid_inherited()

    job = JobRecord(dispatcher, (function, tuple(args), keywords), settings)
    if needs or passed:
        settings.check_may_depend()
        job.blockers, job.takes_results = needs, bool(passed)
    return job


def _read_settings(spec: PoolSpec, given: dict[str, Any]) -> JobSettings:
    for name in DURABLE_OPTIONS:
        if given.pop(name, None) is not None:
            raise InvalidSetting(name, ..., ONLY_DURABLE)
    settings = options.read(JobSettings, spec.job_defaults | given) if given else spec.plain_job
    if settings.once is not None and settings.retention is None:
        return dataclasses.replace(settings, retention=KEEP_SECONDS)
    return settings


def _records(name: str, value: Jobs) -> list[JobRecord]:
    records = [record_of(each) if isinstance(each, Job) else None for each in listed(value)]
    if None in records:
        raise InvalidSetting(name, value, "pass a job from a tasc pool, or a list of them")
    in_memory = [each for each in records if isinstance(each, JobRecord)]
    if len(in_memory) < len(records):
        raise InvalidSetting(name, ..., "a job in memory cannot wait for a durable one")
    return in_memory


class MemoryPoolRun(PoolRun):
    """It must not refer to a standalone `Pool`, which has to be free to be dropped."""

    LAST_WAIT = 0.5  # For the done-callbacks of the aborted jobs.

    def __init__(self, spec: PoolSpec, env: ExecutionEnv, on_ended: Callable[[], object]) -> None:
        self.dispatcher = Dispatcher(spec, env)
        self._table, self._gate = self.dispatcher.table, self.dispatcher.gate
        super().__init__(self.dispatcher, on_ended)

    @functools.cached_property
    def pool(self) -> Pool:  # type: ignore[override]
        return MemoryPool(self).new_pool()

    # Looking

    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        if self.dispatcher.is_closed:
            return "closed", self._table.counts
        return "paused" if self._gate.is_paused else None, self._table.counts

    def counts(self) -> PoolCounts:
        table, now = self._table, self.dispatcher.env.system.clock.time()
        since = table.oldest_waiting_since() if table.counts[WAITING] else None
        age = None if since is None else max(now - since, 0)
        return PoolCounts(table.counts.copy(), age, self._gate.is_paused)

    def summaries(self, limit: int) -> list[JobSummary]:
        return self._table.summaries(limit)

    def newest(self, status: JobStatus | None, before: float) -> Iterator[JobSummary]:
        return self._table.newest(status, before)

    def has_ready_jobs(self) -> bool:
        """A job behind another of its partition is not ready, however long that one waits."""
        has_some = self._table.counts[WAITING] > self.dispatcher.partitions.parked
        return has_some and not self._gate.is_paused

    @property
    def has_groups(self) -> bool:
        return bool(self._table.groups)

    def count_ended(self) -> int:
        return sum(self._table.counts[status] for status in ENDS)

    # Stopping

    def is_inside(self) -> bool:
        called_back = calling_back.get(threading.get_ident(), ())
        return super().is_inside() or any(job.id in self._table.unfinished for job in called_back)

    def check_may_wait(self, call: str, awaitable_form: str) -> None:
        self.forbid_waiting_for_itself(call)
        if not self._table.is_empty():
            self.dispatcher.env.forbid_blocking(call, awaitable_form)

    def wait_for_ready_jobs(self, deadline: float) -> bool:
        """Until no job runs, or could if there were room."""
        if not self.executor.wait_until_idle(deadline):
            return False
        if self.has_ready_jobs():  # For the pool's rate.
            self.wait_until_idle(deadline)
            return False
        return True

    def ask_running_jobs_to_end(self) -> None:
        for call in list(self.executor.running):
            if isinstance(call, Attempt):
                call.signal()

    def cancel_futures(self) -> None:
        end_for_caller(self.dispatcher.env, lambda: _cancel_backlog(self.dispatcher))

    def begin_stop(self) -> None:
        """Cancel the backlog, and ask the running jobs to end."""
        dispatcher = self.dispatcher
        dispatcher.is_closed = True
        if cancelled := _cancel_backlog(dispatcher):
            follow_up(cancelled)
            count = len(cancelled)
            dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_stop", count=count)
        dispatcher.set_paused(False)  # Only undos and hooks are left to start.
        self.ask_running_jobs_to_end()

    def end_stop(self) -> list[Job[Any]]:
        dispatcher = self.dispatcher
        handles = {job: job.handle for job in list(self._table.unfinished.values())}
        unfinished = {job: each for job, each in handles.items() if each and job.ended_as is None}
        for group in list(self._table.groups):  # First, or an abort would begin an undo.
            group.give_up()
        for job in unfinished:
            dispatcher.log(logging.WARNING, "job_aborted_at_stop", job.id, job.name)
            follow_up(dispatcher.abort(job, _AT_SHUTDOWN))
        self.executor.cancel_all()  # The `reschedule_if` of a cancelled job may still be running.
        dispatcher.unread.report_all()
        return list(unfinished.values())


class StandaloneRun(MemoryPoolRun):
    """It owns its environment, and ends at the exit if not before."""

    def __init__(self, spec: PoolSpec, clock: Clock | None) -> None:
        system = ActorSystem.default() if clock is None else ActorSystem(clock)
        if not system.timers.driven:
            system.timers.wake()  # Jobs go on during the exit, when Python 3.12 starts no thread.
        super().__init__(spec, ExecutionEnv(system), on_ended=self._close_env)
        call_at_exit(self._close_at_exit)

    def begin_stop(self) -> None:
        self.dispatcher.env.announce_stop()
        super().begin_stop()

    def _close_env(self) -> None:
        cancel_at_exit(self._close_at_exit)
        env = self.dispatcher.env
        env.loop.close()
        if env.system is not ActorSystem.default():
            env.system.close()

    def _close_at_exit(self) -> None:
        # As with the standard pools, the exit waits for work. It does not wait for a later time.
        self.dispatcher.is_closed = True
        if self.dispatcher.timers.driven or self._gate.is_paused:  # Nobody will end that now.
            self.begin_stop()
            self.end_stop()
        while not self._table.is_empty():
            _cancel_postponed_jobs()
            self.wait_until_idle(time.monotonic() + 0.05)
        self.release()


def _cancel_backlog(
    dispatcher: Dispatcher, statuses: Container[JobStatus] = MOVES
) -> list[JobRecord]:
    """Cancel the jobs with these statuses, for `follow_up`. Running ones lose their retries."""
    unfinished = list(dispatcher.table.unfinished.values())
    # A hook that is ready still runs, as an undo does.
    jobs = [job for job in unfinished if not (job.is_hook and job.status is WAITING)]
    return dispatcher.withdraw_all([job for job in jobs if job.status in statuses], _AT_SHUTDOWN)


def _cancel_postponed_jobs() -> None:
    # In every pool, since a job may be blocked on one in another.
    for dispatcher in filter(None, [ref() for ref in dispatchers.copy()]):
        has_some = any(dispatcher.table.counts[status] for status in _POSTPONED)
        if has_some and not dispatcher.env.is_inherited:
            ended = _cancel_backlog(dispatcher, _POSTPONED)
            follow_up(ended, calls_back_here=True)  # Python 3.12 starts no worker at exit.
            dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_exit", count=len(ended))
