"""The tasks' part of a store: versioned records, their log, sessions, and past runs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from supervisors import Clock
from tasc.store import migrations, opening
from tasc.store.database import (
    NODE_NAME,
    NOW,
    READ_FORMAT,
    Database,
    Lock,
    Rows,
    Statement,
    Values,
    among,
    each,
    text,
    whole,
)
from tasc.values.codec import to_text

# The SQL of both stores. `:name` is a parameter, and `{name}` a phrase of the dialect.
#
# A log row's body is a JSON array of writes, each `[key, expected version, value, note]`. The
# records are updated from that row, so the two cannot disagree.


_NEWEST = "FROM tasc_log WHERE namespace = :namespace ORDER BY rev DESC LIMIT 1"
_THE_SESSION = "namespace = :namespace AND id = :session"

# Revisions come from the newest row, under the lock: a sequence would let a reader skip a row.
APPEND_IF_FENCE_HOLDS = f"""
    WITH entry (body) AS (SELECT CAST(:body AS TEXT))
    INSERT INTO tasc_log
    SELECT :namespace, coalesce((SELECT rev {_NEWEST}), 0) + 1,
        coalesce((SELECT bytes_written {_NEWEST}), 0) + :size, :token, body
    FROM entry WHERE (:session = '' OR EXISTS (SELECT 1 FROM tasc_session WHERE {_THE_SESSION}))
    AND NOT EXISTS (
    SELECT 1 FROM {{each_write}} AS w WHERE CAST(w.value ->> 1 AS BIGINT) <> coalesce(
        (SELECT version FROM tasc_record WHERE namespace = :namespace AND key = w.value ->> 0), 0))
    RETURNING rev"""

_APPENDED = f"""
    FROM (SELECT rev, token, body {_NEWEST}) AS newest, {{each_write}} AS w WHERE token = :token"""
PUT = f"""
    INSERT INTO tasc_record SELECT :namespace, w.value ->> 0, rev, w.value ->> 2
    {_APPENDED} AND w.value ->> 2 IS NOT NULL
    ON CONFLICT (namespace, key) DO UPDATE SET version = excluded.version, value = excluded.value"""
# One lookup for each key. Given a list of keys, PostgreSQL may walk a namespace it thinks small.
DELETE = f"""
    DELETE FROM tasc_record WHERE {{row_id}} {{among}} SELECT (
        SELECT {{row_id}} FROM tasc_record WHERE namespace = :namespace AND key = w.value ->> 0)
    {_APPENDED} AND w.value ->> 2 IS NULL))"""

# The store may have been migrated since this node connected.
OPEN = f"""
    INSERT INTO tasc_session SELECT :namespace, :session, {{now}} + :lease, :cursor, :locks
    WHERE ({READ_FORMAT}) = :format RETURNING id"""
CLOSE = f"DELETE FROM tasc_session WHERE {_THE_SESSION}"
RENEW = f"""
    UPDATE tasc_session SET expires = {{now}} + :lease, cursor = :cursor
    WHERE {_THE_SESSION} RETURNING id"""
PEERS = """
    SELECT id, expires <= {now}, holds_lock AND {lock_may_be_free}
    FROM tasc_session WHERE namespace = :namespace AND id <> :session"""

SESSIONS = f"""
    SELECT id, {NODE_NAME}, holds_lock AND {{lock_may_be_free}}
    FROM tasc_session WHERE expires > {{now}} AND namespace = :namespace"""

READ_RANGE = """
    SELECT key, version, value FROM tasc_record WHERE namespace {bytewise} = :namespace
    AND key {bytewise} >= :first AND key {bytewise} < :end ORDER BY key {bytewise} LIMIT :most"""

TRIM = f"""
    DELETE FROM tasc_log WHERE namespace = :namespace AND rev < (
        SELECT rev FROM tasc_log WHERE namespace = :namespace
        AND bytes_written >= (SELECT bytes_written {_NEWEST}) - :most_kept
        AND (bytes_written >= (SELECT bytes_written {_NEWEST}) - :least_kept
            OR rev >= (SELECT min(cursor) FROM tasc_session WHERE namespace = :namespace))
        ORDER BY rev LIMIT 1)"""

# One statement, and so one snapshot.
READ = f"""
    SELECT key, version, value FROM tasc_record WHERE namespace = :namespace
    UNION ALL SELECT * FROM (SELECT CAST(NULL AS TEXT), rev, token {_NEWEST}) AS newest
    ORDER BY 2"""
FIND_COMMIT = """SELECT rev FROM tasc_log WHERE namespace = :namespace AND token = :token
    ORDER BY rev DESC LIMIT 1"""
TAIL = """
    SELECT rev, token, CASE WHEN rev > :cursor THEN body END FROM tasc_log
    WHERE namespace = :namespace AND rev >= :cursor ORDER BY rev LIMIT :most + 1"""


# The SQL of run histories and of rates.
#
# A run's `number` counts the failures of its task, or its other runs. `position` orders all runs.

RUNS_IN_A_COMMIT = 2**24

_COMMIT = """(SELECT rev, token FROM tasc_log WHERE namespace = :namespace
    ORDER BY rev DESC LIMIT 1) AS newest"""
_OF_TASK = "namespace = :namespace AND task = its_task AND failed = its_kind"
_LAST_NUMBER = f"(SELECT number FROM tasc_run WHERE {_OF_TASK} ORDER BY number DESC LIMIT 1)"


def _rows(parameter: str, *columns: str) -> str:
    # Each `LIMIT` makes SQLite work a value out once, and not at each use.
    values = f"(SELECT w.value FROM {each(parameter)} LIMIT {RUNS_IN_A_COMMIT}) AS w"
    columns = (f"{text(0)} AS its_task", f"{whole(1)} AS its_kind", *columns)
    return f"(SELECT {', '.join(columns)} FROM {values} LIMIT {RUNS_IN_A_COMMIT}) AS given"


_NEW = _rows(
    "runs",
    f"{whole(2)} AS place_in_task",
    f"{text(3)} AS its_scheduler",
    f"{whole(4)} AS place_in_commit",
    f"{text(5)} AS its_body",
)
ADD_RUNS = f"""INSERT INTO tasc_run SELECT :namespace, its_task, its_kind,
    coalesce({_LAST_NUMBER}, 0) + place_in_task, its_scheduler,
    rev * {RUNS_IN_A_COMMIT} + place_in_commit, its_body
    FROM {_NEW} CROSS JOIN {_COMMIT} WHERE token = :token"""
_SURPLUS = f"""SELECT tasc_run.{{row_id}} FROM {_rows("kept", f"{whole(2)} AS keep")}
    CROSS JOIN tasc_run WHERE {_OF_TASK} AND number <= {_LAST_NUMBER} - keep"""
TRIM_RUNS = f"DELETE FROM tasc_run WHERE {{row_id}} {among(_SURPLUS)}"

NOTE_ENDED = f"""INSERT INTO tasc_run_ended SELECT :namespace, {text(0)}, {NOW}
    FROM {_COMMIT}, {each("ended")} WHERE token = :token
    AND (SELECT 1 FROM tasc_run WHERE namespace = :namespace AND task = {text(0)} LIMIT 1) = 1
    ON CONFLICT (namespace, task) DO UPDATE SET ended = excluded.ended"""
_EXPIRED = f"""SELECT task FROM tasc_run_ended WHERE namespace = :namespace
    AND ended <= {NOW} - :keep ORDER BY ended LIMIT :most"""
ANY_EXPIRED = f"SELECT 1 FROM ({_EXPIRED}) AS expired LIMIT 1"
PURGE_RUNS = (
    f"""DELETE FROM tasc_run WHERE namespace = :namespace AND task {among(_EXPIRED)}
    AND (SELECT 1 FROM tasc_record AS r WHERE r.namespace = :namespace
        AND key = (task || :suffix) {{usual_order}}) IS NULL""",
    f"DELETE FROM tasc_run_ended WHERE namespace = :namespace AND task {among(_EXPIRED)}",
)

_RUNS = (
    "SELECT position, task, body FROM tasc_run WHERE namespace = :namespace AND failed = :failed"
)
RUNS_OF_TASK = f"{_RUNS} AND task = :key ORDER BY number DESC LIMIT :most"
RUNS_OF_SCHEDULER = (
    f"{_RUNS} AND scheduler = :key AND position >= 0 ORDER BY position DESC LIMIT :most"
)
NEXT_SCHEDULER = """SELECT scheduler FROM tasc_run WHERE namespace = :namespace
    AND scheduler > :after AND position >= 0 ORDER BY scheduler LIMIT 1"""

# It books `:seconds` of the rate, and says in how many seconds that stretch begins. Only a clock
# that was set back can have booked further ahead than `:horizon`.
BOOK_RATE = f"""INSERT INTO tasc_rate VALUES (:namespace, :scheduler, {NOW} + :seconds)
    ON CONFLICT (namespace, scheduler) DO UPDATE SET booked_until = :seconds + CASE
        WHEN tasc_rate.booked_until BETWEEN {NOW} AND {NOW} + :horizon THEN tasc_rate.booked_until
        ELSE {NOW} END
    RETURNING booked_until - :seconds - {NOW}"""


# The SQL of what all nodes have done lately. Each adds its sample to the row of that time.

ACTIVITY_FIELDS = ("slot", "runs", "failures", "timed", "lateness", "waiting", "stored_waiting")
KEPT_SLOTS = 360

_SUMS = ", ".join(
    f"{each} = tasc_activity.{each} + excluded.{each}" for each in ACTIVITY_FIELDS[1:-1]
)
# Every node counts the same stored jobs, so those are not added up.
ADD_ACTIVITY = f"""INSERT INTO tasc_activity VALUES (:namespace, :{", :".join(ACTIVITY_FIELDS)})
    ON CONFLICT (namespace, slot) DO UPDATE SET {_SUMS},
    stored_waiting = {{greatest}}(tasc_activity.stored_waiting, excluded.stored_waiting)"""
TRIM_ACTIVITY = f"""DELETE FROM tasc_activity WHERE namespace = :namespace
    AND slot <= CAST(:slot AS BIGINT) - {KEPT_SLOTS}"""
READ_ACTIVITY = f"""
    SELECT {", ".join(ACTIVITY_FIELDS)} FROM tasc_activity
    WHERE namespace = :namespace ORDER BY slot"""


# The runs in a store. They are written with the commit of their task, by `Store.commit`.

KEEP_ENDED_SECONDS = 7 * 86400
PURGE_BATCH = 500


class NewRun(msgspec.Struct, frozen=True, gc=False):
    task: str
    """The start of its records' keys."""
    is_failure: bool
    keep: int
    body: str


