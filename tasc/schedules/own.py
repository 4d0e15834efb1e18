"""A task's own schedule: the parts that stand in for its scheduler's, as plain values."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any, TypedDict

from tasc.errors import InvalidSetting
from tasc.schedules.cron import read_line
from tasc.schedules.zones import read_zone
from tasc.settings import options
from tasc.settings.durations import Duration, to_seconds

Own = dict[str, Any]
"""`cron`, the name of a `timezone`, seconds of `interval`, and wall times for `start` and `end`."""

MAX_INTERIM = 20
"""So many edits are remembered while a task cannot apply them, for the times that they made due."""

_OFFSET = re.compile(r"UTC([-+])(\d\d):(\d\d)")


class ScheduleOptions(TypedDict, total=False):
    cron: str | None
    timezone: str | tzinfo | None
    interval: Duration | None
    start: datetime | None
    end: datetime | None


SCHEDULE_KEYS = tuple(ScheduleOptions.__annotations__)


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


_READERS = {
    "cron": read_line,
    "timezone": _zone_name,
    "interval": to_seconds,
    "start": options.moment,
    "end": options.moment,
}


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
        start, end = (
            datetime.fromtimestamp(own[each], UTC).isoformat() for each in ("start", "end")
        )
        raise InvalidSetting("end", end, f"it is before start, {start}; move one of the two")
    return own
