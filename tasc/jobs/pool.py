"""`Pool` and `Group`, and what stands behind them.

The two check their arguments, wait and stop. What depends on where the jobs are kept is left to a
backend, from `tasc.jobs.memory_pool` or `tasc.durable.durable_pool`.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import (
    Callable,
    Coroutine,
    Generator,
    Hashable,
    Iterator,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from supervisors import Actor, Clock, Node
from supervisors.lowlevel import (
    Described,
    Waiters,
    block,
    log_queue,
    run_or_repair,
    run_shielded,
    suspend,
    wake_all,
)
from tasc import names, options
from tasc.errors import InvalidSetting, TascError, UnknownJob
from tasc.execution.call import block_unless_aborted, forbid_if_aborted, running_call
from tasc.execution.env import forbid_blocking, is_on_a_loop, twin
from tasc.jobs.attempt import JobOwner
from tasc.jobs.job import GroupRecord, Job, JobSummary, giving_way, record_of
from tasc.jobs.lifecycle import PURGED, SUCCESS, JobStatus
from tasc.jobs.request import JobFilter, JobRequest, Jobs, new_request, read_filter
from tasc.jobs.settings import (
    KEY_OPTIONS,
    JobOptions,
    OnError,
    PoolOptions,
    PoolSpec,
    pool_spec,
)
from tasc.options import Duration

P = ParamSpec("P")
T = TypeVar("T")

NO_STORE = "a durable pool needs a store; start it with tasc.Runtime(URL).start_pool(...)"

_open_blocks: ContextVar[tuple[tuple[object, Block], ...]] = ContextVar("tasc_blocks", default=())
"""Each open batch and group, the innermost first, with the thread or task that opened it."""


class JobQueue:
    """A pool or a group: what jobs are queued on."""

    _backend: PoolBackend | GroupBackend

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
        request = new_request(function, args, kwargs, after, after_done, options)
        return self._backend.queue(request)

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
        request = new_request(function, args, kwargs, after, after_done, options)
        return await self._backend.aqueue(request)
    # fmt: on

    def _uses_store(self) -> bool:
        return self._backend.is_durable


class Pool(JobQueue, concurrent.futures.Executor):
    """Runs at most `size` jobs at once. The backlog is unbounded unless `max_backlog` is set.

    One from `Runtime.start_pool` stops with its runtime, and can be `durable`. Each method that
    would ask a store has a twin for coroutines, whose name starts with `a`.
    """

    _backend: PoolBackend

    def __init__(
        self,
        size: int = 100,
        *,
        name: str = "pool",
        clock: Clock | None = None,
        **settings: Unpack[PoolOptions],
    ) -> None:
        from tasc.jobs.memory_pool import StandalonePool  # Here, since it builds on this module.

        if not isinstance(clock, Clock | None):
            raise InvalidSetting("clock", clock, "pass a tasc.testing.ManualClock, or nothing")
        if settings.get("durable"):
            raise InvalidSetting("durable", True, NO_STORE)
        spec = pool_spec(name, {"size": size, **settings})
        self._backend = run_shielded(StandalonePool, spec, clock)

    def __repr__(self) -> str:
        return repr(self._backend)

    @property
    def name(self) -> str:
        """The name under which the tree, the log and a store know it."""
        return self._backend.name

    # Queueing

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Queue `fn(*args, **kwargs)`. The arguments are passed untouched, jobs included.

        But a function whose `@rt.job` has options is queued with them, as by `queue`, except for a
        fixed `key` or `once`.
        """
        if declared := names.noted(fn, "tasc_options"):
            return self.queue(fn, args, kwargs, **_without_fixed_key(declared))
        forbid_if_aborted()
        return self._backend.submit(fn, args, kwargs)

    async def asubmit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Like `submit`, while the event loop goes on. It gives the job, and not its result."""
        if not self._backend.is_durable:
            return self.submit(fn, *args, **kwargs)
        if declared := names.noted(fn, "tasc_options"):
            return await self.aqueue(fn, args, kwargs, **_without_fixed_key(declared))
        forbid_if_aborted()
        return await self._backend.asubmit(fn, args, kwargs)

    if not TYPE_CHECKING:

        @property
        def map(self) -> Callable[..., Iterator[Any]]:
            """As in `Executor.map`. A process pool in memory makes one job of each chunk."""
            if self._backend.is_durable:
                return self._map_in_a_batch
            if self._backend.run.spec.settings.isolation == "process":
                return self._map_in_chunks
            return super().map  # Unwrapped: below a frame of ours, `submit` would not be shielded.

    def _map_in_chunks(
        self, fn: Callable[..., T], *iterables: Any, chunksize: int = 1, **how: Any
    ) -> Iterator[T]:
        """Each chunk is one job, so that its calls share a trip to a worker process."""
        if options.read_one("chunksize", chunksize, options.count(1)) == 1:
            return super().map(fn, *iterables, **how)
        from tasc.execution.worker import call_each

        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        return _chained(super().map(functools.partial(call_each, fn), chunks, **how))

    def _map_in_a_batch(self, fn: Callable[..., T], *iterables: Any, **how: Any) -> Iterator[T]:
        with self.batch():
            return super().map(fn, *iterables, **how)

    def batch(self, connection: object = None) -> Batch:
        """A `with` block whose durable jobs are stored in one commit. In memory it does nothing."""
        return Batch(self._backend.new_batch(connection))

    def group(
        self,
        on_error: OnError = "stop",
        *,
        key: Hashable = None,
        retention: Duration | None = None,
        connection: object = None,
    ) -> Group:
        """A `with` block whose jobs are queued together when it ends, or not at all."""
        given = {"on_error": on_error, "key": key, "retention": retention}
        return Group(self._backend.new_group(given, connection), is_new=True)

    # Looking and steering

    def job(self, id: Any) -> Job[Any]:
        """An unfinished job, or an ended one that is still kept. Raises `UnknownJob`."""
        self._forbid_blocking("job()")
        job = self._backend.find_job(id)
        if job is None:
            raise self._unknown(f"job {id!r}")
        return job

    def jobs(
        self,
        status: str | None = None,
        limit: int = 100,
        after: object = None,
        *,
        function: Callable[..., Any] | str | None = None,
        error: str | None = None,
        search: object = None,
    ) -> list[Job[Any]]:
        """The jobs that `job` would find, oldest first. `after` is the last of the page before.

        `error` is a text in the error. `search` is an id, key, partition or text in the arguments.
        """
        self._forbid_blocking("jobs()")
        if status is not None:
            options.read_one("status", status, options.choice(*(each.value for each in JobStatus)))
        options.read_one("limit", limit, options.count(1))
        start = self._backend.page_start(after.id if isinstance(after, Job) else after)
        if start is None:
            raise InvalidSetting("after", after, "pass a job of this pool, or its id")
        if callable(function):
            function = options.read_one("function", function, self._backend.name_of)
        wanted = read_filter(function=function, error=error, search=search)
        return self._backend.list_jobs(JobStatus(status) if status else None, wanted, limit, start)

    def group_of(self, key: Hashable) -> Group:
        """The group that was last queued with this key. Raises `UnknownJob`."""
        self._forbid_blocking("group_of()")
        found = self._backend.find_group(key)
        if found is None:
            raise self._unknown(f"group with the key {key!r}")
        return Group(found, is_new=False)

    def pause(self) -> None:
        """Start no job until `resume`. A durable pool is paused on every node, restarts or not."""
        self._forbid_blocking("pause()")
        self._backend.set_paused(True)

    def resume(self) -> None:
        """Let a paused pool start jobs again."""
        self._forbid_blocking("resume()")
        self._backend.set_paused(False)

    ajob = twin(job, JobQueue._uses_store)
    ajobs = twin(jobs, JobQueue._uses_store)
    agroup_of = twin(group_of, JobQueue._uses_store)
    apause = twin(pause, JobQueue._uses_store)
    aresume = twin(resume, JobQueue._uses_store)

    def _forbid_blocking(self, call: str) -> None:
        if self._backend.is_durable:
            forbid_blocking(call, f"await a{call}")

    def _unknown(self, what: str) -> UnknownJob:
        return UnknownJob(f"pool {self.name!r} has no {what}; {self._backend.WHAT_IS_KEPT}")

    # Ending

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs. Those queued go on, delayed ones too, unless `cancel_futures`."""
        run = self._run_here()
        if run is not None and wait:
            run.check_may_wait("shutdown()", "async with pool, or shutdown(wait=False)")
        self._backend.close()
        if run is not None:
            run_or_repair(run.close_soon, run.shut_down, wait, cancel_futures)

    def stop(self, timeout: float | None = 10) -> list[Job[Any]]:
        """Cancel the backlog, signal the running jobs, and wait for at most `timeout` seconds.

        Returns the jobs that were still running then, which it aborts.
        """
        if not isinstance(timeout, int | float | None) or math.isnan(timeout or 0):
            raise InvalidSetting("timeout", timeout, "pass a number of seconds, or None")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        run = self._run_here()
        if run is not None:
            run.check_may_wait("stop()", "await asyncio.to_thread(pool.stop)")
        self._backend.close()
        return [] if run is None else run_or_repair(run.close_soon, run.stop, deadline)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        run = self._run_here()
        if run is not None:
            run.forbid_waiting_for_itself("shutdown()")
        self.shutdown(wait=False)
        if run is not None:
            await suspend(run.waiters, lambda: run.is_released)

    def _run_here(self) -> PoolRun | None:
        """A client runs no jobs, and nor does a forked child."""
        run = self._backend.run
        return None if run is None or run.executor.env.is_inherited else run


