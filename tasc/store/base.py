"""What a store does, whichever database it is in. One thread uses it.

Any operation may raise `OSError`, and the store must then be closed.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from supervisors import Clock
from tasc.store import activity, history, migrations, opening, runs, sql
from tasc.store.database import Database, Lock, Rows, Statement, Values
from tasc.store.history import NewRun

MIN_LOG_BYTES = 4 * 2**20
"""Kept even when every session has read it, so that a node that returns soon misses nothing."""
MAX_LOG_BYTES = 64 * 2**20
MAX_ENTRIES_READ = 100
MEMBERSHIP = "roster"
"""The kind of record that every task has."""
NO_SESSION = ""
"""What a client commits under."""


class Write(msgspec.Struct, array_like=True, gc=False):
    key: str
    version: int | None
    """What the record's version must be: 0 if it must be absent, and `None` if any will do."""
    value: str | None
    """`None` deletes the record."""
    note: str | None = None
    """For readers of the log."""


class Position(NamedTuple):
    rev: int
    token: str


class Entry(NamedTuple):
    position: Position
    writes: list[Write]


class Gap(Exception):
    """The log does not go on from where the reader stopped."""

    def __init__(self, is_rewound: bool) -> None:
        self.is_rewound = is_rewound
        """True if the database was restored, and false if the log was trimmed."""


_decode_writes = msgspec.json.Decoder(list[Write]).decode


def new_token() -> str:
    return os.urandom(7).hex()


def session_key(session: str) -> str:
    """Each session has a record, so that its start and its end are in the log."""
    return f"{session}\tsession"


