"""What a store does, whichever database it is in. One thread uses it.

Any operation may raise `OSError`, and the store must then be closed.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tasc.store import sql
from tasc.store.database import Database, Lock, Rows, Values

MIN_LOG_BYTES = 4 * 2**20
"""Kept even when every session has read it, so that a node that returns soon misses nothing."""
MAX_LOG_BYTES = 64 * 2**20
MAX_ENTRIES_READ = 100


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
    def __init__(self, database: Database, namespace: str) -> None:
        self._db, self._url, self._namespace = database, database.url, namespace

    def close(self) -> None:
        self._db.close()

    def open(self, session: str, value: str, lease: float, cursor: int) -> None:
        if not self._url.lease_only:
            self._db.take_liveness_lock(session)  # First, or a peer could find the session dead.
        values = self._entry(session, new_token(), [Write(session_key(session), 0, value)])
        values |= {"lease": lease, "cursor": cursor, "locks": not self._url.lease_only}
        self._write([sql.OPEN, sql.APPEND_IF_FENCE_HOLDS, sql.PUT], values)

    def heartbeat(self, session: str, lease: float, cursor: int) -> bool:
        """Extend the lease unless it has run out, and trim the log."""
        values = self._values(session=session, lease=lease, cursor=cursor)
        values |= {"least_kept": MIN_LOG_BYTES, "most_kept": MAX_LOG_BYTES}
        return bool(self._write([sql.RENEW, sql.TRIM], values)[0])

    def dead_peers(self, session: str, by_lease: bool) -> list[str]:
        return [
            peer
            for peer, has_lapsed, may_be_free in self._read(
                sql.PEERS, self._values(session=session)
            )
            if (by_lease and has_lapsed) or (may_be_free and self._db.has_lost_its_lock(peer))
        ]

    def expire(self, session: str) -> None:
        """End a session. No write of its own follows this in the log."""
        values = self._entry(session, new_token(), [Write(session_key(session), None, None)])
        self._write([sql.APPEND_IF_FENCE_HOLDS, sql.DELETE, sql.CLOSE], values)
        self._db.forget_lock(session)

    def commit(self, session: str, token: str, writes: Sequence[Write]) -> bool:
        """All or nothing: the session must exist, and every version must match."""
        statements = [sql.APPEND_IF_FENCE_HOLDS, sql.PUT]
        if any(write.value is None for write in writes):
            statements.append(sql.DELETE)
        return bool(self._write(statements, self._entry(session, token, writes))[0])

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
        lock = Lock(f"tasc {self._namespace}")
        return self._db.write([(each, values) for each in statements], lock)

    def _values(self, **values: object) -> dict[str, object]:
        return {"namespace": self._namespace, **values}

    def _entry(self, session: str, token: str, writes: Sequence[Write]) -> dict[str, object]:
        body = msgspec.json.encode(writes)
        return self._values(session=session, token=token, body=body.decode(), size=len(body))
