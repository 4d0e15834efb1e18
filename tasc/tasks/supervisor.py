"""The supervisor of one scheduler's tasks. A child's id is its task's record."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from supervisors import Child, DynamicSupervisor, Node
from supervisors.lowlevel import ChildExit, Reason, cell_of, is_clean
from tasc.tasks import progress
from tasc.tasks.actor import TaskActor, killed
from tasc.tasks.task import Task
from tasc.tasks.views import draw_tasks

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler

DEFAULT_EVICT_AFTER = 10


class TaskSupervisor(DynamicSupervisor):
    registered = False

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.cell = cell_of(self)
        self._scheduler = scheduler
        self._recipe = Child(
            None,
            TaskActor,
            restart="transient",
            shutdown_seconds=None,  # It never blocks, and a million take a while.
            evict_after="never",
            backoff=scheduler.settings.restart_backoff(),
        )

    def wake(self, task: Task) -> None:
        """From any thread: see that the task has an actor, or has none if it has ended."""
        self.cell.dispatch(TaskSupervisor._wake, task)

    def initial_children(self) -> Sequence[Child]:
        # Set first: a task that is scheduled now is either in the list below or wakes this one.
        self._scheduler.supervisor = self
        return [self._child_for(task) for task in list(self._scheduler.tasks.values())]

    def eviction_limit(self, child: Child) -> int | Literal["never"]:
        default: Any = "never" if cast(Task, child.id).detached else DEFAULT_EVICT_AFTER
        return self._scheduler.settings.evict_after or default

    def on_child_exit(self, exit: ChildExit) -> None:
        if is_clean(exit.reason):
            return
        task, scheduler = cast(Task, exit.child.id), self._scheduler
        error = exit.reason if isinstance(exit.reason, BaseException) else killed()
        is_evicted = exit.verdict == "evict"
        scheduler.stats.crashed(
            task, error, exit.streak, None if is_evicted else exit.delay_seconds
        )
        with task.lock:
            # A live one belongs to the next supervisor, if this one has just been killed.
            if task.actor is not None and task.actor.cell.closed:
                task.actor.depart(error)
            task.not_before = scheduler.clock.monotonic() + exit.delay_seconds
            if task.owner_token is not None:
                if is_evicted:
                    scheduler.stats.evicted(task, error, exit.streak)
                scheduler.backend.restore(task)
                scheduler.backend.commit(task, "evicted" if is_evicted else "crashed", error, None)
            if task.requests or task.ending is not None:  # Its poke met a dying actor.
                self.wake(task)

    def on_unclean_stop(self, child: Child, reason: Reason) -> None:
        if not isinstance(reason, BaseException):
            super().on_unclean_stop(child, reason)
            return
        with (task := cast(Task, child.id)).lock:  # The stop overtook the news of its crash.
            progress.crashed_at_stop(task, reason)

    def describe(self, node: Node, limit: int | None) -> Node:
        children, counts = draw_tasks(self._scheduler, limit)
        return dataclasses.replace(
            node,
            kind="scheduler",
            strategy="one_for_one",
            detail=self._scheduler.schedule_in_words,
            children=children,
            counts=counts,
        )

    def _wake(self, task: Task) -> None:
        if self.has_child(task):
            self.skip_backoff(task)
        elif task.ending is None:
            self._start_unchecked(self._child_for(task))

    def _child_for(self, task: Task) -> Child:
        return self._recipe.like(task, (task,))
