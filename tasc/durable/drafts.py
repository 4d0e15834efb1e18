"""Turning the arguments of `queue` into rows, which are stored together or not at all."""

from collections import ChainMap
from collections.abc import Container, Hashable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import msgspec

from tasc.durable import values
from tasc.durable.ids import new_id, read_id
from tasc.errors import InvalidSetting
from tasc.execution import hooks
from tasc.jobs.attempt import running_job_id
from tasc.jobs.handlers import Handlers, check_fit, misfit
from tasc.jobs.job import Job
from tasc.jobs.ordering import JobRequest, check_arguments, listed
from tasc.jobs.settings import FUNCTION_OPTIONS, GroupSettings, JobSettings
from tasc.settings import options
from tasc.values.codec import Codec, to_text
from tasc.values.keys import key_part

NO_UNDO, UNDO_BY_RESULT, UNDO_ALWAYS = range(3)
"""The values of the column `undo`."""
MUST_END, MUST_SUCCEED, MUST_HAVE_SUCCEEDED = range(3)
"""Of an edge's parent. The last was surely stored, so if it is missing it has been purged."""
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 5000, 8 * 2**20
_NO_OPTIONS = JobSettings()


class PoolTerms(NamedTuple):
    """What this process knows of a pool. A client knows no handlers and no defaults."""

    name: str
    codec: Codec
    handlers: Handlers
    defaults: dict[str, object]


@runtime_checkable
class Dependency(Protocol):
    """A stored job or group."""

    def id_as_dependency(self, topic: object, unstored: Container[str]) -> str:
        """Raises `ValueError` unless it is in this store, or among those about to be."""

    def is_known_success(self) -> bool: ...
    def was_committed(self) -> bool: ...


