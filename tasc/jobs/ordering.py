"""Turning the arguments of `queue` into a job and its dependencies."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, Unpack, overload

from tasc.errors import InvalidSetting
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.job import Job, record_of
from tasc.jobs.record import JobRecord
from tasc.jobs.settings import JobOptions, JobSettings
from tasc.settings import options

T = TypeVar("T")
Jobs = Job[Any] | Iterable[Job[Any]] | None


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

    # fmt: off
    @overload
    def queue(
        self, function: Callable[..., Coroutine[Any, Any, T]], args: Sequence[Any] = (),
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
        return self._queue(JobRequest(function, args, kwargs, after, after_done, options))
    # fmt: on

    def _queue(self, request: JobRequest) -> Job[Any]:
        raise NotImplementedError


def make_job(dispatcher: Dispatcher, request: JobRequest) -> JobRecord:
    """Raises `InvalidSetting` or `NotRunning`."""
    function, args, kwargs, after, after_done, values = request
    dispatcher.check_open()
    options.read_one("function", function, options.function)
    if not isinstance(args, list | tuple):
        raise InvalidSetting("args", args, "pass a tuple, as in args=(value,)")
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise InvalidSetting("kwargs", kwargs, "pass a dict whose keys are text")
    spec, keywords = dispatcher.spec, dict(kwargs or {})
    settings = options.read(JobSettings, spec.job_defaults | values) if values else spec.plain_job
    passed = [record_of(each) for each in (*args, *keywords.values()) if isinstance(each, Job)]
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
    if value is None:
        return []
    jobs: list[Any] = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(job, Job) for job in jobs):
        raise InvalidSetting(name, value, "pass a job from a tasc pool, or a list of them")
    return [record_of(job) for job in jobs]
