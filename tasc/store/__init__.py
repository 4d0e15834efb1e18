"""Versioned records, a log of their changes, and the sessions that may write them."""

from tasc.settings.store_url import StoreUrl
from tasc.store.base import Entry, Gap, Position, Store, Write

__all__ = ["Entry", "Gap", "Position", "Store", "Write", "connect"]


def connect(url: StoreUrl, namespace: str, patience: float) -> Store:
    """Raises `StoreError` for what only a person can mend, and `OSError` for the rest."""
    if url.file is not None:
        from tasc.store.sqlite import SqliteStore

        return SqliteStore(url, namespace, patience)
    from tasc.store.postgres import PostgresStore

    return PostgresStore(url, namespace, patience)
