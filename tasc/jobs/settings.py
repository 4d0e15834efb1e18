"""The options of a job, the settings of a pool, and the functions that a durable pool may run.

A job's option is declared twice: in a `TypedDict` for type checkers, and in `JobSettings` with its
reader. A durable job keeps it only if `StoredOptions`, in `tasc.durable.rows`, has it too.
"""

import contextlib
import functools
import importlib.util
import inspect
import math
import sys
import uuid
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from types import FunctionType, MethodType
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypedDict

from supervisors import Backoff
from supervisors.lowlevel import safe_repr, signature_of
from tasc import names, options
from tasc.errors import InvalidSetting, suggest
from tasc.execution.call import check_not_generator
from tasc.execution.isolation import Processes
from tasc.options import (
    Duration,
    Rate,
    StoreUrl,
    above_zero,
    choice,
    count,
    flag,
    function,
    option,
    or_never,
    read_rate,
    to_seconds,
)

KEEP_SECONDS = 86400.0
LATE_RETURN_TIMEOUT = 10.0
MAX_LOST = 3
SIZE, DURABLE_SIZE = 100, 10
"""Each durable job may well take a database connection, of which PostgreSQL has 100."""

DURABLE_OPTIONS = ("connection", "pool")
"""The keywords of `queue` that say where a job is stored, and are no settings of it."""
DURABLE_SETTINGS = ("handlers", "types", "cluster_size", "keep", "max_lost")
FUNCTION_OPTIONS = ("undo", "undo_unknown", "reschedule_if", "on_failure")
ONLY_DURABLE = "it is for a durable pool; give the pool durable=True, in a runtime with a store"
KEY_OPTIONS = ("key", "once")
COMPUTED_OPTIONS = (*KEY_OPTIONS, "partition")
"""On a decorator, each may be a function of the job's arguments."""
_NAME_IT = 'list it in a dict, as in handlers={"name": function}'
_WHOLE_NAME = "."
"""The module of a `name=` with no dot, if it must not meet the keys of a namesake."""

OnError = Literal["continue", "stop", "undo"]
Exceptions = type[BaseException] | Collection[type[BaseException]]
ErrorKinds = tuple[type[BaseException] | str, ...]
"""Exception classes, or for a stored job their dotted paths."""


# The keywords, as users write them


class JobDefaults(TypedDict, total=False):
    """The job options that a pool takes too, as defaults."""

    timeout: Duration | None
    retries: int
    backoff: Duration
    max_backoff: Duration | None
    retention: Duration | None
    undo_retries: int | None
    on_failure: Callable[[Any], object] | str | None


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
    debounce: Duration | None
    partition: str | int | uuid.UUID | Callable[..., str | int | uuid.UUID | None] | None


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
    partition_size: int
    durable: bool
    handlers: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] | None
    types: Sequence[type] | None
    cluster_size: int | None
    keep: Duration | None
    max_lost: int | None


class SizedPoolOptions(PoolOptions, total=False):
    size: int


JOB_DEFAULTS = tuple(JobDefaults.__annotations__)


# A job's options, once they are read


def _exception_types(value: object) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ValueError("pass an exception class, or a tuple of them")
    return kinds


def read_hook(value: Any) -> object:
    check_not_generator(function(value))
    if (problem := misfit(value, 1, ())) is not None:
        raise ValueError(f"have it take one argument, the job that failed ({problem})")
    return value


def _refuse_function(value: object) -> None:
    if callable(value):
        raise ValueError("only @rt.job takes a function; pass the text that it would return")


def _key(value: object) -> object:
    _refuse_function(value)
    return options.hashable(value)