def adding_runs(new: Sequence[NewRun], ended: Sequence[str], values: Values) -> list[Statement]:
    """What follows a commit's own statements. `ended` are the tasks that it erases."""
    statements: list[Statement] = []
    if new:
        counts: dict[tuple[str, int, int], int] = {}
        rows = []
        for position, run in enumerate(new):
            task, failed = run.task, +run.is_failure
            counts[line] = count = counts.get(line := (task, failed, run.keep), 0) + 1
            rows.append((task, failed, count, task.partition("\t")[0], position, run.body))
        statements.append((ADD_RUNS, {**values, "runs": to_text(rows)}))
        statements.append((TRIM_RUNS, {**values, "kept": to_text([*counts])}))
    if ended:
        statements.append((NOTE_ENDED, {**values, "ended": to_text([[t] for t in ended])}))
    return statements


def purge_runs(database: Database, values: Values, lock: Lock) -> bool:
    """Drop some histories of tasks that ended a week ago. Says whether there were any."""
    values = {**values, "keep": KEEP_ENDED_SECONDS, "most": PURGE_BATCH}
    if has_some := bool(database.read(ANY_EXPIRED, values)):
        database.write([(each, values) for each in PURGE_RUNS], lock)
    return has_some


def newest_runs(
    database: Database, namespace: str, key: str, limit: int, failed: bool
) -> list[tuple[int, str, str]]:
    """The position, task and body of the last runs of a task, or of a scheduler."""
    statement = RUNS_OF_TASK if "\t" in key else RUNS_OF_SCHEDULER
    values = {"namespace": namespace, "key": key, "most": limit}
    reads = [(statement, values | {"failed": kind}) for kind in range(failed, 2)]
    return sorted((row for rows in database.write(reads, None) for row in rows), reverse=True)[
        :limit
    ]


