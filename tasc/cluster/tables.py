"""The tasks' tables of one namespace, through one connection.

Any call may raise `OSError`, and the connection must then be closed.
"""

import hashlib
import math
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from supervisors import Clock
from tasc.cluster import sql
from tasc.cluster.outbox import Turn
from tasc.cluster.peers import CLIENTS, Declared, Gap, Peers, Session
from tasc.cluster.records import Columns, Event, NewRun, Row, in_ms, scheduler_of
from tasc.errors import UnknownTask
from tasc.store import mail, migrations, opening
from tasc.store.database import NOTIFY, Database, Refused, Rows, Statement
from tasc.store.mail import CHANNEL
from tasc.tasks.mail import NO_TASK, STOPPED
from tasc.tasks.stats import SLOT_SECONDS, SLOTS
from tasc.values.codec import to_text

PAGE = 500
MAX_TURNS_READ = 100
MIN_EVENT_BYTES = 4 * 2**20
"""Kept even when every node has read them, so that one which returns soon misses nothing."""
MAX_EVENT_BYTES = 64 * 2**20
KEEP_ENDED_SECONDS = 7 * 86400

_ACTIVITY = "slot", "runs", "failures", "timed", "lateness", "waiting", "stored_waiting"
_NOTHING_ADDED: dict[str, object] = {
    **dict.fromkeys(("turns", "size", "declarations", "returned", "failed"), 0),
    "slot": None,
}
_ROW_BYTES = 100
_WINDOW_BYTES = 2**16
_NO_TASK = to_text((UnknownTask.__name__, NO_TASK, ""))
_STOPPED = to_text((UnknownTask.__name__, STOPPED, ""))
_ROWS_IN_A_STATEMENT = 2000
_read_columns = msgspec.json.Decoder(list[Columns]).decode
_read_events = msgspec.json.Decoder(list[Event]).decode


class Entry(NamedTuple):
    """A row of `READ_EVENTS`: one turn of one writer."""

    writer: str
    turn: int
    changes: str | None
    messages: str | None

    def events(self) -> list[Event]:
        """Raises `Gap`."""
        try:
            return _read_events(self.changes or "[]") + _read_events(self.messages or "[]")
        except msgspec.DecodeError:
            raise Gap("trimmed") from None


class Addressee(NamedTuple):
    """A row of `ADDRESSEES`: a task that has mail."""

    key: str
    owner: str | None
    """`None` if there is no such task, and empty if no node has loaded it."""
    task_id: str


class StoredLetter(msgspec.Struct, array_like=True, gc=False):
    """A row of `READ_MAIL`."""

    id: int
    arrives: int
    tries: int
    lost: int
    kept_for: str | None
    body: str


_read_letters = msgspec.json.Decoder(list[StoredLetter]).decode


class Look(NamedTuple):
    sessions: list[Session]
    entries: list[Entry]
    offered: list[str]
    next_wakes: dict[str, int | None]
    addressees: list[Addressee]
    next_mail_due: int | None


def new_token() -> str:
    return os.urandom(7).hex()


