"""A scheduler's plain record: its parts, its tasks' commands and its stop. It outlasts actors."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Container, Hashable
from typing import TYPE_CHECKING

from supervisors.lowlevel import guarded, run_shielded, safe_repr
from tasc.errors import StoreError, Stuck, TascError, UnknownTask
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor, LateRuns
from tasc.execution.isolation import Processes
from tasc.log import log
from tasc.schedules import Own, Rule, Rules, Schedule
from tasc.subscriptions import ALL
from tasc.tasks.backend import MemoryBackend, Starter, TaskBackend, TaskCommand
from tasc.tasks.behaviour import SchedulerSpec
from tasc.tasks.callbacks import Pooled, TaskCall
from tasc.tasks.joins import Joins, TaskTable
from tasc.tasks.stats import FREQUENT_SECONDS, Run, SchedulerStats
from tasc.tasks.task import Join, Task, TaskRequest

if TYPE_CHECKING:
    from tasc.tasks.task_actor import TaskSupervisor

NO_TASK = 'nothing runs until it has a task; call schedule, or in a file add tasks = [{ id = "a" }]'
_LOGGED_AS = {"pause": "task_paused", "resume": "task_resumed", "trigger": "task_triggered"}


class Scheduler:
    def __init__(
        self,
        spec: SchedulerSpec,
        execution: ExecutionEnv,
        new_backend: Callable[[Scheduler], TaskBackend],
        find_other: Callable[[object], Scheduler],
        declared: Container[Hashable] = (),
    ) -> None:
        settings, system = spec.settings, execution.system
        self.name, self.spec, self.settings = spec.name, spec, settings
        self.execution, self.system, self.timers = execution, system, system.timers
        self.now, self.wall_time = system.clock.monotonic, system.clock.time
        self.find_other, self.declared = find_other, declared
        """The runtime's schedulers by their keys, and the ids that a config file lists."""
        self.declared_schedules: Container[Hashable] = ()
        """Those of the ids to which the file gives a schedule of their own."""
        self.starts_runs = True
        self.supervisor: TaskSupervisor | None = None
        # A supervisor that is killed as it starts races its successor, and must not replace it.
        self._succession = guarded(threading.Lock())
        self.is_closed = self.has_successor = self._was_checked_for_use = False

        self.executor = Executor(execution, spec.max_concurrency)
        self.processes, factory = None, spec.factory
        if settings.isolation == "process_pool":
            self.processes = Processes(settings.max_calls)
            factory = functools.partial(Pooled, self.processes, spec.factory)
        self.stats = SchedulerStats(self.name, system, self._on_late_run)
        self._late_runs = LateRuns(self.name, spec.max_concurrency, settings.uses_processes)
        self.rules = Rules(settings.terms, system.clock)
        # Order matters: `Joins` reads `self.table` as it is built, and the backend `self.joins`.
        self.table = TaskTable(self)
        self.held_ids = HeldIds(self.table.wake)
        self.joins = Joins(self)
        self.backend = new_backend(self)
        self.starter = Starter(self.executor, spec.max_concurrency)
        if settings.rate is not None:
            self.starter.spend_token = self.backend.tokens(settings.rate, self.starter)

        # Worked out once, since every task or run asks.
        self.trivial_factory = factory if spec.has_trivial_factory else None
        """What makes an instance, if that runs no user code."""
        schedule = self.rules.default.schedule
        self.has_plain_delay = not (schedule.can_miss or schedule.on_wall_clock or settings.jitter)
        """True if each run is simply due one interval after the last, unless a task has a rule."""
        self.is_local = isinstance(self.backend, MemoryBackend)
        self.may_hold_runs = settings.rate is not None or not self.is_local
        """True if a run may have to pass the starter."""
        self.shares_states = self.is_local and not settings.uses_processes
        """True if a call gets the only copy of its state: no store and no other process has one."""
        self.recorded_from = {None: FREQUENT_SECONDS, 0: math.inf}.get(settings.history, 0.0)
        """The least interval at which a task's history has more than its failures."""
        self.timers.watch_steps_back(self._on_clock_step)

    def warn_if_never_used(self) -> None:
        """At most once."""
        was_checked, self._was_checked_for_use = self._was_checked_for_use, True
        if was_checked or self.table.has_had_a_task or not self.settings.has_timer:
            return
        with contextlib.suppress(StoreError):
            if not self.declared and not self.backend.may_have_stored_tasks():
                log.warning("scheduler_is_empty", scheduler=self.name, remedy=NO_TASK)

    def _on_late_run(self, late: float, took: float) -> None:
        """The run still has its slot."""
        executor, starter = self.executor, self.starter
        is_full = not executor.slots.free or len(starter.admitted) >= self._late_runs.limit
        if is_full and (executor.backlog or len(starter)):
            self._late_runs.note(self.now(), late, took)

    # What a task's actor and its calls ask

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

    def set_supervisor(self, supervisor: TaskSupervisor) -> None:
        with self._succession:
            if not supervisor.cell.closed:
                self.supervisor = supervisor

    def _on_clock_step(self) -> None:
        def wake_all() -> None:
            for task_id in list(self.table.live):
                self.table.wake(task_id)

        self.system.workers.submit(wake_all)

    # What users ask of a task

    def command(self, task_id: Hashable, command: TaskCommand, due: float | None = None) -> None:
        due = self.wall_time() if due is None else due
        if command == "stop":
            run_shielded(self._command, task_id, command, due)
            return
        try:
            self._command(task_id, command, due)
        except TascError:
            raise
        except BaseException:
            run_shielded(self._finish_command, task_id, command, due)
            raise

    def _finish_command(self, task_id: Hashable, command: TaskCommand, due: float) -> None:
        """After an interrupt."""
        if command == "trigger":
            self.table.if_live(task_id, Task.wake)
        else:
            with contextlib.suppress(TascError):
                self._command(task_id, command, due)  # To pause or resume twice does no harm.

    def reschedule(self, task_id: Hashable, changes: Own) -> None:
        self.table.with_found(task_id, self._reschedule, changes)

    def _reschedule(self, task: Task, changes: Own) -> None:
        self._check_live(task)
        self.backend.reschedule(task, changes)

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        if task_id is not ALL:
            self.table.check_id(task_id)
        return self.backend.history(task_id, limit, failed)

    def _check_live(self, task: Task) -> None:
        if task.end_reason is not None:
            name = f"task {safe_repr(task.id)} of scheduler {self.name!r}"
            raise UnknownTask(f"{name} is evicted; schedule it anew")

    def _command(self, task_id: Hashable, command: TaskCommand, due: float) -> None:
        self.table.with_found(task_id, self._carry_out, command, due)

    def _carry_out(self, task: Task, command: TaskCommand, due: float) -> None:
        is_kept = self.backend.keeps(task)
        if command != "stop":
            if not (is_kept and command == "resume"):
                self._check_live(task)
            self.stats.note(_LOGGED_AS[command], task.id)
        if task.end_reason is None or is_kept:
            self.backend.command(task, command, due)
        if task.end_reason is not None:
            self.table.evicted.pop(task.id, None)

    # The steps of a stop, in their order. Deadlines are on `time.monotonic()`.

    def start_no_more(self) -> None:
        """Refuse new tasks and runs, and close the instances that are idle."""
        if not self.timers.driven:  # A test leaves most of a program's schedulers unused.
            self.warn_if_never_used()
        self.is_closed = True
        self.executor.draining = True
        self.timers.unwatch_steps_back(self._on_clock_step)
        for task in list(self.table.live.values()):
            if (actor := task.actor) is not None and actor.has_instance_to_close:
                actor.wake()

    def name_unfinished(self) -> None:
        for call in list(self.executor.running):
            assert isinstance(call, TaskCall)
            self.stats.warn("call_cancelled_at_stop", call.task.id, callback=call.phase)

    def end_tasks(self, deadline: float) -> None:
        """Once the actors have stopped: hand the tasks over, and release their subscribers."""
        self.backend.close(deadline)
        for task in list(self.table.live.values()):
            with task.lock:
                self.joins.end(task, "shutdown")
        for listener in self.joins.listeners.everyone():
            self.joins.unsubscribe(listener)
        log.info("scheduler_stopped", scheduler=self.name)