def _without_fixed_key(declared: Mapping[str, Any]) -> dict[str, Any]:
    """With it, `map` would give the first call's result for all."""
    if callable(declared.get("key") or declared.get("once")):
        return {}
    return dict.fromkeys(declared.keys() & {"key", "once", "debounce"})


def _chained(chunks: Iterator[list[T]]) -> Iterator[T]:
    """A generator, so that closing it cancels the jobs that are left."""
    for chunk in chunks:
        yield from chunk


class Batch:
    """What `pool.batch()` returns: a block, for `with` or `async with`."""

    def __init__(self, backend: Block) -> None:
        self._backend = backend

    def __enter__(self) -> Self:
        return self._open(is_async=False)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._leave()
        self._backend.close(error)

    async def __aenter__(self) -> Self:
        return self._open(is_async=True)

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._leave()
        await self._backend.aclose(error)

    def _open(self, is_async: bool) -> Self:
        self._backend.open(is_async)
        _open_blocks.set(((_caller(), self._backend), *_open_blocks.get()))
        return self

    def _leave(self) -> None:
        others = ((who, each) for who, each in _open_blocks.get() if each is not self._backend)
        _open_blocks.set(tuple(others))


class Group(JobQueue, Batch):
    """What `pool.group()` returns. Its members are queued when the `with` block ends."""

    _backend: GroupBackend

    def __init__(self, backend: GroupBackend, is_new: bool) -> None:
        self._backend, self._is_new = backend, is_new

    def __repr__(self) -> str:
        return repr(self._backend.record)

    @property
    def id(self) -> Any:
        """As a job's. After the block of a repeat, it is the earlier group's."""
        return self._backend.record.id

    @property
    def status(self) -> JobStatus:
        """`queued`, `doing` or `undoing`, and then how it ended."""
        return self._backend.record.look().status

    @property
    def jobs(self) -> tuple[Job[Any], ...]:
        """Its members, in the order of their adding."""
        return self._backend.record.jobs()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the group has ended, and say whether it has."""
        record = self._backend.record
        if not record.has_ended():
            needed = record.prepare_wait(timeout, "wait()")
            if timeout != 0 and not record.has_ended():
                with giving_way(needed):
                    block_unless_aborted(record.waiters(), record.has_ended, timeout)
        return record.has_ended()

    def result(self, timeout: float | None = None) -> list[Any]:
        """The members' results, in their order. Raises `GroupFailed` or `TimeoutError`."""
        if not self.wait(timeout):
            raise TimeoutError(f"the group is still {self.status}")
        record = self._backend.record
        if record.ended_as is not SUCCESS:
            raise record.failure()
        return [job.result(0) for job in record.jobs()]

    def resume(self) -> None:
        """Try again the undos of a durable group that ended `undo_failed`."""
        self._backend.resume()

    aresume = twin(resume, JobQueue._uses_store)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        record = self._backend.record
        if not record.has_ended():
            with giving_way(record.prepare_wait(None, None)):
                yield from suspend(record.waiters(), record.has_ended).__await__()
        return self.result()

    def _open(self, is_async: bool) -> Self:
        if not self._is_new:
            raise TascError("a group is queued once; make another with pool.group()")
        super()._open(is_async)
        self._is_new = False
        return self


