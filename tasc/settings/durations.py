"""Reading and writing lengths of time. Inside tasc they are seconds."""

import re
import unicodedata
from datetime import timedelta

Duration = timedelta | str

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


def to_seconds(value: object) -> float:
    """Read a `timedelta` or text with units. Raises `ValueError` with the remedy."""
    if isinstance(value, timedelta):
        return _in_range(value.total_seconds())
    if isinstance(value, str):
        return _in_range(_read_text(value))
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_SECONDS:
        raise ValueError(_needs_unit(value))
    raise ValueError(_HOW)


def milliseconds_to_seconds(value: object) -> float:
    """Like `to_seconds`, where a whole number stands for milliseconds."""
    if type(value) is int:
        return _in_range(min(max(value, -1), MAX_SECONDS * 2000) / 1000)
    return to_seconds(value)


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
    text = unicodedata.normalize("NFKC", text).lower().strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        raise ValueError(_needs_unit(text))
    if re.search(r"\d,\d", text):
        raise ValueError('a comma in a number is ambiguous; write "1.5s" or "1500ms"')
    if text.startswith("-"):
        return -1
    position, microseconds = 0, 0.0
    while part := _PART.match(text, position):
        if part[2] not in _UNITS:
            raise ValueError(f"{part[2]!r} is not a unit; use ms, s, m, h, d or w")
        position, microseconds = part.end(), microseconds + float(part[1]) * _UNITS[part[2]]
    if not text or position < len(text):
        raise ValueError(_HOW)
    return round(microseconds) / 10**6


def _needs_unit(number: object) -> str:
    return f'it needs a unit; write "{number}s" for seconds or "{number}ms" for milliseconds'


def _in_range(seconds: float) -> float:
    if seconds < 0:
        raise ValueError("a duration cannot be negative; use 0 or more")
    if seconds > MAX_SECONDS:
        raise ValueError("it is over 100 years; use a shorter duration")
    return seconds
