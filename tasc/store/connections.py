"""Sharing connections among threads, and how those who keep asking a store pace themselves."""

import contextlib
import math
import queue
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import after_fork, run_shielded, summary
from tasc.errors import StoreError
from tasc.log import log
from tasc.options import StoreUrl
from tasc.store.database import TooSlow

# Connections that any thread may borrow, for the calls that a user waits for.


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


# What the threads that keep asking a store share: that for tasks, and that for jobs.

BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 0.02, 0.1
MAX_RETRY_SECONDS = 1.0
MAX_IO_TIMEOUT = 3600.0  # Linux refuses a TCP keepalive of over about nine hours.
COMPLAIN_EVERY_SECONDS = 30.0


def poll_pause(seconds_since_news: float) -> float:
    return BUSY_POLL_SECONDS if seconds_since_news < 1 else IDLE_POLL_SECONDS


def longer_pause(pause: float) -> float:
    """Before the next try to connect."""
    return min(pause * 2 + 0.02, MAX_RETRY_SECONDS)


def failure_in_words(error: Exception) -> str:
    return str(error) if _is_expected(error) else summary(error)


def _is_expected(error: Exception) -> bool:
    return isinstance(error, OSError | StoreError)


class Complaints:
    """Logs the first failure of an outage, and then one now and then."""

    def __init__(self, event: str, url: StoreUrl) -> None:
        self._event, self._url, self._logged_at = event, url, -math.inf

    @property
    def has_logged(self) -> bool:
        return self._logged_at > -math.inf

    def add(self, error: Exception) -> None:
        if time.monotonic() - self._logged_at >= COMPLAIN_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            details = {} if _is_expected(error) else {"exc_info": error}
            log.error(self._event, store=str(self._url), error=failure_in_words(error), **details)

    def clear(self) -> None:
        self._logged_at = -math.inf


class BusyTokens:
    """A manual clock must not move on while the store owes an answer. Each wake-up adds one."""

    def __init__(self, system: ActorSystem) -> None:
        self._system, self._tokens = system, deque[object]()

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self) -> None:
        if self._system.timers.driven:
            self._system.workers.hold(token := object())
            self._tokens.append(token)

    def release(self, count: int) -> None:
        """The oldest ones. Any added since they were counted stand for work that is yet to come."""
        for _ in range(count):
            self._system.workers.release(self._tokens.popleft())


# Tells those in this process who wait on a store that its tasks or its jobs have changed.
#
# They would find out by themselves a little later, but a manual clock must not move on before then.


class Listener(Protocol):
    def wake(self) -> None: ...


_listeners: list[tuple[object, weakref.ref[Listener]]] = []


def listen_for_news(topic: object, listener: Listener) -> None:
    """For as long as the listener lives."""
    entry = topic, weakref.ref(listener, lambda _: _listeners.remove(entry))
    _listeners.append(entry)


def announce(topic: object, sender: object = None) -> None:
    for subject, reference in _listeners.copy():
        if subject == topic and (listener := reference()) is not None and listener is not sender:
            listener.wake()
