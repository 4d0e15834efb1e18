"""Signs that a limit is what holds the work up. Each is logged once, with its remedy."""

import itertools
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
        """When the first and the last run of the present spell of them ended."""
        self._signs = itertools.count()  # Of several threads, only one draws the 0.
        condition = " if they wait and do not compute" if uses_processes else ""
        self._remedy = f"raise max_concurrency{condition}, spread them with jitter, or run fewer"

    def note(self, now: float, late: float, took: float) -> None:
        started = now - took
        if started > self._last + STAYING_SECONDS:
            self._first = now
        self._last = now
        if now - self._first >= STAYING_SECONDS and next(self._signs) == 0:
            log.warning(
                "runs_wait_for_max_concurrency",
                scheduler=self._scheduler,
                max_concurrency=self.limit,
                late=format_duration(round(late, 2)),
                remedy=self._remedy,
            )


class ProcessTimeouts:
    """It hears of each call that times out in a worker process."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=CORES + 1)
        self._signs = itertools.count()

    def note(self, now: float, timeout: float, fields: Mapping[str, object]) -> None:
        self._times.append(now)
        have_overlapped = len(self._times) > CORES and now - self._times[0] < timeout
        if have_overlapped and next(self._signs) == 0:
            owner = "pool" if "pool" in fields else "scheduler"
            limit = "size" if owner == "pool" else "max_concurrency"
            remedy = f"if they compute, they starved each other; set {limit} to {CORES}, the cores"
            log.warning("process_calls_timed_out_together", **{owner: fields[owner]}, remedy=remedy)
