"""What a node asks of the store about jobs, on the thread of its `Runner`.

A *look* only reads, and finds out what there is to do. A *turn* does all of that in one commit: it
reports outcomes, rescues, grants keys, settles, promotes the jobs that are due, seats those of
partitions, and claims for free workers.

A node declares its pools and functions in `tasc_declared`, and claims only jobs of those functions.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from tasc.durable import in_attempt, node_sql, partition_sql
from tasc.durable.consumer import NO_GROUP, Claim, Consumer, Effect, Outcome, results_needed
from tasc.durable.job_store import JobStore, Transaction
from tasc.durable.pace import GIVE_BACK_SECONDS
from tasc.durable.rows import new_id_prefix, write_error
from tasc.errors import WorkerDied
from tasc.execution.executor import TOKEN_TOLERANCE
from tasc.jobs.lifecycle import ERROR, RETRYING, SUCCESS, WAITING, JobStatus
from tasc.log import log
from tasc.store.database import Database, Rows
from tasc.values.codec import to_text

PURGE_EVERY_SECONDS = 1.0
SURVEY_EVERY_SECONDS = 1.0

_LOST = write_error(WorkerDied("the node that ran it died, or was cut off from the store"))


class _Agenda(NamedTuple):
    """A row of `AGENDA`. The times are the store's."""

    now: float
    next_due: float | None
    next_deadline: float | None
    next_purge: float | None
    mark: int | None
    has_mark_for_partition: int | None
    has_want: int | None

    def has_come(self, time: float | None) -> bool:
        return time is not None and time <= self.now


class _PoolAgenda(NamedTuple):
    """A row of `POOL_AGENDA`, and then how many of the pool's jobs run on all nodes."""

    has_waiting: int | None = None
    """1 if this node can run the next job, 0 if it cannot, and `None` if no job waits."""
    has_suspect: int | None = None
    is_paused: int = 0
    cluster_size: int | None = None
    """With one more for each job that waits for another."""
    rate: float | None = None
    tokens: float | None = None
    has_knock: int | None = None
    running: int = 0

    @property
    def has_limits(self) -> bool:
        return self.cluster_size is not None or self.rate is not None

    @property
    def is_astir(self) -> bool:
        """No notice tells of an attempt's end, or of its node's death."""
        return bool(self.running or ((self.has_waiting or self.has_suspect) and not self.is_paused))

    def seconds_until_claim(self) -> float:
        """It is endless if nothing waits, or if the wait is for something other than time."""
        is_full = self.cluster_size is not None and self.running >= self.cluster_size
        if not (self.has_waiting or self.has_suspect) or self.is_paused or is_full:
            return math.inf
        if self.rate is None or self.tokens is None or self.tokens >= 1 - TOKEN_TOLERANCE:
            return 0
        return (1 - self.tokens) / self.rate


class _PoolWork:
    """What the last look or turn says that the next turn should do for a pool."""

    def __init__(
        self, agenda: _PoolAgenda, dead_owners: Sequence[str] = (), claim: str = node_sql.CLAIM
    ) -> None:
        self.agenda, self.dead_owners, self.claim = agenda, dead_owners, claim
        may_claim = agenda.seconds_until_claim() == 0
        self.may_have_jobs = may_claim and bool(agenda.has_waiting)
        self.may_have_suspects = may_claim and bool(agenda.has_suspect)


class _Claiming(NamedTuple):
    """One claim statement of a turn."""

    pool: str
    work: _PoolWork
    is_for_suspect: bool
    workers: int
    """How many were free. What it claims beyond that is claimed ahead."""
    asked: int
    claimed: Rows


class _Turn(NamedTuple):
    effects: list[Effect]
    """Of attempts whose outcome was refused. They are for the next turn."""
    has_changed_jobs: bool


