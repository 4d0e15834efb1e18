"""All that is declared for one runtime: by its file, its arguments and its decorators.

Of each checked part, `written` is what a file said of it, to compare at a reload.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from supervisors import Child
from tasc import names
from tasc.errors import InvalidSetting, suggest
from tasc.jobs.settings import DURABLE_SIZE, Handlers, PoolSpec, pool_spec
from tasc.options import RuntimeSettings
from tasc.subscriptions import ALL
from tasc.tasks.behaviour import SchedulerSpec, keys_of

Source = tuple[str, Hashable]
"""A scheduler's name, and a task id or `ALL`."""

_TAKEN = 'another {} has this name; give one of the two another, as in name="other"'


@dataclass(frozen=True, slots=True)
class DeclaredScheduler:
    spec: SchedulerSpec
    tasks: Mapping[Hashable, Any]
    """The args of each task, by id."""
    schedules: Mapping[Hashable, Mapping[str, object]] = field(default_factory=dict)
    """Of those that have their own."""
    written: Mapping[str, object] | None = None
    """Without its tasks."""

    @property
    def is_decorated(self) -> bool:
        return self.written is None


@dataclass(frozen=True, slots=True)
class DeclaredSubscriber:
    child: Child
    sources: tuple[Source, ...] | None
    """`None` stands for every declared scheduler."""
    delivery: Mapping[str, Any]
    written: Mapping[str, object] | None = None
    """Without what it listens to."""


@dataclass(frozen=True, slots=True)
class DeclaredPool:
    spec: PoolSpec
    written: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Config:
    runtime: RuntimeSettings
    schedulers: Mapping[str, DeclaredScheduler] = field(default_factory=dict)
    subscribers: Mapping[str, DeclaredSubscriber] = field(default_factory=dict)
    pools: Mapping[str, DeclaredPool] = field(default_factory=dict)
    path: Path | None = None
    store_override: Any = ...
    """What `from_config` was given in place of the file's store, if anything."""

    def sources_of(self, subscriber: DeclaredSubscriber) -> tuple[Source, ...]:
        every = ((name, ALL) for name in self.schedulers)
        return tuple(every) if subscriber.sources is None else subscriber.sources


