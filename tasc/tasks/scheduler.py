"""A scheduler's plain record: its parts, and its tasks' commands. It outlasts its actors."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Container, Hashable
from typing import Any, Protocol

from supervisors.lowlevel import guarded, run_or_repair, run_shielded, safe_repr
from tasc.errors import UnknownTask
from tasc.execution.bottlenecks import LateRuns
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.execution.processes import Processes
from tasc.log import log
from tasc.schedules.own import Own
from tasc.schedules.rules import Rules
from tasc.subscriptions.subscription import ALL
from tasc.tasks.backend import MemoryBackend, TaskBackend, TaskCommand
from tasc.tasks.env import HeldIds, TaskEnv
from tasc.tasks.history import FREQUENT_SECONDS, Run
from tasc.tasks.instance import Pooled
from tasc.tasks.joins import Joins
from tasc.tasks.settings import SchedulerSpec
from tasc.tasks.starter import Starter
from tasc.tasks.stats import SchedulerStats
from tasc.tasks.table import TaskTable
from tasc.tasks.task import Task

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