# What each engine supplies


class PoolBackend(ABC):
    """Where a pool's jobs are queued and found."""

    WHAT_IS_KEPT: ClassVar[str]
    """Why a job that has ended may not be found."""
    is_durable: ClassVar[bool]
    name: str
    run: PoolRun | None

    def new_pool(self) -> Pool:
        pool = Pool.__new__(Pool)  # Its `__init__` would give it a backend of its own.
        pool._backend = self
        return pool

    @abstractmethod
    def submit(self, function: Any, args: Any, kwargs: Any) -> Job[Any]: ...
    @abstractmethod
    def queue(self, request: JobRequest) -> Job[Any]: ...
    @abstractmethod
    def new_batch(self, connection: object) -> Block: ...
    @abstractmethod
    def new_group(self, given: dict[str, Any], connection: object) -> GroupBackend: ...
    @abstractmethod
    def find_job(self, id: Any) -> Job[Any] | None: ...
    @abstractmethod
    def find_group(self, key: Hashable) -> GroupBackend | None: ...
    @abstractmethod
    def list_jobs(
        self, status: JobStatus | None, wanted: JobFilter, limit: int, start: Any
    ) -> list[Job[Any]]: ...
    @abstractmethod
    def set_paused(self, is_paused: bool) -> None: ...
    @abstractmethod
    def page_start(self, id: object) -> object:
        """The `start` of the page after this job, or of the first. `None` if it is no job's id."""

    def name_of(self, function: object) -> str:
        return names.of_job(function)

    async def asubmit(self, function: Any, args: Any, kwargs: Any) -> Job[Any]:
        return self.submit(function, args, kwargs)

    async def aqueue(self, request: JobRequest) -> Job[Any]:
        return self.queue(request)

    def close(self) -> None:  # noqa: B027
        """Refuse more jobs, if closing its run does not do that."""


