"""Signs that a limit is what holds the work up. Each is logged once, with its remedy."""

import math
import os
from collections import deque
from collections.abc import Mapping

from tasc.log import log
from tasc.settings.durations import format_duration

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
LATE_SECONDS, STAYING_SECONDS = 0.25, 5.0


class LateRuns:
    """It hears of each late run that ends while others wait for `max_concurrency`."""

    def __init__(self, scheduler: str, limit: int, uses_processes: bool) -> None:
        self._scheduler, self.limit = scheduler, limit
        self._first = self._last = -math.inf
        more = " if they wait and do not compute" if uses_processes else ""
        self._remedies = [f"raise max_concurrency{more}, or run them less often"]

    def note(self, now: float, late: float, took: float) -> None:
        if now - took - self._last > STAYING_SECONDS:
            self._first = now
        self._last = now
        if now - self._first >= STAYING_SECONDS:
            _warn_once(
                self._remedies,
                "runs_wait_for_max_concurrency",
                scheduler=self._scheduler,
                max_concurrency=self.limit,
                late=format_duration(round(late, 2)),
            )


class ProcessTimeouts:
    """It hears of each call that times out in a worker process."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=CORES + 1)
        self._remedies = [
            f"if they compute, they starved each other on {CORES} cores; lower max_concurrency or "
            'a pool\'s size to that, or give the scheduler isolation="process_pool"'
        ]

    def note(self, now: float, timeout: float, fields: Mapping[str, object]) -> None:
        self._times.append(now)
        if len(self._times) > CORES and now - self._times[0] < timeout:
            owner = {key: fields[key] for key in ("scheduler", "pool") if key in fields}
            _warn_once(self._remedies, "process_calls_timed_out_together", **owner)


def _warn_once(remedies: list[str], event: str, **fields: object) -> None:
    try:
        remedy = remedies.pop()  # Of several threads, only one gets it.
    except IndexError:
        return
    log.warning(event, **fields, remedy=remedy)
