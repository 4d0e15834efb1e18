"""Jobs that are queued together, and stop or are undone together."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from supervisors.lowlevel import Timer, Waiters, block, summary, suspend, wake_all
from tasc.errors import GroupFailed, InvalidSetting, TascError
from tasc.jobs.dispatcher import AnyJob, Dispatcher, Needs, follow_up
from tasc.jobs.lifecycle import (
    CANCELLED,
    DOING,
    ENDS,
    ERROR,
    QUEUED,
    SUCCESS,
    UNDO_FAILED,
    UNDOING,
    UNDONE,
    JobStatus,
)
from tasc.jobs.ordering import Jobs, make_job
from tasc.jobs.rollback import Rollback, survey

if TYPE_CHECKING:
    from tasc.jobs.pool import Pool

OnError = Literal["continue", "stop", "undo"]

_NOT_QUEUED = "the group is not queued until its `with` block ends; wait after it"


class Group:
    """What `pool.group()` returns. Its members are queued when the `with` block ends."""

    def __init__(self, pool: Pool, dispatcher: Dispatcher, on_error: OnError) -> None:
        self._pool: Pool | None = pool  # A standalone pool shuts down when it is dropped.
        self._dispatcher = dispatcher
        self._on_error = on_error
        self._status = QUEUED
        self._was_entered = self._is_stopping = self._is_out_of_time = False
        self._open_on: int | None = None
        """The thread that is inside the `with` block."""
        self._members: list[AnyJob] = []
        self._needs: list[Needs] = []
        self._unended = 1  # The block itself counts as one.
        self._first_failure: AnyJob | None = None
        self._unknown: list[AnyJob] = []
        self._rollback: Rollback | None = None
        self._timer: Timer | None = None
        self._sleepers: Waiters = []
        self._lock = threading.RLock()  # Members end on many threads, and one must be the last.

    def __repr__(self) -> str:
        return f"<Group of {len(self._members)} jobs: {self._status}>"

    @property
    def status(self) -> JobStatus:
        """`queued`, `doing` or `undoing`, and then how it ended."""
        return self._status

    @property
    def jobs(self) -> tuple[AnyJob, ...]:
        return tuple(self._members)

    def queue(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        after: Jobs = None,
        after_done: Jobs = None,
        **options: Any,
    ) -> AnyJob:
        """Add a member. It takes the options of `Pool.queue`, less `key`."""
        if options.get("key") is not None:
            remedy = "a member cannot be shared; queue it on the pool, and pass it as after="
            raise InvalidSetting("key", options["key"], remedy)
        job, needs = make_job(self._dispatcher, function, args, kwargs, after, after_done, options)
        with self._lock:
            if self._open_on is None:
                raise TascError("members are added inside `with pool.group() as group:`")
            job._group = self
            self._unended += 1
            self._members.append(job)
            self._needs.append(needs)
        return job

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the group has ended, and say whether it has."""
        if not self._has_ended():
            self._check_will_end()
            if timeout != 0:
                self._dispatcher.env.loop.forbid_blocking("wait()", "await group")
        return block(self._sleepers, self._has_ended, timeout)

    def result(self, timeout: float | None = None) -> list[Any]:
        """The members' results, in their order. Raises `GroupFailed` or `TimeoutError`."""
        if not self.wait(timeout):
            raise TimeoutError(f"the group is still {self._status}")
        if self._status is not SUCCESS:
            raise self._failure()
        return [job._result for job in self._members]

    def __await__(self) -> Generator[Any, None, list[Any]]:
        if not self._has_ended():
            self._check_will_end()
            yield from suspend(self._sleepers, self._has_ended).__await__()
        return self.result()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise TascError("a group is queued once; make another with pool.group()")
        self._was_entered, self._open_on = True, threading.get_ident()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._lock:
            self._open_on, needs, self._needs = None, self._needs, []
        self._dispatcher.table.groups[self] = None
        try:
            if error is None:
                if (first := self._first_failure) is not None:  # Cancelled inside the block.
                    follow_up(self._stop_for(first))
                self._dispatcher.admit(list(zip(self._members, needs, strict=True)))
                self._status = DOING
        finally:
            if self._status is QUEUED:
                follow_up(self._withdraw_members("since its group was never queued"))
            self._pool = None
            self._count_one_end()

    # The dispatcher's side

    def _bar_starts(self) -> None:
        """A member is failing. Others could start between its end and `_hear_of`."""
        self._is_stopping = self._on_error != "continue"

    def _hear_of(self, job: AnyJob) -> list[AnyJob]:
        """A member has ended. Returns those that this cancels."""
        cancelled = []
        if not job._has_succeeded():
            with self._lock:
                is_first = self._first_failure is None
                self._first_failure = job if is_first else self._first_failure
            if is_first:
                cancelled = self._stop_for(job)
        self._count_one_end()
        return cancelled

    def _give_up(self) -> None:
        """The pool has stopped."""
        with self._lock:
            self._is_out_of_time = True
            rollback = self._rollback
        if rollback is None:
            self._reconsider()
        else:
            rollback.give_up()

    def _reconsider(self) -> None:
        """Begin the undo, unless the outcome of an abandoned member may yet become known."""
        dispatcher = self._dispatcher
        with self._lock:
            if self._status is not UNDOING or self._rollback is not None:
                return
            if self._timer is not None:
                self._timer.cancel()
            effects, system = survey(self._members), dispatcher.env.system
            if system.clock.monotonic() < effects.wait_until and not self._is_out_of_time:
                self._timer = system.timers.at(
                    effects.wait_until, system.workers.submit, self._reconsider
                )
                return
            self._unknown = effects.unknown
            self._rollback = rollback = Rollback(dispatcher, effects.to_undo, self._end_undo)
            is_out_of_time = self._is_out_of_time
        for job in effects.unknown:
            dispatcher.log(logging.ERROR, "job_outcome_unknown", job)
        if is_out_of_time:
            rollback.give_up()
        else:
            rollback.undo_next()

    def _stop_for(self, failure: AnyJob) -> list[AnyJob]:
        if not self._is_stopping:
            return []
        return self._withdraw_members(f"since {failure} of its group did not succeed")

    def _withdraw_members(self, why: str) -> list[AnyJob]:
        return [each for job in self.jobs for each in self._dispatcher.withdraw(job, why)]

    def _count_one_end(self) -> None:
        with self._lock:
            self._unended -= 1
            if self._unended:
                return
            if self._status is QUEUED:
                self._end(CANCELLED)
            elif self._first_failure is None:
                self._end(SUCCESS)
            elif self._on_error != "undo":
                self._end(ERROR if self._failed_members() else CANCELLED)
            else:
                self._status = UNDOING
        self._reconsider()

    def _end_undo(self) -> None:
        assert self._rollback is not None
        self._end(UNDO_FAILED if self._unknown or self._rollback.errors else UNDONE)

    def _end(self, status: JobStatus) -> None:
        with self._lock:
            if self._status in ENDS:
                return
            for job in self._members:
                with job._condition:
                    self._dispatcher.table.archive(job)
                    job._group, job._abandoned = None, ()
            self._status = status
        wake_all(self._sleepers)
        self._dispatcher.table.groups.pop(self, None)
        self._dispatcher.check_idle()

    def _has_ended(self) -> bool:
        return self._status in ENDS

    def _check_will_end(self) -> None:
        self._dispatcher.env.forbid_inherited()
        if self._open_on is not None or not self._was_entered:
            raise TascError(_NOT_QUEUED)

    def _forbid_waiting_inside(self) -> None:
        if self._open_on == threading.get_ident():
            raise TascError(_NOT_QUEUED)

    def _failed_members(self) -> list[AnyJob]:
        return [job for job in self._members if job._exception is not None]

    def _failure(self) -> GroupFailed:
        # Through `exception`, which marks each failure as read.
        errors: dict[AnyJob, Any] = {job: job.exception() for job in self._failed_members()}
        undo_errors = {} if self._rollback is None else dict(self._rollback.errors)
        first = self._first_failure
        facts = [f"{job} failed with {summary(error)}" for job, error in errors.items()][:5]
        if not facts and first is not None:
            facts = [f"{first} was cancelled {first._cancel_reason}"]
        facts += [f"the undo of {j} failed with {summary(e)}" for j, e in undo_errors.items()][:5]
        facts += [f"the outcome of {job} is unknown" for job in self._unknown][:5]
        why = "; ".join(facts) or "it was never queued"
        error = GroupFailed(f"the group ended {self._status}: {why}")
        error.status, error.unknown = self._status, tuple(self._unknown)
        error.errors, error.undo_errors = errors, undo_errors
        error.__cause__ = None if first is None else first._root_error()
        return error
