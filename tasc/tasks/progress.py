"""What the outcome of a callback does to a task's record. The caller holds the task's lock."""

from __future__ import annotations

import random

from tasc.tasks.callbacks import Callback
from tasc.tasks.results import NOTHING, read_init, read_run
from tasc.tasks.task import LONG_AGO, Join, Request, Retry, Task

_random = random.SystemRandom()  # Neither reads nor disturbs the application's seed.


def joined(task: Task, call: Callback) -> None:
    """Take the result of `init`. Raises if it is bad or cannot be stored."""
    state, interval = read_init(call.value)
    scheduler, join = task.scheduler, call.request
    assert isinstance(join, Join)
    timetable, is_new = scheduler.timetable, task.due is None
    if state is not NOTHING:
        task.state = state
    if interval is not None and not timetable.on_wall_clock:
        task.interval = interval
    if is_new and scheduler.settings.immediate:
        task.due = timetable.now()
    elif interval is not None:
        _set_due(task, timetable.now() + interval)
    elif is_new:
        _set_due(task, timetable.first(timetable.now(), task.interval))
    if is_new or join.detached:
        task.args = join.args
    task.detached |= join.detached
    if is_new:
        scheduler.stats.note("task_started", task)
    _answered(task, join)
    scheduler.backend.commit(task, "joined", None, join)


def refused(task: Task, request: Request, error: BaseException) -> None:
    """Fail one request, and leave the task as it was."""
    _answered(task, request)
    if isinstance(request, Join):
        task.scheduler.stats.failed("init_failed", task, "init", error)
        task.scheduler.backend.commit(task, "joined", error, request)
    else:
        task.scheduler.backend.commit(task, "moved", None, request)


def ran(task: Task, call: Callback) -> None:
    """Take the result of `run`. Raises if it is bad or cannot be stored."""
    message, state, interval = read_run(call.value)
    scheduler = task.scheduler
    now = scheduler.now()
    if message is not NOTHING:
        task.seq += 1
        task.message = message
    if state is not NOTHING:
        task.state = state
        if interval is None and scheduler.timetable.is_plain:  # `_move_on`, for the usual case.
            task.number += 1
            task.due, task.retry = now + task.interval, None  # type: ignore[operator]
        else:
            _move_on(task, call, interval)
    # Counted before the message goes out, since a subscriber may look at once.
    stats = scheduler.stats
    stats.time_run(call.started - call.wake, now - call.started)
    stats.runs += 1
    task.runs += 1
    if call.request is not None:
        _answered(task, call.request)
    try:
        scheduler.backend.commit(
            task, "stopped" if state is NOTHING else "ran", message, call.request
        )
    except BaseException:
        stats.runs -= 1
        task.runs -= 1
        raise


def crashed(task: Task, call: Callback, may_retry: bool) -> bool:
    """Plan what follows a failed run. Says whether that is another try of it."""
    scheduler = task.scheduler
    retries = may_retry and call.attempt <= scheduler.settings.retries
    if may_retry:
        took = scheduler.clock.monotonic() - call.started
        scheduler.stats.time_run(call.started - call.wake, took)
    if retries:
        task.retry = Retry(call.due_on_the_wall(), call.attempt + 1, call.was_due)
    else:
        _move_on(task, call, None)
    if call.request is not None:
        _answered(task, call.request)
    scheduler.backend.commit(task, "moved", None, call.request)
    return retries


def crashed_at_stop(task: Task, error: BaseException) -> None:
    """Report a crash that a stopping supervisor will not judge."""
    task.scheduler.stats.crashed(task, error, 0, None)
    if task.owner_token is not None:
        task.scheduler.backend.commit(task, "crashed", error, None)


def taken_over(task: Task, schedule_has_changed: bool) -> None:
    """Go on from stored progress."""
    scheduler = task.scheduler
    assert task.due is not None
    if schedule_has_changed:
        task.interval, task.retry = scheduler.settings.interval, None
        task.number += 1
        task.due = scheduler.timetable.first(scheduler.timetable.now(), task.interval)
        scheduler.backend.commit(task, "moved", None, None)
    _set_due(task, task.due)


def catch_up(task: Task, due: float, now: float, overran: bool = False) -> float:
    """Apply `misfire` to the due times that have passed, and return the one to go on with."""
    timetable = task.scheduler.timetable
    chosen, skipped = timetable.catch_up(due, now - task.jitter, task.interval, overran)
    if skipped:
        task.due = chosen
        task.number += skipped  # One may have been cut short, and its key must not be reused.
        first = timetable.to_datetime(timetable.to_wall(due))
        task.scheduler.stats.skipped(task, skipped, first)
    return chosen


def _move_on(task: Task, call: Callback, interval: float | None) -> None:
    scheduler = task.scheduler
    timetable = scheduler.timetable
    now = timetable.now()
    task.number += 1
    task.retry = None
    if interval is not None and not timetable.on_wall_clock:
        task.interval = interval
    if interval is not None and (timetable.on_wall_clock or not call.was_due):
        due = now + interval
    else:
        before = call.due if call.attempt == 1 and call.was_due else task.due
        due = timetable.after_run(
            now if before is None else before, now, task.interval, call.was_due
        )
    task.due = due
    if scheduler.settings.jitter:
        _set_due(task, due)
    if timetable.can_miss and interval is None and due + task.jitter < now:
        catch_up(task, due, now, overran=True)


def _set_due(task: Task, due: float) -> None:
    task.due, task.not_before = due, LONG_AGO
    if jitter := task.scheduler.settings.jitter:
        task.jitter = _random.uniform(0, jitter)


def _answered(task: Task, request: Request) -> None:
    """Comes before the commit, or a poke from a subscriber's `tell` would serve it again."""
    if task.requests and task.requests[0] is request:
        del task.requests[0]
