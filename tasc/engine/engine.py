"""A runtime from its start to its stop: its tree, its schedulers and pools, and its store."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pykka

from supervisors import Child, Clock
from supervisors.lowlevel import (
    Lifetime,
    Waiters,
    block,
    guarded,
    lifetime_of,
    log_queue,
    run_shielded,
    safe_repr,
    wake_all,
)
from tasc import names, options
from tasc.config.declarations import Declarations
from tasc.engine.tree import MAX_OVERRUN_SECONDS, Deadline, Tree, after_grace, wind_down
from tasc.errors import (
    InvalidSetting,
    NotRunning,
    StoreError,
    UnknownPool,
    UnknownScheduler,
    suggest,
)
from tasc.execution.env import ExecutionEnv, call_at_exit, cancel_at_exit
from tasc.jobs.lifecycle import DOING, RETRYING, UNDOING, WAITING
from tasc.jobs.memory_pool import MemoryPoolRun
from tasc.jobs.pool import NO_STORE, PoolNode, PoolRun
from tasc.jobs.settings import NO_TRANSACTIONS, Handlers, PoolSpec, Transactions
from tasc.log import log
from tasc.options import RuntimeSettings, StoreUrl
from tasc.schedules import SCHEDULE_KEYS, read_own
from tasc.subscriptions import ALL, ActorSubscription, Delivery, MailboxSubscription, Receiver
from tasc.tasks.backend import MemoryBackend
from tasc.tasks.behaviour import SchedulerSpec, keys_of
from tasc.tasks.scheduler import Scheduler, await_terminates
from tasc.tasks.stats import SLOT_SECONDS, SLOTS
from tasc.tasks.task_actor import TaskSupervisor
from tasc.tasks.views import measure

if TYPE_CHECKING:
    from tasc.cluster.post import NewMail
    from tasc.cluster.service import Cluster
    from tasc.durable.runner import Runner

KEPT_ENDED_POOLS = 10
UNUSED_SECONDS = 10.0
NO_STORE_IN_WORDS = "none, so all is lost when the process ends"
NOT_STARTED = "the runtime has not started; use `with tasc.Runtime() as rt:`"

_DELIVERY_KEYS = Delivery.__annotations__.keys()
_PLAIN_DELIVERY = Delivery()


class Service(Protocol):
    """A part with a node in the tree, which lasts until the runtime has stopped."""

    def child_spec(self) -> Child: ...
    def close(self) -> None: ...


class Role(NamedTuple):
    """Which of the declared parts a node runs. Other nodes run the rest."""

    pools: frozenset[str] | None = None
    """`None` stands for all."""
    runs_schedulers: bool = True

    def runs(self, pool: PoolSpec) -> bool:
        """One in memory always runs, since no other node could run its jobs."""
        return self.pools is None or pool.name in self.pools or not pool.settings.durable


class Engine:
    def __init__(
        self,
        settings: RuntimeSettings,
        env: ExecutionEnv,
        stored: Callable[[], Stored],
        declarations: Declarations,
        role: Role,
    ) -> None:
        self.settings, self.env, self.stored = settings, env, stored
        self.declarations, self.role = declarations, role
        self.job_sources: list[Callable[[], bool]] = []
        """Each says whether a service may be about to hand the pools more jobs."""
        self.applying = guarded(threading.RLock())
        """A start and each reload must see what the others have started."""
        self._runner: Runner | None = None
        self.schedulers: dict[str, Scheduler] = {}
        self.pools: dict[str, PoolRun] = {}
        self.is_stopping = self.has_stopped = False
        self.stop_waiters: Waiters = []
        self.cluster: Cluster | None = None
        if settings.store is not None:
            from tasc.cluster import service

            self.cluster = service.Cluster(settings, env, stored().tasks)
        self.sampler = Sampler(self)
        self._tree: Tree | None = None
        self._services: Sequence[Service] = ()
        self._by_key: dict[Hashable, dict[str, Scheduler]] = {}
        """By the classes and functions that stand for them."""
        self._removals = weakref.WeakKeyDictionary[Scheduler, Lifetime]()
        self._ended_pools: deque[PoolRun] = deque()
        self._deadline, self._wound_down = Deadline(), Lifetime()
        # Two schedulers or pools must not take one name, or miss a stop. Their branch is asked
        # under it too, so that it hears of a name's starts and stops in the same order.
        self._naming = guarded(threading.RLock())
        self._starting = guarded(threading.Lock())  # A stop must see the whole tree, or none of it.

    def start(self, services: Sequence[Service]) -> None:
        with self._starting:
            self._check_not_stopping()
            self._services, system = services, self.env.system
            log.info("runtime_starting", store=str(self.settings.store or NO_STORE_IN_WORDS))
            if not system.timers.driven:
                system.timers.wake()  # Now, since Python 3.12 starts no thread at exit.
            if self.cluster is not None:
                self.cluster.connection.start()
                self._check_not_stopping()
            first = [] if self.cluster is None else [self.cluster.child_spec()]
            last = [each.child_spec() for each in services]
            self._tree = Tree(first, last, self._stop_before_the_root, system)
            lifetime_of(self._tree.root).watch(self, lambda _reason: self.begin_stop(0))
            call_at_exit(self._stop_at_exit)
            self.sampler.start()
            log.info("runtime_started", node=self.env.node)

    @property
    def has_started(self) -> bool:
        return self._tree is not None

    @property
    def tree(self) -> Tree:
        if self._tree is None:
            raise NotRunning(NOT_STARTED)
        return self._tree

    def check_running(self) -> None:
        self._check_not_stopping()
        if self._tree is None:
            raise NotRunning(NOT_STARTED)

    def _check_not_stopping(self) -> None:
        self.env.forbid_inherited()
        if self.is_stopping:
            raise NotRunning("the runtime has stopped; make a new one")

    def nodes(self) -> list[str]:
        return [self.env.node] if self.cluster is None else self.cluster.nodes()

    def store_state(self) -> dict[str, Any] | None:
        if self.cluster is None:
            return None
        state = self.cluster.state()
        return state | {"problem": state["problem"] or (self._runner and self._runner.problem)}

    def has_leftovers(self) -> bool:
        """Is any abandoned call or actor still running?"""
        executors = [each.executor for each in list(self.schedulers.values())]
        executors += [each.executor for each in list(self.pools.values())]
        return bool(self.env.system.abandoned) or any(each.abandoned for each in executors)

    # Schedulers

    def scheduler(self, key: object) -> Scheduler:
        self.env.forbid_inherited()
        if isinstance(key, str) and (found := self.schedulers.get(key)) is not None:
            return found
        key = names.innermost(key)
        name = names.of_scheduler(key)
        if isinstance(key, Hashable) and (named := self._by_key.get(key, {}).copy()):
            if len(named) == 1 or name in named:
                return named.get(name) or named.popitem()[1]
            raise UnknownScheduler(f"{key!r} has several schedulers; name one of {list(named)}")
        self.check_running()
        if not isinstance(key, str) and isinstance(name, str) and name in self.schedulers:
            problem = f"scheduler {name!r} runs another {name}"
            raise UnknownScheduler(f"{problem}; pass that, or the name")
        remedy = "call start_scheduler first"
        if self.schedulers:
            remedy = suggest(name, self.schedulers, "schedulers")
        if not self.role.runs_schedulers:
            remedy = "this node runs none, so check the name, and steer stored tasks with rt.client"
        raise UnknownScheduler(f"there is no scheduler {safe_repr(name)}; {remedy}")

    def open_scheduler(self, key: object) -> Scheduler:
        if self.is_stopping:
            self.check_running()
        return self.scheduler(key)

    def start_scheduler(self, spec: SchedulerSpec, declared: Container[Hashable] = ()) -> Scheduler:
        backend = self.cluster.backend if self.cluster and spec.settings.shared else MemoryBackend
        scheduler = Scheduler(spec, self.env, backend, self.scheduler, declared)
        with self._naming:
            self.check_running()
            if self.schedulers.setdefault(spec.name, scheduler) is not scheduler:
                remedy = "a scheduler of this name is running; pass another name, or stop it first"
                raise InvalidSetting("name", spec.name, remedy)
            for key in keys_of(spec.behaviour):
                self._by_key.setdefault(key, {})[spec.name] = scheduler
            scheduler.backend.open()
            added = self.tree.add("schedulers", Child(spec.name, TaskSupervisor, (scheduler,)))
        self._await_child(added)
        log.info("scheduler_started", scheduler=spec.name)
        if not self.env.system.timers.driven:
            check = functools.partial(self._warn_if_never_used, spec.name)
            self.env.system.timers.after(UNUSED_SECONDS, self.env.system.workers.submit, check)
        return scheduler

    def _warn_if_never_used(self, name: str) -> None:
        if (scheduler := self.schedulers.get(name)) is not None:
            scheduler.warn_if_never_used()

    def stop_scheduler(self, scheduler: Scheduler) -> None:
        deadline, env = time.monotonic() + self.settings.stop_timeout, self.env
        has_closed = Lifetime()

        def close_instances() -> None:
            await_terminates([scheduler], deadline, after_grace())
            log_queue.flush()
            has_closed.announce("normal")

        def stop() -> None:
            scheduler.start_no_more()
            self._remove_scheduler(scheduler, max(deadline, after_grace()))
            env.system.workers.submit(close_instances)

        run_shielded(stop)
        if not env.is_inside() and not env.loop.is_current():  # Else it may wait for its caller.
            has_closed.wait(deadline + MAX_OVERRUN_SECONDS - time.monotonic())

    def _remove_scheduler(self, scheduler: Scheduler, deadline: float) -> None:
        own = Lifetime()
        removal = self._removals.setdefault(scheduler, own)
        if removal is not own:  # Done twice, it could hit a new scheduler of the same name.
            removal.wait(deadline - time.monotonic())
            return
        with self._naming:  # `start_scheduler` may still hold it, and its add must come first.
            tree = self.tree
        tree.remove_scheduler(scheduler.name, deadline)
        scheduler.end_tasks(deadline)
        with self._naming:
            if not self.is_stopping:
                self._free_names(scheduler)
        own.announce("normal")

    def _free_names(self, scheduler: Scheduler) -> None:
        del self.schedulers[scheduler.name]
        for key in keys_of(scheduler.spec.behaviour):
            del self._by_key[key][scheduler.name]
            if not self._by_key[key]:
                del self._by_key[key]

    # Tasks

    def schedule(
        self,
        key: object,
        task_id: Hashable,
        args: Any,
        subscriber: object = None,
        detached: bool = True,
        keywords: Mapping[str, object] | None = None,
    ) -> Receiver:
        """`keywords` are those of the delivery, and of the task's own schedule."""
        scheduler = self.open_scheduler(key)
        delivery, own = keywords, None
        if keywords and not keywords.keys() <= _DELIVERY_KEYS:
            options.check_names(keywords, [*_DELIVERY_KEYS, *SCHEDULE_KEYS])
            own = read_own({key: keywords[key] for key in SCHEDULE_KEYS if key in keywords})
            delivery = {key: keywords[key] for key in keywords if key not in SCHEDULE_KEYS}
        if type(detached) is not bool:
            raise InvalidSetting("detached", detached, "use true or false")
        if task_id is ALL:
            scheduler.table.check_id(task_id)
        receiver = new_receiver(scheduler, task_id, subscriber, delivery, detached)
        return scheduler.joins.schedule(receiver, args, detached, own)

    def subscribe(
        self, key: object, task_id: Hashable, subscriber: object, delivery: Mapping[str, object]
    ) -> Receiver:
        scheduler = self.open_scheduler(key)
        listener = new_receiver(scheduler, task_id, subscriber, delivery, False)
        return run_shielded(scheduler.joins.subscribe, listener)

    def start_child(self, child: Child) -> Any:
        self.check_running()
        return self._await_child(self.tree.add("subscribers", child))

    def _await_child(self, added: pykka.Future[Any]) -> Any:
        try:
            return added.get()
        except pykka.ActorDeadError:
            self.check_running()
            raise

    # Pools

    def pool(self, name: str) -> PoolRun:
        if (pool := self.pools.get(name)) is None:
            remedy = suggest(name, self.pools, "pools") if self.pools else "call start_pool first"
            raise UnknownPool(f"there is no pool {safe_repr(name)}; {remedy}")
        return pool

    def start_pool(self, spec: PoolSpec) -> PoolRun:
        if spec.settings.durable and self.cluster is None:
            raise InvalidSetting("durable", True, NO_STORE)
        with self._naming:
            self.check_running()
            earlier = self.pools.get(spec.name)
            if earlier is not None and not earlier.has_ended:
                remedy = "a pool of this name is running; pass another name, or shut it down first"
                raise InvalidSetting("name", spec.name, remedy)
            if earlier is not None:
                self._forget_pool(earlier)
            pool: PoolRun = self._new_pool(spec, lambda: self._on_pool_ended(pool))
            self.pools[spec.name] = pool
            added = self.tree.add("pools", Child(spec.name, PoolNode, (pool,)))
            await_start = pool.start()
        self._await_child(added)
        try:
            await_start()
        except StoreError:
            pool.pool.shutdown(wait=False)
            raise
        log.info("pool_started", pool=spec.name)
        return pool

    def _new_pool(self, spec: PoolSpec, on_ended: Callable[[], object]) -> PoolRun:
        if self.cluster is None or not spec.settings.durable:
            return MemoryPoolRun(spec, self.env, on_ended)
        from tasc.durable import durable_pool, runner

        watcher, session = self.stored().watcher, self.cluster.connection.leased_session
        if self._runner is None:
            lease = self.settings.lease
            self._runner = runner.Runner(watcher.store, self.env.system, lease, session)
            self.cluster.connection.on_new_session = self._runner.wake
        return durable_pool.DurablePoolRun(spec, self.env, watcher, self._runner, on_ended)

    def has_work(self) -> bool:
        """Is a job of its pools ready or running? While the store is down, that may be so."""
        try:
            is_expecting = any(source() for source in self.job_sources)
            return is_expecting or any(map(self._has_work_in, list(self.pools.values())))
        except StoreError:
            return True

    def _has_work_in(self, pool: PoolRun) -> bool:
        status, counts = pool.state()
        if counts.get(DOING) or counts.get(UNDOING):
            return True
        if not pool.spec.settings.durable:  # No other node could make the retry.
            return status != "paused" and counts[WAITING] + counts[RETRYING] > 0
        store, name = self.stored().jobs, pool.spec.name
        can_run = functools.partial(_can_run, store.terms(name).handlers)
        return status != "closed" and store.has_work(name, can_run)

    def _on_pool_ended(self, pool: PoolRun) -> None:
        with self._naming:
            if pool not in self._ended_pools and not self.is_stopping:
                self._ended_pools.append(pool)
                if len(self._ended_pools) > KEPT_ENDED_POOLS:
                    self._forget_pool(self._ended_pools.popleft())

    def _forget_pool(self, pool: PoolRun) -> None:
        name = pool.spec.name
        if self.pools.get(name) is pool:
            del self.pools[name]
            self.tree.remove("pools", name)

    # Stopping

    def begin_stop(self, timeout: float | None) -> None:
        with self._naming:
            self._deadline.limit_to(self.settings.stop_timeout if timeout is None else timeout)
            was_stopping, self.is_stopping = self.is_stopping, True
        self.env.announce_stop()
        for scheduler in list(self.schedulers.values()):
            scheduler.starts_runs = False  # Here, so that none starts after this returns.
            if not (scheduler.spec.takes_mail and scheduler.is_local):
                scheduler.executor.draining = True
        for pool in list(self.pools.values()):
            if pool.spec.settings.durable:  # At once, since its jobs can wait for another node.
                pool.begin_stop()
        if not was_stopping:
            self.env.system.workers.submit(self._stop)

    def overrun_left(self) -> float:
        """For how many more seconds it is worth waiting for the stop."""
        return self._deadline.at + MAX_OVERRUN_SECONDS - time.monotonic()

    def _stop_before_the_root(self) -> None:
        self.begin_stop(None)
        self._wound_down.wait()

    def _stop_at_exit(self) -> None:
        self.begin_stop(None)
        block(self.stop_waiters, lambda: self.has_stopped, self.overrun_left())

    def _stop(self) -> None:
        if self.cluster is not None and self._tree is None:
            self.cluster.close(after_grace())  # `start` may be waiting for the store.
        with self._starting:
            tree = self._tree
        try:
            if tree is not None:
                self._wind_down(tree)
        finally:
            self._wound_down.announce("normal")
            if tree is not None:
                tree.stop(self._deadline)
            self._finish()

    def _wind_down(self, tree: Tree) -> None:
        log.info("runtime_stopping", node=self.env.node)
        self.sampler.is_closed = True
        schedulers, pools = list(self.schedulers.values()), list(self.pools.values())
        store = None if self.cluster is None else self.cluster.connection
        wind_down(tree, schedulers, pools, store, self._remove_scheduler, self._deadline)
        if self._runner is not None:
            self._runner.close(after_grace())
        if self.cluster is not None:
            self.cluster.close(after_grace())

    def _finish(self) -> None:
        cancel_at_exit(self._stop_at_exit)
        try:
            for service in self._services:
                service.close()
            if self.cluster is not None:
                self.cluster.close(0)
                self.stored().close()
            self.env.system.close()
            if self._tree is not None:
                log.info("runtime_stopped", node=self.env.node)
            log_queue.flush()
        finally:
            self.has_stopped = True
            wake_all(self.stop_waiters)


