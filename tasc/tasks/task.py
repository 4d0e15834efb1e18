"""The plain record of a task. It outlasts the task's actors, and runs no user code."""

from __future__ import annotations

import math
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisors.lowlevel import Reason, safe_repr
from tasc.tasks.results import NOTHING

if TYPE_CHECKING:
    from tasc.subscriptions.subscription import Subscription
    from tasc.tasks.actor import TaskActor
    from tasc.tasks.scheduler import Scheduler

LONG_AGO = -math.inf


@dataclass(slots=True, eq=False)
class Join:
    """A `schedule` that waits for its `init`."""

    args: Any
    detached: bool
    subscription: Subscription[Any] | None
    """`None` if it was made on another node."""
    ticket: str = ""


@dataclass(slots=True, eq=False)
class Trigger:
    """A request to run now, as if due at this wall time."""

    due: float
    ticket: str = ""


Request = Join | Trigger


class Retry(NamedTuple):
    """A run that is to be tried again."""

    due: float
    attempt: int
    was_due: bool


class Task:
    """`lock` guards all that changes, so that no message can overtake a join, a leave or an end."""

    __slots__ = (
        "abandoned",
        "actor",
        "args",
        "claim",
        "crashes",
        "detached",
        "due",
        "ending",
        "epoch",
        "held",
        "id",
        "interval",
        "jitter",
        "last_error",
        "lock",
        "message",
        "not_before",
        "number",
        "owner_token",
        "paused",
        "requests",
        "retry",
        "runs",
        "scheduler",
        "seq",
        "state",
        "subscriptions",
        "timeouts",
    )

    def __init__(self, scheduler: Scheduler, id: Hashable, epoch: int) -> None:
        self.scheduler = scheduler
        self.id = id
        self.lock = RLock()

        # Its progress, which a store keeps.
        self.epoch = epoch
        """Tells this life of the id from earlier ones."""
        self.args: Any = ()
        self.state: Any = None
        self.interval = scheduler.settings.interval
        self.due: float | None = None
        """On the timetable's clock. `None` until the first `init` has returned."""
        self.retry: Retry | None = None
        self.number = 0
        """How many runs are over, with all their tries, or were skipped."""
        self.seq = 0
        self.message: Any = NOTHING
        self.paused = self.detached = False

        # Its life on this node.
        self.subscriptions: dict[object, Subscription[Any]] = {}
        self.requests: list[Request] = []
        self.actor: TaskActor | None = None
        self.owner_token: object = None
        """While set, this node may run the task. What began under another grant is discarded."""
        self.claim: Any = None
        """What a shared home keeps of it."""
        self.held = False
        """True while a commit is on its way to the store."""
        self.ending: Reason | None = None
        self.jitter = 0.0
        self.not_before = LONG_AGO
        """The end of the backoff, on the monotonic clock."""
        self.last_error: BaseException | None = None
        self.runs = self.crashes = self.timeouts = self.abandoned = 0

    def __repr__(self) -> str:
        return f"<task {safe_repr(self.id)} of scheduler {self.scheduler.name!r}>"

    def wake(self) -> None:
        """Have the task's actor look at this record again, starting one if need be."""
        actor = self.actor
        if actor is not None:
            actor.wake()
        elif (supervisor := self.scheduler.supervisor) is not None:
            supervisor.wake(self)

    @property
    def status(self) -> str:
        actor = self.actor
        if self.ending is not None:
            return "evicted" if isinstance(self.ending, BaseException) else "stopped"
        if self.paused:
            return "paused"
        if self.owner_token is None:
            return self.scheduler.backend.status_without_grant(self)
        if actor is not None and (status := actor.run_status) is not None:
            return status
        if self.abandoned and self.scheduler.executor.refusal(self.abandoned):
            return "stuck"
        if self.due is None:
            return "starting"
        return "restarting" if actor is None and self.crashes else "idle"

    def next_due(self) -> float | None:
        """The wall time of the next run, jitter and backoff included."""
        if self.due is None or self.ending is not None or self.paused:
            return None
        clock, timetable = self.scheduler.clock, self.scheduler.timetable
        backoff_ends = self.not_before - clock.monotonic() + clock.time()
        if self.retry is not None:
            return max(backoff_ends, self.retry.due)
        due = timetable.to_wall(self.due + self.jitter)
        return max(due, backoff_ends) if due < math.inf else None
