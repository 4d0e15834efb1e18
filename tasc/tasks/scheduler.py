"""A scheduler's plain record: its parts, and its tasks' commands. It outlasts its actors."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from supervisors import ActorSystem
from supervisors.lowlevel import Timers, guarded, run_or_repair, run_shielded, safe_repr
from tasc.errors import Stuck, UnknownTask
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor, LateRuns
from tasc.execution.isolation import Processes
from tasc.log import log
from tasc.schedules import Own, Rule, Rules, Schedule
from tasc.subscriptions import ALL
from tasc.tasks.backend import MemoryBackend, Starter, TaskBackend, TaskCommand
from tasc.tasks.behaviour import SchedulerSpec, Settings, TascBehaviour
from tasc.tasks.callbacks import Pooled, TaskCall
from tasc.tasks.joins import Joins, TaskTable
from tasc.tasks.stats import FREQUENT_SECONDS, Run, SchedulerStats
from tasc.tasks.task import Join, Task, TaskRequest

# What the actors and calls of one scheduler's tasks share.


class HeldIds:
    """Ids whose last task or instance is still closing, so that the next one must wait."""

    def __init__(self, on_free: Callable[[Hashable], None]) -> None:
        self.holders: dict[Hashable, set[object]] = {}
        self._on_free = on_free
        # Releasing an id's last holder drops its set, which must not lose one added meanwhile.
        self._lock = guarded(threading.Lock())

    def hold(self, task_id: Hashable, holder: object) -> None:
        with self._lock:
            self.holders.setdefault(task_id, set()).add(holder)

    def release(self, task_id: Hashable, holder: object) -> None:
        with self._lock:
            holders = self.holders.get(task_id, set())
            holders.discard(holder)
            if holders or self.holders.pop(task_id, None) is None:
                return
        self._on_free(task_id)


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskEnv:
    spec: SchedulerSpec
    settings: Settings
    trivial_factory: Callable[[], TascBehaviour] | None
    """What makes an instance, if that runs no user code."""
    has_plain_delay: bool
    """True if each run is simply due one interval after the last, unless a task has a rule."""
    may_hold_runs: bool
    """True if a run may have to pass the starter."""
    is_local: bool
    """True if no store is involved."""
    shares_states: bool
    """True if a call gets the only copy of its state: no store and no other process has one."""
    system: ActorSystem
    now: Callable[[], float]
    """The system's monotonic clock."""
    timers: Timers
    executor: Executor
    backend: TaskBackend
    stats: SchedulerStats
    wall_time: Callable[[], float]
    rules: Rules
    starter: Starter
    recorded_from: float
    """The least interval at which a task's history has more than its failures."""
    held_ids: HeldIds
    wake_task: Callable[[Hashable], None]
    """Wakes the actor of whichever task has this id now."""

    def schedule_of(self, task: Task) -> Schedule:
        return (task.state.rule or self.rules.default).schedule

    def rule_of(self, task: Task) -> Rule:
        return task.state.rule or self.rules.default

    def wanted_rule_of(self, task: Task) -> Rule:
        return task.state.wanted or self.rules.default

    def abandoned_calls(self, task: Task) -> int:
        """Those of earlier tasks with its id too, or leaving and joining would reset the limit."""
        return self.executor.abandoned_by_subject.get(task.id, 0)

    def refusal(self, task: Task) -> Stuck | None:
        """Why the task may start no call, if it is stuck."""
        abandoned = self.abandoned_calls(task)
        return self.executor.refusal(abandoned) if abandoned else None


# A scheduler's plain record: its parts, and its tasks' commands. It outlasts its actors.

NO_TASK = 'nothing runs until it has a task; call schedule, or in a file add tasks = [{ id = "a" }]'
_LOGGED_AS = {"pause": "task_paused", "resume": "task_resumed", "trigger": "task_triggered"}


class ActorSupervisor(Protocol):
    """The supervisor of the scheduler's task actors."""

    cell: Any

    def ensure_actor(self, task: Task) -> None: ...


