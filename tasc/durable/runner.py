"""The one thread of a node that talks to the store about jobs.

It has a connection of its own, so that jobs never delay the node's lease, and it runs no user code.
Its own times are real, whatever the runtime's clock is.
"""

import contextlib
import logging
import math
import selectors
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from supervisors import ActorSystem
from supervisors.lowlevel import Timer
from tasc.durable import client_sql, node_sql
from tasc.durable.consumer import NO_GROUP, Claim, Consumer, Effect, Outcome, results_needed
from tasc.durable.job_store import CHANNEL, JobStore, log_unknown
from tasc.durable.node_sql import BATCH
from tasc.durable.rows import write_error
from tasc.errors import StoreError, WorkerDied
from tasc.execution.executor import TOKEN_TOLERANCE
from tasc.jobs.lifecycle import RETRYING, SUCCESS, JobStatus
from tasc.log import log
from tasc.store.connections import (
    IDLE_POLL_SECONDS,
    MAX_IO_TIMEOUT,
    BusyTokens,
    Complaints,
    announce,
    failure_in_words,
    listen_for_news,
    longer_pause,
    poll_pause,
)
from tasc.store.database import Database, Rows, Statement, TooSlow
from tasc.values.codec import to_text

# What a look at the store says there is to do. Nothing here reads a clock or the store.


class Agenda(NamedTuple):
    """A row of `AGENDA`. The times are the store's."""

    now: float
    next_due: float | None
    next_deadline: float | None
    next_purge: float | None
    mark: int | None

    def has_come(self, time: float | None) -> bool:
        return time is not None and time <= self.now


class Owner(NamedTuple):
    """A row of `OWNERS`."""

    session: str
    running: int
    is_alive: bool


class PoolAgenda(NamedTuple):
    """A row of `POOL_AGENDA`, and then how many of the pool's jobs run on all nodes."""

    has_waiting: int | None = None
    has_suspect: int | None = None
    is_paused: int = 0
    cluster_size: int | None = None
    rate: float | None = None
    tokens: float | None = None
    running: int = 0

    @property
    def has_limits(self) -> bool:
        return self.cluster_size is not None or self.rate is not None

    def seconds_until_claim(self) -> float:
        """It is endless if nothing waits, or if the wait is for something other than time."""
        is_full = self.cluster_size is not None and self.running >= self.cluster_size
        if not (self.has_waiting or self.has_suspect) or self.is_paused or is_full:
            return math.inf
        if self.rate is None or self.tokens is None or self.tokens >= 1 - TOKEN_TOLERANCE:
            return 0
        return (1 - self.tokens) / self.rate


