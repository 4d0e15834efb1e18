"""The subscriptions that listen to a scheduler's tasks and keep none alive."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

from tasc.subscriptions.subscription import ALL, Subscription
from tasc.tasks.task import Task

Audience = dict[object, Subscription[Any]]


class Listeners(dict[Hashable, Audience]):
    """For each task id, and for `ALL`, the listeners by subscriber."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # An id's last listener must not take a new one with it.

    def add(self, listener: Subscription[Any]) -> Subscription[Any]:
        """Returns the subscriber's earlier subscription instead, if it has one."""
        with self._lock:
            return self.setdefault(listener._task_id, {}).setdefault(listener._key, listener)

    def remove(self, listener: Subscription[Any]) -> None:
        with self._lock:
            group = self.get(listener._task_id, {})
            if group.get(listener._key) is listener:
                del group[listener._key]
                if not group:
                    del self[listener._task_id]

    def everyone(self) -> list[Subscription[Any]]:
        with self._lock:
            return [listener for group in self.values() for listener in group.values()]

    def of(self, task: Task) -> Audience:
        """Who listens to the task, each subscriber once."""
        audience = self.get(ALL, {}).copy()
        if (group := self.get(task.id)) is not None:
            audience.update(group.copy())
        return audience
