"""Logs the failures that nobody reads."""

from __future__ import annotations

import logging
import weakref
from typing import Any, NamedTuple

from supervisors.lowlevel import Throttle, Timer
from tasc.execution import at_exit
from tasc.execution.env import ExecutionEnv
from tasc.jobs.record import JobRecord

GRACE_SECONDS = 2.0


class _Failure(NamedTuple):
    job: weakref.ref[Any]
    name: str
    attempts: int
    error: BaseException
    timer: Timer


class Unread:
    """A failure is logged when its job is dropped, or after the grace, unless it is read first."""

    def __init__(self, env: ExecutionEnv, throttle: Throttle) -> None:
        self._env = env
        self._throttle = throttle
        self._failures: dict[int, _Failure] = {}

    def add(self, job: JobRecord, error: BaseException) -> None:
        id, env = job.id, self._env

        def report_soon(_: object) -> None:
            if not env.is_inherited:
                # On a worker, since the collector may interrupt the holder of the throttle's lock.
                env.system.workers.submit(lambda: self._report(id))

        timer = env.system.timers.after(GRACE_SECONDS, report_soon, None)
        handle = weakref.ref(job.handle, report_soon)
        self._failures[id] = _Failure(handle, job.name, job.attempts, error, timer)

    def forget(self, id: int) -> _Failure | None:
        failure = self._failures.pop(id, None)
        if failure is not None:
            failure.timer.cancel()
            if not self._failures:
                at_exit.unregister(self.report_all)
        return failure

    def close(self) -> None:
        """No more will come. A failure whose job is still held may be read until the exit."""
        at_exit.register(self.report_all)
        for id, failure in list(self._failures.items()):
            if failure.job() is None:
                self._report(id)
        if not self._failures:
            at_exit.unregister(self.report_all)

    def report_all(self) -> None:
        for id in list(self._failures):
            self._report(id)
        self._throttle.flush()

    def _report(self, id: int) -> None:
        if (failure := self.forget(id)) is not None:
            self._throttle.emit(
                logging.ERROR,
                "job_failed",
                job=id,
                function=failure.name,
                attempts=failure.attempts,
                error=failure.error,
                exc_info=failure.error,
            )
