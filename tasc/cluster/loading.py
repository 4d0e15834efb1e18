"""Which of a scheduler's stored tasks this node keeps in memory. It runs on the store thread.

The scheduler's heir, or under `spread` each of its nodes, loads a task shortly before it is due.
Beyond `MAX_LOADED`, those that nobody here asked for and that are due last are unloaded again.
"""

from __future__ import annotations

import itertools
import math
import time
import zlib
from functools import partial
from typing import TYPE_CHECKING

from tasc.cluster import edits, peers, sql
from tasc.cluster.claim import Claim
from tasc.cluster.outbox import Intent
from tasc.cluster.records import Columns, Declaration, Row, in_ms
from tasc.cluster.tables import PAGE, TaskTables
from tasc.schedules import GRACE_SECONDS
from tasc.store.connections import Alarm
from tasc.tasks.callbacks import MAX_STEP_BACK
from tasc.tasks.task import Retry, Task
from tasc.values.codec import to_text

if TYPE_CHECKING:
    from tasc.cluster.backend import StoreBackend

MAX_LOADED = 4000
MAX_FRESH = 2000
"""No more are loaded while this many have yet to do what they were loaded for."""
LEAD_SECONDS = 1.0
NEAR_SECONDS = 10.0
"""A task that is due sooner stays loaded in any case, so that frequent ones do not thrash."""
REPLAN_EVERY_SECONDS = 60.0
BALANCE_EVERY_SECONDS = REVIEW_EVERY_SECONDS = 0.25
REST = 50
"""Between two passes over all loaded tasks it rests this many times as long as one took."""


