"""The part of a job that its callers wait on, wherever the job itself is kept."""

from _thread import RLock
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from supervisors.lowlevel import Waiters, wake_all
from tasc.jobs.lifecycle import CANCELLED, SUCCESS, JobStatus
from tasc.jobs.state import JobState
from tasc.log import log


@dataclass(slots=True, eq=False, repr=False, init=False, kw_only=True)
class JobFuture(JobState):
    """A subclass sets every field. Its `Job` calls the methods up to `mark_read`."""

    id: Any
    name: str
    lock: RLock
    ended_as: JobStatus | None
    """How the future was settled. The status may move on, through an undo or a purge."""
    result: Any
    error: BaseException | None
    """What its last attempt raised, or what failed a dependency."""
    callbacks: list[Callable[[], object]] | None
    _waiters: Waiters | None
    _future_waiters: list[Any] | None

    def __str__(self) -> str:
        return f"job {self.id} ({self.name})"

    def look(self) -> Self:
        """Its status is about to be read."""
        return self

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        raise NotImplementedError

    def cancel(self, aborts: bool) -> None:
        raise NotImplementedError

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        """Raise if the caller may not wait. Returns the executor that the job needs, if any."""
        raise NotImplementedError

    def mark_read(self) -> None:
        """Its failure has reached a caller."""

    def waiters(self) -> Waiters:
        with self.lock:
            if self._waiters is None:
                self._waiters = []
            return self._waiters

    def future_waiters(self) -> list[Any]:
        with self.lock:
            if self._future_waiters is None:
                self._future_waiters = []
            return self._future_waiters

    def settle(self, status: JobStatus, result: object, handle: object) -> None:
        """End the future. The caller holds the lock."""
        self.result, self.ended_as = result, status
        for waiter in self._future_waiters or ():
            if status is CANCELLED:
                waiter.add_cancelled(handle)
            else:
                (waiter.add_result if status is SUCCESS else waiter.add_exception)(handle)
        if self._waiters:
            wake_all(self._waiters)

    def add_callback(self, callback: Callable[[], object]) -> None:
        with self.lock:
            if self.ended_as is None:
                self.callbacks = self.callbacks or []
                self.callbacks.append(callback)
                return
        self._call_back(callback, Exception)

    def run_callbacks(self, caught: type[BaseException]) -> None:
        """If one raises what is not `caught`, calling this again runs the rest."""
        while self.callbacks:
            self._call_back(self.callbacks.pop(0), caught)

    def _call_back(self, callback: Callable[[], object], caught: type[BaseException]) -> None:
        try:
            callback()
        except caught as error:
            log.error("job_callback_failed", job=self.id, exc_info=error)