def _partition_name(value: object) -> str:
    _refuse_function(value)
    if isinstance(value, bool) or not isinstance(value, str | int | uuid.UUID):
        raise ValueError("pass text, a whole number or a UUID, such as a customer's id")
    return options.plain_name(value if isinstance(value, str) else str(value))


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
    on_failure: Callable[[Any], Any] | None = option(read_hook)
    retention: float | None = option(to_seconds)
    key: Hashable = option(_key)
    once: Hashable = option(_key)
    debounce: float | None = option(above_zero())
    partition: str | None = option(_partition_name)

    def __post_init__(self) -> None:
        if self.delay is not None and self.at is not None:
            raise InvalidSetting("at", ..., "delay is set too; keep one of the two")
        if self.once is not None and self.key is not None:
            raise InvalidSetting("once", ..., "key is set too; keep one of the two")
        if self.debounce is not None and self.key is None:
            raise InvalidSetting("debounce", ..., "it needs a key, to tell which jobs are the same")
        if self.debounce is not None and (self.delay is not None or self.at is not None):
            raise InvalidSetting("debounce", ..., "it says when the job starts; drop delay and at")
        if self.max_backoff is not None:
            self.retry_backoff()

    def check_may_depend(self) -> None:
        if self.debounce is not None:
            remedy = "its job cannot wait for other jobs; have the last of those queue it"
            raise InvalidSetting("debounce", ..., remedy)

    @property
    def first_delay(self) -> float | None:
        return self.debounce or self.delay

    def due_from(self, now: float) -> float:
        return now + (self.first_delay or 0) if self.at is None else self.at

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
        if self.timeout is None or self.timeout == math.inf:
            return LATE_RETURN_TIMEOUT
        return self.timeout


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


def with_declared(
    declared: dict[str, Any], given: dict[str, Any], args: Any, kwargs: Any
) -> dict[str, Any]:
    """The options that are given, over those of a decorator."""
    merged = declared | given
    for name in COMPUTED_OPTIONS:
        if name not in given and callable(declared.get(name)):
            try:
                merged[name] = declared[name](*args, **kwargs or {})
            except Exception as error:
                error.add_note(f"The function for {name}= raised this, so the job was not queued.")
                raise
    return merged


def traced(settings: JobSettings, trace: Mapping[str, str] | None) -> JobSettings:
    return TracedSettings(**values_of(settings), trace=trace) if trace else settings


def values_of(settings: JobSettings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(JobSettings)}


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupSettings:
    on_error: OnError = option(choice("continue", "stop", "undo"), "stop")
    key: Hashable = option(_key)
    retention: float | None = option(to_seconds)


# The functions that a durable pool may run


