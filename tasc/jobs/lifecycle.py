"""The statuses of a job, the moves between them, and what follows a failed attempt.

Nothing here reads a clock, takes a lock or calls a job's functions.
"""

import logging
import random
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from tasc import names, options
from tasc.errors import TascError, WorkerDied
from tasc.execution.call import Aborted
from tasc.jobs.settings import ErrorKinds, JobSettings
from tasc.options import Duration, format_duration, to_seconds

KEPT_STEPS = 100
KEPT_ERRORS = 20

_random = random.SystemRandom()  # Neither reads nor disturbs the application's seed.


class JobStatus(StrEnum):
    """Where a job or a group is in its life. Each member equals its text, such as `"doing"`."""

    QUEUED = "queued"
    DELAYED = "delayed"
    BLOCKED = "blocked"
    WAITING = "waiting"
    RESCHEDULE = "reschedule"
    DOING = "doing"
    RETRYING = "retrying"
    SUCCESS = "success"
    ERROR = "error"
    CANCELLED = "cancelled"
    UNDOING = "undoing"
    UNDONE = "undone"
    UNDO_FAILED = "undo_failed"
    PURGED = "purged"


QUEUED = JobStatus.QUEUED
DELAYED = JobStatus.DELAYED
BLOCKED = JobStatus.BLOCKED
WAITING = JobStatus.WAITING
RESCHEDULE = JobStatus.RESCHEDULE
DOING = JobStatus.DOING
RETRYING = JobStatus.RETRYING
SUCCESS = JobStatus.SUCCESS
ERROR = JobStatus.ERROR
CANCELLED = JobStatus.CANCELLED
UNDOING = JobStatus.UNDOING
UNDONE = JobStatus.UNDONE
UNDO_FAILED = JobStatus.UNDO_FAILED
PURGED = JobStatus.PURGED

MOVES: dict[JobStatus, dict[JobStatus, str]] = {
    QUEUED: {DELAYED: "delay or at", BLOCKED: "a dependency", WAITING: "", CANCELLED: ""},
    DELAYED: {BLOCKED: "a dependency", WAITING: "its time", CANCELLED: ""},
    BLOCKED: {WAITING: "dependencies ended", DELAYED: "debounce", CANCELLED: ""},
    WAITING: {
        DOING: "a free worker",
        RESCHEDULE: "reschedule_if",
        DELAYED: "debounce",
        CANCELLED: "",
    },
    RESCHEDULE: {WAITING: "backoff", CANCELLED: ""},
    DOING: {
        SUCCESS: "returned",
        WAITING: "given back unstarted",
        RETRYING: "retries remain",
        RESCHEDULE: "Reschedule",
        ERROR: "failed",
        CANCELLED: "abort()",
    },
    RETRYING: {WAITING: "backoff", CANCELLED: ""},
    SUCCESS: {UNDOING: "its group failed", PURGED: ""},
    ERROR: {UNDOING: "in doubt", QUEUED: "retry()", PURGED: ""},
    CANCELLED: {UNDOING: "in doubt", QUEUED: "retry()", PURGED: ""},
    UNDOING: {UNDONE: "undo returned", UNDO_FAILED: "undo failed"},
    UNDONE: {PURGED: ""},
    UNDO_FAILED: {UNDOING: "resume()", PURGED: ""},
    PURGED: {},
}
"""From each status, where a job may go and why."""

ENDS = frozenset(status for status, moves in MOVES.items() if PURGED in moves)
UNDER_WAY = frozenset(MOVES) - ENDS - {QUEUED, PURGED}
CANCELLABLE = frozenset(status for status, moves in MOVES.items() if CANCELLED in moves) - {DOING}


def diagram() -> str:
    """The table as a Mermaid state diagram, for the manual."""
    lines = ["stateDiagram-v2", f"    [*] --> {QUEUED}"]
    for source, moves in MOVES.items():
        for to, why in moves.items():
            arrow = f"    {source} --> {to}"
            lines.append(f"{arrow}: {why}" if why else arrow)
    return "\n".join(lines)


