"""What a store holds of a task. The structs are part of the store's format.

A task's key is `scheduler TAB task`. Anyone may edit its roster, and only its owner commits its
progress, so joins do not conflict with runs. A new field needs a default, and a step in
`tasc.store.migrations`.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from tasc.tasks.backend import Steering

T = TypeVar("T")

EDITION_STEP = 503
"""It leaves a number for each request that one turn adds. As a prime, it suits any `%`."""
_FIRST_EDITION = 2**52  # Above those of migrated tasks.
_random = random.SystemRandom()  # Neither reads nor disturbs the application's seed.

PackedError = tuple[str, str, str]
"""Its class's name, its text and its traceback."""


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One with an unknown field counts as damaged, since writing it back would lose that."""


class Roster(Record, frozen=True):
    id: Any
    sessions: tuple[str, ...] = ()
    """The priority list: the holders, with the owner first."""
    paused: bool = False
    declared: bool = False
    """It came from a config file, so only nodes whose file lists it run it."""
    has_declared_schedule: bool = False
    """That file gives it a schedule of its own, and does so again at each start."""
    forget_at: float | None = None
    lingers: bool = False
    schedule: dict[str, Any] | None = None
    """The task's own."""
    rescheduled_at: float = 0.0
    interim: tuple[tuple[dict[str, Any] | None, float], ...] = ()
    """The schedules, each with its time, that were replaced before the owner had applied them."""
    halted: Literal["", "evicted", "expired", "unreadable"] = ""
    """Why no node runs it until it is revived."""
    error: PackedError | None = None
    """What halted it."""
    unread_by: tuple[str, ...] = ()
    """The sessions that have failed to read it."""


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
    streak: int = 0
    """Its crashes in a row that count toward `evict_after`."""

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


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """What a turn tells other nodes of one task."""

    key: str
    id: Any
    change: Any
    """A `CommitKind`, `edited` or `forgotten`."""
    epoch: int = 0
    seq: int = 0
    emitted: bool = False
    message: Any = None
    ticket: str = ""
    """Of the request that it answers."""
    error: PackedError | None = None
    during_run: bool = False
    progress: str | None = None
    """As JSON, for the task's other holders."""
    roster: Roster | None = None
    requests: dict[str, StoredRequest] | None = None
    """Those that it adds, by ticket."""


class Declaration(msgspec.Struct, frozen=True):
    """What a node says of a scheduler that it runs."""

    schedule: str
    zone: str
    takes_mail: bool = False


class NewRun(msgspec.Struct, frozen=True, gc=False):
    """For a task's history."""

    key: str
    is_failure: bool
    keep: int
    body: str


class LetterChange(NamedTuple):
    """A row of `UPDATE_MAIL`. With no `box` it stays where it is."""

    id: int
    box: str | None
    tries: int = 0
    lost: int = 0
    due: int | None = None
    died: int | None = None
    error: str | None = None
    reply: str | None = None


class Columns(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A row of `tasc_task`. One with the edition 0 is not stored."""

    key: str
    edition: int = 0
    owner: str = ""
    claim: int = 0
    wake: int | None = None
    plan: str = ""
    planned: float = 0.0
    roster: str = ""
    progress: str = ""


read_progress = msgspec.json.Decoder(Progress).decode
_read_roster = msgspec.json.Decoder(Roster).decode
_read_request = msgspec.json.Decoder(StoredRequest).decode


@dataclass(slots=True, eq=False)
class Row:
    """All that is stored of one task, which an edit changes in place.

    owner       wake      the task is
    a session   None      loaded there
    a session   0         offered to that session, which has yet to take it
    ""          a time    unloaded, and needs a node by then
    ""          None      unloaded, until it is steered or joined
    """

    stored: Columns
    """As it was read."""
    key: str
    owner: str
    claim: int
    """Marks one spell of owning it. A commit under another counts for nothing."""
    wake: int | None
    """In milliseconds of the wall clock."""
    plan: str
    """The scheduler's schedule from which `wake` was worked out, if it was."""
    planned: float
    """What the clock said then."""
    roster: Roster | None = None
    progress: Progress | None = None
    requests: dict[str, StoredRequest] = field(default_factory=dict)
    """By ticket, the oldest first."""
    stored_tickets: frozenset[str] = frozenset()
    damage: str | None = None
    """Why a part of it cannot be read."""
    edition: int = 0
    """What the turn writes. Those of a key never repeat, so one can name a claim."""
    has_new_progress: bool = False
    is_erased: bool = False
    was_active: bool = False
    moves_mail_to: Literal["", "parked", "dead"] = ""
    end: Event | None = None
    """Set by an edit that ends the task. No other edit follows in that turn."""

    @classmethod
    def read(cls, stored: Columns, requests: dict[str, str], is_known: bool = False) -> "Row":
        """With `is_known`, the caller fills in the parts."""
        place = stored.owner, stored.claim, stored.wake, stored.plan, stored.planned
        row = cls(stored, stored.key, *place, stored_tickets=frozenset(requests))
        row.edition = (stored.edition or _FIRST_EDITION + _random.getrandbits(52)) + EDITION_STEP
        if stored.edition and not is_known:
            row.roster = row._decode(_read_roster, stored.roster)
        if stored.progress:
            row.progress = row._decode(read_progress, stored.progress)
        for ticket, text in requests.items():
            row.requests[ticket] = row._decode(_read_request, text) or StoredRequest()
        row.was_active = row.status == "active"
        return row

    def _decode(self, read: Callable[[str], T], text: str) -> T | None:
        try:
            return read(text)
        except (msgspec.DecodeError, RecursionError) as error:
            self.damage = f"it is damaged ({error})"
            return None

    @property
    def exists(self) -> bool:
        return not self.is_erased and (self.roster is not None or self.damage is not None)

    @property
    def holders(self) -> tuple[str, ...]:
        return self.roster.sessions if self.roster and self.owner and not self.is_erased else ()

    @property
    def is_detached(self) -> bool:
        if self.progress is not None and self.progress.detached:
            return True
        return any(request.detached for request in self.requests.values())

    @property
    def packed_args(self) -> Any:
        if self.progress is not None:
            return self.progress.args
        joins = (each.args for each in self.requests.values() if each.due is None)
        return next(joins, None)

    @property
    def steering(self) -> Steering:
        triggers = [each.due for each in self.requests.values() if each.due is not None]
        roster = self.roster or Roster(None)
        return Steering(triggers, roster.declared, roster.has_declared_schedule)

    @property
    def is_free(self) -> bool:
        """May any node with its scheduler run it?"""
        return self.roster is not None and not self.roster.declared and self.is_detached

    @property
    def status(self) -> str:
        """As it is indexed. `active` is shown as `remote`, or as `dormant` if no node serves it."""
        roster = self.roster
        if roster is None or self.damage:
            return "unreadable"
        if roster.halted:
            return roster.halted
        if roster.paused:
            return "paused"
        if self.owner or self.is_free:
            return "active"
        return "lingering" if roster.lingers else "dormant"


def scheduler_of(key: str) -> str:
    return key.partition("\t")[0]


def in_ms(wall_time: float) -> int:
    return round(wall_time * 1000)


def to_raw(packed: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(packed))
