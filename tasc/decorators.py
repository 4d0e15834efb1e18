"""What `@rt.every`, `@rt.cron` and `@rt.job` declare, and how a job's function is typed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from supervisors.lowlevel import signature_of
from tasc.config.declared import DeclaredScheduler
from tasc.errors import InvalidSetting
from tasc.jobs.handlers import misfit
from tasc.jobs.job import Job
from tasc.jobs.ordering import Jobs
from tasc.jobs.pool import Pool
from tasc.jobs.settings import FUNCTION_OPTIONS, JobOptions, JobSettings
from tasc.settings import names, options
from tasc.tasks.behaviour import TascBehaviour, periodic
from tasc.tasks.settings import accepts, scheduler_spec

P = ParamSpec("P")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)

DEFAULT_TIMEOUT = "1h"
_FOR_ONE_JOB = ("at", "connection", "after", "after_done")


class Queuer(Generic[P, T]):
    """Queues calls of one function, with options."""

    def __init__(
        self, function: Callable[..., Any], pool: Callable[[], Pool], given: dict[str, Any]
    ) -> None:
        self._function, self._pool, self._given = function, pool, given

    def queue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        self._check(args, kwargs)
        return self._pool().queue(self._function, args, kwargs, **self._given)

    async def aqueue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Like `queue`, while the event loop goes on. It gives the job, and not its result."""
        self._check(args, kwargs)
        return await self._pool().aqueue(self._function, args, kwargs, **self._given)

    def using(
        self, *, after: Jobs = None, after_done: Jobs = None, **options: Unpack[JobOptions]
    ) -> Queuer[P, T]:
        """With these options, laid over those that it has."""
        links = {"after": after, "after_done": after_done}
        given = {name: each for name, each in links.items() if each is not None}
        return Queuer(self._function, self._pool, {**self._given, **given, **options})

    def _check(self, args: Any, kwargs: Any) -> None:
        if (problem := misfit(self._function, len(args), kwargs)) is not None:
            call = f"{self._function.__name__}{signature_of(self._function)}"
            raise InvalidSetting("args", ..., f"give what {call} takes ({problem})")


class JobFunction(Protocol[P, R_co, T]):
    """A function under `@rt.job`. A call of it returns `R_co`, and its job gives `T`."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def queue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]: ...
    async def aqueue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]: ...
    def using(
        self, *, after: Jobs = None, after_done: Jobs = None, **options: Unpack[JobOptions]
    ) -> Queuer[P, T]: ...


class JobDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> JobFunction[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> JobFunction[P, T, T]: ...


def declare_scheduler(
    subject: Any, name: str | None, factory: object, settings: Mapping[str, object]
) -> DeclaredScheduler:
    is_class = isinstance(subject, type) and issubclass(subject, TascBehaviour)
    if not is_class:
        _check_is_function(subject)
    spec = scheduler_spec(
        subject if is_class else periodic(subject),
        subject.__qualname__ if name is None else name,
        factory,
        {"timeout": DEFAULT_TIMEOUT, **settings},
    )
    if names.noted(subject, "tasc_scheduler") is None:
        names.note(subject, "tasc_scheduler", spec.name)
    needs_arguments = is_class or not accepts(inspect.unwrap(subject, stop=_has_own_signature), ())
    return DeclaredScheduler(spec, {} if needs_arguments else {"default": []})


def _has_own_signature(wrapper: Callable[..., Any]) -> bool:
    """One with `*args` is taken to need what the function inside it needs."""
    return inspect.isfunction(wrapper) and not wrapper.__code__.co_flags & inspect.CO_VARARGS


def handlers_of_job(function: Any, name: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """By name: the function, and those among its options. Raises `InvalidSetting`."""
    _check_is_function(function)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidSetting("function", function, "a generator would never be run; use return")
    for option in given.keys() & _FOR_ONE_JOB:
        raise InvalidSetting(
            option, ..., f"it is for one job; pass it to {function.__name__}.using"
        )
    by_name = {key for key in FUNCTION_OPTIONS if isinstance(given.get(key), str)}
    options.read(JobSettings, {key: given[key] for key in given if key not in by_name})
    name = options.read_one(
        "name", function.__qualname__ if name is None else name, options.plain_name
    )
    others = (each for each in map(given.get, FUNCTION_OPTIONS) if inspect.isfunction(each))
    named = {names.noted(each, "tasc_handler") or each.__qualname__: each for each in others}
    return {name: function} | {key: each for key, each in named.items() if "<lambda>" not in key}


def make_queueable(
    function: Any, name: str, given: dict[str, Any], pool: Callable[[], Pool]
) -> None:
    """It stays the function that it was, so that it can be called, inspected and pickled."""
    names.note(function, "tasc_handler", name)
    names.note(function, "tasc_options", given)
    queuer = Queuer[Any, Any](function, pool, {})
    vars(function).update(queue=queuer.queue, aqueue=queuer.aqueue, using=queuer.using)


def _check_is_function(subject: object) -> None:
    if not callable(subject) or isinstance(subject, type) or not hasattr(subject, "__qualname__"):
        raise InvalidSetting("function", subject, "put the decorator on a `def` or an `async def`")
    if not isinstance(getattr(subject, "__dict__", None), dict) or inspect.ismethod(subject):
        raise InvalidSetting("function", subject, "write a `def` that calls it, and decorate that")
