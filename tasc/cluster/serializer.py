"""A task's progress, to and from its stored form. The caller holds the task's lock."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tasc.cluster.mirror import StoredTask
from tasc.cluster.records import Membership, Progress, StoredRequest, key_part, shown_part
from tasc.errors import BadResult, InvalidSetting, RemoteError, StoreError
from tasc.tasks.backend import Change
from tasc.tasks.results import NOTHING
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Retry, Task
from tasc.values.codec import Codec

MAX_TRACEBACK = 20_000


@dataclass(slots=True, eq=False)
class Claim:
    """What a shared task has on this node besides its record."""

    key: str
    joins: dict[str, Join] = field(default_factory=dict)
    """Made on this node and not yet answered, by ticket."""
    stored: dict[str, StoredRequest] = field(default_factory=dict)
    """Those of them that have reached the store."""
    session: str = ""
    """The session under which the task was last granted."""
    latest: Progress | None = None
    """What was last committed, or sent to be."""
    unconfirmed: int = 0
    is_unreadable: bool = False


class TaskSerializer:
    def __init__(self, scheduler: Scheduler) -> None:
        settings = scheduler.settings
        self.name = key_part(scheduler.name)
        self.codec = Codec(settings.types or ())
        self.schedule = str(settings.interval)
        if settings.cron is not None:
            self.schedule = f"{settings.cron} {settings.timezone}"
        self._scheduler, self._timetable = scheduler, scheduler.timetable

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

    def pack(self, task: Task, before: Progress | None, change: Change) -> Progress | None:
        """Raises `BadResult`."""
        if task.due is None:
            return None
        if before is None:
            args, state, message = self._pack("args", task.args), None, None
        else:
            args, state, message = before.args, before.state, before.message
        if change != "moved":
            state = self._pack("state", task.state)
            if before is not None and change == "joined":
                args = self._pack("args", task.args)
            if before is not None and task.seq != before.seq:
                message = self._pack("message", task.message)
        due = None if task.due == math.inf else self._timetable.to_wall(task.due)
        return Progress(
            *(task.epoch, self.schedule, due, task.interval, args, state),
            *(task.number, task.seq, message, task.detached, task.retry),
        )

    def unpack(self, task: Task, progress: Progress | None) -> None:
        """Raises `ValueError`, having changed nothing."""
        if progress is None:
            if task.due is not None:
                task.epoch = self._scheduler.new_task(task.id).epoch
                task.state, task.due, task.retry, task.message = None, None, None, NOTHING
                task.interval, task.number, task.seq = self._scheduler.settings.interval, 0, 0
            return
        unpack = self.codec.unpack
        values = unpack(progress.args), unpack(progress.state), unpack(progress.message)
        task.args, task.state, task.message = values if progress.seq else (*values[:2], NOTHING)
        task.epoch, task.number, task.seq = progress.epoch, progress.number, progress.seq
        task.interval, task.detached = progress.interval, progress.detached
        task.due = math.inf if progress.due is None else self._timetable.from_wall(progress.due)
        task.retry = None if progress.retry is None else Retry(*progress.retry)

    def snapshot(
        self,
        stored: StoredTask,
        membership: Membership | None = None,
        progress: Progress | None = None,
    ) -> Task:
        """A task that is in no table, to look at and to deliver from."""
        membership = membership or stored.membership
        task = self._scheduler.new_task(shown_part(stored.key.partition("\t")[2]))
        task.claim = Claim(stored.key)
        try:
            if membership is not None:
                hash(task_id := self.codec.unpack(membership.id))
                task.id, task.paused = task_id, membership.paused
            if stored.damage or membership is None:
                raise ValueError(stored.damage or "its roster is missing")
            self.unpack(task, progress or stored.progress)
        except (ValueError, TypeError) as error:
            task.claim.is_unreadable, task.last_error = True, unreadable(error)
        return task

    def _pack(self, name: str, value: object) -> Any:
        try:
            return self.codec.pack(value)
        except (ValueError, RuntimeError) as error:  # The latter if a thread changes it meanwhile.
            raise BadResult(f"the {name} cannot be stored: {error}") from None


def unreadable(cause: object) -> StoreError:
    return StoreError(f"the stored task cannot be read: {cause}. Stopping the task discards it")


def pack_error(error: BaseException) -> tuple[str, str, str]:
    remote = RemoteError.of(error)
    name, text, traceback = (
        part[-MAX_TRACEBACK:].encode(errors="backslashreplace").decode()
        for part in (remote.type_name, remote.text, remote.traceback)
    )
    return name, text, traceback
