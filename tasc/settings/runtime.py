"""The arguments of a `Runtime`, which are also the keys of `[runtime]`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from supervisors import Clock
from tasc.errors import InvalidSetting
from tasc.settings.durations import to_seconds
from tasc.settings.options import Address, address, function, need_extra, option, read, text
from tasc.settings.store_url import StoreUrl, read_url

VARIABLES = {"store": "TASC_STORE", "node": "TASC_NODE"}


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


def from_environment(has_own_store: bool = False) -> dict[str, str]:
    """The settings that variables override. Raises `InvalidSetting`."""
    values = {}
    for key, variable in VARIABLES.items():
        value = os.environ.get(variable)
        if value and not (key == "store" and has_own_store):
            try:
                read(RuntimeSettings, {key: value})
            except InvalidSetting as error:
                raise InvalidSetting(f"the variable {variable}", ..., str(error)) from None
            values[key] = value
    return values


class StandIn(NamedTuple):
    """A store that takes the place of the one that the code names, for the whole process."""

    url: StoreUrl
    clock: Clock | None = None


_stand_ins: dict[str, StandIn] = {}


def store_for(url: StoreUrl) -> StandIn:
    """The store to use in place of this one, which is most often itself."""
    return (_stand_ins and _stand_ins.get(_place_of(url))) or StandIn(url)


def replace_store(url: StoreUrl, stand_in: StandIn) -> None:
    _stand_ins[_place_of(url)] = stand_in


@contextlib.contextmanager
def replacing_store(url: StoreUrl, stand_in: StandIn) -> Iterator[None]:
    place, before = _place_of(url), store_for(url)
    was_replaced = place in _stand_ins
    _stand_ins[place] = stand_in
    try:
        yield
    finally:
        if was_replaced:
            _stand_ins[place] = before
        else:
            del _stand_ins[place]


def _place_of(url: StoreUrl) -> str:
    return url.secret if url.file is None else os.path.abspath(url.file)
