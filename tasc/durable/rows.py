"""Jobs as rows: their ids, their values as text, and the rows that are written and read."""

import contextlib
import itertools
import math
import re
import secrets
import time
import uuid
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from supervisors.lowlevel import after_fork, one_line, printable, safe_repr, summary
from tasc import options
from tasc.errors import (
    BadResult,
    InvalidSetting,
    RemoteError,
    StoreError,
    Stuck,
    TimedOut,
    WorkerDied,
    error_summary,
)
from tasc.execution.env import tracing
from tasc.jobs.attempt import running_job_id
from tasc.jobs.job import FailedAttempt, Job, JobSummary, as_share
from tasc.jobs.lifecycle import (
    CANCELLED,
    DELAYED,
    KEPT_STEPS,
    QUEUED,
    UNDO_FAILED,
    UNDOING,
    UNDONE,
    JobStatus,
    NoRetry,
)
from tasc.jobs.pool import record_behind
from tasc.jobs.request import STAND_INS, JobRequest, check_arguments, jobs_among, listed
from tasc.jobs.settings import (
    FUNCTION_OPTIONS,
    LATE_RETURN_TIMEOUT,
    DurableSettings,
    GroupSettings,
    Handlers,
    JobSettings,
    check_fit,
    misfit,
    read_hook,
    values_of,
)
from tasc.names import dotted_path
from tasc.options import to_seconds
from tasc.store.mail import NewMail
from tasc.values.codec import Codec, to_text
from tasc.values.showing import key_part

# Ids: UUIDs of version 7, which rise with time and within each process.

LOWEST_ID, HIGHEST_ID = str(uuid.UUID(int=0)), str(uuid.UUID(int=2**128 - 1))


class _Ids:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        digits = secrets.token_hex(4)
        self._process = f"7{digits[:3]}-{secrets.choice('89ab')}{digits[3:6]}-{digits[6:]}"
        self._counter = itertools.count(secrets.randbits(39))
        self._latest = 0, ""

    def new(self) -> str:
        now = time.time_ns() // 1_000_000
        then, start = self._latest
        if now > then:
            start = f"{now >> 16:08x}-{now & 0xFFFF:04x}-{self._process}"
            self._latest = now, start
        return f"{start}{next(self._counter):010x}"


def new_id_prefix() -> str:
    """All but the last 8 digits of an id, for a statement that numbers the jobs which it adds."""
    return new_id()[:15] + str(uuid.uuid4())[15:28]


def made_at(id: str) -> float:
    """The wall time, to the millisecond."""
    return int(id[:8] + id[9:13], 16) / 1000


def read_job_id(value: object) -> str | None:
    """The id as a store spells it, if it is one."""
    try:
        return str(uuid.UUID(str(value).strip()))
    except ValueError:
        return None


_ids = _Ids()
new_id = _ids.new
after_fork(_ids.reset)


# Values: a job's options, arguments, result and errors as text. This is part of the store's format.
# Each reader raises `ValueError` with the cause, and the remedy if there is one.

MAX_ERROR_TEXT = 20_000

_UNSTORABLE = "!"
"""What a result starts with that holds only the reason why it could not be stored."""
_OWN_ERRORS = {
    f"tasc.{kind.__name__}": kind for kind in (BadResult, NoRetry, Stuck, TimedOut, WorkerDied)
}

Slots = list[tuple[int | str | None, str | list[str]]]
"""The positions and keywords of the arguments that stand for results, each with its job's id, or
for `gather` a list of ids. A hook has `None`, with the id of the job that failed."""
HOOK_SLOT = "[[null,"
"""How the slots of a hook begin."""


class StoredOptions(msgspec.Struct, forbid_unknown_fields=True):
    """Those that were given and have no column. The rest come from the pool that runs the job."""

    retries: int | UnsetType = UNSET
    retry_on: tuple[str, ...] | UnsetType = UNSET
    backoff: float | UnsetType | None = UNSET
    max_backoff: float | UnsetType | None = UNSET
    timeout: float | UnsetType | None = UNSET
    undo_retries: int | UnsetType | None = UNSET
    doubt_on: tuple[str, ...] | UnsetType | None = UNSET
    undo: str | UnsetType = UNSET
    undo_unknown: str | UnsetType = UNSET
    reschedule_if: str | UnsetType = UNSET
    trace: dict[str, str] | UnsetType = UNSET


