"""One life of a runtime: the engine and the store that it makes when they are first needed."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from supervisors import ActorSystem, Clock
from supervisors.lowlevel import block, guarded, run_or_repair, run_shielded
from tasc import names, options
from tasc.config.declarations import Config, Declarations, DeclaredPool, DeclaredScheduler
from tasc.engine import applying
from tasc.engine.engine import Engine, Role, Service, Stored
from tasc.errors import InvalidSetting, NotRunning, TascError, suggest
from tasc.execution.env import ExecutionEnv, default_node_name, set_up
from tasc.jobs.settings import NO_TRANSACTIONS, Transactions
from tasc.options import (
    RuntimeSettings,
    StandIn,
    StoreUrl,
    from_environment,
    replace_store,
    store_for,
)
from tasc.tasks.behaviour import check_loadable, keys_of

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


_store_of_test: StoreUrl | None = None
"""In a worker process of a runtime under test, it stands in for the application's store."""
_gains_its_store = False
"""True in a worker process of a runtime that has a store only through `TASC_STORE`."""


def _prepare_worker(named: StoreUrl | None, used: StoreUrl, is_under_test: bool) -> None:
    """A worker process imports the application anew, and must use its node's store."""
    global _store_of_test, _gains_its_store
    if named is None:
        _gains_its_store = True
    else:
        replace_store(named, StandIn(used))
    if is_under_test:  # Django's URL, for one, follows from the name of the test's database.
        _store_of_test = used


