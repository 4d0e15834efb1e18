"""Settings that are accepted, but were probably meant otherwise."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tasc.log import log

_MONTHS = re.compile(r"\s*(?:\d+\s*/\s*)?([\d.]*)\s*M\s*")
_MAY_BE_DURATIONS = {
    *("interval", "timeout", "backoff", "max_backoff", "linger", "jitter", "rate"),
    *("delay", "deadline", "retention", "keep"),
}


class Slip(NamedTuple):
    event: str
    remedy: str

    def warn(self, **subject: object) -> None:
        # Not queued, so that reading a config file before a fork starts no thread.
        log.write(logging.WARNING, self.event, **subject, remedy=self.remedy)


def in_durations(values: Mapping[str, object]) -> Iterator[Slip]:
    for key, value in values.items():
        if key in ("interval", "timeout") and type(value) is int and _looks_like_seconds(value):
            remedy = f'{key} = {value} is in milliseconds; write "{value}s" or "{value}ms"'
            yield Slip("duration_is_milliseconds", remedy)
        elif key in _MAY_BE_DURATIONS and isinstance(value, str) and _MONTHS.fullmatch(value):
            remedy = f'in {key} = "{value}", M is minutes; write m for those, or days for months'
            yield Slip("duration_is_minutes", remedy)


def _looks_like_seconds(number: int) -> bool:
    """Too few for milliseconds, or whole minutes as seconds but no round figure as those."""
    return 0 < number < 100 or (number % 60 == 0 and number % 500 != 0)
