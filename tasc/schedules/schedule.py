"""When a task is next due. Nothing here starts a timer: the time comes in as an argument.

A due time is on the monotonic clock for an interval, and on the wall clock for cron.
"""

import math
from datetime import datetime, tzinfo
from typing import Literal

from supervisors import Clock
from tasc.schedules.cron import Cron

Misfire = Literal["once", "skip", "all"]

GRACE_SECONDS = 2.0  # A due time that is noticed later than this was missed.
MAX_CAUGHT_UP = 1000


class Schedule:
    """The rule for a task's due times, and the clock that they are on."""

    on_wall_clock = False
    can_miss = True

    def __init__(self, clock: Clock, zone: tzinfo, misfire: Misfire) -> None:
        self.now = clock.time if self.on_wall_clock else clock.monotonic
        self._clock, self._zone, self._misfire = clock, zone, misfire
        self._wall_offset = math.inf

    def first(self, now: float, interval: float | None) -> float:
        assert interval is not None
        return now + interval

    def after_run(self, due: float, now: float, interval: float | None, was_due: bool) -> float:
        """The next due time. A run that was not due was triggered."""
        raise NotImplementedError

    def catch_up(
        self, due: float, now: float, interval: float | None, overran: bool = False
    ) -> tuple[float, int]:
        """The due time to go on with, now that `due` has passed, and how many that skips."""
        raise NotImplementedError

    def last_times(self, due: float, end: float, interval: float | None, count: int) -> list[float]:
        """The last `count` due times from `due` up to `end`."""
        return [due]

    def can_be_due_at(self, time: float) -> bool:
        return True

    def to_wall(self, due: float) -> float:
        return due if self.on_wall_clock else round(due + self._offset(), 3)

    def from_wall(self, time: float) -> float:
        return time if self.on_wall_clock else time - self._offset()

    def to_datetime(self, wall_time: float) -> datetime:
        return datetime.fromtimestamp(wall_time, self._zone)

    def _offset(self) -> float:
        # Held steady between jumps of the wall clock, so that a due time always reads the same.
        offset = self._clock.time() - self._clock.monotonic()
        if abs(offset - self._wall_offset) > 0.05:
            self._wall_offset = self._clock.time() - self._clock.monotonic()
        return self._wall_offset


class Delay(Schedule):
    """Counts each interval from the end of a run."""

    def __init__(self, clock: Clock, zone: tzinfo, misfire: Misfire) -> None:
        super().__init__(clock, zone, misfire)
        self.can_miss = misfire == "skip"

    def after_run(self, due: float, now: float, interval: float | None, was_due: bool) -> float:
        return now + interval  # type: ignore[operator]

    def catch_up(
        self, due: float, now: float, interval: float | None, overran: bool = False
    ) -> tuple[float, int]:
        if interval and now - due > GRACE_SECONDS and self._misfire == "skip":
            return now + interval, 1
        return due, 0


class FixedRate(Schedule):
    """Counts each interval from the last due time."""

    def after_run(self, due: float, now: float, interval: float | None, was_due: bool) -> float:
        if interval == 0:
            return now
        return self._following(due, interval) if was_due else due

    def catch_up(
        self, due: float, now: float, interval: float | None, overran: bool = False
    ) -> tuple[float, int]:
        misfire = self._misfire
        if interval == 0:
            return due, 0
        chosen = due
        if self._following(due, interval) <= now:
            chosen = self._recent(due, now, interval, MAX_CAUGHT_UP if misfire == "all" else 1)
        if misfire == "skip" and (overran or now - chosen > GRACE_SECONDS):
            chosen = self._following(chosen, interval)
        return chosen, 0 if chosen == due else self._count(due, chosen, interval)

    def last_times(self, due: float, end: float, interval: float | None, count: int) -> list[float]:
        if not interval:
            return [due]
        first = self._recent(due, end, interval, count)
        return [
            first + n * interval for n in range(math.floor((end - first) / interval + 1e-9) + 1)
        ]

    def _following(self, due: float, interval: float | None) -> float:
        assert interval
        return due + interval

    def _recent(self, due: float, now: float, interval: float | None, count: int) -> float:
        """The earliest of the last `count` due times."""
        assert interval
        return due + max(math.floor((now - due) / interval + 1e-9) - count + 1, 0) * interval

    def _count(self, start: float, end: float, interval: float | None) -> int:
        assert interval
        return round((end - start) / interval)


class CronSchedule(FixedRate):
    on_wall_clock = True

    def __init__(self, line: str, clock: Clock, zone: tzinfo, misfire: Misfire) -> None:
        super().__init__(clock, zone, misfire)
        self._cron = Cron(line, zone)
        self._window = (math.inf, -math.inf, math.inf)

    def first(self, now: float, interval: float | None) -> float:
        return self._cron.after(now)

    def last_times(self, due: float, end: float, interval: float | None, count: int) -> list[float]:
        return list(self._cron.last_before(due, end, count))

    def can_be_due_at(self, time: float) -> bool:
        return time == math.inf or self._cron.after(time - 0.5) == time

    def _following(self, due: float, interval: float | None) -> float:
        return self._cron.after(due)

    def _recent(self, due: float, now: float, interval: float | None, count: int) -> float:
        # Remembered until the next due time, or catching up on n runs would walk n * n times.
        start, end, earliest = self._window
        if not (start <= due and now < end and earliest <= now):
            times = self._cron.last_before(due, now, count)
            start, end, earliest = self._window = due, self._cron.after(times[-1]), times[0]
        return max(due, earliest)

    def _count(self, start: float, end: float, interval: float | None) -> int:
        return self._cron.count(start, end)
