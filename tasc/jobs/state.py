"""Where a job is in its lifecycle. Nothing here reads a clock, takes a lock or calls a function."""

from dataclasses import dataclass
from typing import Any

from tasc.jobs.lifecycle import DOING, MOVES, QUEUED, SUCCESS, JobStatus

KEPT_STEPS = 100


@dataclass(slots=True, eq=False)
class JobState:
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

    def refund_attempt(self) -> None:
        self.attempts -= 1

    def block_on(self, dependencies: dict[Any, bool]) -> None:
        self.blockers = dependencies

    def set_due(self, due: float) -> None:
        self.due = due

    def note_failure(self, text: str) -> None:
        self.error_text = text

    def ask_to_cancel(self, reason: str) -> None:
        self.cancel_reason = reason

    def unblock(self, dependency: object) -> bool:
        """A dependency has ended. Says whether it had to succeed."""
        return self.blockers is not None and self.blockers.pop(dependency, False)

    def take_blockers(self) -> dict[Any, bool]:
        blockers, self.blockers = self.blockers, None
        return blockers or {}
