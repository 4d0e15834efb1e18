"""The calls that are made on behalf of a task, and what follows from their outcomes."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal, Protocol

from supervisors.lowlevel import Reason, safe_repr
from tasc.errors import BadResult, RemoteError, TimedOut, WorkerDied
from tasc.execution.call import UNFINISHED, Call, CallInfo, running_call
from tasc.execution.isolation import Processes, ThreadHost
from tasc.schedules import GRACE_SECONDS, Schedule
from tasc.tasks.behaviour import NOTHING, TascBehaviour, read_init, read_run
from tasc.tasks.checkpoint import Checkpoint
from tasc.tasks.stats import RunOutcome, RunRecord
from tasc.tasks.task import FROM_CLIENT, MAX_STEP_BACK, Join, Retry, Task, TaskRequest, TaskRunner

if TYPE_CHECKING:
    from tasc.tasks.scheduler import TaskEnv

# A behaviour's instance: making it where its isolation says, and closing it.

_resident = threading.local()


class Host(Protocol):
    is_alive: bool

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def close(self) -> None: ...


class Hosted(TascBehaviour):
    """Stands for an instance that lives on a thread or in a process of its own."""

    def __init__(self, isolation: str) -> None:
        self._host: Host
        if isolation == "process":
            from tasc.execution.process import ProcessHost

            self._host = ProcessHost()
        else:
            self._host = ThreadHost()

    @property
    def is_alive(self) -> bool:
        return self._host.is_alive

    def build(self, factory: Callable[[], Any]) -> Hosted:
        self._host.invoke(_move_in, factory)
        return self

    def setup(self, task_id: Hashable) -> None:
        self._host.invoke(_call_resident, "setup", task_id)

    def init(self, task_id: Hashable, args: Any, state: Any, interval: int | None) -> Any:
        return self._host.invoke(_call_resident, "init", task_id, args, state, interval)

    def run(self, task_id: Hashable, state: Any) -> Any:
        return self._host.invoke(_call_resident, "run", task_id, state)

    def terminate(self, task_id: Hashable, state: Any, reason: Reason) -> None:
        try:
            if self._host.is_alive:
                if isinstance(reason, BaseException) and not isinstance(self._host, ThreadHost):
                    reason = _portable(reason)
                self._host.invoke(_call_resident, "terminate", task_id, state, reason)
        finally:
            self.close()

    def close(self) -> None:
        self._host.close()


class Pooled(TascBehaviour):
    """Stands for instances in shared processes. Each lasts one call, so a kill costs no other."""

    def __init__(self, processes: Processes, factory: Callable[[], Any]) -> None:
        self._processes, self._factory = processes, factory

    def init(self, task_id: Hashable, args: Any, state: Any, interval: int | None) -> Any:
        arguments = args, state, interval
        return self._processes.invoke(_call_new_instance, self._factory, task_id, "init", arguments)

    def run(self, task_id: Hashable, state: Any) -> Any:
        return self._processes.invoke(_call_new_instance, self._factory, task_id, "run", (state,))


def _call_new_instance(
    factory: Callable[[], Any], task_id: Hashable, callback: str, arguments: tuple[Any, ...]
) -> Any:
    from tasc.execution.worker import settled

    instance = checked(settled(factory()))
    settled(instance.setup(task_id))
    state = arguments[0 if callback == "run" else 1]
    try:
        result = settled(getattr(instance, callback)(task_id, *arguments))
        if callback == "run":
            new_state = read_run(result, NOTHING)[1]
        else:
            new_state = read_init(result, NOTHING)[0]
        state = state if new_state is NOTHING else new_state
        return result
    finally:
        reason = sys.exception() or "normal"
        try:
            settled(instance.terminate(task_id, state, reason))
        except Exception:  # The call's own outcome stands, as it does elsewhere.
            running_call.get().logger().exception("terminate_failed")


def checked(instance: object) -> TascBehaviour:
    if not isinstance(instance, TascBehaviour):
        raise BadResult(f"factory returned {safe_repr(instance)}; return a TascBehaviour instance")
    return instance


def overrides(instance: TascBehaviour, callback: str) -> bool:
    return getattr(type(instance), callback) is not getattr(TascBehaviour, callback)


def _move_in(factory: Callable[[], Any]) -> None:
    _resident.instance = checked(factory())


def _call_resident(callback: str, *args: Any) -> Any:
    return getattr(_resident.instance, callback)(*args)


def _portable(error: BaseException) -> BaseException:
    import pickle

    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RemoteError.of(error)
    return error


# The calls that are made on behalf of a task.

Phase = Literal["factory", "setup", "init", "run", "terminate"]


class TaskCall(Call):
    __slots__ = ("_env", "_wall_due", "attempt", "due", "number", "phase", "task")
    _env: TaskEnv
    _wall_due: float | None
    attempt: int
    due: float | None
    """On the schedule's clock. Only a run that starts at its due time has one."""
    number: int
    phase: Phase
    task: Task

    def __str__(self) -> str:
        return f"{self.phase} of task {safe_repr(self.task.id)}"

    @property
    def subject(self) -> Hashable:
        return self.task.id

    @property
    def is_users_code(self) -> bool:
        return self._env.settings.isolation == "pool"

    def info(self) -> CallInfo:
        env, task = self._env, self.task
        key = f"{env.spec.name}:{task.state.epoch:x}:{self.number}"
        return CallInfo(
            env.schedule_of(task).to_datetime(self.wall_due()),
            self.attempt,
            key if self.phase == "run" else f"{key}:{self.phase}",
            env.executor.env.node,
            {"scheduler": env.spec.name, "task_id": task.id},
            env.spec.name,
            self.phase,
        )

    def wall_due(self) -> float:
        if self._wall_due is None:
            schedule, clock = self._env.schedule_of(self.task), self._env.system.clock
            self._wall_due = clock.time() if self.due is None else schedule.to_wall(self.due)
        return self._wall_due


