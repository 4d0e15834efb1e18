"""Shutting a pool down, and stopping it. Deadlines are on `time.monotonic()`."""

from __future__ import annotations

import logging
import time
from collections.abc import Container

from supervisors.lowlevel import block
from tasc.jobs.attempt import Attempt
from tasc.jobs.dispatcher import AnyJob, Dispatcher, follow_up
from tasc.jobs.lifecycle import CANCELLABLE, DOING, JobStatus

_WHY = "at the shutdown of its pool"


def cancel_backlog(dispatcher: Dispatcher, statuses: Container[JobStatus] = CANCELLABLE) -> int:
    """Cancel the jobs that have these statuses, and say how many they were."""
    jobs = [job for job in list(dispatcher.ledger.unfinished.values()) if job._status in statuses]
    ended = [each for job in jobs for each in dispatcher.withdraw(job, _WHY)]
    follow_up(ended)
    return len(ended)


def begin_stop(dispatcher: Dispatcher) -> None:
    """Cancel the backlog, and ask the running jobs to end."""
    dispatcher.is_closed = True
    if cancelled := cancel_backlog(dispatcher, CANCELLABLE | {DOING}):
        dispatcher.throttle.emit(logging.WARNING, "jobs_cancelled_at_stop", count=cancelled)
    for call in list(dispatcher.executor.running):
        if isinstance(call, Attempt):
            call.signal()


def wait_until_empty(dispatcher: Dispatcher, deadline: float) -> bool:
    while not dispatcher.ledger.is_empty():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        block(dispatcher.idlers, dispatcher.ledger.is_empty, min(left, 1))
    return True


def end_stop(dispatcher: Dispatcher) -> list[AnyJob]:
    """Abort and name the jobs that are still running, and return them."""
    unfinished = [job for job in list(dispatcher.ledger.unfinished.values()) if not job.done()]
    for job in unfinished:
        fields = {"job": job._id, "function": job._name}
        dispatcher.throttle.emit(logging.WARNING, "job_aborted_at_stop", **fields)
        dispatcher.cancel(job, _WHY, abort=True)
    for group in list(dispatcher.ledger.groups):
        group._give_up()
    dispatcher.unread.report_all()
    return unfinished


def release(dispatcher: Dispatcher) -> None:
    """End what an empty pool still holds."""
    dispatcher.executor.close()
    if dispatcher.processes is not None:
        dispatcher.processes.close()
    dispatcher.unread.report_dropped()
    dispatcher.throttle.flush()
