"""Users' values as JSON, for scripts to read. What JSON has no form for becomes its `repr`."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from supervisors.lowlevel import safe_repr

MAX_REPR = 10_000


def to_json(fields: Mapping[str, object]) -> str:
    """One line of ASCII, which no terminal obeys."""
    return json.dumps({name: plain(value) for name, value in fields.items()})


def plain(value: object) -> Any:
    """`value` in JSON's own types."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_repr))
    except Exception:  # An odd key, a cycle, or a field that raises.
        return _repr(value)


def _repr(value: object) -> str:
    return safe_repr(value, MAX_REPR)