class Turns:
    """A node's talk with the store, on one connection. Any method may raise `OSError`."""

    def __init__(self, database: Database, store: JobStore, lease: float) -> None:
        self.next_time = math.inf
        """When the next thing falls due, by the store's clock."""
        self.seconds_to_next = math.inf
        self.has_just_claimed = False
        self.must_poll = True
        """True if work may become ready with no notice."""
        self._db, self._store, self._lease = database, store, lease
        self._pools: dict[Consumer, _PoolWork] = {}
        self._absent_since: dict[str, float] = {}
        """The sessions that own running jobs, and have been seen to be gone without a break."""
        self._unaudited: set[Consumer] = set()
        self._must_settle = self._must_promote = self._must_expire = self._must_purge = False
        self._must_grant = self._is_behind_on_due = self._had_marks = False
        self._returned: Rows = []
        """The aborted jobs whose calls have returned, or have gone with their node."""
        self._noted_waits: dict[Consumer, set[tuple[str, int]]] = {}
        """The waiting claims that the store had, when it was last told on this connection."""
        self._knocked: dict[str, str] = {}
        """The pools that may have knocks, each with the partition where the last turn stopped."""
        self._purged_at = self._surveyed_at = -math.inf
        self._declared: object = None
        """What was last declared on this connection, unless the store has turned out to lack it."""

    def serve(self, consumers: Sequence[Consumer], session: str | None) -> None:
        """Work for these from now on, and declare them."""
        declaring = session, [(each, each.functions(), each.is_closed) for each in consumers]
        if declaring == self._declared:
            return
        transaction = Transaction(self._store)
        if session is not None:
            transaction.add(node_sql.UNDECLARE, session=session)
        for consumer in {each.name: each for each in consumers}.values():  # The latest of a name.
            _add_declaration(transaction, consumer, session)
        transaction.commit(self._db, self._store.lock())
        self._declared, self._noted_waits = declaring, {}
        audited = self._pools.keys() - self._unaudited
        self._unaudited = set(consumers) - audited
        self._pools = {
            each: self._pools.get(each) or _PoolWork(_PoolAgenda()) for each in consumers
        }

    def adopt(self, former: Sequence[str], session: str) -> None:
        """Take over this node's own attempts from its earlier sessions."""
        transaction = Transaction(self._store)
        for consumer in self._pools:
            for each in former:
                transaction.add(node_sql.ADOPT, pool=consumer.name, former=each, session=session)
        transaction.commit(self._db, self._store.lock())
        self._absent_since = {}  # After an outage, the others get one lease to come back.

    # Looking

    def look(self, session: str | None) -> list[Outcome]:
        """Returns the outcomes of the claims that this node cannot use, or has never received."""
        transaction = Transaction(self._store)
        overall = transaction.add(node_sql.AGENDA)
        lingering = transaction.add(node_sql.LINGERING, session=session) if session else []
        agendas, owners = {}, {}
        for consumer in self._pools:
            values = {"pool": consumer.name, "session": session or ""}
            agendas[consumer] = transaction.add(node_sql.POOL_AGENDA, **values)
            owners[consumer] = transaction.add(node_sql.OWNERS, **values)
        has_notices = self._db.notices_on is not None
        silent_queuer = transaction.add(node_sql.HAS_SILENT_QUEUER) if has_notices else []
        transaction.commit(self._db, None)

        absent = {owner for rows in owners.values() for owner, _, is_alive in rows if not is_alive}
        dead = self._absent_for_a_lease(set() if session is None else absent - {session})
        is_survey_due = time.monotonic() > self._surveyed_at + SURVEY_EVERY_SECONDS
        if is_survey_due:
            self._surveyed_at = time.monotonic()
        given_back = [each for pool in self._pools for each in pool.give_back_unstarted()]
        for consumer, found in agendas.items():
            running = {owner: count for owner, count, _ in owners[consumer]}
            [row] = found or [()]
            agenda = _PoolAgenda(*row)._replace(running=sum(running.values()))
            is_obstructed = 0 in (agenda.has_waiting, agenda.has_suspect)
            if session is not None:
                given_back += self._audit(consumer, session, running.get(session, 0))
                if is_obstructed or is_survey_due:
                    agenda = self._survey(consumer, session, agenda)
            claim = node_sql.CLAIM_BY_FUNCTION if is_obstructed else node_sql.CLAIM
            self._pools[consumer] = _PoolWork(agenda, [*dead.intersection(running)], claim)
            consumer.is_paused = bool(agenda.is_paused)
        running_here = {id for each in self._pools for id in each.busy_with()} if lingering else ()
        self._returned = [(id,) for (id,) in lingering if id not in running_here]
        if not all(agendas.values()):  # The store has been restored.
            self._declared = None
        is_ready = session is not None and self._declared is not None
        is_astir = any(work.agenda.is_astir for work in self._pools.values())
        self.must_poll = is_astir or not (is_ready and has_notices) or silent_queuer == [(True,)]
        [row] = overall
        self._take_agenda(_Agenda(*row))
        return given_back

    def _survey(self, consumer: Consumer, session: str, agenda: _PoolAgenda) -> _PoolAgenda:
        """Go through the functions that have waiting jobs. Returns the agenda for its own."""

        def can_run_any(suspect: int) -> bool:
            values = self._store.values(pool=consumer.name, session=session, suspect=suspect)
            rows = self._db.read(node_sql.WAITING_FUNCTIONS, values)
            for name, job, is_declared in rows:
                if name not in consumer.functions():
                    consumer.seek(name, job)
                elif not is_declared:
                    self._declared = None
            return any(is_declared for *_, is_declared in rows)

        return agenda._replace(
            has_waiting=agenda.has_waiting is not None and can_run_any(0),
            has_suspect=agenda.has_suspect is not None and can_run_any(1),
        )

    def _absent_for_a_lease(self, absent: set[str]) -> set[str]:
        now = time.monotonic()
        self._absent_since = {each: self._absent_since.get(each, now) for each in absent}
        return {each for each, since in self._absent_since.items() if now - since >= self._lease}

    def _take_agenda(self, agenda: _Agenda) -> None:
        self._must_settle = agenda.mark is not None
        self._must_grant = bool(agenda.has_want)
        for consumer, work in self._pools.items():
            if work.agenda.has_knock or agenda.has_mark_for_partition:
                self._knocked.setdefault(consumer.name, "")
        self._must_promote = agenda.has_come(agenda.next_due)
        self._must_expire = agenda.has_come(agenda.next_deadline)
        has_rested = self._store.clock or time.monotonic() > self._purged_at + PURGE_EVERY_SECONDS
        self._must_purge |= agenda.has_come(agenda.next_purge) and bool(has_rested)
        times = [agenda.next_due, agenda.next_deadline]
        if self._store.clock:
            times.append(agenda.next_purge)
        times += [agenda.now + work.agenda.seconds_until_claim() for work in self._pools.values()]
        later = (each for each in times if each is not None and each > agenda.now)
        self.next_time = min(later, default=math.inf)
        self.seconds_to_next = self.next_time - agenda.now

    def _audit(self, consumer: Consumer, session: str, in_store: int) -> list[Outcome]:
        if in_store == len(consumer.held) and consumer not in self._unaudited:
            return []
        values = self._store.values(pool=consumer.name, session=session)
        held = dict(self._db.read(node_sql.HELD, values))
        # An attempt that has committed its `finish` goes on to its own end.
        for claim in consumer.held.values():
            if claim.is_finishing and claim.id not in held:
                asked = {"id": claim.id, "token": claim.token}
                if in_attempt.fate_in(self._db.read(in_attempt.FATE, asked)) != "lost":
                    held[claim.id] = claim.token
        given_back = consumer.keep_only(held)
        self._unaudited.discard(consumer)
        return given_back

    # Taking a turn

    def purge_if_due(self) -> bool:
        if not self._must_purge:
            return False
        self._must_purge = self._purge(node_sql.PURGE_BATCH)
        return True

    def make_room(self) -> None:
        """Purge in commits that begin small, since a commit needs room too."""
        most = 1
        while self._purge(most) and most < node_sql.PURGE_BATCH:
            most *= 10

    def _purge(self, most: int) -> bool:
        """Says whether there may be more."""
        if expired := self._db.read(node_sql.FIND_EXPIRED, self._store.values(most=most)):
            values = self._store.values(rows=to_text(expired))
            self._db.write([(each, values) for each in node_sql.PURGE], self._store.lock())
        self._purged_at = time.monotonic()
        return len(expired) == most

    def take(self, session: str | None, reports: Sequence[Outcome | Effect]) -> _Turn:
        try:
            return self._take(session, reports)
        finally:
            for consumer in self._pools:
                consumer.end_claiming()

    def _take(self, session: str | None, reports: Sequence[Outcome | Effect]) -> _Turn:
        transaction = Transaction(self._store)
        ended = [each for each in reports if isinstance(each, Outcome)]
        reported = _add_outcomes(transaction, ended)
        # After the outcomes, since an effect may be the late return of one of them.
        late = [
            (each, transaction.add(node_sql.REPORT_EFFECT, **each._asdict()))
            for each in reports
            if isinstance(each, Effect)
        ]
        rescues = self._add_rescues(transaction)
        if rescues or any(map(_calls_for_hook, ended)):
            for statement in node_sql.QUEUE_HOOKS:
                transaction.add(statement, prefix=new_id_prefix())
        if self._returned:
            transaction.add(node_sql.END_LINGERING, rows=to_text(self._returned))
        if self._must_grant:  # First, since the deadline of a repeat does not count.
            for statement in node_sql.GRANT:
                transaction.add(statement, may_be_late=1)
        expired: Rows = []
        if self._must_expire:
            transaction.add(node_sql.END_WAITS)
            expired = transaction.add(node_sql.EXPIRE)
        # A member's end is settled in its own commit, so that no member starts after a failure.
        has_member = any(each.claim is None or each.claim.undo != NO_GROUP for each in ended)
        has_marks = self._must_settle or self._must_expire or self._must_grant or self._returned
        # Along a chain each end leaves a mark, which would else take a commit of its own.
        expects_marks = self._had_marks and bool(ended)
        settles = has_marks or expects_marks or rescues or has_member or late
        settled = transaction.settle() if settles else None
        promotes = self._must_promote or rescues
        promoted = self._add_promotion(transaction) if promotes else []
        knocks = self._add_seating(transaction, ended)
        waits = {} if session is None else self._add_waits(transaction, session)
        has_news = bool(settles or promotes or knocks)
        claims = []
        if session is not None:
            claims = self._add_claims(transaction, session, ended, has_news or bool(waits))
        if not transaction.statements:
            return _Turn([], has_changed_jobs=False)

        has_limits = any(each.work.agenda.has_limits for each in claims)
        is_alone = settles or has_limits or knocks
        transaction.commit(self._db, self._store.lock(is_shared=not is_alone))

        marks = {(id, token): mark for rows in reported for id, token, mark in rows}
        effects = _forget_reported(ended, taken=marks)
        for effect, was_taken in late:
            if effect.result is not None and not was_taken:
                log.error("job_returned_after_its_undo", job=effect.id)
        for consumer, rescued in rescues:
            _log_rescued(consumer, rescued)
        if expired:
            self._log_expired(expired)
        self._must_expire = len(expired) == node_sql.BATCH
        self._must_promote = self._is_behind_on_due = len(promoted) == node_sql.BATCH
        noted = self._noted_waits | {consumer: {*rows} for consumer, rows in waits.items()}
        has_news |= noted != self._noted_waits
        self._noted_waits = noted
        self._must_grant, self._returned = False, []
        self._note_knocks(knocks)
        if marks:
            self._had_marks = any(marks.values())
        self._must_settle = any(marks.values()) or not all(each.row for each in ended)
        if settled is not None:
            settled.log_unknown()
            self._must_settle = bool(settled.marks_left)
        self._start(claims)
        return _Turn(effects, bool(reports) or self.has_just_claimed or has_news)

    def _add_rescues(self, transaction: Transaction) -> list[tuple[Consumer, Rows]]:
        rescues = []
        for consumer, work in self._pools.items():
            for owner in work.dead_owners:
                values = {"pool": consumer.name, "owner": owner, "max_lost": consumer.max_lost}
                for statement in node_sql.RESCUE_AHEAD, node_sql.RESCUE:
                    rescued = transaction.add(statement, error=_LOST, hook=consumer.hook, **values)
                    rescues.append((consumer, rescued))
                self._absent_since.pop(owner, None)  # A job that is passed over gets another lease.
            work.dead_owners = ()
        return rescues

    def _add_promotion(self, transaction: Transaction) -> Rows:
        promoted = transaction.add(node_sql.PROMOTE)
        for consumer in self._pools if self._is_behind_on_due else ():
            transaction.add(node_sql.PROMOTE_IN_POOL, pool=consumer.name)
        return promoted

    def _add_waits(self, transaction: Transaction, session: str) -> dict[Consumer, Rows]:
        """Under a `cluster_size`, tell the store which jobs wait. Returns what it then has.

        That lacks a job whose row is locked by its `finish`, so a later turn tries again.
        """
        waits = {}
        for consumer, work in self._pools.items():
            pool, is_limited = consumer.name, work.agenda.cluster_size is not None
            if is_limited and {*(rows := consumer.waiting())} != self._noted_waits.get(consumer):
                transaction.add(node_sql.NOTE_WAITS, pool=pool, session=session, rows=to_text(rows))
                waits[consumer] = transaction.add(node_sql.NOTED_WAITS, pool=pool, session=session)
        return waits

    def _add_seating(self, transaction: Transaction, ended: list[Outcome]) -> dict[str, Rows]:
        """Returns the knocks that it takes in each pool. With no partitions it adds nothing."""
        left: dict[str, list[list[str]]] = {pool: [] for pool in self._knocked}
        for outcome in ended:
            if outcome.claim is not None and outcome.claim.partition is not None:
                left.setdefault(outcome.claim.pool, []).append([outcome.claim.partition])
        for statement in partition_sql.KNOCK_FOR_MARKED if left else ():
            transaction.add(statement)
        knocks = {}
        for pool, partitions in left.items():
            after = self._knocked.get(pool, "")
            knocks[pool] = transaction.add(partition_sql.TAKE_KNOCKS, pool=pool, after=after)
            transaction.add(partition_sql.SEAT, pool=pool, rows=to_text(partitions))
            transaction.add(partition_sql.DROP_KNOCKS, pool=pool)
        return knocks

    def _note_knocks(self, knocks: dict[str, Rows]) -> None:
        for pool, taken in knocks.items():
            began_after = self._knocked.pop(pool, "")
            if len(taken) == node_sql.BATCH:
                [self._knocked[pool]] = max(taken)
            elif began_after:
                self._knocked[pool] = ""

    def _add_claims(
        self, transaction: Transaction, session: str, ended: list[Outcome], has_news: bool
    ) -> list[_Claiming]:
        ending, unstarted = Counter[Consumer](), Counter[Consumer]()
        for each in ended:
            if (claim := each.claim) is not None and claim.owner.held.get(claim.id) is claim:
                ending[claim.owner] += 1
                if each.status is WAITING:
                    unstarted[claim.owner] += 1
        claims = []
        # One at a time on a node, so that a job which kills it takes no other suspect along.
        has_suspect = any(each.runs_suspect() for each in self._pools)
        for consumer, work in self._pools.items():
            wants_suspect = work.may_have_suspects and not has_suspect
            wants_jobs = work.may_have_jobs or has_news or consumer in ending
            if work.agenda.is_paused or not (wants_jobs or wants_suspect):
                continue
            pool, has_limits = consumer.name, work.agenda.has_limits
            room = consumer.begin_claiming(ending[consumer])
            ahead = consumer.jobs_ahead(ending[consumer] - unstarted[consumer])
            if has_limits or wants_suspect or work.claim is not node_sql.CLAIM:
                ahead = 0
            workers, free = max(room, 0), min(room + ahead, node_sql.BATCH)
            if free <= 0:
                continue
            values = {"pool": pool, "session": session, "has_limits": int(has_limits)}
            if has_limits:
                transaction.add(node_sql.REFILL_TOKENS, **values)
            if wants_suspect:
                claimed = transaction.add(work.claim, suspect=1, free=1, workers=1, **values)
                claims.append(_Claiming(pool, work, True, 1, 1, claimed))
                has_suspect = True
                workers, free = workers - 1, free - 1
            if wants_jobs and free:
                claimed = transaction.add(
                    work.claim, suspect=0, free=free, workers=workers, **values
                )
                claims.append(_Claiming(pool, work, False, workers, free, claimed))
            if has_limits:
                transaction.add(node_sql.SPEND_TOKENS, **values)
        return claims

    def _start(self, claimings: list[_Claiming]) -> None:
        claimed: Rows = []
        workers = Counter[str]()
        for each in claimings:
            claimed += each.claimed
            workers[each.pool] += each.workers
            may_have_more = len(each.claimed) == each.asked
            if each.is_for_suspect:
                each.work.may_have_suspects = may_have_more
            else:
                each.work.may_have_jobs = may_have_more
        self.has_just_claimed = bool(claimed)
        if not claimed:
            return
        rows = self._db.read(node_sql.READ_CLAIMED, {"rows": to_text(claimed)})
        claims = [Claim(*row) for row in rows]
        results: dict[str, str | None] = {}
        if needed := results_needed(claims):
            results = dict(self._db.read(node_sql.READ_RESULTS, {"rows": to_text(needed)}))
        consumers = {each.name: each for each in self._pools}
        start_by = time.monotonic() + GIVE_BACK_SECONDS
        for claim in claims:
            workers[claim.pool] -= 1
            if workers[claim.pool] < 0:
                claim.start_by = start_by
            consumers[claim.pool].start(claim, results)

    def _log_expired(self, jobs: Rows) -> None:
        consumers = {each.name: each for each in self._pools}
        for id, handler, pool in jobs:
            if pool in consumers:
                consumers[pool].log(logging.WARNING, "job_missed_deadline", id, handler)
            else:
                log.warning("job_missed_deadline", pool=pool, job=id, function=handler)


