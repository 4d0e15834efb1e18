"""A pool of workers for one-off jobs."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar, overload

from supervisors import ActorSystem, Clock
from tasc.errors import InvalidSetting, TascError, UnknownJob
from tasc.execution.call import running_call
from tasc.execution.env import ExecutionEnv
from tasc.jobs import shutdown as closing
from tasc.jobs.dispatcher import AnyJob, Dispatcher
from tasc.jobs.group import Group, OnError
from tasc.jobs.job import Job
from tasc.jobs.ordering import Jobs, make_job
from tasc.jobs.settings import PoolSpec, pool_spec
from tasc.settings import options as schema

P = ParamSpec("P")
T = TypeVar("T")


class Pool(concurrent.futures.Executor):
    """Runs at most `size` jobs at once. The backlog is unbounded unless `max_backlog` is set.

    It also takes `isolation`, and defaults for its jobs' `timeout`, `retries`, `backoff`,
    `max_backoff` and `retention`. One from `Runtime.start_pool` stops with its runtime.
    """

    def __init__(
        self, size: int = 100, *, name: str = "pool", clock: Clock | None = None, **settings: Any
    ) -> None:
        if not isinstance(clock, Clock | None):
            raise InvalidSetting("clock", clock, "pass a tasc.testing.ManualClock, or nothing")
        self._stand_alone(pool_spec(name, {"size": size, **settings}), clock)

    @classmethod
    def _within(cls, spec: PoolSpec, env: ExecutionEnv) -> Self:
        pool = cls.__new__(cls)
        pool._dispatcher = Dispatcher(spec, env)
        pool._closer = closing.Closer(pool._dispatcher, owns_env=False)
        return pool

    def _stand_alone(self, spec: PoolSpec, clock: Clock | None) -> None:
        self._clock = clock
        system = ActorSystem.default() if clock is None else ActorSystem(clock)
        if not system.timers.driven:
            system.timers.wake()  # Jobs go on during the exit, when Python 3.12 starts no thread.
        self._dispatcher = Dispatcher(spec, ExecutionEnv(system))
        self._closer = closing.Closer(self._dispatcher, owns_env=True)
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
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> AnyJob:
        """Queue `fn(*args, **kwargs)`. The arguments are passed untouched, jobs included."""
        dispatcher = self._usable()
        job: AnyJob = Job(dispatcher, fn, args, kwargs, dispatcher.spec.plain_job)
        if dispatcher.spec.settings.max_backlog is None:
            dispatcher.admit_plain(job)
        else:
            dispatcher.admit([(job, ())])
        return job

    def queue(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        after: Jobs = None,
        after_done: Jobs = None,
        **options: Any,
    ) -> AnyJob:
        """Queue a job with options. A job among the arguments is waited for, and its result passed.

        The options are `delay`, `at`, `priority`, `reschedule_if`, `retries`, `retry_on`,
        `backoff`, `max_backoff`, `timeout`, `deadline`, `undo`, `retention` and `key`.
        """
        dispatcher = self._usable()
        job, needs = make_job(dispatcher, function, args, kwargs, after, after_done, options)
        if job._options.key is not None:
            return dispatcher.admit_unless_known(job, needs)
        dispatcher.admit([(job, needs)])
        return job

    def group(self, on_error: OnError = "stop") -> Group:
        """A `with` block whose jobs are queued together when it ends, or not at all."""
        schema.read_one("on_error", on_error, schema.choice("continue", "stop", "undo"))
        return Group(self, self._usable(), on_error)

    def job(self, id: int) -> AnyJob:
        """An unfinished job, or one within its `retention`. Raises `UnknownJob`."""
        table = self._dispatcher.table
        job = table.unfinished.get(id)
        if job is None or job.done():
            job = table.retained.get(id)
        if job is None:
            remedy = 'an ended one is kept only with retention, as in retention="1h"'
            raise UnknownJob(f"pool {self.name!r} has no job {id!r}; {remedy}")
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs. Those queued go on, delayed ones too, unless `cancel_futures`."""
        dispatcher = self._dispatcher
        if dispatcher.env.is_inherited:
            return
        if wait:
            self._check_may_wait("shutdown()", "async with pool, or shutdown(wait=False)")
        dispatcher.is_closed = True
        if cancel_futures:
            closing.cancel_backlog(dispatcher)
        if wait:
            self._closer.close()
        else:
            self._closer.close_soon()

    def stop(self, timeout: float | None = 10) -> list[AnyJob]:
        """Cancel the backlog, signal the running jobs, and wait for at most `timeout` seconds.

        Returns the jobs that were still running then, which it aborts.
        """
        if not isinstance(timeout, int | float | None) or math.isnan(timeout or 0):
            raise InvalidSetting("timeout", timeout, "pass a number of seconds, or None")
        dispatcher = self._dispatcher
        if dispatcher.env.is_inherited:
            return []
        self._check_may_wait("stop()", "await asyncio.to_thread(pool.stop)")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        closing.begin_stop(dispatcher)
        closing.wait_until_empty(dispatcher, deadline)
        unfinished = closing.end_stop(dispatcher)
        self._closer.release()
        return unfinished

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.shutdown)

    def _usable(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher.is_closed or dispatcher.env.is_inherited:
            if dispatcher.is_closed or dispatcher.env.runtime is not None:
                dispatcher.check_open()
            self._stand_alone(dispatcher.spec, self._clock)  # Its jobs stay with the parent.
            return self._dispatcher
        return dispatcher

    def _check_may_wait(self, name: str, awaitable_form: str) -> None:
        dispatcher, call = self._dispatcher, running_call.get(None)
        is_in_job = call is not None and call.executor is dispatcher.executor
        if is_in_job or threading.get_ident() in dispatcher.table.calling_back.values():
            raise TascError(
                f"{name} in a job or its callback would wait for itself; use shutdown(wait=False)"
            )
        if not dispatcher.table.is_empty():
            dispatcher.env.loop.forbid_blocking(name, awaitable_form)
