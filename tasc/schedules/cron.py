"""Cron lines, read as Debian's cron reads them. Times are seconds since the epoch."""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

from tasc.errors import suggest
from tasc.schedules import forms

COUNTED_EXACTLY = 1000
_MAX_CHANGE = 3 * 3600  # More is no daylight saving, and what it skips is not made up for.
_LAST_YEAR = 9900
_MAX_TEXT = 1000
_SOME_TIME = datetime(2000, 1, 1, tzinfo=UTC)
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def read_line(value: object) -> str:
    """A cron line in its plain form. Raises `ValueError` with the remedy."""
    line = read_stored_line(value)
    forms.check_steps(line)
    return line


def read_stored_line(value: object) -> str:
    """Like `read_line`, but a step may be wider than its field: such a task keeps running."""
    if not isinstance(value, str):
        raise ValueError(forms.FIELDS)
    if len(value) > _MAX_TEXT:
        forms.check_no_command(value[:_MAX_TEXT].split())
        raise ValueError(forms.FIELDS)
    return _read_text(value)


@functools.lru_cache(4096)  # A task's own line is read as it is given, stored and planned by.
def _read_text(text: str) -> str:
    from cronsim import CronSim, CronSimError

    line = forms.translate(" ".join(text.split()))
    if line.startswith("@"):
        if line.lower() not in _MACROS:
            raise ValueError(f"there is no such macro; {suggest(line, _MACROS, 'macros')}")
        return _MACROS[line.lower()]
    try:
        CronSim(line, _SOME_TIME)
    except (CronSimError, ValueError) as error:
        raise ValueError(f"{str(error).lower()}; {forms.remedy_for(line)}") from None
    if not _matches_a_date(*line.split()[-3:]):
        raise ValueError("no date matches it; check its day, month and weekday")
    return line


@functools.lru_cache(4096)
def _matches_a_date(day: str, month: str, weekday: str) -> bool:
    from cronsim import CronSim

    return next(CronSim(f"0 0 {day} {month} {weekday}", _SOME_TIME), None) is not None


class Cron:
    """The times that a checked line stands for in one zone.

    When the clocks change, a line with a fixed hour and minute runs once: at the end of a gap, or
    the first time round. Any other line follows what the clocks show.
    """

    def __init__(self, line: str, zone: tzinfo) -> None:
        self.line, self.zone = line, zone
        self._is_fixed = not any(field.startswith("*") for field in line.split()[-5:-3])
        # The last question and answer of `after`, which a scheduler's tasks mostly share.
        self._gap = (math.inf, math.inf)

    def describe(self) -> str:
        from cronsim import CronSim

        words: str = CronSim(forms.without_wide_steps(self.line), _SOME_TIME).explain()
        return words[:1].lower() + words[1:]

    def after(self, time: float) -> float:
        """The first due time that is strictly later."""
        start, end = self._gap
        if not start <= time < end:
            end = next(self.times_after(time), math.inf)
            self._gap = (time, end)
        return end

    def times_after(self, time: float) -> Iterator[float]:
        begin = self._reading_at(time)
        if not self._is_fixed:  # What the clock has just shown, it may be about to show again.
            first, second = self._times_of(begin)
            begin -= timedelta(seconds=second - first if time < second else 0)
        for found in self._times_from(begin):
            if found > time:
                time = found
                yield found

    def last_before(self, start: float, end: float, count: int) -> deque[float]:
        """The last `count` times up to `end`, of `start` and the due times after it."""
        steps = count
        while True:
            # Walking back ignores daylight saving, so it only picks where to walk forward from.
            back = (self._times_of(each)[0] for each in self._matches(self._reading_at(end), True))
            earlier = itertools.takewhile(lambda time: time > start, back)
            anchor = next(itertools.islice(earlier, steps, None), start)
            later = itertools.takewhile(lambda time: time <= end, self.times_after(anchor))
            times = deque(itertools.chain([start] if anchor == start else [], later), maxlen=count)
            if len(times) == count or anchor == start:
                return times
            steps *= 2

    def count(self, start: float, end: float) -> int:
        """How many times lie from `start` up to, but not at, `end`. Over 1,000 is an estimate."""
        times = itertools.chain([start], self.times_after(start))
        for counted, time in enumerate(times):
            if time >= end:
                return counted
            if counted == COUNTED_EXACTLY:
                return round(counted * (end - start) / (time - start))
        return 0

    def _times_from(self, begin: datetime) -> Iterator[float]:
        repeats: deque[float] = deque()
        for reading in self._matches(begin):
            first, second = self._times_of(reading)
            if first > second:
                if not self._is_fixed or first - second > _MAX_CHANGE:
                    continue
                first = second = self._end_of_gap(reading)
            while repeats and repeats[0] < first:
                yield repeats.popleft()
            yield first
            if second > first and not self._is_fixed:
                repeats.append(second)

    def _matches(self, begin: datetime, reverse: bool = False) -> Iterator[datetime]:
        from cronsim import CronSim

        # Given a zone, cronsim can miss times or loop for ever where the clocks change.
        matches = CronSim(self.line, begin, reverse=reverse)
        return itertools.takewhile(lambda reading: reading.year < _LAST_YEAR, matches)

    def _reading_at(self, time: float) -> datetime:
        """What the zone's clocks show."""
        return datetime.fromtimestamp(math.floor(time), self.zone).replace(tzinfo=None, fold=0)

    def _times_of(self, reading: datetime) -> tuple[float, float]:
        """Equal on most days. In order if the clocks show it twice, and reversed if never."""
        moment = reading.replace(tzinfo=self.zone)
        return moment.timestamp(), moment.replace(fold=1).timestamp()

    def _end_of_gap(self, reading: datetime) -> float:
        after, before = map(int, self._times_of(reading))
        return before + bisect.bisect(range(before, after), reading, key=self._reading_at)
