"""The calls that are made on behalf of a task."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from supervisors.lowlevel import Reason, safe_repr
from tasc.execution.call import Call, CallInfo
from tasc.tasks.behaviour import TascBehaviour
from tasc.tasks.instance import Hosted, overrides

if TYPE_CHECKING:
    from tasc.tasks.actor import TaskActor
    from tasc.tasks.task import Request, Task

Phase = Literal["factory", "setup", "init", "run", "terminate"]


class TaskCall(Call):
    __slots__ = ("attempt", "due", "instance", "number", "phase", "task", "wall_due")
    due: float
    """On the timetable's clock. Unused once there is a `wall_due`."""
    instance: TascBehaviour | None
    phase: Phase
    task: Task
    attempt: int
    number: int
    wall_due: float | None

    def __str__(self) -> str:
        return f"{self.phase} of task {safe_repr(self.task.id)}"

    def facts(self) -> CallInfo:
        task, scheduler = self.task, self.task.scheduler
        key = f"{scheduler.name}:{task.epoch:x}:{self.number}"
        return CallInfo(
            scheduler.timetable.to_datetime(self.due_on_the_wall()),
            self.attempt,
            key if self.phase == "run" else f"{key}:{self.phase}",
            {"scheduler": scheduler.name, "task_id": task.id},
        )

    def due_on_the_wall(self) -> float:
        if self.wall_due is None:
            scheduler = self.task.scheduler
            is_run = self.phase == "run"
            time = scheduler.timetable.to_wall(self.due) if is_run else scheduler.clock.time()
            self.wall_due = time
        return self.wall_due


class Callback(TaskCall):
    """A call whose outcome the task's actor waits for. If abandoned, it takes the instance."""

    __slots__ = ("actor", "reason", "request", "wake", "was_due")
    reason: Reason
    """Why it was abandoned."""
    wake: float
    """When a run should have started, on the monotonic clock."""
    was_due: bool

    def __init__(
        self, actor: TaskActor, task: Task, phase: Phase, function: Callable[..., Any], args: Any
    ) -> None:
        scheduler = task.scheduler
        Call.__init__(self, scheduler.executor, function, args, scheduler.settings.timeout)
        self.actor, self.task, self.phase = actor, task, phase
        self.instance, self.number, self.attempt = actor.instance, task.number, 1
        self.request: Request | None = None
        self.wall_due = None

    @property
    def leaves_instance_open(self) -> bool:
        return self.phase in ("init", "run") or (self.phase == "setup" and self.error is None)

    def on_end(self) -> None:
        actor = self.actor
        if actor.cell.leaving is None:
            try:
                actor.take_outcome(self)
            except BaseException as error:
                actor.cell.signal(error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self.task.abandoned += 1
        if timeout is not None:
            self.reason = timeout
            self.task.timeouts += 1
            self.task.scheduler.stats.timeouts += 1
            self.on_end()

    def on_late_return(self) -> None:
        task = self.task
        task.abandoned -= 1
        retire(task, self.instance, self.leaves_instance_open, self.reason, keeps_id=False)
        if task.ending is None and task.actor is not None:
            task.wake()  # It may have been stuck.


class TerminateCall(TaskCall):
    """A call of `terminate`, which nobody waits for but the next instance under this id."""

    __slots__ = ()
    runs_while_draining = True

    def on_end(self) -> None:
        self._report(self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self._report(timeout)

    def _report(self, error: BaseException | None) -> None:
        scheduler = self.task.scheduler
        if error is not None:
            scheduler.stats.failed("terminate_failed", self.task, "terminate", error)
        scheduler.release_id(self.task.id, self)


def needs_retiring(instance: TascBehaviour | None) -> bool:
    return instance is not None and overrides(instance, "terminate")


def retire(
    task: Task, instance: TascBehaviour | None, is_open: bool, reason: Reason, keeps_id: bool = True
) -> None:
    """Call `terminate` if the instance was set up, and end its thread or process."""
    scheduler = task.scheduler
    executor, timeout = scheduler.executor, scheduler.settings.timeout
    if instance is not None and is_open and needs_retiring(instance):
        call = TerminateCall(executor, instance.terminate, (task.id, task.state, reason), timeout)
    elif isinstance(instance, Hosted):
        call = TerminateCall(executor, instance.close, (), float("inf"))
    else:
        return
    call.task, call.phase, call.instance = task, "terminate", instance
    call.number, call.attempt, call.wall_due = task.number, 1, None
    if keeps_id:
        scheduler.hold_id(task.id, call)
    executor.submit(call)
