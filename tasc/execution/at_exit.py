"""Stops, in order, whatever is still running when the interpreter exits."""

import atexit
from collections.abc import Callable

from supervisors.lowlevel import after_fork

_stops: dict[Callable[[], object], None] = {}


def register(stop: Callable[[], object]) -> None:
    _stops[stop] = None
    # Exit handlers run last in, first out, and running callbacks may need what the others end.
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)


def unregister(stop: Callable[[], object]) -> None:
    _stops.pop(stop, None)


def _stop_all() -> None:
    while _stops:
        _stops.popitem()[0]()


after_fork(_stops.clear)
