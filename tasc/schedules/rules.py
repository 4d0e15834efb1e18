"""The whole of a task's schedule: its scheduler's, with the task's own parts laid over it."""

import functools
import math
import weakref
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Literal, NamedTuple

from supervisors import Clock
from tasc.schedules.cron import Cron, read_stored_line
from tasc.schedules.own import SCHEDULE_KEYS, Own, zone_named
from tasc.schedules.schedule import CronSchedule, Delay, FixedRate, Misfire, Schedule
from tasc.settings.durations import format_duration


class Terms(NamedTuple):
    """It has a cron line or an interval, unless it is only known in part."""

    cron: str | None
    interval: float | None
    zone: tzinfo
    mode: Literal["delay", "rate"] = "delay"
    misfire: Misfire = "once"
    start: float = -math.inf
    end: float = math.inf

    @property
    def text(self) -> str:
        """As a store has it. Due times that were worked out under another text are outdated."""
        return str(self.interval) if self.cron is None else f"{self.cron} {self.zone}"

    def with_text(self, text: str) -> "Terms":
        """What can be read of `text` stands in for these terms."""
        line, _, zone = text.rpartition(" ")
        try:
            if not line:
                return self._replace(cron=None, interval=float(text))
            terms = self._replace(cron=read_stored_line(line), interval=None)
        except ValueError:
            return self
        try:
            return terms._replace(zone=zone_named(zone))
        except ValueError:
            return terms

    def with_own(self, own: Own | None) -> "Terms":
        """Raises `ValueError` if a stored one is damaged, or its zone is not known here."""
        if not own:
            return self
        try:
            start, end = float(own.get("start", -math.inf)), float(own.get("end", math.inf))
            terms = self._replace(start=start, end=end)
            if "cron" in own:
                terms = terms._replace(cron=read_stored_line(own["cron"]), interval=None)
            elif "interval" in own:
                terms = terms._replace(cron=None, interval=float(own["interval"]))
            return terms._replace(zone=zone_named(own["timezone"])) if "timezone" in own else terms
        except TypeError as error:
            raise ValueError(f"its schedule is damaged ({error})") from None

    def in_words(self) -> str:
        if self.cron is not None:
            words = f"{_line_in_words(self.cron)} ({self.zone})"
        elif self.interval is None:
            words = "as its scheduler says"
        elif self.interval:
            words = f"every {format_duration(self.interval)}" + " at a fixed rate" * (
                self.mode == "rate"
            )
        else:
            words = "without a pause"
        for word, time in (("from", self.start), ("until", self.end)):
            if math.isfinite(time):
                words += f", {word} {datetime.fromtimestamp(time, self.zone).isoformat()}"
        return words


@functools.lru_cache(4096)
def _line_in_words(line: str) -> str:
    return Cron(line, zone_named("UTC")).describe()


@dataclass(slots=True, eq=False, weakref_slot=True)
class Rule:
    terms: Terms
    text: str
    own: Own | None
    schedule: Schedule

    def first(self, now: float) -> float:
        """The first due time after `now`. Both are on the schedule's clock."""
        return self.not_before_start(self.schedule.first(now, self.terms.interval), now)

    def not_before_start(self, due: float, now: float | None = None) -> float:
        """With `now`, an interval that has yet to start is first due at its start."""
        if self.terms.start == -math.inf:
            return due
        start = self.schedule.from_wall(self.terms.start)
        if self.schedule.on_wall_clock:
            return due if due >= start else self.schedule.first(start - 0.001, None)
        return start if now is not None and now <= start else max(due, start)

    @property
    def end(self) -> float:
        """On the schedule's clock, with room for the rounding of an interval's due times."""
        return self.schedule.from_wall(self.terms.end) + 1e-4


class Rules:
    """Those of one scheduler's tasks. Equal ones are one object, so `is` compares them."""

    def __init__(self, terms: Terms, clock: Clock) -> None:
        self._clock = clock
        self._known = weakref.WeakValueDictionary[object, Rule]()
        self.default = self._new(terms, terms.text, None)

    def of(self, own: Own | None, text: str | None = None) -> Rule | None:
        """`None` stands for the default. `text` is that of a rule that was in force earlier."""
        if not own and text in (None, self.default.text):
            return None
        terms = self.default.terms.with_own(own)
        if text is None or text == terms.text:
            text = terms.text
        else:
            terms = terms.with_text(text)
        key = text, *map((own or {}).get, SCHEDULE_KEYS)
        return self._known.get(key) or self._known.setdefault(key, self._new(terms, text, own))

    def _new(self, terms: Terms, text: str, own: Own | None) -> Rule:
        how = self._clock, terms.zone, terms.misfire
        if terms.cron is not None:
            return Rule(terms, text, own, CronSchedule(terms.cron, *how))
        return Rule(terms, text, own, (FixedRate if terms.mode == "rate" else Delay)(*how))