class Scheduler:
    def __init__(
        self,
        spec: SchedulerSpec,
        execution: ExecutionEnv,
        new_backend: Callable[[Scheduler], TaskBackend],
        declared: Container[Hashable] = (),
    ) -> None:
        self.name, self.behaviour, self.settings = spec.name, spec.behaviour, spec.settings
        self.spec, self.execution = spec, execution
        self.declared = declared
        """The ids that a config file lists."""
        self.table = TaskTable(self)
        self.joins = Joins(self, spec, execution)  # It takes the table, and the backend takes it.
        self.supervisor: ActorSupervisor | None = None
        # A supervisor that is killed as it starts races its successor, and must not replace it.
        self._succession = guarded(threading.Lock())
        self.is_closed = False
        self.executor = Executor(execution, spec.max_concurrency)
        self.processes, factory = None, spec.factory
        if spec.settings.isolation == "process_pool":
            self.processes = Processes(spec.settings.max_calls)
            factory = functools.partial(Pooled, self.processes, spec.factory)
        self.stats = SchedulerStats(self.name, execution.system, self._on_late_run)
        self._late_runs = LateRuns(self.name, spec.max_concurrency, spec.settings.uses_processes)
        self.rules = Rules(spec.settings.terms, execution.system.clock)
        self.backend = new_backend(self)
        starter, rate = Starter(self.executor, spec.max_concurrency), spec.settings.rate
        if rate is not None:
            starter.limit_by(self.backend.tokens(rate, starter))
        is_local = isinstance(self.backend, MemoryBackend)
        self.env = TaskEnv(
            has_plain_delay=not self.rules.default.schedule.can_miss and not spec.settings.jitter,
            is_local=is_local,
            shares_states=is_local and not spec.settings.uses_processes,
            may_hold_runs=rate is not None or not is_local,
            now=execution.system.clock.monotonic,
            timers=execution.system.timers,
            spec=spec,
            settings=spec.settings,
            trivial_factory=factory if spec.has_trivial_factory else None,
            system=execution.system,
            executor=self.executor,
            backend=self.backend,
            stats=self.stats,
            wall_time=execution.system.clock.time,
            rules=self.rules,
            starter=starter,
            recorded_from={None: FREQUENT_SECONDS, 0: math.inf}.get(spec.settings.history, 0.0),
            held_ids=HeldIds(self.table.wake),
            wake_task=self.table.wake,
        )
        self._was_checked_for_use = False
        execution.system.timers.watch_steps_back(self._on_clock_step)

    def warn_if_never_used(self) -> None:
        """At most once."""
        was_checked, self._was_checked_for_use = self._was_checked_for_use, True
        if was_checked or self.table.has_had_a_task:
            return
        if not self.declared and not any(self.backend.all_elsewhere(())):
            log.warning("scheduler_is_empty", scheduler=self.name, remedy=NO_TASK)

    def _on_late_run(self, late: float, took: float) -> None:
        """The run still has its slot."""
        starter = self.env.starter
        is_full = not self.executor.slots.free or len(starter.admitted) >= self._late_runs.limit
        if is_full and (self.executor.backlog or len(starter)):
            self._late_runs.note(self.env.now(), late, took)

    def declare(self, ids: Container[Hashable]) -> None:
        self.declared = ids

    @functools.cached_property
    def schedule_in_words(self) -> str:
        return self.settings.terms.in_words()

    def close(self) -> None:
        """Refuse new tasks and runs."""
        self.is_closed = True
        self.executor.start_draining()
        self.execution.system.timers.unwatch_steps_back(self._on_clock_step)

    # Actors

    def set_supervisor(self, supervisor: ActorSupervisor) -> None:
        with self._succession:
            if not supervisor.cell.closed:
                self.supervisor = supervisor

    def ensure_actor(self, task: Task) -> None:
        if (supervisor := self.supervisor) is not None:
            supervisor.ensure_actor(task)

    def _on_clock_step(self) -> None:
        def wake_all() -> None:
            for task_id in list(self.table.live):
                self.table.wake(task_id)

        self.execution.system.workers.submit(wake_all)

    # What users ask of a task

    def command(self, task_id: Hashable, command: TaskCommand, due: float | None = None) -> None:
        due = self.execution.system.clock.time() if due is None else due
        if command == "trigger":  # It is one append and a wake-up, and may be called often.
            wake = functools.partial(self.table.if_live, task_id, Task.wake)
            run_or_repair(wake, self._command, task_id, command, due)
        else:
            run_shielded(self._command, task_id, command, due)

    def reschedule(self, task_id: Hashable, changes: Own) -> None:
        task = self.table.find(task_id)
        with task.lock:
            self._check_live(task)
            self.backend.reschedule(task, changes)

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        if task_id is not ALL:
            self.table.check_id(task_id)
        return self.backend.history(task_id, limit, failed)

    def _check_live(self, task: Task) -> None:
        if task.end_reason is not None:
            name = f"task {safe_repr(task.id)} of scheduler {self.name!r}"
            status = "evicted" if task.is_evicted else "stopped"
            raise UnknownTask(f"{name} is {status}; schedule it anew")

    def _command(self, task_id: Hashable, command: TaskCommand, due: float) -> None:
        task = self.table.find(task_id)
        with task.lock:
            if command != "stop":
                self._check_live(task)
                self.stats.note(_LOGGED_AS[command], task_id)
            if task.end_reason is None:
                self.backend.command(task, command, due)
            else:
                self.table.forget_evicted(task_id)


