"""All that is declared for one runtime: by its file, its arguments and its decorators."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from tasc.config.declared import Config, DeclaredPool, DeclaredScheduler, DeclaredSubscriber
from tasc.errors import InvalidSetting
from tasc.jobs.handlers import Handlers
from tasc.jobs.settings import PoolSpec, pool_spec

_TAKEN = 'another {} has this name; give one of the two another, as in name="other"'


class Declarations:
    def __init__(self, base: Config) -> None:
        self.base = base
        """What the file or the arguments declare."""
        self._schedulers: dict[str, DeclaredScheduler] = {}
        self._subscribers: dict[str, DeclaredSubscriber] = {}
        self._pools: dict[str, DeclaredPool] = {}
        """Those that a decorator names, as they are while `base` does not have them."""
        self._jobs: dict[str, dict[str, Callable[..., Any]]] = {}
        """By pool. Its handlers are a view of these, so that a running pool learns of new ones."""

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

    def rebase(self, base: Config) -> None:
        self.base = base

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
        listed = declared.spec.settings.handlers
        for known in ((listed and listed.by_name) or {}, *self._jobs.values()):
            for name, function in functions.items():
                if known.get(name, function) is not function:
                    raise InvalidSetting("name", name, _TAKEN.format("job"))
        if self.would_be_durable(pool):
            self.with_handlers(declared.spec)  # It raises if a setting is only for memory.
        if pool not in self._pools:
            self._pools[pool] = self._new_pool(pool)
        self._jobs.setdefault(pool, {}).update(functions)
        return self._with_jobs(declared)

    def has_job(self, pool: str, name: str) -> bool:
        return name in self._jobs.get(pool, ())

    def with_handlers(self, spec: PoolSpec) -> PoolSpec:
        """The pool as a durable one that runs the decorated jobs too, those to come included."""
        listed: Any = spec.settings.handlers and spec.settings.handlers.by_name
        handlers = Handlers(ChainMap(self._jobs.setdefault(spec.name, {}), listed or {}))
        settings = dataclasses.replace(spec.settings, durable=True, handlers=handlers)
        return dataclasses.replace(spec, settings=settings)

    def _new_pool(self, name: str) -> DeclaredPool:
        return declare_pool(name, {}, self.base.runtime.store is not None)

    def would_be_durable(self, pool: str) -> bool:
        """If it had a decorated job."""
        written = self.base.pools[pool].written if pool in self.base.pools else {}
        return self.base.runtime.store is not None and written.get("durable") is not False

    def _with_jobs(self, pool: DeclaredPool) -> DeclaredPool:
        name = pool.spec.name
        if pool.spec.settings.durable or (self._jobs.get(name) and self.would_be_durable(name)):
            return dataclasses.replace(pool, spec=self.with_handlers(pool.spec))
        return pool


def declare_pool(name: str, values: object, has_store: bool) -> DeclaredPool:
    """One of the argument `pools`. It is durable if there is a store, unless it says otherwise."""
    if not isinstance(values, Mapping):
        raise InvalidSetting("pools", {name: values}, 'give each a dict, as in {"size": 5}')
    if (is_durable := values.get("durable", has_store)) is True and not has_store:
        raise InvalidSetting("durable", True, 'it needs a store, as in Runtime("sqlite:///t.db")')
    defaults = {"durable": True, "handlers": []} if is_durable is True else {}
    return DeclaredPool(pool_spec(name, {**defaults, **values}), values)
