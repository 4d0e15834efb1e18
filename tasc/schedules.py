"""When a task is due. Nothing here starts a timer: the time comes in as an argument.

It is built up in this order: cron lines, zones, the three kinds of `Schedule`, a task's own
schedule, and the `Rule` that lays that over its scheduler's.
"""

import bisect
import functools
import itertools
import math
import re
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from time import time
from typing import Any, Literal, NamedTuple, TypedDict

from supervisors import Clock
from tasc import options
from tasc.errors import InvalidSetting, suggest
from tasc.options import Duration, format_duration, to_seconds

Misfire = Literal["once", "skip", "all"]

GRACE_SECONDS = 2.0  # A due time that is noticed later than this was missed.
MAX_CAUGHT_UP = 1000
MAX_INTERIM = 20
"""So many edits are remembered while a task cannot apply them, for the times that they made due."""
_COUNTED_EXACTLY = 1000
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
_FIELDS = (
    "write five fields, minute (0-59) hour (0-23) day (1-31) month (1-12) weekday (0-7), "
    'such as "0 6 * * mon-fri"; a sixth, in front, is the second'
)
_NAMES = ("second", "minute", "hour", "day", "month", "weekday")
_SIZES = (60, 60, 24, 31, 12, 7)
_FIRSTS = ("0", "0", "0", "1", "1", "0")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ENDS_ON_SUNDAY = re.compile(r"\b(?!sun|0+-)(\w+)-(?:sun|0)\b", re.IGNORECASE)
_WEEKDAY_NUMBER = re.compile(r"(?<![#/\d])\d+")
_ANY_YEAR = ("*", "?")
_NUMBERS = re.compile(r"[-\d*?,/]+")
_FIELD = re.compile(rf"([-\d*?,/#LW]|{'|'.join(_DAYS + _MONTHS)})+", re.IGNORECASE)
# With the whole names too, so that "monday" is a bad weekday and no command.
_WEEKDAYS = re.compile(rf"([-\d*?,/#L]|({'|'.join(_DAYS)})([a-z]{{0,3}}day)?)++", re.IGNORECASE)
_GAP_IN_A_FIELD = re.compile(r" ?([-,/]) ?")
_SHOWN_COMMAND = 60
_HINTS = {
    r"@every (.+)": 'that is Go\'s form; write interval = "{0}" in place of cron',
    r"rate\((.+)\)": 'that is the form of AWS; write interval = "{0}" in place of cron',
    r"@reboot\b.*": "no time stands for that; give another line, and set immediate = true",
    r"(?:CRON_)?TZ=(\S+) (.+)": 'the zone is a setting; write cron = "{1}", timezone = "{0}"',
    r"(@\w+) [^#].*": 'it has a crontab\'s command; write only "{0}"',
    r"([^#]+?) #.*": 'it has a crontab\'s comment; write only "{0}"',
    r"(?:.*[ ,])?H(?:[ ,/(].*)?": "H is the form of Jenkins; write a number or *, and set jitter",
}
_ZONE_FORMS = 'use an IANA name such as "Europe/Berlin"'
_OFFSET = re.compile(r"UTC([-+])(\d\d):(\d\d)")
_TYPED_OFFSET = re.compile(r"(?:gmt|utc)?_?([-+])(\d\d?)(?::?(\d\d))?")
_NEAR_ENOUGH = 0.85  # A slip of one letter is nearer than this, and Mumbai to Dubai is not.


class Cron:
    """A cron line in a zone, checked as a scheduler would check it. Raises `InvalidSetting`."""

    def __init__(self, line: str, timezone: str | tzinfo = "UTC") -> None:
        zone = options.read_one("timezone", timezone, read_zone)
        self._cron = CronTimes(options.read_one("cron", line, read_line), zone)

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
        return _in_words(self._cron.line)


def read_line(value: object) -> str:
    """A cron line in its plain form. Raises `ValueError` with the remedy."""
    line = read_stored_line(value)
    check_steps(line)
    return line


