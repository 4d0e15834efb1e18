"""The one thread of a node that talks to the store about jobs.

It has a connection of its own, so that jobs never delay the node's lease, and it runs no user code.
Its own times are real, whatever the runtime's clock is.
"""

import contextlib
import math
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from supervisors import ActorSystem
from supervisors.lowlevel import Timer
from tasc.durable.consumer import Consumer
from tasc.durable.outcomes import Effect, Outcome
from tasc.durable.sql.running import BATCH
from tasc.durable.store import CHANNEL, JobStore
from tasc.durable.turns import Turns
from tasc.errors import StoreError
from tasc.log import log
from tasc.store import news, polling
from tasc.store.database import Database, TooSlow
from tasc.store.polling import IDLE_POLL_SECONDS, MAX_IO_TIMEOUT

MIN_IO_TIMEOUT = 5.0
MAX_TURN_BYTES = 8 * 2**20


class Runner:
    def __init__(
        self, store: JobStore, system: ActorSystem, lease: float, session: Callable[[], str | None]
    ) -> None:
        self.problem: str | None = None
        self._store, self._system, self._lease, self._session = store, system, lease, session
        self._consumers: list[Consumer] = []
        self._unregistered: dict[Consumer, threading.Event] = {}
        self._refusal: StoreError | None = None
        self._reports: deque[Outcome | Effect] = deque()
        """At most two for each attempt that has been started. They wait here through an outage."""
        self._sessions: list[str] = []
        """Those under which the store may have claims of this node, the latest last."""
        self._busy_tokens = polling.BusyTokens(system)
        self._timer: Timer | None = None
        self._is_closed = self._is_woken = False
        self._complaints = polling.Complaints("job_store_failed", store.url)
        self._bell, self._ear = socket.socketpair()
        self._ear.setblocking(False)
        self._thread = threading.Thread(target=self._serve, name="tasc-jobs", daemon=True)
        self._thread.start()
        news.listen(store.topic, self)

    # For any thread

    def add(self, consumer: Consumer) -> Callable[[], None]:
        """Returns a function that waits for the first try, and raises what only a person mends."""
        self._unregistered[consumer] = has_tried = threading.Event()
        self._consumers.append(consumer)
        self.wake()

        def await_first_try() -> None:
            if self.problem is None:
                has_tried.wait(MIN_IO_TIMEOUT)
            if self._refusal is not None:
                raise self._refusal

        return await_first_try

    def report(self, report: Outcome | Effect) -> None:
        self._reports.append(report)
        self.wake()

    def wake(self) -> None:
        if not self._is_closed:
            self._busy_tokens.add()
        if not self._is_woken:  # The thread clears this before it looks for work.
            try:
                self._is_woken = True
            finally:  # Also after an interrupt, or no later call would ring.
                with contextlib.suppress(OSError):  # The thread has ended.
                    self._bell.send(b".")

    def close(self, deadline: float) -> None:
        self._is_closed = True
        self.wake()
        self._thread.join(max(deadline - time.monotonic(), 0))
        if unsent := sum(isinstance(each, Outcome) for each in self._reports.copy()):
            log.error("job_outcomes_abandoned", store=str(self._store.url), count=unsent)

    # The thread

    def _serve(self) -> None:
        usual = timeout = min(max(self._lease, MIN_IO_TIMEOUT), MAX_IO_TIMEOUT)
        pause = 0.0
        while not self._is_closed:
            try:
                database = self._store.connect(timeout=timeout, waits_its_turn=True)
                with contextlib.closing(database):
                    self._work(database)
            except Exception as error:
                pause = 0.0 if self.problem is None else polling.longer_pause(pause)
                # A huge group may need a long statement, and would else be tried for ever.
                timeout = min(timeout * 2, MAX_IO_TIMEOUT) if isinstance(error, TooSlow) else usual
                self._on_failure(error)
                self._rest(time.monotonic() + pause)
        self._busy_tokens.release(len(self._busy_tokens))
        self._bell.close()
        self._ear.close()

    def _work(self, database: Database) -> None:
        turns = Turns(database, self._store, self._lease)
        looked_at = worked_at = -math.inf
        with selectors.DefaultSelector() as selector:
            selector.register(self._ear, selectors.EVENT_READ)
            if (notices := database.listen(CHANNEL)) is not None:
                selector.register(notices, selectors.EVENT_READ)
            while not self._is_closed:
                tokens, now = self._take_wakeups(), time.monotonic()
                self._update_pools(turns)
                session = self._adopted_session(turns)
                if has_looked := not self._reports or now - looked_at >= IDLE_POLL_SECONDS:
                    database.take_notices()
                    self._reports.extend(turns.look(session))
                    looked_at = now
                has_worked = self._take_turn(turns, session) | turns.purge_if_due()
                self._note_health()
                if has_worked:
                    worked_at = now
                    if turns.has_just_claimed:  # A look would only get in the way of quick jobs.
                        self._sleep(selector, database, 0.001)
                elif has_looked:
                    self._set_timer(turns.next_time)
                    self._busy_tokens.release(tokens)
                    poll = polling.poll_pause(now - worked_at)
                    self._sleep(selector, database, min(poll, turns.seconds_to_next))

    def _take_turn(self, turns: Turns, session: str | None) -> bool:
        reports, size = [], 0
        for index in range(min(len(self._reports), BATCH)):
            reports.append(report := self._reports[index])
            size += report.size if isinstance(report, Outcome) else len(report.result or "")
            if size > MAX_TURN_BYTES:
                break
        if (turn := turns.take(session, reports)) is None:
            return False
        for _ in reports:  # Only now, so that a turn that fails loses none.
            self._reports.popleft()
        self._reports.extend(turn.effects)
        if turn.has_changed_jobs:
            news.announce(self._store.topic, sender=self)
        return turn.has_changed_jobs

    def _update_pools(self, turns: Turns) -> None:
        for consumer in self._consumers.copy():
            if consumer.is_closed and consumer.is_idle():
                self._consumers.remove(consumer)
        consumers, unregistered = self._consumers.copy(), self._unregistered.copy()
        turns.serve(consumers, [*unregistered])
        self._refusal = None
        for consumer in unregistered:
            self._unregistered.pop(consumer).set()

    def _adopted_session(self, turns: Turns) -> str | None:
        """The node's session, once all its claims are under it."""
        if (session := self._session()) is None:
            return None
        if session not in self._sessions:
            self._sessions.append(session)
        if len(self._sessions) > 1:
            turns.adopt([each for each in self._sessions if each != session], session)
            self._sessions = [session]
        return session

    def _take_wakeups(self) -> int:
        """Returns how many busy tokens stand for the work that is about to be seen."""
        if self._is_woken:
            with contextlib.suppress(BlockingIOError):
                self._ear.recv(4096)
            self._is_woken = False
        return len(self._busy_tokens)

    def _sleep(self, selector: selectors.BaseSelector, database: Database, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        # Notices that came in beside an answer have left the socket already.
        while self._store.topic[1] not in database.take_notices() and not self._is_woken:
            ready = selector.select(max(deadline - time.monotonic(), 0))
            if any(key.fileobj is self._ear for key, _ in ready):
                self._ear.recv(4096)
                return
            if time.monotonic() >= deadline:
                return

    def _rest(self, until: float) -> None:
        while not self._is_closed and time.monotonic() < until:
            self._busy_tokens.release(len(self._busy_tokens))
            time.sleep(0.01)

    def _set_timer(self, when: float) -> None:
        if self._system.timers.driven and (self._timer is None or self._timer.when != when):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._system.timers.at(when, Runner.wake, self, wall=True)

    def _note_health(self) -> None:
        if self.problem is not None:
            log.warning("job_store_connected", store=str(self._store.url))
            self.problem = None
            self._complaints.clear()

    def _on_failure(self, error: Exception) -> None:
        self.problem = polling.in_words(error)
        self._refusal = error if isinstance(error, StoreError) else None
        self._complaints.add(error)
        for has_tried in list(self._unregistered.values()):
            has_tried.set()
