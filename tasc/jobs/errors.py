"""What a group raises."""

from collections.abc import Mapping
from typing import Any

from tasc.errors import TascError
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import JobStatus


class GroupFailed(TascError):
    """A group did not succeed. Its first failure is the `__cause__`."""

    status: JobStatus
    errors: Mapping[Job[Any], BaseException]
    """The members that failed."""
    undo_errors: Mapping[Job[Any], BaseException]
    """The members whose undo failed."""
    unknown: tuple[Job[Any], ...]
    """The members that were cut short, and may or may not have had their effect."""
