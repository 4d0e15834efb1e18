"""Where a job is in its lifecycle. Nothing here reads a clock, takes a lock or calls a function."""

from typing import Any

from tasc.jobs.lifecycle import DOING, MOVES, QUEUED, SUCCESS, JobStatus

KEPT_STEPS = 100


class JobState:
    __slots__ = ("attempts", "blockers", "cancel_reason", "due", "error_text", "status", "steps")

    def __init__(self, blockers: dict[Any, bool] | None = None) -> None:
        self.status, self.attempts = QUEUED, 0
        self.due = 0.0
        """A wall time. 0 says that it was due at once."""
        self.blockers = blockers
        """The dependencies that have not ended, each with whether it must succeed."""
        self.cancel_reason: str | None = None
        """Why it is cancelled, or will be if its running attempt fails."""
        self.error_text: str | None = None
        self.steps: list[Any] = []
        """Each status and its wall time in turn: the first step, and the latest ones."""

    def move(self, status: JobStatus, now: float) -> None:
        assert status in MOVES[self.status], f"a job cannot go from {self.status} to {status}"
        if len(self.steps) >= 2 * KEPT_STEPS:
            del self.steps[2:4]
        # No call follows, so neither an interrupt nor another thread can come in between.
        self.steps += (status, now)
        self.status = status
        if status is DOING:
            self.attempts += 1
        elif status is SUCCESS:
            self.error_text = None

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
