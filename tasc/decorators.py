"""What `@rt.every`, `@rt.cron` and `@rt.job` declare, and how a job's function is typed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from supervisors.lowlevel import signature_of
from tasc import names, options
from tasc.config.declarations import DeclaredScheduler
from tasc.errors import InvalidSetting
from tasc.execution.call import CallInfo, check_not_generator, running_call
from tasc.execution.env import is_on_a_loop
from tasc.jobs.job import Job
from tasc.jobs.pool import Pool, backend_of, destination
from tasc.jobs.request import Jobs
from tasc.jobs.settings import (
    COMPUTED_OPTIONS,
    FUNCTION_OPTIONS,
    KEY_OPTIONS,
    JobOptions,
    JobSettings,
    misfit,
)
from tasc.tasks.behaviour import (
    TascBehaviour,
    accepts,
    check_units,
    periodic_through,
    scheduler_spec,
)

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
        """Queue a call with these arguments, and return its job."""
        function = self._fitting(args, kwargs)
        target, placement = destination(self._pool())
        return target.queue(function, args, kwargs, **self._given | placement)

    async def aqueue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Like `queue`, while the event loop goes on. It gives the job, and not its result."""
        function = self._fitting(args, kwargs)
        target, placement = destination(self._pool())
        return await target.aqueue(function, args, kwargs, **self._given | placement)

    def using(
        self, *, after: Jobs = None, after_done: Jobs = None, **options: Unpack[JobOptions]
    ) -> Queuer[P, T]:
        """With these options, laid over those that it has."""
        links = {"after": after, "after_done": after_done}
        given = {name: each for name, each in links.items() if each is not None}
        return Queuer(self._function, self._pool, {**self._given, **given, **options})

    def for_run(self, run: CallInfo) -> Queuer[P, T]:
        """Its job is due when the run was, and a run that is repeated queues no second one."""
        declared = names.noted(self._function, "tasc_options")
        has_own_time = "delay" in declared or "debounce" in declared
        given: dict[str, Any] = {} if has_own_time else {"at": run.due}
        if backend_of(self._pool()).is_durable and declared.keys().isdisjoint(KEY_OPTIONS):
            given["once"] = run.key
        return self.using(**given)

    def _fitting(self, args: Any, kwargs: Any) -> Callable[..., Any]:
        """The function under all its decorators, if it takes these arguments."""
        function = names.outermost(self._function)
        if (problem := misfit(function, len(args), kwargs)) is not None:
            call = f"{self._function.__name__}{signature_of(function)}"
            raise InvalidSetting("args", ..., f"give what {call} takes ({problem})")
        return function


class DueCall:
    """What a decorated function's task does when it is due: it calls it, or queues its job."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return DueCall, (names.outermost(self._function),)  # Only that can be found by its name.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = names.outermost(self._function)
        queuer = names.noted(function, "tasc_queuer")
        if queuer is None:
            return function(*args, **kwargs)
        queuer = queuer.for_run(running_call.get().info())
        if is_on_a_loop():
            return _without_result(queuer.aqueue(*args, **kwargs))
        queuer.queue(*args, **kwargs)
        return None


async def _without_result(queueing: Coroutine[Any, Any, object]) -> None:
    await queueing  # The job is no message for the task's subscribers.


class JobFunction(Protocol[P, R_co, T]):
    """A function under `@rt.job`. A call of it returns `R_co`, and its job gives `T`."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def queue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Queue a call with these arguments, and return its job."""

    async def aqueue(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Like `queue`, while the event loop goes on. It gives the job, and not its result."""

    def using(
        self, *, after: Jobs = None, after_done: Jobs = None, **options: Unpack[JobOptions]
    ) -> Queuer[P, T]:
        """Options for one job, as in `send.using(delay="1h").queue(address)`."""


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
        check_units(settings)
        names.note_definition(subject)
    spec = scheduler_spec(
        subject if is_class else periodic_through(subject, DueCall(subject)),
        subject.__qualname__ if name is None else name,
        factory,
        {"timeout": DEFAULT_TIMEOUT, **settings},
    )
    if names.noted(subject, "tasc_scheduler") is None:
        names.note(subject, "tasc_scheduler", spec.name)
    if is_class or not accepts(inspect.unwrap(subject, stop=_has_own_signature), ()):
        return DeclaredScheduler(spec, {})  # Each of its tasks has to be given arguments.
    return DeclaredScheduler(spec, {"default": []})


def declare_actor(
    behaviour: Any, name: str | None, factory: object, settings: Mapping[str, object]
) -> DeclaredScheduler:
    if getattr(behaviour, "on_receive", TascBehaviour.on_receive) is TascBehaviour.on_receive:
        remedy = (
            "pass a subclass of tasc.TascBehaviour with on_receive(self, task_id, message, state)"
        )
        raise InvalidSetting("behaviour", behaviour, remedy)
    for timer, decorator in ("interval", "every"), ("cron", "cron"):
        if settings.get(timer) is not None:
            remedy = f"an actor has no timer; use @rt.{decorator}, whose tasks take messages too"
            raise InvalidSetting(timer, settings[timer], remedy)
    return declare_scheduler(behaviour, name, factory, settings)


def _has_own_signature(wrapper: Callable[..., Any]) -> bool:
    """One with `*args` is taken to need what the function inside it needs."""
    return inspect.isfunction(wrapper) and not wrapper.__code__.co_flags & inspect.CO_VARARGS


def handlers_of_job(function: Any, name: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """By name: the function, and those among its options. Raises `InvalidSetting`."""
    _check_is_function(function)
    options.read_one("function", function, check_not_generator)
    for option in given.keys() & _FOR_ONE_JOB:
        remedy = f"it is for one job; pass it to {function.__name__}.using"
        raise InvalidSetting(option, ..., remedy)
    by_name = {key for key in FUNCTION_OPTIONS if isinstance(given.get(key), str)}
    computed = {key: "any text" for key in COMPUTED_OPTIONS if callable(given.get(key))}
    options.read(JobSettings, {key: given[key] for key in given if key not in by_name} | computed)
    name = names.dotted_path(function) if name is None else name
    options.read_one("name", name, options.plain_name)
    others = filter(inspect.isfunction, map(given.get, FUNCTION_OPTIONS))
    named = {names.of_job(each): names.innermost(each) for each in others}
    return {name: function} | {key: each for key, each in named.items() if "<lambda>" not in key}


def make_queueable(
    function: Any, name: str, given: dict[str, Any], pool: Callable[[], Pool]
) -> None:
    """It stays the function that it was, so that it can be called, inspected and pickled."""
    names.note(function, "tasc_handler", name)
    names.note(function, "tasc_options", given)
    names.note_definition(function)
    queuer = Queuer[Any, Any](function, pool, {})
    names.note(function, "tasc_queuer", queuer)
    vars(function).update(queue=queuer.queue, aqueue=queuer.aqueue, using=queuer.using)


def _check_is_function(subject: object) -> None:
    if not callable(subject) or isinstance(subject, type) or not hasattr(subject, "__qualname__"):
        raise InvalidSetting("function", subject, "put the decorator on a `def` or an `async def`")
    if not isinstance(getattr(subject, "__dict__", None), dict) or inspect.ismethod(subject):
        raise InvalidSetting("function", subject, "write a `def` that calls it, and decorate that")
