"""Reading and writing lengths of time. Inside tasc they are seconds."""

import re
import unicodedata
from datetime import timedelta
from typing import Literal

Duration = timedelta | str | Literal[0]

MAX_SECONDS = 100 * 365 * 86400
_MAX_TEXT = 100
_UNITS = {
    name: microseconds
    for microseconds, names in {
        1: "us μs microsecond microseconds",
        10**3: "ms msec msecs millisecond milliseconds",
        10**6: "s sec secs second seconds",
        60 * 10**6: "m min mins minute minutes",
        3600 * 10**6: "h hr hrs hour hours",
        86400 * 10**6: "d day days",
        7 * 86400 * 10**6: "w week weeks",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*([^\W\d_]+)(?:,(?=\s))?\s*")
_HOW = 'write a duration such as "250ms", "1.5s", "1h 30m" or "2 days", or pass a timedelta'


class AmbiguousUnit(ValueError):
    """A capital M, which other tools read as months."""


def to_seconds(value: object) -> float:
    """Read a `timedelta`, text with units, or 0. Raises `ValueError` with the remedy."""
    if isinstance(value, timedelta):
        return _in_range(value.total_seconds())
    if isinstance(value, str):
        return _in_range(_read_text(value))
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_SECONDS:
        return _read_bare(value)
    raise ValueError(_HOW)


def milliseconds_to_seconds(value: object) -> float:
    """Like `to_seconds`, where a whole number stands for milliseconds, as in a behaviour."""
    if type(value) is not int:
        return to_seconds(value)
    seconds = _in_range(min(max(value, -1), MAX_SECONDS * 2000) / 1000)
    if _looks_like_seconds(value):
        raise ValueError(f"it would be milliseconds, but looks like seconds; {_with_units(value)}")
    return seconds


def format_duration(seconds: float) -> str:
    """A short form that `to_seconds` reads, such as `1h 30m`."""
    if seconds < 1:
        return f"{round(seconds * 1000, 3):g}ms" if seconds > 0 else "0s"
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = zip((days, hours, minutes, round(rest, 3)), "dhms", strict=True)
    return " ".join(f"{count:g}{unit}" for count, unit in parts if count)


def _read_text(text: str) -> float:
    if len(text) > _MAX_TEXT:
        raise ValueError(f"it is longer than {_MAX_TEXT} characters; {_HOW}")
    text = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return _read_bare(text)
    if re.search(r"\d,\d", text):
        raise ValueError('a comma in a number is ambiguous; write "1.5s" or "1500ms"')
    if text.startswith("-"):
        return -1
    position, microseconds, units = 0, 0.0, []
    while part := _PART.match(text, position):
        count, unit = part.groups()
        if unit.lower() not in _UNITS:
            raise ValueError(f"{unit.lower()!r} is not a unit; use ms, s, m, h, d or w")
        microseconds += float(count) * _UNITS[unit.lower()]
        units.append(unit)
        position = part.end()
    if not text or position < len(text):
        raise ValueError(_HOW)
    if _may_mean_months(units):
        raise AmbiguousUnit(
            'M may mean minutes or months; write m for minutes, and for a month "30d" or, '
            'in a schedule, cron = "@monthly"'
        )
    return round(microseconds) / 10**6


def _may_mean_months(units: list[str]) -> bool:
    """Units run from long to short, so an M after hours or before seconds is minutes."""
    if "M" not in units:
        return False
    at = units.index("M")
    sizes = [_UNITS[unit.lower()] for unit in units]
    follows_longer = at > 0 and sizes[at - 1] > sizes[at]
    precedes_shorter = at + 1 < len(units) and sizes[at + 1] < sizes[at]
    return not (follows_longer or precedes_shorter)


def _read_bare(number: float | str) -> float:
    if float(number) != 0:
        raise ValueError(f"it needs a unit; {_with_units(number)}")
    return 0.0


def _with_units(number: object) -> str:
    return f'write "{number}s" for seconds or "{number}ms" for milliseconds'


def _looks_like_seconds(number: int) -> bool:
    """Too few for milliseconds, or whole minutes as seconds but no round figure as those."""
    return 0 < number < 100 or (number % 60 == 0 and number % 500 != 0)


def _in_range(seconds: float) -> float:
    if seconds < 0:
        raise ValueError("a duration cannot be negative; use 0 or more")
    if seconds > MAX_SECONDS:
        raise ValueError("it is over 100 years; use a shorter duration")
    return seconds
