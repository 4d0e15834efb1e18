"""The supervisor of one scheduler's tasks. A child's id is its task's record."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, cast

from supervisors import Child, DynamicSupervisor, Node
from supervisors.lowlevel import Action, ChildExit, Reason, cell_of, is_clean
from tasc.tasks import outcomes
from tasc.tasks.actor import TaskActor, killed
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Task
from tasc.tasks.views import task_nodes

DEFAULT_EVICT_AFTER = 10


class TaskSupervisor(DynamicSupervisor):
    registered = False

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.cell = cell_of(self)
        self._scheduler, self._env = scheduler, scheduler.env
        self._recipe = Child(
            None,
            TaskActor,
            restart="transient",
            shutdown_seconds=None,  # A task's actor never blocks, but a million take a while.
            evict_after="never",
            backoff=scheduler.settings.restart_backoff(),
        )

    def ensure_actor(self, task: Task) -> None:
        """From any thread: see that the task has an actor, or has none if it has ended."""
        if not self.cell.closed:
            self.cell.append(Action(TaskSupervisor._ensure_actor, task))

    def initial_children(self) -> Sequence[Child]:
        # Set first: a task that is scheduled now is either in the list below or calls this one.
        self._scheduler.set_supervisor(self)
        return [self._child_for(task) for task in list(self._scheduler.table.live.values())]

    def eviction_limit(self, child: Child) -> int | Literal["never"]:
        default: Any = "never" if cast(Task, child.id).state.detached else DEFAULT_EVICT_AFTER
        return self._env.settings.evict_after or default

    def on_child_exit(self, exit: ChildExit) -> None:
        if is_clean(exit.reason):
            return
        task, env = cast(Task, exit.child.id), self._env
        error = exit.reason if isinstance(exit.reason, BaseException) else killed()
        is_evicted = exit.decision == "evict"
        with task.lock:
            # If this supervisor has just been killed, a live actor is its successor's child. It may
            # be in a run, which a rollback or a commit would spoil, so only report the crash.
            if task.actor is not None and not task.actor.cell.closed:
                env.stats.crashed(task.stats, error, exit.streak, None)
                return
            delay = None if is_evicted else exit.delay_seconds
            env.stats.crashed(task.stats, error, exit.streak, delay)
            if task.actor is not None:
                task.actor.release(error)
            task.back_off(env.system.clock.monotonic() + exit.delay_seconds)
            if task.owner_token is not None:
                if is_evicted:
                    env.stats.evicted(task.id, error, exit.streak)
                env.backend.rollback(task)
                task.state.forget_start()
                env.backend.commit(task, "evicted" if is_evicted else "crashed", error, None)
            # A wake-up sent while the actor was exiting is lost, so send it again.
            if task.requests or task.end_reason is not None:
                self.ensure_actor(task)

    def on_unclean_stop(self, child: Child, reason: Reason) -> None:
        if not isinstance(reason, BaseException):
            super().on_unclean_stop(child, reason)
            return
        with (task := cast(Task, child.id)).lock:  # It had crashed just before it was stopped.
            outcomes.crashed_at_stop(self._env, task, reason)

    def describe(self, node: Node, limit: int | None) -> Node:
        children, counts = task_nodes(self._scheduler, limit)
        return dataclasses.replace(
            node,
            kind="scheduler",
            strategy="one_for_one",
            detail=self._scheduler.schedule_in_words,
            children=children,
            counts=counts,
        )

    def _ensure_actor(self, task: Task) -> None:
        if self.has_child(task):
            self.skip_backoff(task)
        elif task.end_reason is None:
            self._start_unchecked(self._child_for(task))

    def _child_for(self, task: Task) -> Child:
        return self._recipe.like(task, (self._env, task))
