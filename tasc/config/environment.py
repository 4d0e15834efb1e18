"""Settings that are written as `{ env = "NAME" }`."""

import dataclasses
import os
import re
import typing
from datetime import datetime
from typing import Any, NamedTuple

from tasc.jobs.settings import JobSettings, PoolSettings
from tasc.settings.runtime import RuntimeSettings
from tasc.subscriptions.subscription import Delivery
from tasc.tasks.settings import Settings

_HOW = 'write { env = "NAME" }, or { env = "NAME", default = "…" }'
_SECRET_NAME = re.compile(r"(?i)pass|secret|token|key|credential|auth|dsn|url")
_KINDS = {
    field.name: {field.type, *typing.get_args(field.type)}
    for schema in (RuntimeSettings, Settings, PoolSettings, JobSettings, Delivery)
    for field in dataclasses.fields(schema)
}


class Variable(NamedTuple):
    name: str
    value: Any
    is_set: bool

    def __str__(self) -> str:
        return f'{{ env = "{self.name}" }}'

    @property
    def may_be_secret(self) -> bool:
        return bool(_SECRET_NAME.search(self.name) or re.search(r"://|=", str(self.value)))


def is_reference(key: str, value: object) -> bool:
    return isinstance(value, dict) and "env" in value and key not in ("args", "handlers")


def look_up(key: str, reference: dict[str, Any]) -> Variable:
    """Raises `ValueError` with the remedy."""
    name = reference["env"]
    if not isinstance(name, str) or not name or reference.keys() - {"env", "default"}:
        raise ValueError(_HOW)
    if text := os.environ.get(name):
        return Variable(name, _typed(key, text), True)
    if "default" not in reference:
        state = "is empty" if name in os.environ else "is not set"
        raise ValueError(f"the variable {name} {state}; set it, or give a default")
    default = reference["default"]
    return Variable(name, _typed(key, default) if isinstance(default, str) else default, False)


def _typed(key: str, text: str) -> object:
    """A variable is always text, so it is read as what the setting takes."""
    kinds, word = _KINDS.get(key, set()), text.strip().lower()
    if int in kinds and re.fullmatch(r"-?[0-9]{1,18}", word):
        return int(word)
    if bool in kinds and word in ("true", "false", "1", "0"):
        return word in ("true", "1")
    if key in ("start", "end"):
        try:
            return datetime.fromisoformat(text.strip())
        except ValueError:
            raise ValueError("set it to an ISO 8601 time, such as 2025-03-30T06:00Z") from None
    return text