class Absences:
    """How long each session that owns running jobs has been seen to be gone, without a break."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def longer_than(self, seconds: float, absent: set[str], now: float) -> set[str]:
        self._since = {session: self._since.get(session, now) for session in absent}
        return {session for session, since in self._since.items() if now - since >= seconds}


# A node's talk with the store about jobs, on one connection. Any method may raise `OSError`.
#
# A *look* only reads, and finds out what there is to do. A *turn* does all of that in one commit:
# it reports outcomes, rescues, settles, promotes the jobs that are due, and claims for free
# workers.

PURGE_EVERY_SECONDS = 1.0

_LOST = write_error(WorkerDied("the node that ran it died, or was cut off from the store"))


@dataclass(slots=True)
class _PoolWork:
    """What the last look or turn says that the next turn should do for a pool."""

    agenda: PoolAgenda = field(default_factory=PoolAgenda)
    may_have_jobs: bool = False
    may_have_suspects: bool = False
    dead_owners: Sequence[str] = ()

    def take_look(self, agenda: PoolAgenda, dead_owners: Sequence[str]) -> None:
        self.agenda, self.dead_owners = agenda, dead_owners
        may_claim = agenda.seconds_until_claim() == 0
        self.may_have_jobs = may_claim and bool(agenda.has_waiting)
        self.may_have_suspects = may_claim and bool(agenda.has_suspect)

    def take_claim(self, is_suspect: bool, was_full: bool) -> None:
        if is_suspect:
            self.may_have_suspects = was_full
        else:
            self.may_have_jobs = was_full

    def take_dead_owners(self) -> Sequence[str]:
        dead, self.dead_owners = self.dead_owners, ()
        return dead


class _Transaction:
    def __init__(self, store: JobStore) -> None:
        self.statements: list[Statement] = []
        self._values = store.values()

    def add(self, statement: str, **values: object) -> int:
        """Returns where its rows will be among the results."""
        self.statements.append((statement, self._values | values))
        return len(self.statements) - 1


class Turns:
    def __init__(self, database: Database, store: JobStore, lease: float) -> None:
        self.next_time = math.inf
        """When the next thing falls due, by the store's clock."""
        self.seconds_to_next = math.inf
        self.has_just_claimed = False
        self._db, self._store, self._lease = database, store, lease
        self._pools: dict[Consumer, _PoolWork] = {}
        self._absences = Absences()
        self._unaudited: set[Consumer] = set()
        self._must_settle = self._must_promote = self._must_expire = self._must_purge = False
        self._purged_at = -math.inf

    def serve(self, consumers: Sequence[Consumer], unregistered: Sequence[Consumer]) -> None:
        """Work for these from now on. Those that have just started set their pool's limits."""
        transaction = _Transaction(self._store)
        for consumer in unregistered:
            settings, retention = consumer.spec.settings, consumer.spec.plain_job.retention
            rate, burst = settings.bucket
            limits = {"cluster_size": settings.cluster_size, "rate": rate, "burst": burst}
            keeping = {"keep": consumer.keep, "retention": retention}
            transaction.add(node_sql.REGISTER, pool=consumer.name, **limits, **keeping)
        if unregistered:
            self._db.write(transaction.statements, self._store.lock())
        self._unaudited = {*consumers} - self._pools.keys() | self._unaudited & {*consumers}
        self._pools = {each: self._pools.get(each) or _PoolWork() for each in consumers}

    def adopt(self, former: Sequence[str], session: str) -> None:
        """Take over this node's own attempts from its earlier sessions."""
        transaction = _Transaction(self._store)
        for consumer in self._pools:
            for each in former:
                transaction.add(node_sql.ADOPT, pool=consumer.name, former=each, session=session)
        if transaction.statements:
            self._db.write(transaction.statements, self._store.lock())
        self._absences = Absences()  # After an outage, the others get one lease to come back.

    # Looking

    def look(self, session: str | None) -> list[Outcome]:
        """Returns the outcomes of claims that the store has for this node, and the node has not."""
        transaction = _Transaction(self._store)
        transaction.add(node_sql.AGENDA)
        for consumer in self._pools:
            transaction.add(node_sql.POOL_AGENDA, pool=consumer.name)
            transaction.add(node_sql.OWNERS, pool=consumer.name)
        [row], *rest = self._db.write(transaction.statements, None)
        owners = [[Owner(*each) for each in rows] for rows in rest[1::2]]
        absent = {each.session for rows in owners for each in rows if not each.is_alive}
        absent = set() if session is None else absent - {session}
        dead = self._absences.longer_than(self._lease, absent, time.monotonic())
        given_back = []
        for (consumer, work), found, rows in zip(
            self._pools.items(), rest[::2], owners, strict=True
        ):
            counts = {each.session: each.running for each in rows}
            agenda = PoolAgenda(*(found[0] if found else ()))._replace(running=sum(counts.values()))
            work.take_look(agenda, [*dead.intersection(counts)])
            consumer.is_paused = bool(agenda.is_paused)
            if session is not None:
                given_back += self._audit(consumer, session, counts.get(session, 0))
        self._take_agenda(Agenda(*row))
        return given_back

    def _take_agenda(self, agenda: Agenda) -> None:
        self._must_settle = agenda.mark is not None
        self._must_promote = agenda.has_come(agenda.next_due)
        self._must_expire = agenda.has_come(agenda.next_deadline)
        has_rested = self._store.clock or time.monotonic() > self._purged_at + PURGE_EVERY_SECONDS
        self._must_purge |= agenda.has_come(agenda.next_purge) and bool(has_rested)
        times = [agenda.next_due, agenda.next_deadline]
        times += [agenda.next_purge] if self._store.clock else []
        times += [agenda.now + work.agenda.seconds_until_claim() for work in self._pools.values()]
        later = (each for each in times if each is not None and each > agenda.now)
        self.next_time = min(later, default=math.inf)
        self.seconds_to_next = self.next_time - agenda.now

    def _audit(self, consumer: Consumer, session: str, in_store: int) -> list[Outcome]:
        if in_store == len(consumer.held) and consumer not in self._unaudited:
            return []
        values = self._store.values(pool=consumer.name, session=session)
        given_back = consumer.keep_only(dict(self._db.read(node_sql.HELD, values)))
        self._unaudited.discard(consumer)
        return given_back

    # Taking a turn

    def purge_if_due(self) -> bool:
        if not self._must_purge:
            return False
        expired = self._db.read(client_sql.FIND_EXPIRED, self._store.values())
        values = self._store.values(rows=to_text(expired))
        self._db.write([(each, values) for each in client_sql.PURGE], self._store.lock())
        self._must_purge, self._purged_at = len(expired) == client_sql.PURGE_BATCH, time.monotonic()
        return True

    def take(self, session: str | None, reports: Sequence[Outcome | Effect]) -> "Turn | None":
        """Returns `None` if there was nothing to do."""
        try:
            return self._take(session, reports)
        finally:
            for consumer in self._pools:
                consumer.end_claiming()

    def _take(self, session: str | None, reports: Sequence[Outcome | Effect]) -> "Turn | None":
        transaction = _Transaction(self._store)
        ended = [each for each in reports if isinstance(each, Outcome)]
        reported = _add_outcomes(transaction, ended)
        # After the outcomes, since an effect may be the late return of one of them.
        late = [
            (each, transaction.add(node_sql.REPORT_EFFECT, **each._asdict()))
            for each in reports
            if isinstance(each, Effect)
        ]
        rescues = [
            (each, transaction.add(node_sql.RESCUE, **_rescue(each, owner)))
            for each, work in self._pools.items()
            for owner in work.take_dead_owners()
        ]
        expired = settled = promoted = None
        if self._must_expire:
            transaction.add(node_sql.END_WAITS)
            expired = transaction.add(node_sql.EXPIRE)
        # A member's end is settled in its own commit, so that no member starts after a failure.
        has_member = any(each.claim is None or each.claim.undo != NO_GROUP for each in ended)
        if self._must_settle or self._must_expire or rescues or has_member or late:
            settled = min(transaction.add(each) for each in node_sql.SETTLE)
            transaction.add(client_sql.NOTIFY)
        if self._must_promote or rescues:
            promoted = transaction.add(node_sql.PROMOTE)
        has_news = settled is not None or promoted is not None
        claims = [] if session is None else self._add_claims(transaction, session, ended, has_news)
        if not transaction.statements:
            return None
        is_shared = settled is None and not any(
            self._pools[c].agenda.has_limits for c, *_ in claims
        )
        results = self._db.write(transaction.statements, self._store.lock(is_shared))

        taken = {(id, token): mark for index in reported for id, token, mark in results[index]}
        effects = _take_reported(ended, taken)
        for effect, index in late:
            if effect.result is not None and not results[index]:
                log.error("job_returned_after_its_undo", job=effect.id)
        for consumer, index in rescues:
            _log_rescued(consumer, results[index])
        self._must_expire = expired is not None and self._log_expired(results[expired])
        self._must_promote = promoted is not None and len(results[promoted]) == node_sql.BATCH
        self._must_settle = any(taken.values())
        if settled is not None:
            log_unknown(results[settled + node_sql.UNKNOWN_MEMBERS])
            self._must_settle = bool(results[settled + node_sql.MARKS_LEFT])
        claimed: Rows = []
        for consumer, is_suspect, asked, index in claims:
            self._pools[consumer].take_claim(is_suspect, len(results[index]) == asked)
            claimed += results[index]
        self.has_just_claimed = bool(claimed)
        if claimed:
            self._start(claimed)
        return Turn(effects, bool(reports or claimed or has_news))

    def _add_claims(
        self, transaction: _Transaction, session: str, ended: list[Outcome], has_news: bool
    ) -> list[tuple[Consumer, bool, int, int]]:
        """Returns for each claim its pool, if it is for a suspect, its size and its place."""
        ending = Counter(
            claim.owner
            for claim, *_ in ended
            if claim is not None and claim.owner.held.get(claim.id) is claim
        )
        claims: list[tuple[Consumer, bool, int, int]] = []
        # One at a time on a node, so that a job which kills it takes no other suspect along.
        has_suspect = any(c.is_suspect for each in self._pools for c in each.held.values())
        for consumer, work in self._pools.items():
            wants_suspect = work.may_have_suspects and not has_suspect
            wants_jobs = work.may_have_jobs or has_news or consumer in ending
            if work.agenda.is_paused or not (wants_jobs or wants_suspect):
                continue
            if not (free := min(consumer.begin_claiming(ending[consumer]), node_sql.BATCH)):
                continue
            has_suspect |= wants_suspect
            sizes = [(True, 1)] if wants_suspect else []
            if wants_jobs and free > len(sizes):
                sizes.append((False, free - len(sizes)))
            values, has_limits = {"pool": consumer.name, "session": session}, work.agenda.has_limits
            if has_limits:
                transaction.add(node_sql.REFILL, **values)
            for is_suspect, size in sizes:
                statement = node_sql.CLAIM_WITHIN_LIMITS if has_limits else node_sql.CLAIM
                index = transaction.add(statement, suspect=int(is_suspect), free=size, **values)
                claims.append((consumer, is_suspect, size, index))
            if has_limits:
                transaction.add(node_sql.SPEND, **values)
        return claims

    def _start(self, claimed: Rows) -> None:
        rows = self._db.read(node_sql.READ_CLAIMED, {"rows": to_text(claimed)})
        claims, results = [Claim(*row) for row in rows], dict[str, str | None]()
        if needed := results_needed(claims):
            results = dict(self._db.read(node_sql.READ_RESULTS, {"rows": to_text(needed)}))
        consumers = {each.name: each for each in self._pools}
        for claim in claims:
            consumers[claim.pool].start(claim, results)

    def _log_expired(self, jobs: Rows) -> bool:
        """Says whether there may be more."""
        throttles = {each.name: each.throttle for each in self._pools}
        for id, handler, pool in jobs:
            if pool in throttles:
                throttles[pool].emit(
                    logging.WARNING, "job_missed_deadline", job=id, function=handler
                )
            else:
                log.warning("job_missed_deadline", pool=pool, job=id, function=handler)
        return len(jobs) == node_sql.BATCH


