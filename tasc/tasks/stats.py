"""What a scheduler counts and logs of its tasks, and the records of their past runs."""

import itertools
import logging
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from supervisors import ActorSystem
from supervisors.lowlevel import Throttle, format_traceback, guarded
from tasc import options
from tasc.errors import Stuck, TimedOut, shortened
from tasc.execution.executor import LATE_SECONDS
from tasc.log import log
from tasc.options import format_duration
from tasc.subscriptions import ALL

KEPT_FAILURES = 100
SLOT_SECONDS, SLOTS = 10, 360
"""What has run is counted for this many spans of time."""
BATCHED_TIMES = 1000
BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0, 300.0)
"""The upper ends of the buckets that times are counted in, in seconds."""
DEFAULT_HISTORY = 20
FREQUENT_SECONDS = 10.0
"""A task with a shorter interval runs too often to pay for more than its one commit."""
KEPT_ENDED_TASKS = 1000
MAX_ERROR = 10_000
_CRASH_EVENTS: dict[type, str] = {TimedOut: "task_timed_out", Stuck: "task_stuck"}


class Failure(NamedTuple):
    at: float
    task_id: Hashable
    phase: str
    error: BaseException


class TaskStats:
    """One task's counts on this node. `SchedulerStats` counts for both."""

    __slots__ = ("_runs_at_error", "crashes", "last_error", "runs", "task_id", "timeouts")

    def __init__(self, task_id: Hashable) -> None:
        self.task_id = task_id
        self.runs = self.crashes = self.timeouts = 0
        self.last_error: BaseException | None = None
        self._runs_at_error = -1

    @property
    def is_failing(self) -> bool:
        """No run has returned since its last error."""
        return self.runs == self._runs_at_error

    def note_error(self, error: BaseException) -> None:
        self.last_error, self._runs_at_error = error, self.runs


class Histogram:
    """Times, counted in buckets."""

    __slots__ = ("buckets", "longest", "total")

    def __init__(self) -> None:
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.total = self.longest = 0.0

    def add(self, times: list[float]) -> None:
        times.sort()
        self.total += sum(times)
        self.longest = max(self.longest, times[-1])
        edges = [0, *(bisect_right(times, bound) for bound in BOUNDS), len(times)]
        for index, (start, end) in enumerate(itertools.pairwise(edges)):
            self.buckets[index] += end - start


class SchedulerStats:
    """The counters take no lock: under the GIL no thread switch falls inside `x += 1`."""

    def __init__(
        self, name: str, system: ActorSystem, on_late_run: Callable[[float, float], object]
    ) -> None:
        self._name, self._on_late_run = name, on_late_run
        self._clock = system.clock
        self._throttle = Throttle(log, system.timers, scheduler=name)
        self._drop_logged_at = -float("inf")
        self.failures: deque[Failure] = deque(maxlen=KEPT_FAILURES)
        self.lateness, self.run_time = Histogram(), Histogram()
        self._new_times: list[float] = []
        # Two threads must not both count the same times.
        self._counting = guarded(threading.Lock())
        self.runs = self.crashes = self.timeouts = self.evictions = self.drops = self.skips = 0
        self.messages = self.dead_letters = 0

    def flush(self) -> None:
        self._throttle.flush()

    def note(self, event: str, task_id: Hashable) -> None:
        """Log an ordinary change in a task's life."""
        if log.wants(logging.INFO):
            log.info(event, scheduler=self._name, task_id=task_id)

    def warn(self, event: str, task_id: Hashable, **fields: object) -> None:
        self._throttle.emit(logging.WARNING, event, task_id=task_id, **fields)

    def timed(self, task: TaskStats, late: float, took: float, runs: int) -> None:
        """`runs` is 1 for a run that returned, and 0 for one of which only the times count."""
        self.runs += runs
        task.runs += runs
        times = self._new_times
        times += late, took
        if late > LATE_SECONDS:
            self._on_late_run(late, took)
        if len(times) > BATCHED_TIMES:
            self.update_histograms(blocking=False)  # Workers must not queue for the lock.

    def take_back_run(self, task: TaskStats) -> None:
        self.runs -= 1
        task.runs -= 1

    def update_histograms(self, blocking: bool = True) -> None:
        """Bring `lateness` and `run_time` up to date. In bulk that costs a run far less."""
        if self._counting.acquire(blocking):
            try:
                times = self._new_times[:]
                del self._new_times[: len(times)]
                if times:
                    self.lateness.add(times[::2])
                    self.run_time.add(times[1::2])
            finally:
                self._counting.release()

    def timed_out(self, task: TaskStats) -> None:
        self.timeouts += 1
        task.timeouts += 1

    def crashed(
        self, task: TaskStats, error: BaseException, streak: int, delay: float | None
    ) -> None:
        """`delay` is the backoff, if a restart follows."""
        self.crashes += 1
        task.crashes += 1
        event = _CRASH_EVENTS.get(type(error), "task_crashed")
        backoff = {} if delay is None else {"backoff": format_duration(delay)}
        self.failed(event, task, "run", error, streak=streak, **backoff)

    def failed(
        self, event: str, task: TaskStats, phase: str, error: BaseException, **fields: object
    ) -> None:
        task.note_error(error)
        self.failures.append(Failure(self._clock.time(), task.task_id, phase, error))
        if error.__traceback__ is not None or error.__cause__ is not None:
            fields["exc_info"] = error
        self._throttle.emit(logging.ERROR, event, task_id=task.task_id, error=error, **fields)

    def evicted(self, task_id: Hashable, error: BaseException, streak: int) -> None:
        self.evictions += 1
        self._throttle.emit(
            logging.ERROR, "task_evicted", task_id=task_id, error=error, crashes=streak
        )

    def buried(self, task_id: Hashable, error: BaseException) -> None:
        self.dead_letters += 1
        self._throttle.emit(logging.ERROR, "dead_letter", task_id=task_id, error=error)

    def skipped(self, task_id: Hashable, count: int, first: object) -> None:
        self.skips += count
        self.warn("due_times_skipped", task_id, count=count, first=str(first))

    def dropped(self, task_id: Hashable, count: int) -> None:
        self.drops += count
        now = time.monotonic()
        if now - self._drop_logged_at >= Throttle.WINDOW_SECONDS:
            self._drop_logged_at = now
            log.warning(
                "messages_dropped",
                scheduler=self._name,
                task_id=task_id,
                dropped=self.drops,
                remedy="read faster, or raise buffer",
            )


