"""Turning the arguments of `queue` into a job and its dependencies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tasc.errors import InvalidSetting
from tasc.jobs.dispatcher import AnyJob, Dispatcher, Needs
from tasc.jobs.job import Job
from tasc.jobs.settings import JobOptions
from tasc.settings import options

Jobs = AnyJob | Iterable[AnyJob] | None


def make_job(
    dispatcher: Dispatcher,
    function: Callable[..., Any],
    args: object,
    kwargs: object,
    after: Jobs,
    after_done: Jobs,
    values: Mapping[str, object],
) -> tuple[AnyJob, Needs]:
    """Raises `InvalidSetting` or `NotRunning`."""
    dispatcher.check_open()
    options.read_one("function", function, options.function)
    if not isinstance(args, list | tuple):
        raise InvalidSetting("args", args, "pass a tuple, as in args=(value,)")
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise InvalidSetting("kwargs", kwargs, "pass a dict whose keys are text")
    spec, keywords = dispatcher.spec, dict(kwargs or {})
    chosen = options.read(JobOptions, {**spec.job_defaults, **values}) if values else spec.plain_job
    job: AnyJob = Job(dispatcher, function, tuple(args), keywords, chosen)
    passed = [each for each in (*args, *keywords.values()) if isinstance(each, Job)]
    job._has_job_arguments = bool(passed)
    needs = [(each, True) for each in (*passed, *_jobs("after", after))]
    needs += [(each, False) for each in _jobs("after_done", after_done)]
    for dependency, _ in needs:
        if not dependency.done():  # One from before a fork would never end here.
            dependency._dispatcher.env.forbid_inherited()
    return job, needs


def _jobs(name: str, value: Jobs) -> list[AnyJob]:
    if value is None:
        return []
    jobs = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(job, Job) for job in jobs):
        raise InvalidSetting(name, value, "pass a job from a tasc pool, or a list of them")
    return jobs