@dataclass(slots=True, eq=False)
class JobState:
    """Where a job is in its lifecycle."""

    status: JobStatus = QUEUED
    attempts: int = 0
    due: float = 0.0
    """A wall time. 0 says that it was due at once."""
    blockers: dict[Any, bool] | None = None
    """The dependencies that have not ended, each with whether it must succeed."""
    cancel_reason: str | None = None
    """Why it is cancelled, or will be if its running attempt fails."""
    error_text: str | None = None
    steps: tuple[Any, ...] = ()
    """Each status and its wall time in turn: the first step, and the latest ones."""

    def move(self, status: JobStatus, now: float) -> None:
        assert status in MOVES[self.status], f"a job cannot go from {self.status} to {status}"
        steps = self.steps
        if len(steps) >= 2 * KEPT_STEPS:
            steps = steps[:2] + steps[4:]
        # No call follows, so neither an interrupt nor another thread can come in between.
        self.steps, self.status = steps + (status, now), status  # noqa: RUF005
        if status is DOING:
            self.attempts += 1
        elif status is SUCCESS and self.error_text is not None:
            self.error_text = None

    def unblock(self, dependency: object) -> bool:
        """A dependency has ended. Says whether it had to succeed."""
        return self.blockers is not None and self.blockers.pop(dependency, False)

    def take_blockers(self) -> dict[Any, bool]:
        blockers, self.blockers = self.blockers, None
        return blockers or {}


class Reschedule(TascError):
    """Raise it in a job to run it again after `delay`, or its `backoff`. It spends no attempt."""

    def __init__(self, delay: Duration | None = None) -> None:
        super().__init__(delay)
        self.seconds = None if delay is None else options.read_one("delay", delay, to_seconds)

    def __str__(self) -> str:
        return "" if self.seconds is None else f"after {format_duration(self.seconds)}"


class NoRetry(TascError):
    """Raise it in a job to fail it for good, whatever retries remain."""


class Verdict(NamedTuple):
    """What follows an attempt that failed, and what is logged of it."""

    status: JobStatus
    """With `RESCHEDULE` the attempt is not counted, and nothing is logged."""
    delay: float
    level: int
    event: str
    fields: dict[str, object]


def after_failure(
    settings: JobSettings, error: BaseException, attempt: int, is_undo: bool
) -> Verdict:
    """For a job or its undo, in memory or stored."""
    if isinstance(error, Reschedule):
        delay = settings.first_wait if error.seconds is None else error.seconds
        return Verdict(RESCHEDULE, delay, logging.NOTSET, "", {})
    if _is_retried(settings, error, attempt, is_undo):
        delay = settings.retry_backoff().delay(attempt)
        delay *= 1 - _random.uniform(0, settings.JITTER)
        event = "undo_attempt_failed" if is_undo else "job_attempt_failed"
        fields = {"attempt": attempt, "error": error}
        return Verdict(RETRYING, delay, logging.WARNING, event, fields)
    status, event = (UNDO_FAILED, "undo_failed") if is_undo else (ERROR, "job_failed")
    fields = {"attempts": attempt, "error": error, "exc_info": error}
    return Verdict(status, 0.0, logging.ERROR, event, fields)


def _is_retried(settings: JobSettings, error: BaseException, attempt: int, is_undo: bool) -> bool:
    if isinstance(error, NoRetry):
        return False
    if is_undo:
        retries = settings.retries if settings.undo_retries is None else settings.undo_retries
        return attempt <= retries and isinstance(error, Exception)
    return attempt <= settings.retries and _is_among(error, settings.retry_on)


def leaves_doubt(settings: JobSettings, error: BaseException | None) -> bool:
    """May an attempt that ended so have had its effect?"""
    if error is None:
        return False
    # A killed process, or a call that was stopped from outside, may have been half way through.
    if isinstance(error, WorkerDied | Aborted) or not isinstance(error, Exception):
        return True
    if settings.doubt_on is None:
        return settings.undo_unknown is not None and isinstance(error, TimeoutError)
    return _is_among(error, settings.doubt_on)


def _is_among(error: BaseException, kinds: ErrorKinds) -> bool:
    return any(_is_of_kind(error, kind) for kind in kinds)


def _is_of_kind(error: BaseException, kind: type[BaseException] | str) -> bool:
    if not isinstance(kind, str):
        return isinstance(error, kind)
    # Jobs of format 1 name a class without its module.
    return any(kind in (names.dotted_path(each), each.__name__) for each in type(error).__mro__)
