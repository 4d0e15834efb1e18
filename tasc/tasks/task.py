"""The plain record of a task on this node: its state, its requests and who hears from it.

It outlasts the task's actors, and runs no user code.
"""

from __future__ import annotations

import math
import random
import threading
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisors.lowlevel import Reason, guarded, safe_repr
from tasc.schedules import MAX_CAUGHT_UP, Own, Rule, Schedule
from tasc.subscriptions import ALL, Receiver
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.mail import Letter
from tasc.tasks.stats import TaskStats

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler
    from tasc.tasks.task_actor import TaskActor

NO_BACKOFF = -math.inf
FROM_CLIENT = "client."
"""What the ticket of a client's request starts with."""

_NEVER = -math.inf  # One object for all tasks.
_random = random.SystemRandom()  # Neither reads nor disturbs the application's seed.


class Task:
    """`lock` guards all that changes, so that no message can overtake a join, a leave or an end."""

    __slots__ = (
        "actor",
        "backoff_ends",
        "commit_pending",
        "crash_pending",
        "end_reason",
        "id",
        "is_unloaded",
        "jitter",
        "lock",
        "mailbox",
        "owner_token",
        "requests",
        "scheduler",
        "state",
        "stats",
        "subscribers",
    )

    def __init__(self, scheduler: Scheduler, id: Hashable, state: TaskState) -> None:
        self.scheduler, self.id = scheduler, id
        self.lock = guarded(RLock())
        self.state, self.stats, self.subscribers = state, TaskStats(id), SubscriberSet()
        self.requests = _NO_REQUESTS
        self.mailbox: deque[Letter] | tuple[()] = ()
        """Its messages. The one that is being handled stays at the head until its commit."""
        self.actor: TaskActor | None = None
        self.owner_token: object = None
        """While set, this node may run the task. What began under another token is discarded."""
        self.commit_pending = False
        """True while a commit is on its way to the store. No callback starts meanwhile."""
        self.crash_pending = False
        """While it is live: its actor has crashed, and the supervisor has yet to decide."""
        self.end_reason: Reason | None = None
        self.is_unloaded = False
        """True if it has ended here only to make room, and goes on in the store."""
        self.jitter = 0.0
        """How long after its due time the next run starts."""
        self.backoff_ends = NO_BACKOFF
        """On the monotonic clock."""

    def __repr__(self) -> str:
        return f"<task {safe_repr(self.id)} of scheduler {self.scheduler.name!r}>"

    @property
    def path(self) -> tuple[str, Hashable]:
        return self.scheduler.name, self.id

    @property
    def is_evicted(self) -> bool:
        return isinstance(self.end_reason, BaseException)

    def wake(self) -> None:
        """Have the task's actor, started if need be, look at this record again on a worker."""
        actor = self.actor
        if actor is not None:
            actor.wake()
        elif (supervisor := self.scheduler.supervisor) is not None:
            supervisor.ensure_actor(self)

    def grant(self) -> None:
        """Let this node run the task, with a new instance."""
        self.owner_token = object()
        self.wake()

    def revoke(self) -> None:
        self.owner_token, self.requests = None, _NO_REQUESTS
        self.wake()

    def restart(self) -> None:
        self.backoff_ends = NO_BACKOFF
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

    def open_mailbox(self) -> deque[Letter]:
        if not isinstance(self.mailbox, deque):
            self.mailbox = deque()
        return self.mailbox

    def remove_letter(self) -> None:
        """That at the head. An empty mailbox is dropped, since it would weigh a third of a task."""
        self.open_mailbox().popleft()
        self.mailbox = self.mailbox or ()

    def on_new_due_time(self) -> None:
        self.backoff_ends = NO_BACKOFF
        self.draw_jitter()

    def draw_jitter(self) -> None:
        if max_jitter := self.scheduler.settings.jitter:
            self.jitter = _random.uniform(0, max_jitter)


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


@dataclass(slots=True, eq=False)
class Trigger:
    """A request to run now, as if due at this wall time."""

    due: float
    ticket: str = ""


TaskRequest = Join | Trigger
_NO_REQUESTS: list[TaskRequest] = []
"""It stays empty. Most tasks have none, and so share it."""


# The part of a task that a store keeps.


