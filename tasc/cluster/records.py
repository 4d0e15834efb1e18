"""What a store holds of a task, and under which keys. This is part of the store's format.

A key is `scheduler TAB task TAB kind`. The membership is apart from the progress, so that joins
do not conflict with runs.
"""

from typing import Any, Literal

import msgspec

MEMBERSHIP, PROGRESS, REQUEST, SESSION = "roster", "progress", "request ", "session"


class Membership(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: Any
    sessions: tuple[str, ...] = ()
    """The priority list. Sessions that have ended count for nothing."""
    paused: bool = False
    declared: bool = False
    """It came from a config file, so only nodes whose file lists it resume it."""
    forget_at: float | None = None
    lingers: bool = False


class Progress(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Times are on the wall clock, and users' values are packed."""

    epoch: int
    schedule: str
    """The settings that `due` was worked out from."""
    due: float | None
    """`None` if it never comes."""
    interval: float | None
    args: Any
    state: Any
    number: int = 0
    seq: int = 0
    message: Any = None
    detached: bool = False
    retry: tuple[float, int, bool] | None = None


class StoredRequest(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A request that waits for the owner: a join, or with `due` a trigger."""

    args: Any = None
    detached: bool = False
    due: float | None = None


class ChangeEvent(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Why a task's records changed. It is only in the log."""

    change: Literal["ran", "stopped", "joined", "crashed", "evicted", "moved", "forgotten"]
    emitted: bool = False
    ticket: str = ""
    error: tuple[str, str, str] | None = None
    last: Progress | None = None
    """The progress of a task whose records this deletes."""
    during_run: bool = False


def to_text(record: object) -> str:
    return msgspec.json.encode(record).decode()
