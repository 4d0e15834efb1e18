"""A store in PostgreSQL, shared by many hosts."""

import functools
import hashlib
import math
import os
import re
import selectors
from collections.abc import Sequence

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.sql import quote

from tasc.errors import StoreError
from tasc.settings.store_url import StoreUrl
from tasc.store import dialects, sql
from tasc.store.database import Database, Lock, Rows, Statement, Values

# Set for each transaction, since a connection pooler keeps nothing longer.
_OPENING = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
    "SET LOCAL lock_timeout = {0}; SET LOCAL statement_timeout = {0};"
)
# Unlike the other scans, a plain index scan marks dead entries, which the next one then skips.
_INDEXES = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;"
_BYTES_A_SECOND = 2**20
"""A long message gets more time, since the server says nothing until it has done all of it."""
_sockets: set[int] = set()


def _after_fork() -> None:
    # The child would keep the parent's lock alive. Closing the socket would free its number.
    with open(os.devnull) as nothing:
        while _sockets:
            os.dup2(nothing.fileno(), _sockets.pop(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class PostgresDatabase(Database):
    def __init__(self, url: StoreUrl, timeout: float) -> None:
        super().__init__(url)
        self._timeout = timeout
        self._opening = _OPENING.format(math.ceil(timeout * 1000))
        seconds = math.ceil(timeout)
        options = {"connect_timeout": seconds, "keepalives_idle": seconds}
        options |= {"application_name": "tasc"} | conninfo_to_dict(url.secret)  # type: ignore[arg-type]
        try:
            self._db = psycopg.connect(
                psycopg.conninfo.make_conninfo("", **options), client_encoding="UTF8"
            )
        except (psycopg.Error, UnicodeError) as error:  # The latter for an impossible host name.
            raise OSError(_first_line(str(error))) from None
        self._socket = self._db.fileno()
        _sockets.add(self._socket)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        _sockets.discard(self._socket)
        self._selector.close()
        self._db.close()

    def _prepare(self) -> None:
        if (encoding := self._db.info.parameter_status("server_encoding")) != "UTF8":
            raise StoreError(f"{self.url} is encoded in {encoding}; create a database in UTF8")
        if not self.has_table("tasc_format"):
            self.create(sql.CREATE)
        self.check_format()

    def take_liveness_lock(self, session: str) -> None:
        statement = f"SELECT pg_advisory_lock({dialects.SESSION_LOCK.format(':session')})"
        self.read(statement, {"session": session})

    def insist_on_indexes(self) -> None:
        self._opening += _INDEXES

    def listen(self, channel: str) -> int | None:
        self.read(f"LISTEN {channel}", {})
        return self._socket

    def take_notices(self) -> list[str]:
        wire = self._db.pgconn
        try:
            wire.consume_input()
        except psycopg.Error as error:
            raise OSError(_first_line(str(error))) from None
        return [each.extra.decode(errors="replace") for each in iter(wire.notifies, None)]

    def read(self, statement: str, values: Values) -> Rows:
        return self.write([(statement, values)], None)[0]

    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        # One message, so that a node that freezes cannot be holding the lock. The lock has a
        # statement of its own, since each statement takes its snapshot as it starts.
        try:
            message = self._opening + _taking(lock) + ";".join(map(self._literal, statements))
            results = [self._rows_of(result) for result in self._exchange(message.encode())]
        except psycopg.Error as error:
            raise OSError(_first_line(str(error))) from None
        return results[-len(statements) :]

    def _literal(self, statement: Statement) -> str:
        (template, names), values = in_dialect(statement[0]), statement[1]
        return template.format_map({name: quote(values[name], self._db) for name in names})

    def _exchange(self, message: bytes) -> list[PGresult]:
        # A cursor would wait for ever on a server that has gone silent.
        wire = self._db.pgconn
        results: list[PGresult] = []
        timeout = self._timeout + len(message) // _BYTES_A_SECOND
        wire.send_query(message)
        while wire.flush():
            self._await(selectors.EVENT_READ | selectors.EVENT_WRITE, timeout)
        while True:
            while wire.is_busy():
                self._await(selectors.EVENT_READ, timeout)
            if (result := wire.get_result()) is None:
                return results
            results.append(result)

    def _await(self, events: int, timeout: float) -> None:
        self._selector.modify(self._socket, events)
        if not self._selector.select(timeout):
            raise TimeoutError(f"the server has said nothing for {timeout:g}s")
        self._db.pgconn.consume_input()

    def _rows_of(self, result: PGresult) -> Rows:
        if result.status == ExecStatus.FATAL_ERROR:
            raise OSError(_first_line(result.error_message.decode(errors="replace")))
        if not result.ntuples:
            return []
        reader = Transformer(self._db)
        reader.set_pgresult(result)
        return reader.load_rows(0, result.ntuples, tuple)


@functools.cache
def in_dialect(statement: str) -> tuple[str, tuple[str, ...]]:
    """The statement with `{name}` for each parameter, and their names."""
    text = statement.format_map(dialects.POSTGRES)
    return re.sub(r":(\w+)", r"{\1}", text), tuple(dict.fromkeys(re.findall(r":(\w+)", text)))


def _taking(lock: Lock | None) -> str:
    if lock is None:
        return ""
    number = int.from_bytes(hashlib.sha256(lock.name.encode()).digest()[:7])
    return f"SELECT pg_advisory_xact_lock{'_shared' * lock.is_shared}({number});"


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
