"""The part of a task that a store keeps, and how each event changes it.

Nothing here reads a clock or touches a thread. Times are on the schedule's clock.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tasc.schedules.schedule import Schedule
from tasc.tasks.results import NOTHING


class Retry(NamedTuple):
    """A run that is to be tried again. `due` is a wall time."""

    due: float
    attempt: int
    was_due: bool


class Snapshot(NamedTuple):
    """A state as it comes back from a store. `paused` is stored apart from it."""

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


class TaskState:
    __slots__ = (*Snapshot._fields, "paused")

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

    @property
    def interval_ms(self) -> int | None:
        return None if self.interval is None else round(self.interval * 1000)

    @property
    def may_run(self) -> bool:
        """A pause holds back due runs, but not the retries of a triggered one."""
        return not self.paused or (self.retry is not None and not self.retry.was_due)

    def load(self, snapshot: Snapshot) -> None:
        self.epoch, self.interval, self.args, self.value, self.due = snapshot[:5]
        self.retry, self.number, self.seq, self.message, self.detached = snapshot[5:]

    def inherit(self, evicted: TaskState) -> None:
        self.value, self.interval = evicted.value, evicted.interval

    def set_paused(self, paused: bool) -> None:
        self.paused = paused

    def forget_detached(self) -> None:
        self.detached = False

    def replace_message(self, stored: object) -> None:
        """Deliver the copy that came back from the store, as every other node does."""
        self.message = stored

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
        (value, interval), is_new = result, self.due is None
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
        self.detached |= detached

    def ran(self, message: object, value: object, next_due: float | None = None) -> None:
        """With `next_due` it does the work of `move_on` too, which most runs then need not call."""
        if next_due is not None:
            self.number, self.retry, self.due = self.number + 1, None, next_due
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
        self.retry = None
        if interval is not None and not schedule.on_wall_clock:
            self.interval = interval
        if interval is not None and (schedule.on_wall_clock or not was_due):
            self.due = now + interval
        else:
            before = now if self.due is None else self.due
            self.due = schedule.after_run(before, now, self.interval, was_due)

    def try_again(self, retry: Retry) -> None:
        self.retry = retry

    def catch_up(self, schedule: Schedule, now: float, overran: bool) -> int:
        """Apply `misfire` to the due times that have passed. Returns how many it skips."""
        assert self.due is not None
        chosen, skipped = schedule.catch_up(self.due, now, self.interval, overran)
        if skipped:
            self.due = chosen
            self.number += skipped  # One may have been cut short, and its key must not be reused.
        return skipped

    def change_schedule(self, schedule: Schedule, now: float, interval: float | None) -> None:
        self.interval, self.retry = interval, None
        self.number += 1
        self.due = schedule.first(now, interval)
