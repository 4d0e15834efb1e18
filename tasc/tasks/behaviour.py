"""What users write: a behaviour or a function, the results of its callbacks, and its settings."""

import functools
import inspect
import math
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, timedelta, tzinfo
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    TypeAlias,
    TypedDict,
    get_args,
)

from supervisors import Backoff
from supervisors.lowlevel import NOT_UNDER_GEVENT, is_coroutine, safe_repr, signature_of, summary
from tasc import options
from tasc.errors import BadResult, InvalidSetting, WorkerDied
from tasc.execution.call import check_has_run, check_not_generator, may_be_deferred
from tasc.execution.executor import CORES
from tasc.execution.isolation import (
    NO_PROCESSES_UNDER_GEVENT,
    has_gevent_sockets,
    has_gevent_threads,
)
from tasc.options import (
    Duration,
    Rate,
    above_zero,
    choice,
    count,
    flag,
    milliseconds_to_seconds,
    option,
    or_never,
    read_rate,
    to_seconds,
)
from tasc.schedules import Misfire, Terms, read_line, read_zone
from tasc.subscriptions import Message
from tasc.tasks.stats import DEFAULT_HISTORY

if TYPE_CHECKING or sys.version_info < (3, 13):
    from typing_extensions import TypeAliasType, TypeVar
else:
    from typing import TypeAliasType, TypeVar

State = TypeVar("State", default=Any)

Interval: TypeAlias = int | timedelta | str
"""A whole number of milliseconds, a `timedelta`, or text such as `"1.5s"`."""

InitResult: TypeAlias = (
    tuple[Literal["ok"], State]
    | tuple[Literal["reschedule"], State, Interval]
    | tuple[Literal["nochange"]]
    | Literal["nochange"]
)
"""What `init` may return, for a state of this type."""

RunResult: TypeAlias = (
    tuple[Literal["continue"], State]
    | tuple[Literal["continue"], Message, State]
    | tuple[Literal["reschedule"], State, Interval]
    | tuple[Literal["reschedule"], Message, State, Interval]
    | tuple[Literal["stop"], Message]
    | tuple[Literal["stop"]]
    | Literal["stop"]
)
"""What `run` may return, for a state and messages of these types."""

ReceiveResult: TypeAlias = (
    RunResult[State, Message]
    | tuple[Literal["reply"], Any, State]
    | tuple[Literal["reschedule"], State, None]
    | tuple[Literal["reschedule"], Message, State, None]
)
"""What `on_receive` may return, for a state and emitted messages of these types."""

if not TYPE_CHECKING:
    # Before 3.14 a union fails when it is given only some arguments, as in `RunResult[int]`.
    RunResult = TypeAliasType("RunResult", RunResult, type_params=(State, Message))
    ReceiveResult = TypeAliasType("ReceiveResult", ReceiveResult, type_params=(State, Message))


class TascBehaviour(Generic[State, Message]):
    """What a scheduler's tasks do. Any callback may be `async def`.

    Each task has its own instance, made afresh at each restart: keep resources on `self`, and
    what must outlast a crash in the state. One task's callbacks never overlap, unless one has
    been abandoned at its timeout.
    """

    def init(
        self, task_id: Any, args: Any, state: State | None, interval: int | None
    ) -> InitResult[State] | Awaitable[InitResult[State]]:
        """Called once for each `schedule`, and not at a restart.

        `state` is `None` the first time. `interval` is in milliseconds, or `None` with `cron`.
        """
        return "nochange"

    def run(
        self, task_id: Any, state: State
    ) -> RunResult[State, Message] | Awaitable[RunResult[State, Message]]:
        """Called at each due time."""
        raise NotImplementedError(f"{type(self).__name__} has no run(self, task_id, state)")

    def on_receive(
        self, task_id: Any, message: Any, state: State
    ) -> ReceiveResult[State, Message] | Awaitable[ReceiveResult[State, Message]]:
        """Called for each message of `tell` or `ask`, one at a time and never beside `run`."""
        raise NotImplementedError

    def setup(self, task_id: Any) -> Awaitable[None] | None:
        """Open this instance's resources. If it raises, `terminate` is not called."""
        return None

    def terminate(self, task_id: Any, state: State, reason: Any) -> Awaitable[None] | None:
        """Close them. `reason` is `"normal"`, `"shutdown"` or the exception of a crash."""
        return None