class Loader:
    def __init__(self, backend: StoreBackend, bound: dict[str, Claim]) -> None:
        self._backend, self._connection, self._bound = backend, backend.connection, bound
        self._scheduler, self._outbox = backend.scheduler, backend.connection.outbox
        terms, takes_mail = self._scheduler.settings.terms, self._scheduler.spec.takes_mail
        self.name = backend.serializer.name
        self.declaration = to_text(Declaration(terms.text, str(terms.zone), takes_mail))
        self.plan = f"{zlib.crc32(f'{terms.text} {terms.zone}'.encode()):x}"
        self._spreads = self._scheduler.settings.placement == "spread"
        self._has_started = False
        self._fresh: dict[Claim, int] = {}
        """Each with the number of runs that were over when it was loaded."""
        self._alarm = Alarm(self._scheduler.system, self._connection.wake)
        self._unreadable_after: str | None = None
        """How far it has come in trying those again that no earlier node could read."""
        self._present_since, self._last_seen = math.inf, (0.0, 0.0)
        self._replanned_at = self._next_unloading = self._next_balancing = -math.inf
        self._kept, self._next_review = 0, -math.inf

    @property
    def is_serving(self) -> bool:
        return self._has_started and not self._scheduler.is_closed

    def start(self) -> None:
        if not self._has_started:
            self._has_started, self._unreadable_after = True, f"{self.name}\t"

    def stop(self) -> None:
        self._alarm.set(None)

    def share(self) -> tuple[str, int, int] | None:
        """The scheduler, this node's share of its unloaded tasks, and how many shares there are."""
        session = self._connection.session
        if not self.is_serving or len(self._fresh) >= MAX_FRESH:
            return None
        nodes = self._connection.peers.declarers(self.name)
        nodes = nodes if self._spreads else nodes[:1]
        return (self.name, nodes.index(session), len(nodes)) if session in nodes else None

    def after_look(self, tables: TaskTables, next_wakes: dict[str, int | None]) -> bool:
        """Says whether it needs another at once."""
        if not self.is_serving:
            return False
        now = self._scheduler.wall_time()
        self._note_presence(now)
        self._review_fresh(now)
        self._try_unreadable(tables)
        self._unload_some(now)
        if self._spreads:
            self._balance(tables)
        share = self.share()
        if share is None or self.name not in next_wakes:
            return share is not None
        self._replan(tables, now)
        self._load_due(tables, share, next_wakes[self.name], now)
        return False

    # Loading

    def _load_due(
        self, tables: TaskTables, share: tuple[str, int, int], wake: int | None, now: float
    ) -> None:
        if wake is None or wake > in_ms(now):
            self._alarm.set(wake)
            return
        _, own, shares = share
        most = min(MAX_FRESH - len(self._fresh), PAGE)
        if most < MAX_FRESH // 8:  # Many at once cost far less for each.
            return
        due = tables.keys(
            sql.DUE, most, scheduler=self.name, until=in_ms(now), share=own, shares=shares
        )
        self._outbox.add_edits(due, edits.take)

    def note_loaded(self, claim: Claim) -> None:
        self._fresh[claim] = claim.task.stats.runs + claim.task.stats.crashes

    def _review_fresh(self, now: float) -> None:
        """They mostly finish in their order, so all are looked at only now and then."""
        began, claims = time.monotonic(), self._fresh.items()
        if began >= self._next_review or self._scheduler.timers.driven:
            self._next_review = began + REVIEW_EVERY_SECONDS
            finished = [claim for claim, runs in claims if not _is_fresh(claim, runs, now)]
        else:
            first = itertools.takewhile(lambda each: not _is_fresh(*each, now), claims)
            finished = [claim for claim, _ in first]
        for claim in finished:
            del self._fresh[claim]
            # An actor with no timer stays for now, since more mail may follow.
            is_surplus = len(self._backend.claims) - len(self._fresh) > MAX_LOADED
            if is_surplus and claim.task.state.due != math.inf:
                self._unload(claim, now)

    def _replan(self, tables: TaskTables, now: float) -> None:
        """Load those that were unloaded under another schedule, or by a clock that was ahead."""
        is_due = abs(now - self._replanned_at) >= REPLAN_EVERY_SECONDS
        if is_due and self._connection.peers.agree_on(self.name):
            latest = now + edits.MAX_CLOCK_SKEW
            keys = tables.keys(sql.MISPLANNED, scheduler=self.name, plan=self.plan, latest=latest)
            self._outbox.add_edits(keys, partial(edits.replan, self.plan))
            if not keys:
                self._replanned_at = now

    def _try_unreadable(self, tables: TaskTables) -> None:
        if self._unreadable_after is not None and len(self._fresh) < MAX_FRESH:
            after = self._unreadable_after
            keys = tables.page(sql.WITH_STATUS, self.name, after, status="unreadable")
            for key in keys:
                self._outbox.add(Intent(key, edits.try_again))
            self._unreadable_after = keys[-1] if len(keys) == PAGE else None

    # Waiting to be loaded is lateness, as waiting for a slot is, and not a missed time.

    def note_absence(self) -> None:
        self._present_since = math.inf

    def _note_presence(self, now: float) -> None:
        seen = time.monotonic(), now - self._scheduler.now()
        paused, jumped = (abs(new - old) for new, old in zip(seen, self._last_seen, strict=True))
        if max(paused, jumped) > GRACE_SECONDS or self._present_since > now:
            self._present_since = now
        self._last_seen = seen

    def excuse_lateness(self, task: Task, row: Row) -> None:
        state, due = task.state, row.progress.due if row.progress else None
        if due is None or not row.stored.plan or self._scheduler.settings.misfire != "skip":
            return
        is_plain = state.retry is None and not state.owed and state.wanted is state.rule
        has_waited = self._present_since <= due < self._scheduler.wall_time() - task.jitter
        if is_plain and has_waited and due <= self._scheduler.rule_of(task).terms.end:
            state.retry = Retry(due, 1, True)

    # Unloading

    def _unload_some(self, now: float) -> None:
        began, loaded = time.monotonic(), len(self._backend.claims) - len(self._fresh)
        has_grown = loaded >= self._kept + max(PAGE, self._kept // 5)
        if loaded <= MAX_LOADED or not (has_grown or began >= self._next_unloading):
            self._kept = min(self._kept, loaded)
            return
        claims = self._connection.paced(list(self._bound.values()))
        idle = [(wake, each) for each in claims if (wake := _idle_until(each)) > now + NEAR_SECONDS]
        idle.sort(key=lambda each: each[0], reverse=True)
        rest = 0 if self._scheduler.timers.driven else REST * (time.monotonic() - began)
        for _, claim in self._connection.paced(idle[: loaded - MAX_LOADED]):
            self._unload(claim, now)
        self._kept = len(self._backend.claims) - len(self._fresh)
        self._next_unloading = time.monotonic() + rest

    def _unload(self, claim: Claim, now: float) -> None:
        with claim.task.lock:
            wake = _idle_until(claim)
            if wake > now + NEAR_SECONDS and claim.roster is not None:
                wake_ms = None if wake == math.inf else in_ms(wake - LEAD_SECONDS)
                edit = partial(edits.unload, claim.tenure, claim.roster, wake_ms, self.plan)
                claim.task.is_unloaded = True
                self._backend.withdraw(claim, "normal", edit, self._row_as_known(claim))

    def _row_as_known(self, claim: Claim) -> Row | None:
        """That of a task which only this node holds, and nobody has edited since it was loaded."""
        session = self._connection.session
        if not claim.tenure or claim.is_edited or claim.is_shared or session is None:
            return None
        row = Row.read(Columns(claim.key, claim.tenure, session, claim.tenure), {}, is_known=True)
        row.roster, row.progress, row.was_active = claim.roster, claim.committed, True
        return row

    # Sharing evenly

    def _balance(self, tables: TaskTables) -> None:
        began, session = time.monotonic(), self._connection.session
        nodes = self._connection.peers.declarers(self.name)
        if began < self._next_balancing or session not in nodes or len(nodes) < 2:
            return
        assert session is not None
        loads = {node: tables.count(sql.COUNT_OWNED, self.name, peer=node) for node in nodes}
        owned = [each for each in self._connection.paced(list(self._bound.values())) if each.tenure]
        heirs = {each.key: nodes if _is_free(each) else _holders(each) for each in owned}
        moves = peers.spread(session, loads, heirs)
        for claim in self._connection.paced(owned):
            if moves.get(claim.key) != claim.heir:
                with claim.task.lock:
                    if claim.task.owner_token is not None:
                        claim.heir = moves.get(claim.key)
                        claim.task.wake()
        if not self._scheduler.timers.driven:
            took = time.monotonic() - began
            self._next_balancing = began + max(BALANCE_EVERY_SECONDS, REST * took)


def _is_fresh(claim: Claim, runs_at_load: int, now: float) -> bool:
    task = claim.task
    calls = task.stats.runs + task.stats.crashes - runs_at_load
    if task.owner_token is None or calls > 1:
        return False
    return bool(claim.unconfirmed) if calls else _next_work(claim) <= now + LEAD_SECONDS


def _idle_until(claim: Claim) -> float:
    """When it is next needed, if it could be unloaded until then. Else it is long past."""
    if claim.task.end_reason is not None or not _is_free(claim) or claim.is_wanted_here:
        return -math.inf
    return _next_work(claim) if claim.tenure else math.inf


def _next_work(claim: Claim) -> float:
    """The wall time at which an owned task next has something to do."""
    task, progress = claim.task, claim.committed
    state = task.state
    if progress is None or claim.unconfirmed or task.requests or claim.is_cut_off:
        return -math.inf
    if not state.paused and (task.mailbox or claim.may_have_mail):
        return -math.inf
    if task.crash_pending or (task.actor is not None and task.actor.is_busy):
        return -math.inf
    if not state.may_run:
        # A pause that is not stored yet may have a resume behind it.
        return math.inf if claim.roster is not None and claim.roster.paused else -math.inf
    if state.wanted is not state.rule:
        return -math.inf
    if state.planned_after > task.scheduler.wall_time() + MAX_STEP_BACK:
        return -math.inf  # The clock has been corrected, and its actor has yet to plan anew.
    due = math.inf if progress.due is None else progress.due
    if progress.retry or progress.owed:
        due = -math.inf
    return max(min(due, task.scheduler.rule_of(task).terms.end), progress.backoff_ends or -math.inf)


def _is_free(claim: Claim) -> bool:
    is_detached = claim.committed is not None and claim.committed.detached
    return is_detached and claim.roster is not None and not claim.roster.declared


def _holders(claim: Claim) -> tuple[str, ...]:
    return () if claim.roster is None else claim.roster.sessions
