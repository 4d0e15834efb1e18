"""A runtime that has started: its tree, what is in it, and its orderly stop."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pykka
from pykka.messages import ProxyGetAttr

from supervisors import Child, ChildNotFound, Deadlock, StartFailed, SupervisorRef
from supervisors.lowlevel import Waiters, lifetime_of, safe_repr, wake_all
from tasc.engine.tree import Branch, Root
from tasc.errors import InvalidSetting, NotRunning, UnknownPool, UnknownScheduler, suggest
from tasc.execution import at_exit
from tasc.execution.call import log
from tasc.execution.env import ExecutionEnv
from tasc.jobs import shutdown as pool_closing
from tasc.jobs.node import PoolNode
from tasc.jobs.pool import Pool
from tasc.jobs.settings import PoolSpec
from tasc.settings.runtime import RuntimeSettings
from tasc.tasks import shutdown as closing
from tasc.tasks.backend import MemoryBackend
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.settings import SchedulerSpec
from tasc.tasks.supervisor import TaskSupervisor

if TYPE_CHECKING:
    from tasc.cluster.service import Cluster
    from tasc.runtime import Runtime

GRACE_SECONDS = 0.5
"""How long past its deadline a stop waits for cancelled calls to return and close."""


class Engine:
    def __init__(self, settings: RuntimeSettings, env: ExecutionEnv) -> None:
        self.settings, self.env = settings, env
        self.schedulers: dict[str, Scheduler] = {}
        self.pools: dict[str, Pool] = {}
        self.is_stopping = self.has_stopped = False
        self.stop_waiters: Waiters = []
        self._by_class: dict[type, Scheduler] = {}
        self._subscribers: dict[Hashable, Child] = {}
        self._deadline = math.inf
        self._naming = threading.Lock()  # Two schedulers must not take one name, or miss a stop.
        children = [
            Child("schedulers", Branch, ({},), evict_after="never"),
            Child("subscribers", Branch, (self._subscribers,), evict_after="never"),
            Child("pools", Branch, ({},), evict_after="never"),
        ]
        self._closers: list[Callable[[], object]] = []
        self.cluster: Cluster | None = None
        if settings.control:
            children.append(self._control_child(settings.control))
        if settings.store is not None:
            children.insert(0, self._store_child())
        try:
            self.root: SupervisorRef = Root.start(children, self._wind_down, system=env.system)
        except StartFailed as error:
            self._close_the_rest()
            raise error.__cause__ or error from None
        self._branches = {child.id: self.root.child(child.id) for child in children}
        lifetime_of(self.root).watch(self, lambda _reason: self._finish())
        at_exit.register(self._stop_at_exit)
        log.info("runtime_started", node=env.node)

    def _store_child(self) -> Child:
        from tasc.cluster.service import Cluster, StoreNode

        self.cluster = Cluster(self.settings, self.env)
        self._closers.append(functools.partial(self.cluster.close, 0))
        return Child("store", StoreNode, (self.cluster,), evict_after="never")

    def _control_child(self, control: bool | Path) -> Child:
        from tasc.console.server import ControlNode, Server

        server = Server(self, control if isinstance(control, Path) else None)
        self._closers.append(server.close)
        return Child("control", ControlNode, (server,), evict_after="never")

    @property
    def runtime(self) -> Runtime:
        assert self.env.runtime is not None
        return self.env.runtime

    def nodes(self) -> list[dict[str, Any]]:
        if self.cluster is not None:
            return self.cluster.nodes()
        owns = sum(len(each.tasks) for each in list(self.schedulers.values()))
        return [{"name": self.env.node, "owns": owns, "stands_by": 0, "is_this": True}]

    def store_state(self) -> dict[str, Any] | None:
        return None if self.cluster is None else self.cluster.state()

    def check_running(self) -> None:
        self.env.forbid_inherited()
        if self.is_stopping:
            raise NotRunning("the runtime has stopped; make a new one")

    def has_leftovers(self) -> bool:
        """Is any abandoned call or actor still running?"""
        executors = [each.executor for each in list(self.schedulers.values())]
        executors += [each._dispatcher.executor for each in list(self.pools.values())]
        return bool(self.env.system.abandoned) or any(each.abandoned for each in executors)

    # What is in the tree

    def scheduler(self, key: object) -> Scheduler:
        self.env.forbid_inherited()
        found = self._by_class.get(key) if isinstance(key, type) else None
        found = self.schedulers.get(key) if isinstance(key, str) else found
        if found is not None:
            return found
        self.check_running()
        names = [name for name, each in list(self.schedulers.items()) if each.behaviour is key]
        if names:
            raise UnknownScheduler(f"{key!r} has several schedulers; name one of {names}")
        name = getattr(key, "__name__", key)
        remedy = suggest(name, self.schedulers, "schedulers") if self.schedulers else ""
        raise UnknownScheduler(
            f"there is no scheduler {safe_repr(name)}; {remedy or 'call start_scheduler first'}"
        )

    def start_scheduler(self, spec: SchedulerSpec) -> Scheduler:
        backend = self.cluster.backend if self.cluster and spec.settings.shared else MemoryBackend
        scheduler = Scheduler(spec, self.env, backend)
        with self._naming:
            self.check_running()
            if self.schedulers.setdefault(spec.name, scheduler) is not scheduler:
                remedy = "a scheduler of this name is running; pass another name, or stop it first"
                raise InvalidSetting("name", spec.name, remedy)
            scheduler.backend.open()
            self._index_classes()
        child = Child(scheduler.name, TaskSupervisor, (scheduler,))
        self._add("schedulers", child)
        log.info("scheduler_started", scheduler=scheduler.name)
        return scheduler

    def stop_scheduler(self, scheduler: Scheduler) -> None:
        closing.start_no_more(scheduler)
        deadline = time.monotonic() + self.settings.stop_timeout
        self._remove_scheduler(scheduler, deadline)
        self._off_the_loop(
            lambda: closing.await_farewells(scheduler, deadline, time.monotonic() + GRACE_SECONDS)
        )

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            remedy = suggest(name, self.pools, "pools") if self.pools else "call start_pool first"
            raise UnknownPool(f"there is no pool {safe_repr(name)}; {remedy}")
        return self.pools[name]

    def start_pool(self, plan: PoolSpec) -> Pool:
        pool = Pool._within(plan, self.env)
        with self._naming:
            self.check_running()
            earlier = self.pools.get(plan.name)
            if earlier is not None and not (
                earlier._dispatcher.is_closed and earlier._dispatcher.table.is_empty()
            ):
                remedy = "a pool of this name is running; pass another name, or shut it down first"
                raise InvalidSetting("name", plan.name, remedy)
            self.pools[plan.name] = pool
        if earlier is not None:
            self._remove("pools", plan.name)
        self._add("pools", Child(plan.name, PoolNode, (pool._dispatcher,)))
        log.info("pool_started", pool=plan.name)
        return pool

    def start_child(self, child: Child) -> Any:
        self.check_running()
        return self._add("subscribers", child)

    def _add(self, branch: str, child: Child) -> Any:
        try:
            return self._branches[branch].start_child(child)
        except pykka.ActorDeadError:
            self.check_running()
            raise

    def _remove(self, branch: str, id: str) -> None:
        # A branch that is down has no child to stop, and the stopping root cannot wait for it.
        with contextlib.suppress(ChildNotFound, Deadlock, pykka.ActorDeadError):
            self._branches[branch].terminate_child(id)

    def _remove_scheduler(self, scheduler: Scheduler, deadline: float) -> None:
        self._remove("schedulers", scheduler.name)
        closing.end_tasks(scheduler, deadline)
        with self._naming:
            if self.schedulers.get(scheduler.name) is scheduler and not self.is_stopping:
                del self.schedulers[scheduler.name]
                self._index_classes()

    def _index_classes(self) -> None:
        classes = [each.behaviour for each in self.schedulers.values()]
        self._by_class = {
            each.behaviour: each
            for each in self.schedulers.values()
            if classes.count(each.behaviour) == 1 or each.name == each.behaviour.__name__
        }

    def _off_the_loop(self, wait: Callable[[], None]) -> None:
        if self.env.is_inside() or self.env.loop.is_current():
            self.env.system.workers.submit(wait)
        else:
            wait()

    # Stopping

    def begin_stop(self, timeout: float | None) -> None:
        seconds = self.settings.stop_timeout if timeout is None else timeout
        with self._naming:
            self._deadline = min(self._deadline, time.monotonic() + seconds)
            self.is_stopping = True
        for scheduler in list(self.schedulers.values()):
            scheduler.executor.draining = True  # Here, so that no run starts after this returns.
        lifetime_of(self.root).signal("shutdown")

    def _wind_down(self) -> None:
        self.begin_stop(None)
        log.info("runtime_stopping", node=self.env.node)
        schedulers = list(self.schedulers.values())
        for scheduler in schedulers:
            closing.start_no_more(scheduler)
        for scheduler in schedulers:
            self._until_deadline(scheduler.executor.wait_until_idle)
        if self.cluster is not None:
            self.cluster.connection.is_leaving = True
        for scheduler in schedulers:
            closing.name_unfinished(scheduler)
            self._remove_scheduler(scheduler, self._with_grace())
        if self.cluster is not None:
            self.cluster.close(self._with_grace())
        # Pools come last, since runs and subscribers hand them work.
        grace = time.monotonic() + GRACE_SECONDS
        for scheduler in schedulers:
            closing.await_farewells(scheduler, self._deadline, grace)
        self._let_subscribers_catch_up(max(self._deadline, grace + 0.1))
        self._stop_pools()

    def _stop_pools(self) -> None:
        dispatchers = [pool._dispatcher for pool in self.pools.values()]
        for dispatcher in dispatchers:
            pool_closing.begin_stop(dispatcher)
        for dispatcher in dispatchers:
            self._until_deadline(functools.partial(pool_closing.wait_until_empty, dispatcher))
        for dispatcher in dispatchers:
            pool_closing.end_stop(dispatcher)
        grace = time.monotonic() + GRACE_SECONDS
        for dispatcher in dispatchers:
            dispatcher.executor.wait_for_cancelled(grace)
            pool_closing.release(dispatcher)

    def _until_deadline(self, wait: Callable[[float], bool]) -> None:
        # In short waits, since a second `stop` may bring the deadline forward.
        while not wait(min(self._deadline, time.monotonic() + 0.1)):
            if time.monotonic() >= self._deadline:
                return

    def _with_grace(self) -> float:
        return max(self._deadline, time.monotonic() + GRACE_SECONDS)

    def _let_subscribers_catch_up(self, deadline: float) -> None:
        # A supervisor's shutdown overtakes the backlog. This question waits behind it.
        replies = {}
        for id in list(self._subscribers):
            with contextlib.suppress(ChildNotFound):
                ref = self._branches["subscribers"].child(id)
                replies[id] = ref, ref.ask(ProxyGetAttr(("actor_urn",)), block=False)
        for id, (ref, reply) in replies.items():
            try:
                reply.get(timeout=deadline - time.monotonic())
            except pykka.Timeout:
                log.warning(
                    "subscriber_behind_at_stop", child=id, unread=ref.actor_inbox.qsize() - 1
                )
            except pykka.ActorDeadError:
                continue

    def _finish(self) -> None:
        self.is_stopping = True
        at_exit.unregister(self._stop_at_exit)
        self._close_the_rest()
        self.env.loop.close()
        self.env.system.close()
        log.info("runtime_stopped", node=self.env.node)
        self.has_stopped = True
        wake_all(self.stop_waiters)

    def _close_the_rest(self) -> None:
        while self._closers:
            self._closers.pop()()

    def _stop_at_exit(self) -> None:
        self.begin_stop(None)
        lifetime_of(self.root).wait(self.settings.stop_timeout + 10)