class _Periodic(TascBehaviour):
    """Its state is the task's arguments."""

    function: ClassVar[Callable[..., Any]]
    due_call: ClassVar[Callable[..., Any]]
    """What a run calls: the function, or a decorator's stand-in for it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tasc.")
        hides_its_function = "function" in vars(type(self)) and _is_named(type(self))
        if args or kwargs or (hides_its_function and not is_ours):
            name = type(self).__name__
            remedy = f"call {name}.function, or use @rt.every"
            raise TypeError(f"{name} is a behaviour now, and this would not run it; {remedy}")

    def init(self, task_id: Any, args: Any, state: Any, interval: int | None) -> InitResult:
        if not isinstance(args, list | tuple | Mapping):
            raise InvalidSetting("args", args, f"pass a list or a dict, such as [{args!r}]")
        is_given = args != ()  # An empty list is given, and clears the args.
        return ("ok", args) if is_given or state is None else "nochange"

    def run(self, task_id: Any, state: Any) -> Any:
        result = self._call(state)
        if result is None:
            return ("continue", state)
        if may_be_deferred(result):
            if is_coroutine(result):
                return self._finish(result, state)
            check_has_run(result)
        return ("continue", result, state)

    def _call(self, args: Any) -> Any:
        function = type(self).due_call
        return function(*args) if isinstance(args, list | tuple) else function(**args)

    async def _finish(self, result: Any, state: Any) -> RunResult:
        while is_coroutine(result):
            result = await result
        if may_be_deferred(result):
            check_has_run(result)
        return ("continue", state) if result is None else ("continue", result, state)


class _AsyncPeriodic(_Periodic):
    async def run(self, task_id: Any, state: Any) -> RunResult:
        return await self._finish(self._call(state), state)


def periodic(function: Callable[..., Any]) -> type[TascBehaviour]:
    """A behaviour that calls `function` with the task's `args`, and emits any result but `None`."""
    return periodic_through(function, function)


def periodic_through(
    function: Callable[..., Any], due_call: Callable[..., Any]
) -> type[TascBehaviour]:
    if not callable(function):
        raise InvalidSetting("function", function, "pass a function, without calling it")
    options.read_one("function", function, check_not_generator)
    if isinstance(function, type) and issubclass(function, TascBehaviour):
        raise InvalidSetting("function", function, "it is a behaviour already; give it as one")
    named: Any = function
    while isinstance(named, functools.partial):
        named = named.func
    name = getattr(named, "__name__", type(named).__name__)
    body = {
        "function": staticmethod(function),
        "due_call": staticmethod(due_call),
        "__module__": getattr(named, "__module__", __name__),
        "__qualname__": getattr(named, "__qualname__", name),
        "__doc__": named.__doc__,
    }
    base = _AsyncPeriodic if inspect.iscoroutinefunction(function) else _Periodic
    return type(name, (base,), body)


BUILTIN_INITS = (TascBehaviour.init, _Periodic.init)
"""Given a plain list, tuple or dict, these run no user code and cannot fail."""
BUILTIN_CONSTRUCTORS = (object.__init__, _Periodic.__init__)


def keys_of(behaviour: type[TascBehaviour]) -> list[Any]:
    """What stands for a scheduler of it, besides the name: the class, and any function."""
    function = behaviour.function if issubclass(behaviour, _Periodic) else None
    return [behaviour, function] if inspect.isroutine(function) else [behaviour]


def portable_factory(behaviour: type[TascBehaviour]) -> Callable[[], TascBehaviour]:
    """A factory that another process can load. A class from `periodic` has no name to go by."""
    if issubclass(behaviour, _Periodic) and not _is_named(behaviour):
        return functools.partial(_new_periodic, behaviour.due_call)
    return behaviour


def _is_named(behaviour: type[TascBehaviour]) -> bool:
    return getattr(sys.modules.get(behaviour.__module__), behaviour.__name__, None) is behaviour


def _new_periodic(function: Callable[..., Any]) -> TascBehaviour:
    return periodic(function)()


# Reading the tagged tuples that callbacks return.

NOTHING: Final[Any] = object()
"""Stands where a result has no message or no state, since `None` is a value like any other."""

_INIT_FORMS = '("ok", state), ("reschedule", state, interval) or "nochange"'
_CONTINUE = "continue"
_RUN_FORMS = (
    '("continue", state), ("continue", message, state), ("reschedule", state, interval), '
    '("reschedule", message, state, interval), "stop" or ("stop", message)'
)


