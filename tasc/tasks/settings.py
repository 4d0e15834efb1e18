"""What a scheduler is made from, checked before anything starts."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from typing import Any, Literal, TypedDict, get_args

from supervisors import Backoff
from supervisors.lowlevel import NOT_UNDER_GEVENT, signature_of, summary
from tasc.errors import InvalidSetting, WorkerDied
from tasc.execution import gevent
from tasc.execution.bottlenecks import CORES
from tasc.schedules.cron import read_line
from tasc.schedules.rules import Terms
from tasc.schedules.schedule import Misfire
from tasc.schedules.zones import read_zone
from tasc.settings import options
from tasc.settings.durations import Duration, milliseconds_to_seconds, to_seconds
from tasc.settings.options import above_zero, choice, count, flag, option, or_never
from tasc.settings.rates import Rate, read_rate
from tasc.tasks.behaviour import (
    BUILTIN_CONSTRUCTORS,
    BUILTIN_INITS,
    Interval,
    TascBehaviour,
    portable_factory,
)
from tasc.tasks.history import DEFAULT_HISTORY

Isolation = Literal["pool", "thread", "process", "process_pool"]

_CALLBACKS = {
    "init": ("task_id", "args", "state", "interval"),
    "run": ("task_id", "state"),
    "setup": ("task_id",),
    "terminate": ("task_id", "state", "reason"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """A scheduler's settings. Durations are seconds."""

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

    def __post_init__(self) -> None:
        if self.interval is None and self.cron is None:
            remedy = 'it is missing; give one such as "5s", or else cron = "0 6 * * *"'
            raise InvalidSetting("interval", ..., remedy)
        if self.interval is not None and self.cron is not None:
            raise InvalidSetting("cron", self.cron, "interval is set too; keep one of the two")
        if self.timeout is None:
            remedy = 'it is missing; give the longest a callback may take, as "30s", or "never"'
            raise InvalidSetting("timeout", ..., remedy)
        if self.max_calls is not None and self.isolation != "process_pool":
            raise InvalidSetting("max_calls", self.max_calls, 'it needs isolation = "process_pool"')
        self.restart_backoff()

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


@dataclass(frozen=True, slots=True)
class SchedulerSpec:
    """A scheduler that is ready to start."""

    name: str
    behaviour: type[TascBehaviour]
    factory: Callable[[], TascBehaviour]
    settings: Settings
    has_own_factory: bool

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
        has_no_constructor = (
            kind.__init__ in BUILTIN_CONSTRUCTORS and kind.__new__ is object.__new__
        )
        is_plain = type(kind).__call__ is type.__call__ and not inspect.isabstract(kind)
        return has_no_constructor and is_plain

    @property
    def max_concurrency(self) -> int:
        if self.settings.isolation == "process_pool":
            return self.settings.max_concurrency or CORES
        is_async = inspect.iscoroutinefunction(self.behaviour.run)
        is_async &= self.settings.isolation == "pool"
        return self.settings.max_concurrency or (10_000 if is_async else 100)


def scheduler_spec(
    behaviour: Any, name: str | None, factory: Any, values: Mapping[str, object]
) -> SchedulerSpec:
    """Check all that a scheduler is made from. Raises `InvalidSetting`."""
    _check_behaviour(behaviour)
    name = options.read_one("name", behaviour.__name__ if name is None else name, options.text)
    settings = options.read(Settings, values)
    if has_own_factory := factory is not None:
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
    if behaviour.run is TascBehaviour.run:
        raise InvalidSetting("behaviour", behaviour, "it has no run(self, task_id, state); add one")
    for name, parameters in _CALLBACKS.items():
        method = inspect.getattr_static(behaviour, name)
        if inspect.isfunction(method) and not accepts(method, ("self", *parameters)):
            remedy = f"its {name} has the wrong parameters; use (self, {', '.join(parameters)})"
            raise InvalidSetting("behaviour", behaviour, remedy)
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            remedy = f"its {name} is a generator, which would never be run; use return"
            raise InvalidSetting("behaviour", behaviour, remedy)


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
        if gevent.has_threads() and inspect.iscoroutinefunction(spec.behaviour.run):
            raise InvalidSetting("behaviour", spec.behaviour, NOT_UNDER_GEVENT)
        return
    if gevent.has_sockets():
        raise InvalidSetting("isolation", ..., gevent.NO_PROCESSES)
    from tasc.execution.process import ProcessHost

    try:
        ProcessHost().check_loadable(spec.factory, setup)
    except Exception as error:
        remedy = (
            'start the runtime under `if __name__ == "__main__":`, in a file'
            if isinstance(error, WorkerDied)
            else "define it, and any factory, at the top level of an importable module"
        )
        problem = (
            f"another process cannot import the behaviour ({summary(error.__cause__ or error)})"
        )
        raise InvalidSetting(
            "isolation", spec.settings.isolation, f"{problem}; {remedy}"
        ) from error