def read_stored_line(value: object) -> str:
    """Like `read_line`, but a step may be wider than its field: such a task keeps running."""
    if not isinstance(value, str):
        raise ValueError(_FIELDS)
    if len(value) > _MAX_TEXT:
        _check_no_command(value[:_MAX_TEXT].split())
        raise ValueError(_FIELDS)
    return _read_text(value)


@functools.lru_cache(4096)  # A task's own line is read as it is given, stored and planned by.
def _read_text(text: str) -> str:
    from cronsim import CronSim, CronSimError

    line = _translate(" ".join(text.split()))
    if line.startswith("@"):
        if line.lower() not in _MACROS:
            raise ValueError(f"there is no such macro; {suggest(line, _MACROS, 'macros')}")
        return _MACROS[line.lower()]
    try:
        CronSim(line, _SOME_TIME)
    except (CronSimError, ValueError) as error:
        raise ValueError(f"{str(error).lower()}; {_remedy_for(line)}") from None
    if not _matches_a_date(*line.split()[-3:]):
        raise ValueError("no date matches it; check its day, month and weekday")
    return line


@functools.lru_cache(4096)
def _matches_a_date(day: str, month: str, weekday: str) -> bool:
    from cronsim import CronSim

    return next(CronSim(f"0 0 {day} {month} {weekday}", _SOME_TIME), None) is not None


def _translate(line: str) -> str:
    """The same times in our form. Raises `ValueError` for a form that it cannot be sure of."""
    fields = line.split()
    _check_no_gap(fields)
    _check_no_command(fields)
    for pattern, hint in _HINTS.items():
        if found := re.fullmatch(pattern, line):
            raise ValueError(hint.format(*found.groups()))
    aws = line.removeprefix("cron(").removesuffix(")").split()
    if len(aws) == 6 and (line.startswith("cron(") or "?" in (aws[2], aws[4])):
        ours = " ".join([*aws[:4], _named_as_in_quartz(aws[4])]).replace("?", "*")
        year = "" if aws[5] in _ANY_YEAR else ", and give the task a start and an end"
        raise ValueError(f'that is the form of AWS, with a year last; write "{ours}"{year}')
    has_year = len(fields) == 7
    if has_year:
        if fields.pop() not in _ANY_YEAR:
            remedy = "leave it out, and give the task a start and an end"
            raise ValueError(f"a seventh field is the year of Quartz; {remedy}")
        fields[5] = _named_as_in_quartz(fields[5])
    if len(fields) not in (5, 6):
        return line
    may_be_either = len(fields) == 6 and fields[3] == "?" and not has_year
    if may_be_either and _WEEKDAY_NUMBER.search(fields[5]):
        raise ValueError(
            'with "?" its weekday may be that of Quartz, where Sunday is 1, or of Spring, where '
            'Monday is; write names such as "mon-fri", or "*" for the "?" if Monday is 1'
        )
    fields[-3], fields[-1] = ("*" if each == "?" else each for each in (fields[-3], fields[-1]))
    fields[-1] = _ENDS_ON_SUNDAY.sub(r"\1-7", fields[-1])
    return " ".join(fields)


def _check_no_command(words: list[str]) -> None:
    """Raise `ValueError` for a whole line of a crontab."""
    if len(words) <= 5 or not all(map(_FIELD.fullmatch, words[:2])):
        return
    has_seconds = _NUMBERS.fullmatch(words[5]) is not None
    before_comment = list(itertools.takewhile(lambda word: word[0] != "#", words[5:]))
    has_weekday = all(map(_WEEKDAYS.fullmatch, before_comment[:1]))
    if has_weekday and all(map(_NUMBERS.fullmatch, before_comment[1:])):
        return
    count, in_words = (6, "six") if has_seconds else (5, "five")
    fields, command = " ".join(words[:count]), " ".join(words[count:])
    if len(command) > _SHOWN_COMMAND:
        command = f"{command[:_SHOWN_COMMAND]}…"
    raise ValueError(
        f'after the {in_words} fields comes a crontab\'s command, "{command}"; '
        f'write only "{fields}"'
    )


