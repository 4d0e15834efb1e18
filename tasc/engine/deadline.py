"""When a stop must be over, on `time.monotonic()`. A second stop may bring that forward."""

import math
import time
from collections.abc import Callable

GRACE_SECONDS = 0.5
"""What each step of a stop gets once the deadline has passed, for cancelled calls to close."""
MAX_OVERRUN_SECONDS = 5.0
"""Whatever happens, nobody waits for a stop for longer than this past its deadline."""


def after_grace() -> float:
    return time.monotonic() + GRACE_SECONDS


class Deadline:
    def __init__(self) -> None:
        self.at = math.inf

    def limit_to(self, seconds: float) -> None:
        self.at = min(self.at, time.monotonic() + seconds)

    def or_grace(self) -> float:
        return max(self.at, after_grace())

    def wait(self, wait_until: Callable[[float], bool], at_least: float = 0.0) -> bool:
        """Call `wait_until` in short steps, until it is true or the deadline has passed."""
        while not wait_until(min(max(self.at, at_least), time.monotonic() + 0.1)):
            if time.monotonic() >= max(self.at, at_least):
                return False
        return True
