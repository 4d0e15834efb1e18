"""Frozen pictures of tasks and schedulers."""

from __future__ import annotations

import heapq
import traceback
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from supervisors import Node
from supervisors.lowlevel import summary
from tasc.settings.durations import format_duration
from tasc.tasks.stats import BOUNDS, Histogram

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler
    from tasc.tasks.task import Task

_TROUBLE = {"evicted": 0, "stuck": 0, "unreadable": 0, "restarting": 1, "paused": 3}


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskInfo:
    """One task at one moment. The counts are this node's."""

    scheduler: str
    task_id: Hashable
    status: str
    state: Any
    interval: int | None
    """In milliseconds, or `None` with `cron`."""
    next_due: datetime | None
    owner: str | None
    nodes: tuple[str, ...]
    """The priority list: the owner, and then those that would take over."""
    subscribers: int
    detached: bool
    last_error: BaseException | None
    runs: int
    crashes: int
    timeouts: int
    abandoned: int

    @property
    def traceback(self) -> str | None:
        """The last error with its traceback, as Python prints it."""
        error = self.last_error
        return None if error is None else "".join(traceback.format_exception(error))


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """Times in seconds. A bucket is an upper bound, and how many were at most that long."""

    count: int
    total: float
    longest: float
    buckets: tuple[tuple[float, int], ...]

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """One scheduler on this node, since it started."""

    count: int
    """Live tasks."""
    message_queue_len: int
    """Callbacks that wait for `max_concurrency`, and messages that wait for the scheduler."""
    running: int
    abandoned: int
    runs: int
    """Runs that returned."""
    crashes: int
    """Timeouts included."""
    timeouts: int
    evictions: int
    dropped: int
    skipped: int
    """Due times that `misfire` passed over."""
    lateness: Timing
    run_time: Timing


def describe_task(task: Task) -> TaskInfo:
    scheduler = task.scheduler
    with task.lock:
        nodes, due = scheduler.backend.priority_list(task), task.next_due()
        return TaskInfo(
            scheduler=scheduler.name,
            task_id=task.id,
            status=task.status,
            state=task.state,
            interval=None if task.interval is None else round(task.interval * 1000),
            next_due=None if due is None else scheduler.timetable.to_datetime(due),
            owner=nodes[0] if nodes else None,
            nodes=nodes,
            subscribers=scheduler.count_subscribers(task),
            detached=task.detached,
            last_error=task.last_error,
            runs=task.runs,
            crashes=task.crashes,
            timeouts=task.timeouts,
            abandoned=task.abandoned,
        )


def measure(scheduler: Scheduler) -> Metrics:
    stats, executor, supervisor = scheduler.stats, scheduler.executor, scheduler.supervisor
    stats.tally()
    return Metrics(
        count=len(scheduler.tasks),
        message_queue_len=len(executor.backlog) + (supervisor.cell.qsize() if supervisor else 0),
        running=len(executor.running),
        abandoned=len(executor.abandoned),
        runs=stats.runs,
        crashes=stats.crashes,
        timeouts=stats.timeouts,
        evictions=stats.evictions,
        dropped=stats.drops,
        skipped=stats.skips,
        lateness=_timing(stats.lateness),
        run_time=_timing(stats.run_time),
    )


def troubled_first(tasks: list[Task], limit: int | None) -> tuple[list[Task], Counter[str]]:
    """At most `limit` tasks, and how many of them all have each status."""
    statuses = [task.status for task in tasks]
    if limit is not None and len(tasks) > limit:
        ranks = [
            _TROUBLE.get(status, 4 if task.last_error is None else 2)
            for task, status in zip(tasks, statuses, strict=True)
        ]
        chosen = heapq.nsmallest(limit, range(len(tasks)), key=ranks.__getitem__)
        tasks = [tasks[index] for index in chosen]
    return tasks, Counter(statuses)


def draw_tasks(
    scheduler: Scheduler, limit: int | None
) -> tuple[tuple[Node, ...], tuple[tuple[str, int], ...]]:
    tasks, counts = troubled_first(scheduler.listed(), limit)
    return tuple(map(draw_task, tasks)), tuple(counts.most_common())


def draw_task(task: Task) -> Node:
    status, actor, due, error = task.status, task.actor, task.next_due(), task.last_error
    detail = ""
    if due is not None and status not in ("running", "lingering"):
        left = due - task.scheduler.clock.time()
        detail = (
            f"next in {format_duration(round(left, 1 if left < 60 else 0))}"
            if left >= 0.05
            else "due"
        )
    return Node(
        id=task.id,
        kind="task",
        status=status,
        restarts=task.crashes - (status == "evicted" and task.crashes > 0),
        mailbox=len(task.requests) + (0 if actor is None else actor.cell.qsize()),
        last_error=None if error is None else summary(error),
        detail=detail,
    )


def _timing(tally: Histogram) -> Timing:
    so_far, buckets = 0, []
    for bound, count in zip((*BOUNDS, float("inf")), tally.buckets, strict=True):
        so_far += count
        buckets.append((bound, so_far))
    return Timing(count=so_far, total=tally.total, longest=tally.longest, buckets=tuple(buckets))
