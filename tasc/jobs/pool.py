"""A pool of workers for one-off jobs."""

import concurrent.futures
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from supervisors import ActorSystem, Clock
from supervisors.lowlevel import log_queue, run_or_repair, run_shielded, suspend
from tasc.errors import InvalidSetting, TascError, UnknownJob
from tasc.execution import hooks
from tasc.execution.call import running_call
from tasc.execution.env import ExecutionEnv
from tasc.jobs import shutdown
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.follow_up import calling_back, end_for_caller
from tasc.jobs.group import Group
from tasc.jobs.group_run import GroupRun
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.ordering import JobQueue, JobRequest, make_job
from tasc.jobs.record import JobRecord
from tasc.jobs.settings import (
    ONLY_DURABLE,
    GroupSettings,
    OnError,
    PoolOptions,
    PoolSpec,
    group_settings,
    pool_spec,
    traced,
)
from tasc.settings import options as schema
from tasc.settings.durations import Duration

P = ParamSpec("P")
T = TypeVar("T")


_ONLY_RETAINED = 'an ended one is kept only with retention, as in retention="1h"'
NO_STORE = "a durable pool needs a store; start it with tasc.Runtime(URL).start_pool(...)"


class Batch(Protocol):
    def __enter__(self) -> object: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


class Pool(JobQueue, concurrent.futures.Executor):
    """Runs at most `size` jobs at once. The backlog is unbounded unless `max_backlog` is set.

    One from `Runtime.start_pool` stops with its runtime, and can be `durable`. Each method that
    would ask a store has a twin for coroutines, whose name starts with `a`.
    """

    def __init__(
        self,
        size: int = 100,
        *,
        name: str = "pool",
        clock: Clock | None = None,
        **settings: Unpack[PoolOptions],
    ) -> None:
        if not isinstance(clock, Clock | None):
            raise InvalidSetting("clock", clock, "pass a tasc.testing.ManualClock, or nothing")
        if settings.get("durable"):
            raise InvalidSetting("durable", True, NO_STORE)
        run_shielded(self._stand_alone, pool_spec(name, {"size": size, **settings}), clock)

    def _stand_alone(self, spec: PoolSpec, clock: Clock | None) -> None:
        self._clock = clock
        system = ActorSystem.default() if clock is None else ActorSystem(clock)
        if not system.timers.driven:
            system.timers.wake()  # Jobs go on during the exit, when Python 3.12 starts no thread.
        self._dispatcher = Dispatcher(spec, ExecutionEnv(system))
        self._closer = shutdown.Closer(self._dispatcher, None)
        weakref.finalize(self, self._closer.close_soon).atexit = False

    def __repr__(self) -> str:
        return f"<Pool {self.name!r} of size {self._dispatcher.spec.settings.size}>"

    @property
    def name(self) -> str:
        return self._dispatcher.name

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Queue `fn(*args, **kwargs)`. The arguments are passed untouched, jobs included."""
        dispatcher = self._usable()
        settings = dispatcher.spec.plain_job
        if hooks.read_trace is not None:
            settings = traced(settings, hooks.read_trace())
        record = JobRecord(dispatcher, (fn, args, kwargs), settings, Job)
        job: Job[Any] = record.handle
        dispatcher.admit([record], is_plain=dispatcher.spec.settings.max_backlog is None)
        return job

    async def asubmit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
        return await self._without_blocking(lambda: self.submit(fn, *args, **kwargs))

    def batch(self, connection: object = None) -> Batch:
        """A `with` block whose durable jobs are stored in one commit. In memory it does nothing."""
        if connection is not None:
            raise InvalidSetting("connection", ..., ONLY_DURABLE)
        return contextlib.nullcontext()

    def group(
        self,
        on_error: OnError = "stop",
        *,
        key: Hashable = None,
        retention: Duration | None = None,
        connection: object = None,
    ) -> Group:
        """A `with` block whose jobs are queued together when it ends, or not at all."""
        if connection is not None:
            raise InvalidSetting("connection", ..., ONLY_DURABLE)
        dispatcher = self._usable()
        settings = group_settings(on_error, key, retention, dispatcher.spec.job_defaults)
        return Group(self, dispatcher, GroupRun(dispatcher, settings))

    def group_of(self, key: Hashable) -> Group:
        """The group that was last queued with this key. Raises `UnknownJob`."""
        schema.read(GroupSettings, {"key": key})
        if (run := self._dispatcher.table.group_keys.get(key)) is None:
            raise UnknownJob(
                f"pool {self.name!r} has no group with the key {key!r}; {_ONLY_RETAINED}"
            )
        return Group(None, self._dispatcher, run)

    def jobs(
        self, status: str | None = None, limit: int = 100, after: object = None
    ) -> list[Job[Any]]:
        """The jobs that `job` would find, oldest first. `after` is the last of the page before."""
        table, start = self._dispatcher.table, check_listing(status, limit, after) or 0
        if type(start) is not int:
            raise InvalidSetting("after", after, "pass a job of this pool, or its id")
        live = {id: each for id, each in table.unfinished.copy().items() if each.ended_as is None}
        records = (each for id, each in sorted((live | table.retained).items()) if id > start)
        handles = [each.handle for each in records if status in (None, each.status)]
        return [each for each in handles if each is not None][:limit]

    def pause(self) -> None:
        """Start no job until `resume`. A durable pool is paused on every node, restarts or not."""
        run_shielded(self._dispatcher.set_paused, True)

    def resume(self) -> None:
        run_shielded(self._dispatcher.set_paused, False)

    async def ajob(self, id: Any) -> Job[Any]:
        return await self._without_blocking(lambda: self.job(id))

    async def ajobs(
        self, status: str | None = None, limit: int = 100, after: object = None
    ) -> list[Job[Any]]:
        return await self._without_blocking(lambda: self.jobs(status, limit, after))

    async def agroup_of(self, key: Hashable) -> Group:
        return await self._without_blocking(lambda: self.group_of(key))

    async def apause(self) -> None:
        await self._without_blocking(self.pause)

    async def aresume(self) -> None:
        await self._without_blocking(self.resume)

    def job(self, id: Any) -> Job[Any]:
        """An unfinished job, or an ended one that is still kept. Raises `UnknownJob`."""
        table = self._dispatcher.table
        record = table.unfinished.get(id)
        if record is None or record.ended_as is not None:
            record = table.retained.get(id)
        job: Job[Any] | None = None if record is None else record.handle
        if job is None:
            raise UnknownJob(f"pool {self.name!r} has no job {id!r}; {_ONLY_RETAINED}")
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs. Those queued go on, delayed ones too, unless `cancel_futures`."""
        dispatcher = self._dispatcher
        if dispatcher.env.is_inherited:
            return
        if wait:
            self._check_may_wait("shutdown()", "async with pool, or shutdown(wait=False)")
        run_or_repair(self._closer.close_soon, self._shut_down, wait, cancel_futures)

    def stop(self, timeout: float | None = 10) -> list[Job[Any]]:
        """Cancel the backlog, signal the running jobs, and wait for at most `timeout` seconds.

        Returns the jobs that were still running then, which it aborts.
        """
        deadline, dispatcher = deadline_after(timeout), self._dispatcher
        if dispatcher.env.is_inherited:
            return []
        self._check_may_wait("stop()", "await asyncio.to_thread(pool.stop)")
        return run_or_repair(self._closer.close_soon, self._stop, deadline)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._forbid_waiting_for_itself("shutdown()")
        self.shutdown(wait=False)
        if not self._dispatcher.env.is_inherited:
            await suspend(self._closer.waiters, lambda: self._closer.is_released)

    async def _without_blocking(self, call: Callable[[], T]) -> T:
        return call()

    def _shut_down(self, wait: bool, cancel_futures: bool) -> None:
        dispatcher = self._dispatcher
        dispatcher.close()
        if cancel_futures:
            end_for_caller(dispatcher.env, lambda: shutdown.cancel_backlog(dispatcher))
        if wait:
            shutdown.wait_until_empty(dispatcher, math.inf)
            run_shielded(self._closer.release)
            log_queue.flush()
        else:
            self._closer.close_soon()

    def _stop(self, deadline: float) -> list[Job[Any]]:
        run_shielded(shutdown.begin_stop, self._dispatcher)
        shutdown.wait_until_empty(self._dispatcher, deadline)
        unfinished = run_shielded(shutdown.end_stop, self._dispatcher)
        shutdown.wait_until_empty(self._dispatcher, time.monotonic() + shutdown.CALLBACKS_TIMEOUT)
        run_shielded(self._closer.release)
        log_queue.flush()
        return unfinished

    def _queue(self, request: JobRequest) -> Job[Any]:
        record = make_job(self._usable(), request)
        job: Job[Any] = record.handle
        return self._dispatcher.admit([record]) or job

    def _usable(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher.is_closed or dispatcher.env.is_inherited:
            if dispatcher.is_closed or dispatcher.env.runtime is not None:
                dispatcher.check_open()
            # In a forked child it starts afresh, and its jobs stay with the parent.
            run_shielded(self._stand_alone, dispatcher.spec, self._clock)
            return self._dispatcher
        return dispatcher

    def _check_may_wait(self, name: str, awaitable_form: str) -> None:
        self._forbid_waiting_for_itself(name)
        if not self._dispatcher.table.is_empty():
            self._dispatcher.env.forbid_blocking(name, awaitable_form)

    def _forbid_waiting_for_itself(self, name: str) -> None:
        dispatcher, call = self._dispatcher, running_call.get(None)
        called_back = (job.id for job in calling_back.get(threading.get_ident(), ()))
        is_in_job = call is not None and call.executor is dispatcher.executor
        if is_in_job or any(id in dispatcher.table.unfinished for id in called_back):
            raise TascError(
                f"{name} in a job or its callback would wait for itself; use shutdown(wait=False)"
            )


def deadline_after(timeout: float | None) -> float:
    if not isinstance(timeout, int | float | None) or math.isnan(timeout or 0):
        raise InvalidSetting("timeout", timeout, "pass a number of seconds, or None")
    return math.inf if timeout is None else time.monotonic() + timeout


def check_listing(status: object, limit: object, after: object) -> object:
    """Check the arguments of `jobs`, and return the id that `after` stands for."""
    if status is not None:
        schema.read_one("status", status, schema.choice(*(each.value for each in JobStatus)))
    schema.read_one("limit", limit, schema.count(1))
    return after.id if isinstance(after, Job) else after