class Store:
    def __init__(self, database: Database, namespace: str, clock: Clock | None = None) -> None:
        """A `clock` stands in for the store's, in all but leases."""
        self._db, self._namespace, self._clock = database, namespace, clock

    def close(self) -> None:
        self._db.close()

    def take_namespace(self) -> None:
        """Before a client stores a task. Raises `StoreError`."""
        opening.take_namespace(self._db, self._namespace, self._clock, is_node=False)

    def open(self, session: str, value: str, lease: float, cursor: int) -> None:
        opening.take_namespace(self._db, self._namespace, self._clock, is_node=True)
        if self._db.keeps_sessions:
            self._db.take_liveness_lock(session)  # First, or a peer could find the session dead.
        values = self._entry(session, new_token(), [Write(session_key(session), 0, value)])
        values |= {"lease": lease, "cursor": cursor, "locks": self._db.keeps_sessions}
        values |= {"format": migrations.latest_format()}
        if not self._write([sql.OPEN, sql.APPEND_IF_FENCE_HOLDS, sql.PUT], values)[0]:
            self._db.read_format()
            raise OSError("its format has changed")

    def heartbeat(self, session: str, lease: float, cursor: int) -> bool:
        """Extend the lease unless the session has been ended, and trim the log."""
        values = self._values(session=session, lease=lease, cursor=cursor)
        return bool(self._write([sql.RENEW, sql.TRIM], values)[0])

    def dead_peers(self, session: str, by_lease: bool) -> list[str]:
        peers = self._read(sql.PEERS, self._values(session=session))
        return [
            peer
            for peer, has_lapsed, may_be_free in peers
            if (by_lease and has_lapsed) or self._is_dead(peer, may_be_free)
        ]

    def live_sessions(self) -> dict[str, str]:
        """The name of each one's node."""
        rows = self._read(sql.SESSIONS, self._values())
        return {
            id: name or id for id, name, may_be_free in rows if not self._is_dead(id, may_be_free)
        }

    def expire(self, session: str) -> None:
        """End a session. No write of its own follows this in the log."""
        values = self._entry(session, new_token(), [Write(session_key(session), None, None)])
        self._write([sql.APPEND_IF_FENCE_HOLDS, sql.DELETE, sql.CLOSE], values)
        self._db.forget_lock(session)

    def commit(
        self, session: str, token: str, writes: Sequence[Write], new_runs: Sequence[NewRun] = ()
    ) -> bool:
        """All or nothing: the session must exist, and every version must match."""
        values = self._entry(session, token, writes)
        deleted = [write.key for write in writes if write.value is None]
        own = [sql.APPEND_IF_FENCE_HOLDS, sql.PUT, *[sql.DELETE] * bool(deleted)]
        own += [sql.TRIM] * (session == NO_SESSION)  # There may be no node to do it.
        statements: list[Statement] = [(each, values) for each in own]
        ended = [key.rpartition("\t")[0] for key in deleted if key.endswith(f"\t{MEMBERSHIP}")]
        statements += history.adding(new_runs, ended, self._values(token=token))
        return bool(self._db.write(statements, self._lock)[0])

    def has_committed(self, token: str) -> bool:
        return bool(self._read(sql.FIND_COMMIT, self._values(token=token)))

    def purge_history(self) -> bool:
        """Says whether there may be more."""
        values = self._values(suffix=f"\t{MEMBERSHIP}")
        return history.purge(self._db, values, self._lock)

    def runs(self, key: str, limit: int, failed: bool) -> list[tuple[int, str, str]]:
        return history.newest(self._db, self._namespace, key, limit, failed)

    def schedulers_with_runs(self) -> list[str]:
        return history.schedulers(self._db, self._namespace)

    def add_activity(self, sample: Sequence[float]) -> None:
        values = self._values(**dict(zip(activity.FIELDS, sample, strict=True)))
        self._db.write([(activity.ADD, values), (activity.TRIM, values)], None)

    def activity(self) -> Rows:
        return self._read(activity.READ, self._values())

    def book(self, scheduler: str, seconds: float, horizon: float) -> float:
        """Book a stretch of a scheduler's rate, and return how long it is until that begins."""
        values = self._values(scheduler=scheduler, seconds=seconds, horizon=horizon)
        return float(self._db.write([(runs.BOOK, values)], None)[0][0][0])

    def read_range(self, first: str, end: str, most: int) -> list[Write]:
        """Records by key, from `first` up to `end` but without it."""
        rows = self._read(sql.READ_RANGE, self._values(first=first, end=end, most=most))
        return [Write(*row) for row in rows]

    def read(self) -> tuple[Position, list[Write]]:
        """Every record with its version, the oldest first, and where the log then stood."""
        rows = self._read(sql.READ, self._values())
        position = next((Position(*row[1:]) for row in rows if row[0] is None), Position(0, ""))
        return position, [Write(*row) for row in rows if row[0] is not None]

    def tail(self, after: Position) -> list[Entry]:
        """The next entries of the log, up to `MAX_ENTRIES_READ`. Raises `Gap`."""
        rows = self._read(sql.TAIL, self._values(cursor=after.rev, most=MAX_ENTRIES_READ))
        if not rows or rows[0][:2] != after:
            raise Gap(is_rewound=not rows or rows[0][0] == after.rev)
        try:
            return [Entry(Position(*row[:2]), _decode_writes(row[2])) for row in rows[1:]]
        except msgspec.DecodeError:
            raise Gap(is_rewound=False) from None

    def _read(self, statement: str, values: Values) -> Rows:
        return self._db.read(statement, values)

    def _write(self, statements: Sequence[str], values: Values) -> list[Rows]:
        return self._db.write([(each, values) for each in statements], self._lock)

    @property
    def _lock(self) -> Lock:
        return Lock(f"tasc {self._namespace}")

    def _is_dead(self, session: str, lock_may_be_free: bool) -> bool:
        return lock_may_be_free and self._db.has_lost_its_lock(session)

    def _values(self, **values: object) -> dict[str, object]:
        now = None if self._clock is None else self._clock.time()
        kept = {"least_kept": MIN_LOG_BYTES, "most_kept": MAX_LOG_BYTES}
        return {"namespace": self._namespace, "now": now, **kept, **values}

    def _entry(self, session: str, token: str, writes: Sequence[Write]) -> dict[str, object]:
        body = msgspec.json.encode(writes)
        return self._values(session=session, token=token, body=body.decode(), size=len(body))
