"""A job, as its caller holds it. Its pool's `Dispatcher` moves it along.

`concurrent.futures.wait` and `as_completed` read a future's `_condition`, `_state` and `_waiters`,
so a job keeps those three as `Future` does. They use the first only as a lock.
"""

from __future__ import annotations

import functools
import itertools
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from supervisors.lowlevel import Timer, Waiters, block, suspend, wake_all
from tasc.execution.call import log
from tasc.jobs.lifecycle import DOING, MOVES, QUEUED, UNDER_WAY, JobStatus
from tasc.jobs.settings import JobOptions

if TYPE_CHECKING:
    from tasc.jobs.attempt import Attempt
    from tasc.jobs.dispatcher import Dispatcher
    from tasc.jobs.group import Group

T = TypeVar("T")

KEPT_STEPS = 100
_DONE = ("FINISHED", "CANCELLED_AND_NOTIFIED")
_NOT_YOURS = "only its pool can start or end a job; use cancel() or abort()"
_ids = itertools.count(1)


class Step(NamedTuple):
    status: JobStatus
    at: datetime


class Job(Future[T]):
    """A `concurrent.futures.Future` with a lifecycle. It is done when its last attempt ends."""

    # Defaults live on the class, so that a job pays only for what it uses.
    _state: str = "PENDING"
    _result: Any = None
    _exception: BaseException | None = None
    _status = QUEUED
    _attempts = _blockers = _end_order = 0
    _has_job_arguments = False
    _due = 0.0
    _call: Attempt | None = None
    _abandoned: tuple[Attempt, ...] = ()
    """Kept for its group, which may have to undo them."""
    _timer: Timer | None = None
    _deadline_timer: Timer | None = None
    _group: Group | None = None
    _dependants: list[tuple[Job[Any], bool]] | None = None
    """Each with whether it needs this job to succeed."""
    _callbacks: list[Callable[[Any], object]] | None = None
    _sleepers: Waiters | None = None
    _watchers: list[Any] | None = None
    _cancel_reason: str | None = None
    """Why it is to be cancelled, if it is or if its running attempt fails."""
    _cause: BaseException | None = None
    """What its last attempt raised before a retry, or what failed a dependency."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        options: JobOptions,
    ) -> None:
        # `Future.__init__` makes a `Condition`, which is slow and weighs more than the rest.
        self._condition: Any = RLock()
        self._dispatcher = dispatcher
        self._id = next(_ids)
        self._name: str = getattr(function, "__qualname__", None) or _name_of(function)
        self._work: Any = (function, args, kwargs)
        self._options = options
        self._steps: list[Any] = []

    def __repr__(self) -> str:
        return f"<Job {self._id} {self._name}: {self._status}>"

    def __str__(self) -> str:
        return f"job {self._id} ({self._name})"

    @property
    def id(self) -> int:
        """Unique in this process, across pools."""
        return self._id

    @property
    def status(self) -> JobStatus:
        with self._condition:  # So that an end is never seen before the future is done.
            return self._status

    @property
    def attempts(self) -> int:
        return self._attempts

    @property
    def history(self) -> tuple[Step, ...]:
        """Each `status` with its time `at`: the first, and the last 99."""
        steps = self._steps.copy()
        times = (datetime.fromtimestamp(time, UTC) for time in steps[1::2])
        return tuple(map(Step, steps[::2], times))

    def cancel(self) -> bool:
        """Cancel the job unless an attempt is running or it has ended. True if it is cancelled."""
        return self._dispatcher.cancel(self)

    def abort(self) -> bool:
        """Like `cancel`, and a running attempt is ended as at a timeout."""
        return self._dispatcher.abort(self, "by abort()")

    def cancelled(self) -> bool:
        return self._state == "CANCELLED_AND_NOTIFIED"

    def running(self) -> bool:
        return self._status is DOING

    def done(self) -> bool:
        return self._state in _DONE

    def result(self, timeout: float | None = None) -> T:
        error = self.exception(timeout)
        if error is not None:
            try:
                raise error
            finally:
                del self, error  # The traceback holds this frame.
        result: T = self._result
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state not in _DONE:
            env = self._dispatcher.env
            env.forbid_inherited()
            if timeout != 0:
                env.loop.forbid_blocking("result()", "await job")
            if (group := self._group) is not None and timeout is None:
                group._forbid_waiting_inside()
            if not block(self._bedroom(), self.done, timeout):
                raise TimeoutError(f"{self} is still {self._status}")
        if self._state != "FINISHED":
            raise CancelledError(f"{self} was cancelled {self._cancel_reason}") from self._cause
        if self._exception is not None:
            self._dispatcher.unread.forget(self._id)
        return self._exception

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with self._condition:
            if self._state not in _DONE:
                self._callbacks = self._callbacks or []
                self._callbacks.append(fn)
                return
        self._call_back(fn, Exception)  # As with any future, the caller gets a Ctrl-C.

    def set_running_or_notify_cancel(self) -> NoReturn:
        raise InvalidStateError(_NOT_YOURS)

    def set_result(self, result: T) -> NoReturn:
        raise InvalidStateError(_NOT_YOURS)

    def set_exception(self, exception: BaseException | None) -> NoReturn:
        raise InvalidStateError(_NOT_YOURS)

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for the result. A waiter that gives up does not cancel the job."""
        if not self.done():
            self._dispatcher.env.forbid_inherited()
            if (group := self._group) is not None:
                group._forbid_waiting_inside()
            yield from suspend(self._bedroom(), self.done).__await__()
        return self.result()

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        with self._condition:
            if self._watchers is None:
                self._watchers = []
            return self._watchers

    def _bedroom(self) -> Waiters:
        with self._condition:
            if self._sleepers is None:
                self._sleepers = []
            return self._sleepers

    def _call_back(self, callback: Callable[[Any], object], logged: type[BaseException]) -> None:
        try:
            callback(self)
        except logged as error:
            log.error("job_callback_failed", job=self._id, exc_info=error)

    # The dispatcher's side. It holds `_condition`.

    def _move(self, status: JobStatus) -> None:
        before, dispatcher, steps = self._status, self._dispatcher, self._steps
        assert status in MOVES[before], f"{self} cannot go from {before} to {status}"
        counts = dispatcher.table.counts  # No lock: threads do not switch inside these updates.
        counts[status] += 1
        if before in UNDER_WAY:
            counts[before] -= 1
        steps += (status, dispatcher.wall_time())
        if len(steps) > 2 * KEPT_STEPS:
            del steps[2:4]
        self._status = status

    def _resolve(self, is_cancelled: bool) -> None:
        self._state = "CANCELLED_AND_NOTIFIED" if is_cancelled else "FINISHED"
        for waiter in self._watchers or ():
            if is_cancelled:
                waiter.add_cancelled(self)
            elif self._exception is None:
                waiter.add_result(self)
            else:
                waiter.add_exception(self)
        if self._sleepers:
            wake_all(self._sleepers)

    def _has_succeeded(self) -> bool:
        return self._state == "FINISHED" and self._exception is None

    def _root_error(self) -> BaseException | None:
        return self._cause if self._exception is None else self._exception


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)