@dataclasses.dataclass(eq=False)
class Launcher:
    """A test or a web framework swaps it whole, to give the same runtime another life."""

    runtime: object
    declarations: Declarations
    settings: RuntimeSettings
    clock: Clock | None = None
    transactions: Transactions = NO_TRANSACTIONS
    new_services: Sequence[Callable[[Engine], Service]] = ()
    """What a web framework runs beside each node."""
    is_under_test: bool = False

    def __post_init__(self) -> None:
        self.engine: Engine | None = None
        self.role = Role()
        self._stores: dict[StoreUrl, Stored] = {}
        self._has_started_pools = False
        """From then on, a decorator starts what it declares."""
        # The locks are taken in this order.
        # A second `start` must wait for the first to end.
        self._starting = guarded(threading.RLock())
        # A start must neither miss what a decorator declares, nor start it too. No user code runs
        # under this, since that may import a module with decorators on another thread.
        self._declaring = guarded(threading.RLock())
        # Two threads must not make an engine or a client each.
        self._making = guarded(threading.RLock())
        if _gains_its_store and self.settings.store is None:
            self.follow_environment()

    def open_control_socket(self, path: Path) -> None:
        """At the start."""
        self.settings = dataclasses.replace(self.settings, control=path)

    def ensure_engine(self, callers_loop: AbstractEventLoop | None = None) -> Engine:
        """It exists before it starts, so that a `stop` during the start has something to stop."""
        with self._making:
            if self.engine is None:
                self.engine = self._new_engine(callers_loop)
            return self.engine

    def _new_engine(self, callers_loop: AbstractEventLoop | None) -> Engine:
        settings, clock, prepare_worker = self.settings, self.clock, None
        if settings.store is not None:
            store, clock = self._store_in_use()
            settings = dataclasses.replace(settings, store=store)
            named = self.declarations.named_store and self.declarations.named_store.pinned()
            used = store.pinned()
            if used != named:
                prepare_worker = functools.partial(_prepare_worker, named, used, self.is_under_test)
        system = ActorSystem(clock)
        if callers_loop is not None:
            system.loop.borrow(callers_loop)
        env = ExecutionEnv(
            system,
            system.loop,
            node=settings.node or default_node_name(),
            runtime=self.runtime,
            setup=settings.setup,
            own_hooks=settings.around,
            prepare_worker=prepare_worker,
        )
        return Engine(settings, env, self.ensure_stored, self.declarations, self.role)

    def ensure_stored(self) -> Stored:
        url, clock = self._store_in_use()
        with self._making:
            if url not in self._stores:
                namespace, whole = self.settings.namespace, self.declarations.whole()
                self._forget_stand_ins()
                self._stores[url] = Stored(url, namespace, (), clock, self.transactions)
                for pool in whole.pools.values():
                    self._learn(pool)
                for scheduler in whole.schedulers.values():
                    self._learn(scheduler)
            return self._stores[url]

    def _forget_stand_ins(self) -> None:
        """Each was that of a test, which is over."""
        own = self.settings.store
        self._stores = {url: stored for url, stored in self._stores.items() if url == own}

    def _store_in_use(self) -> StandIn:
        if self.settings.store is None:
            raise TascError(
                'the runtime has no store; give it one, as in Runtime("sqlite:///tasc.db")'
            )
        engine = self.engine
        if engine is not None and not engine.has_stopped:  # A node never changes its store.
            return StandIn(engine.settings.store or self.settings.store, self.clock)
        url, clock = store_for(_store_of_test or self.settings.store)
        return StandIn(url, self.clock or clock)

    def follow_environment(self) -> None:
        """Before the start: `TASC_STORE` and `TASC_NODE` overrule the code, as they do a file."""
        named, given = self.settings.store, from_environment()
        read = options.read(RuntimeSettings, given)
        changes = {key: getattr(read, key) for key in given}
        self.settings = dataclasses.replace(self.settings, **changes)
        self.declarations.use_runtime_settings(self.settings)
        if named is not None and read.store is not None:
            replace_store(named, StandIn(read.store.pinned()))

    def source(self) -> Engine | Stored:
        """What can be looked at now: the engine while it runs, and else the store."""
        if (engine := self._running_engine()) is not None:
            return engine
        if self.settings.store is None:
            raise NotRunning("the runtime is not running in this process, and it has no store")
        return self.ensure_stored()

    def name_of(self, key: object) -> str | None:
        """That of the declared scheduler for which this class or function stands."""
        for name, declared in self.declarations.whole().schedulers.items():
            if names.innermost(key) in keys_of(declared.spec.behaviour):
                return name
        return None

    # Running only a part

    def take_role(self, pools: object, runs_schedulers: bool, flag: str = "pools") -> None:
        """Before the start. `flag` is what a refusal calls `pools`."""
        chosen = None if pools is None else options.read_one(flag, pools, self._read_pools)
        role = Role(chosen, runs_schedulers)
        if self.engine is not None and role != self.role:
            raise TascError("it has started with all its parts; call run() in place of start()")
        self.role = role

    def _read_pools(self, value: object) -> frozenset[str]:
        given = [each.strip() for each in value.split(",")] if isinstance(value, str) else value
        if not isinstance(given, Collection) or not all(isinstance(each, str) for each in given):
            raise ValueError('give the names of pools, as in "mail,default"')
        known = self.check().pools
        for name in given:
            if name not in known:
                raise ValueError(f"there is no pool {name!r}; {suggest(name, known, 'pools')}")
        return frozenset(given)

    def leaves_out_pool(self, name: str) -> bool:
        """Is it a declared one, which only other nodes run?"""
        if self.role.pools is None or name in self.role.pools:
            return False
        declared = self.declarations.whole().pools.get(name)
        return declared is not None and not self.role.runs(declared.spec)

    def leaves_out_scheduler(self, key: object) -> bool:
        """Likewise."""
        if self.role.runs_schedulers or self.settings.store is None:
            return False
        name = key if isinstance(key, str) else self.name_of(key)
        declared = self.declarations.whole().schedulers.get(name or "")
        return declared is not None and declared.spec.settings.shared

    # Starting

    def start(self, engine: Engine) -> None:
        with self._starting:
            if engine.has_started:
                engine.check_running()
            else:
                run_or_repair(lambda: self._undo_start(engine), self._start_all, engine)

    def check(self) -> Config:
        """All that is declared, after `setup` and those checks that had to wait for it."""
        set_up(self.settings.setup)
        self.declarations.check_decorators()
        whole = self.declarations.whole()
        for declared in whole.schedulers.values():
            if declared.is_decorated:  # Only now is its function in its module.
                check_loadable(declared.spec, self.settings.setup)
        return whole

    def _start_all(self, engine: Engine) -> None:
        self.check()
        run_shielded(engine.start, self._services(engine))
        with engine.applying:
            with self._declaring:
                whole = self.declarations.whole()
                only_pools = Config(self.settings, pools=whole.pools)
                applying.apply(engine, Config(self.settings), only_pools)
                self._has_started_pools = True
            applying.apply(engine, only_pools, whole)
            with self._declaring:  # A subscriber may have started after a decorator's scheduler.
                applying.subscribe(engine, self.declarations.whole())

    def _services(self, engine: Engine) -> list[Service]:
        services = [new_service(engine) for new_service in self.new_services]
        if control := self.settings.control:
            from tasc.console.control import Server

            services.append(Server(engine, control if isinstance(control, Path) else None))
        if (address := self.settings.metrics) is not None:
            from tasc.metrics import MetricsServer

            services.append(MetricsServer(engine, address))
        return services

    def _undo_start(self, engine: Engine) -> None:
        may_try_again = not engine.has_started and not engine.is_stopping
        engine.begin_stop(0)
        wait_for_stop(engine, engine.overrun_left)
        if may_try_again:
            self.engine = None

    # What decorators declare

    def add_scheduler(self, declared: DeclaredScheduler) -> None:
        with self._declaring:
            self.declarations.check_scheduler_name(declared.spec.name)
            engine = self._running_engine()
            if engine is not None and self.role.runs_schedulers:
                applying.add_scheduler(engine, self.declarations.whole(), declared)
            self.declarations.add_scheduler(declared)
            self._learn(declared)

    def add_jobs(self, pool: str, functions: Mapping[str, Callable[..., Any]]) -> None:
        with self._declaring:
            engine = self._running_engine()
            running = None if engine is None else engine.pools.get(pool)
            is_in_memory = running is not None and not running.spec.settings.durable
            if is_in_memory and self.declarations.would_be_durable(pool):
                remedy = "it is running in memory; give it durable=True, or declare the job earlier"
                raise InvalidSetting("pool", pool, remedy)
            declared = self.declarations.add_jobs(pool, functions)
            if running is None:
                self._learn(declared)
                if engine is not None and self.role.runs(declared.spec):
                    run_shielded(engine.start_pool, declared.spec)

    def check_pool_name(self, pool: str) -> None:
        if self.engine is None or pool not in self.engine.pools:
            self.declarations.check_pool_name(pool)

    def _running_engine(self) -> Engine | None:
        engine = self.engine
        if engine is None or engine.is_stopping or engine.env.is_inherited:
            return None
        return engine if self._has_started_pools else None

    def _learn(self, declared: DeclaredPool | DeclaredScheduler) -> None:
        for stored in list(self._stores.values()):
            if isinstance(declared, DeclaredScheduler):
                stored.tasks.learn(declared.spec)
            elif declared.spec.settings.durable:
                stored.jobs.learn(declared.spec)


def wait_for_stop(engine: Engine, seconds_left: Callable[[], float]) -> bool:
    # In short waits, since on Windows nothing else lets Ctrl-C through.
    while not engine.has_stopped and (left := seconds_left()) > 0:
        block(engine.stop_waiters, lambda: engine.has_stopped, min(left, 1))
    return engine.has_stopped
