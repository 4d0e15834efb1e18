"""The front door. `Runtime` checks each call, and hands it to its launcher or its engine."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from datetime import datetime
from types import CodeType, EllipsisType
from typing import Any, Literal, ParamSpec, Protocol, Self, TypeAlias, TypeVar, Unpack, overload

import pykka

from supervisors import Child, Clock, Node
from supervisors.lowlevel import block, run_shielded, suspend
from tasc import decorators, options
from tasc.client import Client, RuntimeClient
from tasc.config.declarations import Config, Declarations, declare_pool
from tasc.decorators import JobDecorator, JobFunction
from tasc.engine.applying import Ending, Signals, restart_at_changes, tuned_collector
from tasc.engine.engine import NOT_STARTED, Engine
from tasc.errors import InvalidSetting, NotRunning, TascError, UnknownScheduler, UnknownTask
from tasc.execution.env import Hook, forbid_blocking, is_on_a_loop, off_the_loop, twin
from tasc.jobs.pool import Pool
from tasc.jobs.settings import DeclaredJobOptions, PoolOptions, SizedPoolOptions, pool_spec
from tasc.launcher import Launcher, wait_for_stop
from tasc.options import Duration, RuntimeSettings, check_timeout, plain_name, read_one
from tasc.schedules import ScheduleOptions, read_changes
from tasc.subscriptions import ALL, DeliveryOptions, Event, Message, Subscription, key_of
from tasc.tasks.backend import MemoryBackend
from tasc.tasks.behaviour import (
    Interval,
    SchedulerOptions,
    TascBehaviour,
    check_loadable,
    scheduler_spec,
)
from tasc.tasks.mail import DeadLetter, MemoryPost, check_is_dead_letter, read_sending
from tasc.tasks.stats import Run, check_reading
from tasc.tasks.views import Metrics, TaskInfo, describe_task, measure

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
B = TypeVar("B", bound=type[TascBehaviour[Any, Any]])


class Function(Protocol):
    """Unlike `Callable`, it leaves out classes, from which the type of messages is inferred."""

    @property
    def __code__(self) -> CodeType: ...


SchedulerKey: TypeAlias = type[TascBehaviour[Any, Message]] | str | Function
"""A scheduler's behaviour class, its function or its name."""

ActorKey: TypeAlias = type[TascBehaviour[Any, Any]] | str

Subscriber: TypeAlias = pykka.ActorRef[Any] | None


class JoinOptions(DeliveryOptions, ScheduleOptions, total=False):
    """The keywords of `schedule`."""