class Retry(NamedTuple):
    """A run that is to be tried again. `due` is a wall time."""

    due: float
    attempt: int
    was_due: bool


Dated = tuple[Rule | None, float]
"""A rule, and the wall time from which it governs."""


class Snapshot(NamedTuple):
    """A state as it comes back from a store. The pause and the wanted rule are stored apart."""

    epoch: int
    interval: float | None
    args: Any = ()
    value: Any = None
    due: float | None = None
    retry: Retry | None = None
    number: int = 0
    seq: int = 0
    message: Any = NOTHING
    detached: bool = False
    rule: Rule | None = None
    planned_after: float = -math.inf
    owed: tuple[float, ...] = ()
    started: tuple[str, float] | None = None
    lost: int = 0
    succeeded_at: float | None = None


class TaskState:
    """How each event changes it. Times come in as arguments, on the schedule's clock."""

    __slots__ = (*Snapshot._fields, "paused", "wanted", "wanted_since", "interim")

    def __init__(self, epoch: int, interval: float | None) -> None:
        self.epoch = epoch
        """Tells this life of the id from earlier ones."""
        self.interval = interval
        self.args: Any = ()
        self.value: Any = None
        """What the callbacks get and return as `state`."""
        self.due: float | None = None
        """`None` until the first `init` has returned."""
        self.retry: Retry | None = None
        self.number = 0
        """How many runs are over, with all their tries, or were skipped."""
        self.seq = 0
        self.message: Any = NOTHING
        self.detached = self.paused = False
        self.rule: Rule | None = None
        """What `due` was worked out from. `None` is the scheduler's."""
        self.wanted: Rule | None = None
        """It takes the place of `rule` between two runs, as of the wall time `wanted_since`."""
        self.wanted_since = 0.0
        self.interim: tuple[Dated, ...] = ()
        """What was wanted before that, and may not have been applied."""
        self.planned_after = _NEVER
        """Of a cron task: `due` is the first time after this one."""
        self.owed: tuple[float, ...] = ()
        """Wall times that were missed under an earlier rule, and are still to be run."""
        self.started: tuple[str, float] | None = None
        """Where and when `retry` began, if that was stored and no outcome has been."""
        self.lost = 0
        """How often the present run has been lost with its node."""
        self.succeeded_at: float | None = None

    @property
    def interval_ms(self) -> int | None:
        return None if self.interval is None else round(self.interval * 1000)

    @property
    def own_schedule(self) -> Own | None:
        return None if self.wanted is None else self.wanted.own

    @property
    def may_run(self) -> bool:
        """A pause holds back due runs, but not the retries of a triggered one."""
        return not self.paused or (self.retry is not None and not self.retry.was_due)

    def load(self, stored: Snapshot) -> None:
        self.epoch, self.interval, self.detached = stored.epoch, stored.interval, stored.detached
        self.args, self.value, self.message = stored.args, stored.value, stored.message
        self.number, self.seq, self.succeeded_at = stored.number, stored.seq, stored.succeeded_at
        self.rule, self.due, self.planned_after = stored.rule, stored.due, stored.planned_after
        self.retry, self.started = stored.retry, stored.started
        self.owed, self.lost = stored.owed, stored.lost

    def inherit(self, evicted: TaskState) -> None:
        self.value, self.interval = evicted.value, evicted.interval
        self.rule = self.wanted = evicted.rule

    def waiting_rules(self) -> tuple[Dated, ...]:
        """Those to apply, in order. An edit that was undone before that counts for nothing."""
        if self.wanted is self.rule:
            return ()
        waiting = (*self.interim, (self.wanted, self.wanted_since))
        present = self.rule and self.rule.own
        same = (at for at, (rule, _) in enumerate(waiting, 1) if (rule and rule.own) == present)
        return waiting[max(same, default=0) :] or waiting[-1:]

    def want(
        self,
        rule: Rule | None,
        since: float,
        interval: float | None,
        interim: tuple[Dated, ...] = (),
    ) -> None:
        """A task that has not started takes the rule at once, with its `interval`."""
        self.wanted, self.wanted_since, self.interim = rule, since, interim
        if self.due is None and rule is not self.rule:
            self.rule, self.interval = rule, interval

    def restore_value(self, value: object) -> None:
        if self.args is self.value:  # As for a plain function, which a revival gives them again.
            self.args = value
        self.value = value

    def joined(
        self,
        schedule: Schedule,
        now: float,
        result: tuple[Any, float | None],
        args: object,
        detached: bool,
        immediate: bool,
    ) -> None:
        """Take the new state and interval that `init` returned."""
        value, interval = result
        is_new = self.due is None
        if value is not NOTHING:
            self.value = value
        if interval is not None and not schedule.on_wall_clock:
            self.interval = interval
        if is_new or detached:
            self.args = args
        if is_new and immediate:
            self.due = now
        elif interval is not None:
            self.due = now + interval
        elif is_new:
            self.due = schedule.first(now, self.interval)
        if schedule.on_wall_clock and (is_new or interval is not None):
            self.planned_after = now
        self.detached |= detached

    def set_timer(self, schedule: Schedule, now: float, interval: float) -> None:
        """For the result of `on_receive`."""
        self.due = now + interval
        if schedule.on_wall_clock:
            self.planned_after = now
        elif interval != math.inf:
            self.interval = interval

    def keep_within(self, rule: Rule, now: float | None = None) -> None:
        assert self.due is not None
        self.due = rule.not_before_start(self.due, now)

    def lose_run(self) -> None:
        assert self.retry is not None
        self.retry = self.retry._replace(attempt=self.retry.attempt + 1)
        self.started, self.lost = None, self.lost + 1

    def take_owed(self) -> Retry:
        self.retry, self.owed = Retry(self.owed[0], 1, False), self.owed[1:]
        return self.retry

    def ran(
        self, message: object, value: object, next_due: float | None = None, at: float = 0.0
    ) -> None:
        """With `next_due` it does the work of `move_on` too, which most runs then need not call."""
        if next_due is not None:
            self.number, self.retry, self.due = self.number + 1, None, next_due
            self.started, self.lost = None, 0
        self.succeeded_at = at
        if message is not NOTHING:
            self.seq += 1
            self.message = message
        if value is not NOTHING:
            self.value = value

    def move_on(
        self, schedule: Schedule, now: float, was_due: bool, interval: float | None = None
    ) -> None:
        """A run is over, with all its tries. `interval` is the one that it asked for, if any."""
        self.number += 1
        self.retry, self.started, self.lost = None, None, 0
        if not schedule.on_wall_clock:
            self.interval = self.interval if interval is None else interval
        elif interval is not None or was_due:
            self.planned_after = now if interval is not None or self.due is None else self.due
        if interval is not None and (schedule.on_wall_clock or not was_due):
            self.due = now + interval
        else:
            before = now if self.due is None else self.due
            self.due = schedule.after_run(before, now, self.interval, was_due)

    def try_again(self, retry: Retry) -> None:
        self.retry, self.started = retry, None

    def catch_up(self, schedule: Schedule, now: float, overran: bool) -> int:
        """Apply `misfire` to the due times that have passed. Returns how many it skips."""
        assert self.due is not None
        chosen, skipped = schedule.catch_up(self.due, now, self.interval, overran)
        if skipped:
            self.due = chosen
            self.number += skipped  # One may have been cut short, and its key must not be reused.
            if schedule.on_wall_clock:
                self.planned_after = min(chosen - 0.5, now)
        return skipped

    def plan_afresh(self, rule: Rule, now: float) -> None:
        self.due = rule.first(now)
        self.planned_after = now if rule.schedule.on_wall_clock else _NEVER

    def change_rule(self, rule: Rule | None, default: Rule, since: float) -> None:
        """`rule` governs the due times after the wall time `since`. Those before stay owed."""
        assert self.due is not None
        old, new = self.rule or default, rule or default
        self.rule = rule
        before, after = old.schedule, new.schedule
        due = before.to_wall(self.due)
        own, was_own = new.own or {}, old.own or {}
        is_overruled = any(own.get(key) != was_own.get(key) for key in ("cron", "interval"))
        # The task itself may have asked for its interval, or for one run at a time of its choice.
        has_chosen = self.interval != old.terms.interval or not before.can_be_due_at(self.due)
        has_chosen &= not is_overruled
        keeps_interval = has_chosen and self.interval is not None and not after.on_wall_clock
        has_moved_its_start = since < old.terms.start and old.terms.start != new.terms.start
        keeps_due = has_chosen or (old.text == new.text and not is_overruled)
        if keeps_due and not has_moved_its_start:
            self.due = new.not_before_start(after.from_wall(due))
        else:
            end = min(before.from_wall(since), old.end)
            if self.due <= end:
                missed = before.last_times(self.due, end, self.interval, MAX_CAUGHT_UP)
                self.owed = (*self.owed, *map(before.to_wall, missed))[-MAX_CAUGHT_UP:]
            self.plan_afresh(new, after.from_wall(since))
        if not keeps_interval:
            self.interval = new.terms.interval


