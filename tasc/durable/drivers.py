"""Running a statement on a caller's own connection to PostgreSQL, whichever library it is from.

Nothing here commits, and the library's errors reach the caller as they are. Each statement must
return rows, since in psycopg's pipeline mode a cursor cannot tell beforehand whether it has any.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tasc.errors import InvalidSetting
from tasc.store.database import Rows, Values

_KINDS = "pass a psycopg, psycopg2 or asyncpg connection, one of SQLAlchemy or Django, or a session"


class Driver(NamedTuple):
    run: Callable[[str, Values], Any]
    """It returns the rows, or if `is_async` an awaitable of them."""
    is_async: bool


def driver_for(connection: Any) -> Driver:
    """Raises `InvalidSetting`."""
    packages = {kind.__module__.partition(".")[0] for kind in type(connection).__mro__}
    is_async = any("Async" in kind.__name__ for kind in type(connection).__mro__)
    is_async |= type(connection).__name__ == "async_scoped_session"
    run: Callable[..., Any]
    if "sqlalchemy" in packages and hasattr(connection, "execute"):
        run = _with_async_sqlalchemy if is_async else _with_sqlalchemy
    elif "asyncpg" in packages:
        run, is_async = _with_asyncpg, True
    elif "psycopg" in packages and hasattr(connection, "cursor"):
        run = _with_async_cursor if is_async else _with_cursor
    elif "psycopg2" in packages or getattr(connection, "vendor", None) == "postgresql":  # Django's.
        run = _with_cursor
    else:
        raise InvalidSetting("connection", ..., f"{_KINDS}, to the store's PostgreSQL database")
    return Driver(functools.partial(run, connection), is_async)


def _spelt(statement: str, values: Values, style: str) -> tuple[str, dict[str, object]]:
    from tasc.store.postgres import in_dialect

    template, names = in_dialect(statement)
    marks = {name: style.format(name=name, number=n) for n, name in enumerate(names, 1)}
    return template.format_map(marks), {name: values[name] for name in names}


def _as_tuples(rows: Any) -> Rows:
    return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


def _with_cursor(connection: Any, statement: str, values: Values) -> Rows:
    with connection.cursor() as cursor:
        cursor.execute(*_spelt(statement, values, "%({name})s"))
        return _as_tuples(cursor.fetchall())


async def _with_async_cursor(connection: Any, statement: str, values: Values) -> Rows:
    async with connection.cursor() as cursor:
        await cursor.execute(*_spelt(statement, values, "%({name})s"))
        return _as_tuples(await cursor.fetchall())


async def _with_asyncpg(connection: Any, statement: str, values: Values) -> Rows:
    text, parameters = _spelt(statement, values, "${number}")
    return _as_tuples(await connection.fetch(text, *parameters.values()))


def _execute(connection: Any, statement: str, values: Values) -> Any:
    import sqlalchemy

    text, parameters = _spelt(statement, values, ":{name}")
    return connection.execute(sqlalchemy.text(text), parameters)


def _with_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return _as_tuples(_execute(connection, statement, values))


async def _with_async_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return _as_tuples(await _execute(connection, statement, values))
