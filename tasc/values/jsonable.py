"""Users' values as JSON, for scripts to read. What JSON has no form for becomes its `repr`."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from supervisors.lowlevel import safe_repr

MAX_REPR = 10_000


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
    """`value` in JSON's own types."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encodable))
    except Exception:  # An odd key, a cycle, or a field that raises.
        return _repr(value)


def _encodable(value: object) -> object:
    return value.as_json if type(value) is Record else _repr(value)


def _repr(value: object) -> str:
    return safe_repr(value, MAX_REPR)
