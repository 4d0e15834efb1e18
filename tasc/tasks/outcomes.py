"""What follows from a callback's outcome: a new state, counts and a commit.

The caller holds the task's lock.
"""

from collections.abc import Callable
from typing import Any

from tasc.tasks.callbacks import Callback
from tasc.tasks.env import TaskEnv
from tasc.tasks.results import NOTHING, read_init
from tasc.tasks.state import Retry
from tasc.tasks.task import Join, Task, TaskRequest

_SCALARS = (str, int, float, bool, bytes, type(None))


def joined(env: TaskEnv, task: Task, join: Join, result: tuple[Any, float | None]) -> None:
    """Take the result of `init`. Raises if it cannot be stored."""
    schedule, settings, is_new = env.schedule_of(task), env.settings, task.state.due is None
    task.state.joined(
        schedule, schedule.now(), result, join.args, join.detached, settings.immediate
    )
    has_own_interval = result[1] is not None
    if (is_new and not settings.immediate) or (not is_new and has_own_interval):
        task.on_new_due_time(settings.jitter)
    if is_new:
        env.stats.note("task_started", task.id)
    task.remove_request(join)
    env.backend.commit(task, "joined", None, join)


def builtin_result(
    init: Callable[..., Any], task: Task, join: Join, is_running: bool
) -> tuple[Any, float | None] | None:
    """What one of `BUILTIN_INITS` makes of a join. `None` if the join must wait for a worker."""
    if type(join.args) not in (tuple, list, dict):
        return None
    result = read_init(init(None, task.id, join.args, task.state.value, None))
    if not is_running or result[0] is NOTHING:
        return result
    # The run in progress would overwrite new args, and send the joiner a message made without them.
    return (NOTHING, None) if _are_same_scalars(join.args, task.state.value) else None


def refused(env: TaskEnv, task: Task, request: TaskRequest, error: BaseException) -> None:
    """Fail one request, and leave the task as it was."""
    task.remove_request(request)
    if isinstance(request, Join):
        env.stats.failed("init_failed", task.stats, "init", error)
        env.backend.commit(task, "joined", error, request)
    else:
        env.backend.commit(task, "moved", None, request)


def ran(env: TaskEnv, task: Task, call: Callback, result: tuple[Any, Any, float | None]) -> None:
    """Take the result of `run`. Raises if it cannot be stored."""
    message, value, interval = result
    now, request = env.now(), call.request
    started: float = call.started  # type: ignore[assignment]
    if env.has_plain_delay and interval is None and value is not NOTHING:
        task.state.ran(message, value, now + task.state.interval)  # type: ignore[operator]
    else:
        task.state.ran(message, value)
        if value is not NOTHING:
            _move_on(env, task, call, interval, now)
    # Counted before the message goes out, since a subscriber may read the counts at once.
    env.stats.timed(task.stats, started - call.start_at, now - started, 1)
    if request is not None:
        task.remove_request(request)
    try:
        env.backend.commit(task, "stopped" if value is NOTHING else "ran", message, request)
    except BaseException:
        env.stats.take_back_run(task.stats)
        raise


def crashed(env: TaskEnv, task: Task, call: Callback) -> bool:
    """Plan what follows a failed or refused run. Says whether that is another try of it."""
    now, started = env.now(), call.started
    if started is not None:
        env.stats.timed(task.stats, started - call.start_at, now - started, 0)
    if retries := started is not None and call.attempt <= env.settings.retries:
        task.state.try_again(Retry(call.wall_due(), call.attempt + 1, call.was_due))
    else:
        _move_on(env, task, call, None, now)
    task.remove_request(call.request)
    env.backend.commit(task, "moved", None, call.request)
    return retries


def crashed_at_stop(env: TaskEnv, task: Task, error: BaseException) -> None:
    """Report a crash that the supervisor, which is stopping, will decide nothing about."""
    env.stats.crashed(task.stats, error, 0, None)
    if task.owner_token is not None:
        env.backend.commit(task, "crashed", error, None)


def taken_over(env: TaskEnv, task: Task, schedule_has_changed: bool) -> None:
    """Go on from a stored state."""
    if schedule_has_changed:
        schedule = env.schedule_of(task)
        task.state.change_schedule(schedule, schedule.now(), env.settings.interval)
        env.backend.commit(task, "moved", None, None)
    task.on_new_due_time(env.settings.jitter)


def catch_up(env: TaskEnv, task: Task, now: float, overran: bool = False) -> None:
    """Skip the due times that `misfire` says to, and report them."""
    schedule, due = env.schedule_of(task), task.state.due
    assert due is not None
    if skipped := task.state.catch_up(schedule, now - task.jitter, overran):
        env.stats.skipped(task.id, skipped, schedule.to_datetime(schedule.to_wall(due)))


def _move_on(env: TaskEnv, task: Task, call: Callback, interval: float | None, now: float) -> None:
    schedule, state = env.schedule_of(task), task.state
    if schedule.on_wall_clock:
        now = schedule.now()
    state.move_on(schedule, now, call.was_due, interval)
    if env.settings.jitter:
        task.on_new_due_time(env.settings.jitter)
    if schedule.can_miss and interval is None and state.due + task.jitter < now:  # type: ignore[operator]
        catch_up(env, task, now, overran=True)


def _are_same_scalars(args: Any, stored: Any) -> bool:
    """Other values are not compared, since their `__eq__` is the user's code."""
    if type(args) is not type(stored):
        return False
    values = (*args.values(), *stored.values()) if type(args) is dict else (*args, *stored)
    return all(type(each) in _SCALARS for each in values) and bool(args == stored)