class NewJob(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The order of the fields is that of `tasc.durable.sql.queueing`."""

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


class WantedKey(NamedTuple):
    """The order of the fields is that of `tasc.durable.sql.queueing`."""

    pool: str
    key: str
    function: str
    """The last word of its function's name. A group has none."""
    module: str
    """The rest of that name, if it is known."""
    job: str
    predecessor: str | None = None
    """The job that is queueing this one. If that holds the key, it hands it on."""


class _Posted(msgspec.Struct, forbid_unknown_fields=True):
    """A draft in an outbox. This is part of the store's format."""

    jobs: list[NewJob]
    edges: list[tuple[str | None, str, str, int]]
    keys: list[WantedKey]


@dataclass(slots=True, eq=False)
class Draft:
    topic: object
    """Which store and namespace it is for."""
    jobs: list[NewJob] = field(default_factory=list)
    edges: list[tuple[str | None, str, str, int]] = field(default_factory=list)
    """The holder of the key, the parent, the child, and what the parent must do."""
    keys: list[WantedKey] = field(default_factory=list)
    nameable: MutableMapping[str, None] = field(default_factory=dict)
    """The jobs that a later one may depend on, since they are sure to be stored if it is."""

    def to_text(self) -> str:
        return to_text(_Posted(self.jobs, self.edges, self.keys))

    @classmethod
    def from_text(cls, topic: object, text: str) -> "Draft":
        """Raises `ValueError`."""
        try:
            posted = msgspec.json.decode(text, type=_Posted)
        except msgspec.DecodeError as error:
            raise ValueError(f"it is damaged, or from a later tasc ({error})") from None
        return cls(topic, posted.jobs, posted.edges, posted.keys)

    def inside(self, outer: "Draft") -> None:
        """This draft will be absorbed by that one."""
        self.nameable = ChainMap({}, outer.nameable)

    def add_group(self, pool: PoolTerms, settings: GroupSettings) -> NewJob:
        id = new_id()
        holder = None
        if settings.key is not None:
            key = stored_key(pool, "group", settings.key)
            holder = self._want(WantedKey(pool.name, key, "", "", id))
        group = NewJob(
            *(holder, id, pool.name, None, None, "open"),
            retention=settings.retention,
            group=id,
            on_error=settings.on_error,
        )
        self.jobs.append(group)
        return group

    def add_call(self, pool: PoolTerms, function: object, args: Any, kwargs: Any) -> NewJob:
        """A job with no options, whose arguments are passed untouched."""
        handler = options.read_one("function", function, pool.handlers.name_of)
        stored = _read_options(pool, {})[1]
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
        passed = {slot: each for slot, each in arguments.items() if isinstance(each, Job)}
        if not (given or passed or group) and after is None and after_done is None:
            return self.add_call(pool, function, args, kwargs)
        handler = options.read_one("function", function, pool.handlers.name_of)
        settings, stored_options, undo = _read_options(pool, given)
        needs = dict.fromkeys(self._needs("after_done", after_done), MUST_END)
        needs |= self._needs("after", after) | self._needs("args", [*passed.values()])
        slots = [(slot, job.id) for slot, job in passed.items()]
        if passed:
            args = [None if slot in passed else each for slot, each in enumerate(args)]
            kwargs = {**(kwargs or {})} | {slot: None for slot in passed if isinstance(slot, str)}
        if callable(unknown := given.get("undo_unknown")) and (
            problem := misfit(unknown, len(args), kwargs or ())
        ):
            remedy = f"have it take the job's own arguments ({problem})"
            raise InvalidSetting("undo_unknown", unknown, remedy)
        packed, id = _pack(pool, function, args, kwargs), new_id()
        holder = self._want_key(pool, handler, settings, id) if group is None else group.key_holder
        job = NewJob(
            *(holder, id, pool.name, handler, packed, "queued" if needs else None),
            *(settings.delay, settings.at, settings.priority, settings.deadline),
            retention=settings.retention,
            options=stored_options,
            takes=to_text(slots) if slots else None,
            group=None if group is None else group.id,
            undo=undo if group is not None and group.on_error == "undo" else NO_UNDO,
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
        self.nameable.update((job.id, None) for job in other.jobs if job.key_holder is None)

    def key_rows(self) -> list[tuple[object, ...]]:
        """Each wanted key, and then 1 if a namesake of its function wants it first."""
        rows: list[tuple[object, ...]] = []
        first_modules: dict[tuple[str, str, str], str] = {}
        # Sorted, or two batches could each hold a key that the other waits for.
        for wanted in sorted(self.keys, key=lambda each: (each.pool, each.key, each.function)):
            first = first_modules.setdefault(wanted[:3], wanted.module)
            has_rival = bool(first) and wanted.module not in ("", first)
            rows.append((*wanted, int(has_rival)))
        return rows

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
            key, predecessor = stored_key(pool, "key", settings.key), read_id(running_job_id())
        else:
            return None
        function, module = pool.handlers.owner_of_keys(handler)
        return self._want(WantedKey(pool.name, key, function, module, id, predecessor))

    def _want(self, key: WantedKey) -> str:
        self.keys.append(key)
        return key.job

    def _needs(self, option: str, value: object) -> dict[str, int]:
        """What each of these jobs and groups must do, by its id."""

        def read(dependency: object) -> str:
            if not isinstance(dependency, Dependency):
                raise ValueError("a durable job can wait only for durable jobs and groups")
            return dependency.id_as_dependency(self.topic, self.nameable)

        needs = {}
        for each in listed(value):
            id = options.read_one(option, each, read)
            if option == "args" or not each.is_known_success():
                needs[id] = MUST_HAVE_SUCCEEDED if each.was_committed() else MUST_SUCCEED
        return needs


def stored_key(pool: PoolTerms, kind: Literal["key", "once", "group"], key: Hashable) -> str:
    text = key_part(options.read_one("once" if kind == "once" else "key", key, pool.codec.identify))
    return text if kind == "key" else f"{kind} {text}"


def _pack(pool: PoolTerms, function: object, args: Any, kwargs: Any) -> str | None:
    try:
        if callable(function):  # Else no node would take the job, and it would wait for ever.
            check_fit(function, len(args), kwargs or ())
        return values.write_args(pool.codec, args, kwargs)
    except ValueError as error:
        raise InvalidSetting("args", ..., str(error)) from None


def _read_options(pool: PoolTerms, given: dict[str, Any]) -> tuple[JobSettings, str | None, int]:
    """The checked options, those to store as text, and the kind of undo."""
    if not given and hooks.read_trace is None:
        return _NO_OPTIONS, None, NO_UNDO
    plain = {name: each for name, each in given.items() if name not in FUNCTION_OPTIONS}
    names = {
        option: options.read_one(option, given[option], pool.handlers.name_of)
        for option in FUNCTION_OPTIONS
        if given.get(option) is not None
    }
    defaults = {name: each for name, each in pool.defaults.items() if "backoff" in name}
    settings = options.read(JobSettings, defaults | plain)
    undo = (
        UNDO_ALWAYS if "undo_unknown" in names else UNDO_BY_RESULT if "undo" in names else NO_UNDO
    )
    return settings, values.write_options(settings, [*plain], names), undo