class Handlers:
    """By the names that a store knows them by. Each method raises `ValueError` with the remedy."""

    def __init__(self, by_name: Mapping[str, Callable[..., Any]] | None) -> None:
        """With `None`, as in a client, nothing is known of them and any name passes."""
        self._are_known = by_name is not None
        self._parts: list[dict[str, Callable[..., Any]]] = [{}]
        self._by_last_word: list[dict[str, set[str]]] = [{}]
        self._look_for: Callable[[str], object] | None = None
        self._listeners: list[Callable[[], object]] = []
        for name, handler in (by_name or {}).items():
            self.add(name, handler)

    def add(self, name: str, function: Callable[..., Any]) -> None:
        self._parts[0][name] = function
        for text in name, names.of_job(function), getattr(function, "__name__", name):
            self._by_last_word[0].setdefault(_last_word(text), set()).add(name)
        for listener in self._listeners:
            listener()

    def on_add(self, listener: Callable[[], object]) -> None:
        """It replaces the last one, which was that of an earlier run of the pool."""
        self._listeners[:] = [listener]

    def joined(self, other: Self, look_for: Callable[[str], object] | None) -> "Handlers":
        """A view of both, which follows what is added to them.

        `look_for` may add the handler of a stored job that finds none.
        """
        both = Handlers({})
        both._parts = self._parts + other._parts
        both._by_last_word = self._by_last_word + other._by_last_word
        both._look_for, both._listeners = look_for, self._listeners
        return both

    def name_of(self, handler: object) -> str:
        """The name under which a job of this function, or of this text, is stored."""
        if isinstance(handler, str):
            return self._resolve(handler) if self._are_known else options.plain_name(handler)
        if not self._are_known:
            return _own_name(handler, "pass the name that its pool's handlers give it")
        own = names.of_job(options.function(handler))
        if _stands_for(handler, self.get(own)):
            return own
        for name in self._named_like(own):
            if _stands_for(handler, self.get(name)):
                return name
        remedy = "add it to the pool's handlers, or put @rt.job on it"
        raise ValueError(f"a durable pool runs only listed functions; {remedy}")

    def enlist(self, function: Callable[..., Any]) -> str:
        """Its name among the handlers, to which it is added if need be."""
        with contextlib.suppress(ValueError):
            return self.name_of(function)
        name = _own_name(function, _NAME_IT)
        if self.get(name) is not None:
            raise ValueError(f"another handler is named {name!r}; give their names in a dict")
        self.add(name, function)
        return name

    def find(self, text: str) -> Callable[..., Any]:
        """The function that a stored job means."""
        function = self.get(text)
        if function is None:
            if self._look_for is not None and not self._matches(text):
                self._look_for(text)
            function = self.get(self._resolve(text))
        return names.outermost(function)

    def get(self, name: str) -> Any:
        """The function of exactly this name, or `None`."""
        for part in self._parts:
            if name in part:
                return part[name]
        return None

    def functions(self) -> list[Callable[..., Any]]:
        return [function for part in self._parts for function in list(part.values())]

    def all_names(self) -> list[str]:
        return [name for part in self._parts for name in list(part)]

    def usual_spellings(self) -> set[str]:
        """The names, and the bare names and dotted paths that `find` is sure to take."""
        spellings = set(self.all_names())
        for handler in self.functions():
            with contextlib.suppress(AttributeError, ValueError):  # It has no name, or is unfit.
                texts = handler.__qualname__, names.dotted_path(handler)
                spellings.update(text for text in texts if len(self._matches(text)) == 1)
        return spellings

    def owner_of_keys(self, name: str) -> tuple[str, str]:
        """The last word of a stored name, and its module. Without one, it may be any module's."""
        module, _, word = name.rpartition(".")
        if not module and sum(_last_word(each) == word for each in self._named_like(name)) > 1:
            return word, _WHOLE_NAME
        return word, module

    def _resolve(self, text: str) -> str:
        match self._matches(text):
            case [name]:
                return name
            case []:
                raise ValueError(f"the pool has no handler {safe_repr(text)}; {self._remedy(text)}")
            case several:
                choices = " or ".join(map(repr, several))
                raise ValueError(f"{safe_repr(text)} may be {choices}; write the whole name")

    def _matches(self, text: str) -> list[str]:
        if self.get(text) is not None:
            return [text]
        return [name for name in self._named_like(text) if _answers_to(text, name, self.get(name))]

    def _named_like(self, text: str) -> list[str]:
        word = _last_word(text)
        return sorted({name for index in self._by_last_word for name in [*index.get(word, ())]})

    def _remedy(self, text: str) -> str:
        namesakes = self._named_like(text)
        if namesakes and "." in text:
            return f"if it has moved to {namesakes[0]}, give that name={safe_repr(text)}"
        known = self.all_names()
        return suggest(text, known if "." in text else map(_last_word, known), "handlers")


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _stands_for(given: object, handler: Callable[..., Any] | None) -> bool:
    return handler is not None and given in (handler, names.outermost(handler))


def _answers_to(text: str, name: str, function: Callable[..., Any]) -> bool:
    """By its bare name, or by any dotted path that leads to it, such as that of an old import."""
    bare = getattr(function, "__qualname__", None)
    if bare is None or not f".{text}".endswith(f".{bare}"):
        return False
    if text == bare:
        return name.endswith(f".{bare}")
    if text == names.dotted_path(function) or _is_its_path_as_a_script(text, function):
        return True
    module = sys.modules.get(text.removesuffix(f".{bare}"))  # Stored text imports nothing.
    return _stands_for(getattr(module, "__dict__", {}).get(bare), function)


def _is_its_path_as_a_script(text: str, function: Callable[..., Any]) -> bool:
    """A script in a folder without `__init__.py` cannot know that others import it from above."""
    path = names.dotted_path(function)
    if not path.endswith(f".{text}"):
        return False
    folder = sys.modules.get(path.removesuffix(f".{text}"))
    if folder is None or getattr(folder, "__file__", None) is not None:
        return False
    top = text.partition(".")[0]
    return top not in sys.modules and importlib.util.find_spec(top) is None


