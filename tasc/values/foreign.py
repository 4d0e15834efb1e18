"""Other libraries' values, as the standard library's. No such library is ever imported here."""

import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from tasc.values.classes import loaded

_SECRETS = ("SecretStr", "SecretBytes")


def as_base(value: Any) -> Any:
    """The value as the stored type that its class extends or stands for, or else `None`."""
    kind = type(value)  # A lazy object lies to `isinstance`.
    for base, convert in _CONVERSIONS.items():
        if issubclass(kind, base):
            return convert(value)
    if issubclass(kind, loaded("django.utils.functional", "Promise")):
        is_text = hasattr(kind, "casefold")  # It has the methods of what it promises.
        return str.__str__(str(value)) if is_text else None
    if issubclass(kind, loaded("numpy", "generic")) and value.dtype.kind in "biuf":
        item = value.item()
        return item if type(item) in (bool, int, float) else None
    return None


def _as_dict(value: Any) -> dict[Any, Any]:
    if hasattr(type(value), "getlist"):  # Its `items` has one value for each key.
        for key in value:
            if (count := len(value.getlist(key))) != 1:
                raise ValueError(
                    f"a {type(value).__name__} is stored as a dict, and this one has {count} "
                    f"values for {key!r}; pass dict(it.lists()) to keep them all"
                )
    return dict(value.items())


def _as_datetime(value: datetime) -> datetime:
    _refuse_nanoseconds(value, "nanosecond")
    return datetime.combine(datetime.date(value), datetime.timetz(value))


def _as_time(value: time) -> time:
    return datetime.combine(date.min, value).timetz()


def _as_timedelta(value: timedelta) -> timedelta:
    _refuse_nanoseconds(value, "nanoseconds")
    return timedelta.__pos__(value)


def _refuse_nanoseconds(value: object, attribute: str) -> None:
    if getattr(value, attribute, 0):
        raise ValueError(
            f"a store keeps no nanoseconds, and this {type(value).__name__} has some; round it"
        )


# Where it can, each asks the base class, since a subclass may override `__str__` and the like.
_CONVERSIONS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
    dict: _as_dict,
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    datetime: _as_datetime,
    date: lambda value: date.fromordinal(date.toordinal(value)),
    time: _as_time,
    timedelta: _as_timedelta,
    Decimal: Decimal,
    UUID: lambda value: UUID(int=value.int),
    Path: Path,
    PurePosixPath: PurePosixPath,
    PureWindowsPath: PureWindowsPath,
}


def with_standard_zone(value: Any) -> Any:
    """A datetime or time with the same clock and offset, in its IANA zone if it has one."""
    zone = value.tzinfo
    if zone is None or type(zone) is timezone or (type(zone) is ZoneInfo and zone.key):
        return value
    offset, named = value.utcoffset(), _iana_zone(zone)
    if named is not None:
        for fold in (value.fold, 1 - value.fold):  # In pytz, the zone says which 2:30 it is.
            moved = value.replace(tzinfo=named, fold=fold)
            if moved.utcoffset() == offset:
                return moved
    return value.replace(tzinfo=None if offset is None else timezone(offset))


def _iana_zone(zone: tzinfo) -> ZoneInfo | None:
    for attribute in ("key", "zone", "_filename"):  # Of zoneinfo, pytz and dateutil.
        name = getattr(zone, attribute, None)
        if isinstance(name, str):
            try:
                return ZoneInfo(name.rpartition("zoneinfo/")[2])
            except (KeyError, ValueError, OSError):
                continue
    return None


def is_url_or_secret(kind: type) -> bool:
    return _pydantic_class(kind.__name__) is kind


def write_pydantic(value: Any) -> list[Any] | None:
    """The class's name and the content of one of pydantic's URLs or secrets, or else `None`."""
    kind = type(value)
    if not is_url_or_secret(kind):
        return None
    content = value.get_secret_value() if kind.__name__ in _SECRETS else str(value)
    return [kind.__name__, content] if kind(content) == value else None


def read_pydantic(body: list[Any]) -> Any:
    name, content = body
    kind = _pydantic_class(name)
    if kind is None:
        raise ValueError(f"it holds pydantic's {name}; import pydantic in this program")
    return kind(content)


def _pydantic_class(name: str) -> Any:
    if name not in _SECRETS and not name.endswith(("Url", "Dsn")):
        return None
    module = "pydantic_core" if name in ("Url", "MultiHostUrl") else "pydantic"
    return getattr(sys.modules.get(module), name, None)