# Who receives from a task: the subscribers that keep it alive, and those that only listen.


class SubscriberSet:
    """Subscriptions, at most one for each subscriber."""

    __slots__ = ("_by_key", "_only")

    def __init__(self) -> None:
        self._only: tuple[Receiver, ...] = ()
        """Most tasks have one at most, and a dict would weigh a tenth of a task."""
        self._by_key: dict[object, Receiver] | None = None

    def __bool__(self) -> bool:
        return bool(self._only or self._by_key)

    def all(self) -> tuple[Receiver, ...]:
        # In this order, since a reader with no lock may race the `add` of a second one.
        return self._only or (*(self._by_key or {}).values(),)

    def by_key(self) -> dict[object, Receiver]:
        return {each.key: each for each in self._only} or (self._by_key or {}).copy()

    def get(self, key: object) -> Receiver | None:
        for only in self._only:
            return only if only.key is key or only.key == key else None
        return (self._by_key or {}).get(key)

    def add(self, receiver: Receiver) -> Receiver:
        """Returns the subscriber's earlier subscription instead, if it has one."""
        if not self:
            self._only = (receiver,)
            return receiver
        if self._by_key is None:
            self._by_key = self.by_key()
            self._only = ()
        return self._by_key.setdefault(receiver.key, receiver)

    def remove(self, receiver: Receiver) -> bool:
        """Says whether it was here."""
        if self.get(receiver.key) is not receiver:
            return False
        if self._by_key is not None and len(self._by_key) > 1:
            del self._by_key[receiver.key]
        else:
            self.clear()
        return True

    def clear(self) -> None:
        self._only, self._by_key = (), None


