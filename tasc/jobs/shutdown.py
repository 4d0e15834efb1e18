"""Shutting a pool down, and stopping it. Deadlines are on `time.monotonic()`."""

import contextlib
import logging
import time
from collections.abc import Callable, Container
from typing import Any

from supervisors import ActorSystem
from supervisors.lowlevel import Waiters, block, wake_all
from tasc.execution.env import call_at_exit, cancel_at_exit
from tasc.jobs.attempt import Attempt
from tasc.jobs.dispatcher import Dispatcher, dispatchers, follow_up
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import DELAYED, MOVES, RESCHEDULE, WAITING, JobStatus
from tasc.jobs.record import JobRecord

CALLBACKS_TIMEOUT = 0.5
"""How long a stop waits for the done-callbacks of the jobs that it has aborted."""

_WHY = "at the shutdown of its pool"
_POSTPONED = (DELAYED, RESCHEDULE)


def cancel_backlog(
    dispatcher: Dispatcher, statuses: Container[JobStatus] = MOVES
) -> list[JobRecord]:
    """Cancel the jobs with these statuses, for `follow_up`. Running ones lose their retries."""
    jobs = list(dispatcher.table.unfinished.values())
    return dispatcher.withdraw_all([job for job in jobs if job.status in statuses], _WHY)


def ask_running_jobs_to_end(dispatcher: Dispatcher) -> None:
    for call in list(dispatcher.executor.running):
        if isinstance(call, Attempt):
            call.signal()


def wait_for_ready_jobs(dispatcher: Dispatcher, deadline: float) -> bool:
    """Until no job runs, or could if there were room."""
    if not dispatcher.executor.wait_until_idle(deadline):
        return False
    if dispatcher.table.counts[WAITING] and not dispatcher.gate.is_paused:  # For the pool's rate.
        wait_until_empty(dispatcher, deadline)
        return False
    return True


def begin_stop(dispatcher: Dispatcher) -> None:
    """Cancel the backlog, and ask the running jobs to end."""
    dispatcher.close()
    if cancelled := cancel_backlog(dispatcher):
        follow_up(cancelled)
        dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_stop", count=len(cancelled))
    dispatcher.set_paused(False)  # Only undos are left to start.
    ask_running_jobs_to_end(dispatcher)


def wait_until_empty(dispatcher: Dispatcher, deadline: float) -> bool:
    while not dispatcher.table.is_empty():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        block(dispatcher.idlers, dispatcher.table.is_empty, min(left, 1))
    return True


def end_stop(dispatcher: Dispatcher) -> list[Job[Any]]:
    """Abort and name the jobs that are still running, and return them."""
    handles = {job: job.handle for job in list(dispatcher.table.unfinished.values())}
    unfinished = {job: each for job, each in handles.items() if each and job.ended_as is None}
    for group in list(dispatcher.table.groups):  # First, or an abort would begin an undo.
        group.give_up()
    for job in unfinished:
        dispatcher.log(logging.WARNING, "job_aborted_at_stop", job)
        follow_up(dispatcher.abort(job, _WHY))
    dispatcher.executor.cancel_all()  # The `reschedule_if` of a cancelled job may still be running.
    dispatcher.unread.report_all()
    return list(unfinished.values())


class Closer:
    """Ends a pool once it is empty. It holds no reference to the `Pool`, which may be dropped."""

    def __init__(self, dispatcher: Dispatcher, on_released: Callable[[], object] | None) -> None:
        """A pool with no `on_released` stands alone, and owns its environment."""
        self.is_released = False
        self.waiters: Waiters = []
        self._dispatcher, self._on_released = dispatcher, on_released or self._close_env
        if on_released is None:
            call_at_exit(self._close_at_exit)

    def close_soon(self) -> None:
        dispatcher = self._dispatcher
        if not self.is_released and not dispatcher.env.is_inherited:
            dispatcher.close()
            dispatcher.idlers.append(self._release_on_a_worker)
            dispatcher.check_idle()

    def release(self) -> None:
        """End what an empty pool still holds."""
        dispatcher = self._dispatcher
        with contextlib.suppress(ValueError):
            dispatcher.idlers.remove(self._release_on_a_worker)
        dispatcher.executor.close()
        if dispatcher.processes is not None:
            dispatcher.processes.close()
        dispatcher.unread.close()
        dispatcher.throttle.flush()
        self._on_released()
        self.is_released = True
        wake_all(self.waiters)

    def _release_on_a_worker(self) -> None:
        self._dispatcher.env.system.workers.submit(self.release)

    def _close_env(self) -> None:
        cancel_at_exit(self._close_at_exit)
        env = self._dispatcher.env
        env.loop.close()
        if env.system is not ActorSystem.default():
            env.system.close()

    def _close_at_exit(self) -> None:
        # As with the standard pools, the exit waits for work. It does not wait for a later time.
        dispatcher = self._dispatcher
        dispatcher.close()
        if dispatcher.timers.driven or dispatcher.gate.is_paused:  # Nobody will end that now.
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
            ended = cancel_backlog(dispatcher, _POSTPONED)
            follow_up(ended, calls_back_here=True)  # Python 3.12 starts no worker at exit.
            dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_exit", count=len(ended))
