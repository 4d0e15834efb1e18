"""One schema for settings, whether they come from code or from TOML.

A schema is a dataclass whose fields are made by `option`. A reader turns the user's value into
the stored one, or raises `ValueError` with the remedy.
"""

import dataclasses
import enum
import functools
import importlib.util
import math
import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from supervisors import Backoff
from tasc.errors import InvalidSetting, suggest
from tasc.settings.durations import format_duration, to_seconds

T = TypeVar("T")
Reader = Callable[[Any], Any]


def option(reader: Reader, default: Any = None) -> Any:
    """A field that `reader` fills. Where the default is `None`, so may the value be."""
    return dataclasses.field(default=default, metadata={"reader": reader})


def read(schema: type[T], values: Mapping[str, object]) -> T:
    """Check `values` against a schema. Raises `InvalidSetting` for the first that is wrong."""
    fields = _fields_of(schema)  # type: ignore[arg-type]
    if not values.keys() <= fields.keys():
        check_names(values, fields)
    checked = {}
    for name, value in values.items():
        field = fields[name]
        if value is not None or field.default is not None:
            checked[name] = read_one(name, value, field.metadata["reader"])
    return schema(**checked)


def check_names(values: Mapping[str, object], known: Collection[str]) -> None:
    for name, value in values.items():
        if name not in known:
            remedy = suggest(name, known, "settings")
            raise InvalidSetting(name, value, f"there is no such setting; {remedy}")


def read_one(name: str, value: object, reader: Callable[[Any], T]) -> T:
    try:
        return reader(value)
    except InvalidSetting:
        raise
    except ValueError as error:
        raise InvalidSetting(name, value, str(error)) from None


@functools.cache
def _fields_of(schema: type[Any]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(schema)}


def check_timeout(timeout: object) -> None:
    if timeout is not None and not isinstance(timeout, (int, float)):
        raise InvalidSetting("timeout", timeout, "pass a number of seconds, or None for no limit")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("use true or false" + ", without quotes" * isinstance(value, str))
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > 200:
        raise ValueError("use text of 1 to 200 characters")
    return value


def iso_time(value: str) -> datetime:
    try:
        return datetime.fromisoformat(value.strip())
    except ValueError:
        raise ValueError("write an ISO 8601 time, such as 2025-03-30T06:00+02:00") from None


def moment(value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ValueError("pass a datetime with a time zone")
    return value.timestamp()


def function(value: object) -> object:
    if not callable(value):
        raise ValueError("pass a function, without calling it")
    return value


def hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise ValueError("it is not hashable; use text, a number or a tuple") from None
    return value


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(value: object) -> Address:
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]{1,253})):([0-9]{1,5})", str(value).strip())
    if parts is None or int(parts[3]) > 65535:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:9100", or "0.0.0.0:9100" for all')
    return Address(parts[1] or parts[2], int(parts[3]))


def need_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(missing_extra(extra, module))


def missing_extra(extra: str, module: str | None) -> str:
    return f'it needs {module}, of the extra {extra}; in the clone, run pip install ".[{extra}]"'


def storable_types(value: object) -> tuple[type, ...]:
    def is_storable(kind: object) -> bool:
        if not isinstance(kind, type):
            return False
        has_fields = hasattr(kind, "_fields" if issubclass(kind, tuple) else "model_fields")
        return has_fields or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)

    if not isinstance(value, list | tuple) or not all(map(is_storable, value)):
        raise ValueError("pass a list of dataclasses and enums, named tuples or pydantic models")
    if len({(each.__module__, each.__qualname__) for each in value}) < len(set(value)):
        raise ValueError("two of them have one name in one module; rename one")
    return tuple(value)


def plain_name(value: object) -> str:
    """A name that a store keeps as it is."""
    if not (name := text(value)).isprintable():
        raise ValueError("it holds a character that cannot be printed; take that out")
    return name


def count(least: int, most: int = 10**9) -> Reader:
    def reader(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            hint = ", without quotes" if isinstance(value, str) else ""
            raise ValueError(f"use a whole number from {least:,} to {most:,}{hint}")
        return value

    return reader


def choice(*choices: str) -> Reader:
    def reader(value: object) -> object:
        if value not in choices:
            raise ValueError(f"it is not a choice; {suggest(value, choices, 'choices')}")
        return value

    return reader


def or_never(inner: Reader, never: object = math.inf) -> Reader:
    def reader(value: object) -> object:
        if isinstance(value, str) and value.strip().lower() == "never":
            return never
        try:
            return inner(value)
        except ValueError as error:
            raise ValueError(f'{error}; "never" is allowed too') from None

    return reader


def above_zero(inner: Reader = to_seconds) -> Reader:
    def reader(value: object) -> float:
        seconds: float = inner(value)
        if seconds <= 0:
            raise ValueError("use a duration above 0")
        return seconds

    return reader


def backoff_between(first: float, longest: float | None, usual_longest: float = 30.0) -> Backoff:
    """The backoff that the `backoff` and `max_backoff` settings describe."""
    if longest is None:  # However long the first wait is, it doubles three times.
        return Backoff(first, max(usual_longest, 8 * first))
    if longest < first:
        problem = (
            f"it is shorter than backoff, which is {format_duration(first)}; raise it or omit it"
        )
        raise InvalidSetting("max_backoff", format_duration(longest), problem)
    return Backoff(first, longest)
