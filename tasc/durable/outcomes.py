"""A job that this node has claimed, and what the store is told of its attempt.

Nothing here reads a clock or takes a lock. The rows are those of `tasc.durable.sql.running`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tasc.durable.values import write_error
from tasc.errors import StoreError
from tasc.execution.call import Call
from tasc.jobs.lifecycle import RESCHEDULE, RETRYING, SUCCESS, UNDONE, JobStatus
from tasc.jobs.next_attempt import after_failed_undo, after_failure, leaves_doubt
from tasc.jobs.settings import JobSettings

MAX_UNREADABLE_WAIT = 60.0
MIN_RESCHEDULE = 0.001
"""With no wait at all, a manual clock would never get past a job that always reschedules."""
NO_GROUP = -1


class Unreadable(StoreError):
    """This node's handlers or types do not fit the job. Another node's may."""


UNREADABLE = Unreadable.__name__
"""The class name in the stored error of a job that a node has put back."""


@dataclass(slots=True, eq=False)
class Claim:
    """The first fields are a row of `READ_CLAIMED`."""

    id: str
    token: int
    """The value of the column `claim` under which this attempt runs."""
    pool: str
    name: str
    attempts: int
    first_due: float
    is_suspect: int
    undo: int
    """As in the table, or `NO_GROUP`."""
    retention: float | None
    options: str | None
    args: str | None
    takes: str | None
    own_outcome: str | None
    own_result: str | None
    owner: Any = None
    """Its `Consumer`."""
    settings: JobSettings = JobSettings()  # noqa: RUF009  # It is frozen.
    results: dict[str, str | None] | None = None
    """Of the jobs among its arguments."""
    call: Call | None = None
    error: BaseException | None = None
    is_cut_off: bool = False

    @property
    def is_undo(self) -> bool:
        return self.own_outcome is not None

    @property
    def may_need_undo(self) -> bool:
        return self.undo > 0 and self.own_outcome is None

    def begin(self, owner: object, results: dict[str, str | None]) -> None:
        self.owner, self.results = owner, results
        self.attempts -= 1  # The store counts the attempt that is about to be made.

    def use(self, settings: JobSettings) -> None:
        self.settings = settings

    def make(self, call: Call) -> Call:
        self.call = call
        return call

    def cut_off(self) -> None:
        self.is_cut_off = True


class Effect(NamedTuple):
    """What is known of an attempt that is over. It counts even if the attempt's claim is gone."""

    id: str
    claim: int
    result: str | None
    doubt: int


class Report(NamedTuple):
    """A row of `REPORT_OTHER`."""

    id: str
    claim: int
    status: JobStatus
    delay: float = 0.0
    refunded_attempts: int = 0
    error: str | None = None
    doubt: int = 0
    late_return_wait: float | None = None
    """Given if the attempt may still be running."""


class Outcome(NamedTuple):
    claim: Claim | None
    status: JobStatus
    row: tuple[Any, ...]
    effect: Effect | None = None
    size: int = 0


def succeeded(claim: Claim, result: str, keep: float) -> Outcome:
    if claim.own_outcome is not None:
        return _other(claim, UNDONE)
    kept = max(keep, claim.retention or 0) if claim.undo == NO_GROUP else None
    effect = Effect(claim.id, claim.token, result, 0) if claim.undo > 0 else None
    return Outcome(claim, SUCCESS, (claim.id, claim.token, result, kept), effect, len(result))


def failed(claim: Claim, error: BaseException, has_begun: bool, is_abandoned: bool) -> Outcome:
    settings = claim.settings
    decide = after_failed_undo if claim.is_undo else after_failure
    status, delay = decide(settings, error, claim.attempts + 1)
    if status is RESCHEDULE:
        return rescheduled(claim, delay)
    matters = has_begun and claim.may_need_undo
    doubt = matters and not is_abandoned and leaves_doubt(settings, error)
    wait = settings.late_return_timeout if matters and is_abandoned else None
    return _other(claim, status, delay, False, write_error(error), doubt, wait, not is_abandoned)


def rescheduled(claim: Claim, delay: float) -> Outcome:
    return _other(claim, RESCHEDULE, max(delay, MIN_RESCHEDULE), is_refunded=True)


def unreadable(claim: Claim, error: Unreadable) -> Outcome:
    wait = min(2.0 ** min(claim.token // 2, 10), MAX_UNREADABLE_WAIT)  # A try adds 2 to the token.
    return _other(claim, RESCHEDULE, wait, True, write_error(error.with_traceback(None)))


def released(claim: Claim, has_begun: bool, is_over: bool) -> Outcome:
    """The node is stopping or has lost the claim, which is no fault of the job's."""
    may_still_act = has_begun and not is_over and claim.may_need_undo
    wait = claim.settings.late_return_timeout if may_still_act else None
    return _other(claim, RETRYING, 0.0, True, None, has_begun, wait, is_over)


def never_received(id: str, token: int) -> Outcome:
    """For a claim that was committed, though the answer did not reach this node."""
    return Outcome(None, RETRYING, Report(id, token, RETRYING, refunded_attempts=1))


def _other(
    claim: Claim,
    status: JobStatus,
    delay: float = 0.0,
    is_refunded: bool = False,
    error: str | None = None,
    doubt: bool = False,
    late_return_wait: float | None = None,
    is_over: bool = True,
) -> Outcome:
    id, token = claim.id, claim.token
    row = Report(id, token, status, delay, int(is_refunded), error, int(doubt), late_return_wait)
    effect = Effect(id, token, None, int(doubt)) if is_over and claim.may_need_undo else None
    return Outcome(claim, status, row, effect, len(error or ""))
