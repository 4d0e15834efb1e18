"""One connection to a store's database. One thread uses it at a time.

In a statement, `:name` is a parameter and `{name}` a phrase of the dialect. Any operation may raise
`OSError`, and the connection must then be closed.
"""

import abc
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tasc.options import StoreUrl

# The phrases in which the two databases differ. `among` opens two brackets.

SESSION_LOCK = "hashtextextended('tasc ' || {}, 0)"
_LOCK_IS_FREE = f"pg_try_advisory_xact_lock_shared({SESSION_LOCK.format('id')})"

POSTGRES = {
    "each_write": "jsonb_array_elements(CAST(body AS JSONB))",
    "each": "jsonb_array_elements",
    "json": "JSONB",
    "id": "UUID",
    "bytewise": 'COLLATE "C"',
    "usual_order": 'COLLATE "default"',
    "row_id": "ctid",
    "among": "= ANY (ARRAY(",
    "now": "extract(epoch FROM clock_timestamp())",
    "began": "date_part('epoch', statement_timestamp())",
    "least": "least",
    "greatest": "greatest",
    "floor": "floor",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "has_table": "to_regclass(:table) IS NOT NULL",
    "lock_may_be_free": _LOCK_IS_FREE,
    "lock_is_free": _LOCK_IS_FREE,
    "notify": "pg_notify(:channel, :namespace)",
    "vacuumed_eagerly": (
        "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, "
        "autovacuum_vacuum_cost_delay = 0)"
    ),
}
SQLITE = {
    "each_write": "json_each(body)",
    "each": "json_each",
    "json": "TEXT",
    "id": "TEXT",
    "bytewise": "",
    "usual_order": "",
    "row_id": "rowid",
    "among": "IN (SELECT * FROM (",
    "now": "(julianday('now') - 2440587.5) * 86400",
    "began": "(julianday('now') - 2440587.5) * 86400",
    "least": "min",
    "greatest": "max",
    "floor": "",  # Its cast to an integer rounds down by itself.
    "skip_locked": "",
    "has_table": "EXISTS (SELECT 1 FROM sqlite_schema WHERE name = :table)",
    "lock_may_be_free": "TRUE",
    "lock_is_free": "has_lost_its_lock(id)",  # Each connection defines it.
    "notify": "NULL",
    "vacuumed_eagerly": "",
}


READ_FORMAT = "SELECT max(version) FROM tasc_format"
NODE_NAME = """(SELECT value FROM tasc_record AS r
    WHERE r.namespace = tasc_session.namespace AND key = id || '\tsession')"""
# A node that holds its lock may still be at work, however late it is with its lease.
IS_ALIVE = "CASE WHEN holds_lock THEN NOT {lock_is_free} ELSE expires > {now} END"
LIVE_NAMESPACES = f"SELECT DISTINCT namespace FROM tasc_session WHERE {IS_ALIVE}"


def lock_number(name: str) -> int:
    """PostgreSQL's advisory locks have numbers."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


# Parts of statements that take their rows as one JSON parameter.

NOW = "coalesce(CAST(:now AS DOUBLE PRECISION), {began})"
"""The store's clock, unless a manual one stands in."""


def each(parameter: str) -> str:
    """The rows of a JSON array, as the table `w`."""
    return f"{{each}}(CAST(CAST(:{parameter} AS TEXT) AS {{json}})) AS w"


def text(index: int) -> str:
    return f"(w.value ->> {index})"


def whole(index: int) -> str:
    return f"CAST(w.value ->> {index} AS INTEGER)"


def real(index: int) -> str:
    return f"CAST(w.value ->> {index} AS DOUBLE PRECISION)"


def uuid(index: int) -> str:
    return f"CAST(w.value ->> {index} AS {{id}})"


def among(select: str) -> str:
    return f"{{among}} {select}))"


# One connection to a store's database. One thread uses it at a time.

Rows = list[tuple[Any, ...]]
Values = Mapping[str, object]
Statement = tuple[str, Values]


class TooSlow(OSError):
    """The server gave up on a statement, which was slow or was waiting for a lock."""


class Lock(NamedTuple):
    """What a transaction holds on PostgreSQL. SQLite has only one writer anyway."""

    name: str
    is_shared: bool = False


class Database(abc.ABC):
    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self.keeps_sessions = not url.lease_only
        """False if a lock or a prepared statement may not outlast its transaction."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def read(self, statement: str, values: Values) -> Rows: ...

    @abc.abstractmethod
    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        """Run them as one transaction, and return the rows of each."""

    @abc.abstractmethod
    def migrate(self) -> None:
        """Take the missing steps in one transaction, unless a node has opened a session.

        Several processes may do so at once. The caller reads the format to see how it went.
        """

    @abc.abstractmethod
    def take_liveness_lock(self, session: str) -> None:
        """Hold a lock that ends with this process."""

    def has_lost_its_lock(self, session: str) -> bool:
        """Asked where the dialect's `lock_may_be_free` is true."""
        return True

    def forget_lock(self, session: str) -> None:
        return

    def begin_work(self) -> None:
        """Called once, when the tables are up to date."""
        return

    def listen(self, channel: str) -> int | None:
        """A descriptor that turns readable when there may be notices, if the database has them."""
        return None

    def take_notices(self) -> list[str]:
        return []

    def has_table(self, name: str) -> bool:
        return bool(self.read("SELECT {has_table}", {"table": name})[0][0])