class Runtime:
    """Runs schedulers, subscribers and pools under one supervision tree.

    It is inert until `start()`, `with` or `async with`. Every method may be called from any thread.
    A coroutine also has `ahistory`, `adead_letters`, `aredeliver` and `adiscard`.

    Args:
        store: The URL of a SQLite file or a PostgreSQL database. Without one, all is in memory.
        node: This node's name. The default is `HOST:PID`.
        namespace: Nodes share tasks and jobs only within one.
        lease: About how long a node that is cut off keeps its work.
        stop_timeout: How long a stop waits for calls in progress.
        control: The socket for `tasc repl`: true, false or a path. It is on under `tasc run`.
        clock: A `tasc.testing.ManualClock`, for a test.
        pools: The settings of each pool, by its name.
        setup: Called once at the start, and once in each worker process.
        around: Functions of `tasc.current()`, whose context managers wrap every call.
        metrics: The `"HOST:PORT"` at which to serve Prometheus.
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
        pools: Mapping[str, SizedPoolOptions] | None = None,
        setup: Callable[[], object] | None = None,
        around: Sequence[Hook] = (),
        metrics: str | None = None,
    ) -> None:
        values = {"node": node, "namespace": namespace, "lease": lease, "control": control}
        values |= {"store": store, "stop_timeout": stop_timeout, "metrics": metrics}
        settings = options.read(RuntimeSettings, {**values, "setup": setup, "around": around})
        if not isinstance(clock, Clock | None):
            raise InvalidSetting("clock", clock, "pass a tasc.testing.ManualClock, or nothing")
        if not isinstance(pools, Mapping | None):
            raise InvalidSetting("pools", pools, 'pass a dict, as in {"mail": {"size": 5}}')
        has_store, given = settings.store is not None, (pools or {}).items()
        declared = {name: declare_pool(name, each, has_store) for name, each in given}
        self._stand_in: Launcher | None = None
        self._declare(Config(settings, pools=declared), clock)

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        clock: Clock | None = None,
        store: str | EllipsisType | None = ...,
    ) -> Self:
        """The runtime that a TOML file declares. Raises `ConfigError`, having started nothing.

        `store` stands in for the file's, and `None` keeps all in memory.
        """
        from tasc.config.file import load

        runtime, config = cls(clock=clock), load(path, store)
        runtime._declare(config, clock)
        return runtime

    # Declaring

    # fmt: off
    def every(
        self, interval: Interval, /, *, name: str | None = None,
        factory: Callable[[], TascBehaviour] | None = None, **settings: Unpack[SchedulerOptions],
    ) -> Callable[[F], F]:
        """Decorate a function or a behaviour, to have it run at this fixed rate."""
        return self._scheduling("interval", interval, name, factory, {"mode": "rate", **settings})

    def cron(
        self, line: str, /, *, name: str | None = None,
        factory: Callable[[], TascBehaviour] | None = None, **settings: Unpack[SchedulerOptions],
    ) -> Callable[[F], F]:
        """Decorate a function or a behaviour, to have it run at the times of a cron line."""
        return self._scheduling("cron", line, name, factory, {**settings})

    @overload
    def actor(self, behaviour: B, /) -> B: ...
    @overload
    def actor(
        self, /, *, name: str | None = None, factory: Callable[[], TascBehaviour] | None = None,
        **settings: Unpack[SchedulerOptions],
    ) -> Callable[[B], B]: ...
    def actor(
        self, behaviour: Any = None, /, *, name: str | None = None, factory: object = None,
        **settings: Any,
    ) -> Any:
        """Decorate a behaviour that has `on_receive`. A task's first message makes it."""

        def declare(behaviour: B) -> B:
            given = self._with_defaults(settings)
            self._launcher.add_scheduler(decorators.declare_actor(behaviour, name, factory, given))
            return behaviour

        return declare if behaviour is None else declare(behaviour)

    @overload
    def job(
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> JobFunction[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def job(self, function: Callable[P, T], /) -> JobFunction[P, T, T]: ...
    @overload
    def job(
        self, /, *, pool: str = "default", name: str | None = None,
        **options: Unpack[DeclaredJobOptions],
    ) -> JobDecorator: ...
    # fmt: on
    def job(
        self, function: Any = None, /, *, pool: str = "default", name: Any = None, **options: Any
    ) -> Any:
        """Decorate a function, to give it `queue`, `aqueue` and `using`."""

        def declare(function: F) -> F:
            handlers = decorators.handlers_of_job(function, name, options)
            self._launcher.check_pool_name(pool)
            self._launcher.add_jobs(pool, handlers)
            own_name = next(iter(handlers))
            decorators.make_queueable(function, own_name, options, lambda: self._pool_for(pool))
            return function

        read_one("pool", pool, plain_name)
        return declare if function is None else declare(function)

    # Starting and stopping

    def run(
        self,
        *,
        pools: Sequence[str] | None = None,
        schedulers: bool = True,
        drain: bool = False,
        reload: bool = False,
    ) -> None:
        """Start, block until SIGINT or SIGTERM, and stop in order. SIGHUP reloads a config file.

        It runs only the durable `pools` that are named, and without `schedulers` no task. With
        `drain` it returns once no job is ready or running. With `reload` it runs the program as a
        child, and again whenever a source file changes.
        """
        if threading.current_thread() is not threading.main_thread():
            raise TascError("only the main thread gets signals; use start() and wait() here")
        for name, value in ("schedulers", schedulers), ("drain", drain), ("reload", reload):
            read_one(name, value, options.flag)
        self._launcher.take_role(pools, schedulers)
        if reload and self._engine is not None:
            raise InvalidSetting("reload", True, "it has started; call run() in place of start()")
        with Signals() as signals, tuned_collector():
            if reload and signals.restarter is None:
                sys.exit(restart_at_changes(signals, "reload"))
            signals.take_sighup()
            with self:
                self._wait_until(Ending(self._started_engine, signals, drain).has_come)

    def _wait_until(self, is_over: Callable[[], bool]) -> None:
        """A function of its own: on 3.13, an exception at the condition would skip a `with`."""
        while not is_over():
            self.wait(0.1)

    def start(self) -> Self:
        """Start the tree, and all that the config file declares. Harmless while it is running."""
        self._launcher.start(self._launcher.ensure_engine())
        return self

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
            engine.env.forbid_blocking("stop()", "await astop()")
        run_shielded(engine.begin_stop, timeout)
        if not is_inside:
            wait_for_stop(engine, engine.overrun_left)

    async def astop(self, timeout: float | None = None) -> None:
        """Like `stop`, while the event loop goes on."""
        import asyncio

        check_timeout(timeout)
        engine = self._engine
        if engine is None or engine.env.is_inherited:
            return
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
            engine.env.forbid_blocking("wait()", "await await_stop()")
            if timeout is None and engine.env.is_inside():
                raise TascError("wait() in a callback would hold up the stop that it waits for")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return wait_for_stop(engine, lambda: deadline - time.monotonic())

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

        engine = self._launcher.ensure_engine(asyncio.get_running_loop())
        was_running = engine.has_started
        try:  # Off the loop, since starting may wait for a store or a worker process.
            await asyncio.to_thread(self._launcher.start, engine)
        except asyncio.CancelledError:
            if not was_running:  # No `__aexit__` will follow.
                await self.astop(0)
            raise
        return self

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
        """Start a scheduler, and return its name.

        It needs `timeout`, and unless its behaviour has `on_receive`, also `interval` or `cron`.
        """
        engine = self._started_engine
        engine.check_running()
        spec = scheduler_spec(behaviour, name, factory, self._with_defaults(settings))
        check_loadable(spec, engine.settings.setup)
        run_shielded(lambda: engine.start_scheduler(spec).backend.resume_stored())
        return spec.name

    def stop_scheduler(self, scheduler: SchedulerKey) -> None:
        """End a scheduler's tasks on this node. No message follows the return."""
        engine = self._started_engine
        engine.stop_scheduler(engine.scheduler(scheduler))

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
        subscription = found.joins.subscription_of(task_id, key_of(subscriber))
        if subscription is not None:
            subscription.close()

    def reschedule(
        self, scheduler: SchedulerKey, task_id: Hashable, **schedule: Unpack[ScheduleOptions]
    ) -> None:
        """Change these parts of the task's own schedule. With none, it has none again."""
        found = self._started_engine.open_scheduler(scheduler)
        run_shielded(found.reschedule, task_id, read_changes(schedule))

    def stop_task(self, scheduler: SchedulerKey, task_id: Hashable) -> None:
        """End the task for every subscriber, and cancel a run in progress."""
        found = self._started_engine.open_scheduler(scheduler)
        try:
            found.command(task_id, "stop")
        except UnknownTask:  # So far it may be only the messages that wait for it.
            if not found.spec.takes_mail:
                raise
            if (post := self._post_of(scheduler)) is None:
                self.client.stop_task(found.name, task_id)
            elif not post.bury_delayed(task_id):
                raise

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

    # Messages to a task. With a store, these are the client's calls.

    def tell(
        self,
        scheduler: ActorKey,
        task_id: Hashable,
        message: Any,
        *,
        delay: Duration | None = None,
        once: Hashable = None,
        connection: object = None,
    ) -> None:
        """Send a task a message, for its `on_receive`. With a store it returns after its commit."""
        if (post := self._post_of(scheduler, connection)) is not None:
            post.check(task_id)
            post.send(read_sending(task_id, message, delay, once))
            return
        if connection is None:
            forbid_blocking("tell()", "await atell()")
        self._await_commands(scheduler, task_id)
        self.client.tell(scheduler, task_id, message, delay=delay, once=once, connection=connection)

    async def atell(
        self,
        scheduler: ActorKey,
        task_id: Hashable,
        message: Any,
        *,
        delay: Duration | None = None,
        once: Hashable = None,
        connection: object = None,
    ) -> None:
        """Like `tell`, while the event loop goes on."""
        options: dict[str, Any] = {"delay": delay, "once": once, "connection": connection}
        if self._post_of(scheduler, connection) is not None:
            self.tell(scheduler, task_id, message, **options)
            return
        await off_the_loop(lambda: self._await_commands(scheduler, task_id))
        await self.client.atell(scheduler, task_id, message, **options)

    def ask(
        self, scheduler: ActorKey, task_id: Hashable, message: Any, timeout: float | None
    ) -> Any:
        """Send a message, and return the task's reply, or `None`, once that is committed.

        It raises what made the message a dead letter, or `TimeoutError` after so many seconds.
        """
        if is_on_a_loop():
            raise TascError("ask() would block the event loop; use await aask()")
        if (post := self._post_of(scheduler)) is None:
            self._await_commands(scheduler, task_id)
            return self.client.ask(scheduler, task_id, message, timeout)
        with post.asked(task_id, message, timeout) as answer:
            block(answer.waiters, answer.is_ready, timeout)
        return answer.take()

    async def aask(
        self, scheduler: ActorKey, task_id: Hashable, message: Any, timeout: float | None
    ) -> Any:
        """Like `ask`, while the event loop goes on."""
        import asyncio

        if (post := self._post_of(scheduler)) is None:
            await off_the_loop(lambda: self._await_commands(scheduler, task_id))
            return await self.client.aask(scheduler, task_id, message, timeout)
        with post.asked(task_id, message, timeout) as answer, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await suspend(answer.waiters, answer.is_ready)
        return answer.take()

    def dead_letters(
        self, scheduler: ActorKey, task_id: Hashable = ALL, *, limit: int = 100
    ) -> list[DeadLetter]:
        """The messages that were not handled. Each task's come in the order of their sending."""
        if (post := self._post_of(scheduler)) is None:
            return self.client.dead_letters(scheduler, task_id, limit=limit)
        return post.list_dead(task_id, read_one("limit", limit, options.count(1)))

    def redeliver(self, letter: DeadLetter) -> None:
        """Send a dead letter to its task again."""
        check_is_dead_letter(letter)
        (self._post_of(letter.scheduler) or self.client).redeliver(letter)

    def discard(self, letter: DeadLetter) -> None:
        """Delete a dead letter."""
        check_is_dead_letter(letter)
        (self._post_of(letter.scheduler) or self.client).discard(letter)

    adead_letters = twin(dead_letters)
    aredeliver = twin(redeliver)
    adiscard = twin(discard)

    def _post_of(self, scheduler: object, connection: object = None) -> MemoryPost | None:
        """`None` if its mail goes through the store."""
        if self._launcher.settings.store is not None and self._engine is None:
            return None
        engine = self._started_engine
        if not engine.role.runs_schedulers and self._launcher.leaves_out_scheduler(scheduler):
            return None
        try:
            backend = engine.scheduler(scheduler).backend
        except UnknownScheduler as error:
            if self._launcher.settings.store is None:
                raise
            raise UnknownScheduler(f"{error}; if another program runs it, use rt.client") from None
        if not isinstance(backend, MemoryBackend):
            return None
        if connection is not None:
            raise InvalidSetting("connection", ..., "this scheduler has no store; leave it out")
        return backend.post

    def _await_commands(self, scheduler: object, task_id: Hashable) -> None:
        """A message must not overtake this runtime's own `schedule` or `stop_task`."""
        if self._engine is not None and not self._launcher.leaves_out_scheduler(scheduler):
            found = self._engine.scheduler(scheduler)
            found.table.check_id(task_id)
            found.backend.await_commands(task_id)

    # Pools

    def start_pool(
        self, name: str, size: int | None = None, **settings: Unpack[PoolOptions]
    ) -> Pool:
        """Start a pool in the tree. It takes the settings of `Pool`, and can be `durable`."""
        engine = self._started_engine
        spec = pool_spec(name, settings if size is None else {"size": size, **settings})
        if spec.settings.durable:
            spec = engine.declarations.with_handlers(spec)
        return run_shielded(engine.start_pool, spec).pool

    def pool(self, name: str) -> Pool:
        """The pool of this name. Raises `UnknownPool`."""
        engine = self._started_engine
        if name not in engine.pools and self._launcher.leaves_out_pool(name):
            return self.client.pool(name)
        return engine.pool(name).pool

    @property
    def client(self) -> Client:
        """The client of this runtime's store. It works whether or not the runtime has started."""
        self._launcher.ensure_stored()
        return RuntimeClient(lambda: self._launcher.ensure_stored(), self._name_of)

    # Looking

    def task(self, scheduler: SchedulerKey, task_id: Hashable) -> TaskInfo:
        """The task as it is now. Raises `UnknownTask`."""
        found = self._started_engine.scheduler(scheduler)
        return describe_task(found.table.find(task_id))

    def tasks(self, scheduler: SchedulerKey) -> list[TaskInfo]:
        """The scheduler's tasks, and its last 100 evicted ones."""
        found = self._started_engine.scheduler(scheduler)
        return [describe_task(task) for task in found.table.listed()]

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
        """The scheduler's counts and times on this node."""
        return run_shielded(measure, self._started_engine.scheduler(scheduler))

    def tree(self, limit: int | None = None) -> Node:
        """The supervision tree. With `limit`, that many children each, the troubled ones first."""
        self._started_engine.env.forbid_inherited()
        root = self._started_engine.tree.root
        return dataclasses.replace(run_shielded(root.tree, limit), id="runtime")

    @property
    def _launcher(self) -> Launcher:
        return self._stand_in or self._own

    @property
    def _engine(self) -> Engine | None:
        return self._launcher.engine

    @property
    def _started_engine(self) -> Engine:
        if (engine := self._launcher.engine) is None:
            raise NotRunning(f"{NOT_STARTED}, or `rt.client` in a process that runs no work")
        return engine

    def _declare(self, config: Config, clock: Clock | None) -> None:
        self._own = Launcher(self, Declarations(config), config.runtime, clock)

    def _scheduling(
        self, key: str, value: object, name: str | None, factory: object, settings: dict[str, Any]
    ) -> Callable[[F], F]:
        if callable(value):
            example = 'every("5m")' if key == "interval" else 'cron("0 6 * * *")'
            raise InvalidSetting(key, ..., f"it is missing; write @rt.{example}")
        if key in settings:
            raise InvalidSetting(key, settings[key], f"it is given twice; keep only {value!r}")

        def declare(subject: F) -> F:
            given = self._with_defaults(settings | {key: value})
            declared = decorators.declare_scheduler(subject, name, factory, given)
            self._launcher.add_scheduler(declared)
            return subject

        return declare

    def _with_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        """A web framework has defaults of its own for a scheduler's settings."""
        return given

    def _pool_for(self, name: str) -> Pool:
        if self._launcher.declarations.would_be_durable(name):
            return self.client.pool(name)
        if self._engine is None:
            raise NotRunning(f"pool {name!r} is in memory, and {NOT_STARTED}, or give it a store")
        return self.pool(name)

    def _name_of(self, scheduler: object) -> str | None:
        with contextlib.suppress(TascError):
            return self._started_engine.scheduler(scheduler).name
        return None if isinstance(scheduler, str) else self._launcher.name_of(scheduler)

    @contextlib.contextmanager
    def _standing_in(self, settings: RuntimeSettings, clock: Clock) -> Iterator[None]:
        """A web framework adds what its tests need."""
        self._stand_in = dataclasses.replace(
            self._own, settings=settings, clock=clock, new_services=(), is_under_test=True
        )
        try:
            yield
        finally:
            self._stand_in = None


def launcher_of(runtime: Runtime) -> Launcher:
    return runtime._launcher


def standing_in(
    runtime: Runtime, settings: RuntimeSettings, clock: Clock
) -> contextlib.AbstractContextManager[None]:
    """Meanwhile the runtime is one that has not started, with these in place of its own."""
    return runtime._standing_in(settings, clock)
