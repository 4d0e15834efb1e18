"""A node's talk with the store about jobs, on one connection. Any method may raise `OSError`.

A *look* only reads, and finds out what there is to do. A *turn* does all of that in one commit: it
reports outcomes, rescues, settles, promotes the jobs that are due, and claims for free workers.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tasc.durable.agenda import Absences, Agenda, Owner, PoolAgenda
from tasc.durable.consumer import Consumer, results_needed
from tasc.durable.outcomes import NO_GROUP, Claim, Effect, Outcome
from tasc.durable.sql import queueing, running, settling, steering
from tasc.durable.store import JobStore, log_unknown
from tasc.durable.values import write_error
from tasc.errors import WorkerDied
from tasc.jobs.lifecycle import RETRYING, SUCCESS, JobStatus
from tasc.log import log
from tasc.store.database import Database, Rows, Statement
from tasc.values.codec import to_text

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
            transaction.add(running.REGISTER, pool=consumer.name, **limits, **keeping)
        if unregistered:
            self._db.write(transaction.statements, self._store.lock())
        self._unaudited = {*consumers} - self._pools.keys() | self._unaudited & {*consumers}
        self._pools = {each: self._pools.get(each) or _PoolWork() for each in consumers}

    def adopt(self, former: Sequence[str], session: str) -> None:
        """Take over this node's own attempts from its earlier sessions."""
        transaction = _Transaction(self._store)
        for consumer in self._pools:
            for each in former:
                transaction.add(running.ADOPT, pool=consumer.name, former=each, session=session)
        if transaction.statements:
            self._db.write(transaction.statements, self._store.lock())
        self._absences = Absences()  # After an outage, the others get one lease to come back.

    # Looking

    def look(self, session: str | None) -> list[Outcome]:
        """Returns the outcomes of claims that the store has for this node, and the node has not."""
        transaction = _Transaction(self._store)
        transaction.add(running.AGENDA)
        for consumer in self._pools:
            transaction.add(running.POOL_AGENDA, pool=consumer.name)
            transaction.add(running.OWNERS, pool=consumer.name)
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
            consumer.note_paused(bool(agenda.is_paused))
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
        given_back = consumer.keep_only(dict(self._db.read(running.HELD, values)))
        self._unaudited.discard(consumer)
        return given_back

    # Taking a turn

    def purge_if_due(self) -> bool:
        if not self._must_purge:
            return False
        expired = self._db.read(steering.FIND_EXPIRED, self._store.values())
        values = self._store.values(rows=to_text(expired))
        self._db.write([(each, values) for each in steering.PURGE], self._store.lock())
        self._must_purge, self._purged_at = len(expired) == steering.PURGE_BATCH, time.monotonic()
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
            (each, transaction.add(running.REPORT_EFFECT, **each._asdict()))
            for each in reports
            if isinstance(each, Effect)
        ]
        rescues = [
            (each, transaction.add(running.RESCUE, **_rescue(each, owner)))
            for each, work in self._pools.items()
            for owner in work.take_dead_owners()
        ]
        expired = settled = promoted = None
        if self._must_expire:
            transaction.add(running.END_WAITS)
            expired = transaction.add(running.EXPIRE)
        # A member's end is settled in its own commit, so that no member starts after a failure.
        has_member = any(each.claim is None or each.claim.undo != NO_GROUP for each in ended)
        if self._must_settle or self._must_expire or rescues or has_member or late:
            settled = min(transaction.add(each) for each in settling.SETTLE)
            transaction.add(queueing.NOTIFY)
        if self._must_promote or rescues:
            promoted = transaction.add(running.PROMOTE)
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
        self._must_promote = promoted is not None and len(results[promoted]) == running.BATCH
        self._must_settle = any(taken.values())
        if settled is not None:
            log_unknown(results[settled + settling.UNKNOWN_MEMBERS])
            self._must_settle = bool(results[settled + settling.MARKS_LEFT])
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
            if not (free := min(consumer.begin_claiming(ending[consumer]), running.BATCH)):
                continue
            has_suspect |= wants_suspect
            sizes = [(True, 1)] if wants_suspect else []
            if wants_jobs and free > len(sizes):
                sizes.append((False, free - len(sizes)))
            values, has_limits = {"pool": consumer.name, "session": session}, work.agenda.has_limits
            if has_limits:
                transaction.add(running.REFILL, **values)
            for is_suspect, size in sizes:
                statement = running.CLAIM_WITHIN_LIMITS if has_limits else running.CLAIM
                index = transaction.add(statement, suspect=int(is_suspect), free=size, **values)
                claims.append((consumer, is_suspect, size, index))
            if has_limits:
                transaction.add(running.SPEND, **values)
        return claims

    def _start(self, claimed: Rows) -> None:
        rows = self._db.read(running.READ_CLAIMED, {"rows": to_text(claimed)})
        claims, results = [Claim(*row) for row in rows], dict[str, str | None]()
        if needed := results_needed(claims):
            results = dict(self._db.read(running.READ_RESULTS, {"rows": to_text(needed)}))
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
        return len(jobs) == running.BATCH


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
        for statement, rows in ((running.REPORT_SUCCESS, successes), (running.REPORT_OTHER, others))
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
