"""The one thread that talks to the store, and the session that it keeps there.

It runs no user code. Its times are real, whatever the runtime's clock is.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import Wakeup, printable
from tasc import store
from tasc.cluster.edits import EditContext
from tasc.cluster.outbox import Intent
from tasc.cluster.replica import Replica
from tasc.cluster.store import topic_of
from tasc.errors import StoreError
from tasc.log import log
from tasc.options import StoreUrl
from tasc.store.connections import (
    IDLE_POLL_SECONDS,
    MAX_IO_TIMEOUT,
    MAX_RETRY_SECONDS,
    BusyTokens,
    Complaints,
    announce,
    failure_in_words,
    listen_for_news,
    longer_pause,
    poll_pause,
)
from tasc.store.task_log import MAX_ENTRIES_READ, new_token
from tasc.values.showing import key_part

T = TypeVar("T")

MAX_CALLS_WHILE_DOWN = 100_000
PURGE_EVERY_SECONDS = 3600.0
_LAPSED = (
    "this node's lease ran out; if its process was not paused or cut off, threads that hog the "
    'CPU may be the cause: give them isolation="process", or lengthen the lease'
)
_SILENT = "it has not answered within the lease"
_SILENT_FILE = f"{_SILENT}; a process that is paused may be holding its lock"


class Sleeper(Protocol):
    def wake(self) -> None: ...


class StoreConnection:
    def __init__(
        self, url: StoreUrl, namespace: str, node: str, lease: float, system: ActorSystem
    ) -> None:
        self.url, self.replica, self.clock = url.pinned(), Replica(), system.clock
        self.is_leaving = False
        """True once the session is about to end, which will hand over every task."""
        self._namespace, self._node = key_part(namespace), printable(node).replace("\0", "")
        self._lease, self._system = lease, system
        self._inbox: deque[Intent | Callable[[], object]] = deque()
        self._questions: deque[Callable[[store.Store], object]] = deque()
        self._later: list[tuple[float, Callable[[], object]]] = []
        self._awaiting_lease: set[Sleeper] = set()
        self._live: tuple[store.Store, str] | None = None
        """The connection and the session, while there are both."""
        self._renewed_at = self._purged_at = self._steady_since = -math.inf
        self._calls_while_down = 0
        self._topic = topic_of(self.url, namespace)
        self._wakeup = Wakeup()
        self._busy_tokens = BusyTokens(system)
        self._first_try_ended = threading.Event()
        self._has_ended = threading.Event()
        self._is_closed = self._must_hand_over = False
        self._refusal: StoreError | None = None
        self._problem: str | None = "it has not answered yet"
        self._must_reconnect: str | None = None
        self._lease_ends = -math.inf
        self._complaints = Complaints("store_failed", self.url)
        self._odd_refusals = self._silences_logged = self._silences_ended = 0
        self._unexpired: list[str] = []
        """Sessions of this node that the store may still hold."""
        self._thread = threading.Thread(target=self._serve, name="tasc-store", daemon=True)

    # For any thread

    def start(self) -> None:
        """Raises `StoreError` if only a person can mend it. Else it keeps trying."""
        listen_for_news(self._topic, self)
        self._thread.start()
        if self.url.file is not None:
            threading.Thread(target=self._watch, name="tasc-store-watch", daemon=True).start()
        self._first_try_ended.wait(2 * self._lease)
        self._first_try_ended.set()  # From now on a refusal is logged, since nobody would raise it.
        if self._refusal is not None:
            self._thread.join()
            raise self._refusal

    def close(self, deadline: float) -> None:
        """End the session, so that the next nodes take over at once."""
        if self._is_closed:
            return
        self._is_closed = True
        self._first_try_ended.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join(max(deadline - time.monotonic(), 0))
        untaken = sum(isinstance(work, Intent) for work in self._inbox.copy())
        if unsent := untaken + len(self.replica.outbox):
            log.warning("store_writes_abandoned", store=str(self.url), count=unsent)

    def begin_leaving(self) -> None:
        self.is_leaving = True

    def hand_over(self) -> None:
        """End the session, which frees its tasks, and go on in a new one."""
        self._must_hand_over = True
        self.wake()

    def session(self) -> str | None:
        """The session, while its lease holds."""
        return self.replica.session if self.holds_lease() else None

    def post(self, work: Intent | Callable[[], object]) -> None:
        """Queue an intent, or a function for the store thread to call."""
        self._inbox.append(work)
        self.wake()

    def ask(self, question: Callable[[store.Store], object]) -> None:
        """Have the store thread call it, and again after a failure of the store."""
        self._questions.append(question)
        self.wake()

    def check_room(self) -> None:
        """Before a user's call that will wait in memory. Raises `StoreError`."""
        if (problem := self.problem) is not None:
            if self._calls_while_down >= MAX_CALLS_WHILE_DOWN:
                raise StoreError(
                    f"the store {self.url} fails ({problem}), and {MAX_CALLS_WHILE_DOWN:,} calls "
                    "wait for it already; try again when it is back"
                )
            self._calls_while_down += 1

    def reconnect(self, reason: str) -> None:
        self._must_reconnect = reason
        self.wake()

    def holds_lease(self) -> bool:
        return time.monotonic() < self._lease_ends

    def await_lease(self, sleeper: Sleeper) -> bool:
        """Wake it at the next renewal. True if that has come just now."""
        self._awaiting_lease.add(sleeper)
        return self.holds_lease()

    @property
    def problem(self) -> str | None:
        is_silent = time.monotonic() >= self._lease_ends
        return self._problem or (_SILENT if is_silent else None)

    def _watch(self) -> None:
        """Log a failure when the store thread is stuck on SQLite's lock, which has no timeout."""
        silent_checks = 0
        while not self._has_ended.wait(self._lease / 2):
            is_unreported = self.problem and not self._complaints.has_logged
            silent_checks = silent_checks + 1 if is_unreported else 0
            if silent_checks == 2:  # Not at the first, or this process's own pause would count.
                log.error("store_failed", store=str(self.url), error=_SILENT_FILE)
                self._silences_logged += 1

    def wake(self) -> None:
        if not self._is_closed:
            self._busy_tokens.add()
        self._wakeup.notify()

    # The store thread

    def post_later(self, seconds: float, work: Callable[[], object]) -> None:
        if self._system.timers.driven:
            self.post(work)
        else:
            self._later.append((time.monotonic() + seconds, work))

    def paced(self, items: Iterable[T]) -> Iterator[T]:
        """For a walk over all tasks, during which the lease must still be renewed."""
        for count, item in enumerate(items):
            if count % 100 == 99 and self._live is not None and self._must_reconnect is None:
                try:
                    self._renew_if_due(*self._live)
                except OSError as error:  # The walk must not be left half done.
                    self._must_reconnect = str(error)
            yield item

    def _serve(self) -> None:
        pause, timeout = 0.0, min(max(self._lease, 2), MAX_IO_TIMEOUT)
        clock = self.clock if self._system.timers.driven else None
        while not self._is_closed:
            began = time.monotonic()
            try:
                db = store.connect(self.url, self._namespace, timeout, clock)
                with contextlib.closing(db):
                    self._hold_session(db)
            except Exception as error:
                self._on_failure(error)
                is_fresh = time.monotonic() - began > 2 * MAX_RETRY_SECONDS
                pause = 0 if is_fresh else longer_pause(pause)
                self._idle_until(time.monotonic() + pause)
        self._busy_tokens.release(len(self._busy_tokens))
        self._has_ended.set()

    def _hold_session(self, db: store.Store) -> None:
        replica, session, is_first = self.replica, new_token(), not self._first_try_ended.is_set()
        self._expire_own(db)  # After this, the log says for good whether the last batch landed.
        self._catch_up(db)  # Before the lease begins, since there may be much to read.
        self._unexpired.append(session)
        news_at = self._steady_since = time.monotonic()
        # Renewed at once, so that a store that refuses renewals never looks well.
        self._renewed_at = probed_at = -math.inf
        db.open(session, self._node, self._lease, replica.position.rev if replica.position else 0)
        self._must_reconnect, self._lease_ends = None, self._steady_since + self._lease
        self._live = db, session
        self._catch_up(db)
        replica.begin(session)
        while not self._is_closed and not self._must_hand_over:
            tokens, now = self._take_inbox(), time.monotonic()
            if self._must_reconnect:
                raise TimeoutError(self._must_reconnect)
            self._renew_if_due(db, session)
            if now - probed_at >= IDLE_POLL_SECONDS * 0.9:
                probed_at = now
                # After an outage, the others get one lease to come back.
                self._expire_peers(db, session, is_first or now - self._steady_since > self._lease)
            self._do_chores(db, now)
            writes = replica.next_batch(EditContext(replica.mirror, session, self.clock.time()))
            runs = replica.outbox.runs_in_flight()
            has_sent = bool(writes) and db.commit(session, replica.token, writes, runs)
            if self._catch_up(db, session):
                news_at = now
            if writes:
                self._check_refusal([] if has_sent else writes)
            replica.outbox.take_back()
            if has_sent:
                self._tell_neighbours()
            if not replica.outbox and not self._inbox and not self._questions:
                self._note_health()
                self._busy_tokens.release(tokens)
                self._wakeup.wait(poll_pause(now - news_at))
            elif has_sent:
                self._note_health()
        self._live = None
        if self._must_hand_over:
            self._must_hand_over = False
            replica.end()
        self._expire_own(db)
        self._tell_neighbours()

    def _renew_if_due(self, db: store.Store, session: str) -> None:
        """A lease that has run out is renewed too, unless a peer has ended the session for that."""
        if (asked_at := time.monotonic()) - self._renewed_at < self._lease / 4:
            return
        assert self.replica.position is not None
        if not db.heartbeat(session, self._lease, self.replica.position.rev):
            raise TimeoutError(_LAPSED)
        if asked_at >= self._lease_ends:
            log.warning("lease_ran_out", store=str(self.url), remark=_LAPSED)
            self._steady_since = asked_at
        self._renewed_at, self._lease_ends = asked_at, asked_at + self._lease
        while self._awaiting_lease:
            self._awaiting_lease.pop().wake()

    def _do_chores(self, db: store.Store, now: float) -> None:
        for _ in range(len(self._questions)):
            question = self._questions.popleft()  # First, so that it can be asked anew meanwhile.
            try:
                question(db)
            except OSError:
                self._questions.appendleft(question)
                raise
        for entry in [each for each in self._later if each[0] <= now]:
            self._later.remove(entry)
            entry[1]()
        if (
            abs(self.clock.time() - self._purged_at) >= PURGE_EVERY_SECONDS
            and not db.purge_history()
        ):
            self._purged_at = self.clock.time()

    def _expire_peers(self, db: store.Store, session: str, by_lease: bool) -> None:
        nodes = self.replica.mirror.nodes
        for peer in db.dead_peers(session, by_lease) if len(nodes) > 1 else ():
            db.expire(peer)
            log.warning("node_lost", node=nodes.get(peer, peer))

    def _expire_own(self, db: store.Store) -> None:
        while self._unexpired:
            db.expire(self._unexpired[-1])
            self._unexpired.pop()

    def _check_refusal(self, refused: list[store.Write]) -> None:
        """Writes that the log gives no reason to refuse would be sent again for ever."""
        is_odd = bool(refused) and all(map(self.replica.mirror.would_accept, refused))
        self._odd_refusals = self._odd_refusals + 1 if is_odd else 0
        if self._odd_refusals >= 3:  # Not at the first: a record may have come and gone.
            self._odd_refusals = 0
            self.replica.doubt()
            raise OSError("its records were changed behind its log")

    def _catch_up(self, db: store.Store, session: str | None = None) -> bool:
        """Read the log to its end. Says whether there was anything new."""
        replica, before = self.replica, self.replica.position
        while True:
            if replica.position is None or replica.position.rev == 0 or replica.is_in_doubt:
                replica.reload(*db.read(), is_rewound=True)
                break
            try:
                entries = db.tail(replica.position)
            except store.Gap as gap:
                if session is not None:  # Only a new session makes sure of the batch in flight.
                    raise OSError("its log no longer goes on from where this node was") from None
                log.warning("store_log_gap", cause="restored" if gap.is_rewound else "trimmed")
                replica.reload(*db.read(), is_rewound=gap.is_rewound)
                break
            for entry in entries:
                replica.take(entry)
                if session is not None and session in replica.mirror.nodes:
                    self._renew_if_due(db, session)
            if len(entries) < MAX_ENTRIES_READ:
                break
        if session is not None and session not in replica.mirror.nodes:
            raise OSError("another node found this one dead")
        return replica.position != before

    def _take_inbox(self) -> int:
        """Returns how many busy tokens stand for the work that has now been taken."""
        self._wakeup.wait(0)  # Reset before the reading, or a post in between would wake nobody.
        tokens = len(self._busy_tokens)
        for _ in self.paced(range(len(self._inbox))):
            if isinstance(work := self._inbox.popleft(), Intent):
                self.replica.outbox.add(work)
            else:
                work()
        return tokens

    def _tell_neighbours(self) -> None:
        """Runtimes that share a manual clock must all have read this before it moves."""
        if self._system.timers.driven:
            announce(self._topic, sender=self)

    def _note_health(self) -> None:
        self._calls_while_down = 0
        was_silent = self._silences_ended < self._silences_logged
        if self._problem is not None or was_silent:
            self._silences_ended = self._silences_logged
            has_complained = was_silent or self._complaints.has_logged
            level = logging.WARNING if has_complained else logging.INFO
            log.emit(level, "store_connected", store=str(self.url), node=self._node)
            self._problem = None
            self._complaints.clear()
            self._first_try_ended.set()

    def _on_failure(self, error: Exception) -> None:
        self._lease_ends, self._live = -math.inf, None
        self._problem = failure_in_words(error)
        self.replica.end()
        if isinstance(error, StoreError) and not self._first_try_ended.is_set():
            self._refusal, self._is_closed = error, True
        else:
            self._complaints.add(error)
        self._first_try_ended.set()

    def _idle_until(self, deadline: float) -> None:
        while not self._is_closed:
            tokens = self._take_inbox()
            if deadline - time.monotonic() <= 0:
                return
            self._busy_tokens.release(tokens)
            self._wakeup.wait(deadline - time.monotonic())