def _check_no_gap(words: list[str]) -> None:
    written = " ".join(itertools.takewhile(_FIELD.fullmatch, words))
    closed = _GAP_IN_A_FIELD.sub(r"\1", written)
    if closed != written and len(closed.split()) >= 5:
        raise ValueError(f'a space ends a field, so none may stand inside one; write "{closed}"')


def _remedy_for(line: str) -> str:
    """For a translated line that cannot be read."""
    fields = line.upper().split()
    if len(fields) in (5, 6):
        if re.search(r"\dW|L-\d", fields[-3]) or re.search(r"(^|[A-Z])L$", fields[-1]):
            return "of Quartz's forms, a day may be L or LW, and a weekday such as 5L or 1#2"
        ranges = re.findall(r"(\w+)-(\w+)", line.lower())
        if any(_number(first) > _number(last) >= 0 for first, last in ranges):
            return 'a range runs upward; split it, as in "22-23,0-2" or "fri-sun,mon"'
    return _FIELDS


@functools.lru_cache(4096)
def _in_words(line: str) -> str:
    from cronsim import CronSim

    fields = line.split()
    for at in range(-len(fields), 0):
        step = re.fullmatch(r"(\*|\d+)/(\d+)", fields[at])
        if step and int(step[2]) > _SIZES[at]:  # Wider than its field, it matches only once.
            fields[at] = _FIRSTS[at] if step[1] == "*" else step[1]
    words: str = CronSim(" ".join(fields), _SOME_TIME).explain()
    return words[:1].lower() + words[1:]


def check_steps(line: str) -> None:
    """Raise `ValueError` if a step is wider than its field. The line is in its plain form."""
    if "/" not in line:
        return
    fields = line.split()
    for at in range(-len(fields), 0):
        steps = re.findall(r"/(\d+)", fields[at])
        if any(int(step) > _SIZES[at] for step in steps):
            raise ValueError(
                f"the step in {fields[at]} is wider than the {_NAMES[at]} field, and would start "
                f"afresh after {_SIZES[at]}; use a smaller step, or in place of cron an interval "
                'such as "90m"'
            )


def _named_as_in_quartz(weekdays: str) -> str:
    """There and in AWS, Sunday is 1."""

    def name(number: re.Match[str]) -> str:
        day = int(number[0]) - 1
        if not 0 <= day < len(_DAYS):
            raise ValueError("in Quartz and AWS a weekday is from 1 to 7; write its name")
        return str(day) if weekdays.upper().endswith("L") else _DAYS[day]

    return _WEEKDAY_NUMBER.sub(name, weekdays)


def _number(word: str) -> int:
    if word in _DAYS:
        return _DAYS.index(word)
    return int(word) if word.isdecimal() else -1


class CronTimes:
    """The times that a checked line stands for in one zone, as Debian's cron reads it.

    When the clocks change, a line with a fixed hour and minute runs once: at the end of a gap, or
    the first time round. Any other line follows what the clocks show.
    """

    def __init__(self, line: str, zone: tzinfo) -> None:
        self.line, self.zone = line, zone
        self._is_fixed = not any(field.startswith("*") for field in line.split()[-5:-3])
        # The last question and answer of `after`, which a scheduler's tasks mostly share.
        self._gap = (math.inf, math.inf)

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
        for counted, moment in enumerate(times):
            if moment >= end:
                return counted
            if counted == _COUNTED_EXACTLY:
                return round(counted * (end - start) / (moment - start))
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


def read_zone(value: object) -> tzinfo:
    """A time zone by its IANA name. Raises `ValueError` with the remedy."""
    # A pytz zone gives wrong offsets to `datetime.replace`, so it is looked up by its name.
    if isinstance(value, tzinfo) and not hasattr(value, "localize"):
        return value
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(str(value).strip())
    except (KeyError, ValueError, OSError):
        name = str(value).strip().lower().replace(" ", "_")[:100]
        remedy = _remedy_for_zone(name, sorted(zoneinfo.available_timezones()))
        raise ValueError(f"there is no such time zone; {remedy}") from None


