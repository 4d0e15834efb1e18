"""The seam between a task and wherever it is decided who runs it.

`join`, `leave`, `command` and `commit` go out through a `MemoryBackend`. `granted`, `revoked` and
`committed` come back in through the `Scheduler`. All are called with the task's lock held.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Literal

from supervisors.lowlevel import Timer
from tasc.subscriptions.subscription import Subscription
from tasc.tasks.results import NOTHING
from tasc.tasks.task import Join, Request, Task, Trigger

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler

Command = Literal["pause", "resume", "trigger", "stop"]
Change = Literal["ran", "stopped", "joined", "crashed", "evicted", "moved"]
"""What a commit is for. The first two carry a message, and the next three an error, if any."""


class MemoryBackend:
    """Keeps tasks in this process, and answers at once."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._lingering: dict[Task, Timer] = {}

    def open(self) -> None:
        """The scheduler has started."""

    def resume_stored(self) -> None:
        """From now on, take up the stored tasks that no node runs."""

    def close(self, deadline: float) -> None:
        """The scheduler's actors have stopped. The deadline is on `time.monotonic()`."""
        for timer in list(self._lingering.values()):
            timer.cancel()

    def holds_lease(self) -> bool:
        """If not, no callback may start, and every grant is about to be revoked."""
        return True

    def check_id(self, task_id: Hashable) -> None:
        """Raise if no task can have this id here."""

    def join(self, task: Task, join: Join) -> None:
        task.requests.append(join)
        if task.owner_token is None:
            self._stop_lingering(task)
            self.scheduler.granted(task)
        else:
            task.wake()

    def leave(self, task: Task) -> None:
        """The task has lost its last subscriber on this node."""
        linger = self.scheduler.settings.linger
        if task.detached:
            return
        if not linger or task.due is None:
            self.scheduler.end(task, "normal")
            return
        task.requests.clear()
        self.scheduler.revoked(task)
        deadline = self.scheduler.clock.monotonic() + linger
        self._lingering[task] = self.scheduler.timers.at(deadline, self._forget, (task, deadline))

    def command(self, task: Task, command: Command, due: float) -> None:
        if command == "stop":
            self._stop_lingering(task)
            self.scheduler.end(task, "normal")
            return
        if command == "trigger":
            task.requests.append(Trigger(due))
        else:
            task.paused = command == "pause"
        task.wake()

    def commit(self, task: Task, change: Change, detail: Any, request: Request | None) -> None:
        """Make the task's progress last, and then tell its subscribers."""
        self.scheduler.committed(task, change, detail, request)

    def restore(self, task: Task) -> None:
        """Undo what was done to the task's progress since its last commit, where that can be."""

    def replay(self, task: Task, listener: Subscription[Any]) -> None:
        """Give a new listener the task's last message, unless it has had a newer one."""
        with task.lock:
            if task.id in (listener._owed or ()) and task.message is not NOTHING:
                listener._deliver(task)

    def elsewhere(self, task_id: Hashable) -> Task | None:
        """A picture of a task that this node has no part in."""
        return None

    def all_elsewhere(self) -> Iterable[Task]:
        return ()

    def priority_list(self, task: Task) -> tuple[str, ...]:
        """The nodes that would run the task, its owner first."""
        return () if task.owner_token is None else (self.scheduler.executor.env.node,)

    def status_without_grant(self, task: Task) -> str:
        return "starting" if task.due is None else "lingering"

    def _stop_lingering(self, task: Task) -> None:
        if (timer := self._lingering.pop(task, None)) is not None:
            timer.cancel()

    def _forget(self, ticket: tuple[Task, float]) -> None:
        task, deadline = ticket
        with task.lock:
            timer = self._lingering.get(task)
            if timer is not None and timer[0] == deadline:  # Else a join came as this fired.
                del self._lingering[task]
                self.scheduler.end(task, "normal")
