"""What follows from a callback's outcome: a new state, counts and a commit.

The caller holds the task's lock.
"""

import functools
from collections.abc import Callable
from typing import Any

from tasc.errors import TimedOut, WorkerDied
from tasc.tasks.callbacks import Callback
from tasc.tasks.env import TaskEnv
from tasc.tasks.history import RunOutcome, RunRecord
from tasc.tasks.planning import catch_up
from tasc.tasks.results import NOTHING, read_init
from tasc.tasks.state import Retry
from tasc.tasks.task import FROM_CLIENT, Join, Task, TaskRequest

_SCALARS = (str, int, float, bool, bytes, type(None))


def joined(env: TaskEnv, task: Task, join: Join, result: tuple[Any, float | None]) -> None:
    """Take the result of `init`. Raises if it cannot be stored."""
    schedule, settings, is_new = env.schedule_of(task), env.settings, task.state.due is None
    task.state.joined(
        schedule, schedule.now(), result, join.args, join.detached, settings.immediate
    )
    has_own_interval = result[1] is not None
    if (rule := task.state.rule) is not None:
        task.state.keep_within(rule, schedule.now() if is_new and not has_own_interval else None)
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
    result = read_init(init(None, task.id, join.args, task.state.value, None), None)
    if not is_running or result[0] is NOTHING:
        return result
    # The run in progress would overwrite new args, and send the joiner a message made without them.
    return (NOTHING, None) if _are_same_scalars(join.args, task.state.value) else None


def refused(env: TaskEnv, task: Task, request: TaskRequest, error: BaseException) -> None:
    """Fail one request, and leave the task as it was."""
    task.remove_request(request)
    if isinstance(request, Join):
        env.stats.failed("init_failed", task.stats, "init", error)
        if request.ticket.startswith(FROM_CLIENT):  # It has no subscription to hear of this.
            record_failure(env, task, None, error)
        env.backend.commit(task, "joined", error, request)
    else:
        env.backend.commit(task, "moved", None, request)


def ran(env: TaskEnv, task: Task, call: Callback, result: tuple[Any, Any, float | None]) -> None:
    """Take the result of `run`. Raises if it cannot be stored."""
    message, value, interval = result
    now, request = env.now(), call.request
    started: float = call.started  # type: ignore[assignment]
    state, at = task.state, env.wall_time()
    if state.interval is None or state.interval >= env.recorded_from:
        took, node = now - started, env.executor.env.node
        env.backend.record(
            task, RunRecord(call.wall_due(), at - took, took, call.attempt, node, "ok")
        )
    if env.has_plain_delay and interval is None and value is not NOTHING and state.rule is None:
        state.ran(message, value, now + state.interval, at)  # type: ignore[operator]
    else:
        state.ran(message, value, None, at)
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


def starting(env: TaskEnv, task: Task, call: Callback) -> None:
    """Have the store note the run, and then start it."""
    run = Retry(call.wall_due(), call.attempt, call.was_due)
    task.state.begin(run, env.executor.env.node, env.wall_time())
    task.remove_request(request := call.take_request())
    env.backend.commit_start(task, request, functools.partial(env.executor.submit, call))


def record_failure(env: TaskEnv, task: Task, call: Callback | None, error: BaseException) -> None:
    at, node = env.wall_time(), env.executor.env.node
    outcome: RunOutcome = "timed_out" if isinstance(error, TimedOut) else "crashed"
    due, attempt = (at, 1) if call is None else (call.wall_due(), call.attempt)
    took = None if call is None or call.started is None else env.now() - call.started
    started = None if took is None else at - took
    env.backend.record(task, RunRecord(due, started, took, attempt, node, outcome, error))


def crashed(env: TaskEnv, task: Task, call: Callback, may_retry: bool) -> bool:
    """Plan what follows a failed or refused run. Says whether that is another try of it."""
    now, started = env.now(), call.started
    if started is not None:
        env.stats.timed(task.stats, started - call.start_at, now - started, 0)
    has_retries = call.attempt - task.state.lost <= env.settings.retries
    if retries := may_retry and started is not None and has_retries:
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


def taken_over(env: TaskEnv, task: Task) -> None:
    """Go on from a stored state."""
    state, new = task.state, env.wanted_rule_of(task)
    if state.wanted is not state.rule and new.own == env.rule_of(task).own:
        state.want(state.wanted, env.wall_time(), new.terms.interval)  # The scheduler has changed.
    task.draw_jitter(env.settings.jitter)
    if state.started is not None and (run := state.retry) is not None:
        node, started = state.started
        error = WorkerDied(f"node {node} died or was cut off during the run")
        env.backend.record(
            task, RunRecord(run.due, started, None, run.attempt, node, "lost", error)
        )
        env.stats.warn("run_lost", task.id, node=node, attempt=run.attempt)
        state.lose_run()
        env.backend.commit(task, "moved", None, None)


def _move_on(env: TaskEnv, task: Task, call: Callback, interval: float | None, now: float) -> None:
    schedule, state = env.schedule_of(task), task.state
    if schedule.on_wall_clock:
        now = schedule.now()
    state.move_on(schedule, now, call.was_due, interval)
    if state.rule is not None:
        state.keep_within(state.rule)
    if env.settings.jitter:
        task.on_new_due_time(env.settings.jitter)
    is_overdue = state.due + task.jitter < now  # type: ignore[operator]
    if is_overdue and schedule.can_miss and interval is None and state.wanted is state.rule:
        catch_up(env, task, now, overran=True)


def _are_same_scalars(args: Any, stored: Any) -> bool:
    """Other values are not compared, since their `__eq__` is the user's code."""
    if type(args) is not type(stored):
        return False
    values = (*args.values(), *stored.values()) if type(args) is dict else (*args, *stored)
    return all(type(each) in _SCALARS for each in values) and bool(args == stored)
