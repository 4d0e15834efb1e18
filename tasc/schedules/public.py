"""`tasc.Cron`."""

import itertools
from datetime import datetime, tzinfo
from time import time

from tasc.schedules import cron
from tasc.schedules.zones import read_zone
from tasc.settings import options


class Cron:
    """A cron line in a zone, checked as a scheduler would check it. Raises `InvalidSetting`."""

    def __init__(self, line: str, timezone: str | tzinfo = "UTC") -> None:
        zone = options.read_one("timezone", timezone, read_zone)
        self._cron = cron.Cron(options.read_one("cron", line, cron.read_line), zone)

    def __repr__(self) -> str:
        return f"Cron({self._cron.line!r}, {str(self._cron.zone)!r})"

    def next(self, after: datetime | None = None, count: int = 1) -> list[datetime]:
        """Its first due times after this datetime, which needs a zone, or else after now."""
        start = time() if after is None else options.read_one("after", after, options.moment)
        options.read_one("count", count, options.count(0))
        times = itertools.islice(self._cron.times_after(start), count)
        return [datetime.fromtimestamp(each, self._cron.zone) for each in times]

    def describe(self) -> str:
        """In words, such as `at 06:00 on Monday`."""
        return self._cron.describe()
