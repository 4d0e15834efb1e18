"""Connections to a store, and in it: versioned records, their log, and sessions."""

from supervisors import Clock
from tasc.settings.store_url import StoreUrl
from tasc.store.base import Entry, Gap, Position, Store, Write
from tasc.store.database import Database
from tasc.store.history import ensure_tables

__all__ = ["Entry", "Gap", "Position", "Store", "Write", "connect", "open_database"]


def open_database(url: StoreUrl, timeout: float, waits_its_turn: bool = True) -> Database:
    """Raises `StoreError` for what only a person can mend, and `OSError` for the rest.

    With `waits_its_turn`, the wait for other users of a SQLite file is fair and has no timeout.
    """
    if url.file is not None:
        from tasc.store.sqlite import SqliteDatabase

        return SqliteDatabase(url, timeout, waits_its_turn)
    from tasc.store.postgres import PostgresDatabase

    return PostgresDatabase(url, timeout)


def connect(
    url: StoreUrl,
    namespace: str,
    timeout: float,
    clock: Clock | None = None,
    waits_its_turn: bool = True,
) -> Store:
    database = open_database(url, timeout, waits_its_turn)
    try:
        has_history = ensure_tables(database)
        database.insist_on_indexes()
    except BaseException:
        database.close()
        raise
    return Store(database, namespace, has_history, clock)
