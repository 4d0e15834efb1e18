"""The supervisors at the top of a runtime's tree, and the order in which its parts stop.

Deadlines are on `time.monotonic()`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import pykka
from pykka.messages import ProxyCall, ProxyGetAttr

from supervisors import (
    ActorSystem,
    Child,
    ChildNotFound,
    DynamicSupervisor,
    Node,
    StartFailed,
    Supervisor,
    kill,
)
from supervisors.lowlevel import ChildExit, Reason, children_of, lifetime_of, snapshot_of, summary
from tasc.jobs.memory_pool import MemoryPoolRun
from tasc.jobs.pool import PoolRun
from tasc.log import log
from tasc.tasks.backend import MemoryBackend
from tasc.tasks.mail import finish_mail
from tasc.tasks.scheduler import Scheduler, await_terminates

if TYPE_CHECKING:
    from tasc.cluster.connection import StoreConnection

BRANCHES = ("schedulers", "subscribers", "pools")
KEPT_EVICTIONS = 100
GRACE_SECONDS = 0.5
"""What each step of a stop gets once the deadline has passed, for cancelled calls to close."""
MAX_OVERRUN_SECONDS = 5.0
"""Whatever happens, nobody waits for a stop for longer than this past its deadline."""


class Tree:
    def __init__(
        self,
        first: Sequence[Child],
        last: Sequence[Child],
        wind_down: Callable[[], object],
        system: ActorSystem,
    ) -> None:
        self.evicted_subscribers: dict[Hashable, Reason] = {}
        self._workers = system.workers
        records = {"subscribers": self.evicted_subscribers}
        branches = [
            Child(name, Branch, ({}, records.get(name, {})), evict_after="never")
            for name in BRANCHES
        ]
        try:
            self.root = Root.start([*first, *branches, *last], wind_down, system=system)
        except StartFailed as error:
            raise error.__cause__ or error from None
        self.branches: dict[str, Any] = {name: self.root.child(name) for name in BRANCHES}

    def add(self, branch: str, child: Child) -> pykka.Future[Any]:
        return self._ask(branch, "start_child", child)

    def remove(self, branch: str, id: str) -> pykka.Future[Any]:
        return self._ask(branch, "terminate_child", id)

    def remove_scheduler(self, name: str, deadline: float) -> None:
        reply, branch = self.remove("schedulers", name), self.branches["schedulers"]
        # A branch that is down has no child to stop, and may never be back to reply.
        while time.monotonic() < deadline and lifetime_of(branch).reason is None:
            with contextlib.suppress(pykka.Timeout):
                with contextlib.suppress(ChildNotFound, pykka.ActorDeadError):
                    reply.get(timeout=0.05)
                return

    def let_subscribers_catch_up(self, deadline: float) -> None:
        # A supervisor's shutdown overtakes the backlog. This question waits behind it.
        question = ProxyGetAttr(("actor_urn",))
        refs = children_of(self.branches["subscribers"])
        replies = {id: ref.ask(question, block=False) for id, ref in refs.items()}
        for id, reply in replies.items():
            try:
                reply.get(timeout=deadline - time.monotonic())
            except pykka.Timeout:
                unread = refs[id].actor_inbox.qsize() - 1
                log.warning("subscriber_behind_at_stop", child=id, unread=unread)
            except pykka.ActorDeadError:
                continue

    def stop(self, deadline: Deadline) -> None:
        root = lifetime_of(self.root)
        root.signal("shutdown")
        if not deadline.wait(lambda at: root.wait(at - time.monotonic()), after_grace()):
            self._kill_what_hangs()

    def _kill_what_hangs(self) -> None:
        """Kill the subscribers, from the leaves up, until the stopping root is free to end."""
        levels: list[list[Any]] = [[self.root], [self.branches["subscribers"]]]
        while below := [child for ref in levels[-1] for child in children_of(ref).values()]:
            levels.append(below)
        for level in reversed(levels):
            for ref in level:  # On a worker, since pykka calls log handlers as an actor ends.
                self._workers.submit(functools.partial(_kill_if_alive, ref))
            if lifetime_of(self.root).wait(0.1):
                return

    def _ask(self, branch: str, method: str, argument: object) -> pykka.Future[Any]:
        ref: pykka.ActorRef[Any] = self.branches[branch]
        return ref.ask(ProxyCall((method,), (argument,), {}), block=False)


def _kill_if_alive(ref: pykka.ActorRef[Any]) -> None:
    with contextlib.suppress(pykka.ActorDeadError):
        kill(ref)


class Root(Supervisor):
    """However it is stopped, `ActorRegistry.stop_all` included, the runtime winds down first."""

    use_daemon_thread = True

    def __init__(self, children: Sequence[Child], wind_down: Callable[[], object]) -> None:
        super().__init__(children)
        self._wind_down = wind_down

    def on_stop(self) -> None:
        self._wind_down()

    def describe(self, node: Node, limit: int | None) -> Node:
        # A limit is for what users add, and must not hide a whole branch.
        branches = [snapshot_of(ref, limit) for ref in children_of(self.actor_ref).values()]
        return dataclasses.replace(super().describe(node, 0), children=tuple(branches))


class Branch(DynamicSupervisor):
    """Unlike a plain supervisor, it puts back after a restart the children that were added."""

    registered = False

    def __init__(self, specs: dict[Hashable, Child], evicted: dict[Hashable, Reason]) -> None:
        super().__init__()
        self._specs, self._evicted = specs, evicted

    def initial_children(self) -> Sequence[Child]:
        return list(self._specs.values())

    def start_child(self, child: Child) -> Any:
        ref = super().start_child(child)
        self._evicted.pop(child.id, None)
        if child.restart != "temporary":
            self._specs[child.id] = child
        return ref

    def terminate_child(self, id: Hashable) -> None:
        self._specs.pop(id, None)
        if self._evicted.pop(id, None) is None:
            super().terminate_child(id)

    def eviction_limit(self, child: Child) -> Any:
        # With a shared restart intensity, one crashing child would take the others down with it.
        return child.evict_after or "never"

    def on_child_exit(self, exit: ChildExit) -> None:
        super().on_child_exit(exit)
        if exit.decision != "restart":
            self._specs.pop(exit.child.id, None)
        if exit.decision == "evict":
            self._evicted[exit.child.id] = exit.reason
            for id in list(self._evicted)[:-KEPT_EVICTIONS]:
                del self._evicted[id]

    def describe(self, node: Node, limit: int | None) -> Node:
        node = super().describe(node, limit)
        evicted = [evicted_node(*pair) for pair in self._evicted.copy().items()]
        counts = (*node.counts, ("evicted", len(evicted))) if evicted else node.counts
        return dataclasses.replace(node, children=(*evicted, *node.children)[:limit], counts=counts)


def evicted_node(id: Hashable, reason: Reason) -> Node:
    return Node(id=id, kind="worker", status="evicted", last_error=summary(reason))


def after_grace() -> float:
    return time.monotonic() + GRACE_SECONDS


class Deadline:
    """When a stop must be over. A second stop may bring that forward."""

    def __init__(self) -> None:
        self.at = math.inf

    def limit_to(self, seconds: float) -> None:
        self.at = min(self.at, time.monotonic() + seconds)

    def or_grace(self) -> float:
        return max(self.at, after_grace())

    def wait(self, wait_until: Callable[[float], bool], at_least: float = 0.0) -> bool:
        """Call `wait_until` in short steps, until it is true or the deadline has passed."""
        while not wait_until(min(max(self.at, at_least), time.monotonic() + 0.1)):
            if time.monotonic() >= max(self.at, at_least):
                return False
        return True


def wind_down(
    tree: Tree,
    schedulers: list[Scheduler],
    pools: Sequence[PoolRun],
    store: StoreConnection | None,
    remove_scheduler: Callable[[Scheduler, float], object],
    deadline: Deadline,
) -> None:
    """The order in which a runtime's parts stop, before its tree does."""
    _finish_mail(schedulers, deadline)
    for scheduler in schedulers:
        scheduler.start_no_more()
    for scheduler in schedulers:
        deadline.wait(scheduler.executor.wait_until_idle)
    if store is not None:
        store.is_leaving = True
    latest = deadline.or_grace() + MAX_OVERRUN_SECONDS / 2  # Else the graces would add up.
    for scheduler in schedulers:
        scheduler.name_unfinished()
        remove_scheduler(scheduler, min(deadline.or_grace(), latest))
    if store is not None and all(pool.has_ended for pool in pools if pool.spec.settings.durable):
        store.close(deadline.or_grace())
    elif store is not None:  # With no session, its jobs would be taken for lost.
        store.hand_over()
    grace = after_grace()
    await_terminates(schedulers, deadline.at, grace)
    tree.let_subscribers_catch_up(max(deadline.at, grace + 0.1))
    _stop_pools(pools, deadline)  # Last, since runs and subscribers hand them work.