class Block:
    """What happens at each end of a batch or a group. For a batch in memory, nothing."""

    def open(self, is_async: bool) -> None: ...
    def close(self, error: BaseException | None) -> None: ...
    async def aclose(self, error: BaseException | None) -> None:
        self.close(error)


class GroupBackend(Block, ABC):
    is_durable: ClassVar[bool]
    record: GroupRecord
    """A repeat or a resume puts another in its place."""

    @abstractmethod
    def is_open(self) -> bool: ...
    @abstractmethod
    def add(self, request: JobRequest) -> Job[Any]: ...
    @abstractmethod
    def resume(self) -> None: ...
    @abstractmethod
    def options_for(self, pool: Pool) -> dict[str, Any]:
        """Those that make a member run on this pool. Raises `InvalidSetting`."""

    def queue(self, request: JobRequest) -> Job[Any]:
        for option in KEY_OPTIONS:
            value = request.options.get(option)
            if value is not None:
                remedy = "queue it before the block, and pass it as after="
                raise InvalidSetting(option, value, f"a member cannot be shared; {remedy}")
        return self.add(request)

    async def aqueue(self, request: JobRequest) -> Job[Any]:
        return self.queue(request)


class PoolCounts(NamedTuple):
    by_status: Mapping[JobStatus, int]
    """For an end, how many have ever reached it in this process."""
    oldest_waiting: float | None
    """For how many seconds it has waited."""
    is_paused: bool


