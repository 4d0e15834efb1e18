"""Passing what a scheduler has on to the one that replaces it at a reload."""

from tasc.tasks.backend import MemoryBackend
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Task


class Handover:
    """Taken from a scheduler that starts no more runs. Tasks in a store pass through that."""

    def __init__(self, old: Scheduler) -> None:
        self._old, self._listeners = old, old.listeners.everyone()
        self._tasks = list(old.tasks.values()) if old.env.is_local else []
        for listener in self._listeners:
            old.listeners.remove(listener)

    def pass_to(self, new: Scheduler) -> None:
        """Once the old one has stopped."""
        for listener in self._listeners:
            listener.move_to(new)
            new.listeners.add(listener)
            if listener.end_reason is not None:  # Read after adding: it may be closing just now.
                new.listeners.remove(listener)
        if isinstance(self._old.backend, MemoryBackend) and isinstance(new.backend, MemoryBackend):
            new.backend.keep_history_of(self._old.backend)
            for task in self._tasks:
                if task.end_reason == "shutdown" and task.state.detached:
                    new.with_task(task.id, self._go_on, task, new)

    def _go_on(self, task: Task, earlier: Task, new: Scheduler) -> None:
        if task.state.due is None:
            state, was = earlier.state, self._old.env.rule_of(earlier)
            rule, wanted = new.rules.of(was.own, was.text), new.rules.of(state.own_schedule)
            state.move_to_rules(rule, wanted, new.env.wall_time())
            task.go_on_from(earlier)