def await_terminates(schedulers: list[Scheduler], deadline: float, grace: float) -> None:
    """The last step. For a cancelled call, `terminate` comes once that call has returned."""
    overdue = []
    for scheduler in schedulers:
        scheduler.executor.wait_for_cancelled(grace)
        if not scheduler.executor.wait_until_idle(max(deadline, grace)):
            scheduler.name_unfinished()
            scheduler.executor.cancel_all()
            overdue.append(scheduler)
    grace = time.monotonic() + 0.1
    for scheduler in overdue:
        scheduler.executor.wait_for_cancelled(grace)
    for scheduler in schedulers:
        scheduler.executor.close()
        if scheduler.processes is not None:
            scheduler.processes.close()
        if isinstance(scheduler.backend, MemoryBackend) and not scheduler.has_successor:
            scheduler.backend.post.abandon()
        scheduler.stats.flush()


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


class Handover:
    """What a scheduler passes on to the one that replaces it at a reload.

    It is taken once the old one starts no more runs. Tasks in a store pass through the store.
    """

    def __init__(self, old: Scheduler) -> None:
        self._old, self._listeners = old, old.joins.listeners.everyone()
        old.has_successor = True
        tasks = list(old.table.live.values()) if old.is_local else []
        self._requests = {task: list(task.requests) for task in tasks}
        for listener in self._listeners:
            old.joins.listeners.remove(listener)

    def pass_to(self, new: Scheduler) -> None:
        """Once the old one has stopped."""
        for listener in self._listeners:
            listener.source = new.joins
            new.joins.listeners.add(listener)
            if listener.end_reason is not None:  # Read after adding: it may be closing just now.
                new.joins.listeners.remove(listener)
        if isinstance(self._old.backend, MemoryBackend) and isinstance(new.backend, MemoryBackend):
            new.backend.keep_history_of(self._old.backend)
            for old_task, requests in self._requests.items():
                joins = (each for each in requests if isinstance(each, Join))
                is_detached = old_task.state.detached or any(each.detached for each in joins)
                if old_task.end_reason == "shutdown" and is_detached:
                    new.table.with_task(old_task.id, _go_on_from, old_task, requests)
            if new.spec.takes_mail:
                self._old.backend.post.pass_to(new.backend.post)
        if isinstance(self._old.backend, MemoryBackend):
            self._old.backend.post.abandon()


def _go_on_from(task: Task, old_task: Task, requests: list[TaskRequest]) -> None:
    new, state = task.scheduler, old_task.state
    if task.state.due is None and state.due is not None:
        # Rules are compared with `is`, so the state must have those of the new scheduler.
        old_rule = old_task.scheduler.rule_of(old_task)
        state.rule = new.rules.of(old_rule.own, old_rule.text)
        state.wanted = new.rules.of(state.own_schedule)
        state.wanted_since, state.interim = new.wall_time(), ()
        task.state, task.stats, task.backoff_ends = state, old_task.stats, old_task.backoff_ends
        task.grant()
    for each in requests:
        if not isinstance(each, Join):
            new.backend.command(task, "trigger", each.due)
        elif each.detached:
            new.backend.join(task, Join(each.args, True, schedule=each.schedule))