class PoolRun(ABC):
    """A pool that runs jobs in this process, from its start to its release.

    Deadlines are on `time.monotonic()`.
    """

    LAST_WAIT: ClassVar[float]
    """For how many seconds a stop waits for what follows from cutting jobs off."""
    pool: Pool

    def __init__(self, owner: JobOwner, on_ended: Callable[[], object]) -> None:
        self.executor = owner.executor
        self.is_released = False
        self.waiters: Waiters = []
        self._owner, self._on_ended = owner, on_ended

    @property
    def spec(self) -> PoolSpec:
        return self._owner.spec

    @property
    def has_ended(self) -> bool:
        return self._owner.is_closed and self._owner.is_idle()

    def start(self) -> Callable[[], None]:
        """Begin to run jobs. Returns a function that waits for that, and raises if it cannot."""
        return lambda: None

    def resize(self, spec: PoolSpec) -> None:
        """`spec` differs from its own in nothing but the size."""
        self._owner.spec = spec
        self.executor.resize(spec.settings.size)

    @abstractmethod
    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        """Its status if that is not plain, and such counts as need no store."""

    @abstractmethod
    def counts(self) -> PoolCounts: ...
    @abstractmethod
    def summaries(self, limit: int) -> list[JobSummary]: ...
    @abstractmethod
    def cancel_futures(self) -> None: ...
    @abstractmethod
    def begin_stop(self) -> None: ...
    @abstractmethod
    def end_stop(self) -> list[Job[Any]]:
        """Cut off the jobs that still run, and return them."""

    @abstractmethod
    def check_may_wait(self, call: str, awaitable_form: str) -> None: ...

    def is_inside(self) -> bool:
        """Is the caller something that its end would wait for?"""
        call = running_call.get(None)
        return call is not None and call.executor is self.executor

    def forbid_waiting_for_itself(self, call: str) -> None:
        if self.is_inside():
            problem = f"{call} in a job or its callback would wait for itself"
            raise TascError(f"{problem}; use shutdown(wait=False)")

    def close(self) -> None:
        """It takes no more jobs."""
        self._owner.is_closed = True

    def shut_down(self, wait: bool, cancel_futures: bool) -> None:
        self.close()
        if cancel_futures:
            self.cancel_futures()
        if wait:
            self.wait_until_idle(math.inf)
            run_shielded(self.release)
            log_queue.flush()
        else:
            self.close_soon()

    def stop(self, deadline: float) -> list[Job[Any]]:
        run_shielded(self.begin_stop)
        self.wait_until_idle(deadline)
        unfinished = run_shielded(self.end_stop)
        self.wait_until_idle(time.monotonic() + self.LAST_WAIT)
        run_shielded(self.release)
        log_queue.flush()
        return unfinished

    def wait_until_idle(self, deadline: float) -> bool:
        owner = self._owner
        while not owner.is_idle():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            block(owner.idlers, owner.is_idle, min(left, 1))
        return True

    def close_soon(self) -> None:
        """Close it now, and release it once it is idle."""
        owner = self._owner
        if not self.is_released and not owner.env.is_inherited:
            self.close()
            owner.idlers.append(self._release_on_a_worker)
            owner.check_idle()

    def release(self) -> None:
        with contextlib.suppress(ValueError):
            self._owner.idlers.remove(self._release_on_a_worker)
        self._owner.release()
        self._on_ended()
        self.is_released = True
        wake_all(self.waiters)

    def _release_on_a_worker(self) -> None:
        self._owner.env.system.workers.submit(self.release)


class PoolNode(Actor, Described):
    """A pool in the tree. Jobs are plain records that outlast it, so its crash costs none."""

    registered = False

    def __init__(self, run: PoolRun) -> None:
        super().__init__()
        self._run = run

    def describe(self, node: Node, limit: int | None) -> Node:
        settings = self._run.spec.settings
        status, counts = self._run.state()
        facts = ["durable"] if settings.durable else []
        facts.append(f"size {settings.size}")
        counted = [f"{n:,} {each}" for each, n in counts.items() if n and each is not PURGED]
        detail = ", ".join(facts + counted)
        if settings.durable and counted:
            detail += " on this node"
        return dataclasses.replace(node, kind="pool", status=status or node.status, detail=detail)


def backend_of(pool: Pool) -> PoolBackend:
    return pool._backend


def record_behind(handle: object) -> Any:
    """That of a job or a group, and otherwise `None`."""
    if isinstance(handle, Group):
        return handle._backend.record
    return record_of(handle) if isinstance(handle, Job) else None


# The batches and groups that a caller is inside


def open_blocks(kind: type[T]) -> Iterator[T]:
    """Those that the caller is inside, the innermost first."""
    for opener, opened in _open_blocks.get():
        # A task that is started inside a block inherits its context, and may outlast it.
        if isinstance(opened, kind) and opener == _caller():
            yield opened


def destination(pool: Pool) -> tuple[JobQueue, dict[str, Any]]:
    """Where a decorated function's job goes, and with which options: an open group comes first."""
    # Whoever opened it: a task that was started inside a group's block adds members too.
    for _, opened in _open_blocks.get():
        if isinstance(opened, GroupBackend) and opened.is_open():
            return Group(opened, is_new=False), opened.options_for(pool)
    return pool, {}


def _caller() -> object:
    return sys.modules["asyncio"].current_task() if is_on_a_loop() else threading.get_ident()
