"""How threads share a store: they borrow connections, pace their polls, and pass on news."""

from __future__ import annotations

import _thread
import contextlib
import functools
import math
import operator
import queue
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import Taker, Timer, after_fork, run_shielded, summary
from tasc.errors import StoreError
from tasc.log import log
from tasc.options import StoreUrl
from tasc.store.database import Database, LostDeadlock, TooSlow

T = TypeVar("T")
C = TypeVar("C", bound=Database)

Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
"""Unlike the default one, it makes no system call but the wait. Each would give up the GIL."""

TIMEOUT = 5.0
"""For a connection to come free, for connecting, and again for each answer."""
MAX_CONNECTIONS = 8
MAX_WAIT = 1.0
"""A call that fails sooner than this, or loses a deadlock, is tried once more."""
SPARE_SECONDS, IDLE_SECONDS = 0.1, 3.0
"""How long a connection may go unused: one of several, and the last one."""
SHORTEST_POLL_SECONDS, BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 0.0005, 0.02, 0.1
MAX_RETRY_SECONDS = 1.0
MAX_IO_TIMEOUT = 3600.0  # Linux refuses a TCP keepalive of over about nine hours.
COMPLAIN_EVERY_SECONDS = 30.0

_everyone: weakref.WeakSet[Connections[Any]] = weakref.WeakSet()
_inherited: list[object] = []
"""A forked child must neither use nor close these connections, and so must not drop them either."""
_listeners: list[tuple[object, weakref.ref[Listener]]] = []


class ServerFull(OSError):
    """The server has all the connections that it allows."""


class Connections(Generic[C]):
    """Any thread may borrow one, for a call that a user waits for.

    Only the holder of a permit opens one, and only if none is idle. That bounds their number.
    """

    def __init__(self, name: str, connect: Callable[[], C], is_local: bool) -> None:
        self._name, self._connect, self._is_local = name, connect, is_local
        self._idle: deque[tuple[C, float]] = deque()
        """Each with the time of its last use, the latest last."""
        self._is_closed = False
        self.start_afresh()
        weakref.finalize(self, _close_all, self._idle)
        _everyone.add(self)

    def start_afresh(self) -> None:
        _inherited.extend(self._idle)
        self._idle.clear()
        self._first_in_line, self._sweeping = threading.RLock(), threading.Lock()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(MAX_CONNECTIONS):
            self._permits.put(True)

    def use(self, work: Callable[[C], T]) -> T:
        """Return `work(database)`, which may be called twice. Raises `StoreError`."""
        if self._is_local:
            # No signal handler may run inside a SQLite call. One that used the store would wait
            # for the call's locks, and SQLite swallows what is raised in a function that it calls.
            return run_shielded(lambda: self._use(work))
        return self._use(work)

    @contextlib.contextmanager
    def idle_one(self) -> Iterator[C | None]:
        """For an event loop, which must wait for nothing: a connection, if one is open and free."""
        line, database = self._first_in_line, None
        is_first = has_permit = False
        try:
            try:  # It must not pass the threads that wait.
                is_first = Taker(functools.partial(line.acquire, False)).taken
                if is_first:
                    has_permit = Taker(self._permits.get_nowait).taken
                    database = Taker(self._idle.pop).taken[0]
            except (queue.Empty, IndexError):
                pass
            finally:
                if is_first:
                    line.release()
            yield database
        except BaseException:
            if database is not None:
                database.close()
            raise
        else:
            if database is not None:
                self._give_back(database)
        finally:
            if has_permit:
                self._permits.put(True)

    def close(self) -> None:
        """From now on each call has a connection of its own."""
        self._is_closed = True
        _close_all(self._idle)

    def _use(self, work: Callable[[C], T]) -> T:
        line, permits = self._first_in_line, self._permits
        is_first = has_permit = False
        deadline = time.monotonic() + TIMEOUT
        try:
            try:  # Without the line, a thread that gives a permit back could take it again at once.
                is_first = Taker(functools.partial(line.acquire, True, TIMEOUT)).taken
                left = max(deadline - time.monotonic(), 0)
                has_permit = Taker(functools.partial(permits.get, True, left)).taken
            except queue.Empty:
                raise StoreError(
                    f"the store {self._name} is too slow: all {MAX_CONNECTIONS} connections of "
                    f"this process were busy for {TIMEOUT:g}s; look for a lock or a long "
                    "transaction in it, or make fewer calls at once"
                ) from None
            finally:
                if is_first:
                    line.release()
            return self._try_twice(work, deadline)
        except TooSlow as error:
            cause = "an open transaction may hold the same key, or a lock"
            raise StoreError(f"the store {self._name} gave up ({error}); {cause}") from None
        except OSError as error:
            raise StoreError(f"the store {self._name} fails: {error}") from None
        finally:
            if has_permit:
                permits.put(True)

    def _try_twice(self, work: Callable[[C], T], deadline: float) -> T:
        began = time.monotonic()
        try:
            return self._try(work, deadline)
        except LostDeadlock:
            pass  # However long it took, since the server needs a second to notice one.
        except OSError:
            _close_all(self._idle)  # The server may only have dropped the idle ones.
            if time.monotonic() - began > MAX_WAIT:
                raise
        return self._try(work, deadline)

    def _try(self, work: Callable[[C], T], deadline: float) -> T:
        database: C | None = None
        try:
            database = self._idle_or_new(deadline)
            result = work(database)
        except BaseException:
            if database is not None:
                database.close()
            raise
        self._give_back(database)
        return result

    def _idle_or_new(self, deadline: float) -> C:
        pause = 0.0
        while True:
            try:
                database: C = Taker(self._idle.pop).taken[0]
                return database
            except IndexError:
                pass
            try:
                return self._connect()
            except ServerFull:  # Other processes will soon close their spare ones.
                pause = longer_pause(pause)
                if time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)

    def _give_back(self, database: C) -> None:
        self._idle.append((database, time.monotonic()))
        if self._is_closed:  # Read after adding, since `close` may have just looked.
            _close_all(self._idle)
        elif not self._sweeping.locked():
            try:  # Not `threading.Thread`: an interrupt inside its `start` can leave a lock held.
                _thread.start_new_thread(_sweep, (self._idle, self._permits, self._sweeping))
            except RuntimeError:  # At a process limit, or while Python exits.
                _close_all(self._idle)


