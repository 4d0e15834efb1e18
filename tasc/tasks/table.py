"""A scheduler's tasks by their ids: the live ones, those of other nodes, and the last evicted."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

from supervisors.lowlevel import guarded, safe_repr
from tasc.errors import InvalidSetting, UnknownTask, suggest
from tasc.settings import options
from tasc.subscriptions.subscription import ALL
from tasc.tasks.backend import TaskBackend
from tasc.tasks.settings import Settings
from tasc.tasks.state import TaskState
from tasc.tasks.stats import KEPT_FAILURES
from tasc.tasks.task import Spawner, Task

T = TypeVar("T")

MAX_ID = 1000


class TableOwner(Spawner, Protocol):
    """The scheduler."""

    settings: Settings
    backend: TaskBackend


class TaskTable:
    """An entry is added, replaced or removed under the lock of its task."""

    def __init__(self, scheduler: TableOwner) -> None:
        self.live: dict[Hashable, Task] = {}
        self.evicted: dict[Hashable, Task] = {}
        self.has_had_a_task = False
        self._scheduler = scheduler
        self._epochs = itertools.count(int.from_bytes(os.urandom(7)))
        self._evicting = guarded(threading.Lock())  # Tasks that are evicted together trim one list.

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str or len(task_id) > MAX_ID:
            check_task_id(task_id)
            self._scheduler.backend.check_id(task_id)

    def new_state(self) -> TaskState:
        self.has_had_a_task = True
        return TaskState(next(self._epochs), self._scheduler.settings.interval)

    def new_task(self, task_id: Hashable) -> Task:
        return Task(self._scheduler, task_id, self.new_state())

    def find(self, task_id: Hashable) -> Task:
        self.check_id(task_id)
        task = self.live.get(task_id) or self._scheduler.backend.elsewhere(task_id)
        # The table is read again, since an evicted task may have been scheduled anew meanwhile.
        if (task := task or self.evicted.get(task_id) or self.live.get(task_id)) is None:
            known = [id for id in itertools.islice(list(self.live), 1000) if isinstance(id, str)]
            remedy = suggest(task_id, known, "tasks") if known else "schedule it first"
            problem = f"scheduler {self._scheduler.name!r} has no task {safe_repr(task_id)}"
            raise UnknownTask(f"{problem}; {remedy}")
        return task

    def listed(self) -> list[Task]:
        return list(self.each_listed())

    def each_listed(self) -> Iterator[Task]:
        """The live tasks, those of other nodes, and the last evicted ones."""
        # One copy for the whole walk, or a task that is resumed meanwhile would be in no part.
        # The evicted are read on both sides of it, since a task may move either way in between.
        evicted, live = self.evicted.copy(), self.live.copy()
        evicted |= self.evicted.copy()
        yield from live.values()
        for task in self._scheduler.backend.all_elsewhere(live.values()):
            evicted.pop(task.id, None)
            if task.id not in live:  # One that is just being made or ended has no stored key.
                yield task
        yield from (task for id, task in evicted.items() if id not in live)

    def with_task(self, task_id: Hashable, function: Callable[..., T], *args: Any) -> T:
        """Call `function(task, *args)` under the lock of the live task, made if need be."""
        while True:
            task = self.live.get(task_id) or self.new_task(task_id)
            with task.lock:  # Before a new one is entered, or a reader could find it still empty.
                if task.end_reason is None and self.live.setdefault(task_id, task) is task:
                    return function(task, *args)

    def if_live(self, task_id: Hashable, function: Callable[[Task], T]) -> T | None:
        """Like `with_task`, but it makes none."""
        while (task := self.live.get(task_id)) is not None:
            with task.lock:
                if task.end_reason is None:  # Else its joins may have gone to a successor.
                    return function(task)
        return None

    def replace(self, successor: Task) -> None:
        self.live[successor.id] = successor

    def remove(self, task: Task) -> None:
        del self.live[task.id]

    def forget_evicted(self, task_id: Hashable) -> None:
        self.evicted.pop(task_id, None)

    def wake(self, task_id: Hashable) -> None:
        task = self.live.get(task_id)
        if task is not None and (actor := task.actor) is not None:
            actor.wake()

    def list_as_evicted(self, task: Task, error: BaseException) -> None:
        task.stats.note_error(error)
        with self._evicting:
            self.evicted[task.id] = task
            for task_id in list(self.evicted)[:-KEPT_FAILURES]:
                self.forget_evicted(task_id)


def check_task_id(task_id: Hashable) -> None:
    if task_id is ALL:
        raise InvalidSetting(
            "task_id", task_id, "only subscribe() and history() take it; give an id"
        )
    if type(task_id) is str and len(task_id) > MAX_ID:
        raise InvalidSetting("task_id", task_id, f"use at most {MAX_ID} characters")
    options.read_one("task_id", task_id, options.hashable)
