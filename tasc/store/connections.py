"""Connections that any thread may borrow, for the calls that a user waits for."""

import contextlib
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from supervisors.lowlevel import after_fork, run_shielded
from tasc.errors import StoreError
from tasc.store.database import TooSlow


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closable)

TIMEOUT = 5.0
"""For connecting, and again for each answer."""
MAX_CONNECTIONS = 8
MAX_WAIT = 1.0
"""A caller that has waited this long for a connection opens one more, and closes it afterwards."""

_everyone: weakref.WeakSet["Connections[Any]"] = weakref.WeakSet()
_inherited: list[Closable] = []
"""A forked child must neither use nor close these, and so must not drop them either."""


class Connections(Generic[C]):
    def __init__(self, name: str, connect: Callable[[], C], is_local: bool) -> None:
        self._name, self._connect, self._is_local = name, connect, is_local
        self._idle: list[C] = []
        self._is_closed = False
        self.start_afresh()
        weakref.finalize(self, _close_all, self._idle)
        _everyone.add(self)

    def start_afresh(self) -> None:
        _inherited.extend(self._idle)
        self._idle.clear()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(MAX_CONNECTIONS):
            self._permits.put(True)

    def use(self, work: Callable[[C], T]) -> T:
        """Return `work(database)`, which may be called twice. Raises `StoreError`."""
        if self._is_local:  # An interrupt could leave SQLite's locks held.
            return run_shielded(lambda: self._use(work))
        return self._use(work)

    def close(self) -> None:
        """From now on each call has a connection of its own."""
        self._is_closed = True
        _close_all(self._idle)

    def _use(self, work: Callable[[C], T]) -> T:
        has_permit, permits = False, self._permits
        try:
            with contextlib.suppress(queue.Empty):
                has_permit = permits.get(timeout=MAX_WAIT)
            began = time.monotonic()
            try:
                return self._try(work, has_permit)
            except OSError:
                _close_all(self._idle)
                if time.monotonic() - began > MAX_WAIT:
                    raise
            return self._try(work, has_permit)  # The server may only have dropped an idle one.
        except TooSlow as error:
            cause = "an open transaction may hold the same key, or a lock"
            raise StoreError(f"the store {self._name} gave up ({error}); {cause}") from None
        except OSError as error:
            raise StoreError(f"the store {self._name} fails: {error}") from None
        finally:
            if has_permit:
                permits.put(True)

    def _try(self, work: Callable[[C], T], keeps: bool) -> T:
        try:
            database: C | None = self._idle.pop()
        except IndexError:
            database = None
        database = database or self._connect()
        try:
            result = work(database)
        except BaseException:
            database.close()
            raise
        if keeps:
            self._idle.append(database)
        else:
            database.close()
        if self._is_closed:  # Read after adding, since `close` may have just looked.
            _close_all(self._idle)
        return result


def _close_all(idle: list[C]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


def _reset_in_forked_child() -> None:
    for connections in _everyone:
        connections.start_afresh()


after_fork(_reset_in_forked_child)