def _finish_mail(schedulers: list[Scheduler], deadline: Deadline) -> None:
    """It may take half of the time. The rest is for the calls that are then in progress."""
    posts, began = [], time.monotonic()
    for scheduler in schedulers:
        if scheduler.spec.takes_mail and isinstance(scheduler.backend, MemoryBackend):
            posts.append(scheduler.backend.post)
    finish_mail(posts, lambda: (began + deadline.at) / 2 - time.monotonic())


def _stop_pools(pools: Sequence[PoolRun], deadline: Deadline) -> None:
    in_memory = [pool for pool in pools if isinstance(pool, MemoryPoolRun)]
    for memory_pool in in_memory:
        memory_pool.ask_running_jobs_to_end()
    for pool in pools:
        if pool.spec.settings.durable:  # Its last jobs may queue some in memory.
            deadline.wait(pool.wait_until_idle)
    _finish_ready_jobs(in_memory, deadline)
    for pool in pools:
        pool.begin_stop()
    for pool in pools:
        deadline.wait(pool.wait_until_idle)
    for pool in pools:
        pool.end_stop()
    grace = after_grace()
    for pool in pools:
        pool.executor.wait_for_cancelled(grace)
        pool.wait_until_idle(grace)  # For done-callbacks, and for a store to hear of it.
        pool.release()


def _finish_ready_jobs(pools: Sequence[MemoryPoolRun], deadline: Deadline) -> None:
    """No other node can run them. The pools stay open, since a job may queue its follow-up."""
    # The rest of the time is for the jobs that are then asked to end, and for undos.
    share = 0.5 if any(pool.has_groups for pool in pools) else 0.75
    began = time.monotonic()

    def time_left() -> float:
        return began + share * (deadline.at - began) - time.monotonic()

    while time_left() > 0:
        ended = [pool.count_ended() for pool in pools]
        until = time.monotonic() + min(time_left(), 0.1)  # A second stop may shorten the time.
        are_idle = all(pool.wait_for_ready_jobs(until) for pool in pools)
        # A job of one pool may have made work for another, which had been seen idle.
        if are_idle and ended == [pool.count_ended() for pool in pools]:
            return
