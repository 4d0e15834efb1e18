"""The calls that are made on behalf of a task, and what follows from their outcomes.

In order: the calls, taking their outcomes, moving a due time between runs, and the stand-ins for
instances that live on another thread or in another process.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal

from supervisors.lowlevel import Reason, safe_repr
from tasc.errors import BadResult, RemoteError, TascError, TimedOut, WorkerDied
from tasc.execution.call import SENDING_PHASES, UNFINISHED, Call, CallInfo, running_call
from tasc.execution.isolation import Processes, ThreadHost
from tasc.schedules import GRACE_SECONDS, Schedule
from tasc.tasks.behaviour import NOTHING, TascBehaviour, read_init, read_receive, read_run
from tasc.tasks.checkpoint import SCALARS, Checkpoint
from tasc.tasks.mail import Letter
from tasc.tasks.stats import RunOutcome, RunRecord
from tasc.tasks.task import FROM_CLIENT, Join, Retry, Task, TaskRequest

if TYPE_CHECKING:
    from tasc.execution.process import ProcessHost
    from tasc.tasks.task_actor import TaskActor

Phase = Literal["factory", "setup", "init", "run", "on_receive", "terminate"]

MAX_STEP_BACK = 3 * 3600.0
"""As in Debian's cron, a longer step back of the wall clock is taken for a correction."""
CLOCK_WENT_BACK = "the clock was far ahead, and has been corrected; the task goes on from now"

_resident = threading.local()
"""On a task's own thread or in its own process, it holds the `instance`."""


class TaskCall(Call):
    __slots__ = ("_wall_due", "attempt", "due", "number", "phase", "task")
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
        return self.task.scheduler.settings.isolation == "pool"

    def info(self) -> CallInfo:
        task, scheduler = self.task, self.task.scheduler
        key = f"{scheduler.name}:{task.state.epoch:x}:{self.number}"  # A letter's is its id.
        return CallInfo(
            scheduler.schedule_of(task).to_datetime(self.wall_due()),
            self.attempt,
            key if self.phase == "run" else f"{key}:{self.phase}",
            scheduler.execution.node,
            {"scheduler": scheduler.name, "task_id": task.id},
            scheduler.name,
            self.phase,
        )

    def address(self, home: object) -> Any:
        scheduler = self.task.scheduler
        return scheduler.backend.home, scheduler.name, self.task.id

    def wall_due(self) -> float:
        if self._wall_due is None:
            scheduler = self.task.scheduler
            if self.due is None:
                self._wall_due = scheduler.wall_time()
            else:
                self._wall_due = scheduler.schedule_of(self.task).to_wall(self.due)
        return self._wall_due