class Declarations:
    def __init__(self, base: Config) -> None:
        self.base = base
        """What the file or the arguments declare."""
        self.named_store = base.runtime.store
        """It stays when the environment names another."""
        self._schedulers: dict[str, DeclaredScheduler] = {}
        self._subscribers: dict[str, DeclaredSubscriber] = {}
        self._pools: dict[str, DeclaredPool] = {}
        """Those that a decorator names, as they are while `base` does not have them."""
        self._jobs: dict[str, Handlers] = {}
        """By pool. Its handlers are a view of these, so that a running pool learns of new ones."""
        self._functions: dict[str, Callable[..., Any]] = {}
        """The decorated ones of all pools, by name."""
        self.look_for_job: Callable[[str, str], object] | None = None
        """Given a pool and the name of a job that it has no function for, it may add one."""

    def whole(self, base: Config | None = None) -> Config:
        """Raises `InvalidSetting` if a new `base` clashes with the decorators."""
        base = base or self.base
        for name in base.schedulers.keys() & self._schedulers:
            raise InvalidSetting("name", name, _TAKEN.format("scheduler"))
        pools = {**self._pools, **base.pools}
        return dataclasses.replace(
            base,
            schedulers={**base.schedulers, **self._schedulers},
            subscribers={**base.subscribers, **self._subscribers},
            pools={name: self._with_jobs(each) for name, each in pools.items()},
        )

    def use_runtime_settings(self, settings: RuntimeSettings) -> None:
        """Before the start. A runtime that gains a store gets durable pools, as if born with it."""
        base, has_store = self.base, settings.store is not None
        pools = base.pools
        if has_store and base.runtime.store is None:
            pools = {name: declare_pool(name, each.written, True) for name, each in pools.items()}
        self.base = dataclasses.replace(base, runtime=settings, pools=pools)
        self._pools = {name: self._new_pool(name) for name in self._pools}

    def check_pool_name(self, pool: str) -> None:
        """Where pools are declared, a misspelt one would run without its limits."""
        known = self.base.pools
        if known and pool != "default" and pool not in known:
            problem = "it is not among the runtime's pools, so add it there or name one of those"
            raise InvalidSetting("pool", pool, f"{problem}; {suggest(pool, known, 'pools')}")

    def check_decorators(self) -> None:
        """Raise `InvalidSetting` if one that stands above tasc's cannot be called."""
        functions = [*self._functions.values()]
        for scheduler in list(self._schedulers.values()):
            functions += keys_of(scheduler.spec.behaviour)
        for function in functions:
            names.outermost(function)

    def add_subscriber(self, subscriber: DeclaredSubscriber) -> None:
        self._subscribers[str(subscriber.child.id)] = subscriber

    def check_scheduler_name(self, name: str) -> None:
        if name in self._schedulers or name in self.base.schedulers:
            raise InvalidSetting("name", name, _TAKEN.format("scheduler"))

    def add_scheduler(self, scheduler: DeclaredScheduler) -> None:
        self._schedulers[scheduler.spec.name] = scheduler

    def add_jobs(self, pool: str, functions: Mapping[str, Callable[..., Any]]) -> DeclaredPool:
        """Raises `InvalidSetting`, having added nothing."""
        declared = self.base.pools.get(pool) or self._pools.get(pool) or self._new_pool(pool)
        listed = declared.spec.settings.handlers or Handlers({})
        for name, function in functions.items():
            for known in listed.get(name), self._functions.get(name):
                if known is not None and names.innermost(known) is not function:
                    raise InvalidSetting("name", name, _TAKEN.format("job"))
        if self.would_be_durable(pool):
            self.with_handlers(declared.spec)  # It raises if a setting is only for memory.
        if pool not in self._pools:
            self._pools[pool] = self._new_pool(pool)
        self._functions.update(functions)
        for name, function in functions.items():
            self._jobs_of(pool).add(name, function)
        return self._with_jobs(declared)

    def has_job(self, pool: str, name: str) -> bool:
        return pool in self._jobs and self._jobs[pool].get(name) is not None

    def with_handlers(self, spec: PoolSpec) -> PoolSpec:
        """The pool as a durable one that runs the decorated jobs too, those to come included."""
        look_for = self.look_for_job and functools.partial(self.look_for_job, spec.name)
        handlers = self._jobs_of(spec.name).joined(spec.settings.handlers or Handlers({}), look_for)
        settings = dataclasses.replace(spec.settings, durable=True, handlers=handlers)
        return dataclasses.replace(spec, settings=settings)

    def _jobs_of(self, pool: str) -> Handlers:
        return self._jobs.get(pool) or self._jobs.setdefault(pool, Handlers({}))

    def _new_pool(self, name: str) -> DeclaredPool:
        return declare_pool(name, {}, self.base.runtime.store is not None)

    def would_be_durable(self, pool: str) -> bool:
        """If it had a decorated job."""
        written = self.base.pools[pool].written if pool in self.base.pools else {}
        return self.base.runtime.store is not None and written.get("durable") is not False

    def _with_jobs(self, pool: DeclaredPool) -> DeclaredPool:
        name, spec = pool.spec.name, pool.spec
        if not spec.settings.durable:
            if name not in self._pools or not self.would_be_durable(name):
                return pool
            size: Any = pool.written.get("size", DURABLE_SIZE)
            spec = dataclasses.replace(spec, settings=dataclasses.replace(spec.settings, size=size))
        return dataclasses.replace(pool, spec=self.with_handlers(spec))


def declare_pool(name: str, values: object, has_store: bool) -> DeclaredPool:
    """One of the argument `pools`. It is durable if there is a store, unless it says otherwise."""
    if not isinstance(values, Mapping):
        raise InvalidSetting("pools", {name: values}, 'give each a dict, as in {"size": 5}')
    is_durable = values.get("durable", has_store) is True
    if is_durable and not has_store:
        raise InvalidSetting("durable", True, 'it needs a store, as in Runtime("sqlite:///t.db")')
    defaults = {"durable": True, "handlers": []} if is_durable else {}
    return DeclaredPool(pool_spec(name, {**defaults, **values}), values)


# What differs between two readings of a config file.


def keys_that_need_a_restart(old: Config, new: Config) -> Iterator[str]:
    for setting in dataclasses.fields(old.runtime):
        if getattr(old.runtime, setting.name) != getattr(new.runtime, setting.name):
            yield f"runtime.{setting.name}"
    for name in old.pools.keys() & new.pools:
        for key in differing(old.pools[name].written, new.pools[name].written):
            if key != "size":
                yield f"pools.{name}.{key}"


def differing(old: Mapping[Any, Any] | None, new: Mapping[Any, Any] | None) -> list[Any]:
    old, new = old or {}, new or {}
    return [key for key in {**old, **new} if old.get(key, ...) != new.get(key, ...)]


def tasks_to_schedule(old: DeclaredScheduler | None, new: DeclaredScheduler) -> list[Hashable]:
    """Those that are new, or have other args or another schedule."""
    if old is None:
        return list(new.tasks)
    changed = {*differing(old.tasks, new.tasks), *differing(old.schedules, new.schedules)}
    return [id for id in new.tasks if id in changed]