def schedulers_in_history(database: Database, namespace: str) -> list[str]:
    found = [""]
    while rows := database.read(NEXT_SCHEDULER, {"namespace": namespace, "after": found[-1]}):
        found.append(rows[0][0])
    return found[1:]


# What a store does, whichever database it is in. One thread uses it.
#
# Any operation may raise `OSError`, and the store must then be closed.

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
        if not self._write([OPEN, APPEND_IF_FENCE_HOLDS, PUT], values)[0]:
            migrations.read_format(self._db)
            raise OSError("its format has changed")

    def heartbeat(self, session: str, lease: float, cursor: int) -> bool:
        """Extend the lease unless the session has been ended, and trim the log."""
        values = self._values(session=session, lease=lease, cursor=cursor)
        return bool(self._write([RENEW, TRIM], values)[0])

    def dead_peers(self, session: str, by_lease: bool) -> list[str]:
        peers = self._read(PEERS, self._values(session=session))
        return [
            peer
            for peer, has_lapsed, may_be_free in peers
            if (by_lease and has_lapsed) or self._is_dead(peer, may_be_free)
        ]

    def live_sessions(self) -> dict[str, str]:
        """The name of each one's node."""
        rows = self._read(SESSIONS, self._values())
        return {
            id: name or id for id, name, may_be_free in rows if not self._is_dead(id, may_be_free)
        }

    def expire(self, session: str) -> None:
        """End a session. No write of its own follows this in the log."""
        values = self._entry(session, new_token(), [Write(session_key(session), None, None)])
        self._write([APPEND_IF_FENCE_HOLDS, DELETE, CLOSE], values)
        self._db.forget_lock(session)

    def commit(
        self, session: str, token: str, writes: Sequence[Write], new_runs: Sequence[NewRun] = ()
    ) -> bool:
        """All or nothing: the session must exist, and every version must match."""
        values = self._entry(session, token, writes)
        deleted = [write.key for write in writes if write.value is None]
        own = [APPEND_IF_FENCE_HOLDS, PUT, *[DELETE] * bool(deleted)]
        own += [TRIM] * (session == NO_SESSION)  # There may be no node to do it.
        statements: list[Statement] = [(each, values) for each in own]
        ended = [key.rpartition("\t")[0] for key in deleted if key.endswith(f"\t{MEMBERSHIP}")]
        statements += adding_runs(new_runs, ended, self._values(token=token))
        return bool(self._db.write(statements, self._lock)[0])

    def has_committed(self, token: str) -> bool:
        return bool(self._read(FIND_COMMIT, self._values(token=token)))

    def purge_history(self) -> bool:
        """Says whether there may be more."""
        values = self._values(suffix=f"\t{MEMBERSHIP}")
        return purge_runs(self._db, values, self._lock)

    def runs(self, key: str, limit: int, failed: bool) -> list[tuple[int, str, str]]:
        return newest_runs(self._db, self._namespace, key, limit, failed)

    def schedulers_with_runs(self) -> list[str]:
        return schedulers_in_history(self._db, self._namespace)

    def add_activity(self, sample: Sequence[float]) -> None:
        values = self._values(**dict(zip(ACTIVITY_FIELDS, sample, strict=True)))
        self._db.write([(ADD_ACTIVITY, values), (TRIM_ACTIVITY, values)], None)

    def activity(self) -> Rows:
        return self._read(READ_ACTIVITY, self._values())

    def book(self, scheduler: str, seconds: float, horizon: float) -> float:
        """Book a stretch of a scheduler's rate, and return how long it is until that begins."""
        values = self._values(scheduler=scheduler, seconds=seconds, horizon=horizon)
        return float(self._db.write([(BOOK_RATE, values)], None)[0][0][0])

    def read_range(self, first: str, end: str, most: int) -> list[Write]:
        """Records by key, from `first` up to `end` but without it."""
        rows = self._read(READ_RANGE, self._values(first=first, end=end, most=most))
        return [Write(*row) for row in rows]

    def read(self) -> tuple[Position, list[Write]]:
        """Every record with its version, the oldest first, and where the log then stood."""
        rows = self._read(READ, self._values())
        position = next((Position(*row[1:]) for row in rows if row[0] is None), Position(0, ""))
        return position, [Write(*row) for row in rows if row[0] is not None]

    def tail(self, after: Position) -> list[Entry]:
        """The next entries of the log, up to `MAX_ENTRIES_READ`. Raises `Gap`."""
        rows = self._read(TAIL, self._values(cursor=after.rev, most=MAX_ENTRIES_READ))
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