# The records of runs, and where they are kept when there is no store.

RunOutcome = Literal["ok", "crashed", "timed_out", "lost", "skipped"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """One attempt at a run, or a due time that was skipped."""

    task_id: Hashable
    due: datetime
    started: datetime | None
    """`None` if it never started."""
    seconds: float | None
    """`None` if it never started, or was lost."""
    attempt: int
    node: str
    outcome: RunOutcome
    error: str | None
    """With its traceback, and cut to the first and last 5,000 characters."""


class RunRecord(NamedTuple):
    """With wall times. This is part of the store's format."""

    due: float
    started: float | None
    seconds: float | None
    attempt: int
    node: str
    outcome: RunOutcome
    error: Any = None
    """An exception, until it is stored or read."""

    @property
    def is_failure(self) -> bool:
        return self.outcome not in ("ok", "skipped")

    def as_run(self, task_id: Hashable) -> Run:
        error = self.error
        if isinstance(error, BaseException):
            error = shortened(format_traceback(error), MAX_ERROR)
        return Run(
            task_id=task_id,
            due=datetime.fromtimestamp(self.due, UTC),
            started=None if self.started is None else datetime.fromtimestamp(self.started, UTC),
            seconds=self.seconds,
            attempt=self.attempt,
            node=self.node,
            outcome=self.outcome,
            error=error,
        )


def check_reading(limit: object, failed: object) -> None:
    options.read_one("limit", limit, options.count(1))
    options.read_one("failed", failed, options.flag)


_Entry = tuple[int, Hashable, RunRecord]
"""Its place in the order of all runs, its task's id, and the record."""


class History:
    """The last `keep` failures of each task, and as many other runs."""

    def __init__(self, keep: int) -> None:
        self._keep, self._order = keep, itertools.count()
        # By task id. In each of the two, the task that ran last comes last.
        self._failures: dict[Hashable, list[_Entry]] = {}
        self._others: dict[Hashable, list[_Entry]] = {}
        self._ended: dict[Hashable, None] = {}
        # A reader walks the dicts while workers add to them.
        self._lock = guarded(threading.Lock())

    def add(self, task_id: Hashable, record: RunRecord) -> None:
        with self._lock:
            by_task = self._failures if record.is_failure else self._others
            by_task[task_id] = entries = by_task.pop(task_id, [])
            entries.append((next(self._order), task_id, record))
            del entries[: -self._keep]
            self._ended.pop(task_id, None)

    def take_over(self, earlier: "History") -> None:
        with earlier._lock:
            entries = [*itertools.chain(*earlier._others.values(), *earlier._failures.values())]
        for _, task_id, record in sorted(entries):
            self.add(task_id, record)
            self.note_end(task_id)  # Until it runs again, if it does.

    def note_end(self, task_id: Hashable) -> None:
        with self._lock:
            if task_id in self._others or task_id in self._failures:
                self._ended[task_id] = None
            if len(self._ended) > KEPT_ENDED_TASKS:
                oldest = next(iter(self._ended))
                for by_task in self._ended, self._others, self._failures:
                    by_task.pop(oldest, None)

    def read(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        found = []
        with self._lock:
            for by_task in [self._failures] if failed else [self._others, self._failures]:
                ids = itertools.islice(reversed(by_task), limit) if task_id is ALL else [task_id]
                found += [entry for id in ids for entry in by_task.get(id, ())[-limit:]]
        found.sort(reverse=True)
        return [record.as_run(id) for _, id, record in found[:limit]]