def read_init(result: object, present: float | None) -> tuple[Any, float | None]:
    """The new state, and the new interval in seconds if there is one.

    `present` is the task's interval, or `NOTHING` in a worker process, which does not know it.
    """
    if type(result) is str and result == "nochange":
        return NOTHING, None
    if isinstance(result, tuple) and result and isinstance(result[0], str):
        match result:
            case ("ok", state):
                return state, None
            case ("reschedule", state, interval):
                return state, _seconds("init", interval, present)
            case ("nochange",):
                return NOTHING, None
    raise BadResult(f"init returned {safe_repr(result)}; return {_INIT_FORMS}")


def read_run(
    result: object, present: float | None, callback: str = "run"
) -> tuple[Any, Any, float | None]:
    """The message, the new state (`NOTHING` to stop), and the new interval if there is one."""
    if type(result) is tuple and len(result) == 3 and result[0] is _CONTINUE:
        return result[1], result[2], None  # As below, and faster for the commonest result.
    if isinstance(result, tuple) and result and isinstance(result[0], str):
        match result:
            case ("continue", message, state):
                return message, state, None
            case ("continue", state):
                return NOTHING, state, None
            case ("reschedule", message, state, interval):
                return message, state, _seconds(callback, interval, present)
            case ("reschedule", state, interval):
                return NOTHING, state, _seconds(callback, interval, present)
            case ("stop", message):
                return message, NOTHING, None
            case ("stop",):
                return NOTHING, NOTHING, None
    elif type(result) is str and result == "stop":
        return NOTHING, NOTHING, None
    forms = _RUN_FORMS if callback == "run" else f'("reply", reply, state), {_RUN_FORMS}'
    raise BadResult(f"{callback} returned {safe_repr(result)}; return {forms}")


def read_receive(result: object, present: float | None) -> tuple[Any, Any, float | None, Any]:
    """As for a run, and then the reply. An interval that never ends clears the timer."""
    if isinstance(result, tuple) and result and isinstance(result[0], str):
        match result:
            case ("continue", state):
                return NOTHING, state, None, None
            case ("reply", reply, state):
                return NOTHING, state, None, reply
            case ("reschedule", state, None):
                return NOTHING, state, math.inf, None
            case ("reschedule", message, state, None):
                return message, state, math.inf, None
    return *read_run(result, present, "on_receive"), None


def _seconds(callback: str, interval: object, present: float | None) -> float:
    if type(interval) is int and present is NOTHING:
        return 0.0  # The worker needs only the state. Its parent reads the result again.
    # What `init` was given is known to be milliseconds, however much it looks like seconds.
    if type(interval) is int and present is not None and interval == round(present * 1000):
        return interval / 1000
    try:
        return milliseconds_to_seconds(interval)
    except ValueError as error:
        problem = f"{callback} returned the interval {safe_repr(interval)}: {error}"
        raise BadResult(problem) from None


# What a scheduler is made from, checked before anything starts.

Isolation = Literal["pool", "thread", "process", "process_pool"]

