"""A pool of workers for one-off jobs."""

import concurrent.futures
import contextlib
import dataclasses
import inspect
import math
import sys
import threading
import time
import weakref
from collections.abc import (
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from supervisors import ActorSystem, Clock
from supervisors.lowlevel import block, log_queue, run_or_repair, run_shielded, suspend
from tasc import names, options
from tasc import options as schema
from tasc.errors import InvalidSetting, TascError, UnknownJob
from tasc.execution.call import check_not_generator, running_call
from tasc.execution.env import ExecutionEnv, is_on_a_loop, tracing
from tasc.jobs import shutdown
from tasc.jobs.dispatcher import Dispatcher, calling_back, end_for_caller
from tasc.jobs.group_run import NOT_QUEUED, GroupRun
from tasc.jobs.job import Job, giving_way, record_of
from tasc.jobs.lifecycle import SUCCESS, JobStatus
from tasc.jobs.record import JobRecord
from tasc.jobs.settings import (
    DURABLE_OPTIONS,
    KEEP_SECONDS,
    ONLY_DURABLE,
    GroupSettings,
    JobOptions,
    JobSettings,
    OnError,
    PoolOptions,
    PoolSpec,
    group_settings,
    pool_spec,
    traced,
)
from tasc.options import Duration

# Turning the arguments of `queue` into a job and its dependencies.

T = TypeVar("T")
Jobs = Awaitable[Any] | Iterable[Awaitable[Any]] | None
"""Jobs, and for a durable job groups too."""

KEY_OPTIONS = ("key", "once")

_open_blocks: ContextVar[tuple[tuple[object, Any], ...]] = ContextVar("tasc_blocks", default=())
"""Each open batch and group, the innermost first, with the thread or task that opened it."""


class JobRequest(NamedTuple):
    """The arguments of `queue`, not yet checked."""

    function: Any
    args: Any
    kwargs: Any
    after: Jobs
    after_done: Jobs
    options: dict[str, Any]


class JobQueue:
    """A pool or a group: what jobs are queued on."""

    _is_durable = False

    # fmt: off
    @overload
    def queue(
        self, function: Callable[..., Coroutine[Any, Any, T]] | str, args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None, *, after: Jobs = None, after_done: Jobs = None,
        **options: Unpack[JobOptions],
    ) -> Job[T]: ...
    @overload
    def queue(
        self, function: Callable[..., T], args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None, *, after: Jobs = None, after_done: Jobs = None,
        **options: Unpack[JobOptions],
    ) -> Job[T]: ...
    def queue(
        self, function: Any, args: Any = (), kwargs: Any = None, *, after: Jobs = None,
        after_done: Jobs = None, **options: Any,
    ) -> Job[Any]:
        """Queue a job with options. A job among the arguments stands for its result."""
        return self._queue(_request(function, args, kwargs, after, after_done, options))

    @overload
    async def aqueue(
        self, function: Callable[..., Coroutine[Any, Any, T]] | str, args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None, *, after: Jobs = None, after_done: Jobs = None,
        **options: Unpack[JobOptions],
    ) -> Job[T]: ...
    @overload
    async def aqueue(
        self, function: Callable[..., T], args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None, *, after: Jobs = None, after_done: Jobs = None,
        **options: Unpack[JobOptions],
    ) -> Job[T]: ...
    async def aqueue(
        self, function: Any, args: Any = (), kwargs: Any = None, *, after: Jobs = None,
        after_done: Jobs = None, **options: Any,
    ) -> Job[Any]:
        """Like `queue`, while the event loop goes on. It gives the job, and not its result."""
        return await self._aqueue(_request(function, args, kwargs, after, after_done, options))
    # fmt: on

    def _queue(self, request: JobRequest) -> Job[Any]:
        raise NotImplementedError

    async def _aqueue(self, request: JobRequest) -> Job[Any]:
        return self._queue(request)


def _request(
    function: Any, args: Any, kwargs: Any, after: Jobs, after_done: Jobs, given: dict[str, Any]
) -> JobRequest:
    if declared := names.noted(function, "tasc_options"):
        for option in KEY_OPTIONS:
            if option not in given and inspect.isroutine(declared.get(option)):
                check_arguments(args, kwargs)
                given[option] = declared[option](*args, **kwargs or {})
        given = declared | given
    return JobRequest(function, args, kwargs, after, after_done, given)


def is_durable(pool: JobQueue) -> bool:
    return pool._is_durable


def enter_block(block: object) -> None:
    _open_blocks.set(((_caller(), block), *_open_blocks.get()))


def leave_block(block: object) -> None:
    _open_blocks.set(tuple(each for each in _open_blocks.get() if each[1] is not block))


def open_blocks(kind: type[T]) -> Iterator[T]:
    """Those that the caller is inside, the innermost first."""
    for opener, opened in _open_blocks.get():
        # A task that is started inside a block inherits its context, and may outlast it.
        if isinstance(opened, kind) and opener == _caller():
            yield opened


def inherited_blocks(kind: type[T]) -> Iterator[T]:
    """Also those that the caller's task was started inside. They may have ended since."""
    return (block for _, block in _open_blocks.get() if isinstance(block, kind))


def _caller() -> object:
    return sys.modules["asyncio"].current_task() if is_on_a_loop() else threading.get_ident()


def check_arguments(args: object, kwargs: Any) -> None:
    if not isinstance(args, list | tuple):
        raise InvalidSetting("args", args, "pass a tuple, as in args=(value,)")
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise InvalidSetting("kwargs", kwargs, "pass a dict whose keys are text")


def check_member(request: JobRequest) -> None:
    for option in KEY_OPTIONS:
        if (value := request.options.get(option)) is not None:
            remedy = "a member cannot be shared; queue it before the block, and pass it as after="
            raise InvalidSetting(option, value, remedy)


def listed(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]


def make_job(dispatcher: Dispatcher, request: JobRequest) -> JobRecord:
    """Raises `InvalidSetting` or `NotRunning`."""
    function, args, kwargs, after, after_done, values = request
    dispatcher.check_open()
    options.read_one("function", function, options.function)
    options.read_one("function", function, check_not_generator)
    check_arguments(args, kwargs)
    for name in DURABLE_OPTIONS if values else ():
        if values.pop(name, None) is not None:
            raise InvalidSetting(name, ..., ONLY_DURABLE)
    spec, keywords = dispatcher.spec, dict(kwargs or {})
    settings = options.read(JobSettings, spec.job_defaults | values) if values else spec.plain_job
    if settings.once is not None and settings.retention is None:
        settings = dataclasses.replace(settings, retention=KEEP_SECONDS)
    if tracing.read_headers is not None:
        settings = traced(settings, tracing.read_headers())
    passed = _jobs("args", [each for each in (*args, *keywords.values()) if isinstance(each, Job)])
    needs = dict.fromkeys([*passed, *_jobs("after", after)], True)
    for dependency in _jobs("after_done", after_done):
        needs.setdefault(dependency, False)
    for dependency in needs:
        if dependency.ended_as is None:  # One from before a fork would never end here.
            dependency.owner.executor.env.forbid_inherited()
    job = JobRecord(dispatcher, (function, tuple(args), keywords), settings, Job)
    if needs:
        job.depend_on(needs, takes_results=bool(passed))
    return job


def _jobs(name: str, value: Jobs) -> list[JobRecord]:
    records = [record_of(each) if isinstance(each, Job) else None for each in listed(value)]
    if None in records:
        raise InvalidSetting(name, value, "pass a job from a tasc pool, or a list of them")
    in_memory = [each for each in records if isinstance(each, JobRecord)]
    if len(in_memory) < len(records):
        raise InvalidSetting(name, ..., "a job in memory cannot wait for a durable one")
    return in_memory


# Jobs that are queued together, and stop or are undone together.

QUEUED_ONCE = "a group is queued once; make another with pool.group()"


class Group(JobQueue):
    """What `pool.group()` returns. Its members are queued when the `with` block ends."""

    def __init__(self, pool: object, dispatcher: Dispatcher, run: GroupRun) -> None:
        self._pool = pool  # A standalone pool shuts down when it is dropped.
        self._dispatcher, self._run = dispatcher, run
        self._was_entered = pool is None

    def __repr__(self) -> str:
        return f"<Group of {len(self._run.members)} jobs: {self.status}>"

    @property
    def id(self) -> Any:
        """As a job's. After the block of a repeat, it is the earlier group's."""
        return self._run.id

    @property
    def status(self) -> JobStatus:
        """`queued`, `doing` or `undoing`, and then how it ended."""
        return self._run.status

    @property
    def jobs(self) -> tuple[Job[Any], ...]:
        return tuple(self._run.handles[member] for member in self._run.members)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the group has ended, and say whether it has."""
        if not (run := self._run).has_ended():
            self._prepare_wait(timeout)
            if timeout != 0:
                self._dispatcher.env.forbid_blocking("wait()", "await group")
                with giving_way(self._dispatcher.executor):
                    block(run.waiters, run.has_ended, timeout)
        return run.has_ended()

    def result(self, timeout: float | None = None) -> list[Any]:
        """The members' results, in their order. Raises `GroupFailed` or `TimeoutError`."""
        if not self.wait(timeout):
            raise TimeoutError(f"the group is still {self.status}")
        if self.status is not SUCCESS:
            raise self._run.failure()
        return [member.result for member in self._run.members]

    def resume(self) -> None:
        """Try again the undos of a durable group that ended `undo_failed`."""
        raise TascError("the group is in memory, and only a durable one can be resumed")

    async def aresume(self) -> None:
        self.resume()

    def __await__(self) -> Generator[Any, None, list[Any]]:
        if not (run := self._run).has_ended():
            self._prepare_wait(None)
            with giving_way(self._dispatcher.executor):
                yield from suspend(run.waiters, run.has_ended).__await__()
        return self.result()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise TascError(QUEUED_ONCE)
        self._was_entered = True
        self._run.open()
        enter_block(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            leave_block(self)
            self._run = run_shielded(self._run.close, error is None)
        finally:
            self._pool = None

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _is_open(self) -> bool:
        return self._run.open_on is not None

    def _options_for(self, pool: Any) -> dict[str, Any]:
        """Those that make a member run on this pool."""
        if getattr(pool, "_dispatcher", None) is not self._dispatcher:
            problem = f"a group in memory has only jobs of its own pool, {self._dispatcher.name!r}"
            raise InvalidSetting("pool", pool.name, f"{problem}; queue this one outside the block")
        return {}

    def _queue(self, request: JobRequest) -> Job[Any]:
        check_member(request)
        record = make_job(self._dispatcher, request)
        job: Job[Any] = record.handle
        self._run.add(record)
        return job

    def _prepare_wait(self, timeout: float | None) -> None:
        self._dispatcher.env.forbid_inherited()
        if self._run.open_on is not None or not self._was_entered:
            raise TascError(NOT_QUEUED)
        if timeout != 0:
            self._dispatcher.hurry(self._run.members)


def destination(pool: JobQueue) -> tuple[JobQueue, dict[str, Any]]:
    """Where a decorated function's job goes, and with which options: an open group comes first."""
    for group in inherited_blocks(Group):
        if group._is_open():
            return group, group._options_for(pool)
    return pool, {}


# A pool of workers for one-off jobs.

P = ParamSpec("P")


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
        if tracing.read_headers is not None:
            settings = traced(settings, tracing.read_headers())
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
