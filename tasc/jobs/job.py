"""`Job`, the future that a caller holds, and the records that it and a `Group` are views of."""

from __future__ import annotations

import contextlib
import math
from _thread import RLock
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, Self, TypeVar

from supervisors.lowlevel import Waiters, summary, suspend, wake_all
from tasc.errors import TascError
from tasc.execution.call import block_unless_aborted, running_call
from tasc.execution.env import twin
from tasc.jobs.lifecycle import CANCELLED, DOING, SUCCESS, JobState, JobStatus
from tasc.jobs.partitions import Seat, forbid_waiting_behind_caller
from tasc.log import log

T = TypeVar("T")
Failures = Mapping["Job[Any]", BaseException]

MAX_WAITING = 1000
"""How many of a pool's jobs may give way at once, since each keeps a thread."""

NOT_QUEUED = "the group is not queued until its `with` block ends; wait after it"
NOT_OPEN = "members are added inside `with pool.group() as group:`"
REPEATED = "since a group with this key was queued before"
_NOT_YOURS = "only its pool can start or end a job; use cancel() or abort()"


class Step(NamedTuple):
    """A status that a job has had, and when it began."""

    status: JobStatus
    at: datetime


class FailedAttempt(NamedTuple):
    """One failed attempt of a job.

    One that was lost with its node spends no retry, so the next has the same number.
    """

    attempt: int
    node: str
    at: datetime
    error: BaseException