_NO_RUN = "it has no run(self, task_id, state); add one"
_CALLBACKS = {
    "init": ("task_id", "args", "state", "interval"),
    "run": ("task_id", "state"),
    "on_receive": ("task_id", "message", "state"),
    "setup": ("task_id",),
    "terminate": ("task_id", "state", "reason"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """A scheduler's settings. Durations are seconds.

    A field here, and its twin in `SchedulerOptions`, is all that code, decorators and TOML need.
    """

    interval: float | None = option(milliseconds_to_seconds)
    cron: str | None = option(read_line)
    timeout: float = option(or_never(above_zero(milliseconds_to_seconds)))
    evict_after: int | Literal["never"] | None = option(or_never(count(1), "never"))
    backoff: float = option(to_seconds, 0.1)
    max_backoff: float | None = option(to_seconds)
    retries: int = option(count(0), 0)
    max_concurrency: int | None = option(count(1, 1_000_000))
    isolation: Isolation = option(choice(*get_args(Isolation)), "pool")
    max_calls: int | None = option(count(1))
    immediate: bool = option(flag, False)
    linger: float = option(to_seconds, 0.0)
    mode: Literal["delay", "rate"] = option(choice("delay", "rate"), "delay")
    timezone: tzinfo = option(read_zone, UTC)
    misfire: Misfire = option(choice("once", "skip", "all"), "once")
    jitter: float | None = option(to_seconds)
    shared: bool = option(flag, True)
    types: tuple[type, ...] | None = option(options.storable_types)
    history: int | None = option(count(0, 100_000))
    max_lost: int = option(count(0), 3)
    placement: Literal["first", "spread"] = option(choice("first", "spread"), "first")
    rate: Rate | None = option(read_rate)
    message_retries: int = option(count(0), 2)

    def __post_init__(self) -> None:
        if self.interval is not None and self.cron is not None:
            raise InvalidSetting("cron", self.cron, "interval is set too; keep one of the two")
        if self.timeout is None:
            remedy = 'it is missing; give the longest a callback may take, as "30s", or "never"'
            raise InvalidSetting("timeout", ..., remedy)
        if self.max_calls is not None and self.isolation != "process_pool":
            raise InvalidSetting("max_calls", self.max_calls, 'it needs isolation = "process_pool"')
        self.restart_backoff()

    @property
    def has_timer(self) -> bool:
        return self.interval is not None or self.cron is not None

    @property
    def uses_processes(self) -> bool:
        return self.isolation in ("process", "process_pool")

    def restart_backoff(self) -> Backoff:
        return options.backoff_between(self.backoff, self.max_backoff)

    @property
    def terms(self) -> Terms:
        return Terms(self.cron, self.interval, self.timezone, self.mode, self.misfire)

    @property
    def kept_runs(self) -> int:
        return DEFAULT_HISTORY if self.history is None else self.history


class SchedulerOptions(TypedDict, total=False):
    """The keywords of `Settings`, as users write them."""

    interval: Interval | None
    cron: str | None
    timeout: Interval
    evict_after: int | Literal["never"] | None
    backoff: Duration
    max_backoff: Duration | None
    retries: int
    max_concurrency: int | None
    isolation: Isolation
    max_calls: int | None
    immediate: bool
    linger: Duration
    mode: Literal["delay", "rate"]
    timezone: str | tzinfo
    misfire: Misfire
    jitter: Duration | None
    shared: bool
    types: Sequence[type] | None
    history: int | None
    max_lost: int
    placement: Literal["first", "spread"]
    rate: str | None
    message_retries: int


@dataclass(frozen=True, slots=True)
class SchedulerSpec:
    """A scheduler that is ready to start."""

    name: str
    behaviour: type[TascBehaviour]
    factory: Callable[[], TascBehaviour]
    settings: Settings
    has_own_factory: bool

    @property
    def takes_mail(self) -> bool:
        return self.behaviour.on_receive is not TascBehaviour.on_receive

    @property
    def receives_on_a_thread(self) -> bool:
        """Then a try that times out cannot be ended, and another would run beside it."""
        is_async = inspect.iscoroutinefunction(self.behaviour.on_receive)
        return not is_async and not self.settings.uses_processes

    @property
    def has_run(self) -> bool:
        return self.behaviour.run is not TascBehaviour.run

    @property
    def is_async(self) -> bool:
        callbacks = self.behaviour.run, self.behaviour.on_receive
        return any(map(inspect.iscoroutinefunction, callbacks))

    @property
    def starts_without_user_code(self) -> bool:
        """True if no constructor, `setup` or `init` of the user's comes before the first run."""
        if self.settings.isolation == "process_pool":  # There they come with each call.
            return not self.has_own_factory and self.behaviour.init in BUILTIN_INITS
        has_setup = self.behaviour.setup is not TascBehaviour.setup
        return self.has_trivial_factory and self.behaviour.init in BUILTIN_INITS and not has_setup

    @property
    def calls_a_function(self) -> bool:
        """True if its `run` is that of `periodic`, which hands on the state's parts alone."""
        is_ours = getattr(self.behaviour.run, "__module__", None) == TascBehaviour.__module__
        return is_ours and self.behaviour.init in BUILTIN_INITS and not self.has_own_factory

    @property
    def has_trivial_factory(self) -> bool:
        """True if making an instance runs no user code, and so needs no worker or timeout."""
        kind: Any = self.factory
        if self.settings.isolation == "process_pool":
            return True  # This process makes only a stand-in.
        if self.settings.isolation != "pool" or kind is not self.behaviour:
            return False
        if kind.__init__ not in BUILTIN_CONSTRUCTORS or kind.__new__ is not object.__new__:
            return False
        return type(kind).__call__ is type.__call__ and not inspect.isabstract(kind)

    @property
    def max_concurrency(self) -> int:
        if self.settings.isolation == "process_pool":
            return self.settings.max_concurrency or CORES
        is_async = self.is_async and self.settings.isolation == "pool"
        return self.settings.max_concurrency or (10_000 if is_async else 100)


def scheduler_spec(
    behaviour: Any, name: str | None, factory: Any, values: Mapping[str, object]
) -> SchedulerSpec:
    """Check all that a scheduler is made from. Raises `InvalidSetting`."""
    _check_behaviour(behaviour)
    name = options.read_one("name", behaviour.__name__ if name is None else name, options.text)
    _check_timer(behaviour, values)
    settings = options.read(Settings, values)
    has_own_factory = factory is not None
    if has_own_factory:
        options.read_one("factory", factory, options.function)
        if not accepts(factory, ()):
            remedy = "it is called with no arguments; bind them with functools.partial"
            raise InvalidSetting("factory", factory, remedy)
    elif not accepts(behaviour, ()):
        remedy = "its __init__ needs arguments; pass a factory that builds it"
        raise InvalidSetting("behaviour", behaviour, remedy)
    if settings.uses_processes:
        factory = factory or portable_factory(behaviour)
    return SchedulerSpec(name, behaviour, factory or behaviour, settings, has_own_factory)


def check_units(values: Mapping[str, object]) -> None:
    """Raise `InvalidSetting` for bare milliseconds, which a plain function's settings lack."""
    for name in ("interval", "timeout"):
        if isinstance(values.get(name), int):
            options.read_one(name, values[name], to_seconds)


def _check_behaviour(behaviour: Any) -> None:
    if not (isinstance(behaviour, type) and issubclass(behaviour, TascBehaviour)):
        remedy = "pass a subclass of tasc.TascBehaviour, or tasc.periodic(function)"
        raise InvalidSetting("behaviour", behaviour, remedy)
    if behaviour.run is TascBehaviour.run and behaviour.on_receive is TascBehaviour.on_receive:
        raise InvalidSetting("behaviour", behaviour, _NO_RUN)
    for name, parameters in _CALLBACKS.items():
        method = inspect.getattr_static(behaviour, name)
        if inspect.isfunction(method) and not accepts(method, ("self", *parameters)):
            remedy = f"its {name} has the wrong parameters; use (self, {', '.join(parameters)})"
            raise InvalidSetting("behaviour", behaviour, remedy)
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            remedy = f"its {name} is a generator, which would never be run; use return"
            raise InvalidSetting("behaviour", behaviour, remedy)


def _check_timer(behaviour: type[TascBehaviour], values: Mapping[str, object]) -> None:
    options.check_names(values, Settings.__dataclass_fields__)
    has_timer = values.get("interval") is not None or values.get("cron") is not None
    if has_timer and behaviour.run is TascBehaviour.run:
        raise InvalidSetting("behaviour", behaviour, _NO_RUN)
    if not has_timer and behaviour.on_receive is TascBehaviour.on_receive:
        remedy = 'it is missing; give one such as "5s", or else cron = "0 6 * * *"'
        raise InvalidSetting("interval", ..., remedy)


def accepts(function: Callable[..., Any], arguments: tuple[str, ...]) -> bool:
    try:
        signature_of(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # It is written in C, and does not say.
        return True
    return True


def check_loadable(spec: SchedulerSpec, setup: object) -> None:
    """Raise `InvalidSetting` unless its callbacks can be run where its isolation says."""
    if not spec.settings.uses_processes:
        if has_gevent_threads() and spec.is_async:
            raise InvalidSetting("behaviour", spec.behaviour, NOT_UNDER_GEVENT)
        return
    if has_gevent_sockets():
        raise InvalidSetting("isolation", ..., NO_PROCESSES_UNDER_GEVENT)
    from tasc.execution.process import ProcessHost

    try:
        ProcessHost().check_loadable(spec.factory, setup)
    except Exception as error:
        remedy = "define it, and any factory, at the top level of an importable module"
        if isinstance(error, WorkerDied):
            remedy = 'start the runtime under `if __name__ == "__main__":`, in a file'
        cause = summary(error.__cause__ or error)
        problem = f"another process cannot import the behaviour ({cause}); {remedy}"
        raise InvalidSetting("isolation", spec.settings.isolation, problem) from error
