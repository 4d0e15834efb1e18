"""The actor of one task. It runs no user code itself, so it answers while a run is in progress.

It keeps no queue of things to do. Whatever happens, it looks at the task's record again and does
the next thing that the record calls for.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

from supervisors import Actor, Child, DynamicSupervisor, Node
from supervisors.lowlevel import (
    Action,
    ChildExit,
    Reason,
    Timer,
    cell_of,
    excuse_next_crash,
    is_clean,
)
from tasc.errors import BadResult, TascError, WorkerDied
from tasc.execution.call import UNFINISHED, tidied
from tasc.tasks.behaviour import BUILTIN_INITS, TascBehaviour, read_init, read_receive, read_run
from tasc.tasks.callbacks import (
    Callback,
    Hosted,
    Phase,
    Pooled,
    builtin_result,
    catch_up,
    change_rule,
    checked,
    close_instance,
    follow_corrected_clock,
    overrides,
    record_failure,
    refuse_request,
    report_crash_at_stop,
    take_crash,
    take_join,
    take_letter,
    take_letters_crash,
    take_run,
)
from tasc.tasks.checkpoint import SCALARS, Checkpoint, Checkpoints
from tasc.tasks.mail import Letter
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import FROM_CLIENT, NO_BACKOFF, Join, Retry, Task, TaskRequest
from tasc.tasks.views import task_nodes

DEFAULT_EVICT_AFTER = 10

_READERS: dict[Phase, Callable[[Any, float | None], Any]] = {
    "factory": lambda instance, _interval: checked(instance),
    "setup": lambda _ignored, _interval: None,
    "init": read_init,
    "on_receive": read_receive,
}


def _killed() -> TascError:
    return TascError("its actor was killed from outside, as the REPL's kill command does")


class TaskActor(Actor):
    registered = False
    reports_health = True

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.cell = cell_of(self)
        self._scheduler, self._task = task.scheduler, task
        self._instance: TascBehaviour | None = None
        self._is_open = False
        """True once the instance's `setup` has returned."""
        self._call: Callback | None = None
        self._owner_token: object = None
        self._timer: Timer | None = None
        self._checkpoints: Checkpoints | None = None
        self._owes_a_letter = False
        """Runs and messages take turns, so that neither starves the other."""

    @property
    def run_status(self) -> str | None:
        """Whether a run or a message is in progress, or waits for `max_concurrency`."""
        call = self._call
        if call is None or call.phase not in ("run", "on_receive"):
            return None
        return "waiting" if call.started is None else "running"

    @property
    def is_busy(self) -> bool:
        """With a callback, or with its own end."""
        return self._call is not None or self.cell.leaving is not None

    @property
    def has_instance_to_close(self) -> bool:
        instance = self._instance
        return instance is not None and overrides(instance, "terminate")

    def wake(self) -> None:
        # Not a message, since a mailbox's queue would add a third to the memory of each task.
        self._scheduler.system.workers.submit(self._take_turn)

    def on_start(self) -> None:
        task = self._task
        with task.lock:
            if self.cell.closed:  # Killed as it started, and its successor may be here already.
                return
            if task.actor is not None:  # The last actor was killed, and so ran no hook.
                task.actor.release(_killed())
            task.actor, task.crash_pending = self, False
            self._owner_token = task.owner_token
            self._do_next(task, False)

    def on_stop(self) -> None:
        call, reason = self._call, self.cell.leaving
        if call is not None and call.error is not UNFINISHED and not call.abandoned:
            self.on_outcome(call, is_last=True)  # The call ended after the stop was signalled.
        self.release("normal" if reason is None else reason)

    def on_failure(self, _kind: Any, error: Any, _traceback: Any) -> None:
        self.release(error)

    def release(self, reason: Reason) -> None:
        """Stop being the task's actor."""
        task = self._task
        with task.lock:
            if task.actor is self:
                task.crash_pending = not is_clean(reason)
                task.actor = None
                self._close(reason)

    # Deciding what comes next

    def _take_turn(self) -> None:
        self.cell.dispatch(TaskActor._advance, False)

    def _take_clock_step(self) -> None:
        """A manual clock has begun to advance, which lets a zero interval run once."""
        self.cell.dispatch(TaskActor._advance, True)

    def _advance(self, is_clock_step: bool) -> None:
        with self._task.lock:
            self._do_next(self._task, is_clock_step)

    def _do_next(self, task: Task, is_clock_step: bool) -> None:
        scheduler = self._scheduler
        if task.end_reason is not None:
            self.cell.signal("normal")
            return
        if self._owner_token is not task.owner_token:
            self._close("normal")
            self._owner_token = task.owner_token
        if self._owner_token is None or task.commit_pending or self.cell.leaving is not None:
            return
        if self._call is not None:
            if self._call.phase == "run" and not scheduler.executor.draining:
                self._serve_builtin_joins()
        elif scheduler.executor.draining:
            self._close("shutdown")
        elif scheduler.is_local or scheduler.backend.may_start(task):
            state = task.state
            if state.wanted is not state.rule and state.retry is None and not state.paused:
                change_rule(task)
            if self._is_open or not self._wait_for_instance():
                if task.requests:
                    self._serve(task.requests[0])
                elif task.mailbox and state.due is not None and not state.paused:
                    self._run_or_receive(task, is_clock_step)
                elif state.due is not None and (not state.paused or state.may_run):
                    self._run_when_due(task, is_clock_step)

    def _wait_for_instance(self) -> bool:
        """Take the next step toward an open instance. True if the actor must wait for it."""
        scheduler, task = self._scheduler, self._task
        if scheduler.executor.abandoned and scheduler.refusal(task):
            return False
        if task.id in scheduler.held_ids.holders:
            return True
        if not task.requests and self._await_backoff():
            return True
        if self._instance is None and scheduler.trivial_factory is not None:
            self._take_instance(scheduler.trivial_factory())
            if self._is_open:
                return False
        if self._instance is not None:
            self._submit(self._new_call("setup", (task.id,)))
            return True
        function, args = scheduler.spec.factory, ()
        if scheduler.settings.isolation != "pool":
            self._instance = hosted = Hosted(scheduler.settings.isolation)
            function, args = hosted.build, (scheduler.spec.factory,)  # type: ignore[assignment]
        self._submit(Callback(task, self, self._instance, "factory", function, args))
        return True

    def _serve(self, request: TaskRequest) -> None:
        task, state = self._task, self._task.state
        if isinstance(request, Join):
            if self._serve_builtin_joins():
                self._do_next(task, False)
            else:
                args = (task.id, request.args, state.value, state.interval_ms)
                self._submit(self._new_call("init", args, request))
        elif state.due is None:  # The `init` ahead of it failed, so there is nothing to run.
            refuse_request(task, request, TascError("the task did not start"))
            self.wake()
        elif state.retry is not None:  # A run's tries come together.
            self._run_now(*state.retry)
        else:
            self._run_now(request.due, 1, False, request)

    def _serve_builtin_joins(self) -> bool:
        """Answer the first joins, if `init` runs no user code. Says whether there were any."""
        scheduler, task, call = self._scheduler, self._task, self._call
        kind: Any = type(self._instance)
        # Between runs, a task's own host checks that the args can be sent. In shared processes
        # that check would wait behind other tasks' runs.
        is_stand_in = kind is Pooled or (kind is Hosted and call is not None)
        if is_stand_in and not scheduler.spec.has_own_factory:
            kind = scheduler.spec.behaviour
        if not self._is_open or kind.init not in BUILTIN_INITS:
            return False
        served = False
        for request in task.requests[:]:
            if task.commit_pending or task.owner_token is None:
                break
            if call is not None and request is call.request:
                continue
            if not isinstance(request, Join):
                break
            if call is not None and request.ticket.startswith(FROM_CLIENT):
                break  # It must stay in the store, to start the task anew if this run ends it.
            result = builtin_result(kind.init, task, request, call is not None)
            if result is None:
                break
            if call is not None:
                request.during_run = True
            try:
                take_join(task, request, result)
            except TascError as refusal:  # It cannot be stored.
                scheduler.backend.rollback(task)
                refuse_request(task, request, tidied(refusal))
            served = True
        return served

    def _run_or_receive(self, task: Task, is_clock_step: bool) -> None:
        scheduler, state = self._scheduler, task.state
        if task.backoff_ends is not NO_BACKOFF and self._await_backoff():
            return
        if state.retry is not None or self._is_runs_turn():
            self._run_when_due(task, is_clock_step)
            if (
                self._call is not None
                or task.commit_pending
                or self.cell.leaving
                or task.end_reason
            ):
                self._owes_a_letter = True
                return
        self._owes_a_letter, letter = False, task.open_mailbox()[0]
        call = self._new_call("on_receive", (task.id, letter.message, state.value))
        call.letter, call.number, call.attempt = letter, letter.id, letter.tries + letter.lost + 1
        if letter.lost > scheduler.settings.max_lost:
            lost = WorkerDied(f"the message was lost with its node {letter.lost} times")
            self._fail(call, lost, may_retry=False)
        else:
            self._submit(call)

    def _is_runs_turn(self) -> bool:
        task, due = self._task, self._task.state.due
        if self._owes_a_letter:
            return False
        if task.state.owed or due is None or due == math.inf:
            return bool(task.state.owed)
        schedule = self._scheduler.schedule_of(task)
        if due > schedule.now():
            return False
        # A message that came before an actor's timer was due may move that timer.
        came_first = task.open_mailbox()[0].arrives < schedule.to_wall(due)
        return self._scheduler.settings.has_timer or not came_first

    def _run_when_due(self, task: Task, is_clock_step: bool) -> None:
        scheduler, state = self._scheduler, task.state
        if not scheduler.starts_runs:
            return
        if task.backoff_ends is not NO_BACKOFF and self._await_backoff():
            return
        if state.retry is not None:
            self._run_now(*state.retry)
            return
        if state.owed:
            run = state.take_owed()
            scheduler.backend.commit(task, "moved", None, None)
            self._run_now(*run)
            return
        timers, due = scheduler.timers, state.due
        assert due is not None
        if scheduler.has_plain_delay and state.rule is None:
            now, on_wall_clock = scheduler.now(), False
            start_at = due
        else:
            schedule = scheduler.schedule_of(task)
            now, on_wall_clock = schedule.now(), schedule.on_wall_clock
            if due > now:
                follow_corrected_clock(task, now)
            elif schedule.can_miss and due + task.jitter <= now and catch_up(task, now):
                scheduler.backend.commit(task, "moved", None, None)
            due = state.due
            assert due is not None
            if state.rule is not None and due > state.rule.end:
                self._stop_at(state.rule.terms.end)
                return
            start_at = due + task.jitter
        if start_at == math.inf:
            self._set_timer(None)
        elif start_at > now:
            self._set_timer(timers.at(start_at, TaskActor._take_turn, self, on_wall_clock))
        elif timers.driven and not is_clock_step and state.interval == 0:
            self._set_timer(timers.next_step(TaskActor._take_clock_step, self))
        else:
            if on_wall_clock:
                start_at += scheduler.now() - now
            instance, value = self._instance, state.value
            function = None if instance is None else instance.run
            args = (task.id, value)
            kept = None if type(value) in SCALARS else self._checkpoint(value)
            call = Callback(task, self, instance, "run", function, args, None, start_at, due, kept)
            if scheduler.executor.abandoned or not self._is_open or scheduler.may_hold_runs:
                self._submit(call)
            else:  # All that `_submit` would do, without its cost on every run.
                self._call = call
                scheduler.executor.submit(call)

    def _stop_at(self, end: float) -> None:
        scheduler = self._scheduler
        if end <= scheduler.wall_time():
            scheduler.backend.expire(self._task)
        else:
            self._set_timer(scheduler.timers.at(end, TaskActor._take_turn, self, True))

    def _run_now(
        self, wall_due: float, attempt: int, was_due: bool, request: TaskRequest | None = None
    ) -> None:
        call = self._new_call("run", (self._task.id, self._task.state.value), request)
        call.stand_for(wall_due, attempt, was_due)
        if (lost := self._task.state.lost) > self._scheduler.settings.max_lost:
            self._fail(call, WorkerDied(f"the run was lost with its node {lost} times"))
        else:
            self._submit(call)

    def _new_call(self, phase: Phase, args: Any, request: TaskRequest | None = None) -> Callback:
        """A stuck task has no instance. Its call has no function, and `_submit` refuses it."""
        task, instance = self._task, self._instance
        function, now = getattr(instance, phase, None), self._scheduler.now()
        kept = None if phase == "setup" else self._checkpoint(task.state.value)
        return Callback(task, self, instance, phase, function, args, request, now, None, kept)

    def _checkpoint(self, value: object) -> Checkpoint | None:
        checkpoints = self._checkpoints
        if checkpoints is None:  # Most tasks never need one, and there may be a million.
            scheduler = self._scheduler
            if not scheduler.shares_states or type(value) in SCALARS:
                return None
            checkpoints = Checkpoints(scheduler.now, scheduler.spec.calls_a_function)
            self._checkpoints = checkpoints
        return None if value is checkpoints.constant else checkpoints.take(value)

    def _submit(self, call: Callback) -> None:
        if (refusal := self._scheduler.refusal(self._task)) is not None:
            self._fail(call, refusal)
            self.wake()  # In a later turn, or many waiting joins would overflow the stack.
        elif self._is_open or call.phase in ("factory", "setup"):
            self._call = call
            self._start(call)
        else:  # An abandoned call returned a moment ago, and the task is no longer stuck.
            self._do_next(self._task, False)

    def _start(self, call: Callback) -> None:
        scheduler, task = self._scheduler, self._task
        if call.phase == "run":
            is_noted, lost = scheduler.backend.notes_start(task), task.state.lost
        elif call.phase == "on_receive":
            is_noted, lost = call.letter.is_suspect, call.letter.lost
        else:
            scheduler.executor.submit(call)
            return
        if is_noted or scheduler.settings.rate is not None:
            is_suspect = lost >= 2 or 0 < lost == scheduler.settings.max_lost  # Or on its last try.
            scheduler.starter.submit(call, self._note_start if is_noted else None, is_suspect)
        else:
            scheduler.executor.submit(call)

    def _note_start(self, call: Callback) -> None:
        """Have the store note the run, and then start it."""
        scheduler, task = self._scheduler, self._task
        with task.lock:
            if call is self._call and self._owner_token is task.owner_token:
                start = functools.partial(scheduler.executor.submit, call)
                scheduler.backend.commit_start(task, self._begin_noted(call), start)
                return
        scheduler.starter.on_ended(call)

    def _begin_noted(self, call: Callback) -> TaskRequest | Letter | None:
        """Returns what its commit answers."""
        scheduler, task = self._scheduler, self._task
        if call.phase == "on_receive":
            call.letter.outcome = "trying"
            return call.letter
        task.state.retry = Retry(call.wall_due(), call.attempt, call.was_due)
        task.state.started = scheduler.execution.node, scheduler.wall_time()
        request, call.request = call.request, None
        task.remove_request(request)
        return request

    def put_off(self, call: Callback) -> None:
        """In place of starting the call, which is made again when the task may run."""
        with self._task.lock:
            if call is self._call:
                self._call = None
                self.wake()

    def _await_backoff(self) -> bool:
        scheduler, task = self._scheduler, self._task
        if scheduler.now() >= task.backoff_ends:
            task.backoff_ends = NO_BACKOFF
            return False
        self._set_timer(scheduler.timers.at(task.backoff_ends, TaskActor._take_turn, self))
        return True

    def _set_timer(self, timer: Timer | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    # Taking outcomes

    def on_outcome(self, call: Callback, is_last: bool = False) -> None:
        """On the call's own thread, outside the actor's turns. The task's lock orders the two."""
        if self.cell.leaving is not None and not is_last:
            return
        scheduler, task, is_run = self._scheduler, self._task, call.phase == "run"
        error: Any = call.reason if call.abandoned else call.error
        try:
            # Before the lock, since both of these may call a `__repr__` or `__str__` of the user's.
            if error is None:
                try:
                    read = read_run if is_run else _READERS[call.phase]
                    result = read(call.value, task.state.interval)
                    if call.phase == "on_receive":
                        self._check_timer(result)
                except BadResult as refusal:
                    error = tidied(refusal)
            elif isinstance(error, BaseException) and error is not UNFINISHED:
                scheduler.backend.prepare_error(task, error)
            with task.lock:
                if call is not self._call:
                    return
                if self._owner_token is task.owner_token:
                    self._call, may_retry = None, True
                    try:
                        if error is None and call.sent:
                            scheduler.backend.send(task, call.sent)
                        if error is None and is_run:
                            take_run(task, call, result)
                            if task.stats.crashes:
                                self.report_healthy()
                        elif error is None:
                            self._take_other(call, result)
                    except TascError as refusal:  # The work is done, but cannot be stored.
                        error, may_retry = tidied(refusal), False
                    if error is not None and error is not UNFINISHED:
                        self._fail(call, error, may_retry)
                self._do_next(task, False)
        except BaseException as crash:
            if is_last:
                raise
            self.cell.signal(crash)

    def _check_timer(self, result: Any) -> None:
        _, _, interval, _ = result
        if interval == math.inf and self._scheduler.settings.has_timer:
            raise BadResult("on_receive cannot clear a scheduler's interval or cron; use pause")
        if interval not in (None, math.inf) and not self._scheduler.spec.has_run:
            raise BadResult("on_receive set a timer, but there is no run(self, task_id, state)")

    def _take_other(self, call: Callback, result: Any) -> None:
        if call.phase == "on_receive":
            take_letter(self._task, call, result)
            if self._task.stats.crashes:
                self.report_healthy()
        elif isinstance(call.request, Join):
            self._checkpoints = None  # What it knew of the state may no longer hold.
            take_join(self._task, call.request, result)
        elif call.phase == "factory":
            self._take_instance(result)
        else:
            self._is_open = True

    def _take_instance(self, instance: TascBehaviour) -> None:
        self._instance, self._is_open = instance, not overrides(instance, "setup")

    def _fail(self, call: Callback, error: BaseException, may_retry: bool = True) -> None:
        scheduler, task, instance = self._scheduler, self._task, self._instance
        call.restore_state()
        if call.abandoned:
            self._instance, self._is_open = None, False
        elif not self._is_open or (isinstance(instance, Hosted) and not instance.is_alive):
            self._close(error)
        scheduler.backend.rollback(task)
        if call.phase != "init" and task.state.due is not None:
            record_failure(task, call, error)
        if call.phase == "on_receive":
            may_retry &= not (call.abandoned and scheduler.spec.receives_on_a_thread)
            if not take_letters_crash(task, call, error, may_retry):
                self.report_healthy()  # The next letter must not wait out this one's backoff.
            excuse_next_crash(self)
        elif call.phase == "run" and take_crash(task, call, may_retry):
            excuse_next_crash(self)
        if call.phase in ("run", "on_receive"):
            if not scheduler.settings.backoff:
                # A manual clock holds a restart with no delay until its next step, and the runs
                # that fall due before then would be late. A wake-up brings the restart forward.
                self.cell.watch(self, lambda _reason: task.wake())
        else:
            # If `factory` or `setup` failed, the first request must not wait for them for ever.
            request = call.request or next(iter(task.requests), None)
            if request is not None:
                refuse_request(task, request, error)
            if call.phase == "init" or task.state.due is None:
                return
        self.cell.signal(error)
        # If a stop was signalled first, the actor exits with that reason, and the supervisor never
        # sees this error.
        if self.cell.leaving is not error:
            report_crash_at_stop(task, error)

    def _close(self, reason: Reason) -> None:
        """Cancel the call in progress, and close the instance."""
        call, instance, is_open = self._call, self._instance, self._is_open
        self._call, self._instance, self._is_open = None, None, False
        self._set_timer(None)
        if call is not None:
            call.cancel(reason)
            call.restore_state()
            if call.abandoned:
                return
            is_open = call.leaves_instance_open
        if instance is not None:
            close_instance(self._task, instance, is_open, reason)


class TaskSupervisor(DynamicSupervisor):
    """The supervisor of one scheduler's tasks. A child's id is its task's record."""

    registered = False

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.cell = cell_of(self)
        self._scheduler = scheduler
        self._recipe = Child(
            None,
            TaskActor,
            restart="transient",
            shutdown_seconds=None,  # A task's actor never blocks, but a million take a while.
            evict_after="never",
            backoff=scheduler.settings.restart_backoff(),
        )

    def ensure_actor(self, task: Task) -> None:
        """From any thread: see that the task has an actor, or has none if it has ended."""
        if not self.cell.closed:
            self.cell.append(Action(TaskSupervisor._ensure_actor, task))

    def initial_children(self) -> Sequence[Child]:
        # Set first: a task that is scheduled now is either in the list below or calls this one.
        self._scheduler.set_supervisor(self)
        return [self._child_for(task) for task in list(self._scheduler.table.live.values())]

    def eviction_limit(self, child: Child) -> int | Literal["never"]:
        task = cast(Task, child.id)
        default: Any = "never" if task.state.detached else DEFAULT_EVICT_AFTER
        limit = self._scheduler.settings.evict_after or default
        if isinstance(limit, int):
            return max(limit - self._scheduler.backend.earlier_crashes(task), 1)
        return "never"

    def on_child_exit(self, exit: ChildExit) -> None:
        if is_clean(exit.reason):
            return
        task, scheduler = cast(Task, exit.child.id), self._scheduler
        error = exit.reason if isinstance(exit.reason, BaseException) else _killed()
        is_evicted = exit.decision == "evict"
        with task.lock:
            # If this supervisor has just been killed, a live actor is its successor's child. It may
            # be in a run, which a rollback or a commit would spoil, so only report the crash.
            if task.actor is not None and not task.actor.cell.closed:
                scheduler.stats.crashed(task.stats, error, exit.streak, None)
                return
            delay = None if is_evicted else exit.delay_seconds
            scheduler.stats.crashed(task.stats, error, exit.streak, delay)
            if task.actor is not None:
                task.actor.release(error)
            task.crash_pending = False
            task.backoff_ends = scheduler.now() + exit.delay_seconds
            if task.owner_token is not None:
                if is_evicted:
                    scheduler.stats.evicted(task.id, error, exit.streak)
                scheduler.backend.rollback(task)
                task.state.started = None
                scheduler.backend.commit(task, "evicted" if is_evicted else "crashed", error, None)
            # A wake-up sent while the actor was exiting is lost, so send it again.
            if task.requests or task.end_reason is not None:
                self.ensure_actor(task)

    def on_unclean_stop(self, child: Child, reason: Reason) -> None:
        if not isinstance(reason, BaseException):
            super().on_unclean_stop(child, reason)
            return
        task = cast(Task, child.id)
        with task.lock:  # It had crashed just before it was stopped.
            report_crash_at_stop(task, reason)

    def describe(self, node: Node, limit: int | None) -> Node:
        children, counts = task_nodes(self._scheduler, limit)
        return dataclasses.replace(
            node,
            kind="scheduler",
            strategy="one_for_one",
            detail=self._scheduler.settings.terms.in_words(),
            children=children,
            counts=counts,
        )

    def _ensure_actor(self, task: Task) -> None:
        if self.has_child(task):
            self.skip_backoff(task)
        elif task.end_reason is None:
            self._start_unchecked(self._child_for(task))

    def _child_for(self, task: Task) -> Child:
        return self._recipe.like(task, (task,))