def _sweep(
    idle: deque[tuple[C, float]], permits: queue.SimpleQueue[bool], sweeping: threading.Lock
) -> None:
    """A thread that closes unused connections, and ends with the last of them."""
    # It sleeps first: a busy caller has taken its connection again by the time that this starts.
    while sweeping.acquire(blocking=False):
        try:
            time.sleep(SPARE_SECONDS)
            with contextlib.suppress(IndexError, queue.Empty):
                _close_unused(idle, permits)
        finally:
            sweeping.release()
        if not idle:
            return


def _close_unused(idle: deque[tuple[C, float]], permits: queue.SimpleQueue[bool]) -> None:
    while time.monotonic() - idle[0][1] > (SPARE_SECONDS if len(idle) > 1 else IDLE_SECONDS):
        permits.get_nowait()  # A connection counts until it has closed.
        try:
            database, _ = idle.popleft()
            database.close()
        finally:
            permits.put(True)


def _close_all(idle: deque[tuple[C, float]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            database, _ = idle.pop()
            database.close()


def _reset_in_forked_child() -> None:
    for connections in _everyone:
        connections.start_afresh()


after_fork(_reset_in_forked_child)


# For the threads that keep asking a store: that for tasks, and that for jobs


def poll_pause(seconds_since_news: float) -> float:
    """News comes in bursts, so the first polls follow each other closely."""
    longest = BUSY_POLL_SECONDS if seconds_since_news < 1 else IDLE_POLL_SECONDS
    return min(max(seconds_since_news / 2, SHORTEST_POLL_SECONDS), longest)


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
            token = object()
            self._system.workers.hold(token)
            self._tokens.append(token)

    def release(self, count: int) -> None:
        """The oldest ones. Any added since they were counted stand for work that is yet to come."""
        for _ in range(count):
            self._system.workers.release(self._tokens.popleft())


class Alarm:
    """Wakes a polling thread at a time on a manual clock. In real time its next poll will do."""

    def __init__(self, system: ActorSystem, wake: Callable[[], object]) -> None:
        self._timers, self._wake = system.timers, wake
        self._timer: Timer | None = None

    def set(self, milliseconds: float | None) -> None:
        """On the wall clock."""
        when = None if milliseconds is None else milliseconds / 1000
        if not self._timers.driven or when == (self._timer and self._timer.when):
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer = (
            None if when is None else self._timers.at(when, operator.call, self._wake, True)
        )


class Doorbell:
    """Ends the sleep of a thread that polls a store. So does a notice from the database."""

    def __init__(self, system: ActorSystem) -> None:
        self.busy_tokens = BusyTokens(system)
        self._is_rung = self._is_closed = False
        self._bell, self._ear = socket.socketpair()
        self._ear.setblocking(False)

    def ring(self) -> None:
        """From any thread."""
        if not self._is_closed:
            self.busy_tokens.add()
        if not self._is_rung:
            try:
                self._is_rung = True
            finally:  # Also after an interrupt, or no later call would ring.
                with contextlib.suppress(OSError):  # It has been closed.
                    self._bell.send(b".")

    def reset(self) -> int:
        """Before looking for work. Returns how many busy tokens stand for what will be found."""
        if self._is_rung:
            with contextlib.suppress(BlockingIOError):
                self._ear.recv(4096)
            self._is_rung = False
        return len(self.busy_tokens)

    def sleep(self, seconds: float, database: Database | None = None, notice: str = "") -> None:
        deadline = time.monotonic() + seconds
        with Selector() as selector:
            selector.register(self._ear, selectors.EVENT_READ)
            if database is not None and database.notices_on is not None:
                selector.register(database.notices_on, selectors.EVENT_READ)
            self._sleep_until(deadline, selector, database, notice)

    def _sleep_until(
        self,
        deadline: float,
        selector: selectors.BaseSelector,
        database: Database | None,
        notice: str,
    ) -> None:
        # Notices that came in beside an answer have left the socket already.
        while not self._is_rung and not (database and notice in database.take_notices()):
            ready = selector.select(max(deadline - time.monotonic(), 0))
            if any(key.fileobj is self._ear for key, _ in ready):
                self._ear.recv(4096)
                return
            if time.monotonic() >= deadline:
                return

    def close(self) -> None:
        self._is_closed = True
        self.busy_tokens.release(len(self.busy_tokens))
        self._bell.close()
        self._ear.close()


class Listener(Protocol):
    """One in this process who waits for a store's tasks or jobs to change.

    It would find out by itself a little later, but a manual clock must not move on before then.
    """

    def wake(self) -> None: ...


def listen_for_news(topic: object, listener: Listener) -> None:
    """For as long as the listener lives."""
    forget = _listeners.remove  # While Python exits, the module's names may be gone.
    entry = topic, weakref.ref(listener, lambda _: forget(entry))
    _listeners.append(entry)


def announce(topic: object, sender: object = None) -> None:
    for subject, reference in _listeners.copy():
        listener = reference()
        if subject == topic and listener is not None and listener is not sender:
            listener.wake()
