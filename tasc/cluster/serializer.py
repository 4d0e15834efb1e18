"""A task's progress, to and from its stored form. The caller holds the task's lock."""

import math
from collections.abc import Hashable
from typing import Any

from tasc.cluster.claim import TaskCopy
from tasc.cluster.mirror import StoredTask
from tasc.cluster.records import Membership, Progress
from tasc.errors import BadResult, InvalidSetting, StoreError
from tasc.tasks.backend import CommitKind
from tasc.tasks.results import NOTHING
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.state import Retry, Snapshot
from tasc.tasks.task import Task
from tasc.values.codec import Codec
from tasc.values.keys import key_part, shown_part


class TaskSerializer:
    def __init__(self, scheduler: Scheduler) -> None:
        settings = scheduler.settings
        self.name = key_part(scheduler.name)
        self.codec = Codec(settings.types or ())
        self.schedule = str(settings.interval)
        if settings.cron is not None:
            self.schedule = f"{settings.cron} {settings.timezone}"
        self._scheduler = scheduler

    def key_of(self, task_id: Hashable) -> str:
        try:
            return f"{self.name}\t{key_part(self.codec.identify(task_id))}"
        except ValueError as error:
            raise InvalidSetting("task_id", task_id, str(error)) from None

    def pack_args(self, args: object) -> Any:
        try:
            return self.codec.pack(args)
        except ValueError as error:
            raise InvalidSetting("args", ..., str(error)) from None

    def pack(self, task: Task, before: Progress | None, kind: CommitKind) -> Progress | None:
        """Raises `BadResult`."""
        state = task.state
        if state.due is None:
            return None
        if before is None:
            args, value, message = self._pack("args", state.args), None, None
        else:
            args, value, message = before.args, before.state, before.message
        if kind != "moved":
            # A join can be answered during a run, which may be changing the value in place.
            if kind != "joined" or task.actor is None or task.actor.run_status is None:
                value = self._pack("state", state.value)
            if before is not None and kind == "joined":
                args = self._pack("args", state.args)
            if before is not None and state.seq != before.seq:
                message = self._pack("message", state.message)
        schedule = self._scheduler.env.schedule_of(task)
        due = None if state.due == math.inf else schedule.to_wall(state.due)
        return Progress(
            *(state.epoch, self.schedule, due, state.interval, args, value),
            *(state.number, state.seq, message, state.detached, state.retry),
        )

    def unpack(self, task: Task, progress: Progress | None) -> None:
        """Raises `ValueError`, having changed nothing."""
        state, unpack = task.state, self.codec.unpack
        if progress is None:
            if state.due is not None:
                new = self._scheduler.new_state()
                state.load(Snapshot(new.epoch, new.interval, state.args, detached=state.detached))
            return
        schedule = self._scheduler.env.schedule_of(task)
        due = math.inf if progress.due is None else schedule.from_wall(progress.due)
        retry = None if progress.retry is None else Retry(*progress.retry)
        args, value, message = (
            unpack(progress.args),
            unpack(progress.state),
            self.message_of(progress),
        )
        rest = progress.number, progress.seq, message, progress.detached
        state.load(Snapshot(progress.epoch, progress.interval, args, value, due, retry, *rest))

    def message_of(self, progress: Progress) -> Any:
        return self.codec.unpack(progress.message) if progress.seq else NOTHING

    def snapshot(
        self,
        stored: StoredTask,
        membership: Membership | None = None,
        progress: Progress | None = None,
    ) -> TaskCopy:
        membership = membership or stored.membership
        problem: object = stored.damage or (None if membership else "its roster is missing")
        task_id = shown_part(stored.key.partition("\t")[2])
        try:
            if membership is not None:
                hash(unpacked := self.codec.unpack(membership.id))
                task_id = unpacked
        except (ValueError, TypeError) as error:
            problem = error
        task = TaskCopy(self._scheduler, task_id, self._scheduler.new_state(), stored.key)
        task.state.set_paused(membership is not None and membership.paused)
        try:
            if problem is None:
                self.unpack(task, progress or stored.progress)
        except (ValueError, TypeError) as error:
            problem = error
        if problem is not None:
            task.stats.note_error(unreadable(problem))
        return task

    def _pack(self, name: str, value: object) -> Any:
        try:
            return self.codec.pack(value)
        except (ValueError, RuntimeError) as error:  # The latter if a thread changes it meanwhile.
            raise BadResult(f"the {name} cannot be stored: {error}") from None


def unreadable(cause: object) -> StoreError:
    return StoreError(f"the stored task cannot be read: {cause}. Stopping the task discards it")