def _add_declaration(transaction: Transaction, consumer: Consumer, session: str | None) -> None:
    """A pool that is stopping is withdrawn. Its limits hold until its last attempt has ended."""
    settings, retention = consumer.spec.settings, consumer.spec.plain_job.retention
    rate, burst = settings.bucket
    pool = {"pool": consumer.name, "burst": None if rate is None else burst}
    transaction.add(node_sql.REGISTER, keep=consumer.keep, retention=retention, **pool)
    if session is not None:
        values = {**pool, "session": session, "withdrawn": int(consumer.is_closed)}
        functions = to_text([[name] for name in consumer.functions()])
        limits = {"cluster_size": settings.cluster_size, "seats": settings.partition_size}
        transaction.add(node_sql.DECLARE_POOL, rate=rate, **limits, **values)
        transaction.add(node_sql.DECLARE_FUNCTIONS, rows=functions, **values)


def _add_outcomes(transaction: Transaction, ended: list[Outcome]) -> list[Rows]:
    reported = []
    if successes := [each.row for each in ended if each.status is SUCCESS and each.row]:
        reported.append(transaction.add(node_sql.REPORT_SUCCESS, rows=to_text(successes)))
    if others := [each.row for each in ended if each.status is not SUCCESS]:
        reported.append(transaction.add(node_sql.REPORT_OTHER, rows=to_text(others)))
    return reported


def _calls_for_hook(outcome: Outcome) -> bool:
    return outcome.status is ERROR and outcome.claim is not None and bool(outcome.claim.hook)


def _forget_reported(ended: list[Outcome], taken: Container[tuple[str, int]]) -> list[Effect]:
    """Returns the effects of the attempts whose outcome the store has refused."""
    effects = []
    for outcome in ended:
        claim = outcome.claim
        if claim is None:
            continue
        is_taken = (claim.id, claim.token) in taken or not outcome.row
        claim.owner.forget(claim, outcome.status if is_taken else None)
        if outcome.effect is not None and not is_taken:
            effects.append(outcome.effect)
    return effects


def _log_rescued(consumer: Consumer, jobs: Rows) -> None:
    for id, handler, status, lost in jobs:
        if status == RETRYING:
            consumer.log(logging.WARNING, "job_rescued", id, handler, lost=lost)
        else:
            consumer.note_end(id, handler, JobStatus(status), None)
            event = "job_failed" if status == "error" else "undo_failed"
            error = f"WorkerDied: it was lost with its node {lost} times"
            consumer.log(logging.ERROR, event, id, handler, error=error)
