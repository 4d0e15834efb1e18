"""Running a statement on a caller's own connection to PostgreSQL, whichever library it is from.

Nothing here commits, and the library's errors reach the caller as they are. Each statement must
return rows, since in psycopg's pipeline mode a cursor cannot tell beforehand whether it has any.
"""

import functools
import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tasc.errors import InvalidSetting
from tasc.store.database import Database, Rows, Values

_KINDS = (
    "pass a psycopg, psycopg2 or asyncpg connection, one of SQLAlchemy or Django, or a session, "
    "to the store's PostgreSQL database"
)
_A_POOL = "it is a pool or an engine, which would store the job outside your transaction"
_TABLE = re.compile(r"\btasc_\w+\b(?!\.)")


class Driver(NamedTuple):
    """If `is_async`, both functions return an awaitable."""

    run: Callable[[str, Values], Any]
    """It returns the rows."""
    address: Callable[[], Any]
    """It returns what the connection was made to, without asking the server, or else `None`."""
    is_async: bool


class Home:
    """Where a store's tables are, for statements on connections that are not its own.

    On another database such a statement would misplace the job, or fail and so spoil the caller's
    transaction. So the first connection to each new address is asked where it leads.
    """

    def __init__(self, database: Database) -> None:
        from tasc.store.postgres import IDENTITY, PostgresDatabase

        assert isinstance(database, PostgresDatabase)
        self.identifying = IDENTITY
        self._schema = database.schema
        self._addresses: set[object] = {_address_in(database.info)}

    def is_at(self, address: object) -> bool:
        return address in self._addresses

    def note_address(self, address: object) -> None:
        if address is not None:
            self._addresses.add(address)

    def qualified(self, statement: str) -> str:
        """With the schema before each table, since the caller's `search_path` may be any."""
        return _with_schema(statement, self._schema)


@functools.cache
def _with_schema(statement: str, schema: str) -> str:
    return _TABLE.sub(lambda table: f"{schema}.{table[0]}", statement)


def driver_for(connection: Any) -> Driver:
    """Raises `InvalidSetting`."""
    kinds = connection.__class__.__mro__  # Not `type`, which for a tracer's proxy is the proxy's.
    packages = {kind.__module__.partition(".")[0] for kind in kinds}
    is_async = any(kind.__name__.startswith(("Async", "async_")) for kind in kinds)
    run: Callable[..., Any]
    address: Callable[..., Any]
    if "sqlalchemy" in packages and hasattr(connection, "execute"):
        run = _with_async_sqlalchemy if is_async else _with_sqlalchemy
        address = _address_of_async_sqlalchemy if is_async else _address_of_sqlalchemy
    elif "asyncpg" in packages and hasattr(connection, "is_in_transaction"):
        run, address, is_async = _with_asyncpg, _address_when_awaited, True
    elif "psycopg" in packages and hasattr(connection, "cursor"):
        run = _with_async_psycopg if is_async else _with_psycopg
        address = _address_when_awaited if is_async else _address_of
    elif "psycopg2" in packages and hasattr(connection, "cursor"):
        run, address = _with_psycopg2, _address_of
    elif getattr(connection, "vendor", None) == "postgresql":
        run, address = _with_django, _address_of_django
    elif any(kind.__name__.endswith(("Pool", "Engine")) for kind in kinds):
        raise InvalidSetting("connection", ..., f"{_A_POOL}; {_KINDS}")
    else:
        raise InvalidSetting("connection", ..., _KINDS)
    return Driver(
        functools.partial(run, connection), functools.partial(address, connection), is_async
    )


# Where a connection was made to


def _address_in(info: Any) -> object:
    # A hosted service may choose the database by the user or by the options.
    return info.host, info.port, info.dbname, info.user, info.options or ""


def _address_of(connection: Any) -> object:
    """That of a connection of psycopg, psycopg2 or asyncpg. The last has no public way to tell."""
    try:
        if hasattr(connection, "info"):
            return _address_in(connection.info)
        place, given = connection._addr, connection._params
        host, port = place if isinstance(place, tuple) else (place, None)
        options = (given.server_settings or {}).get("options", "")
        return host, port, given.database, given.user, options
    except AttributeError:
        return None


async def _address_when_awaited(connection: Any) -> object:
    return _address_of(connection)


def _address_of_django(connection: Any) -> object:
    connection.ensure_connection()
    return _address_of(connection.connection)


def _address_of_sqlalchemy(given: Any) -> object:
    """Raises `InvalidSetting`."""
    connection = given if hasattr(given, "dialect") else given.connection()  # Else a session.
    if connection.dialect.name != "postgresql":
        raise InvalidSetting("connection", ..., f"it is to {connection.dialect.name}; {_KINDS}")
    return _address_of(connection.connection.driver_connection) or connection.engine.url


async def _address_of_async_sqlalchemy(given: Any) -> object:
    connection = given if hasattr(given, "dialect") else await given.connection()
    return await connection.run_sync(_address_of_sqlalchemy)


# Running a statement


def _spelt(statement: str, values: Values, style: str) -> tuple[str, dict[str, object]]:
    from tasc.store.postgres import in_dialect

    template, names = in_dialect(statement)
    marks = {name: style.format(name=name, number=n) for n, name in enumerate(names, 1)}
    return template.format_map(marks), {name: values[name] for name in names}


def _numbered(statement: str, values: Values) -> tuple[str, list[object]]:
    text, parameters = _spelt(statement, values, "${number}")
    return text, list(parameters.values())


def _for_cursor(cursor: Any, statement: str, values: Values) -> tuple[str, object]:
    import psycopg

    if isinstance(cursor, psycopg.RawCursor | psycopg.AsyncRawCursor):
        return _numbered(statement, values)
    return _spelt(statement, values, "%({name})s")


def _as_tuples(rows: Any) -> Rows:
    return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


def _with_cursor(cursor: Any, statement: str, values: Values) -> Rows:
    with cursor:
        cursor.execute(*_for_cursor(cursor, statement, values))
        return _as_tuples(cursor.fetchall())


def _with_psycopg(connection: Any, statement: str, values: Values) -> Rows:
    from psycopg.rows import tuple_row

    # The caller's kind of cursor stays, since it may be what works behind their pooler.
    return _with_cursor(connection.cursor(row_factory=tuple_row), statement, values)


async def _with_async_psycopg(connection: Any, statement: str, values: Values) -> Rows:
    from psycopg.rows import tuple_row

    async with connection.cursor(row_factory=tuple_row) as cursor:
        await cursor.execute(*_for_cursor(cursor, statement, values))
        return _as_tuples(await cursor.fetchall())


def _with_psycopg2(connection: Any, statement: str, values: Values) -> Rows:
    plain = importlib.import_module("psycopg2.extensions").cursor
    return _with_cursor(connection.cursor(cursor_factory=plain), statement, values)


def _with_django(connection: Any, statement: str, values: Values) -> Rows:
    return _with_cursor(connection.cursor(), statement, values)


async def _with_asyncpg(connection: Any, statement: str, values: Values) -> Rows:
    text, parameters = _numbered(statement, values)
    return _as_tuples(await connection.fetch(text, *parameters))


def _execute(connection: Any, statement: str, values: Values) -> Any:
    import sqlalchemy

    text, parameters = _spelt(statement, values, ":{name}")
    return connection.execute(sqlalchemy.text(text), parameters)


def _with_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return _as_tuples(_execute(connection, statement, values))


async def _with_async_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return _as_tuples(await _execute(connection, statement, values))
