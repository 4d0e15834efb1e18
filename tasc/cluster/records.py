"""What a store holds of a task, and under which keys. This is part of the store's format.

A key is `scheduler TAB task TAB kind`. The membership is apart from the progress, so that joins
do not conflict with runs. A new field needs a default, and a step in `tasc.store.migrations`.
"""

from typing import Any

import msgspec

PROGRESS, REQUEST, SESSION = "progress", "request ", "session"


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One with an unknown field counts as damaged, since writing it back would lose that."""


class Membership(Record, frozen=True):
    id: Any
    sessions: tuple[str, ...] = ()
    """The priority list. Sessions that have ended count for nothing."""
    paused: bool = False
    declared: bool = False
    """It came from a config file, so only nodes whose file lists it resume it."""
    forget_at: float | None = None
    lingers: bool = False
    schedule: dict[str, Any] | None = None
    """The task's own."""
    rescheduled_at: float = 0.0
    interim: tuple[tuple[dict[str, Any] | None, float], ...] = ()
    """The schedules, each with its time, that were replaced before the owner had applied them."""


class Progress(Record, frozen=True):
    """Times are on the wall clock, and users' values are packed."""

    epoch: int
    schedule: str
    """The settings that `due` was worked out from."""
    due: float | None
    """`None` if it never comes."""
    interval: float | None
    args: Any
    state: msgspec.Raw
    """As JSON, since it may be large, and only a node that takes the task over reads it."""
    number: int = 0
    seq: int = 0
    message: Any = None
    detached: bool = False
    retry: tuple[float, int, bool] | None = None
    own: dict[str, Any] | None = None
    """The task's own part of those settings."""
    as_of: float | None = None
    """What the clock said when `due` was worked out."""
    owed: tuple[float, ...] = ()
    started: tuple[str, float] | None = None
    lost: int = 0
    succeeded_at: float | None = None
    backoff_ends: float | None = None
    is_failing: bool = False
    """No run has returned since the last one that failed."""

    def read_state(self) -> Any:
        """Raises `ValueError`."""
        try:
            return msgspec.json.decode(self.state)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"it is damaged ({error})") from None


class StoredRequest(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A request that waits for the owner: a join, or with `due` a trigger."""

    args: Any = None
    detached: bool = False
    due: float | None = None


class ChangeEvent(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Why a task's records changed. It is only in the log."""

    change: Any
    """A `CommitKind`, or `forgotten`."""
    emitted: bool = False
    ticket: str = ""
    error: tuple[str, str, str] | None = None
    last: Any = None
    """The progress of a task whose records this deletes."""
    during_run: bool = False


def to_raw(packed: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(packed))