class Listeners:
    """A scheduler's subscriptions that keep no task alive."""

    def __init__(self) -> None:
        self.by_task: dict[Hashable, SubscriberSet] = {}
        """For each task id that has some, and for `ALL`."""
        # Removing an id's last listener drops its set, which must not lose one added meanwhile.
        self._lock = guarded(threading.Lock())

    def __bool__(self) -> bool:
        return bool(self.by_task)

    def add(self, listener: Receiver) -> Receiver:
        with self._lock:
            return self.by_task.setdefault(listener.task_id, SubscriberSet()).add(listener)

    def remove(self, listener: Receiver) -> None:
        with self._lock:
            group = self.by_task.get(listener.task_id)
            if group is not None and group.remove(listener) and not group:
                del self.by_task[listener.task_id]

    def get(self, task_id: Hashable, key: object) -> Receiver | None:
        group = self.by_task.get(task_id)
        return None if group is None else group.get(key)

    def everyone(self) -> list[Receiver]:
        with self._lock:
            return [listener for group in self.by_task.values() for listener in group.all()]

    def of(self, task_id: Hashable) -> dict[object, Receiver]:
        """Who listens to the task, each subscriber once."""
        group = self.by_task.get(ALL)
        audience = {} if group is None else group.by_key()
        if (group := self.by_task.get(task_id)) is not None:
            audience.update(group.by_key())
        return audience

    def with_subscribers(
        self, task_id: Hashable, subscribers: SubscriberSet, emitted: TaskState | None = None
    ) -> tuple[Receiver, ...]:
        """All who hear from a task, or of the message in `emitted`. Each subscriber comes once."""
        audience = self.of(task_id)
        if emitted is not None:
            for key, listener in list(audience.items()):
                if listener.newest is not None and listener.has_had(
                    task_id, emitted.epoch, emitted.seq
                ):
                    del audience[key]
        for each in subscribers.all():
            if each.is_open or each.key not in audience:
                audience[each.key] = each
        return tuple(audience.values())