def _can_run(handlers: Handlers, function: str) -> bool:
    try:
        handlers.find(function)
    except Exception:  # The pool logs why. Finding it may import the user's module.
        return False
    return True


def new_receiver(
    scheduler: Scheduler,
    task_id: Hashable,
    subscriber: object,
    values: Mapping[str, object] | None,
    detached: bool,
) -> Receiver:
    if task_id is not ALL:
        scheduler.table.check_id(task_id)
    delivery = options.read(Delivery, values) if values else _PLAIN_DELIVERY
    if subscriber is None:
        return MailboxSubscription(scheduler.joins, task_id, delivery, detached)
    return ActorSubscription(scheduler.joins, task_id, delivery, subscriber)


class Stored:
    """A store's tasks and jobs, as a node, a client or a command sees them. It connects lazily."""

    def __init__(
        self,
        url: StoreUrl,
        namespace: str,
        types: Iterable[type] = (),
        clock: Clock | None = None,
        transactions: Transactions = NO_TRANSACTIONS,
    ) -> None:
        # Here, so that a runtime with no store loads none of this.
        from tasc.cluster.post import StoredPost
        from tasc.cluster.store import TaskStore
        from tasc.durable.futures import Watcher
        from tasc.durable.job_store import JobStore

        self.jobs = JobStore(url, namespace, types, clock, transactions)
        self.tasks = TaskStore(url, namespace, self.jobs.connections, types, clock)
        self.post = StoredPost(self.tasks)
        self.watcher = Watcher(self.jobs)

    def send_at_once(self, mail: NewMail) -> None:
        """In a commit of its own, whatever batch or transaction is open."""
        from tasc.durable.rows import Draft

        draft = Draft(self.jobs.topic)
        draft.add_mail(mail)
        self.jobs.add(draft)

    def close(self) -> None:
        self.watcher.close()