class Callback(TaskCall):
    """A call whose outcome the task's actor waits for. If abandoned, it closes the instance."""

    __slots__ = (
        "_checkpoint",
        "_instance",
        "actor",
        "letter",
        "reason",
        "request",
        "sent",
        "start_at",
        "was_due",
    )
    letter: Letter
    """The one that `on_receive` is given."""
    reason: Reason
    """Why it was abandoned."""

    def __init__(
        self,
        task: Task,
        actor: TaskActor,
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
        self.executor, self.function, self.args = task.scheduler.executor, function, args
        self.timeout, self.error = task.scheduler.settings.timeout, UNFINISHED
        self.started = self.token = self.value = self._watchers = self._wall_due = None
        self.cancelled = self.abandoned = False
        self.sent: list[object] | None = None
        """The messages that it has told, as its backend takes them."""
        self.actor, self._instance = actor, instance
        self.task, self.phase, self.request = task, phase, request
        self._checkpoint = checkpoint
        """Of the state that it is given, if no store keeps that."""
        self.start_at = start_at
        """When a run should have started, on the monotonic clock."""
        self.due, self.was_due = due, due is not None
        self.number, self.attempt = task.state.number, 1

    def stand_for(self, wall_due: float, attempt: int, was_due: bool) -> None:
        """Make it a triggered run or a retry, which keeps the due time that it was given."""
        self._wall_due, self.attempt, self.was_due = wall_due, attempt, was_due

    def tell(self, scheduler: object, sending: Any) -> None:
        if self.phase not in SENDING_PHASES:
            super().tell(scheduler, sending)
        if self.error is not UNFINISHED:
            raise TascError("the callback has returned, so no commit is left to send this with")
        message = self.task.scheduler.backend.addressed(scheduler, sending)
        self.sent = self.sent or []
        self.sent.append(message)

    @property
    def is_paused(self) -> bool:
        return self.request is None and not self.task.state.may_run

    @property
    def leaves_instance_open(self) -> bool:
        return self.phase in SENDING_PHASES or (self.phase == "setup" and self.error is None)

    def restore_state(self) -> None:
        """Undo what it has done to the task's state, since its result does not count."""
        if self._checkpoint is not None:
            self.task.state.restore_value(self._checkpoint.restored(self.abandoned))

    def cancel(self, reason: Reason) -> None:
        if not self.abandoned:
            self.reason = reason
        self.task.scheduler.executor.cancel(self)

    def on_end(self) -> None:
        self.actor.on_outcome(self)
        if self.task.scheduler.starter.admitted:
            self.task.scheduler.starter.on_ended(self)

    def on_abandon(self, timeout: BaseException | None) -> None:
        if timeout is None:
            self.task.scheduler.starter.on_ended(self)
        else:
            self.reason = timeout
            self.task.scheduler.stats.timed_out(self.task.stats)
            self.on_end()

    def on_late_return(self) -> None:
        is_open = self.leaves_instance_open
        close_instance(self.task, self._instance, is_open, self.reason, holds_id=False)
        self.task.scheduler.table.wake(self.task.id)  # It may have been stuck.


class TerminateCall(TaskCall):
    """Nobody waits for it but the next instance under this id."""

    __slots__ = ()
    runs_while_draining = True

    def __init__(self, task: Task, function: Callable[..., Any], args: Any, timeout: float) -> None:
        super().__init__(task.scheduler.executor, function, args, timeout)
        self.task, self.phase = task, "terminate"
        self.number, self.attempt, self.due, self._wall_due = task.state.number, 1, None, None

    @property
    def subject(self) -> Hashable:
        return self  # A hung `terminate` does not make the task stuck.

    def on_end(self) -> None:
        self._report(self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self._report(timeout)

    def _report(self, error: BaseException | None) -> None:
        task = self.task
        if error is not None:
            task.scheduler.stats.failed("terminate_failed", task.stats, "terminate", error)
        task.scheduler.held_ids.release(task.id, self)


def close_instance(
    task: Task, instance: TascBehaviour | None, is_open: bool, reason: Reason, holds_id: bool = True
) -> None:
    """Call `terminate` if the instance was set up, and end its thread or process."""
    if instance is not None and is_open and overrides(instance, "terminate"):
        args = (task.id, task.state.value, reason)
        call = TerminateCall(task, instance.terminate, args, task.scheduler.settings.timeout)
    elif isinstance(instance, Hosted):
        call = TerminateCall(task, instance.close, (), math.inf)
    else:
        return
    if holds_id:
        task.scheduler.held_ids.hold(task.id, call)
    task.scheduler.executor.submit(call)


# What follows from an outcome: a new state, counts and a commit. The caller holds the task's lock.


def take_join(task: Task, join: Join, result: tuple[Any, float | None]) -> None:
    """Take the result of `init`. Raises if it cannot be stored."""
    scheduler, state = task.scheduler, task.state
    schedule, immediate = scheduler.schedule_of(task), scheduler.settings.immediate
    _, interval = result
    is_new = state.due is None
    state.joined(schedule, schedule.now(), result, join.args, join.detached, immediate)
    if state.rule is not None:
        state.keep_within(state.rule, schedule.now() if is_new and interval is None else None)
    if (is_new and not immediate) or (not is_new and interval is not None):
        task.on_new_due_time()
    if is_new:
        scheduler.stats.note("task_started", task.id)
    task.remove_request(join)
    scheduler.backend.commit(task, "joined", None, join)


def builtin_result(
    init: Callable[..., Any], task: Task, join: Join, is_running: bool
) -> tuple[Any, float | None] | None:
    """What one of `BUILTIN_INITS` makes of a join. `None` if the join must wait for a worker."""
    if type(join.args) not in (tuple, list, dict):
        return None
    value, interval = read_init(init(None, task.id, join.args, task.state.value, None), None)
    if not is_running or value is NOTHING:
        return value, interval
    # The run in progress would overwrite new args, and send the joiner a message made without them.
    return (NOTHING, None) if _are_same_scalars(join.args, task.state.value) else None


def _are_same_scalars(args: Any, stored: Any) -> bool:
    """Other values are not compared, since their `__eq__` is the user's code."""
    if type(args) is not type(stored):
        return False
    values = (*args.values(), *stored.values()) if type(args) is dict else (*args, *stored)
    return all(type(each) in SCALARS for each in values) and bool(args == stored)


def refuse_request(task: Task, request: TaskRequest, error: BaseException) -> None:
    """Fail one request, and leave the task as it was."""
    task.remove_request(request)
    if isinstance(request, Join):
        task.scheduler.stats.failed("init_failed", task.stats, "init", error)
        if request.ticket.startswith(FROM_CLIENT):  # It has no subscription to hear of this.
            record_failure(task, None, error)
        task.scheduler.backend.commit(task, "joined", error, request)
    else:
        task.scheduler.backend.commit(task, "moved", None, request)


def take_run(task: Task, call: Callback, result: tuple[Any, Any, float | None]) -> None:
    """Take the result of `run`. Raises if it cannot be stored."""
    scheduler, state, request = task.scheduler, task.state, call.request
    message, value, interval = result
    now, at = scheduler.now(), scheduler.wall_time()
    started: float = call.started  # type: ignore[assignment]
    took = now - started
    if state.interval is None or state.interval >= scheduler.recorded_from:
        node = scheduler.execution.node
        record = RunRecord(call.wall_due(), at - took, took, call.attempt, node, "ok")
        scheduler.backend.record(task, record)
    is_stop = value is NOTHING
    if scheduler.has_plain_delay and interval is None and not is_stop and state.rule is None:
        state.ran(message, value, now + state.interval, at)  # type: ignore[operator]
    else:
        state.ran(message, value, None, at)
        if not is_stop:
            _move_on(task, call, interval, now)
    # Counted before the message goes out, since a subscriber may read the counts at once.
    scheduler.stats.timed(task.stats, started - call.start_at, took, 1)
    if request is not None:
        task.remove_request(request)
    try:
        scheduler.backend.commit(task, "stopped" if is_stop else "ran", message, request)
    except BaseException:
        scheduler.stats.take_back_run(task.stats)
        raise


def take_letter(task: Task, call: Callback, result: tuple[Any, Any, float | None, Any]) -> None:
    """Take the result of `on_receive`. Raises if it cannot be stored."""
    scheduler, state, letter = task.scheduler, task.state, call.letter
    message, value, interval, letter.reply = result
    started: float = call.started  # type: ignore[assignment]
    took, at = scheduler.now() - started, scheduler.wall_time()
    if not letter.has_many_behind:
        node = scheduler.execution.node
        record = RunRecord(call.wall_due(), at - took, took, call.attempt, node, "ok")
        scheduler.backend.record(task, record)
    state.ran(message, value, None, at)
    if interval is not None:
        schedule = scheduler.schedule_of(task)
        state.set_timer(schedule, schedule.now(), interval)
        if state.rule is not None:
            state.keep_within(state.rule)
        task.on_new_due_time()
    scheduler.stats.timed(task.stats, started - call.start_at, took, 1)
    scheduler.stats.messages += 1
    letter.outcome = "handled"
    task.remove_letter()
    try:
        scheduler.backend.commit_letter(
            task, "stopped" if value is NOTHING else "ran", message, letter
        )
    except BaseException:
        scheduler.stats.take_back_run(task.stats)
        scheduler.stats.messages -= 1
        task.open_mailbox().appendleft(letter)
        raise


def take_letters_crash(task: Task, call: Callback, error: BaseException, may_retry: bool) -> bool:
    """Says whether the letter is to be tried again. Else it is dead, and the next goes on."""
    scheduler, letter = task.scheduler, call.letter
    if call.started is not None:
        late, took = call.started - call.start_at, scheduler.now() - call.started
        scheduler.stats.timed(task.stats, late, took, 0)
        letter.tries, letter.lost = letter.tries + 1, 0
    tries_again = may_retry and letter.tries <= scheduler.settings.message_retries
    letter.outcome, letter.error = "failed" if tries_again else "dead", error
    if not tries_again:
        task.remove_letter()
    scheduler.backend.commit_letter(task, "moved", None, letter)
    return tries_again


def take_crash(task: Task, call: Callback, may_retry: bool) -> bool:
    """Plan what follows a failed or refused run. Says whether that is another try of it."""
    scheduler = task.scheduler
    now, started = scheduler.now(), call.started
    if started is not None:
        scheduler.stats.timed(task.stats, started - call.start_at, now - started, 0)
    has_retries = call.attempt - task.state.lost <= scheduler.settings.retries
    tries_again = may_retry and started is not None and has_retries
    if tries_again:
        task.state.try_again(Retry(call.wall_due(), call.attempt + 1, call.was_due))
    else:
        _move_on(task, call, None, now)
    task.remove_request(call.request)
    scheduler.backend.commit(task, "moved", None, call.request)
    return tries_again


def _move_on(task: Task, call: Callback, interval: float | None, now: float) -> None:
    schedule, state = task.scheduler.schedule_of(task), task.state
    if schedule.on_wall_clock:
        now = schedule.now()
    state.move_on(schedule, now, call.was_due, interval)
    if state.rule is not None:
        state.keep_within(state.rule)
    if task.scheduler.settings.jitter:
        task.on_new_due_time()
    is_overdue = state.due + task.jitter < now  # type: ignore[operator]
    if is_overdue and schedule.can_miss and interval is None and state.wanted is state.rule:
        catch_up(task, now, overran=True)


def record_failure(task: Task, call: Callback | None, error: BaseException) -> None:
    scheduler = task.scheduler
    at, node = scheduler.wall_time(), scheduler.execution.node
    outcome: RunOutcome = "timed_out" if isinstance(error, TimedOut) else "crashed"
    due, attempt = (at, 1) if call is None else (call.wall_due(), call.attempt)
    took = None if call is None or call.started is None else scheduler.now() - call.started
    started = None if took is None else at - took
    scheduler.backend.record(task, RunRecord(due, started, took, attempt, node, outcome, error))


def report_crash_at_stop(task: Task, error: BaseException) -> None:
    """Report a crash that the supervisor, which is stopping, will decide nothing about."""
    task.scheduler.stats.crashed(task.stats, error, 0, None)
    if task.owner_token is not None:
        task.scheduler.backend.commit(task, "crashed", error, None)


def take_over(task: Task) -> None:
    """Go on from a stored state."""
    scheduler, state = task.scheduler, task.state
    new = scheduler.wanted_rule_of(task)
    if state.wanted is not state.rule and new.own == scheduler.rule_of(task).own:
        # It is the scheduler's settings that have changed.
        state.want(state.wanted, scheduler.wall_time(), new.terms.interval)
    task.draw_jitter()
    if state.started is not None and (run := state.retry) is not None:
        node, started = state.started
        error = WorkerDied(f"node {node} died or was cut off during the run")
        record = RunRecord(run.due, started, None, run.attempt, node, "lost", error)
        scheduler.backend.record(task, record)
        scheduler.stats.warn("run_lost", task.id, node=node, attempt=run.attempt)
        state.lose_run()
        scheduler.backend.commit(task, "moved", None, None)


# Moving a task's due time between runs: for a new rule, a corrected clock, or missed times.
# The caller holds the task's lock. Each change is committed with the records of what it skips.


def change_rule(task: Task) -> None:
    scheduler, state = task.scheduler, task.state
    for rule, wanted_since in state.waiting_rules():
        assert state.due is not None
        # No earlier than the last due time, which the new rule may have too.
        since = min(max(wanted_since, state.planned_after), scheduler.wall_time())
        old = scheduler.schedule_of(task)
        if old.can_miss and state.due <= (then := old.from_wall(since)):
            catch_up(task, then + task.jitter)  # Up to `then` itself, whatever the jitter.
        state.change_rule(rule, scheduler.rules.default, since)
    task.draw_jitter()
    scheduler.stats.note("task_rescheduled", task.id)
    scheduler.backend.commit(task, "moved", None, None)


def follow_corrected_clock(task: Task, now: float) -> None:
    has_line = task.scheduler.rule_of(task).terms.cron is not None
    if has_line and task.state.planned_after - now > MAX_STEP_BACK:
        task.state.plan_afresh(task.scheduler.rule_of(task), now)
        task.scheduler.stats.warn("clock_went_back", task.id, remark=CLOCK_WENT_BACK)
        task.scheduler.backend.commit(task, "moved", None, None)


def catch_up(task: Task, now: float, overran: bool = False) -> bool:
    """Skip the due times that `misfire` says to, and report them. Says whether there were any."""
    scheduler, state = task.scheduler, task.state
    rule, due = scheduler.rule_of(task), state.due
    assert due is not None
    schedule = rule.schedule
    now -= task.jitter
    if state.rule is not None and now > rule.end:
        if due > rule.end:
            return False
        # Its last due time is not skipped for being late, unless `end` itself is long past.
        overran = overran or now - rule.end > GRACE_SECONDS
        now = rule.end
    skipped = state.catch_up(schedule, now, overran)
    if not skipped:
        return False
    scheduler.stats.skipped(task.id, skipped, schedule.to_datetime(schedule.to_wall(due)))
    kept = scheduler.settings.kept_runs
    if kept and (state.interval is None or state.interval >= scheduler.recorded_from):
        _record_skipped(task, schedule, due, min(skipped, kept))
    return True


def _record_skipped(task: Task, schedule: Schedule, first: float, count: int) -> None:
    state, node = task.state, task.scheduler.execution.node
    assert state.due is not None
    just_before = state.due - min(state.interval or 1, 1) / 2
    for due in schedule.last_times(first, max(first, just_before), state.interval, count):
        record = RunRecord(schedule.to_wall(due), None, None, 0, node, "skipped")
        task.scheduler.backend.record(task, record)


# A behaviour's instance, where its isolation says.


class Hosted(TascBehaviour):
    """Stands for an instance that lives on a thread or in a process of its own."""

    def __init__(self, isolation: str) -> None:
        self._host: ThreadHost | ProcessHost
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

    def on_receive(self, task_id: Hashable, message: Any, state: Any) -> Any:
        return self._host.invoke(_call_resident, "on_receive", task_id, message, state)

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

    def on_receive(self, task_id: Hashable, message: Any, state: Any) -> Any:
        call = self._factory, task_id, "on_receive", (message, state)
        return self._processes.invoke(_call_new_instance, *call)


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
            _, new_state, _ = read_run(result, NOTHING)
        elif callback == "on_receive":
            _, new_state, _, _ = read_receive(result, NOTHING)
        else:
            new_state, _ = read_init(result, NOTHING)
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
