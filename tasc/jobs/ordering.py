"""Turning the arguments of `queue` into a job and its dependencies."""

import dataclasses
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, Unpack, overload

from tasc.errors import InvalidSetting
from tasc.execution import hooks
from tasc.execution.blocking import is_on_a_loop
from tasc.execution.deferred import check_not_generator
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.job import Job, record_of
from tasc.jobs.record import JobRecord
from tasc.jobs.settings import (
    DURABLE_OPTIONS,
    KEEP_SECONDS,
    ONLY_DURABLE,
    JobOptions,
    JobSettings,
    traced,
)
from tasc.settings import names, options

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
    for opener, block in _open_blocks.get():
        # A task that is started inside a block inherits its context, and may outlast it.
        if isinstance(block, kind) and opener == _caller():
            yield block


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
    if hooks.read_trace is not None:
        settings = traced(settings, hooks.read_trace())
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