class Sample(NamedTuple):
    slot: int
    """The wall time at its end, in steps of `SLOT_SECONDS`."""
    runs: int
    """Runs and jobs that returned."""
    failures: int
    timed: int
    lateness: float
    """In seconds, the sum over the `timed` runs."""
    waiting: int
    """Runs and jobs in memory that were due, and had not started."""
    stored_waiting: int


class Sampler:
    """What a node has done in each 10 seconds of the last hour. With a store, it is kept there.

    The runs of stored tasks are counted by their commits, so that a node's death loses none.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._system = engine, engine.env.system
        self._totals: dict[object, dict[str, Any]] = {}
        """Of each scheduler and pool, at the last sample."""
        self.is_closed = False
        self.samples: deque[Sample] = deque(maxlen=SLOTS)

    def start(self) -> None:
        timers, now = self._system.timers, self._system.clock.time()
        if not timers.driven:  # A manual clock may pass years in one step.
            delay = (round(now / SLOT_SECONDS) + 1) * SLOT_SECONDS - now
            timers.after(delay, self._system.workers.submit, self._take_and_go_on)

    def take(self) -> None:
        sample, self._totals = self._measure()
        if self._engine.cluster is None:
            self.samples.append(sample)
            return
        # Only one node borrows a connection, or all would open one at the same moment.
        stored, connection = self._engine.stored(), self._engine.cluster.connection
        if connection.problem is None:
            connection.ask(lambda tables: tables.move_counts())
        if connection.is_oldest:
            with contextlib.suppress(StoreError):  # The node's own connection reports an outage.
                waiting = stored.jobs.count_waiting()
                stored.tasks.add_activity(sample._replace(stored_waiting=waiting))
        elif connection.problem is None:
            connection.ask(lambda tables: tables.add_activity(sample))

    def since_the_last(self) -> Sample:
        return self._measure()[0]

    def _measure(self) -> tuple[Sample, dict[object, dict[str, Any]]]:
        totals: dict[object, dict[str, Any]] = {}
        waiting = 0
        for scheduler in list(self._engine.schedulers.values()):
            metrics = measure(scheduler)
            waiting += metrics.message_queue_len
            totals[scheduler] = {"timed": metrics.lateness.count, "late": metrics.lateness.total}
            if scheduler.is_local:
                totals[scheduler] |= {"runs": metrics.runs, "failures": metrics.crashes}
        for pool in list(self._engine.pools.values()):
            _, counts = pool.state()
            waiting += counts.get(WAITING, 0)
        gained = Counter[str]()
        for part, total in totals.items():
            gained.update(total)
            gained.subtract(self._totals.get(part, {}))
        slot = round(self._system.clock.time() / SLOT_SECONDS)
        runs, failures, timed = gained["runs"], gained["failures"], gained["timed"]
        return Sample(slot, runs, failures, timed, gained["late"], waiting, 0), totals

    def _take_and_go_on(self) -> None:
        if not self.is_closed:
            try:
                self.take()
            finally:
                self.start()