class Unreadable(StoreError):
    """This node's handlers or types do not fit the job. Another node's may."""


UNREADABLE = Unreadable.__name__
"""The class name in the stored error of a job that a node has put back."""

_decode = msgspec.json.Decoder().decode


def _read(text: str, kind: Any) -> Any:
    try:
        return _decode(text) if kind is Any else msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        raise ValueError(f"it is damaged, or from a later tasc ({error})") from None


def write_options(settings: JobSettings, given: Sequence[str], names: dict[str, str]) -> str | None:
    """`names` are those of the handlers among the options."""
    stored: dict[str, object] = {**names}
    if tracing.read_headers is not None and (trace := tracing.read_headers()):
        stored["trace"] = trace
    for option in set(given).intersection(StoredOptions.__struct_fields__):
        value = getattr(settings, option)
        if isinstance(value, tuple):
            value = [dotted_path(kind) for kind in value]
        stored[option] = None if value == math.inf else value
    return to_text(dict(sorted(stored.items()))) if stored else None


def given_options(text: str | None) -> dict[str, Any]:
    given = {} if text is None else msgspec.structs.asdict(_read(text, StoredOptions))
    return {option: value for option, value in given.items() if value is not UNSET}


def read_options(text: str | None, defaults: JobSettings, handlers: Handlers) -> JobSettings:
    given = given_options(text)
    given |= {option: handlers.find(given[option]) for option in given.keys() & FUNCTION_OPTIONS}
    values = values_of(defaults) | given
    # A client cannot check its half of these two against the pool's half.
    if values["max_backoff"] is not None and values["backoff"] is not None:
        values["max_backoff"] = max(values["max_backoff"], values["backoff"])
    return DurableSettings(**values)