# The steps of stopping a scheduler, in their order. Deadlines are on `time.monotonic()`.


def start_no_more(scheduler: Scheduler) -> None:
    """Refuse new tasks and runs, and close the instances that are idle."""
    scheduler.warn_if_never_used()
    scheduler.close()
    for task in list(scheduler.table.live.values()):
        if (actor := task.actor) is not None and actor.has_instance_to_close:
            actor.wake()


def name_unfinished(scheduler: Scheduler) -> None:
    for call in list(scheduler.executor.running):
        assert isinstance(call, TaskCall)
        scheduler.stats.warn("call_cancelled_at_stop", call.task.id, callback=call.phase)


def end_tasks(scheduler: Scheduler, deadline: float) -> None:
    """Once the actors have stopped: hand the tasks over, and release their subscribers."""
    scheduler.backend.close(deadline)
    for task in list(scheduler.table.live.values()):
        with task.lock:
            scheduler.joins.end(task, "shutdown")
    for listener in scheduler.joins.listeners.everyone():
        scheduler.joins.unsubscribe(listener)
    log.info("scheduler_stopped", scheduler=scheduler.name)


def await_terminates(schedulers: list[Scheduler], deadline: float, grace: float) -> None:
    """Wait for `terminate`, which for a cancelled call comes once that call has returned."""
    overdue = []
    for scheduler in schedulers:
        scheduler.executor.wait_for_cancelled(grace)
        if not scheduler.executor.wait_until_idle(max(deadline, grace)):
            name_unfinished(scheduler)
            scheduler.executor.cancel_all()
            overdue.append(scheduler)
    grace = time.monotonic() + 0.1
    for scheduler in overdue:
        scheduler.executor.wait_for_cancelled(grace)
    for scheduler in schedulers:
        scheduler.executor.close()
        if scheduler.processes is not None:
            scheduler.processes.close()
        scheduler.stats.flush()


# Passing what a scheduler has on to the one that replaces it at a reload.


class Handover:
    """Taken from a scheduler that starts no more runs. Tasks in a store pass through that."""

    def __init__(self, old: Scheduler) -> None:
        self._old, self._listeners = old, old.joins.listeners.everyone()
        tasks = list(old.table.live.values()) if old.env.is_local else []
        self._requests = {task: list(task.requests) for task in tasks}
        for listener in self._listeners:
            old.joins.listeners.remove(listener)

    def pass_to(self, new: Scheduler) -> None:
        """Once the old one has stopped."""
        for listener in self._listeners:
            listener.move_to(new.joins)
            new.joins.listeners.add(listener)
            if listener.end_reason is not None:  # Read after adding: it may be closing just now.
                new.joins.listeners.remove(listener)
        if isinstance(self._old.backend, MemoryBackend) and isinstance(new.backend, MemoryBackend):
            new.backend.keep_history_of(self._old.backend)
            for old_task, requests in self._requests.items():
                joins = (each for each in requests if isinstance(each, Join))
                is_detached = old_task.state.detached or any(each.detached for each in joins)
                if old_task.end_reason == "shutdown" and is_detached:
                    new.table.with_task(old_task.id, self._take_over, old_task, requests, new)

    def _take_over(
        self, task: Task, old_task: Task, requests: list[TaskRequest], new: Scheduler
    ) -> None:
        if task.state.due is None and old_task.state.due is not None:
            old_rule = self._old.env.rule_of(old_task)
            rule_in_force = new.rules.of(old_rule.own, old_rule.text)
            wanted = new.rules.of(old_task.state.own_schedule)
            old_task.state.move_to_rules(rule_in_force, wanted, new.env.wall_time())
            task.go_on_from(old_task)
        for each in requests:
            if not isinstance(each, Join):
                new.backend.command(task, "trigger", each.due)
            elif each.detached:
                new.backend.join(task, Join(each.args, True, schedule=each.schedule))
