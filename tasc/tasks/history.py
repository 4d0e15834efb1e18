"""The records of runs, and where they are kept when there is no store."""

import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from supervisors.lowlevel import format_traceback, guarded
from tasc.errors import shortened
from tasc.settings import options
from tasc.subscriptions.subscription import ALL

DEFAULT_HISTORY = 20
FREQUENT_SECONDS = 10.0
"""A task with a shorter interval runs too often to pay for more than its one commit."""
KEPT_ENDED_TASKS = 1000
MAX_ERROR = 10_000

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
        return Run(
            task_id=task_id,
            due=datetime.fromtimestamp(self.due, UTC),
            started=None if self.started is None else datetime.fromtimestamp(self.started, UTC),
            seconds=self.seconds,
            attempt=self.attempt,
            node=self.node,
            outcome=self.outcome,
            error=error if error is None or isinstance(error, str) else _text_of(error),
        )


def check_reading(limit: object, failed: object) -> None:
    options.read_one("limit", limit, options.count(1))
    options.read_one("failed", failed, options.flag)


def _text_of(error: BaseException) -> str:
    return shortened(format_traceback(error), MAX_ERROR)


class History:
    """The last `keep` failures of each task, and as many other runs."""

    def __init__(self, keep: int) -> None:
        self._keep, self._order = keep, itertools.count()
        self._by_task: tuple[dict[Hashable, list[tuple[int, RunRecord]]], ...] = ({}, {})
        """The other runs and the failures. In each, the task that ran last comes last."""
        self._ended: dict[Hashable, None] = {}
        # A reader walks the dicts while workers add to them.
        self._lock = guarded(threading.Lock())

    def add(self, task_id: Hashable, record: RunRecord) -> None:
        with self._lock:
            by_task = self._by_task[record.is_failure]
            by_task[task_id] = records = by_task.pop(task_id, [])
            records.append((next(self._order), record))
            del records[: -self._keep]
            self._ended.pop(task_id, None)

    def records(self) -> list[tuple[Hashable, RunRecord]]:
        """The oldest first."""
        with self._lock:
            every = [(*e, id) for by in self._by_task for id, each in by.items() for e in each]
        return [(id, record) for _, record, id in sorted(every, key=lambda each: each[0])]

    def note_end(self, task_id: Hashable) -> None:
        with self._lock:
            if task_id in self._by_task[False] or task_id in self._by_task[True]:
                self._ended[task_id] = None
            if len(self._ended) > KEPT_ENDED_TASKS:
                del self._ended[oldest := next(iter(self._ended))]
                for by_task in self._by_task:
                    by_task.pop(oldest, None)

    def read(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        found = []
        with self._lock:
            for by_task in self._by_task[failed:]:
                ids = itertools.islice(reversed(by_task), limit) if task_id is ALL else [task_id]
                found += [(*each, id) for id in ids for each in by_task.get(id, ())[-limit:]]
        found.sort(key=lambda each: -each[0])
        return [record.as_run(id) for _, record, id in found[:limit]]
