"""The one thread that talks to the store about tasks, and the session that it keeps there.

It takes a *turn* to write the intents that wait, and then a *look*, which only reads: the sessions,
the new events, and which tasks need this node. It runs no user code. Its times are real, whatever
the runtime's clock is.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import guarded, printable
from tasc.cluster import edits, peers, sql
from tasc.cluster.outbox import MAX_BYTES, MAX_TASKS, Intent, Outbox, Step, Turn
from tasc.cluster.peers import Cursors, Declared, Gap, Peers, Session
from tasc.cluster.records import in_ms, scheduler_of
from tasc.cluster.tables import MAX_TURNS_READ, PAGE, Addressee, Entry, Look, TaskTables, new_token
from tasc.errors import StoreError
from tasc.log import log
from tasc.options import StoreUrl
from tasc.store.connections import (
    BUSY_POLL_SECONDS,
    MAX_IO_TIMEOUT,
    MAX_RETRY_SECONDS,
    Alarm,
    Complaints,
    Doorbell,
    announce,
    failure_in_words,
    listen_for_news,
    longer_pause,
)
from tasc.store.mail import CHANNEL, topic_of
from tasc.store.opening import open_database
from tasc.values.showing import key_part

if TYPE_CHECKING:
    from tasc.cluster.follower import Follower
    from tasc.cluster.postman import Postman

T = TypeVar("T")

MAX_CALLS_WHILE_DOWN = 100_000
IDLE_POLL_SECONDS = 0.12
PURGE_EVERY_SECONDS = 3600.0
MAX_GRACE_SECONDS = 5.0
"""After an outage, the other nodes get a lease to come back, but no more than this."""
LEAVE = partial(edits.leave, None)

_FEW_TASKS = 16
_SHORTEST_POLL_SECONDS = 0.002
_LAPSED = (
    "this node's lease ran out; if its process was not paused or cut off, threads that hog the "
    'CPU may be the cause: give them isolation="process", or lengthen the lease'
)
_FOUND_DEAD = "another node found this one dead"
_SILENT = "it has not answered within the lease"
_SILENT_FILE = f"{_SILENT}; a process that is paused may be holding its lock"


class StoreConnection:
    def __init__(
        self, url: StoreUrl, namespace: str, node: str, lease: float, system: ActorSystem
    ) -> None:
        self.url, self.lease, self.system = url.pinned(), lease, system
        self.session: str | None = None
        self.peers = Peers()
        self.followers: dict[str, Follower] = {}
        """One for each shared scheduler of this node."""
        self.outbox = Outbox()
        self.on_new_session: Callable[[], object] = lambda: None
        self.is_leaving = False
        """True once the session is about to end, which will hand over every task."""
        # A replay must not fall between an event and its delivery.
        self.lock = guarded(threading.RLock())
        self._namespace, self._node = key_part(namespace), printable(node).replace("\0", "")
        self._topic = topic_of(self.url, self._namespace)
        self._inbox: deque[Intent | Callable[[], object]] = deque()
        self._questions: deque[Callable[[TaskTables], object]] = deque()
        self._awaiting_lease: set[Callable[[], object]] = set()
        self._doorbell = Doorbell(system)
        self._thread = threading.Thread(target=self._serve, name="tasc-store", daemon=True)

        # What outlasts a session
        self._unended: list[str] = []
        """Sessions of this node that the store may still hold, the latest last."""
        self._cursors: Cursors | None = None
        self._in_flight: Turn | None = None
        self._looked_at, self._purged_at = time.time(), -math.inf
        self._most_edited = _FEW_TASKS

        # Of the present session
        self._tables: TaskTables | None = None
        self._renewed_at = self._lease_ends = self._judges_from = -math.inf
        self._declared: dict[str, str] = {}
        self._catalog: list[Declared] = []
        self._catalog_is_of: object = None
        self._was_refused = False
        self._mail_after = ""
        """The search for mail goes round the keys, so that no task starves."""
        self._mail_alarm = Alarm(system, self.wake)

        # Its health
        self._first_try_ended, self._has_ended = threading.Event(), threading.Event()
        self._is_closed = self._must_hand_over = False
        self._refusal: StoreError | None = None
        self._problem: str | None = "it has not answered yet"
        self._must_reconnect: str | None = None
        self._complaints = Complaints("store_failed", self.url)
        self._calls_while_down = self._silences_logged = self._silences_ended = 0

    # For any thread

    def start(self) -> None:
        """Raises `StoreError` if only a person can mend it. Else it keeps trying."""
        listen_for_news(self._topic, self)
        self.system.timers.watch_steps_back(self.wake)
        self._thread.start()
        if self.url.file is not None:
            threading.Thread(target=self._watch, name="tasc-store-watch", daemon=True).start()
        self._first_try_ended.wait(2 * self.lease)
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
        self.system.timers.unwatch_steps_back(self.wake)
        self.wake()
        if self._thread.ident is None:
            self._doorbell.close()
        else:
            self._thread.join(max(deadline - time.monotonic(), 0))
        untaken = sum(isinstance(work, Intent) for work in self._inbox.copy())
        if unsent := untaken + self.outbox.count_awaited():
            log.warning("store_writes_abandoned", store=str(self.url), count=unsent)

    def hand_over(self) -> None:
        """End the session, which frees its tasks, and go on in a new one."""
        self._must_hand_over = True
        self.wake()

    def reconnect(self, reason: str) -> None:
        self._must_reconnect = reason
        self.wake()

    def post(self, work: Intent | Callable[[], object]) -> None:
        """Queue an intent, or a function for the store thread to call."""
        self._inbox.append(work)
        self.wake()

    def ask(self, question: Callable[[TaskTables], object]) -> None:
        """Have the store thread call it, and again after a failure of the store."""
        self._questions.append(question)
        self.wake()

    def wake(self) -> None:
        self._doorbell.ring()

    def check_room(self) -> None:
        """Before a user's call that will wait in memory. Raises `StoreError`."""
        if (problem := self.problem) is not None:
            if self._calls_while_down >= MAX_CALLS_WHILE_DOWN:
                raise StoreError(
                    f"the store {self.url} fails ({problem}), and {MAX_CALLS_WHILE_DOWN:,} calls "
                    "wait for it already; try again when it is back"
                )
            self._calls_while_down += 1

    @property
    def is_oldest(self) -> bool:
        """The oldest node does the chores of the whole namespace."""
        return self.session is not None and self.peers.prompt[:1] == [self.session]

    def leased_session(self) -> str | None:
        return self.session if self.holds_lease() else None

    def holds_lease(self) -> bool:
        return time.monotonic() < self._lease_ends

    def await_lease(self, wake: Callable[[], object]) -> bool:
        """Call it at the next renewal. True if that has come just now."""
        self._awaiting_lease.add(wake)
        return self.holds_lease()

    @property
    def problem(self) -> str | None:
        return self._problem or (None if self.holds_lease() else _SILENT)

    def _watch(self) -> None:
        """Log a failure when the store thread is stuck on SQLite's lock, which has no timeout."""
        silent_checks = 0
        while not self._has_ended.wait(self.lease / 2):
            is_unreported = self.problem and not self._complaints.has_logged
            silent_checks = silent_checks + 1 if is_unreported else 0
            if silent_checks == 2:  # Not at the first, or this process's own pause would count.
                log.error("store_failed", store=str(self.url), error=_SILENT_FILE)
                self._silences_logged += 1

    # The store thread: its sessions

    def _serve(self) -> None:
        pause, timeout = 0.0, min(max(self.lease, 2), MAX_IO_TIMEOUT)
        clock = self.system.clock if self.system.timers.driven else None
        while not self._is_closed:
            began = time.monotonic()
            try:
                database = open_database(self.url, self._namespace, timeout, clock, True)
                with contextlib.closing(database):
                    self._hold_session(TaskTables(database, self._namespace, clock))
            except Exception as error:
                self._on_failure(error)
                is_fresh = time.monotonic() - began > 2 * MAX_RETRY_SECONDS
                pause = 0 if is_fresh else longer_pause(pause)
                self._idle_until(time.monotonic() + pause)
        self._doorbell.close()
        self._has_ended.set()

    def _hold_session(self, tables: TaskTables) -> None:
        self._catch_up_without_session(tables)
        self._begin_session(tables)
        news_at = time.monotonic()
        while not self._is_closed and not self._must_hand_over:
            tokens = self._take_inbox()
            if self._must_reconnect:
                raise TimeoutError(self._must_reconnect)
            self._renew_if_due(tables)
            self._do_chores(tables)
            has_written = self._take_turn(tables)
            tables.database.take_notices()
            look = self._catch_up(tables)
            must_look_again = self._find_work(tables, look)
            if has_written or must_look_again:
                self._tell_neighbours()
            if look.entries:
                news_at = time.monotonic()
            if not self._was_refused:
                self._note_health()
            if not (must_look_again or self.outbox or self._inbox or self._questions):
                self._doorbell.busy_tokens.release(tokens)
                pause = self._pause(tables, time.monotonic() - news_at)
                self._doorbell.sleep(pause, tables.database, self._namespace)
        self._tables = None
        if self._must_hand_over:
            self._must_hand_over = False
            self._lose_session()
        self._end_own_sessions(tables)
        self._tell_neighbours()

    def _pause(self, tables: TaskTables, seconds_since_news: float) -> float:
        """News comes in bursts, so it looks again soon, above all where no notice would wake it."""
        shortest = BUSY_POLL_SECONDS if tables.database.notices_on else _SHORTEST_POLL_SECONDS
        return min(max(seconds_since_news / 8, shortest), IDLE_POLL_SECONDS, self.lease / 8)

    def _catch_up_without_session(self, tables: TaskTables) -> None:
        """Once its sessions have ended, the events say for good whether its last turn landed."""
        self._end_own_sessions(tables)
        try:
            if self._cursors is not None:
                self._catch_up(tables)
        except Gap as gap:
            log.warning("store_log_gap", cause=gap.cause)
            self._recover(tables, is_rewound=gap.cause == "restored")
        self._in_flight = None
        self._unended.clear()
        self._cursors = self._cursors or Cursors(tables.sessions())

    def _recover(self, tables: TaskTables, is_rewound: bool) -> None:
        # The cursors come first. An event that the rows show already is then read, and skipped.
        cursors = Cursors(tables.sessions())
        if self._in_flight is not None and self._cursors is not None:
            own = self._unended[-1]
            if cursors.turns.get(own, 0) > self._cursors.turns.get(own, 0):
                with self.lock:  # It has landed, and must not be made again.
                    self._settle_turn(self._in_flight)
        for follower in list(self.followers.values()):
            follower.on_gap(tables, is_rewound)
        self._cursors = cursors

    def _begin_session(self, tables: TaskTables) -> None:
        session, began = peers.NODE + new_token(), time.monotonic()
        if self._first_try_ended.is_set():
            self._judges_from = began + min(self.lease, MAX_GRACE_SECONDS)
        self._unended.append(session)
        tables.database.listen(CHANNEL)
        tables.open_session(session, self._node, self.lease)
        self._tables, self._must_reconnect, self._lease_ends = tables, None, began + self.lease
        # Renewed at once, so that a store that refuses renewals never looks well.
        self._renewed_at, self._declared, self.session = -math.inf, {}, session
        for follower in list(self.followers.values()):
            follower.on_new_session()
        self.on_new_session()

    def _lose_session(self) -> None:
        if self.session is not None:
            self.session = None
            for follower in list(self.followers.values()):
                follower.on_lost_session()

    def _end_own_sessions(self, tables: TaskTables) -> None:
        for session in self._unended:
            tables.end_session(session)

    def _renew_if_due(self, tables: TaskTables) -> None:
        """A lease that has run out is renewed too, unless a peer has ended the session for that."""
        asked_at = time.monotonic()
        if self.session is not None and asked_at - self._renewed_at >= self.lease / 4:
            if not tables.renew():
                raise TimeoutError(_FOUND_DEAD if self.holds_lease() else _LAPSED)
            self._note_renewal(asked_at)

    def _note_renewal(self, asked_at: float) -> None:
        if asked_at >= self._lease_ends:
            log.warning("lease_ran_out", store=str(self.url), remark=_LAPSED)
            self._judges_from = asked_at + min(self.lease, MAX_GRACE_SECONDS)
        self._renewed_at, self._lease_ends = asked_at, asked_at + self.lease
        while self._awaiting_lease:
            self._awaiting_lease.pop()()

    def paced(self, items: Iterable[T]) -> Iterator[T]:
        """For a walk over all loaded tasks, during which the lease must still be renewed."""
        for count, item in enumerate(items):
            if count % 100 == 99 and self._tables is not None and self._must_reconnect is None:
                try:
                    self._renew_if_due(self._tables)
                except OSError as error:  # The walk must not be left half done.
                    self._must_reconnect = str(error)
            yield item

    # Writing

    def _take_inbox(self) -> int:
        """Returns how many busy tokens stand for the work that has now been taken."""
        tokens = self._doorbell.reset()
        for _ in self.paced(range(len(self._inbox))):
            work = self._inbox.popleft()
            if isinstance(work, Intent):
                self.outbox.add(work)
            else:
                work()
        return tokens

    def _do_chores(self, tables: TaskTables) -> None:
        self._declare(tables)
        for _ in range(len(self._questions)):
            self._questions[0](tables)
            self._questions.popleft()  # Only now, so that it is asked again after a failure.
        now = self.system.clock.time()
        if abs(now - self._purged_at) >= PURGE_EVERY_SECONDS and not tables.purge_histories():
            self._purged_at = now

    def _declare(self, tables: TaskTables) -> None:
        loaders = [each.loader for each in list(self.followers.values())]
        wanted = {each.name: each.declaration for each in loaders if each.is_serving}
        if wanted != self._declared:
            rows = [(name, 0, text) for name, text in wanted.items() - self._declared.items()]
            rows += [(name, 1, self._declared[name]) for name in self._declared.keys() - wanted]
            if not tables.declare(rows):
                raise OSError(_FOUND_DEAD)
            self._declared = wanted
            self._tell_neighbours()

    def _take_turn(self, tables: TaskTables) -> bool:
        """Says whether one has landed."""
        lines = self.outbox.front(self._most_edited)
        if not lines:
            return False
        # After a refusal the rows of commits are read too, to find any that is no longer ours.
        keys, known = [], {}
        for line in lines:
            first = line[0]
            if first.row is not None and len(line) == 1 and first.row.owner == self.session:
                known[first.key] = first.row
            elif first.edit or self._was_refused:
                keys.append(first.key)
            first.row = None
        rows, live = tables.rows(keys) if keys else ({}, {tables.session})
        if keys:  # Read fewer at a time if they are large.
            size = sum(len(row.stored.progress) + 1 for row in rows.values())
            self._most_edited = max(min(4 * MAX_BYTES * len(keys) // size, MAX_TASKS), 1)
        rows |= known
        turn = Turn(edits.Context(tables.session, live, self.system.clock.time()))
        for line in lines:
            if not turn.is_full:
                turn.add(line, rows.get(line[0].key))
        self._in_flight, asked_at = turn, time.monotonic()
        self._was_refused = tables.commit(turn) is None
        if self._was_refused:
            self._in_flight = None
        else:
            self._note_renewal(asked_at)
        return not self._was_refused

    # Reading

    def _catch_up(self, tables: TaskTables) -> Look:
        """Read the events to their end, and act on them. Raises `Gap`."""
        cursors, own = self._cursors, self._unended[-1] if self._unended else ""
        assert cursors is not None
        while True:
            followers = list(self.followers.values())
            wants_messages = self._wants_messages()
            shares = [share for each in followers if (share := each.loader.share())]
            look = tables.look(own, cursors.turns, wants_messages, shares, self._mail_after)
            if not wants_messages and self._wants_messages():
                continue  # Someone has just subscribed, and these turns may be later than that.
            cursors.check_writers(look.sessions, time.time() - self._looked_at)
            _check_for_holes(tables, look, cursors)
            self._looked_at = time.time()
            for entry in look.entries:
                self._take_entry(entry, cursors, is_own=entry.writer == own)
                self._renew_if_due(tables)
            if len(look.entries) < MAX_TURNS_READ:
                cursors.check_caught_up(look.sessions)
                return look

    def _wants_messages(self) -> bool:
        return any(each.wants_messages for each in list(self.followers.values()))

    def _take_entry(self, entry: Entry, cursors: Cursors, is_own: bool) -> None:
        cursors.advance(entry.writer, entry.turn)
        with self.lock:
            cursors.is_in_doubt = True  # In case this raises halfway.
            if is_own and self._in_flight is not None:
                self._settle_turn(self._in_flight)
            elif self.followers:
                self._tell_followers(entry)
            cursors.is_in_doubt = False

    def _tell_followers(self, entry: Entry) -> None:
        for event in entry.events():
            if (follower := self.followers.get(scheduler_of(event.key))) is not None:
                follower.on_event(event)

    def _settle_turn(self, turn: Turn) -> None:
        self._in_flight = None
        for step in self.paced(turn.steps):
            self._settle(step)

    def _settle(self, step: Step) -> None:
        intents, commit, row = step
        key = intents[0].key
        follower = self.followers.get(scheduler_of(key))
        self.outbox.remove(intents)
        if follower is not None and commit is not None:
            follower.on_event(commit.event, commit)
        elif follower is not None and row is not None and row.end is not None:
            follower.on_event(row.end)
        for intent in intents:
            if intent.on_settled is not None:
                intent.on_settled()
        if row is not None and follower is not None:
            follower.on_row(row)
        elif row is not None and self.session in row.holders:
            self.outbox.add(Intent(key, LEAVE))

    def _find_work(self, tables: TaskTables, look: Look) -> bool:
        """Says whether the look is out of date already."""
        sessions = {each.id: each for each in look.sessions}
        if not sessions[tables.session].is_open:
            raise OSError(_FOUND_DEAD)
        # To itself it is alive, whatever the store's clock says of its lease.
        sessions[tables.session] = sessions[tables.session]._replace(leases_late=0)
        catalog_is_of = [(each.id, each.declared) for each in look.sessions if each.is_open]
        if catalog_is_of != self._catalog_is_of:
            self._catalog, self._catalog_is_of = tables.catalog(), catalog_is_of
        health = catalog_is_of, [(each.is_alive, each.is_prompt) for each in sessions.values()]
        has_changed = health != self.peers.made_from
        if has_changed:
            self.peers = Peers(list(sessions.values()), self._catalog, health)
        has_changed |= self._end_dead_sessions(tables, sessions.values())
        if self.is_oldest:
            self._clear_up_after(tables, look.sessions)
            has_changed |= self._move_due_mail(tables, look.next_mail_due)
        has_changed |= self._find_mail(tables, look.addressees)
        self.outbox.add_edits(look.offered, edits.take)
        for follower in list(self.followers.values()):
            has_changed |= follower.after_look(tables, look.next_wakes)
        return has_changed

    def _move_due_mail(self, tables: TaskTables, due: int | None) -> bool:
        now = in_ms(self.system.clock.time())
        if due is None or due > now:
            self._mail_alarm.set(due)
            return False
        tables.write(*sql.MOVE_DUE_MAIL, until=now)
        return True

    def _find_mail(self, tables: TaskTables, addressees: list[Addressee]) -> bool:
        """Says whether to go on round the keys at once."""
        has_work = False
        for found in addressees:
            if postman := self._postman_of(found.key):
                has_work |= postman.on_found(tables, found)
        if len(addressees) < PAGE:
            was_partial, self._mail_after = bool(self._mail_after), ""
            return was_partial and has_work
        last = addressees[-1].key
        if self._postman_of(last) is None:
            self._mail_after = f"{scheduler_of(last)}\n"  # Past all of that scheduler's keys.
            return True
        self._mail_after = last
        return has_work or self.system.timers.driven

    def _postman_of(self, key: str) -> Postman | None:
        follower = self.followers.get(scheduler_of(key))
        return follower.postman if follower and follower.postman.is_at_work else None

    def _end_dead_sessions(self, tables: TaskTables, sessions: Iterable[Session]) -> bool:
        has_ended_some = False
        for peer in sessions if time.monotonic() >= self._judges_from else ():
            if peer.is_open and not peer.is_alive and tables.end_session(peer.id, peer.expires):
                log.warning("node_lost", node=peer.name)
                has_ended_some = True
        return has_ended_some

    def _clear_up_after(self, tables: TaskTables, sessions: Iterable[Session]) -> None:
        """The oldest node moves on the tasks of ended sessions, and in time purges those."""
        for each in sessions:
            if each.has_orphans:
                self.outbox.add_edits(tables.keys(sql.OWNED, peer=each.id), edits.take)
            elif each.is_node and (each.ended_ago or 0) > peers.KEPT_SECONDS:
                tables.write(*sql.PURGE_SESSION, peer=each.id)

    def _tell_neighbours(self) -> None:
        """Runtimes that share a manual clock must all have read this before it moves."""
        if self.system.timers.driven:
            announce(self._topic, sender=self)

    # Its health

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
        self._lease_ends, self._tables = -math.inf, None
        self._problem = failure_in_words(error)
        self._lose_session()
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
            self._doorbell.busy_tokens.release(tokens)
            self._doorbell.sleep(deadline - time.monotonic())


def _check_for_holes(tables: TaskTables, look: Look, cursors: Cursors) -> None:
    """Raises `Gap`. One writer's lost turns may come before any of another's that are here."""
    found = {(entry.writer, entry.turn) for entry in look.entries}
    for writer in look.sessions:
        turn = cursors.turns.get(writer.id, 0) + 1
        is_unseen = turn <= writer.turn and (writer.id, turn) not in found
        if is_unseen and not tables.read(sql.HAS_TURN, peer=writer.id, turn=turn):
            raise Gap("trimmed")
