"""A scheduler's rate over all nodes. A node books a stretch of it, and waits for that to begin."""

import operator

from supervisors import ActorSystem
from tasc.cluster.connection import StoreConnection
from tasc.options import Rate
from tasc.store import Store
from tasc.tasks.backend import Starter

MAX_NODES = 100


class SharedTokens:
    """The starter's lock is held in `admit`. Only one booking is under way at a time."""

    def __init__(
        self,
        connection: StoreConnection,
        name: str,
        rate: Rate,
        starter: Starter,
        system: ActorSystem,
    ) -> None:
        self._connection, self._name, self._rate = connection, name, rate
        self._starter, self._timers = starter, system.timers
        self._tokens, self._is_booking = 0, False

    def admit(self) -> bool:
        if self._tokens:
            self._tokens -= 1
            return True
        if not self._is_booking:
            self._is_booking = True
            self._connection.ask(self._book)
        return False

    def _book(self, store: Store) -> None:
        rate = self._rate
        count = max(min(len(self._starter), rate.burst), 1)
        horizon = MAX_NODES * rate.burst / rate.per_second
        wait = store.book(self._name, count / rate.per_second, horizon)

        def grant() -> None:
            self._tokens = count
            self._is_booking = False  # Last, or `admit` could book again with tokens on the way.
            self._starter.start_some()

        if wait > 1e-6:
            self._timers.after(wait, operator.call, grant)
        else:
            grant()
