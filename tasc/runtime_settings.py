"""The arguments of a `Runtime`, which are also the keys of `[runtime]`."""

from __future__ import annotations

from dataclasses import dataclass

from tasc.durations import to_seconds
from tasc.options import above_zero, option, text


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeSettings:
    """Durations are seconds."""

    node: str | None = option(text)
    namespace: str = option(text, "tasc")
    lease: float = option(above_zero(), 5.0)
    stop_timeout: float = option(to_seconds, 10.0)
