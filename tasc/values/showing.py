"""Users' values as text: as parts of a store's keys, as JSON for scripts, and for people."""

import collections
import functools
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from supervisors.lowlevel import safe_repr
from tasc.values.classes import MoreClasses, UnknownClass
from tasc.values.codec import Codec, Searches, parts_of

MAX_REPR = 10_000
_MAX_PART = 400  # PostgreSQL limits the size of an index entry.


def key_part(plain: Any) -> str:
    """Short ASCII with no tab, whatever the name or id holds. It is part of the store's format."""
    text = json.dumps(plain, separators=(",", ":"))
    return text if len(text) <= _MAX_PART else "#" + hashlib.sha256(text.encode()).hexdigest()


def shown_part(part: str) -> Any:
    try:
        plain = json.loads(part)
    except ValueError:
        return part
    return plain if type(plain) in (str, int) else part


class Record:
    """An object's fields, which print as a dataclass does, and are a JSON object or array."""

    def __init__(self, name: str, fields: dict[Any, Any], is_tuple: bool) -> None:
        self._name, self._fields = name, fields
        self.as_json = list(fields.values()) if is_tuple else fields

    def __repr__(self) -> str:
        parts = (f"{name}={value!r}" for name, value in self._fields.items())
        return f"{self._name}({', '.join(parts)})"


def to_json(fields: Mapping[str, object]) -> str:
    """One line of ASCII, which no terminal obeys."""
    return json.dumps({name: plain(value) for name, value in fields.items()})


def plain(value: object) -> Any:
    """`value` in JSON's own types. What JSON has no form for becomes its `repr`."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encodable))
    except Exception:  # An odd key, a cycle, or a field that raises.
        return _repr(value)


def _encodable(value: object) -> object:
    return value.as_json if type(value) is Record else _repr(value)


def _repr(value: object) -> str:
    return safe_repr(value, MAX_REPR)


class StandIn:
    """It prints as the object that it stands for, and holds no field that has `repr=False`."""

    def __init__(
        self,
        name: str,
        values: Collection[Any] = (),
        fields: dict[str, Any] | None = None,
        is_vetted: bool = True,
    ) -> None:
        self.name, self.values, self.fields = name, values, fields or {}
        self.is_vetted = is_vetted
        """False if it was stored with no note of which fields those are."""

    def __repr__(self) -> str:
        parts = [*map(repr, self.values), *(f"{key}={v!r}" for key, v in self.fields.items())]
        return f"{self.name}({', '.join(parts)})"


class ShowingCodec(Codec):
    """Reads values for people to look at, in a process that may not have their classes."""

    def __init__(
        self,
        types: Iterable[type] = (),
        setting: str = "the scheduler's types",
        more: MoreClasses = tuple,
        *,
        takes_any: bool = False,
    ) -> None:
        super().__init__(types, setting, more, carries=True, takes_any=takes_any)

    def _unpack_unknown(
        self, tag: str, body: list[Any], searches: Searches, error: UnknownClass
    ) -> Any:
        name, content, notes = parts_of(body)
        if tag == "namedtuple":  # With its names, since one may be that of a secret.
            items = self._unpack(list(content.values()), searches)
            return _named_tuple(name, tuple(content))._make(items)
        if notes.get("plain"):
            return super()._unpack_unknown(tag, body, searches, error)
        if tag == "enum":
            return StandIn(name, [self._unpack(content, searches)])
        shown = {key: each for key, each in content.items() if key not in notes.get("hidden", ())}
        return StandIn(name, (), self._unpack({"dict": shown}, searches), bool(notes))

    def _read(self, tag: str, body: Any) -> Any:
        try:
            return super()._read(tag, body)
        except ValueError:
            if tag != "pydantic":
                raise
        name, content = body  # This process has not imported pydantic.
        return StandIn(name, ["**********" if name.startswith("Secret") else content])


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
