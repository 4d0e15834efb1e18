"""A store in PostgreSQL, shared by many hosts."""

import asyncio
import functools
import math
import os
import re
import selectors
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import DiagnosticField, Escaping, ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.sql import quote

from supervisors.lowlevel import after_fork
from tasc.errors import StoreError
from tasc.options import StoreUrl
from tasc.store import migrations
from tasc.store.connections import Selector, ServerFull
from tasc.store.database import (
    POSTGRES,
    SESSION_LOCK,
    Database,
    Lock,
    LostDeadlock,
    Refused,
    Rows,
    Statement,
    TooSlow,
    Values,
    lock_number,
    refusal_of_text,
)

# Unlike the other scans, a plain index scan marks dead entries, which the next one then skips.
_INDEXES_ONLY = dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "off"
)
_JOINS_AS_WRITTEN = {"join_collapse_limit": "1"}

# The server's error codes
_TIMEOUTS = (b"57014", b"55P03")
_NOT_ALLOWED, _NO_SCHEMA, _NOT_READY = b"42501", b"3F000", b"55000"
_IN_USE, _DEADLOCK = b"55006", b"40P01"
# A failure to connect comes without its code.
_SERVER_FULL = re.compile("too many (clients|connections)|remaining connection slots")

_MIGRATION_SECONDS = 3600
"""A step may rewrite a large table."""
_SERVER_FIRST_SECONDS = 0.25
"""The server's own timeout comes this much sooner, since it can say what was wrong."""
_PLANS_LAST_SECONDS = 1.0
"""A plan that was made for an empty table may be ruinous once a backlog has come in."""
_BYTES_A_SECOND = 2**20
"""A long message gets more time, since the server says nothing until it has done all of it."""

_STORE_SCHEMA = """SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid = to_regclass('tasc_format')"""
IDENTITY = """SELECT CAST(current_database() AS TEXT),
    to_char(pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS')"""
"""Equal only on one database of one server. A copy has the same rows, but not the same start."""

# SQL has no way to raise an error, but for a cast that fails.
_CAME_FIRST = "another writer came first, and tasc will try again"
_COUNTING_CHANGES = f"""
    WITH changed AS ({{}} RETURNING 1)
    SELECT CAST(CASE WHEN count(*) = :must_change THEN '0' ELSE '{_CAME_FIRST}' END AS INTEGER)
    FROM changed"""

_CAN_BE_PREPARED = re.compile(r"\s*(SELECT|INSERT|UPDATE|DELETE|WITH)")
_TYPES = {str: "text", int: "bigint", float: "double precision"}

_sockets: set[int] = set()


def _reset_in_forked_child() -> None:
    # The child would keep the parent's lock alive. Closing the socket would free its number.
    with open(os.devnull) as nothing:
        while _sockets:
            os.dup2(nothing.fileno(), _sockets.pop(), inheritable=False)


after_fork(_reset_in_forked_child)


