"""The calls that are made on behalf of a task."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Literal

from supervisors.lowlevel import Reason, safe_repr
from tasc.execution.call import UNFINISHED, Call, CallInfo
from tasc.tasks.behaviour import TascBehaviour
from tasc.tasks.checkpoint import Checkpoint
from tasc.tasks.env import TaskEnv
from tasc.tasks.instance import Hosted, overrides
from tasc.tasks.task import Task, TaskRequest, TaskRunner

Phase = Literal["factory", "setup", "init", "run", "terminate"]


class TaskCall(Call):
    __slots__ = ("_env", "_wall_due", "attempt", "due", "number", "phase", "task")
    _env: TaskEnv
    _wall_due: float | None
    attempt: int
    due: float | None
    """On the schedule's clock. Only a run that starts at its due time has one."""
    number: int
    phase: Phase
    task: Task

    def __str__(self) -> str:
        return f"{self.phase} of task {safe_repr(self.task.id)}"

    @property
    def subject(self) -> Hashable:
        return self.task.id

    @property
    def is_users_code(self) -> bool:
        return self._env.settings.isolation == "pool"

    def info(self) -> CallInfo:
        env, task = self._env, self.task
        key = f"{env.spec.name}:{task.state.epoch:x}:{self.number}"
        return CallInfo(
            env.schedule_of(task).to_datetime(self.wall_due()),
            self.attempt,
            key if self.phase == "run" else f"{key}:{self.phase}",
            env.executor.env.node,
            {"scheduler": env.spec.name, "task_id": task.id},
            env.spec.name,
            self.phase,
        )

    def wall_due(self) -> float:
        if self._wall_due is None:
            schedule, clock = self._env.schedule_of(self.task), self._env.system.clock
            self._wall_due = clock.time() if self.due is None else schedule.to_wall(self.due)
        return self._wall_due


class Callback(TaskCall):
    """A call whose outcome the task's actor waits for. If abandoned, it closes the instance."""

    __slots__ = ("_actor", "_instance", "checkpoint", "reason", "request", "start_at", "was_due")
    reason: Reason
    """Why it was abandoned."""

    def __init__(
        self,
        env: TaskEnv,
        task: Task,
        actor: TaskRunner,
        instance: TascBehaviour | None,
        phase: Phase,
        function: Callable[..., Any] | None,
        args: Any,
        request: TaskRequest | None = None,
        start_at: float = 0.0,
        due: float | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        # What `Call.__init__` does, spelt out since every run comes through here.
        self.executor, self.function, self.args = env.executor, function, args
        self.timeout, self.error = env.settings.timeout, UNFINISHED
        self.started = self.token = self.value = self._watchers = self._wall_due = None
        self.cancelled = self.abandoned = False
        self._env, self._actor, self._instance = env, actor, instance
        self.task, self.phase, self.request = task, phase, request
        self.checkpoint = checkpoint
        """Of the state that it is given, if no store keeps that."""
        self.start_at = start_at
        """When a run should have started, on the monotonic clock."""
        self.due, self.was_due = due, due is not None
        self.number, self.attempt = task.state.number, 1

    def stand_for(self, wall_due: float, attempt: int, was_due: bool) -> None:
        """Make it a triggered run or a retry, which keeps the due time that it was given."""
        self._wall_due, self.attempt, self.was_due = wall_due, attempt, was_due

    @property
    def is_paused(self) -> bool:
        return self.request is None and not self.task.state.may_run

    def put_off(self) -> None:
        """In place of starting it. Its task makes it again when it may run."""
        self._actor.put_off(self)

    def take_request(self) -> TaskRequest | None:
        request, self.request = self.request, None
        return request

    @property
    def leaves_instance_open(self) -> bool:
        return self.phase in ("init", "run") or (self.phase == "setup" and self.error is None)

    def cancel(self, reason: Reason) -> None:
        if not self.abandoned:
            self.reason = reason
        self._env.executor.cancel(self)

    def on_end(self) -> None:
        self._actor.on_outcome(self)
        if self._env.starter.admitted:
            self._env.starter.on_ended(self)

    def on_abandon(self, timeout: BaseException | None) -> None:
        if timeout is None:
            self._env.starter.on_ended(self)
        else:
            self.reason = timeout
            self._env.stats.timed_out(self.task.stats)
            self.on_end()

    def on_late_return(self) -> None:
        is_open = self.leaves_instance_open
        close_instance(self._env, self.task, self._instance, is_open, self.reason, holds_id=False)
        self._env.wake_task(self.task.id)  # It may have been stuck.


class TerminateCall(TaskCall):
    """Nobody waits for it but the next instance under this id."""

    __slots__ = ()
    runs_while_draining = True

    def __init__(
        self, env: TaskEnv, task: Task, function: Callable[..., Any], args: Any, timeout: float
    ) -> None:
        super().__init__(env.executor, function, args, timeout)
        self._env, self.task, self.phase = env, task, "terminate"
        self.number, self.attempt, self.due, self._wall_due = task.state.number, 1, None, None

    @property
    def subject(self) -> Hashable:
        return self  # A hung `terminate` does not make the task stuck.

    def on_end(self) -> None:
        self._report(self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self._report(timeout)

    def _report(self, error: BaseException | None) -> None:
        if error is not None:
            self._env.stats.failed("terminate_failed", self.task.stats, "terminate", error)
        self._env.held_ids.release(self.task.id, self)


def close_instance(
    env: TaskEnv,
    task: Task,
    instance: TascBehaviour | None,
    is_open: bool,
    reason: Reason,
    holds_id: bool = True,
) -> None:
    """Call `terminate` if the instance was set up, and end its thread or process."""
    if instance is not None and is_open and overrides(instance, "terminate"):
        args = (task.id, task.state.value, reason)
        call = TerminateCall(env, task, instance.terminate, args, env.settings.timeout)
    elif isinstance(instance, Hosted):
        call = TerminateCall(env, task, instance.close, (), math.inf)
    else:
        return
    if holds_id:
        env.held_ids.hold(task.id, call)
    env.executor.submit(call)
