"""A store in PostgreSQL, shared by many hosts."""

import functools
import hashlib
import math
import os
import re
import selectors
from collections.abc import Mapping, Sequence

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.sql import quote

from tasc.errors import StoreError
from tasc.settings.store_url import StoreUrl
from tasc.store import sql
from tasc.store.base import Rows, Store

_SESSION_LOCK = "hashtextextended('tasc ' || {}, 0)"
_DIALECT = {
    "each_write": "jsonb_array_elements(CAST(body AS JSONB))",
    "row_id": "ctid",
    "among": "= ANY (ARRAY(",
    "now": "extract(epoch FROM clock_timestamp())",
    "lock_may_be_free": f"pg_try_advisory_xact_lock_shared({_SESSION_LOCK.format('id')})",
}
# Set for each transaction, since a connection pooler keeps nothing longer.
_LIMITS = "SET LOCAL lock_timeout = :patience; SET LOCAL statement_timeout = :patience"
_sockets: set[int] = set()


def _after_fork() -> None:
    # The child would keep the parent's lock alive. Closing the socket would free its number.
    with open(os.devnull) as nothing:
        while _sockets:
            os.dup2(nothing.fileno(), _sockets.pop(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class PostgresStore(Store):
    def __init__(self, url: StoreUrl, namespace: str, patience: float) -> None:
        super().__init__(url, namespace)
        self._patience = patience
        seconds = math.ceil(patience)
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
            raise StoreError(f"{self._url} is encoded in {encoding}; create a database in UTF8")
        if self._read("SELECT to_regclass('tasc_format') IS NULL", {}) == [(True,)]:
            self._write(sql.CREATE, {}, lock="")
        self._check_format()

    def _take_liveness_lock(self, session: str) -> None:
        statement = f"SELECT pg_advisory_lock({_SESSION_LOCK.format(':session')})"
        self._read(statement, {"session": session})

    def _read(self, statement: str, values: Mapping[str, object]) -> Rows:
        return self._send([statement], values)[0]

    def _write(
        self, statements: Sequence[str], values: Mapping[str, object], lock: str | None = None
    ) -> list[Rows]:
        # One message, so that a node that freezes cannot be holding the lock. The lock has a
        # statement of its own, since each statement takes its snapshot as it starts.
        digest = hashlib.sha256(f"tasc {self._namespace if lock is None else lock}".encode())
        values = {**values, "lock": int.from_bytes(digest.digest()[:7])}
        values["patience"] = math.ceil(self._patience * 1000)
        isolation = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        opening = [isolation, _LIMITS, "SELECT pg_advisory_xact_lock(:lock)"]
        return self._send([*opening, *statements], values)[-len(statements) :]

    def _send(self, statements: Sequence[str], values: Mapping[str, object]) -> list[Rows]:
        try:
            literals = {name: quote(value, self._db) for name, value in values.items()}
            message = ";".join(map(_in_dialect, statements)).format_map(literals)
            return [self._rows_of(result) for result in self._exchange(message.encode())]
        except psycopg.Error as error:
            raise OSError(_first_line(str(error))) from None

    def _exchange(self, message: bytes) -> list[PGresult]:
        # A cursor would wait for ever on a server that has gone silent.
        wire = self._db.pgconn
        results: list[PGresult] = []
        wire.send_query(message)
        while wire.flush():
            self._await(selectors.EVENT_READ | selectors.EVENT_WRITE)
        while True:
            while wire.is_busy():
                self._await(selectors.EVENT_READ)
            if (result := wire.get_result()) is None:
                return results
            results.append(result)

    def _await(self, events: int) -> None:
        self._selector.modify(self._socket, events)
        if not self._selector.select(self._patience):
            raise TimeoutError(f"the server has said nothing for {self._patience:g}s")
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
def _in_dialect(statement: str) -> str:
    return re.sub(r":(\w+)", r"{\1}", statement.format_map(_DIALECT))


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
