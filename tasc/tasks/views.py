"""Frozen snapshots of tasks and schedulers."""

import copy
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from supervisors import Node
from supervisors.lowlevel import format_traceback
from tasc.errors import StoreError, error_summary
from tasc.execution.call import fairly
from tasc.options import format_duration
from tasc.schedules import Rule
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import BOUNDS, Histogram
from tasc.tasks.task import Task

STATUSES = (
    *("starting", "idle", "waiting", "running", "restarting", "paused", "lingering", "stuck"),
    *("standby", "remote", "dormant", "unreadable", "evicted", "expired", "stopped"),
)
BROKEN = ("evicted", "stuck", "unreadable")
TROUBLES = (*BROKEN, "failing", "overdue")
OVERDUE_SECONDS = 60.0
MAX_UNLOADED = 1000
"""How many of a scheduler's tasks are read from the store for one look at it."""
LAST_RANK = 4
_RANKS = {
    **dict.fromkeys(BROKEN, 0),
    **dict.fromkeys(("restarting", "failing", "overdue", "dormant"), 1),
    "paused": 3,
}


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
    schedule: str = ""
    """In words."""
    last_success: datetime | None = None
    """When its last run returned, on any node."""

    @property
    def traceback(self) -> str | None:
        """The last error with its traceback, as Python prints it."""
        error = self.last_error
        return None if error is None else format_traceback(error)


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """Times in seconds. A bucket is an upper bound, and how many were at most that long."""

    count: int
    total: float
    longest: float
    buckets: tuple[tuple[float, int], ...]

    @property
    def mean(self) -> float:
        """The mean time, or 0 if there is none."""
        return self.total / self.count if self.count else 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """One scheduler on this node, since it started."""

    count: int
    """Live tasks."""
    message_queue_len: int
    """Callbacks that wait for `max_concurrency` or `rate`, and the scheduler's messages."""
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
    messages: int
    """Those of `tell` and `ask` that were handled. They count among `runs` too."""
    dead_letters: int
    lateness: Timing
    run_time: Timing


def status_of(task: Task) -> str:
    scheduler, actor = task.scheduler, task.actor
    if task.is_unloaded:  # Since the caller found it.
        return "paused" if task.state.paused else "remote"
    if task.end_reason is not None:
        return "evicted" if task.is_evicted else "stopped"
    if task.state.paused:
        return "paused"
    if task.owner_token is None:
        return scheduler.backend.status_when_not_owned(task)
    if actor is not None and (status := actor.run_status) is not None:
        return status
    if not scheduler.is_local and scheduler.backend.is_cut_off(task):
        return "standby"
    if scheduler.refusal(task):
        return "stuck"
    if task.state.due is None:
        return "starting"
    return "restarting" if actor is None and task.stats.crashes else "idle"


def describe_task(task: Task) -> TaskInfo:
    scheduler, state, stats = task.scheduler, task.state, task.stats
    with task.lock:
        nodes, due = scheduler.backend.priority_list(task), _next_due(task)
        rule, succeeded_at = scheduler.wanted_rule_of(task), state.succeeded_at
        return TaskInfo(
            scheduler=scheduler.name,
            task_id=task.id,
            status=status_of(task),
            state=state.value,
            interval=state.interval_ms,
            next_due=None if due is None else rule.schedule.to_datetime(due),
            schedule=_in_words(rule, state.interval if state.rule is state.wanted else None),
            last_success=None if succeeded_at is None else rule.schedule.to_datetime(succeeded_at),
            owner=nodes[0] if nodes else None,
            nodes=nodes,
            subscribers=sum(each.is_open for each in task.subscribers.all()),
            detached=state.detached,
            last_error=stats.last_error,
            runs=stats.runs,
            crashes=stats.crashes,
            timeouts=stats.timeouts,
            abandoned=scheduler.abandoned_calls(task),
        )


def _in_words(rule: Rule, interval: float | None) -> str:
    """`interval` may be one that the task chose."""
    return (rule.terms if interval is None else rule.terms._replace(interval=interval)).in_words()


def measure(scheduler: Scheduler) -> Metrics:
    stats, executor, supervisor = scheduler.stats, scheduler.executor, scheduler.supervisor
    stats.update_histograms()
    unread = supervisor.cell.qsize() if supervisor else 0
    return Metrics(
        count=len(scheduler.table.live),
        message_queue_len=len(executor.backlog) + len(scheduler.starter) + unread,
        running=len(executor.running),
        abandoned=len(executor.abandoned),
        runs=stats.runs,
        crashes=stats.crashes,
        timeouts=stats.timeouts,
        evictions=stats.evictions,
        dropped=stats.drops,
        skipped=stats.skips,
        messages=stats.messages,
        dead_letters=stats.dead_letters,
        lateness=_timing(stats.lateness),
        run_time=_timing(stats.run_time),
    )


def trouble_by(status: str, is_failing: bool, due: float | None, now: float) -> str | None:
    """One of `TROUBLES`, if any. A task that is running has no `due`."""
    if status in BROKEN:
        return status
    if status in ("paused", "lingering", "expired"):
        return None
    if is_failing:
        return "failing"
    return "overdue" if due is not None and due < now - OVERDUE_SECONDS else None


