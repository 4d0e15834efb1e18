"""The front door."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, Unpack, overload

import pykka

from supervisors import ActorSystem, Child, Clock, Node, StartFailed
from supervisors.lowlevel import block, run_or_repair, run_shielded, suspend
from tasc.client import Client, RuntimeClient, twin
from tasc.engine.engine import NOT_STARTED, Engine, Service
from tasc.errors import InvalidSetting, NotRunning, TascError
from tasc.execution.env import ExecutionEnv, default_node_name
from tasc.execution.loop import EventLoop
from tasc.jobs.pool import Pool
from tasc.jobs.settings import PoolOptions, pool_spec
from tasc.schedules.own import ScheduleOptions, read_changes
from tasc.settings import options
from tasc.settings.durations import Duration
from tasc.settings.options import check_timeout
from tasc.settings.runtime import RuntimeSettings
from tasc.subscriptions.delivery import key_of
from tasc.subscriptions.events import Event, Message
from tasc.subscriptions.subscription import ALL, DeliveryOptions, Subscription
from tasc.tasks.behaviour import TascBehaviour
from tasc.tasks.history import Run, check_reading
from tasc.tasks.settings import SchedulerOptions, scheduler_spec
from tasc.tasks.views import Metrics, TaskInfo, describe_task, measure

if TYPE_CHECKING:
    from tasc.config import Config
    from tasc.engine.stored import Stored

SchedulerKey: TypeAlias = type[TascBehaviour[Any, Message]] | str
"""A scheduler's behaviour class, or its name."""

Subscriber: TypeAlias = pykka.ActorRef[Any] | None


class JoinOptions(DeliveryOptions, ScheduleOptions, total=False):
    """The keywords of `schedule`."""