def zone_named(name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups()
        return timezone(timedelta(minutes=int(f"{sign}1") * (int(hours) * 60 + int(minutes))))
    return UTC if name == "UTC" else read_zone(name)


def _zone_name(value: object) -> str:
    zone = read_zone(value)
    name = str(timezone(zone.utcoffset(None)) if isinstance(zone, timezone) else zone)
    if not (getattr(zone, "key", None) or name == "UTC" or _OFFSET.fullmatch(name)):
        raise ValueError('it has no name; use an IANA name such as "Europe/Berlin"')
    return name


def _remedy_for_zone(name: str, zones: list[str]) -> str:
    import difflib

    if offset := _TYPED_OFFSET.fullmatch(name):
        zone = f"Etc/GMT{int(offset[1] + offset[2]) * -1:+d}"
        if zone in zones and not int(offset[3] or 0):
            hint = f"Its sign is reversed; for daylight saving, {_ZONE_FORMS}"
            return f"did you mean {zone!r}? {hint}"
        return _ZONE_FORMS
    by_name = {zone.lower(): zone for zone in zones} | {"z": "UTC"}
    by_city = {key.rpartition("/")[2]: zone for key, zone in by_name.items() if "gmt" not in key}
    city = name.rpartition("/")[2]
    if name in by_name or city in by_city:
        return f"did you mean {by_name.get(name) or by_city[city]!r}?"
    if len(name) <= 4:
        return f"an abbreviation may stand for several, so {_ZONE_FORMS}"
    nearest = difflib.get_close_matches(city, by_city, 1, _NEAR_ENOUGH)
    return f"did you mean {by_city[nearest[0]]!r}?" if nearest else _ZONE_FORMS


class Schedule:
    """How a task's due times follow each other. This one counts from the end of each run."""

    on_wall_clock = False
    """The due times of cron are on the wall clock, and those of intervals on the monotonic one."""

    def __init__(self, clock: Clock, zone: tzinfo, misfire: Misfire) -> None:
        self.now = clock.time if self.on_wall_clock else clock.monotonic
        self._clock, self._zone, self._misfire = clock, zone, misfire
        self._wall_offset = math.inf
        self.can_miss = misfire == "skip" or isinstance(self, FixedRate)

    def first(self, now: float, interval: float | None) -> float:
        assert interval is not None
        return now + interval

    def after_run(self, due: float, now: float, interval: float | None, was_due: bool) -> float:
        """The next due time. A run that was not due was triggered."""
        return now + interval  # type: ignore[operator]

    def catch_up(
        self, due: float, now: float, interval: float | None, overran: bool = False
    ) -> tuple[float, int]:
        """The due time to go on with, now that `due` has passed, and how many that skips."""
        if interval and now - due > GRACE_SECONDS and self._misfire == "skip":
            return now + interval, 1
        return due, 0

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


class FixedRate(Schedule):
    """Counts each interval from the last due time."""

    def after_run(self, due: float, now: float, interval: float | None, was_due: bool) -> float:
        if interval == 0:
            return now
        return self._following(due, interval) if was_due else due

    def catch_up(
        self, due: float, now: float, interval: float | None, overran: bool = False
    ) -> tuple[float, int]:
        if interval == 0:
            return due, 0
        chosen, misfire = due, self._misfire
        if self._following(due, interval) <= now:
            chosen = self._recent(due, now, interval, MAX_CAUGHT_UP if misfire == "all" else 1)
        if misfire == "skip" and (overran or now - chosen > GRACE_SECONDS):
            chosen = self._following(chosen, interval)
        return chosen, 0 if chosen == due else self._count(due, chosen, interval)

    def last_times(self, due: float, end: float, interval: float | None, count: int) -> list[float]:
        if not interval:
            return [due]
        first = self._recent(due, end, interval, count)
        later = math.floor((end - first) / interval + 1e-9)
        return [first + n * interval for n in range(later + 1)]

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
        self._cron = CronTimes(line, zone)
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
            earliest = times[0]
            self._window = due, self._cron.after(times[-1]), earliest
        return max(due, earliest)

    def _count(self, start: float, end: float, interval: float | None) -> int:
        return self._cron.count(start, end)


class NoTimer(Schedule):
    """A task is due only when it asks to be, and then once."""

    on_wall_clock = True

    def __init__(self, clock: Clock, zone: tzinfo, misfire: Misfire) -> None:
        super().__init__(clock, zone, "once")

    def first(self, now: float, interval: float | None) -> float:
        return math.inf

    def after_run(self, due: float, now: float, interval: float | None, was_due: bool) -> float:
        return math.inf if was_due else due

    def can_be_due_at(self, time: float) -> bool:
        return time == math.inf


# A task's own schedule: the parts that stand in for its scheduler's, as plain values.

Own = dict[str, Any]
"""`cron`, the name of a `timezone`, seconds of `interval`, and wall times for `start` and `end`."""


class ScheduleOptions(TypedDict, total=False):
    cron: str | None
    timezone: str | tzinfo | None
    interval: Duration | None
    start: datetime | None
    end: datetime | None


_READERS = {
    "cron": read_line,
    "timezone": _zone_name,
    "interval": to_seconds,
    "start": options.moment,
    "end": options.moment,
}
SCHEDULE_KEYS = tuple(_READERS)


def read_changes(values: Mapping[str, object]) -> Own:
    """Check the keywords. One that is `None` stays so. Raises `InvalidSetting`."""
    options.check_names(values, _READERS)
    changes: Own = {}
    for name, value in values.items():
        changes[name] = None if value is None else options.read_one(name, value, _READERS[name])
    if changes.get("cron") is not None and changes.get("interval") is not None:
        raise InvalidSetting("cron", values["cron"], "interval is set too; keep one of the two")
    return changes


def read_own(values: Mapping[str, object]) -> Own | None:
    """A whole schedule, or `None` if the keywords give none. Raises `InvalidSetting`."""
    return checked(changed(None, read_changes(values)))


def changed(own: Own | None, changes: Own) -> Own | None:
    """No changes at all return a task to its scheduler's schedule."""
    kept = {**own} if own and changes else {}
    if changes.get("cron") is not None or changes.get("interval") is not None:
        kept |= {"cron": None, "interval": None}
    return {name: value for name, value in (kept | changes).items() if value is not None} or None


def checked(own: Own | None) -> Own | None:
    if own and "start" in own and "end" in own and own["end"] < own["start"]:
        start = datetime.fromtimestamp(own["start"], UTC).isoformat()
        end = datetime.fromtimestamp(own["end"], UTC).isoformat()
        raise InvalidSetting("end", end, f"it is before start, {start}; move one of the two")
    return own


class Terms(NamedTuple):
    """A whole schedule. It has a cron line, an interval or neither."""

    cron: str | None
    interval: float | None
    zone: tzinfo
    mode: Literal["delay", "rate"] = "delay"
    misfire: Misfire = "once"
    start: float = -math.inf
    end: float = math.inf
    is_partial: bool = False
    """Its scheduler's part is not known."""

    @property
    def text(self) -> str:
        """As a store has it. Due times that were worked out under another text are outdated."""
        if self.cron is not None:
            return f"{self.cron} {self.zone}"
        return "never" if self.interval is None else str(self.interval)

    def with_text(self, text: str) -> "Terms":
        """What can be read of `text` stands in for these terms."""
        if text == "never":
            return self._replace(cron=None, interval=None, is_partial=False)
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
            words = f"{_in_words(self.cron)} ({self.zone})"
        elif self.interval is None:
            words = "as its scheduler says" if self.is_partial else "with no timer"
        elif self.interval:
            manner = " at a fixed rate" if self.mode == "rate" else ""
            words = f"every {format_duration(self.interval)}{manner}"
        else:
            words = "without a pause"
        for word, moment in (("from", self.start), ("until", self.end)):
            if math.isfinite(moment):
                words += f", {word} {datetime.fromtimestamp(moment, self.zone).isoformat()}"
        return words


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
        if terms.interval is None:
            return Rule(terms, text, own, NoTimer(*how))
        kind = FixedRate if terms.mode == "rate" else Schedule
        return Rule(terms, text, own, kind(*how))
