"""The settings of a pool, and the options of a job."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, ClassVar, Literal, TypedDict

from supervisors import Backoff
from tasc.errors import InvalidSetting
from tasc.execution.processes import Processes
from tasc.jobs.handlers import Handlers, read_handlers
from tasc.settings import options
from tasc.settings.durations import Duration, to_seconds
from tasc.settings.options import above_zero, choice, count, flag, function, option, or_never
from tasc.settings.rates import Rate, read_rate

KEEP_SECONDS = 86400.0
LATE_RETURN_TIMEOUT = 10.0
MAX_LOST = 3
SIZE, DURABLE_SIZE = 100, 10
"""Each durable job may well take a database connection, of which PostgreSQL has 100."""

OnError = Literal["continue", "stop", "undo"]
Exceptions = type[BaseException] | Collection[type[BaseException]]
ErrorKinds = tuple[type[BaseException] | str, ...]
"""Exception classes, or for a stored job their dotted paths."""


class JobDefaults(TypedDict, total=False):
    """The job options that a pool takes too, as defaults."""

    timeout: Duration | None
    retries: int
    backoff: Duration
    max_backoff: Duration | None
    retention: Duration | None
    undo_retries: int | None


class DeclaredJobOptions(JobDefaults, total=False):
    """Those that can hold for every job of a function."""

    delay: Duration | None
    priority: int
    reschedule_if: Callable[[], object] | str | None
    retry_on: Exceptions
    deadline: Duration | None
    undo: Callable[[Any], object] | str | None
    undo_unknown: Callable[..., object] | str | None
    doubt_on: Exceptions | None
    key: Hashable
    once: Hashable


class JobOptions(DeclaredJobOptions, total=False):
    """The keywords of `JobSettings`, as users write them."""

    at: datetime | None
    connection: object
    pool: object


class PoolOptions(JobDefaults, total=False):
    isolation: Literal["pool", "thread", "process"]
    max_calls: int | None
    max_backlog: int | None
    rate: str | None
    burst: int | None
    durable: bool
    handlers: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] | None
    types: Sequence[type] | None
    cluster_size: int | None
    keep: Duration | None
    max_lost: int | None


class SizedPoolOptions(PoolOptions, total=False):
    size: int


JOB_DEFAULTS = tuple(JobDefaults.__annotations__)
DURABLE_OPTIONS = ("connection", "pool")
"""The keywords of `queue` that say where a job is stored, and are no settings of it."""
DURABLE_SETTINGS = ("handlers", "types", "cluster_size", "keep", "max_lost")
FUNCTION_OPTIONS = ("undo", "undo_unknown", "reschedule_if")
ONLY_DURABLE = "it is for a durable pool; give the pool durable=True, in a runtime with a store"


def _exception_types(value: object) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ValueError("pass an exception class, or a tuple of them")
    return kinds


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSettings:
    """Durations are seconds, and `at` is a wall time."""

    USUAL_BACKOFF: ClassVar[Backoff] = Backoff(0.1, 30)
    JITTER: ClassVar[float] = 0
    """A wait for a retry is shortened at random, by up to this part of it."""

    delay: float | None = option(to_seconds)
    at: float | None = option(options.moment)
    priority: int = option(count(-(10**9)), 0)
    reschedule_if: Callable[[], Any] | None = option(function)
    retries: int = option(count(0), 0)
    retry_on: ErrorKinds = option(_exception_types, (Exception,))
    backoff: float | None = option(to_seconds)
    max_backoff: float | None = option(to_seconds)
    timeout: float | None = option(or_never(above_zero()))
    deadline: float | None = option(above_zero())
    undo: Callable[[Any], Any] | None = option(function)
    undo_unknown: Callable[..., Any] | None = option(function)
    undo_retries: int | None = option(count(0))
    doubt_on: ErrorKinds | None = option(_exception_types)
    retention: float | None = option(to_seconds)
    key: Hashable = option(options.hashable)
    once: Hashable = option(options.hashable)

    def __post_init__(self) -> None:
        if self.delay is not None and self.at is not None:
            raise InvalidSetting("at", ..., "delay is set too; keep one of the two")
        if self.once is not None and self.key is not None:
            raise InvalidSetting("once", ..., "key is set too; keep one of the two")
        if self.max_backoff is not None:
            self.retry_backoff()

    def due_from(self, now: float) -> float:
        return now + (self.delay or 0) if self.at is None else self.at

    @property
    def first_wait(self) -> float:
        if self.backoff is not None:
            return self.backoff
        usual = self.USUAL_BACKOFF.seconds
        return usual if self.max_backoff is None else min(usual, self.max_backoff)

    def retry_backoff(self) -> Backoff:
        usual_longest = self.USUAL_BACKOFF.max_seconds
        return options.backoff_between(self.first_wait, self.max_backoff, usual_longest)

    @property
    def can_be_undone(self) -> bool:
        return self.undo is not None or self.undo_unknown is not None

    @property
    def late_return_timeout(self) -> float:
        """How long an undo waits for an abandoned attempt to return."""
        return LATE_RETURN_TIMEOUT if self.timeout in (None, math.inf) else self.timeout or 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedSettings(JobSettings):
    """Those of a job that was queued within a trace. No other job pays for the field."""

    trace: Mapping[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class DurableSettings(JobSettings):
    """Those of a stored job. Its retries should outlast an outage, and not all come at once."""

    USUAL_BACKOFF: ClassVar[Backoff] = Backoff(5, 3600)
    JITTER: ClassVar[float] = 0.25

    trace: Mapping[str, str] | None = None


def traced(settings: JobSettings, trace: Mapping[str, str] | None) -> JobSettings:
    return TracedSettings(**values_of(settings), trace=trace) if trace else settings


def values_of(settings: JobSettings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(JobSettings)}


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupSettings:
    on_error: OnError = option(choice("continue", "stop", "undo"), "stop")
    key: Hashable = option(options.hashable)
    retention: float | None = option(to_seconds)


def group_settings(
    on_error: object, key: object, retention: object, defaults: Mapping[str, object]
) -> GroupSettings:
    retention = defaults.get("retention") if retention is None else retention
    return options.read(GroupSettings, {"on_error": on_error, "key": key, "retention": retention})


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    size: int = option(count(1, 1_000_000), SIZE)
    isolation: Literal["pool", "thread", "process"] = option(
        choice("pool", "thread", "process"), "pool"
    )
    max_calls: int | None = option(count(1))
    max_backlog: int | None = option(count(0))
    rate: Rate | None = option(read_rate)
    burst: int | None = option(count(1))
    durable: bool = option(flag, False)
    handlers: Handlers | None = option(read_handlers)
    types: tuple[type, ...] | None = option(options.storable_types)
    cluster_size: int | None = option(count(1))
    keep: float | None = option(to_seconds)
    max_lost: int | None = option(count(0))

    def __post_init__(self) -> None:
        if self.burst is not None and self.rate is None:
            raise InvalidSetting("burst", self.burst, 'it needs a rate, such as rate = "100/s"')
        if self.max_calls is not None and self.isolation != "process":
            raise InvalidSetting("max_calls", self.max_calls, 'it needs isolation = "process"')
        if not self.durable:
            for name in DURABLE_SETTINGS:
                if getattr(self, name) is not None:
                    raise InvalidSetting(name, ..., ONLY_DURABLE)
        elif self.handlers is None:
            remedy = "list the functions that this durable pool runs, or [] if decorators add them"
            raise InvalidSetting("handlers", ..., remedy)
        elif self.max_backlog is not None:
            remedy = "a durable pool's backlog is in the store, and has no limit; leave it out"
            raise InvalidSetting("max_backlog", self.max_backlog, remedy)

    def new_processes(self) -> Processes | None:
        return Processes(self.max_calls) if self.isolation == "process" else None

    @property
    def bucket(self) -> tuple[float | None, int]:
        """Tokens a second, and how many may gather."""
        if self.rate is None:
            return None, 1
        return self.rate.per_second, self.burst or self.rate.burst


@dataclass(frozen=True, slots=True)
class PoolSpec:
    """A pool that is ready to start."""

    name: str
    settings: PoolSettings
    job_defaults: dict[str, object]
    plain_job: JobSettings


def pool_spec(name: object, values: Mapping[str, object]) -> PoolSpec:
    """Check all that a pool is made from. Raises `InvalidSetting`."""
    options.check_names(values, [*(field.name for field in fields(PoolSettings)), *JOB_DEFAULTS])
    defaults = {key: value for key, value in values.items() if key in JOB_DEFAULTS}
    own = {key: value for key, value in values.items() if key not in defaults}
    if own.get("durable") is True:
        own.setdefault("size", DURABLE_SIZE)
    settings = options.read(PoolSettings, own)
    return PoolSpec(
        options.read_one("name", name, options.plain_name if settings.durable else options.text),
        settings,
        defaults,
        options.read(JobSettings, defaults),
    )
