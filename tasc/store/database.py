"""One connection to a store's database, and the dialects of the two databases.

A statement is in PostgreSQL's words, which `in_sqlite` translates. `:name` is a parameter, and
`{name}` a phrase that each dialect spells out, for where the two differ in more than a word.
"""

import abc
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tasc.errors import InvalidSetting
from tasc.options import StoreUrl

Rows = list[tuple[Any, ...]]
Values = Mapping[str, object]
Statement = tuple[str, Values]


class TooSlow(OSError):
    """The server gave up on a statement, which was slow or was waiting for a lock."""


class LostDeadlock(OSError):
    """The server undid the transaction to let another go on, so it is worth another try."""


class Refused(OSError):
    """Another writer came first, so the transaction did nothing. The connection is still good."""


def refusal_of_text(error: UnicodeEncodeError) -> InvalidSetting:
    """For a lone surrogate, which is how Python reads a byte that is not UTF-8."""
    return InvalidSetting("text", error.object, "a store takes only valid Unicode; type it again")


class Lock(NamedTuple):
    """What a transaction holds on PostgreSQL. SQLite has only one writer anyway."""

    name: str
    is_shared: bool = False


class Database(abc.ABC):
    """One thread uses it at a time. Any call may raise `OSError`, and it must then be closed."""

    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self.keeps_sessions = not url.lease_only
        """False if a lock or a prepared statement may not outlast its transaction."""
        self.notices_on: int | None = None
        """After `listen`, if it has notices: a descriptor that turns readable as one comes."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def read(self, statement: str, values: Values) -> Rows:
        [rows] = self.read_all([(statement, values)])
        return rows

    @abc.abstractmethod
    def read_all(self, statements: Sequence[Statement]) -> list[Rows]:
        """In one round trip. A later statement may see more than an earlier one."""

    @abc.abstractmethod
    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        """Run them as one transaction, and return the rows of each.

        It raises `Refused` if one with the value `must_change` changes another number of rows.
        """

    @abc.abstractmethod
    def migrate(self) -> None:
        """Take the missing steps in one transaction, unless a node has opened a session.

        Several processes may do so at once. The caller reads the format to see how it went.
        """

    @abc.abstractmethod
    def take_liveness_lock(self, session: str) -> None:
        """Hold a lock that ends with this process."""

    def forget_lock(self, session: str) -> None:
        return

    def begin_work(self) -> None:
        """Called once, when the tables are up to date."""
        return

    def listen(self, channel: str) -> None:
        return

    def take_notices(self) -> list[str]:
        return []

    def has_table(self, name: str) -> bool:
        [(is_there,)] = self.read("SELECT {has_table}", {"table": name})
        return bool(is_there)


def lock_number(name: str) -> int:
    """PostgreSQL's advisory locks have numbers."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


# The dialects.

SESSION_LOCK = "hashtextextended('tasc ' || {}, 0)"
_LOCK_IS_FREE = f"pg_try_advisory_xact_lock_shared({SESSION_LOCK.format('id')})"

POSTGRES = {
    "id": "UUID",
    "bytewise": 'COLLATE "C"',
    "now": "extract(epoch FROM clock_timestamp())",
    "has_table": "to_regclass(:table) IS NOT NULL",
    "lock_is_free": _LOCK_IS_FREE,
    "updated_in_place": (
        "WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0, "
        "autovacuum_vacuum_threshold = 50000)"
    ),
    "vacuumed_eagerly": (
        "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, "
        "autovacuum_vacuum_cost_delay = 0)"
    ),
}
SQLITE = {
    "id": "TEXT",
    "bytewise": "",
    "now": "(julianday('now') - 2440587.5) * 86400",
    "has_table": "EXISTS (SELECT 1 FROM sqlite_schema WHERE name = :table)",
    "lock_is_free": "has_lost_its_lock(id)",  # Each connection defines it.
    "updated_in_place": "",
    "vacuumed_eagerly": "",
}
_SQLITE_WORDS = {
    "= ANY (ARRAY(": "IN (SELECT * FROM (",
    "= ANY (ARRAY[w.key])": "= w.key",
    "= ANY (ARRAY[w.id])": "= w.id",
    "= ANY (ARRAY[s.id])": "= s.id",
    "AS JSONB": "AS TEXT",
    "AS UUID": "AS TEXT",
    "FOR UPDATE SKIP LOCKED": "",
    " FOR UPDATE)": ")",
    "chr(": "char(",
    "ctid": "rowid",
    "date_part('epoch', statement_timestamp())": SQLITE["now"],
    "floor(": "(",  # Its cast to an integer rounds down by itself.
    "greatest(": "max(",
    "jsonb_array_elements(": "json_each(",
    "json_agg(": "json_group_array(",
    "json_build_array(": "json_array(",
    "least(": "min(",
    "strpos(": "instr(",
    "pg_notify(:channel, :namespace)": "NULL",
    "pg_advisory_xact_lock_shared(:lock)": "NULL",
}


@functools.cache
def in_sqlite(statement: str) -> str:
    statement = statement.format_map(SQLITE)
    for on_postgres, on_sqlite in _SQLITE_WORDS.items():
        statement = statement.replace(on_postgres, on_sqlite)
    return statement


# What several users of a store ask it

NOW = "coalesce(CAST(:now AS DOUBLE PRECISION), date_part('epoch', statement_timestamp()))"
"""The store's clock, unless a manual one stands in."""
NOTIFY = "SELECT pg_notify(:channel, :namespace)"
READ_FORMAT = "SELECT max(version) FROM tasc_format"
# A node that holds its lock may still be at work, however late it is with its lease.
IS_ALIVE = "CASE WHEN holds_lock THEN NOT {lock_is_free} ELSE expires > {now} END"
LIVE_NAMESPACES = f"SELECT DISTINCT namespace FROM tasc_session WHERE {IS_ALIVE}"
