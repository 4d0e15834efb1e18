"""The arguments of a `Runtime`, which are also the keys of `[runtime]`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from tasc.durations import to_seconds
from tasc.options import above_zero, option, text
from tasc.store_url import StoreUrl, read_url


def _flag_or_path(value: object) -> bool | Path:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("use true, false, or the path of a socket")
    return Path(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeSettings:
    """Durations are seconds."""

    store: StoreUrl | None = option(read_url)
    node: str | None = option(text)
    namespace: str = option(text, "tasc")
    lease: float = option(above_zero(), 5.0)
    stop_timeout: float = option(to_seconds, 10.0)
    control: bool | Path | None = option(_flag_or_path)
