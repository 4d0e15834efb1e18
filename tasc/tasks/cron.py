"""Cron lines, read as Debian's cron reads them. Times are seconds since the epoch."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo

from tasc.errors import suggest

COUNTED_EXACTLY = 1000
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIELDS = (
    "write five fields, minute (0-59) hour (0-23) day (1-31) month (1-12) weekday (0-7), "
    'such as "0 6 * * mon-fri"; a sixth, in front, is the second'
)


def read_line(value: object) -> str:
    """A cron line in its plain form. Raises `ValueError` with the remedy."""
    from cronsim import CronSim, CronSimError

    if not isinstance(value, str) or len(value) > 1000:
        raise ValueError(_FIELDS)
    line = " ".join(value.split())
    if line.startswith("@"):
        if line.lower() not in _MACROS:
            raise ValueError(f"there is no such macro; {suggest(line, _MACROS, 'macros')}")
        return _MACROS[line.lower()]
    try:
        next(CronSim(line, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, ValueError) as error:
        raise ValueError(f"{str(error).lower()}; {_FIELDS}") from None
    except StopIteration:
        raise ValueError("no date matches it; check its day, month and weekday") from None
    return line


def read_zone(value: object) -> tzinfo:
    """A time zone by its IANA name. Raises `ValueError` with the remedy."""
    if isinstance(value, tzinfo):
        return value
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(str(value).strip())
    except (KeyError, ValueError, OSError):
        import difflib

        zones = {zone.lower(): zone for zone in sorted(zoneinfo.available_timezones())}
        zones |= {name.rpartition("/")[2]: zone for name, zone in zones.items()}
        nearest = difflib.get_close_matches(str(value).lower()[:100], zones, n=1)
        remedy = 'use an IANA name such as "Europe/Berlin"'
        remedy = f"did you mean {zones[nearest[0]]!r}?" if nearest else remedy
        raise ValueError(f"there is no such time zone; {remedy}") from None


class Cron:
    """The times that a checked line stands for in one zone."""

    def __init__(self, line: str, zone: tzinfo) -> None:
        self.line, self.zone = line, zone
        self._gap = (math.inf, math.inf)  # A scheduler's tasks mostly ask the same question.

    def in_words(self) -> str:
        from cronsim import CronSim

        words: str = CronSim(self.line, datetime(2000, 1, 1)).explain()
        return words[:1].lower() + words[1:]

    def after(self, time: float) -> float:
        """The first due time that is strictly later."""
        start, end = self._gap
        if not start <= time < end:
            end = next(self.times_after(time), math.inf)
            self._gap = (time, end)
        return end

    def times_after(self, time: float) -> Iterator[float]:
        for found in self._walk(time, reverse=False):
            if found > time:  # In a repeated hour cronsim can go backwards.
                time = found
                yield found

    def last_before(self, start: float, end: float, count: int) -> deque[float]:
        """The last `count` times up to `end`, of `start` and the due times after it."""
        # Walking back only finds a place to begin, since it differs around a change of the clocks.
        earlier = itertools.takewhile(lambda time: time > start, self._walk(end, reverse=True))
        anchor = next(itertools.islice(earlier, count + 2, None), start)
        later = itertools.takewhile(lambda time: time <= end, self.times_after(anchor))
        return deque(itertools.chain([anchor], later), maxlen=count)

    def count(self, start: float, end: float) -> int:
        """How many times lie from `start` up to, but not at, `end`. Over 1,000 is an estimate."""
        times = itertools.chain([start], self.times_after(start))
        for counted, time in enumerate(times):
            if time >= end:
                return counted
            if counted == COUNTED_EXACTLY:
                return round(counted * (end - start) / (time - start))
        return 0

    def _walk(self, time: float, reverse: bool) -> Iterator[float]:
        from cronsim import CronSim

        moment = datetime.fromtimestamp(math.floor(time), self.zone)
        return (found.timestamp() for found in CronSim(self.line, moment, reverse=reverse))
