"""The arguments of a `Runtime`, which are also the keys of `[runtime]`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tasc.settings.durations import to_seconds
from tasc.settings.options import Address, address, function, need_extra, option, text
from tasc.settings.store_url import StoreUrl, read_url


def _flag_or_path(value: object) -> bool | Path:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("use true, false, or the path of a socket")
    if isinstance(value, str) and value.lower() in ("true", "false"):
        raise ValueError(f"it would name a socket; write {value.lower()} without quotes")
    return Path(value)


def _lease(value: object) -> float:
    # An idle node wakes every 100 ms, so it would let a shorter lease run out.
    if (seconds := to_seconds(value)) < 0.2:
        raise ValueError('it cannot be renewed in time; use "200ms" or more')
    return seconds


def _hooks(value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise ValueError("pass a list of functions, each of which returns a context manager")
    return tuple(value)


def _metrics(value: object) -> Address:
    need_extra("prometheus", "prometheus_client")
    return address(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeSettings:
    """Durations are seconds."""

    store: StoreUrl | None = option(read_url)
    node: str | None = option(text)
    namespace: str = option(text, "tasc")
    lease: float = option(_lease, 5.0)
    stop_timeout: float = option(to_seconds, 10.0)
    control: bool | Path | None = option(_flag_or_path)
    setup: Callable[[], object] | None = option(function)
    around: tuple[Any, ...] = option(_hooks, ())
    metrics: Address | None = option(_metrics)
