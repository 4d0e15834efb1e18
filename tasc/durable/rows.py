"""A job or a group, as it was read from the store."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from supervisors.lowlevel import summary
from tasc.durable.values import given_options, read_error
from tasc.jobs.lifecycle import CANCELLED, QUEUED, UNDO_FAILED, UNDOING, UNDONE, JobStatus
from tasc.jobs.settings import LATE_RETURN_TIMEOUT
from tasc.jobs.state import KEPT_STEPS
from tasc.jobs.views import JobSummary
from tasc.settings.durations import to_seconds

GROUP_NAME = "(group)"

_STATUSES = {each.value: each for each in JobStatus} | {"open": JobStatus.DOING}
_STEP = re.compile(r"([a-z_]+)@(\d+(?:\.\d+)?)(?!\S)")


class JobRow(NamedTuple):
    id: str
    version: str
    """It changes at each move."""
    pool: str
    handler: str | None
    status_text: str
    outcome: str | None
    attempts: int
    error: str | None
    undo_error: str | None
    reason: str | None
    history: str
    group: str | None
    undo: int
    is_unknown: int | None
    lost: int
    due: float
    options: str | None
    group_outcome: str | None
    args: str | None = None
    takes: str | None = None
    result: str | None = None
    priority: int = 0
    first_due: float = 0.0

    @property
    def at(self) -> float | None:
        """The time that it was queued for, unless that was at once."""
        return self.first_due if self.history.startswith("delayed@") else None

    @property
    def name(self) -> str:
        return self.handler or GROUP_NAME

    @property
    def status(self) -> JobStatus:
        return _STATUSES.get(self.status_text, QUEUED)

    @property
    def ended_as(self) -> JobStatus | None:
        return _STATUSES.get(self.outcome or "")

    @property
    def may_be_undone(self) -> bool:
        is_group_over = self.group_outcome not in (None, UNDO_FAILED)
        return self.undo > 0 and self.status is not UNDONE and not is_group_over

    def late_return_timeout(self, defaults: Mapping[str, object]) -> float:
        """As in `JobSettings`. `defaults` are its pool's, if they are known here."""
        with contextlib.suppress(ValueError):
            given = given_options(self.options)
            timeout = (
                given["timeout"] if "timeout" in given else to_seconds(defaults.get("timeout"))
            )
            return float(timeout or LATE_RETURN_TIMEOUT)
        return LATE_RETURN_TIMEOUT

    def steps(self) -> tuple[Any, ...]:
        """As in `JobState`. The attempts of an undo are no steps of its job."""
        found, steps = _STEP.findall(self.history), list[Any]()
        found = found[1:] if self.history.startswith("queued@") else found
        for name, at in found[:1] + found[1:][1 - KEPT_STEPS :]:
            status = _STATUSES.get(name, QUEUED)
            if steps[-2:-1] != [UNDOING] or status in (UNDONE, UNDO_FAILED):
                steps += status, float(at)
        return tuple(steps)

    def summary(self) -> JobSummary:
        error = self.undo_error if self.status is UNDO_FAILED else self.error
        why = None if error is None else error_in_words(error)
        if self.handler is None and self.reason is not None:
            why = f"job {self.reason} did not succeed"
        elif self.status is CANCELLED:
            why = f"cancelled {self.reason}"
        at = (self.steps() or [self.due])[-1]
        return JobSummary(self.id, self.name, self.status, self.attempts, at, why)


def error_in_words(stored: str) -> str:
    return summary(read_error(stored)).removeprefix("RemoteError: ")
