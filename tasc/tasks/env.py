"""What the actors and calls of one scheduler's tasks share."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from supervisors import ActorSystem
from supervisors.lowlevel import Timers, guarded
from tasc.errors import Stuck
from tasc.execution.executor import Executor
from tasc.schedules.rules import Rule, Rules
from tasc.schedules.schedule import Schedule
from tasc.tasks.backend import TaskBackend
from tasc.tasks.behaviour import TascBehaviour
from tasc.tasks.settings import SchedulerSpec, Settings
from tasc.tasks.starter import Starter
from tasc.tasks.stats import SchedulerStats
from tasc.tasks.task import Task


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
