"""The front door."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Hashable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import pykka

from supervisors import ActorSystem, Child, Clock, Node, StartFailed
from supervisors.lowlevel import block, suspend
from tasc.engine.engine import Engine
from tasc.errors import InvalidSetting, NotRunning, TascError
from tasc.execution.env import ExecutionEnv, default_node_name
from tasc.execution.loop import EventLoop
from tasc.jobs.pool import Pool
from tasc.jobs.settings import pool_spec
from tasc.settings import options
from tasc.settings.durations import Duration
from tasc.settings.runtime import RuntimeSettings
from tasc.subscriptions.delivery import ActorSubscription, MailboxSubscription, key_of
from tasc.subscriptions.subscription import ALL, Delivery, Subscription, check_timeout
from tasc.tasks.behaviour import Message, TascBehaviour
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.settings import scheduler_spec
from tasc.tasks.views import Metrics, TaskInfo, describe_task, measure

if TYPE_CHECKING:
    from tasc.config import Config

SchedulerKey: TypeAlias = type[TascBehaviour[Any, Message]] | str
"""A scheduler's behaviour class, or its name."""

_PLAIN_DELIVERY = Delivery()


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
        self._starting = threading.RLock()  # Two threads must not start a tree each.

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], *, clock: Clock | None = None) -> Self:
        """The runtime that a TOML file declares. Raises `ConfigError`, having started nothing."""
        from tasc.config import load

        runtime, config = cls(clock=clock), load(path)
        runtime._config, runtime._settings = config, config.runtime
        return runtime

    # Starting and stopping

    def start(self) -> Self:
        """Start the tree, and all that the config file declares. Harmless while it is running."""
        return self._start(EventLoop())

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
        engine.begin_stop(timeout)
        if not is_inside:
            self.wait()

    async def astop(self, timeout: float | None = None) -> None:
        """Like `stop`, while the event loop goes on."""
        check_timeout(timeout)
        engine = self._engine
        if engine is not None and not engine.env.is_inherited:
            engine.begin_stop(timeout)
            if not engine.env.is_inside():
                await self.await_stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the runtime has stopped, and say whether it has."""
        check_timeout(timeout)
        engine = self._started_engine
        engine.env.forbid_inherited()
        if not engine.has_stopped and timeout != 0:
            engine.env.loop.forbid_blocking("wait()", "await await_stop()")
            if timeout is None and engine.env.is_inside():
                raise TascError("wait() in a callback would hold up the stop that it waits for")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # In short waits, since on Windows nothing else lets Ctrl-C through.
        while not engine.has_stopped and (left := deadline - time.monotonic()) > 0:
            block(engine.stop_waiters, lambda: engine.has_stopped, min(left, 1))
        return engine.has_stopped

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

        # Off the loop, since starting may wait for a store or a worker process.
        return await asyncio.to_thread(self._start, EventLoop(asyncio.get_running_loop()))

    async def __aexit__(self, *_: object) -> None:
        await self.astop()

    # Schedulers and tasks

    def start_scheduler(
        self,
        behaviour: type[TascBehaviour],
        *,
        name: str | None = None,
        factory: Callable[[], TascBehaviour] | None = None,
        **settings: Any,
    ) -> str:
        """Start a scheduler, and return its name. It needs `interval` or `cron`, and `timeout`."""
        engine = self._started_engine
        engine.check_running()
        scheduler = engine.start_scheduler(scheduler_spec(behaviour, name, factory, settings))
        scheduler.backend.resume_stored()
        return scheduler.name

    def stop_scheduler(self, scheduler: SchedulerKey) -> None:
        """End a scheduler's tasks on this node. No message follows the return."""
        self._started_engine.stop_scheduler(self._started_engine.scheduler(scheduler))

    def schedule(
        self,
        scheduler: SchedulerKey[Message],
        task_id: Hashable,
        args: Any = (),
        *,
        subscriber: pykka.ActorRef[Any] | None = None,
        detached: bool = False,
        **delivery: Any,
    ) -> Subscription[Message]:
        """Start the task or join it, which calls its `init`. It never blocks."""
        found = self._open_scheduler(scheduler)
        if type(detached) is not bool:
            raise InvalidSetting("detached", detached, "use true or false")
        if task_id is ALL:
            raise InvalidSetting("task_id", task_id, "only subscribe() takes it; give an id")
        new = _new_subscription(found, task_id, subscriber, delivery, detached)
        return _followed(new, found.schedule(new, args, detached))

    def subscribe(
        self,
        scheduler: SchedulerKey[Message],
        task_id: Hashable = ALL,
        *,
        subscriber: pykka.ActorRef[Any] | None = None,
        **delivery: Any,
    ) -> Subscription[Message]:
        """Listen to one task or to all, now and later. It calls no `init`, and keeps none alive."""
        found = self._open_scheduler(scheduler)
        new = _new_subscription(found, task_id, subscriber, delivery, False)
        return _followed(new, found.subscribe(new))

    def unschedule(
        self,
        scheduler: SchedulerKey,
        task_id: Hashable,
        subscriber: pykka.ActorRef[Any] | Subscription[Any],
    ) -> None:
        """Close that subscriber's subscription. Harmless if it has none."""
        subscription = self._started_engine.scheduler(scheduler).subscription_of(
            task_id, key_of(subscriber)
        )
        if subscription is not None:
            subscription.close()

    def stop_task(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """End the task for every subscriber, and cancel a run in progress."""
        self._open_scheduler(scheduler).command(task_id, "stop")

    def pause(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """Start no due run until `resume`. A run in progress goes on."""
        self._open_scheduler(scheduler).command(task_id, "pause")

    def resume(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """Let a paused task go on. `misfire` decides about the due times that it missed."""
        self._open_scheduler(scheduler).command(task_id, "resume")

    def trigger(
        self, scheduler: SchedulerKey, task_id: Hashable, *, due: datetime | None = None
    ) -> None:
        """Run the task once now, even if paused. `due` is what `tasc.current().due` will say."""
        if due is not None and (not isinstance(due, datetime) or due.utcoffset() is None):
            raise InvalidSetting("due", due, "pass a datetime with a time zone")
        wall_time = None if due is None else due.timestamp()
        self._open_scheduler(scheduler).command(task_id, "trigger", wall_time)

    def start_child(self, child: Child) -> Any:
        """Put an actor in the tree, and return a ref that follows it across restarts."""
        return self._started_engine.start_child(child)

    # Pools

    def start_pool(self, name: str, size: int = 100, **settings: Any) -> Pool:
        """Start a pool in the tree. It takes the settings of `Pool`."""
        return self._started_engine.start_pool(pool_spec(name, {"size": size, **settings}))

    def pool(self, name: str) -> Pool:
        return self._started_engine.pool(name)

    # Looking

    def task(self, scheduler: SchedulerKey, task_id: Hashable) -> TaskInfo:
        return describe_task(self._started_engine.scheduler(scheduler).find(task_id))

    def tasks(self, scheduler: SchedulerKey) -> list[TaskInfo]:
        """The scheduler's tasks, and its last 100 evicted ones."""
        return [describe_task(task) for task in self._started_engine.scheduler(scheduler).listed()]

    def metrics(self, scheduler: SchedulerKey) -> Metrics:
        return measure(self._started_engine.scheduler(scheduler))

    def tree(self, limit: int | None = None) -> Node:
        """The supervision tree. With `limit`, that many children each, the troubled ones first."""
        self._started_engine.env.forbid_inherited()
        return dataclasses.replace(self._started_engine.root.tree(limit), id="runtime")

    @property
    def _started_engine(self) -> Engine:
        if self._engine is None:
            raise NotRunning("the runtime has not started; use `with tasc.Runtime() as rt:`")
        return self._engine

    def _open_scheduler(self, key: object) -> Scheduler:
        engine = self._started_engine
        if engine.is_stopping:
            engine.check_running()
        return engine.scheduler(key)

    def _start(self, loop: EventLoop, before_tasks: Callable[[], object] = bool) -> Self:
        with self._starting:
            if self._engine is not None:
                self._engine.check_running()
                return self
            node = self._settings.node or default_node_name()
            env = ExecutionEnv(ActorSystem(self._clock), loop, node, self)
            try:
                self._engine = Engine(self._settings, env)
                if self._config is not None:
                    self._start_declared(self._config, before_tasks)
            except BaseException:
                self.stop(0)
                env.system.close()
                raise
        return self

    def _start_declared(self, config: Config, before_tasks: Callable[[], object]) -> None:
        for plan in config.pools:
            self._started_engine.start_pool(plan)
        schedulers = [self._started_engine.start_scheduler(each.spec) for each in config.schedulers]
        for subscriber in config.subscribers:
            try:
                ref = self.start_child(subscriber.child)
            except StartFailed as error:
                raise TascError(f"a subscriber of the config file: {error}") from error.__cause__
            for name, task_id in subscriber.sources:
                self.subscribe(name, task_id, subscriber=ref, **subscriber.delivery)
        before_tasks()
        for scheduler, declared in zip(schedulers, config.schedulers, strict=True):
            scheduler.declared = declared.tasks
            for task_id, args in declared.tasks.items():
                self.schedule(scheduler.name, task_id, args, detached=True)
            scheduler.backend.resume_stored()  # Last, so that none runs unheard or with old args.


def _new_subscription(
    scheduler: Scheduler,
    task_id: Hashable,
    subscriber: object,
    values: dict[str, Any],
    detached: bool,
) -> Subscription[Any]:
    if task_id is not ALL:
        scheduler.check_id(task_id)
    delivery = options.read(Delivery, values) if values else _PLAIN_DELIVERY
    if subscriber is None:
        return MailboxSubscription(scheduler, task_id, delivery, detached)
    return ActorSubscription(scheduler, task_id, delivery, subscriber)


def _followed(new: Subscription[Any], accepted: Subscription[Any]) -> Subscription[Any]:
    if accepted is new and isinstance(new, ActorSubscription):
        new.follow_subscriber()
    return accepted