def trouble_of(task: Task, status: str, now: float) -> str | None:
    is_running = status == "running" or task.state.started is not None
    due = None if is_running else _next_due(task)
    return trouble_by(status, task.scheduler.backend.is_failing(task), due, now)


def rank_of(status_or_trouble: str, last_error: object) -> int:
    """The lower, the sooner a person should see the task."""
    return _RANKS.get(status_or_trouble, LAST_RANK if last_error is None else 2)


def loaded_tasks(scheduler: Scheduler) -> list[Task]:
    """The live ones and the last evicted. It does not read the store."""
    table = scheduler.table
    # The evicted are read on both sides, since a task may move either way in between.
    evicted, live = table.evicted.copy(), table.live.copy()
    evicted |= table.evicted.copy()
    return [*live.values(), *(task for id, task in evicted.items() if id not in live)]


class Survey:
    """A scheduler's loaded tasks, and up to `most` of the others, the troubled ones first.

    If the store fails it has only the former, and `problem` says why.
    """

    def __init__(self, scheduler: Scheduler, most: int) -> None:
        self._backend = scheduler.backend
        self.loaded = loaded_tasks(scheduler)
        self.unloaded: list[Task] = []
        self.problem: str | None = None
        self.is_whole = True
        if not scheduler.is_local:
            try:
                self._read(most)
            except StoreError as error:
                self.problem = str(error)

    def _read(self, most: int) -> None:
        # Of an evicted task that is stored, the row knows better what has become of it.
        evicted = [task.id for task in self.loaded if task.is_evicted]
        stored = {task.id for task in self._backend.elsewhere_among(evicted)}
        loaded = [task for task in self.loaded if task.id not in stored]
        self.unloaded = self._backend.some_elsewhere(loaded, most)
        self.loaded, self.is_whole = loaded, len(self.unloaded) < most

    def count_unloaded(self) -> Counter[str]:
        """By status, with those that it has not read."""
        if not self.is_whole:
            try:
                return self._backend.count_elsewhere(self.loaded)
            except StoreError as error:
                self.problem = str(error)
        return Counter(map(status_of, self.unloaded))


def task_nodes(
    scheduler: Scheduler, limit: int | None
) -> tuple[tuple[Node, ...], tuple[tuple[str, int], ...]]:
    """At most `limit` tasks, the troubled ones first, and how many of all have each status."""
    survey = Survey(scheduler, MAX_UNLOADED if limit is None else limit)
    counts, ranks, now = survey.count_unloaded(), [], scheduler.wall_time()
    for task in fairly(survey.loaded):
        status = status_of(task)
        counts[status] += 1
        ranks.append(rank_of(status, task.stats.last_error))
    for task in survey.unloaded:  # The error of one that is failing is only in its history.
        status = status_of(task)
        ranks.append(rank_of(trouble_of(task, status, now) or status, task.stats.last_error))
    tasks = survey.loaded + survey.unloaded
    if limit is not None and len(tasks) > limit:
        chosen = heapq.nsmallest(limit, fairly(range(len(tasks))), key=ranks.__getitem__)
        tasks = [tasks[index] for index in chosen]
    return tuple(task_node(task) for task in tasks), tuple(counts.most_common())


def task_node(task: Task) -> Node:
    status, due = status_of(task), _next_due(task)
    actor, stats = task.actor, task.stats
    detail = ""
    if due is not None and status not in ("running", "lingering"):
        detail = how_soon(due - task.scheduler.wall_time())
    return Node(
        id=task.id,
        kind="task",
        status=status,
        restarts=stats.crashes - (status == "evicted" and stats.crashes > 0),
        mailbox=len(task.requests)
        + len(task.mailbox)
        + (0 if actor is None else actor.cell.qsize()),
        last_error=None if (error := stats.last_error) is None else error_summary(error),
        detail=detail,
    )


def how_soon(seconds: float) -> str:
    rounded = round(seconds, 1 if seconds < 60 else 0)
    return f"next in {format_duration(rounded)}" if seconds >= 0.05 else "due"


def _next_due(task: Task) -> float | None:
    """The wall time of the next run, jitter and backoff included."""
    scheduler, state = task.scheduler, task.state
    due, retry = state.due, state.retry
    if due is None or task.end_reason is not None or not state.may_run:
        return None
    backoff_ends = task.backoff_ends - scheduler.now() + scheduler.wall_time()
    if retry is not None:
        return max(backoff_ends, retry.due)
    rule = scheduler.rule_of(task)
    if state.wanted is not state.rule:  # Its actor has yet to see to it.
        preview = copy.copy(state)
        preview.change_rule(preview.wanted, scheduler.rules.default, scheduler.wall_time())
        rule = scheduler.wanted_rule_of(task)
        state = preview
        due = math.inf if preview.due is None else preview.due
    if state.owed:
        return max(backoff_ends, state.owed[0])
    if due == math.inf or (state.rule is not None and due > rule.end):
        return None
    return max(rule.schedule.to_wall(due + task.jitter), backoff_ends)


def _timing(times: Histogram) -> Timing:
    so_far = list(itertools.accumulate(times.buckets))
    buckets = tuple(zip((*BOUNDS, math.inf), so_far, strict=True))
    return Timing(count=so_far[-1], total=times.total, longest=times.longest, buckets=buckets)
