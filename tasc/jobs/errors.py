"""What a group raises."""

from collections.abc import Mapping
from typing import Any

from supervisors.lowlevel import summary
from tasc.errors import TascError
from tasc.jobs.future import JobFuture
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import JobStatus

Failures = Mapping[Job[Any], BaseException]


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
    facts = [f"{job} failed with {summary(each)}" for job, each in errors.items()][:5] or [reason]
    facts += [f"the undo of {j} failed with {summary(e)}" for j, e in undo_errors.items()][:5]
    facts += [f"the outcome of {job} is unknown" for job in unknown][:5]
    error = GroupFailed(f"the group ended {status}: {'; '.join(facts)}")
    error.status, error.unknown = status, unknown
    error.errors, error.undo_errors = errors, undo_errors
    error.__cause__ = None if first is None else first.error
    return error