class _ServerError(OSError):
    def __init__(self, message: str, sqlstate: bytes | None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class PostgresDatabase(Database):
    def __init__(self, url: StoreUrl, timeout: float) -> None:
        super().__init__(url)
        self._timeout = timeout
        limit = str(math.ceil(timeout * 1000))
        self._settings = {"lock_timeout": limit, "statement_timeout": limit}
        self.schema = "" if url.schema is None else _as_identifier(url.schema)
        """The one that has the store's tables, as SQL. It is known after `begin_work`."""
        if self.schema:
            self._settings["search_path"] = self.schema
        self._opening = _opening(self._settings)
        self._prepared: dict[object, str] | None = None
        """The names of the statements that the server has prepared, if it can keep any."""
        self._planned_at = time.monotonic()
        self._db = _connect(url, math.ceil(timeout))
        self.info = self._db.info
        self._reader, self._escaping = Transformer(self._db), Escaping(self._db.pgconn)
        self._socket = self._db.fileno()
        _sockets.add(self._socket)
        self._selector = Selector()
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
        if self._db.info.server_version < 120000:  # 12 is not promised, but has all that is used.
            version = self._db.info.parameter_status("server_version")
            raise StoreError(f"{self.url}: PostgreSQL {version} is too old; use 13 or later")
        if (encoding := self._db.info.parameter_status("server_encoding")) != "UTF8":
            raise StoreError(f"{self.url} is encoded in {encoding}; create a database in UTF8")
        # A pooler has a process id of its own. It keeps no lock or setting past a transaction.
        [(server,)] = self.read("SELECT pg_backend_pid()", {})
        self.keeps_sessions &= server == self._db.info.backend_pid

    def migrate(self) -> None:
        # The wait for a table's lock stays short, since all its users would wait behind this.
        settings = self._settings | {"statement_timeout": _MIGRATION_SECONDS * 1000}
        message = f"{_opening(settings)};{migrations.script_for_postgres()}"
        try:
            for result in self._exchange(message.encode(), _MIGRATION_SECONDS):
                self._rows_of(result)
        except psycopg.Error as error:
            raise _as_os_error(error) from None
        except LostDeadlock:
            pass  # The caller finds the old format, and tries again.
        except _ServerError as error:
            self._explain_failed_migration(error)

    def _explain_failed_migration(self, error: _ServerError) -> None:
        """It returns if the migration is worth another try."""
        if error.sqlstate == _NOT_ALLOWED:
            raise StoreError(
                f"{self.url} needs the tables of format {migrations.latest_format()}, which this "
                f"user may not create or alter ({error}); have the database's owner apply the "
                "output of `tasc schema`"
            ) from None
        if error.sqlstate == _NO_SCHEMA:
            raise StoreError(
                f"{self.url} names no schema that this user can use; create the schema, "
                "or grant USAGE on it"
            ) from None
        if error.sqlstate == _NOT_READY:
            raise StoreError(f"{self.url} cannot be migrated: {error}") from None
        if error.sqlstate != _IN_USE:
            raise error

    def take_liveness_lock(self, session: str) -> None:
        # The server probes the node's host, which answers however busy the node is.
        settings = {
            "tcp_keepalives_idle": math.ceil(self._timeout / 2),
            "tcp_keepalives_interval": math.ceil(self._timeout / 10),
            "tcp_keepalives_count": 5,
            "tcp_user_timeout": math.ceil(self._timeout * 1000),
        }
        if self.info.server_version >= 140000:
            settings["idle_session_timeout"] = 0
        self._set_for_session(settings)
        statement = f"SELECT pg_advisory_lock({SESSION_LOCK.format(':session')})"
        self.read(statement, {"session": session})

    def begin_work(self) -> None:
        # Behind a pooler, another client's `search_path` could else lead to other tables.
        [(schema,)] = self.read(_STORE_SCHEMA, {})
        self.schema = self._settings["search_path"] = _as_identifier(schema)
        # The tables change faster than the planner's statistics.
        settings = self._settings | _INDEXES_ONLY | _JOINS_AS_WRITTEN
        self._opening = _opening(settings)
        if self.keeps_sessions:
            settings |= {"default_transaction_isolation": "'read committed'"}
            settings |= {"plan_cache_mode": "force_generic_plan"}
            self._set_for_session(settings)
            self._opening, self._prepared = "", {}

    def _set_for_session(self, settings: Mapping[str, object]) -> None:
        self.write([(f"SET {name} = {value}", {}) for name, value in settings.items()], None)

    def listen(self, channel: str) -> None:
        if self.keeps_sessions:
            self.read(f"LISTEN {channel}", {})
            self.notices_on = self._socket

    def take_notices(self) -> list[str]:
        wire = self._db.pgconn
        try:
            wire.consume_input()
        except psycopg.Error as error:
            raise _as_os_error(error) from None
        return [each.extra.decode(errors="replace") for each in iter(wire.notifies, None)]

    def read_all(self, statements: Sequence[Statement]) -> list[Rows]:
        return self.write(statements, None)

    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        try:
            results = self._exchange(self._message_for(statements, lock), self._timeout)
            return [self._rows_of(result) for result in results][-len(statements) :]
        except psycopg.Error as error:
            raise _as_os_error(error) from None
        except LostDeadlock as error:
            if any("must_change" in values for _, values in statements):  # It expects rivals.
                raise Refused(str(error)) from None
            raise

    async def awrite(self, statements: Sequence[Statement]) -> None:
        """For a short message that returns no rows. The event loop does the waiting."""
        loop, wire = asyncio.get_running_loop(), self._db.pgconn
        woken, is_late = asyncio.Event(), False

        def give_up() -> None:
            nonlocal is_late
            is_late = True
            woken.set()

        alarm = loop.call_later(self._timeout + _SERVER_FIRST_SECONDS, give_up)
        try:
            wire.send_query(self._message_for(statements, None))
            loop.add_reader(self._socket, woken.set)
            while True:
                if wire.flush():
                    raise OSError("the server takes no more")
                if wire.is_busy():
                    if is_late:  # Only after a last read, since the loop may have been held up.
                        raise TimeoutError
                    await woken.wait()
                    woken.clear()
                    wire.consume_input()
                elif (result := wire.get_result()) is not None:
                    self._rows_of(result)
                else:
                    return
        except psycopg.Error as error:
            raise _as_os_error(error) from None
        finally:
            alarm.cancel()
            loop.remove_reader(self._socket)

    def _message_for(self, statements: Sequence[Statement], lock: Lock | None) -> bytes:
        # One message, so that a node that freezes cannot be holding the lock. The lock has a
        # statement of its own, since each statement takes its snapshot as it starts.
        message = [self._opening] if self._opening else []
        if self._prepared and time.monotonic() > self._planned_at + _PLANS_LAST_SECONDS:
            self._planned_at = time.monotonic()
            message.append("DISCARD PLANS")
        if lock:
            message.append(_taking(lock))
        try:
            spelt = [self._spell(*statement, message) for statement in statements]
            return ";".join(message + spelt).encode()
        except UnicodeEncodeError as error:
            raise refusal_of_text(error) from None

    def _spell(self, statement: str, values: Values, preamble: list[str]) -> str:
        """The statement with its values. The first time, it adds its PREPARE to `preamble`."""
        if "must_change" in values:
            statement = _COUNTING_CHANGES.format(statement)
        template, names = in_dialect(statement)
        given = [values[name] for name in names]
        literals = [self._quote(each) for each in given]
        if self._prepared is None or not _CAN_BE_PREPARED.match(statement):
            return template.format_map(dict(zip(names, literals, strict=True)))
        key = statement, *map(type, given)
        if (name := self._prepared.get(key)) is None:
            name = self._prepared[key] = f"tasc_{len(self._prepared)}"
            types = _in_brackets([_TYPES.get(type(each), "unknown") for each in given])
            numbered = template.format_map({each: f"${n}" for n, each in enumerate(names, 1)})
            preamble.append(f"PREPARE {name}{types} AS {numbered}")
        return f"EXECUTE {name}{_in_brackets(literals)}"

    def _quote(self, value: object) -> str:
        if type(value) is str and "\0" not in value:
            return self._escaping.escape_literal(value.encode()).decode()
        if value is None:
            return "NULL"
        if type(value) is int:
            return f" {value}"
        return quote(value, self._db)

    def _exchange(self, message: bytes, seconds: float) -> list[PGresult]:
        # A cursor would wait for ever on a server that has gone silent.
        wire = self._db.pgconn
        results: list[PGresult] = []
        timeout = seconds + _SERVER_FIRST_SECONDS + len(message) // _BYTES_A_SECOND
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
            raise TimeoutError(f"the server has said nothing for {timeout:.0f}s")
        self._db.pgconn.consume_input()

    def _rows_of(self, result: PGresult) -> Rows:
        if result.status == ExecStatus.FATAL_ERROR:
            sqlstate = result.error_field(DiagnosticField.SQLSTATE)
            message = _first_line(result.error_message.decode(errors="replace"))
            if _CAME_FIRST in message:
                raise Refused(message)
            if sqlstate == _DEADLOCK:
                raise LostDeadlock(message)
            raise TooSlow(message) if sqlstate in _TIMEOUTS else _ServerError(message, sqlstate)
        if not result.ntuples:
            return []
        self._reader.set_pgresult(result)
        return self._reader.load_rows(0, result.ntuples, tuple)


def _connect(url: StoreUrl, seconds: int) -> psycopg.Connection[Any]:
    options: dict[str, Any] = {"connect_timeout": seconds, "keepalives_idle": seconds}
    options |= {"application_name": "tasc"} | conninfo_to_dict(url.for_libpq())
    hosts = options.get("host") or options.get("hostaddr") or os.environ.get("PGHOST", "")
    if "," in hosts and options.get("target_session_attrs") != "primary":
        options["target_session_attrs"] = "read-write"
    try:
        return psycopg.connect(make_conninfo("", **options), client_encoding="UTF8")
    except (psycopg.Error, UnicodeError) as error:  # The latter for an impossible host name.
        if _SERVER_FULL.search(str(error)):
            raise ServerFull(_first_line(str(error))) from None
        raise _as_os_error(error) from None


@functools.cache
def in_dialect(statement: str) -> tuple[str, tuple[str, ...]]:
    """The statement with `{name}` for each parameter, and their names."""
    text = statement.format_map(POSTGRES)
    names = dict.fromkeys(re.findall(r":(\w+)", text))
    return re.sub(r":(\w+)", r"{\1}", text), tuple(names)


def _opening(settings: Mapping[str, object]) -> str:
    """Sets them for one transaction, which works behind a connection pooler too."""
    local = (f"SET LOCAL {name} = {value}" for name, value in settings.items())
    return ";".join(["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", *local])


def _as_identifier(name: str) -> str:
    """It has no character that a driver could take for the mark of a parameter."""
    escaped = re.sub(r"\W", lambda odd: f"\\+{ord(odd[0]):06X}", name)
    return f'"{name}"' if escaped == name else f'U&"{escaped}"'


def _in_brackets(items: list[str]) -> str:
    return f"({','.join(items)})" if items else ""


@functools.lru_cache
def _taking(lock: Lock) -> str:
    number = lock_number(lock.name)
    return f"SELECT pg_advisory_xact_lock{'_shared' * lock.is_shared}({number})"


def _as_os_error(error: Exception) -> OSError:
    return OSError(_first_line(str(error)))


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
