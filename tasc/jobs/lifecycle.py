"""The statuses of a job, and the one table of moves between them."""

from enum import StrEnum


class JobStatus(StrEnum):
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
    BLOCKED: {WAITING: "dependencies ended", CANCELLED: ""},
    WAITING: {DOING: "a free worker", RESCHEDULE: "reschedule_if", CANCELLED: ""},
    RESCHEDULE: {WAITING: "backoff", CANCELLED: ""},
    DOING: {
        SUCCESS: "returned",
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
        lines += [f"    {source} --> {to}{why and f': {why}'}" for to, why in moves.items()]
    return "\n".join(lines)
