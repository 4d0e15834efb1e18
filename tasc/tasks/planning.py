"""Moving a task's due time between runs: for a new rule, a corrected clock, or missed times.

The caller holds the task's lock. Each change is committed with the records of what it skips.
"""

from tasc.schedules.schedule import GRACE_SECONDS, Schedule
from tasc.tasks.env import TaskEnv
from tasc.tasks.history import RunRecord
from tasc.tasks.state import MAX_STEP_BACK
from tasc.tasks.task import Task

CLOCK_WENT_BACK = "the clock was far ahead, and has been corrected; the task goes on from now"


def change_rule(env: TaskEnv, task: Task) -> None:
    state = task.state
    for rule, wanted_since in state.waiting_rules():
        assert state.due is not None
        # No earlier than the last due time, which the new rule may have too.
        since = min(max(wanted_since, state.planned_after), env.wall_time())
        old = env.schedule_of(task)
        if old.can_miss and state.due <= (then := old.from_wall(since)):
            catch_up(env, task, then + task.jitter)  # Up to `then` itself, whatever the jitter.
        state.change_rule(rule, env.rules.default, since)
    task.draw_jitter(env.settings.jitter)
    env.stats.note("task_rescheduled", task.id)
    env.backend.commit(task, "moved", None, None)


def follow_corrected_clock(env: TaskEnv, task: Task, now: float) -> None:
    if task.state.planned_after - now > MAX_STEP_BACK:
        task.state.plan_afresh(env.rule_of(task), now)
        env.stats.warn("clock_went_back", task.id, remark=CLOCK_WENT_BACK)
        env.backend.commit(task, "moved", None, None)


def catch_up(env: TaskEnv, task: Task, now: float, overran: bool = False) -> bool:
    """Skip the due times that `misfire` says to, and report them. Says whether there were any."""
    rule, state, due = env.rule_of(task), task.state, task.state.due
    assert due is not None
    schedule, now = rule.schedule, now - task.jitter
    if state.rule is not None and now > rule.end:
        if due > rule.end:
            return False
        # Its last due time is not skipped for being late, unless `end` itself is long past.
        now, overran = rule.end, overran or now - rule.end > GRACE_SECONDS
    if not (skipped := state.catch_up(schedule, now, overran)):
        return False
    env.stats.skipped(task.id, skipped, schedule.to_datetime(schedule.to_wall(due)))
    if env.settings.kept_runs and (state.interval is None or state.interval >= env.recorded_from):
        _record_skipped(env, task, schedule, due, min(skipped, env.settings.kept_runs))
    return True


def _record_skipped(env: TaskEnv, task: Task, schedule: Schedule, first: float, count: int) -> None:
    state, node = task.state, env.executor.env.node
    assert state.due is not None
    just_before = state.due - min(state.interval or 1, 1) / 2
    for due in schedule.last_times(first, max(first, just_before), state.interval, count):
        env.backend.record(task, RunRecord(schedule.to_wall(due), None, None, 0, node, "skipped"))
