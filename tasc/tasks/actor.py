"""The actor of one task. It runs no user code itself, so it answers while a run is in progress.

It keeps no queue of things to do. Whatever happens, it looks at the task's record again and does
the next thing that the record calls for.
"""

from __future__ import annotations

from typing import Any

from supervisors import Actor
from supervisors.lowlevel import Reason, Timer, cell_of, excuse_next_crash
from tasc.errors import TascError
from tasc.execution.call import UNFINISHED, tidied
from tasc.tasks import progress
from tasc.tasks.behaviour import TascBehaviour
from tasc.tasks.callbacks import Callback, retire
from tasc.tasks.instance import Hosted, checked, overrides
from tasc.tasks.task import LONG_AGO, Join, Request, Task


def killed() -> TascError:
    return TascError("its actor was killed from outside, as the REPL's kill command does")


class TaskActor(Actor):
    registered = False
    reports_health = True

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.cell = cell_of(self)
        self.instance: TascBehaviour | None = None
        self.call: Callback | None = None
        self._task = task
        self._is_open = False
        """True once the instance's `setup` has returned."""
        self._owner_token: object = None
        self._timer: Timer | None = None

    @property
    def run_status(self) -> str | None:
        """Whether a run is in progress, or waits for `max_concurrency`."""
        call = self.call
        if call is None or call.phase != "run":
            return None
        return "running" if hasattr(call, "started") else "waiting"

    def wake(self) -> None:
        self.cell.dispatch(TaskActor._advance, False)

    def on_start(self) -> None:
        task = self._task
        with task.lock:
            if self.cell.closed:  # Killed as it started, and its successor may be here already.
                return
            if task.actor is not None:  # It was killed, and so ran no hook.
                task.actor.depart(killed())
            task.actor, self._owner_token = self, task.owner_token
        self._advance(False)

    def on_stop(self) -> None:
        call = self.call
        if call is not None and call.error is not UNFINISHED and not call.abandoned:
            self.take_outcome(call)  # It ended after the stop was signalled.
        self.depart(self.cell.leaving or "normal")

    def on_failure(self, _kind: Any, error: Any, _traceback: Any) -> None:
        self.depart(error)

    def depart(self, reason: Reason) -> None:
        task = self._task
        with task.lock:
            if task.actor is self:
                task.actor = None
                self._let_go(reason)

    # Deciding what comes next

    def _advance(self, is_step: bool) -> None:
        with self._task.lock:
            self._do_next(self._task, is_step)

    def _do_next(self, task: Task, is_step: bool) -> None:
        if task.ending is not None:
            self.cell.signal("normal")
            return
        if self._owner_token is not task.owner_token:
            self._let_go("normal")
            self._owner_token = task.owner_token
        if self.call is not None or self._owner_token is None or task.held or self.cell.leaving:
            return
        if task.scheduler.executor.draining:
            self._let_go("shutdown")
            return
        if task.claim is not None and not task.scheduler.backend.holds_lease():
            return
        if not self._is_open and self._open_instance():
            return
        if task.requests:
            self._serve(task.requests[0])
        elif task.due is not None and not task.paused:
            self._run_when_due(task, task.due, is_step)

    def _open_instance(self) -> bool:
        """Take the next step toward an open instance. False if there is nothing to wait for."""
        task, scheduler = self._task, self._task.scheduler
        if task.abandoned and scheduler.executor.refusal(task.abandoned):
            return False
        if task.id in scheduler.held_ids or (not task.requests and self._await_backoff()):
            return True
        if self.instance is None and scheduler.has_trivial_factory:
            self._take_instance(scheduler.factory())
            if self._is_open:
                return False
        if self.instance is not None:
            self._submit(Callback(self, task, "setup", self.instance.setup, (task.id,)))
        elif scheduler.settings.isolation == "pool":
            self._submit(Callback(self, task, "factory", scheduler.factory, ()))
        else:
            self.instance = hosted = Hosted(scheduler.settings.isolation)
            self._submit(Callback(self, task, "factory", hosted.build, (scheduler.factory,)))
        return True

    def _serve(self, request: Request) -> None:
        task, instance = self._task, _STAND_IN if self.instance is None else self.instance
        if isinstance(request, Join):
            interval = None if task.interval is None else round(task.interval * 1000)
            args = (task.id, request.args, task.state, interval)
            call = Callback(self, task, "init", instance.init, args)
            is_inert = task.scheduler.has_inert_init and type(request.args) in _PLAIN
            if is_inert and self._is_open and task.due is None:
                # Not worth a worker. Only the first, or many joins would overflow the stack.
                self.call, call.request = call, request
                call.value, call.error = instance.init(*args), None
                self.take_outcome(call)
                return
        elif task.due is None:  # The `init` ahead of it failed, so there is nothing to run.
            progress.refused(task, request, TascError("the task did not start"))
            self.wake()
            return
        elif task.retry is not None:  # A run's tries come together.
            self._start_retry()
            return
        else:
            call = self._new_run_now(request.due, was_due=False)
        call.request = request
        self._submit(call)

    def _run_when_due(self, task: Task, due: float, is_step: bool) -> None:
        scheduler = task.scheduler
        timetable = scheduler.timetable
        if task.not_before is not LONG_AGO and self._await_backoff():
            return
        if task.retry is not None:
            self._start_retry()
            return
        now = timetable.now()
        if timetable.can_miss and due + task.jitter <= now:
            due = progress.catch_up(task, due, now)
        wake = due + task.jitter
        if wake > now:
            self._set_timer(
                scheduler.timers.at(wake, TaskActor.wake, self, timetable.on_wall_clock)
            )
        elif scheduler.timers.driven and not is_step and task.interval == 0:
            self._set_timer(scheduler.timers.next_step(TaskActor._step, self))
        else:
            if timetable.on_wall_clock:
                wake += scheduler.clock.monotonic() - now
            instance = _STAND_IN if self.instance is None else self.instance
            call = Callback(self, task, "run", instance.run, (task.id, task.state))
            call.due, call.wake, call.was_due = due, wake, True
            if task.abandoned or not self._is_open:
                self._submit(call)
            else:  # All that `_submit` would do.
                self.call = call
                scheduler.executor.submit(call)

    def _start_retry(self) -> None:
        retry = self._task.retry
        assert retry is not None
        call = self._new_run_now(retry.due, retry.was_due)
        call.attempt = retry.attempt
        self._submit(call)

    def _new_run_now(self, wall_due: float, was_due: bool) -> Callback:
        task, instance = self._task, _STAND_IN if self.instance is None else self.instance
        call = Callback(self, task, "run", instance.run, (task.id, task.state))
        call.wall_due, call.wake, call.was_due = wall_due, task.scheduler.clock.monotonic(), was_due
        return call

    def _submit(self, call: Callback) -> None:
        task = self._task
        if task.abandoned and (refusal := call.executor.refusal(task.abandoned)) is not None:
            self._fail(call, refusal, may_retry=False)
            self.wake()  # In a later turn, or many waiting joins would overflow the stack.
        elif self._is_open or call.phase in ("factory", "setup"):
            self.call = call
            call.executor.submit(call)
        else:  # An abandoned call returned a moment ago, and the task is no longer stuck.
            self._advance(False)

    def _await_backoff(self) -> bool:
        task = self._task
        if task.scheduler.clock.monotonic() >= task.not_before:
            task.not_before = LONG_AGO
            return False
        self._set_timer(task.scheduler.timers.at(task.not_before, TaskActor.wake, self))
        return True

    def _step(self) -> None:
        self.cell.dispatch(TaskActor._advance, True)

    def _set_timer(self, timer: Timer | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    # Taking outcomes

    def take_outcome(self, call: Callback) -> None:
        """On the call's own thread, outside the actor's turns. The task's lock orders the two."""
        task = self._task
        with task.lock:
            if call is not self.call:
                return
            if self._owner_token is task.owner_token:
                self.call = None
                error: Any = call.reason if call.abandoned else call.error
                if error is None:
                    try:
                        if call.phase != "run":
                            self._take_preparation(call)
                        else:
                            progress.ran(task, call)
                            if task.crashes:
                                self.report_healthy()
                    except TascError as refusal:  # A bad result, or one that cannot be stored.
                        error = tidied(refusal)
                if error is not None and error is not UNFINISHED:
                    self._fail(call, error)
            self._do_next(task, False)

    def _take_preparation(self, call: Callback) -> None:
        if call.phase == "init":
            progress.joined(self._task, call)
        elif call.phase == "factory":
            self._take_instance(checked(call.value))
        else:
            self._is_open = True

    def _take_instance(self, instance: TascBehaviour) -> None:
        self.instance, self._is_open = instance, not overrides(instance, "setup")

    def _fail(self, call: Callback, error: BaseException, may_retry: bool = True) -> None:
        task, instance = self._task, self.instance
        if call.abandoned:
            self.instance, self._is_open = None, False
        elif not self._is_open or (isinstance(instance, Hosted) and not instance.is_alive):
            self._let_go(error)
        task.scheduler.backend.restore(task)
        if call.phase == "run":
            if progress.crashed(task, call, may_retry):
                excuse_next_crash(self)
            if not task.scheduler.settings.backoff:
                # Else a manual clock would hold the restart, and the due runs, to its next step.
                self.cell.watch(self, lambda _reason: task.wake())
        else:
            if call.request is not None:
                progress.refused(task, call.request, error)
            elif task.requests:  # It needed the instance, and must not wait for ever.
                progress.refused(task, task.requests[0], error)
            if call.phase == "init" or task.due is None:
                return
        self.cell.signal(error)
        # Read after the signal, since a stop just before it hides the error from the supervisor.
        if self.cell.leaving is not error:
            progress.crashed_at_stop(task, error)

    def _let_go(self, reason: Reason) -> None:
        """Cancel the call in progress, and close the instance."""
        call, instance, is_open = self.call, self.instance, self._is_open
        self.call, self.instance, self._is_open = None, None, False
        self._set_timer(None)
        if call is not None:
            if not call.abandoned:
                call.reason = reason
            call.executor.cancel(call)
            if call.abandoned:
                return
            is_open = call.leaves_instance_open
        if instance is not None:
            retire(self._task, instance, is_open, reason)


_PLAIN = (tuple, list, dict)
_STAND_IN: TascBehaviour = TascBehaviour()
"""Gives a stuck task, which has no instance, a call to be refused."""
