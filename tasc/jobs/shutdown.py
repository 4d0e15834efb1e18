"""Shutting a pool down, and stopping it. Deadlines are on `time.monotonic()`."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Container

from supervisors import ActorSystem
from supervisors.lowlevel import block
from tasc.execution import at_exit
from tasc.jobs.attempt import Attempt
from tasc.jobs.dispatcher import AnyJob, Dispatcher, dispatchers, follow_up
from tasc.jobs.lifecycle import DELAYED, MOVES, RESCHEDULE, JobStatus

_WHY = "at the shutdown of its pool"
_POSTPONED = (DELAYED, RESCHEDULE)


def cancel_backlog(dispatcher: Dispatcher, statuses: Container[JobStatus] = MOVES) -> int:
    """Cancel the jobs that have these statuses, and count them. Running ones lose their retries."""
    jobs = [job for job in list(dispatcher.table.unfinished.values()) if job._status in statuses]
    ended = [each for job in jobs for each in dispatcher.withdraw(job, _WHY)]
    follow_up(ended)
    return len(ended)


def begin_stop(dispatcher: Dispatcher) -> None:
    """Cancel the backlog, and ask the running jobs to end."""
    dispatcher.is_closed = True
    if cancelled := cancel_backlog(dispatcher):
        dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_stop", count=cancelled)
    for call in list(dispatcher.executor.running):
        if isinstance(call, Attempt):
            call.signal()


def wait_until_empty(dispatcher: Dispatcher, deadline: float) -> bool:
    while not dispatcher.table.is_empty():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        block(dispatcher.idlers, dispatcher.table.is_empty, min(left, 1))
    return True


def end_stop(dispatcher: Dispatcher) -> list[AnyJob]:
    """Abort and name the jobs that are still running, and return them."""
    unfinished = [job for job in list(dispatcher.table.unfinished.values()) if not job.done()]
    for group in list(dispatcher.table.groups):  # First, or an abort would begin an undo.
        group._give_up()
    for job in unfinished:
        dispatcher.log(logging.WARNING, "job_aborted_at_stop", job)
        dispatcher.abort(job, _WHY)
    dispatcher.executor.cancel_all()  # The `reschedule_if` of a cancelled job may still be running.
    dispatcher.unread.report_all()
    return unfinished


def release(dispatcher: Dispatcher) -> None:
    """End what an empty pool still holds."""
    dispatcher.executor.close()
    if dispatcher.processes is not None:
        dispatcher.processes.close()
    dispatcher.unread.close()
    dispatcher.throttle.flush()


class Closer:
    """Ends a pool once it is empty. It holds no reference to the `Pool`, which may be dropped."""

    def __init__(self, dispatcher: Dispatcher, owns_env: bool) -> None:
        self._dispatcher = dispatcher
        self._owns_env = owns_env
        self._is_released = False
        if owns_env:
            at_exit.register(self._close_at_exit)

    def close(self) -> None:
        self._dispatcher.is_closed = True
        wait_until_empty(self._dispatcher, math.inf)
        self.release()

    def close_soon(self) -> None:
        dispatcher = self._dispatcher
        if not self._is_released and not dispatcher.env.is_inherited:
            dispatcher.is_closed = True
            dispatcher.idlers.append(self._close_on_a_worker)
            dispatcher.check_idle()

    def release(self) -> None:
        self._is_released = True
        with contextlib.suppress(ValueError):
            self._dispatcher.idlers.remove(self._close_on_a_worker)
        release(self._dispatcher)
        if self._owns_env:
            at_exit.unregister(self._close_at_exit)
            env = self._dispatcher.env
            env.loop.close()
            if env.system is not ActorSystem.default():
                env.system.close()

    def _close_on_a_worker(self) -> None:
        self._dispatcher.env.system.workers.submit(self.close)

    def _close_at_exit(self) -> None:
        # As with the standard pools, the exit waits for work. It does not wait for a later time.
        dispatcher = self._dispatcher
        dispatcher.is_closed = True
        if dispatcher.timers.driven:  # Nobody will advance the clock now.
            begin_stop(dispatcher)
            end_stop(dispatcher)
        while not dispatcher.table.is_empty():
            _cancel_postponed_jobs()
            wait_until_empty(dispatcher, time.monotonic() + 0.05)
        self.release()


def _cancel_postponed_jobs() -> None:
    # In every pool, since a job may be blocked on one in another.
    for dispatcher in filter(None, [ref() for ref in dispatchers.copy()]):
        has_some = any(dispatcher.table.counts[status] for status in _POSTPONED)
        if has_some and not dispatcher.env.is_inherited:
            count = cancel_backlog(dispatcher, _POSTPONED)
            dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_exit", count=count)
