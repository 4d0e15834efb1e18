"""The settings of a pool, and the options of a job."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal, TypedDict

from supervisors import Backoff
from tasc.errors import InvalidSetting, suggest
from tasc.settings import options
from tasc.settings.durations import Duration, to_seconds
from tasc.settings.options import above_zero, choice, count, function, option, or_never


class JobDefaults(TypedDict, total=False):
    """The job options that a pool takes too, as defaults."""

    timeout: Duration | None
    retries: int
    backoff: Duration
    max_backoff: Duration | None
    retention: Duration | None


class JobOptions(JobDefaults, total=False):
    """The keywords of `JobSettings`, as users write them."""

    delay: Duration | None
    at: datetime | None
    priority: int
    reschedule_if: Callable[[], object] | None
    retry_on: type[BaseException] | Collection[type[BaseException]]
    deadline: Duration | None
    undo: Callable[[Any], object] | None
    key: Hashable


class PoolOptions(JobDefaults, total=False):
    isolation: Literal["pool", "thread", "process"]
    max_backlog: int | None


JOB_DEFAULTS = tuple(JobDefaults.__annotations__)


def _moment(value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ValueError("pass a datetime with a time zone")
    return value.timestamp()


def _exception_types(value: object) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ValueError("pass an exception class, or a tuple of them")
    return kinds


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise ValueError("it is not hashable; use text, a number or a tuple") from None
    return value


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSettings:
    """Durations are seconds, and `at` is a wall time."""

    delay: float | None = option(to_seconds)
    at: float | None = option(_moment)
    priority: int = option(count(-(10**9)), 0)
    reschedule_if: Callable[[], Any] | None = option(function)
    retries: int = option(count(0), 0)
    retry_on: tuple[type[BaseException], ...] = option(_exception_types, (Exception,))
    backoff: float = option(to_seconds, 0.1)
    max_backoff: float | None = option(to_seconds)
    timeout: float | None = option(or_never(above_zero()))
    deadline: float | None = option(above_zero())
    undo: Callable[[Any], Any] | None = option(function)
    retention: float | None = option(to_seconds)
    key: Hashable = option(_hashable)

    def __post_init__(self) -> None:
        if self.delay is not None and self.at is not None:
            raise InvalidSetting("at", ..., "delay is set too; keep one of the two")
        if self.max_backoff is not None:
            self.retry_backoff()

    def due_from(self, now: float) -> float:
        return now + (self.delay or 0) if self.at is None else self.at

    def retry_backoff(self) -> Backoff:
        return options.backoff_between(self.backoff, self.max_backoff)

    def allows_retry(self, error: BaseException, attempts: int) -> bool:
        return attempts <= self.retries and isinstance(error, self.retry_on)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    size: int = option(count(1, 1_000_000), 100)
    isolation: Literal["pool", "thread", "process"] = option(
        choice("pool", "thread", "process"), "pool"
    )
    max_backlog: int | None = option(count(0))


@dataclass(frozen=True, slots=True)
class PoolSpec:
    """A pool that is ready to start."""

    name: str
    settings: PoolSettings
    job_defaults: dict[str, object]
    plain_job: JobSettings


def pool_spec(name: object, values: Mapping[str, object]) -> PoolSpec:
    """Check all that a pool is made from. Raises `InvalidSetting`."""
    known = [*(field.name for field in fields(PoolSettings)), *JOB_DEFAULTS]
    for key, value in values.items():
        if key not in known:
            remedy = suggest(key, known, "settings")
            raise InvalidSetting(key, value, f"there is no such setting; {remedy}")
    defaults = {key: value for key, value in values.items() if key in JOB_DEFAULTS}
    own = {key: value for key, value in values.items() if key not in defaults}
    return PoolSpec(
        options.read_one("name", name, options.text),
        options.read(PoolSettings, own),
        defaults,
        options.read(JobSettings, defaults),
    )
