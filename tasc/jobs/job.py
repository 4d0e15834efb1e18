"""A job, as its caller holds it: a future that is a view of its pool's record."""

from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from datetime import UTC, datetime
from typing import Any, NamedTuple, NoReturn, TypeVar

from supervisors.lowlevel import block, suspend
from tasc.errors import TascError
from tasc.jobs.future import JobFuture
from tasc.jobs.lifecycle import CANCELLED, DOING, JobStatus
from tasc.jobs.waiting import giving_way

T = TypeVar("T")
R = TypeVar("R")

_NOT_YOURS = "only its pool can start or end a job; use cancel() or abort()"


class Step(NamedTuple):
    status: JobStatus
    at: datetime


class Job(Future[T]):
    """A `concurrent.futures.Future` with a lifecycle. It is done when its last attempt ends."""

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
        """That of its function or handler."""
        return self._record.name

    @property
    def args(self) -> tuple[Any, ...]:
        """A job in memory lets go of these, and of `kwargs`, when it ends."""
        return self._record.arguments()[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._record.arguments()[1]

    @property
    def status(self) -> JobStatus:
        with self._record.look().lock:  # So that an end is never seen before the future is done.
            return self._record.status

    @property
    def attempts(self) -> int:
        return self._record.look().attempts

    @property
    def history(self) -> tuple[Step, ...]:
        """Each `status` with its time `at`: the first, and the last 99."""
        steps = self._record.look().steps
        return tuple(map(Step, steps[::2], (datetime.fromtimestamp(at, UTC) for at in steps[1::2])))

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
        raise TascError(
            f"{self} is in memory, and only a durable job can be retried; queue it anew"
        )

    async def acancel(self) -> bool:
        return await self._without_blocking(self.cancel)

    async def aabort(self) -> bool:
        return await self._without_blocking(self.abort)

    async def aretry(self) -> None:
        await self._without_blocking(self.retry)

    async def _without_blocking(self, call: Callable[[], R]) -> R:
        return call()

    def cancelled(self) -> bool:
        return self._record.look().ended_as is CANCELLED

    def running(self) -> bool:
        return self._record.look().status is DOING

    def done(self) -> bool:
        return self._record.look().ended_as is not None

    def result(self, timeout: float | None = None) -> T:
        error = self.exception(timeout)
        if error is not None:
            try:
                raise error
            finally:
                del self, error  # The traceback holds this frame.
        result: T = self._record.result
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        record = self._record
        if record.ended_as is None:
            needed = record.prepare_wait(timeout, "result()")
            if timeout != 0 and record.ended_as is None:
                with giving_way(needed):
                    block(record.waiters(), lambda: record.ended_as, timeout)
            if record.ended_as is None:
                raise TimeoutError(f"{self} is still {record.status}")
        if record.ended_as is CANCELLED:
            why = record.cancel_reason
            raise CancelledError(f"{self} was cancelled {why}") from record.error
        if record.error is not None:
            record.mark_read()
        return record.error

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        self._record.add_callback(lambda: fn(self))

    def set_running_or_notify_cancel(self) -> NoReturn:
        raise InvalidStateError(_NOT_YOURS)

    def set_result(self, result: T) -> NoReturn:
        raise InvalidStateError(_NOT_YOURS)

    def set_exception(self, exception: BaseException | None) -> NoReturn:
        raise InvalidStateError(_NOT_YOURS)

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for the result. A waiter that gives up does not cancel the job."""
        if (record := self._record).ended_as is None:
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
        return self._record.future_waiters()


def record_of(job: Job[Any]) -> JobFuture:
    return job._record