def write_args(codec: Codec, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> str | None:
    if kwargs:
        return to_text(codec.pack([[*args], {**kwargs}]))
    if not args:
        return None
    packed = [codec.pack(args[0])] if len(args) == 1 else codec.pack([*args])
    return to_text([packed])


def read_args(codec: Codec, text: str | None) -> tuple[list[Any], dict[str, Any]]:
    if text is None:
        return [], {}
    match codec.unpack(_read(text, Any)):
        case [list() as args]:
            return args, {}
        case [list() as args, dict() as kwargs]:
            return args, kwargs
    raise ValueError("it is damaged (these are no arguments)")


def read_slots(text: str | None) -> Slots:
    slots: Slots = [] if text is None else _read(text, Slots)
    return slots


def write_result(codec: Codec, value: object) -> str:
    """A result that cannot be stored becomes a note, which `unstorable_because` finds."""
    try:
        return "null" if value is None else to_text(codec.pack(value, takes_any=True))
    except Exception as error:  # A field may raise, or a thread may change the value meanwhile.
        return _UNSTORABLE + printable(str(error) if type(error) is ValueError else summary(error))


def unstorable_because(result: str) -> str | None:
    return result[1:] if result.startswith(_UNSTORABLE) else None


def read_result(codec: Codec, text: str) -> Any:
    """Raises `BadResult` too."""
    if (why := unstorable_because(text)) is not None:
        raise BadResult(f"the job succeeded, but its result could not be stored: {why}")
    return codec.unpack(_read(text, Any))


def write_progress(codec: Codec, value: object) -> str:
    return to_text(codec.pack(value))


def read_progress(codec: Codec, text: str | None) -> Any:
    """Raises `StoreError`."""
    try:
        return None if text is None else codec.unpack(_read(text, Any))
    except ValueError as error:
        raise StoreError(f"the job's progress cannot be read: {error}") from None


def write_error(error: BaseException) -> str:
    remote, own = RemoteError.of(error), f"tasc.{type(error).__name__}"
    name = own if _OWN_ERRORS.get(own) is type(error) else remote.type_name
    parts = name, remote.text[:MAX_ERROR_TEXT], remote.traceback[-MAX_ERROR_TEXT:]
    return to_text([printable(part) for part in parts])


def read_error(text: str) -> BaseException:
    """One of tasc's own errors, or else a `RemoteError`. It never raises."""
    try:
        name, message, traceback = _read(text, tuple[str, str, str])
    except ValueError as error:
        return RemoteError("an error that cannot be read", str(error), "")
    if name not in _OWN_ERRORS:
        return RemoteError(name, message, traceback)
    own = _OWN_ERRORS[name](message)
    if traceback.count("\n") > 1:
        own.add_note(traceback.rstrip())
    return own


# Reading: a job or a group, as it was in the store.

GROUP_NAME = "(group)"
"""Of one whose row has not been read, or that an earlier release has stored."""
_PLAIN_CODEC = Codec((), "")

_STATUSES = {each.value: each for each in JobStatus} | {"open": JobStatus.DOING}
_STEP = re.compile(r"([a-z_]+)@(\d+(?:\.\d+)?)(?!\S)")


class JobRow(NamedTuple):
    """An overview does without the fields that have defaults."""

    id: str
    version: str
    """It changes at each move."""
    pool: str
    handler: str | None
    status_text: str
    outcome: str | None
    attempts: int
    error: str | None
    undo_error: str | None
    reason: str | None
    history: str
    group: str | None
    undo: int
    is_unknown: int | None
    lost: int
    due: float
    options: str | None
    group_outcome: str | None
    partition: str | None
    same_as: str | None
    """The job that turned out to have its key. That one is to be read instead."""
    title: str | None
    earlier_attempts: int
    given_up: float | None
    short_progress: str | None
    args: str | None = None
    takes: str | None = None
    result: str | None = None
    priority: int = 0
    first_due: float = 0.0
    progress: str | None = None
    errors: str | None = None
    node: str | None = None
    """Where its call runs, even if that was aborted."""

    @property
    def at(self) -> float | None:
        """The time that it was queued for, unless that was at once."""
        return self.first_due if self.history.startswith("delayed@") else None

    @property
    def name(self) -> str:
        if self.handler is not None:
            return self.handler
        with contextlib.suppress(ValueError):
            return str(_read(self.title or "", str))
        return GROUP_NAME

    @property
    def status(self) -> JobStatus:
        return _STATUSES.get(self.status_text, QUEUED)

    @property
    def ended_as(self) -> JobStatus | None:
        return _STATUSES.get(self.outcome or "")

    @property
    def was_cancelled_while_delayed(self) -> bool:
        return self.steps()[-4::2] == (DELAYED, CANCELLED)

    @property
    def may_be_undone(self) -> bool:
        is_group_over = self.group_outcome not in (None, UNDO_FAILED)
        return self.undo > 0 and self.status is not UNDONE and not is_group_over

    def late_return_timeout(self, defaults: Mapping[str, object]) -> float:
        """As in `JobSettings`. `defaults` are its pool's, if they are known here."""
        try:
            timeout = given_options(self.options).get("timeout", UNSET)
            if timeout is UNSET:
                timeout = to_seconds(defaults.get("timeout"))
        except ValueError:
            timeout = None
        return float(timeout or LATE_RETURN_TIMEOUT)

    def steps(self) -> tuple[Any, ...]:
        """As in `JobState`. The attempts of an undo are no steps of its job."""
        found = _STEP.findall(self.history)
        if self.history.startswith(("queued@", "wanting@")):
            found = found[1:]
        steps: list[Any] = []
        latest = None
        for name, at in found[:1] + found[1:][1 - KEPT_STEPS :]:
            status = _STATUSES.get(name, QUEUED)
            if latest is not UNDOING or status in (UNDONE, UNDO_FAILED):
                steps += status, float(at)
                latest = status
        return tuple(steps)

    def failed_attempts(self) -> Iterator[FailedAttempt]:
        for line in filter(None, (self.errors or "").split("\n")):
            attempt, at, node, error = _read(line, tuple[int, float, str, str])
            yield FailedAttempt(attempt, node, datetime.fromtimestamp(at, UTC), read_error(error))

    def summary(self) -> JobSummary:
        error = self.undo_error if self.status is UNDO_FAILED else self.error
        why = None if error is None else error_in_words(error)
        if self.handler is None and self.reason is not None:
            why = f"job {self.reason} did not succeed"
        elif self.status is CANCELLED:
            why = f"cancelled {self.reason}"
        *_, at = self.steps() or [self.due]
        attempts, share = self.earlier_attempts + self.attempts, None
        with contextlib.suppress(StoreError):
            share = as_share(read_progress(_PLAIN_CODEC, self.short_progress))
        return JobSummary(self.id, self.name, self.status, attempts, at, why, self.partition, share)


def error_in_words(stored: str) -> str:
    return error_summary(read_error(stored))


# Writing: the arguments of `queue` as rows, which are stored together or not at all.

NO_UNDO, UNDO_BY_RESULT, UNDO_ALWAYS = range(3)
"""The values of the column `undo`."""
MUST_END, MUST_SUCCEED, MUST_HAVE_SUCCEEDED = range(3)
"""Of an edge's parent. The last was surely stored, so if it is missing it has been purged."""
IS_FOLLOWED = -1
"""Like `MUST_END`, of a job that had started when its child was debounced."""
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 5000, 8 * 2**20
_SMALL_BYTES = 8192
_NO_OPTIONS = JobSettings()

_Edge = tuple[str | None, str, str, int]
"""The holder of the key, the parent, the child, and what the parent must do."""


class PoolTerms(NamedTuple):
    """What this process knows of a pool. A client knows no handlers and no defaults."""

    name: str
    codec: Codec
    handlers: Handlers
    defaults: dict[str, object]


class NewJob(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """It is sent, and kept in outboxes, as an array. So a new field goes last."""

    key_holder: str | None
    id: str
    pool: str
    handler: str | None
    args: str | None = None
    status: str | None = None
    """Given only if settling must look at it first."""
    delay: float | None = None
    at: float | None = None
    priority: int = 0
    deadline: float | None = None
    retention: float | None = None
    options: str | None = None
    takes: str | None = None
    group: str | None = None
    on_error: str | None = None
    undo: int = 0
    partition: str | None = None
    on_failure: str | None = None


class WantedKey(NamedTuple):
    """It is sent, and kept in outboxes, as an array."""

    pool: str
    key: str
    function: str
    """The last word of its function's name. A group has none."""
    module: str
    """The rest of that name, if it is known."""
    job: str
    predecessor: str | None = None
    """The job that is queueing this one. If that holds the key, it hands it on."""
    debounce: float | None = None


class _Posted(msgspec.Struct, forbid_unknown_fields=True):
    """A draft in an outbox. This is part of the store's format."""

    jobs: list[NewJob]
    edges: list[_Edge]
    keys: list[WantedKey]
    mail: list[NewMail] = []
    receipt: str = ""


@dataclass(slots=True, eq=False)
class Draft:
    topic: object
    """Which store and namespace it is for."""
    jobs: list[NewJob] = field(default_factory=list)
    edges: list[_Edge] = field(default_factory=list)
    keys: list[WantedKey] = field(default_factory=list)
    nameable: MutableMapping[str, None] = field(default_factory=dict)
    """The jobs that a later one may depend on, since they are sure to be stored if it is."""
    mail: list[NewMail] = field(default_factory=list)
    """Messages to tasks, which go into the same commit."""
    receipt: str = ""
    """It tells whether they have been sent."""

    @property
    def is_empty(self) -> bool:
        return not (self.jobs or self.mail)

    @property
    def is_one_small_job(self) -> bool:
        is_alone = len(self.jobs) == 1 and not (self.keys or self.mail or self.edges)
        return is_alone and len(self.jobs[0].args or "") < _SMALL_BYTES

    @property
    def id(self) -> str:
        return self.jobs[0].id if self.jobs else self.receipt

    def add_mail(self, mail: NewMail) -> None:
        self.mail.append(mail)
        self.receipt = self.receipt or new_id()

    def to_text(self) -> str:
        return to_text(_Posted(self.jobs, self.edges, self.keys, self.mail, self.receipt))

    @classmethod
    def from_text(cls, topic: object, text: str) -> "Draft":
        """Raises `ValueError`."""
        posted = _read(text, _Posted)
        return cls(topic, posted.jobs, posted.edges, posted.keys, {}, posted.mail, posted.receipt)

    def inside(self, outer: "Draft") -> None:
        """This draft will be absorbed by that one."""
        self.nameable = ChainMap({}, outer.nameable)

    def add_group(self, pool: PoolTerms, settings: GroupSettings) -> NewJob:
        id = new_id()
        holder = None
        if settings.key is not None:
            key = stored_key(pool, "group", settings.key)
            holder = self._want(WantedKey(pool.name, key, "", "", id))
        group = NewJob(holder, id, pool.name, handler=None, status="open", group=id)
        group.retention, group.on_error = settings.retention, settings.on_error
        self.jobs.append(group)
        return group

    def name_group(self, group: NewJob, key: Hashable) -> None:
        """By its key, and the first functions of its members."""
        handlers = (job.handler for job in self.jobs if job.handler and job.group == group.id)
        functions = list(dict.fromkeys(each.rpartition(".")[2] for each in handlers))
        listed = ", ".join(functions[:3] + ["…"] * (len(functions) > 3))
        own = "" if key is None else f" {key if type(key) is str else safe_repr(key)}"
        group.args = to_text(one_line(f"group{own} of {listed or 'no jobs'}", 200))

    def add_call(self, pool: PoolTerms, function: object, args: Any, kwargs: Any) -> NewJob:
        """A job with no options, whose arguments are passed untouched."""
        handler = options.read_one("function", function, pool.handlers.name_of)
        _, stored, _ = _read_options(pool, {})
        packed = _pack(pool, function, args, kwargs)
        job = NewJob(None, new_id(), pool.name, handler, packed, options=stored)
        self.jobs.append(job)
        self.nameable[job.id] = None
        return job

    def add_job(self, pool: PoolTerms, request: JobRequest, group: NewJob | None = None) -> NewJob:
        """Raises `InvalidSetting`, having added nothing."""
        function, args, kwargs, after, after_done, given = request
        check_arguments(args, kwargs)
        arguments = {**dict(enumerate(args)), **(kwargs or {})}
        passed = {slot: each for slot, each in arguments.items() if isinstance(each, STAND_INS)}
        if not (given or passed or group) and after is None and after_done is None:
            return self.add_call(pool, function, args, kwargs)
        handler = options.read_one("function", function, pool.handlers.name_of)
        settings, stored_options, undo = _read_options(pool, given)
        hook = _name_of_hook(pool, given["on_failure"]) if "on_failure" in given else None
        needs = dict.fromkeys(self._needs("after_done", after_done), MUST_END)
        needs |= self._needs("after", after) | self._needs("args", jobs_among(passed.values()))
        if passed or after is not None or after_done is not None:
            settings.check_may_depend()
        slots = [(slot, _ids_in(each)) for slot, each in passed.items()]
        if passed:
            args = [None if slot in passed else each for slot, each in enumerate(args)]
            kwargs = {**(kwargs or {})} | {slot: None for slot in passed if isinstance(slot, str)}
        unknown = given.get("undo_unknown")
        if callable(unknown) and (problem := misfit(unknown, len(args), kwargs or ())):
            remedy = f"have it take the job's own arguments ({problem})"
            raise InvalidSetting("undo_unknown", unknown, remedy)
        packed, id = _pack(pool, function, args, kwargs), new_id()
        holder = self._want_key(pool, handler, settings, id) if group is None else group.key_holder
        job = NewJob(
            key_holder=holder,
            id=id,
            pool=pool.name,
            handler=handler,
            args=packed,
            status="queued" if needs else None if settings.debounce is None else "delayed",
            delay=settings.first_delay,
            at=settings.at,
            priority=settings.priority,
            deadline=settings.deadline,
            retention=settings.retention,
            options=stored_options,
            takes=to_text(slots) if slots else None,
            group=None if group is None else group.id,
            undo=undo if group is not None and group.on_error == "undo" else NO_UNDO,
            partition=settings.partition,
            on_failure=hook,
        )
        self.jobs.append(job)
        self.edges += [(holder, parent, id, must) for parent, must in needs.items()]
        if holder is None or group is not None:
            self.nameable[id] = None
        return job

    def absorb(self, other: "Draft") -> None:
        self.jobs += other.jobs
        self.edges += other.edges
        self.keys += other.keys
        self.mail += other.mail
        self.receipt = self.receipt or other.receipt
        self.nameable.update((job.id, None) for job in other.jobs if job.key_holder is None)

    def key_rows(self) -> list[tuple[object, ...]]:
        """Each wanted key, and then 1 if a namesake of its function wants it first."""
        rows: list[tuple[object, ...]] = []
        first_modules: dict[tuple[str, str, str], str] = {}
        # Sorted, or two batches could each hold a key that the other waits for.
        for wanted in sorted(self.keys, key=lambda each: (each.pool, each.key, each.function)):
            first = first_modules.setdefault(
                (wanted.pool, wanted.key, wanted.function), wanted.module
            )
            has_rival = bool(first) and wanted.module not in ("", first)
            rows.append((*wanted, int(has_rival)))
        return rows

    def debounced_rows(self) -> list[tuple[object, ...]]:
        """As `key_rows`, and then the job's arguments."""
        keys = {each.job: each for each in self.keys if each.debounce is not None}
        return [(*keys[job.id], 0, job.args) for job in self.jobs if job.id in keys]

    def jobs_as_wanting(self) -> list[NewJob]:
        """For a caller's transaction, which takes no key."""
        return [
            job if job.key_holder is None else msgspec.structs.replace(job, status="wanting")
            for job in self.jobs
        ]

    def job_batches(self) -> Iterator[list[NewJob]]:
        """In parts that are small enough for one statement."""
        start = size = 0
        for end, job in enumerate(self.jobs):
            if end - start == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
                yield self.jobs[start:end]
                start, size = end, 0
            size += len(job.args or "")
        yield self.jobs[start:]

    def _want_key(
        self, pool: PoolTerms, handler: str, settings: JobSettings, id: str
    ) -> str | None:
        if settings.once is not None:
            key, predecessor = stored_key(pool, "once", settings.once), None
        elif settings.key is not None:
            key = stored_key(pool, "key", settings.key)
            predecessor = None if settings.debounce else read_job_id(running_job_id())
        else:
            return None
        function, module = pool.handlers.owner_of_keys(handler)
        wanted = WantedKey(pool.name, key, function, module, id, predecessor, settings.debounce)
        return self._want(wanted)

    def _want(self, key: WantedKey) -> str:
        self.keys.append(key)
        return key.job

    def _needs(self, option: str, value: object) -> dict[str, int]:
        """What each of these jobs and groups must do, by its id."""

        def read(handle: object) -> Any:
            future = record_behind(handle)
            if not hasattr(future, "id_as_dependency"):
                raise ValueError("a durable job can wait only for durable jobs and groups")
            return future.id_as_dependency(self.topic, self.nameable)

        needs = {}
        for each in listed(value):
            id = options.read_one(option, each, read)
            future = record_behind(each)
            if option == "args" or not future.is_known_success():
                needs[id] = MUST_HAVE_SUCCEEDED if future.was_committed() else MUST_SUCCEED
        return needs


def partitions_of(jobs: Sequence[NewJob]) -> set[tuple[str, str]]:
    return {(job.pool, job.partition) for job in jobs if job.partition is not None}


def stored_key(pool: PoolTerms, kind: Literal["key", "once", "group"], key: Hashable) -> str:
    text = key_part(options.read_one("once" if kind == "once" else "key", key, pool.codec.identify))
    return text if kind == "key" else f"{kind} {text}"


def _ids_in(argument: Any) -> str | list[str]:
    return argument.id if isinstance(argument, Job) else [job.id for job in argument.jobs]


def _name_of_hook(pool: PoolTerms, hook: object) -> str:
    if callable(hook):
        options.read_one("on_failure", hook, read_hook)
    return "" if hook is None else options.read_one("on_failure", hook, pool.handlers.name_of)


def _pack(pool: PoolTerms, function: object, args: Any, kwargs: Any) -> str | None:
    try:
        if callable(function):  # Else no node would take the job, and it would wait for ever.
            check_fit(function, len(args), kwargs or ())
        return write_args(pool.codec, args, kwargs)
    except ValueError as error:
        raise InvalidSetting("args", ..., str(error)) from None


def _read_options(pool: PoolTerms, given: dict[str, Any]) -> tuple[JobSettings, str | None, int]:
    """The checked options, those to store as text, and the kind of undo."""
    if not given and tracing.read_headers is None:
        return _NO_OPTIONS, None, NO_UNDO
    plain = {name: each for name, each in given.items() if name not in FUNCTION_OPTIONS}
    names = {
        option: options.read_one(option, given[option], pool.handlers.name_of)
        for option in FUNCTION_OPTIONS
        if given.get(option) is not None and option != "on_failure"  # That has a column.
    }
    defaults = {name: each for name, each in pool.defaults.items() if "backoff" in name}
    settings = options.read(JobSettings, defaults | plain)
    undo = UNDO_BY_RESULT if "undo" in names else NO_UNDO
    if "undo_unknown" in names:
        undo = UNDO_ALWAYS
    return settings, write_options(settings, [*plain], names), undo
