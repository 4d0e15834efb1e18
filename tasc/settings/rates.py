"""Reading a rate, such as `"100/s"` or `"1000/1h"`."""

import math
import re
from typing import NamedTuple

from tasc.settings.durations import AmbiguousUnit, format_duration, to_seconds

_FORM = re.compile(r"\s*([0-9]{1,9})\s*/\s*(\S.{0,99})")
_HOW = 'write a count and a period, such as "100/s", "30/minute" or "1000/12h"'


class Rate(NamedTuple):
    starts: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.starts}/{format_duration(self.seconds)}"

    @property
    def per_second(self) -> float:
        return self.starts / self.seconds

    @property
    def burst(self) -> int:
        """How many may start at once by default: those of a tenth of a second."""
        return math.ceil(self.per_second / 10)


def read_rate(value: object) -> Rate:
    if not isinstance(value, str) or (parts := _FORM.fullmatch(value)) is None:
        raise ValueError(_HOW)
    starts, period = parts.groups()
    try:
        rate = Rate(int(starts), to_seconds(f"1{period}" if period[0].isalpha() else period))
    except AmbiguousUnit:
        remedy = f'write "{starts}/minute" or "{starts}/30d"'
        raise ValueError(f"M may mean minutes or months; {remedy}") from None
    except ValueError:
        raise ValueError(_HOW) from None
    if not rate.starts or not rate.seconds:
        raise ValueError("use a count and a period above 0")
    return rate