def check_fit(handler: Callable[..., Any], count: int, keywords: Iterable[str]) -> None:
    """Raise `ValueError` if it surely cannot be called with so many arguments and these."""
    if (problem := misfit(handler, count, keywords)) is not None:
        raise ValueError(f"the arguments do not fit the handler ({problem})")


def misfit(handler: Callable[..., Any], count: int, keywords: Iterable[str]) -> str | None:
    try:
        return _misfit(handler, count, *keywords)
    except TypeError:  # It cannot be hashed.
        return _misfit.__wrapped__(handler, count, *keywords)


@functools.lru_cache(1024)
def _misfit(handler: Callable[..., Any], count: int, /, *keywords: str) -> str | None:
    if (signature := sure_signature_of(handler)) is None:
        return None
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def sure_signature_of(handler: Callable[..., Any]) -> inspect.Signature | None:
    """A wrapper that shows the signature of what it wraps has none: it may supply arguments."""
    inner: Any = handler
    while isinstance(inner, functools.partial) or type(inner) is MethodType:
        inner = inner.__func__ if type(inner) is MethodType else inner.func
    try:
        shows_its_own = type(inner) is FunctionType and not hasattr(inner, "__signature__")
        is_sure = shows_its_own or not hasattr(inner, "__wrapped__")
        return signature_of(handler) if is_sure else None
    except Exception:  # It is written in C, and does not say.
        return None


def read_handlers(value: object) -> Handlers:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, list | tuple):
        pairs = [(_own_name(each, _NAME_IT), each) for each in value]
    else:
        raise ValueError("pass a list of functions, or a dict of them by name")
    by_name: dict[str, Any] = {}
    for name, handler in pairs:
        first = by_name.setdefault(options.plain_name(name), options.function(handler))
        if first != handler:
            raise ValueError(f"two of them are named {name!r}; give their names in a dict")
        check_not_generator(handler)
    return Handlers(by_name)


def _own_name(handler: object, remedy: str) -> str:
    check_not_generator(options.function(handler))
    name = names.of_job(handler)
    # The name of a method or a partial would stand for those with other arguments too.
    is_bound = isinstance(handler, MethodType) and not isinstance(handler.__self__, type)
    if name.endswith("<lambda>") or is_bound or not hasattr(handler, "__qualname__"):
        raise ValueError(f"{safe_repr(handler)} has no name of its own; {remedy}")
    return name


# A pool's settings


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
    partition_size: int = option(count(1, 1_000_000), 1)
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
    plain_job = options.read(JobSettings, defaults)
    if settings.handlers is not None and plain_job.on_failure is not None:
        options.read_one("on_failure", plain_job.on_failure, settings.handlers.enlist)
    return PoolSpec(
        options.read_one("name", name, options.plain_name if settings.durable else options.text),
        settings,
        defaults,
        plain_job,
    )


# The transactions that a web framework holds open while a job is queued


class Parcel(NamedTuple):
    """Jobs that are to reach the store together, once a transaction elsewhere has committed."""

    id: str
    """That of its first job."""
    body: str
    deliver: Callable[[], None]
    """Stores them from this process. It is harmless if a node has been quicker."""
    leave: Callable[[], None]
    """In place of `deliver`, where it is a node that stores them."""


class Transactions:
    """Without a framework, none is ever open. All but `call_inside` are about the caller's."""

    def depth(self) -> int:
        """How many are open, nested ones included."""
        return 0

    def connection_to(self, store: StoreUrl) -> object:
        """The one that holds them all, if it leads to the store's own database."""
        return None

    def on_commit(self, callback: Callable[[], None]) -> None:
        """Call it after the commit of `connection_to`, if that can be seen."""

    def post(self, parcel: Parcel) -> None:
        """Make it part of them."""
        raise NotImplementedError

    async def call_inside(self, function: Callable[[], bool]) -> bool:
        """Call it on the thread that holds a coroutine's transactions."""
        return function()


NO_TRANSACTIONS = Transactions()
