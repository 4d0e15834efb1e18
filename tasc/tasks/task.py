"""The plain record of a task on this node. It outlasts the task's actors, and runs no user code."""

from __future__ import annotations

import math
import random
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from supervisors.lowlevel import Reason, guarded, safe_repr
from tasc.schedules.own import Own
from tasc.subscriptions.receiver import Receiver
from tasc.tasks.state import TaskState
from tasc.tasks.stats import TaskStats
from tasc.tasks.subscribers import SubscriberSet

NO_BACKOFF = -math.inf
FROM_CLIENT = "client."
"""What the ticket of a client's request starts with."""

_random = random.SystemRandom()  # Neither reads nor disturbs the application's seed.


@dataclass(slots=True, eq=False)
class Join:
    """A `schedule` that waits for its `init`."""

    args: Any
    detached: bool
    receiver: Receiver | None = None
    """`None` if it came through a store."""
    ticket: str = ""
    """Names it in the store."""
    during_run: bool = False
    """It was answered during a run. If that run ends the task, the join starts it anew."""
    schedule: Own | None = None

    def mark_during_run(self) -> None:
        self.during_run = True


@dataclass(slots=True, eq=False)
class Trigger:
    """A request to run now, as if due at this wall time."""

    due: float
    ticket: str = ""


TaskRequest = Join | Trigger
_NO_REQUESTS: list[TaskRequest] = []
"""It stays empty. Most tasks have none, and so share it."""


class TaskRunner(Protocol):
    """A task's actor."""

    cell: Any

    @property
    def run_status(self) -> str | None: ...
    @property
    def has_instance_to_close(self) -> bool: ...
    def wake(self) -> None: ...
    def put_off(self, call: Any) -> None: ...
    def on_outcome(self, call: Any) -> None: ...
    def release(self, reason: Reason) -> None: ...


class Spawner(Protocol):
    """A task's scheduler."""

    name: str

    def ensure_actor(self, task: Task) -> None: ...


class Task:
    """`lock` guards all that changes, so that no message can overtake a join, a leave or an end."""

    __slots__ = (
        "_spawner",
        "actor",
        "backoff_ends",
        "commit_pending",
        "end_reason",
        "id",
        "jitter",
        "lock",
        "owner_token",
        "requests",
        "state",
        "stats",
        "subscribers",
    )

    def __init__(self, spawner: Spawner, id: Hashable, state: TaskState) -> None:
        self.id = id
        self.lock = guarded(RLock())
        self.state, self.stats, self.subscribers = state, TaskStats(id), SubscriberSet()
        self.requests = _NO_REQUESTS
        self.actor: TaskRunner | None = None
        self.owner_token: object = None
        """While set, this node may run the task. What began under another token is discarded."""
        self.commit_pending = False
        """True while a commit is on its way to the store. No callback starts meanwhile."""
        self.end_reason: Reason | None = None
        self.jitter = 0.0
        """How long after its due time the next run starts."""
        self.backoff_ends = NO_BACKOFF
        """On the monotonic clock."""
        self._spawner = spawner

    def __repr__(self) -> str:
        return f"<task {safe_repr(self.id)} of scheduler {self._spawner.name!r}>"

    @property
    def path(self) -> tuple[str, Hashable]:
        return self._spawner.name, self.id

    @property
    def is_evicted(self) -> bool:
        return isinstance(self.end_reason, BaseException)

    def wake(self) -> None:
        """Have the task's actor, started if need be, look at this record again on a worker."""
        actor = self.actor
        if actor is not None:
            actor.wake()
        else:
            self._spawner.ensure_actor(self)

    def set_actor(self, actor: TaskRunner | None) -> None:
        self.actor = actor

    def grant(self) -> None:
        """Let this node run the task, with a new instance."""
        self.owner_token = object()
        self.wake()

    def go_on_from(self, earlier: Task) -> None:
        self.state, self.stats = earlier.state, earlier.stats
        self.backoff_ends = earlier.backoff_ends
        self.grant()

    def revoke(self) -> None:
        self.owner_token, self.requests = None, _NO_REQUESTS
        self.wake()

    def restart(self) -> None:
        self.end_backoff()
        self.grant()

    def end(self, reason: Reason) -> None:
        self.end_reason, self.owner_token = reason, None
        self.requests = _NO_REQUESTS

    def add_request(self, request: TaskRequest) -> None:
        if self.requests:
            self.requests.append(request)
        else:
            self.requests = [request]

    def remove_request(self, request: TaskRequest | None) -> None:
        if request in self.requests:
            self.requests.remove(request)
            self.requests = self.requests or _NO_REQUESTS

    def set_commit_pending(self, is_pending: bool) -> None:
        self.commit_pending = is_pending

    def back_off(self, until: float) -> None:
        self.backoff_ends = until

    def end_backoff(self) -> None:
        self.backoff_ends = NO_BACKOFF

    def on_new_due_time(self, max_jitter: float | None) -> None:
        self.backoff_ends = NO_BACKOFF
        self.draw_jitter(max_jitter)

    def draw_jitter(self, max_jitter: float | None) -> None:
        if max_jitter:
            self.jitter = _random.uniform(0, max_jitter)