class TaskTables:
    def __init__(self, database: Database, namespace: str, clock: Clock | None) -> None:
        """A `clock` stands in for the store's, in all but leases."""
        self.database, self.namespace, self._clock = database, namespace, clock
        self.session = CLIENTS + hashlib.sha256(namespace.encode()).hexdigest()[:16]
        """Under which it writes."""
        self._turn = 0

    def statement(self, text: str, **values: object) -> Statement:
        now = None if self._clock is None else self._clock.time()
        where = {"namespace": self.namespace, "prefix": f"{self.namespace}\t", "channel": CHANNEL}
        return text, {**where, "session": self.session, "now": now, **values}

    def read(self, text: str, **values: object) -> Rows:
        return self.database.read(*self.statement(text, **values))

    def write(self, *texts: str, **values: object) -> Rows:
        """As one transaction. Returns the rows of the first."""
        return self.database.write([self.statement(each, **values) for each in texts], None)[0]

    # Sessions

    def open_session(self, session: str, name: str, lease: float) -> None:
        database = self.database
        opening.take_namespace(database, self.namespace, self._clock, is_node=True)
        if database.keeps_sessions:
            database.take_liveness_lock(session)  # First, or a peer could find the session dead.
        self.session, self._turn = session, 0
        terms = {"name": name, "lease": lease, "locks": database.keeps_sessions}
        try:
            self.write(sql.OPEN_SESSION, format=migrations.latest_format(), must_change=1, **terms)
        except Refused:
            migrations.read_format(database)
            raise OSError("its format has changed") from None

    def renew(self) -> bool:
        """False if the session has been ended."""
        return self._try([self._renewing()]) is not None

    def declare(self, rows: Sequence[tuple[str, int, str]]) -> bool:
        """Each has a scheduler, whether it is withdrawn, and its settings."""
        texts = sql.FORGET_DECLARATIONS, sql.DECLARE, NOTIFY
        statements = [self.statement(each, rows=to_text(rows)) for each in texts]
        return self._try([self._renewing(declarations=1), *statements]) is not None

    def end_session(self, session: str, expires: float = math.inf) -> bool:
        """Unless it has been renewed beyond `expires`. No write of its own follows this."""
        seen = min(expires + 0.001, 1e18)
        has_ended = bool(self.write(sql.END_SESSION, NOTIFY, peer=session, seen=seen))
        if has_ended:
            self.database.forget_lock(session)
        return has_ended

    def sessions(self) -> list[Session]:
        return [Session(*row) for row in self.read(sql.SESSIONS)]

    def catalog(self, scheduler: str = "") -> list[Declared]:
        return [Declared(*row) for row in self.read(sql.DECLARATIONS, name=scheduler)]

    def peers(self, scheduler: str = "") -> Peers:
        return Peers(self.sessions(), self.catalog(scheduler))

    def look(
        self,
        reader: str,
        cursors: Mapping[str, int],
        wants_messages: bool,
        shares: Sequence[tuple[str, int, int]],
        mail_after: str = "",
    ) -> Look:
        """The reader's own turns come without their events. `shares` are for `NEXT_WAKES`."""
        reading = {"cursors": to_text(cursors), "wants_messages": int(wants_messages)}
        statements = [
            self.statement(sql.SESSIONS),
            self.statement(sql.READ_EVENTS, session=reader, most=MAX_TURNS_READ, **reading),
            self.statement(sql.OFFERED, most=PAGE),
            self.statement(sql.NEXT_WAKES, rows=to_text(shares)),
            self.statement(sql.ADDRESSEES, after=mail_after, most=PAGE),
            self.statement(sql.NEXT_MAIL_DUE),
        ]
        sessions, entries, offered, next_wakes, addressees, due = self.database.read_all(statements)
        return Look(
            [Session(*row) for row in sessions],
            [Entry(*row) for row in entries],
            _from_json(offered),
            dict(next_wakes),
            sorted(Addressee(*row) for row in _from_json(addressees)),
            due[0][0] if due else None,
        )

    # Tasks

    def keys(self, text: str, most: int = PAGE, **values: object) -> list[str]:
        found: list[str] = _from_json(self.read(text, most=most, **values))
        return found

    def page(self, text: str, scheduler: str, after: str | None, **values: Any) -> list[str]:
        """The next keys of a scheduler, in their order."""
        after = f"{scheduler}\t" if after is None else after
        return sorted(self.keys(text, after=after, end=f"{scheduler}\n", **values))

    def count(self, text: str, scheduler: str, **values: object) -> int:
        bounds = {"scheduler": scheduler, "after": f"{scheduler}\t", "end": f"{scheduler}\n"}
        [(count,)] = self.read(text, **bounds, **values)
        return int(count)

    def book(self, scheduler: str, seconds: float, horizon: float) -> float:
        """Book a stretch of a scheduler's rate, and return how long it is until that begins."""
        [(wait,)] = self.write(sql.BOOK_RATE, scheduler=scheduler, seconds=seconds, horizon=horizon)
        return float(wait)

    def add_activity(self, sample: Sequence[float]) -> None:
        values = dict(zip(_ACTIVITY, sample, strict=True), kept=SLOTS)
        self.write(sql.ADD_ACTIVITY, sql.TRIM_ACTIVITY, **values)

    def move_counts(self) -> None:
        self.write(*sql.MOVE_COUNTS, peer=self.session)

    def rows(self, keys: Sequence[str]) -> tuple[dict[str, Row], set[str]]:
        """One for each key, stored or not, and the sessions that had not ended before the read."""
        wanted = to_text([[key] for key in keys])
        texts = sql.OPEN_SESSIONS, sql.READ_TASKS, sql.READ_REQUESTS, sql.OPEN_SESSIONS
        found = self.database.read_all([self.statement(each, keys=wanted) for each in texts])
        # One that ends meanwhile may have committed after the read. One that opens may be in it.
        open_before, [(tasks,)], requests, open_after = found
        stored = {each.key: each for each in _read_columns(tasks or "[]")}
        bodies: dict[str, dict[str, str]] = {}
        for _, key, ticket, body in sorted(_from_json(requests)):
            bodies.setdefault(key, {})[ticket] = body
        rows = {key: Row.read(stored.get(key) or Columns(key), bodies.get(key, {})) for key in keys}
        return rows, {session for (session,) in open_before + open_after}

    def mail(self, keys: Sequence[str], most: int) -> dict[str, list[StoredLetter]]:
        """The first messages of each task."""
        wanted = to_text([[key] for key in keys])
        rows = self.read(sql.READ_MAIL, keys=wanted, most=most, most_bytes=_WINDOW_BYTES)
        by_id = operator.attrgetter("id")
        return {key: sorted(_read_letters(text or "[]"), key=by_id) for key, text in rows}

    def bury_unaddressed(self, key: str, box: str, now: float) -> bool:
        """If there is no such task, its messages in this box die. Says whether any did."""
        values = {"key": key, "box": box, "error": _NO_TASK, "at": in_ms(now)}
        return bool(self.write(sql.BURY_FOR_NO_TASK, **values))

    def commit(
        self, turn: Turn, token: str = "", also: Sequence[Statement] = ()
    ) -> list[Rows] | None:
        """All or nothing: `None` if another writer came first, or the session has been ended.

        Else it returns the rows of each statement in `also`.
        """
        statements = [*also, *self._changing_tasks(turn), *self._changing_mail(turn)]
        changes, messages = to_text(turn.changes), to_text(turn.messages)
        size = len(changes) + len(messages) + _ROW_BYTES
        if self.session.startswith(CLIENTS):
            statements.append(self.statement(sql.TURN_OF_CLIENTS, size=size))
        else:
            statements.append(self._renewing(turns=1, size=size, **_counts_of(turn)))
        kept = {"least_kept": MIN_EVENT_BYTES, "most_kept": MAX_EVENT_BYTES}
        statements += [
            self.statement(sql.ADD_EVENTS, token=token, changes=changes, messages=messages),
            self.statement(sql.TRIM_EVENTS, most=2 * size // _ROW_BYTES, **kept),
            *self._adding_runs(turn.runs),
        ]
        if turn.sent or any(_concerns_others(row, self.session) for row in turn.edited):
            statements.append(self.statement(NOTIFY))
        results = self._try(statements)
        if results is None:
            return None
        self._turn += 1
        return results[: len(also)]

    def _changing_tasks(self, turn: Turn) -> list[Statement]:
        inserted: list[tuple[Any, ...]] = []
        updated: list[tuple[Any, ...]] = []
        deleted, added = [], []
        dropped = list(turn.answered)
        for row in turn.edited:
            kept = {} if row.is_erased else row.requests
            dropped += [(row.key, ticket) for ticket in row.stored_tickets if ticket not in kept]
            new = (ticket for ticket in kept if ticket not in row.stored_tickets)
            for place, ticket in enumerate(new, row.edition):
                added.append((row.key, ticket, place, to_text(kept[ticket])))
            if row.is_erased:
                deleted.append((row.key, row.stored.edition))
            else:
                (updated if row.stored.edition else inserted).append(_as_edited(row))
        statements = []
        if bool(turn.commits) + bool(updated) > 1 or deleted:
            keys = [row[:1] for row in (*turn.commits, *updated, *deleted)]
            statements.append(self.statement(sql.LOCK_TASKS, keys=to_text(keys)))
        return [
            *statements,
            *self._in_parts(sql.COMMIT, turn.commits, must_change_all=True),
            *self._in_parts(sql.UPDATE_TASKS, updated, must_change_all=True),
            *self._in_parts(sql.DELETE_TASKS, deleted, must_change_all=True),
            *self._in_parts(sql.INSERT_TASKS, inserted, must_change_all=True),
            *self._in_parts(sql.DELETE_REQUESTS, dropped),
            *self._in_parts(sql.INSERT_REQUESTS, added),
            *self._in_parts(sql.NOTE_ENDED, deleted),
        ]

    def _changing_mail(self, turn: Turn) -> Iterable[Statement]:
        yield from self._in_parts(sql.UPDATE_MAIL, turn.letters.values())
        yield from self._in_parts(sql.DELETE_MAIL, turn.handled)
        moves: dict[tuple[str, str], list[tuple[str]]] = {}
        for row in turn.edited:
            for move in _moves_of_mail(row):
                moves.setdefault(move, []).append((row.key,))
        for (box, new_box), keys in moves.items():
            died = (_STOPPED, in_ms(turn.context.now)) if new_box == "dead" else (None, None)
            boxes = {"box": box, "new_box": new_box, "error": died[0], "died": died[1]}
            yield self.statement(sql.MOVE_MAIL, keys=to_text(keys), **boxes)
        if turn.sent:
            yield mail.SEND, mail.values_of(self.namespace, turn.sent)

    def _in_parts(
        self, text: str, rows: Iterable[tuple[Any, ...]], must_change_all: bool = False
    ) -> Iterable[Statement]:
        rows = sorted(rows)
        for start in range(0, len(rows), _ROWS_IN_A_STATEMENT):
            part = rows[start : start + _ROWS_IN_A_STATEMENT]
            count = {"must_change": len(part)} if must_change_all else {}
            yield self.statement(text, rows=to_text(part), **count)

    def _renewing(self, **added: int) -> Statement:
        return self.statement(sql.RENEW, turn=self._turn, must_change=1, **_NOTHING_ADDED | added)

    def _try(self, statements: Sequence[Statement]) -> list[Rows] | None:
        try:
            return self.database.write(statements, None)
        except Refused:
            return None

    # Histories

    def _adding_runs(self, runs: Sequence[NewRun]) -> list[Statement]:
        if not runs:
            return []
        counts: Counter[tuple[str, int, int]] = Counter()
        rows = []
        for place_in_turn, run in enumerate(runs):
            failed = int(run.is_failure)
            counts[run.key, failed, run.keep] += 1
            place_in_task = counts[run.key, failed, run.keep]
            rows.append(
                (run.key, failed, place_in_task, scheduler_of(run.key), place_in_turn, run.body)
            )
        return [
            self.statement(sql.ADD_RUNS, rows=to_text(rows)),
            self.statement(sql.TRIM_RUNS, rows=to_text([*counts])),
        ]

    def purge_histories(self) -> bool:
        """Drop some of tasks that ended a week ago. Says whether there were any."""
        has_some = bool(self.read(sql.LONG_ENDED, keep=KEEP_ENDED_SECONDS, most=1))
        if has_some:
            self.write(*sql.PURGE_RUNS, keep=KEEP_ENDED_SECONDS, most=PAGE)
        return has_some

    def runs(self, key: str, limit: int, failed: bool) -> list[tuple[int, str]]:
        """The position and body of the last runs of a task, or of a scheduler."""
        text = sql.RUNS_OF_TASK if "\t" in key else sql.RUNS_OF_SCHEDULER
        kinds = [1] if failed else [0, 1]
        reads = [self.statement(text, key=key, most=limit, failed=kind) for kind in kinds]
        found = [row for rows in self.database.read_all(reads) for row in rows]
        return sorted(found, reverse=True)[:limit]

    def schedulers(self, with_histories: bool) -> set[str]:
        """Those that have tasks, and perhaps those that only have a history."""
        found, after = set(), ""
        while keys := self.keys(sql.LISTED, most=1, after=after, end="~"):
            found.add(scheduler_of(keys[0]))
            after = f"{scheduler_of(keys[0])}\n"
        after = ""
        while with_histories and (rows := self.read(sql.NEXT_SCHEDULER_WITH_RUNS, after=after)):
            [(after,)] = rows
            found.add(after)
        return found


def _counts_of(turn: Turn) -> dict[str, int]:
    if not (turn.returned or turn.failed):
        return {}
    slot = int(turn.context.now // SLOT_SECONDS) + 1
    return {"returned": turn.returned, "failed": turn.failed, "slot": slot}


def _as_edited(row: Row) -> tuple[Any, ...]:
    """A row of `_EDITED`. A part that is `None` stays as it is stored."""
    roster = None if row.damage else to_text(row.roster)
    progress = failing = None
    if row.has_new_progress:
        progress = "" if row.progress is None else to_text(row.progress)
        failing = int(row.progress is not None and row.progress.is_failing)
    plan = row.plan if row.status in ("active", "expired") and not row.owner else ""
    return (
        *(row.key, scheduler_of(row.key), row.stored.edition, row.edition),
        *(row.status, row.owner, row.claim, row.wake, plan, row.planned, roster, progress, failing),
    )


def _moves_of_mail(row: Row) -> list[tuple[str, str]]:
    """From which box to which."""
    if row.moves_mail_to == "dead":
        return [("ready", "dead"), ("parked", "dead"), ("delayed", "dead")]
    if row.is_erased or row.status == "active":
        return [("parked", "ready")] if row.stored.edition and not row.was_active else []
    return [("ready", "parked")] if row.moves_mail_to == "parked" else []


def _concerns_others(row: Row, writer: str) -> bool:
    return row.is_erased or row.wake == 0 or row.owner not in ("", writer)


def _from_json(rows: Rows) -> list[Any]:
    [(text,)] = rows
    found: list[Any] = msgspec.json.decode(text or "[]")
    return found