class Runtime:
    """Runs schedulers, subscribers and pools under one supervision tree.

    It is inert until `start()`, `with` or `async with`. Every method may be called from any thread.
    """

    def __init__(
        self,
        store: str | None = None,
        *,
        node: str | None = None,
        namespace: str = "tasc",
        lease: Duration = "5s",
        stop_timeout: Duration = "10s",
        control: bool | str | os.PathLike[str] | None = None,
        clock: Clock | None = None,
    ) -> None:
        values = {"node": node, "namespace": namespace, "lease": lease, "control": control}
        values |= {"store": store, "stop_timeout": stop_timeout}
        self._settings = options.read(RuntimeSettings, values)
        if not isinstance(clock, Clock | None):
            raise InvalidSetting("clock", clock, "pass a tasc.testing.ManualClock, or nothing")
        self._clock = clock
        self._config: Config | None = None
        self._engine: Engine | None = None
        self._stored: Stored | None = None
        self._making = threading.RLock()  # Two threads must not make an engine or a client each.
        self._starting = threading.RLock()  # A second `start` must wait for the first to end.

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], *, clock: Clock | None = None) -> Self:
        """The runtime that a TOML file declares. Raises `ConfigError`, having started nothing."""
        from tasc.config import load

        return cls(clock=clock)._configure(load(path))

    # Starting and stopping

    def start(self) -> Self:
        """Start the tree, and all that the config file declares. Harmless while it is running."""
        return self._start(self._ensure_engine(EventLoop()))

    def stop(self, timeout: float | None = None) -> None:
        """Start no new run, wait for those in progress, then cancel and name the rest.

        `timeout` stands in for `stop_timeout`. From a callback or an actor it returns at once.
        """
        check_timeout(timeout)
        engine = self._engine
        if engine is None or engine.env.is_inherited:
            return
        is_inside = engine.env.is_inside()
        if not is_inside and not engine.has_stopped:
            engine.env.loop.forbid_blocking("stop()", "await astop()")
        run_shielded(engine.begin_stop, timeout)
        if not is_inside:
            _wait_for_stop(engine, engine.overrun_left)

    async def astop(self, timeout: float | None = None) -> None:
        """Like `stop`, while the event loop goes on."""
        import asyncio

        check_timeout(timeout)
        engine = self._engine
        if engine is not None and not engine.env.is_inherited:
            run_shielded(engine.begin_stop, timeout)
            if not engine.env.is_inside():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(engine.overrun_left()):
                        await suspend(engine.stop_waiters, lambda: engine.has_stopped)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the runtime has stopped, and say whether it has."""
        check_timeout(timeout)
        engine = self._started_engine
        engine.env.forbid_inherited()
        if not engine.has_stopped and timeout != 0:
            engine.env.loop.forbid_blocking("wait()", "await await_stop()")
            if timeout is None and engine.env.is_inside():
                raise TascError("wait() in a callback would hold up the stop that it waits for")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return _wait_for_stop(engine, lambda: deadline - time.monotonic())

    async def await_stop(self) -> None:
        """Like `wait`, while the event loop goes on."""
        engine = self._started_engine
        await suspend(engine.stop_waiters, lambda: engine.has_stopped)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        import asyncio

        engine = self._ensure_engine(EventLoop(asyncio.get_running_loop()))
        was_running = engine.has_started
        try:  # Off the loop, since starting may wait for a store or a worker process.
            return await asyncio.to_thread(self._start, engine)
        except asyncio.CancelledError:
            if not was_running:  # No `__aexit__` will follow.
                await self.astop(0)
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.astop()

    # Schedulers and tasks

    def start_scheduler(
        self,
        behaviour: type[TascBehaviour],
        *,
        name: str | None = None,
        factory: Callable[[], TascBehaviour] | None = None,
        **settings: Unpack[SchedulerOptions],
    ) -> str:
        """Start a scheduler, and return its name. It needs `interval` or `cron`, and `timeout`."""
        engine = self._started_engine
        engine.check_running()
        spec = scheduler_spec(behaviour, name, factory, settings)
        run_shielded(lambda: engine.start_scheduler(spec).backend.resume_stored())
        return spec.name

    def stop_scheduler(self, scheduler: SchedulerKey) -> None:
        """End a scheduler's tasks on this node. No message follows the return."""
        self._started_engine.stop_scheduler(self._started_engine.scheduler(scheduler))

    # fmt: off
    @overload
    def schedule(
        self, scheduler: SchedulerKey[Message], task_id: Hashable, args: Any = (), *,
        subscriber: Subscriber = None, detached: bool = False, events: Literal[False] = False,
        **keywords: Unpack[JoinOptions],
    ) -> Subscription[Message]: ...
    @overload
    def schedule(
        self, scheduler: SchedulerKey[Message], task_id: Hashable, args: Any = (), *,
        subscriber: Subscriber = None, detached: bool = False, events: Literal[True],
        **keywords: Unpack[JoinOptions],
    ) -> Subscription[Event[Message]]: ...
    @overload
    def schedule(
        self, scheduler: SchedulerKey, task_id: Hashable, args: Any = (), *,
        subscriber: Subscriber = None, detached: bool = False, events: bool,
        **keywords: Unpack[JoinOptions],
    ) -> Subscription[Any]: ...
    def schedule(
        self, scheduler: SchedulerKey, task_id: Hashable, args: Any = (), *,
        subscriber: Subscriber = None, detached: bool = False, **keywords: Any,
    ) -> Subscription[Any]:
        """Start the task or join it, which calls its `init`. It never blocks.

        `cron`, `timezone`, `interval`, `start` and `end` give it a schedule of its own.
        """
        engine = self._started_engine
        return engine.schedule(scheduler, task_id, args, subscriber, detached, keywords)

    @overload
    def subscribe(
        self, scheduler: SchedulerKey[Message], task_id: Hashable = ALL, *,
        subscriber: Subscriber = None, events: Literal[False] = False,
        **delivery: Unpack[DeliveryOptions],
    ) -> Subscription[Message]: ...
    @overload
    def subscribe(
        self, scheduler: SchedulerKey[Message], task_id: Hashable = ALL, *,
        subscriber: Subscriber = None, events: Literal[True], **delivery: Unpack[DeliveryOptions],
    ) -> Subscription[Event[Message]]: ...
    @overload
    def subscribe(
        self, scheduler: SchedulerKey, task_id: Hashable = ALL, *,
        subscriber: Subscriber = None, events: bool, **delivery: Unpack[DeliveryOptions],
    ) -> Subscription[Any]: ...
    def subscribe(
        self, scheduler: SchedulerKey, task_id: Hashable = ALL, *,
        subscriber: Subscriber = None, **delivery: Any,
    ) -> Subscription[Any]:
        """Listen to one task or to all, now and later. It calls no `init`, and keeps none alive."""
        return self._started_engine.subscribe(scheduler, task_id, subscriber, delivery)
    # fmt: on

    def unschedule(
        self,
        scheduler: SchedulerKey,
        task_id: Hashable,
        subscriber: pykka.ActorRef[Any] | Subscription[Any],
    ) -> None:
        """Close that subscriber's subscription. Harmless if it has none."""
        found = self._started_engine.scheduler(scheduler)
        if (subscription := found.subscription_of(task_id, key_of(subscriber))) is not None:
            subscription.close()

    def reschedule(
        self, scheduler: SchedulerKey, task_id: Hashable, **schedule: Unpack[ScheduleOptions]
    ) -> None:
        """Change these parts of the task's own schedule. With none, it has none again."""
        found = self._started_engine.open_scheduler(scheduler)
        run_shielded(found.reschedule, task_id, read_changes(schedule))

    def stop_task(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """End the task for every subscriber, and cancel a run in progress."""
        self._started_engine.open_scheduler(scheduler).command(task_id, "stop")

    def pause(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """Start no due run until `resume`. A run in progress goes on."""
        self._started_engine.open_scheduler(scheduler).command(task_id, "pause")

    def resume(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """Let a paused task go on. `misfire` decides about the due times that it missed."""
        self._started_engine.open_scheduler(scheduler).command(task_id, "resume")

    def trigger(
        self, scheduler: SchedulerKey, task_id: Hashable, *, due: datetime | None = None
    ) -> None:
        """Run the task once now, even if paused. `due` is what `tasc.current().due` will say."""
        wall_time = None if due is None else options.read_one("due", due, options.moment)
        self._started_engine.open_scheduler(scheduler).command(task_id, "trigger", wall_time)

    def start_child(self, child: Child) -> Any:
        """Put an actor in the tree, and return a ref that follows it across restarts."""
        return self._started_engine.start_child(child)

    # Pools

    def start_pool(self, name: str, size: int = 100, **settings: Unpack[PoolOptions]) -> Pool:
        """Start a pool in the tree. It takes the settings of `Pool`, and can be `durable`."""
        engine = self._started_engine
        return run_shielded(engine.start_pool, pool_spec(name, {"size": size, **settings})).pool

    def pool(self, name: str) -> Pool:
        return self._started_engine.pool(name).pool

    @property
    def client(self) -> Client:
        """The client of this runtime's store. It works whether or not the runtime has started."""
        return RuntimeClient(self._ensure_stored(), self._name_of)

    # Looking

    def task(self, scheduler: SchedulerKey, task_id: Hashable) -> TaskInfo:
        found = self._started_engine.scheduler(scheduler)
        return describe_task(found.env, found.find(task_id))

    def tasks(self, scheduler: SchedulerKey) -> list[TaskInfo]:
        """The scheduler's tasks, and its last 100 evicted ones."""
        found = self._started_engine.scheduler(scheduler)
        return [describe_task(found.env, task) for task in found.listed()]

    def history(
        self,
        scheduler: SchedulerKey,
        task_id: Hashable = ALL,
        *,
        limit: int = 20,
        failed: bool = False,
    ) -> list[Run]:
        """The last runs of a task or of all a scheduler's, the newest first. It may ask a store."""
        check_reading(limit, failed)
        return self._started_engine.scheduler(scheduler).history(task_id, limit, failed)

    ahistory = twin(history)

    def metrics(self, scheduler: SchedulerKey) -> Metrics:
        return run_shielded(measure, self._started_engine.scheduler(scheduler))

    def tree(self, limit: int | None = None) -> Node:
        """The supervision tree. With `limit`, that many children each, the troubled ones first."""
        self._started_engine.env.forbid_inherited()
        root = self._started_engine.tree.root
        return dataclasses.replace(run_shielded(root.tree, limit), id="runtime")

    @property
    def _started_engine(self) -> Engine:
        if self._engine is None:
            raise NotRunning(NOT_STARTED)
        return self._engine

    def _configure(self, config: Config) -> Self:
        self._config, self._settings = config, config.runtime
        return self

    def _ensure_engine(self, loop: EventLoop) -> Engine:
        """It exists before it starts, so that a `stop` during the start has something to stop."""
        with self._making:
            if self._engine is None:
                node = self._settings.node or default_node_name()
                env = ExecutionEnv(ActorSystem(self._clock), loop, node, self)
                self._engine = Engine(self._settings, env, self._ensure_stored)
            return self._engine

    def _name_of(self, scheduler: object) -> str | None:
        with contextlib.suppress(TascError):
            return self._started_engine.scheduler(scheduler).name
        declared = self._config.schedulers if self._config else ()
        return next((each.spec.name for each in declared if each.spec.behaviour is scheduler), None)

    def _ensure_stored(self) -> Stored:
        from tasc.engine.stored import Stored

        if (url := self._settings.store) is None:
            raise TascError(
                'the runtime has no store; give it one, as in Runtime("sqlite:///tasc.db")'
            )
        with self._making:
            if self._stored is None:
                stored = Stored(url, self._settings.namespace, clock=self._clock)
                for spec in self._config.pools if self._config else ():
                    if spec.settings.durable:
                        stored.jobs.learn(spec)
                for each in self._config.schedulers if self._config else ():
                    stored.tasks.learn(each.spec.name, each.spec.settings.types or ())
                self._stored = stored
            return self._stored

    def _start(self, engine: Engine) -> Self:
        with self._starting:
            if engine.has_started:
                engine.check_running()
            else:
                run_or_repair(lambda: self._undo_start(engine), self._start_all, engine)
        return self

    def _undo_start(self, engine: Engine) -> None:
        may_try_again = not engine.has_started and not engine.is_stopping
        engine.begin_stop(0)
        _wait_for_stop(engine, engine.overrun_left)
        if may_try_again:
            self._engine = None

    def _start_all(self, engine: Engine) -> None:
        services: list[Service] = []
        if control := self._settings.control:
            from tasc.console.server import Server

            services.append(Server(engine, control if isinstance(control, Path) else None))
        run_shielded(engine.start, services)
        if (config := self._config) is None:
            return
        for spec in config.pools:
            run_shielded(engine.start_pool, spec)
        for declared in config.schedulers:
            run_shielded(engine.start_scheduler, declared.spec, declared.tasks)
        for subscriber in config.subscribers:
            try:
                ref = engine.start_child(subscriber.child)
            except StartFailed as error:
                raise TascError(f"a subscriber of the config file: {error}") from error.__cause__
            for name, task_id in subscriber.sources:
                engine.subscribe(name, task_id, ref, subscriber.delivery)
        for declared in config.schedulers:
            for task_id, args in declared.tasks.items():
                own = declared.schedules.get(task_id)
                engine.schedule(declared.spec.name, task_id, args, keywords=own)
            # Last, so that no stored task runs unheard or with old args.
            engine.scheduler(declared.spec.name).backend.resume_stored()


def configured(config: Config) -> Runtime:
    """For the command line, which adds to what a file declares."""
    return Runtime()._configure(config)


def engine_of(runtime: Runtime) -> Engine | None:
    return runtime._engine


def _wait_for_stop(engine: Engine, seconds_left: Callable[[], float]) -> bool:
    # In short waits, since on Windows nothing else lets Ctrl-C through.
    while not engine.has_stopped and (left := seconds_left()) > 0:
        block(engine.stop_waiters, lambda: engine.has_stopped, min(left, 1))
    return engine.has_stopped
