"""Connections to a store, and in it: versioned records, their log, and sessions."""

from supervisors import Clock
from tasc.options import StoreUrl
from tasc.store.opening import open_database
from tasc.store.task_log import Entry, Gap, Position, Store, Write

__all__ = ["Entry", "Gap", "Position", "Store", "Write", "connect"]


def connect(
    url: StoreUrl,
    namespace: str,
    timeout: float,
    clock: Clock | None = None,
    waits_its_turn: bool = True,
) -> Store:
    return Store(open_database(url, namespace, timeout, clock, waits_its_turn), namespace, clock)
