"""What callers pass to a pool: the arguments of `queue`, with jobs among them, and of `jobs`."""

import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tasc import names, options
from tasc.errors import InvalidSetting
from tasc.execution.call import forbid_if_aborted
from tasc.jobs.job import Job
from tasc.jobs.settings import with_declared

Jobs = Awaitable[Any] | Iterable[Awaitable[Any]] | None
"""Jobs, and for a durable job groups too."""


class JobRequest(NamedTuple):
    """The arguments of `queue`, not yet checked."""

    function: Any
    args: Any
    kwargs: Any
    after: Jobs
    after_done: Jobs
    options: dict[str, Any]

    def with_options_of(self, function: object) -> "JobRequest":
        """Those that its decorator has declared, under those that are given."""
        declared = names.noted(function, "tasc_options")
        if not declared:
            return self
        check_arguments(self.args, self.kwargs)
        return self._replace(options=with_declared(declared, self.options, self.args, self.kwargs))


def new_request(
    function: Any, args: Any, kwargs: Any, after: Jobs, after_done: Jobs, given: dict[str, Any]
) -> JobRequest:
    forbid_if_aborted()
    return JobRequest(function, args, kwargs, after, after_done, given).with_options_of(function)


def check_arguments(args: object, kwargs: Any) -> None:
    if not isinstance(args, list | tuple):
        raise InvalidSetting("args", args, "pass a tuple, as in args=(value,)")
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise InvalidSetting("kwargs", kwargs, "pass a dict whose keys are text")


def listed(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) else [value]


# Arguments that stand for results


@dataclass(frozen=True, slots=True)
class Gathered:
    jobs: tuple[Job[Any], ...]


STAND_INS = (Job, Gathered)


def gather(jobs: Iterable[Job[Any]]) -> Any:
    """As an argument of a job: waits for these, and is replaced by the list of their results."""
    members = tuple(jobs) if isinstance(jobs, Iterable) else None
    if members is None or not all(isinstance(each, Job) for each in members):
        raise InvalidSetting("jobs", jobs, "pass a list of jobs from tasc pools")
    return Gathered(members)


def jobs_among(arguments: Iterable[object]) -> list[Job[Any]]:
    jobs: list[Job[Any]] = []
    for argument in arguments:
        if isinstance(argument, Gathered):
            jobs += argument.jobs
        elif isinstance(argument, Job):
            jobs.append(argument)
    return jobs


def with_results(work: Any) -> Any:
    """A function and its arguments, with each job among them replaced by its result."""
    function, args, kwargs = work
    return function, [*map(_result_of, args)], {key: _result_of(kwargs[key]) for key in kwargs}


def _result_of(argument: object) -> object:
    if isinstance(argument, Gathered):
        return [job.result() for job in argument.jobs]
    return argument.result() if isinstance(argument, Job) else argument


# The arguments of `jobs`


Shown = Callable[[Any, Any, Any], tuple[Any, Any]]
"""Given a function, its args and its kwargs, it returns the last two without their secrets."""


class JobFilter(NamedTuple):
    """A job must match each part that is given."""

    function: str | None = None
    error: str | None = None
    search: str | None = None
    partition: str | None = None

    def fits(
        self,
        name: str,
        error: str | None,
        partition: str | None,
        labels: Iterable[object],
        arguments: Iterable[object],
    ) -> bool:
        """For a job in memory. `search` must be the whole of a label, or a part of an argument."""
        if self.function is not None and not f".{name}".endswith(f".{self.function}"):
            return False
        if self.error is not None and self.error not in (error or ""):
            return False
        if self.partition not in (None, partition):
            return False
        whole = [str(each) for each in (partition, *labels) if each is not None]
        if self.search is None or self.search in whole:
            return True
        return any(self.search in _as_text(each) for each in arguments)


def _as_text(argument: object) -> str:
    try:
        return argument if isinstance(argument, str) else repr(argument)
    except Exception:
        return ""


def read_filter(prefix: str = "", /, **given: object) -> JobFilter:
    """`prefix` goes before the name of the one that is refused."""
    checked = {}
    for name, value in given.items():
        if value is not None:
            text = str(value) if type(value) in (int, uuid.UUID) else value
            checked[name] = options.read_one(prefix + name, text, options.plain_name)
    return JobFilter(**checked)
