"""Passing what a scheduler has on to the one that replaces it at a reload."""

from tasc.tasks.backend import MemoryBackend
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Task, TaskRequest


class Handover:
    """Taken from a scheduler that starts no more runs. Tasks in a store pass through that."""

    def __init__(self, old: Scheduler) -> None:
        self._old, self._listeners = old, old.joins.listeners.everyone()
        tasks = list(old.table.live.values()) if old.env.is_local else []
        self._requests = {task: list(task.requests) for task in tasks}
        for listener in self._listeners:
            old.joins.listeners.remove(listener)

    def pass_to(self, new: Scheduler) -> None:
        """Once the old one has stopped."""
        for listener in self._listeners:
            listener.move_to(new.joins)
            new.joins.listeners.add(listener)
            if listener.end_reason is not None:  # Read after adding: it may be closing just now.
                new.joins.listeners.remove(listener)
        if isinstance(self._old.backend, MemoryBackend) and isinstance(new.backend, MemoryBackend):
            new.backend.keep_history_of(self._old.backend)
            for old_task, requests in self._requests.items():
                joins = (each for each in requests if isinstance(each, Join))
                is_detached = old_task.state.detached or any(each.detached for each in joins)
                if old_task.end_reason == "shutdown" and is_detached:
                    new.table.with_task(old_task.id, self._take_over, old_task, requests, new)

    def _take_over(
        self, task: Task, old_task: Task, requests: list[TaskRequest], new: Scheduler
    ) -> None:
        if task.state.due is None and old_task.state.due is not None:
            old_rule = self._old.env.rule_of(old_task)
            rule_in_force = new.rules.of(old_rule.own, old_rule.text)
            wanted = new.rules.of(old_task.state.own_schedule)
            old_task.state.move_to_rules(rule_in_force, wanted, new.env.wall_time())
            task.go_on_from(old_task)
        for each in requests:
            if not isinstance(each, Join):
                new.backend.command(task, "trigger", each.due)
            elif each.detached:
                new.backend.join(task, Join(each.args, True, schedule=each.schedule))
