"""The one thread of a node that talks to the store about jobs.

It has a connection of its own, so that jobs never delay the node's lease, and it runs no user code.
Its own times are real, whatever the runtime's clock is.
It decides when to look for work and when to take a turn, and `Turns` does each.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from supervisors import ActorSystem
from supervisors.lowlevel import Timer
from tasc.durable import node_sql
from tasc.durable.consumer import Consumer, Effect, Outcome
from tasc.durable.job_store import AWAKE_SECONDS, CHANNEL, JobStore
from tasc.durable.turns import Turns
from tasc.errors import StoreError
from tasc.log import log
from tasc.store.connections import (
    IDLE_POLL_SECONDS,
    MAX_IO_TIMEOUT,
    Complaints,
    Doorbell,
    announce,
    failure_in_words,
    listen_for_news,
    longer_pause,
    poll_pause,
)
from tasc.store.database import Database, TooSlow

MIN_IO_TIMEOUT = 5.0
MAX_TURN_BYTES = 8 * 2**20
DOZE_SECONDS = 1.0
"""Between two looks, while nothing can become ready without a notice or a time that is known."""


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
        self._most_reports = node_sql.BATCH
        """In a turn. It shrinks after a failure, since a store may have room for only a few."""
        self._sessions: list[str] = []
        """Those under which the store may have claims of this node, the latest last."""
        self._doorbell = Doorbell(system)
        self._timer: Timer | None = None
        self._is_closed = False
        self._complaints = Complaints("job_store_failed", store.url)
        self._thread = threading.Thread(target=self._serve, name="tasc-jobs", daemon=True)
        self._thread.start()
        listen_for_news(store.topic, self)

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
        self._doorbell.ring()

    def close(self, deadline: float) -> None:
        self._is_closed = True
        self.wake()
        self._thread.join(max(deadline - time.monotonic(), 0))
        if unsent := sum(isinstance(each, Outcome) for each in self._reports.copy()):
            log.error("job_outcomes_abandoned", store=str(self._store.url), count=unsent)

    # The thread

    def _serve(self) -> None:
        usual = timeout = min(max(self._lease, MIN_IO_TIMEOUT), MAX_IO_TIMEOUT)
        pause, purges_first = 0.0, False
        while not self._is_closed:
            try:
                database = self._store.connect(timeout=timeout, waits_its_turn=True)
                with contextlib.closing(database):
                    self._work(database, purges_first)
            except Exception as error:
                pause = 0.0 if self.problem is None else longer_pause(pause)
                # A huge group may need a long statement, and would else be tried for ever.
                timeout = min(timeout * 2, MAX_IO_TIMEOUT) if isinstance(error, TooSlow) else usual
                # The store may be full. Or it is the purge that fails, which must not hold up all.
                purges_first = self.problem is None or not purges_first
                self._most_reports = max(self._most_reports // 2, 1)
                self._on_failure(error)
                self._rest(time.monotonic() + pause)
        self._doorbell.close()

    def _work(self, database: Database, purges_first: bool) -> None:
        turns = Turns(database, self._store, self._lease)
        looked_at = worked_at = -math.inf
        stirred_at = time.monotonic()
        database.listen(CHANNEL)
        if purges_first:
            turns.make_room()
        while not self._is_closed:
            tokens, now = self._doorbell.reset(), time.monotonic()
            session = self._session()
            self._update_pools(turns, session)
            self._adopt_claims(turns, session)
            has_looked = not self._reports or now - looked_at >= IDLE_POLL_SECONDS
            if has_looked:
                has_notice = self._store.namespace in database.take_notices()
                self._reports.extend(turns.look(session))
                looked_at = now
                if has_notice or turns.must_poll:
                    stirred_at = now
            has_worked = self._take_turn(turns, session) | turns.purge_if_due()
            self._note_health()
            if has_worked:
                worked_at = stirred_at = now
                if turns.has_just_claimed:  # A look would only get in the way of quick jobs.
                    self._doorbell.sleep(0.001, database, self._store.namespace)
            elif has_looked:
                self._set_timer(turns.next_time)
                self._doorbell.busy_tokens.release(tokens)
                is_awake = now - stirred_at < AWAKE_SECONDS
                poll = poll_pause(now - worked_at) if is_awake else DOZE_SECONDS
                if self._sleep(min(poll, turns.seconds_to_next), database):
                    stirred_at = time.monotonic()

    def _sleep(self, seconds: float, database: Database) -> bool:
        """Says whether it was woken."""
        deadline = time.monotonic() + seconds
        self._doorbell.sleep(seconds, database, self._store.namespace)
        return time.monotonic() < deadline

    def _take_turn(self, turns: Turns, session: str | None) -> bool:
        reports, size = [], 0
        for index in range(min(len(self._reports), self._most_reports)):
            report = self._reports[index]
            reports.append(report)
            size += report.size if isinstance(report, Outcome) else len(report.result or "")
            if size > MAX_TURN_BYTES:
                break
        turn = turns.take(session, reports)
        for _ in reports:  # Only now, so that a turn that fails loses none.
            self._reports.popleft()
        self._reports.extend(turn.effects)
        self._most_reports = min(self._most_reports * 2, node_sql.BATCH)
        if turn.has_changed_jobs:
            announce(self._store.topic, sender=self)
        return turn.has_changed_jobs

    def _update_pools(self, turns: Turns, session: str | None) -> None:
        for consumer in self._consumers.copy():
            if consumer.is_closed and consumer.is_idle():
                self._consumers.remove(consumer)
        consumers = self._consumers.copy()
        turns.serve(consumers, session)
        self._refusal = None
        for consumer in self._unregistered.copy().keys() & consumers:
            self._unregistered.pop(consumer).set()

    def _adopt_claims(self, turns: Turns, session: str | None) -> None:
        """Bring all the node's claims under its present session."""
        if session is None:
            return
        if session not in self._sessions:
            self._sessions.append(session)
        if len(self._sessions) > 1:
            turns.adopt([each for each in self._sessions if each != session], session)
            self._sessions = [session]

    def _rest(self, until: float) -> None:
        while not self._is_closed and time.monotonic() < until:
            self._doorbell.busy_tokens.release(self._doorbell.reset())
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
        self.problem = failure_in_words(error)
        self._refusal = error if isinstance(error, StoreError) else None
        self._complaints.add(error)
        for has_tried in list(self._unregistered.values()):
            has_tried.set()