class Callback(TaskCall):
    """A call whose outcome the task's actor waits for. If abandoned, it closes the instance."""

    __slots__ = ("_actor", "_instance", "checkpoint", "reason", "request", "start_at", "was_due")
    reason: Reason
    """Why it was abandoned."""

    def __init__(
        self,
        env: TaskEnv,
        task: Task,
        actor: TaskRunner,
        instance: TascBehaviour | None,
        phase: Phase,
        function: Callable[..., Any] | None,
        args: Any,
        request: TaskRequest | None = None,
        start_at: float = 0.0,
        due: float | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        # What `Call.__init__` does, spelt out since every run comes through here.
        self.executor, self.function, self.args = env.executor, function, args
        self.timeout, self.error = env.settings.timeout, UNFINISHED
        self.started = self.token = self.value = self._watchers = self._wall_due = None
        self.cancelled = self.abandoned = False
        self._env, self._actor, self._instance = env, actor, instance
        self.task, self.phase, self.request = task, phase, request
        self.checkpoint = checkpoint
        """Of the state that it is given, if no store keeps that."""
        self.start_at = start_at
        """When a run should have started, on the monotonic clock."""
        self.due, self.was_due = due, due is not None
        self.number, self.attempt = task.state.number, 1

    def stand_for(self, wall_due: float, attempt: int, was_due: bool) -> None:
        """Make it a triggered run or a retry, which keeps the due time that it was given."""
        self._wall_due, self.attempt, self.was_due = wall_due, attempt, was_due

    @property
    def is_paused(self) -> bool:
        return self.request is None and not self.task.state.may_run

    def put_off(self) -> None:
        """In place of starting it. Its task makes it again when it may run."""
        self._actor.put_off(self)

    def take_request(self) -> TaskRequest | None:
        request, self.request = self.request, None
        return request

    @property
    def leaves_instance_open(self) -> bool:
        return self.phase in ("init", "run") or (self.phase == "setup" and self.error is None)

    def cancel(self, reason: Reason) -> None:
        if not self.abandoned:
            self.reason = reason
        self._env.executor.cancel(self)

    def on_end(self) -> None:
        self._actor.on_outcome(self)
        if self._env.starter.admitted:
            self._env.starter.on_ended(self)

    def on_abandon(self, timeout: BaseException | None) -> None:
        if timeout is None:
            self._env.starter.on_ended(self)
        else:
            self.reason = timeout
            self._env.stats.timed_out(self.task.stats)
            self.on_end()

    def on_late_return(self) -> None:
        is_open = self.leaves_instance_open
        close_instance(self._env, self.task, self._instance, is_open, self.reason, holds_id=False)
        self._env.wake_task(self.task.id)  # It may have been stuck.


class TerminateCall(TaskCall):
    """Nobody waits for it but the next instance under this id."""

    __slots__ = ()
    runs_while_draining = True

    def __init__(
        self, env: TaskEnv, task: Task, function: Callable[..., Any], args: Any, timeout: float
    ) -> None:
        super().__init__(env.executor, function, args, timeout)
        self._env, self.task, self.phase = env, task, "terminate"
        self.number, self.attempt, self.due, self._wall_due = task.state.number, 1, None, None

    @property
    def subject(self) -> Hashable:
        return self  # A hung `terminate` does not make the task stuck.

    def on_end(self) -> None:
        self._report(self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self._report(timeout)

    def _report(self, error: BaseException | None) -> None:
        if error is not None:
            self._env.stats.failed("terminate_failed", self.task.stats, "terminate", error)
        self._env.held_ids.release(self.task.id, self)


def close_instance(
    env: TaskEnv,
    task: Task,
    instance: TascBehaviour | None,
    is_open: bool,
    reason: Reason,
    holds_id: bool = True,
) -> None:
    """Call `terminate` if the instance was set up, and end its thread or process."""
    if instance is not None and is_open and overrides(instance, "terminate"):
        args = (task.id, task.state.value, reason)
        call = TerminateCall(env, task, instance.terminate, args, env.settings.timeout)
    elif isinstance(instance, Hosted):
        call = TerminateCall(env, task, instance.close, (), math.inf)
    else:
        return
    if holds_id:
        env.held_ids.hold(task.id, call)
    env.executor.submit(call)


# Moving a task's due time between runs: for a new rule, a corrected clock, or missed times.
#
# The caller holds the task's lock. Each change is committed with the records of what it skips.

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


# What follows from a callback's outcome: a new state, counts and a commit.
#
# The caller holds the task's lock.

_SCALARS = (str, int, float, bool, bytes, type(None))


def take_join(env: TaskEnv, task: Task, join: Join, result: tuple[Any, float | None]) -> None:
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


def refuse_request(env: TaskEnv, task: Task, request: TaskRequest, error: BaseException) -> None:
    """Fail one request, and leave the task as it was."""
    task.remove_request(request)
    if isinstance(request, Join):
        env.stats.failed("init_failed", task.stats, "init", error)
        if request.ticket.startswith(FROM_CLIENT):  # It has no subscription to hear of this.
            record_failure(env, task, None, error)
        env.backend.commit(task, "joined", error, request)
    else:
        env.backend.commit(task, "moved", None, request)


def take_run(
    env: TaskEnv, task: Task, call: Callback, result: tuple[Any, Any, float | None]
) -> None:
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


def note_start(env: TaskEnv, task: Task, call: Callback) -> None:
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


def take_crash(env: TaskEnv, task: Task, call: Callback, may_retry: bool) -> bool:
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


def report_crash_at_stop(env: TaskEnv, task: Task, error: BaseException) -> None:
    """Report a crash that the supervisor, which is stopping, will decide nothing about."""
    env.stats.crashed(task.stats, error, 0, None)
    if task.owner_token is not None:
        env.backend.commit(task, "crashed", error, None)


def take_over(env: TaskEnv, task: Task) -> None:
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