class Job(Future[T]):
    """A `concurrent.futures.Future` with a lifecycle. It is done when its last attempt ends.

    A coroutine can `await` it, and has `acancel`, `aabort` and `aretry`.
    """

    def __init__(self, record: JobFuture) -> None:
        # `Future.__init__` makes a `Condition`, which is slow and weighs more than the rest.
        self._record = record

    def __repr__(self) -> str:
        return f"<Job {self.id} {self._record.name}: {self._record.status}>"

    def __str__(self) -> str:
        return str(self._record)

    @property
    def id(self) -> Any:
        """A number that is unique in this process. A durable job's is text, a UUID."""
        return self._record.id

    @property
    def name(self) -> str:
        """The name of its function, such as `mail.send`."""
        return self._record.name

    @property
    def partition(self) -> str | None:
        """Its partition as text, if it has one."""
        return self._record.look().partition

    @property
    def args(self) -> tuple[Any, ...]:
        """Its positional arguments. A job in memory lets go of them when it ends."""
        return self._record.arguments()[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        """Its keyword arguments. A job in memory lets go of them when it ends."""
        return self._record.arguments()[1]

    @property
    def status(self) -> JobStatus:
        """Where it is in its life now."""
        with self._record.look().lock:  # So that an end is never seen before the future is done.
            return self._record.status

    @property
    def attempts(self) -> int:
        """How many attempts have begun."""
        return self._record.look().attempts

    @property
    def history(self) -> tuple[Step, ...]:
        """Each `status` with its time `at`: the first, and the last 99."""
        steps = self._record.look().steps
        times = (datetime.fromtimestamp(at, UTC) for at in steps[1::2])
        return tuple(map(Step, steps[::2], times))

    @property
    def progress(self) -> Any:
        """What it last gave to `tasc.current().save_progress`, or else `None`."""
        return self._record.look().saved_progress()

    @property
    def errors(self) -> tuple[FailedAttempt, ...]:
        """Its last 20 failed attempts, oldest first."""
        return self._record.look().failed_attempts()

    def cancel(self) -> bool:
        """Cancel the job unless an attempt is running or it has ended. True if it is cancelled."""
        self._record.cancel(aborts=False)
        return self.cancelled()

    def abort(self) -> bool:
        """Like `cancel`, and a running attempt is ended as at a timeout."""
        self._record.cancel(aborts=True)
        return self.cancelled()

    def retry(self) -> None:
        """Queue a durable job that failed or was cancelled again, with all its retries."""
        self._record = self._record.retry(self)

    def _uses_store(self) -> bool:
        return self._record.is_durable

    acancel = twin(cancel, _uses_store)
    aabort = twin(abort, _uses_store)
    aretry = twin(retry, _uses_store)

    def cancelled(self) -> bool:
        """True if it ended as `cancelled`."""
        return self._record.look().ended_as is CANCELLED

    def running(self) -> bool:
        """True while an attempt runs."""
        return self._record.look().status is DOING

    def done(self) -> bool:
        """True once it has succeeded, failed for good or been cancelled."""
        return self._record.look().ended_as is not None

    def result(self, timeout: float | None = None) -> T:
        """Wait for its result, for at most `timeout` seconds.

        Raises the job's error, `CancelledError` if it was cancelled, or `TimeoutError`.
        """
        error = self.exception(timeout)
        if error is not None:
            try:
                raise error
            finally:
                del self, error  # The traceback holds this frame.
        result: T = self._record.result
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Like `result`, but it returns the job's error, or `None` after a success."""
        record = self._record
        if record.ended_as is None:
            needed = record.prepare_wait(timeout, "result()")
            if timeout != 0 and record.ended_as is None:
                with giving_way(needed):
                    block_unless_aborted(record.waiters(), lambda: record.ended_as, timeout)
            if record.ended_as is None:
                raise TimeoutError(f"{self} is still {record.status}")
        if record.ended_as is CANCELLED:
            why = record.cancel_reason
            raise CancelledError(f"{self} was cancelled {why}") from record.error
        if record.error is not None:
            record.mark_read()
        return record.error

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Have `fn(job)` called once it is done, or now if it is."""
        self._record.add_callback(lambda: fn(self))

    def set_running_or_notify_cancel(self) -> NoReturn:
        """Refused: only its pool starts a job."""
        raise InvalidStateError(_NOT_YOURS)

    def set_result(self, result: T) -> NoReturn:
        """Refused: only its pool ends a job."""
        raise InvalidStateError(_NOT_YOURS)

    def set_exception(self, exception: BaseException | None) -> NoReturn:
        """Refused: only its pool ends a job."""
        raise InvalidStateError(_NOT_YOURS)

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for the result. A waiter that gives up does not cancel the job."""
        record = self._record
        if record.ended_as is None:
            with giving_way(record.prepare_wait(None, None)):
                yield from suspend(record.waiters(), lambda: record.ended_as).__await__()
        return self.result()

    # `concurrent.futures.wait` and `as_completed` read these three, and use the first as a lock.

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        return self._record.lock

    @property
    def _state(self) -> str:  # type: ignore[override]
        if (ended_as := self._record.ended_as) is None:
            return "PENDING"
        return "CANCELLED_AND_NOTIFIED" if ended_as is CANCELLED else "FINISHED"

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        forbid_waiting_behind_caller(self._record)
        return self._record.future_waiters()


@dataclass(slots=True, eq=False, repr=False, init=False, kw_only=True)
class JobFuture(JobState):
    """The part of a job that its callers wait on, wherever the job itself is kept.

    A subclass sets every field, and answers its `Job` through the methods up to `mark_read`.
    """

    is_durable: ClassVar[bool]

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

    @property
    def partition(self) -> str | None:
        raise NotImplementedError

    def needs(self, seat: Seat) -> bool:
        """Is it in that partition, or does it wait for a job that is?"""
        raise NotImplementedError

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        raise NotImplementedError

    def saved_progress(self) -> Any:
        raise NotImplementedError

    def failed_attempts(self) -> tuple[FailedAttempt, ...]:
        raise NotImplementedError

    def cancel(self, aborts: bool) -> None:
        raise NotImplementedError

    def retry(self, handle: Job[Any]) -> JobFuture:
        """Returns the record that `handle` is a view of from now on."""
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
            elif status is SUCCESS:
                waiter.add_result(handle)
            else:
                waiter.add_exception(handle)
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


def record_of(job: Job[Any]) -> JobFuture:
    return job._record


class JobSummary(NamedTuple):
    """A job without its arguments or its result."""

    id: Any
    name: str
    status: JobStatus
    attempts: int
    at: float
    error: str | None
    partition: str | None
    share: tuple[float, float] | None = None
    """Its progress, if that is a pair `(done, total)`."""


def as_share(progress: object) -> tuple[float, float] | None:
    match progress:
        case [int() | float() as done, int() | float() as total] if 0 <= done <= total < math.inf:
            return done, total
    return None


@contextlib.contextmanager
def giving_way(needed: object = None) -> Iterator[None]:
    """Around a wait: if the caller is a job, another may run in its place.

    `needed` is the executor in which the awaited work has yet to start. A job of that executor
    always gives way, or it might hold the very slot that the work is waiting for.
    """
    call = running_call.get(None)
    if (
        call is None
        or not call.lends_slot
        or (call.executor is not needed and call.executor.slots.lent >= MAX_WAITING)
    ):
        yield
    else:
        with call.lending_slot():
            yield


class GroupRecord(Protocol):
    """What a `Group` reads and waits on. `look` and `prepare_wait` are as in `JobFuture`."""

    id: Any
    status: JobStatus
    ended_as: JobStatus | None

    def look(self) -> Self: ...
    def has_ended(self) -> bool: ...
    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object: ...
    def waiters(self) -> Waiters: ...
    def jobs(self) -> tuple[Job[Any], ...]: ...
    def failure(self) -> BaseException: ...


class GroupFailed(TascError):
    """A group did not succeed. Its first failure is the `__cause__`."""

    status: JobStatus
    errors: Failures
    """The members that failed."""
    undo_errors: Failures
    """The members whose undo failed."""
    unknown: tuple[Job[Any], ...]
    """The members that were cut short, and may or may not have had their effect."""


def group_failed(
    status: JobStatus,
    errors: Failures,
    undo_errors: Failures,
    unknown: tuple[Job[Any], ...],
    first: JobFuture | None,
) -> GroupFailed:
    """`first` is the first member that did not succeed."""
    reason = f"{first} was cancelled {first.cancel_reason}" if first else "it was never queued"
    failed = [f"{job} failed with {summary(each)}" for job, each in errors.items()]
    stuck = [f"the undo of {job} failed with {summary(each)}" for job, each in undo_errors.items()]
    in_doubt = [f"the outcome of {job} is unknown" for job in unknown]
    facts = (failed[:5] or [reason]) + stuck[:5] + in_doubt[:5]
    error = GroupFailed(f"the group ended {status}: {'; '.join(facts)}")
    error.status, error.unknown = status, unknown
    error.errors, error.undo_errors = errors, undo_errors
    error.__cause__ = None if first is None else first.error
    return error