@dataclass(frozen=True, slots=True)
class Turn:
    effects: list[Effect]
    """Of attempts whose outcome was refused. They are for the next turn."""
    has_changed_jobs: bool


def _add_outcomes(transaction: _Transaction, ended: list[Outcome]) -> list[int]:
    successes = [each.row for each in ended if each.status is SUCCESS]
    others = [each.row for each in ended if each.status is not SUCCESS]
    return [
        transaction.add(statement, rows=to_text(rows))
        for statement, rows in (
            (node_sql.REPORT_SUCCESS, successes),
            (node_sql.REPORT_OTHER, others),
        )
        if rows
    ]


def _take_reported(ended: list[Outcome], taken: Container[tuple[object, ...]]) -> list[Effect]:
    effects = []
    for claim, status, row, effect, _ in ended:
        is_taken = row[:2] in taken
        if claim is not None:
            claim.owner.forget(claim, status if is_taken else None)
        if effect is not None and not is_taken:
            effects.append(effect)
    return effects


def _rescue(consumer: Consumer, owner: str) -> dict[str, object]:
    return {"pool": consumer.name, "owner": owner, "max_lost": consumer.max_lost, "error": _LOST}


def _log_rescued(consumer: Consumer, jobs: Rows) -> None:
    for id, handler, status, lost in jobs:
        if status == RETRYING:
            consumer.log(logging.WARNING, "job_rescued", id, handler, lost=lost)
        else:
            consumer.note_end(id, handler, JobStatus(status), None)
            event = "job_failed" if status == "error" else "undo_failed"
            error = f"WorkerDied: it was lost with its node {lost} times"
            consumer.log(logging.ERROR, event, id, handler, error=error)


# The one thread of a node that talks to the store about jobs.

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
        self._busy_tokens = BusyTokens(system)
        self._timer: Timer | None = None
        self._is_closed = self._is_woken = False
        self._complaints = Complaints("job_store_failed", store.url)
        self._bell, self._ear = socket.socketpair()
        self._ear.setblocking(False)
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
                pause = 0.0 if self.problem is None else longer_pause(pause)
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
                    poll = poll_pause(now - worked_at)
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
            announce(self._store.topic, sender=self)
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
        self.problem = failure_in_words(error)
        self._refusal = error if isinstance(error, StoreError) else None
        self._complaints.add(error)
        for has_tried in list(self._unregistered.values()):
            has_tried.set()
