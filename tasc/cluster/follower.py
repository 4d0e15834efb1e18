"""The inward half of a shared scheduler: what the store says is done to its tasks.

All of it runs on the store thread.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tasc.cluster import edits
from tasc.cluster.claim import Claim
from tasc.cluster.connection import LEAVE
from tasc.cluster.loading import Loader
from tasc.cluster.outbox import Commit, Intent
from tasc.cluster.postman import Postman
from tasc.cluster.records import Event, Progress, Roster, Row, StoredRequest, read_progress
from tasc.cluster.store import unreadable
from tasc.cluster.tables import PAGE, TaskTables
from tasc.errors import RemoteError, TascError
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.callbacks import CLOCK_WENT_BACK, refuse_request, take_over
from tasc.tasks.task import Join, Task, Trigger

if TYPE_CHECKING:
    from tasc.cluster.backend import StoreBackend


class Follower:
    def __init__(self, backend: StoreBackend) -> None:
        self.bound: dict[str, Claim] = {}
        """The tasks that have entered their priority list, and so follow its events."""
        self.leaving: dict[str, Claim] = {}
        """Those that have ended here, until the store has heard of it."""
        self.loader = Loader(backend, self.bound)
        self.postman = Postman(backend, self)
        self._backend, self._connection = backend, backend.connection
        self._scheduler, self._serializer = backend.scheduler, backend.serializer
        self._owned: set[Claim] = set()
        self._on_detached: Callable[[], object] | None = None

    @property
    def wants_messages(self) -> bool:
        """Could anyone here need to hear of a task that another node holds alone?"""
        return bool(self._scheduler.joins.listeners) or not self._owns_all()

    def _owns_all(self) -> bool:
        return len(self._owned) == len(self.bound) == len(self._backend.claims)

    def after_look(self, tables: TaskTables, next_wakes: dict[str, int | None]) -> bool:
        """Says whether it needs another at once."""
        connection, name = self._connection, self._serializer.name
        if self._on_detached is not None and not connection.outbox.has_any_of(name):
            with connection.lock:
                if connection.followers.get(name) is self:  # Else it has been started anew.
                    del connection.followers[name]
            self._on_detached()
        return self.postman.after_look(tables) | self.loader.after_look(tables, next_wakes)

    def detach(self, on_done: Callable[[], object]) -> None:
        """Leave every task, and call `on_done` once the store has all that was meant for it."""
        self._on_detached = on_done
        self.loader.stop()
        for claim in self._connection.paced(list(self._backend.claims.values())):
            latest = claim.latest if claim.tenure else claim.committed
            can_wait = latest is not None and latest.detached and latest.started is None
            if not (can_wait and self._connection.is_leaving):  # The session's end frees those.
                self.leaving[claim.key] = claim
                self._connection.outbox.add(Intent(claim.key, LEAVE))

    def bind(self, claim: Claim, requests: dict[str, StoredRequest]) -> None:
        with claim.task.lock:
            if requests is claim.stored:  # It enrolled again, and not for a join.
                claim.is_enrolling = False
            if claim.task.end_reason is None:
                claim.stored.update(requests)
                self.bound[claim.key] = claim

    def on_withdrawn(self, claim: Claim) -> None:
        self._unbind(claim)
        if self.leaving.get(claim.key) is claim:
            del self.leaving[claim.key]

    def _unbind(self, claim: Claim) -> None:
        self._owned.discard(claim)
        if self.bound.get(claim.key) is claim:
            del self.bound[claim.key]

    # Sessions

    def on_lost_session(self) -> None:
        self._owned.clear()
        for claim in list(self.bound.values()):
            task = claim.task
            with task.lock:
                status = None if task.actor is None else task.actor.run_status
                is_only_noting = status == "waiting" and claim.unconfirmed == task.commit_pending
                has_work_to_lose = status == "running" or (claim.unconfirmed and not is_only_noting)
                if task.owner_token is not None and has_work_to_lose:
                    claim.is_cut_off = True
                else:
                    self._revoke(claim)

    def on_new_session(self) -> None:
        self.loader.note_absence()
        for claim in self._connection.paced(list(self.bound.values())):
            with claim.task.lock:
                if claim.is_cut_off or not self._scheduler.is_closed:
                    self._enrol_again(claim)

    def _enrol_again(self, claim: Claim) -> None:
        if claim.task.end_reason is None and not claim.is_enrolling:
            claim.is_enrolling = True
            # With `stored` itself, not a copy: until this lands, a request may yet be answered.
            enrolment = self._backend.enrolment(claim, claim.stored)
            # Ahead of the commits that wait, which count only if the task is regained.
            outbox = self._connection.outbox
            (outbox.add_first if claim.is_cut_off else outbox.add)(enrolment)

    def on_gap(self, tables: TaskTables, is_rewound: bool) -> None:
        """Some events are lost, so the rows must tell what became of the tasks."""
        followed = {each.task.id for each in self.bound.values() if each.task.end_reason is None}
        for listener in self._scheduler.joins.listeners.everyone():
            if listener.is_open and listener.task_id not in followed:
                listener.note_gap(1)
        claims = iter(list(self.bound.values()))
        while some := list(itertools.islice(claims, PAGE)):
            rows, _ = tables.rows([claim.key for claim in some])
            for claim in some:
                with self._connection.lock, claim.task.lock:
                    self._recover(claim, rows[claim.key], is_rewound)

    def _recover(self, claim: Claim, row: Row, is_rewound: bool) -> None:
        task, was, now = claim.task, claim.committed, row.progress
        goes_on = was is None or (now is not None and now.epoch == was.epoch)
        missed = (now.seq if now else 0) - (claim.heard[1] if was and goes_on else 0)
        # After a restore, a run may have been repeated under the same number.
        differs = is_rewound and now is not None and now.seq and was and was != now
        if missed or differs or not goes_on:
            self._scheduler.joins.report_gap(task, max(missed, 1))
        if not goes_on and not is_rewound:
            self._scheduler.joins.end(task, "normal", carry_over=True)
            self._unbind(claim)
        elif task.end_reason is None:
            self._revoke(claim)
            claim.heard = (0, 0)
            self._load(claim, now)

    # Events

    def on_event(self, event: Event, own: Commit | None = None) -> None:
        """`own` is this node's commit that it tells of."""
        claim, is_told = self.bound.get(event.key), False
        if claim is not None:
            with claim.task.lock:
                if claim.task.end_reason is None:
                    is_told = self._apply(claim, event, own)
                if claim.task.end_reason is not None:
                    self._unbind(claim)
        if not is_told and event.change != "edited":
            self._tell_listeners(event, own)

    def _apply(self, claim: Claim, event: Event, own: Commit | None) -> bool:
        """Says whether the listeners have been told too."""
        task = claim.task
        if event.roster is not None:
            if self._take_roster(claim, event.roster) and task.owner_token is not None:
                self._queue_requests(claim, event.requests or {})
            return True
        if own is not None and own.tenure == claim.tenure:
            claim.committed = own.progress
            if event.change == "ran":
                claim.earlier_crashes = 0
        elif not self._follow_another_owner(claim, event, own):
            return False
        # Later messages may have been handled while this one's commit was on its way.
        ahead = (task.state.seq, task.state.message) if own and claim.unconfirmed > 1 else None
        if event.emitted:
            claim.heard = event.epoch, event.seq
            if not self._take_message(task, event):
                self.give_up(claim, ValueError("its last message holds an unknown class"))
                return False
        self._announce(claim, event, own)
        if ahead is not None and claim.tenure:
            task.state.seq, task.state.message = ahead
        if event.ticket and claim.tenure:
            claim.tickets.pop(event.ticket, None)
            self._start_if_empty(claim)
        return True

    def _follow_another_owner(self, claim: Claim, event: Event, own: Commit | None) -> bool:
        """False if the task's subscribers are not to hear of it."""
        if event.change != "stopped" or event.emitted:
            self._revoke(claim)
        if event.change == "forgotten":  # While this node was cut off.
            self._load(claim, None)
            return False
        epoch, seq = claim.heard
        if event.emitted and event.epoch == epoch and event.seq <= seq:
            event.emitted = False  # It was told as lost.
        progress = own.progress if own else event.progress and read_progress(event.progress)
        return not progress or self._load(claim, progress)

    def _take_message(self, task: Task, event: Event) -> bool:
        """Every subscriber gets it as it comes back from the store, on the owner too."""
        try:
            message = self._serializer.codec.unpack(event.message)
        except ValueError:
            return False
        state = task.state
        state.epoch, state.seq, state.message = event.epoch, event.seq, message
        return True

    def _announce(self, claim: Claim, event: Event, own: Commit | None) -> None:
        task, join = claim.task, None
        detail: Any = task.state.message if event.emitted else NOTHING
        if event.change != "ran" and event.change != "stopped":
            detail = None
            if event.error is not None:
                detail = RemoteError(*event.error) if own is None else own.error
                task.stats.note_error(detail)
        if event.change == "joined":
            join = claim.take_join(event.ticket)
            if join is not None and join.receiver is None and detail is not None:
                self._backend.withdraw(claim, detail, LEAVE)
            join = join or Join((), False)
            join.during_run |= event.during_run
        self._scheduler.joins.committed(task, event.change, detail, join)

    def _tell_listeners(self, event: Event, own: Commit | None) -> None:
        scheduler = self._scheduler
        is_end = event.change in ("stopped", "forgotten", "evicted")
        if not (scheduler.joins.listeners or is_end or scheduler.table.evicted):
            return
        copy = self._serializer.bare_copy(event.key, event.id)
        scheduler.table.evicted.pop(copy.id, None)
        with copy.lock:
            if event.change == "evicted" and event.progress:
                with contextlib.suppress(ValueError):
                    self._serializer.unpack(copy, read_progress(event.progress))
            if event.emitted and not self._take_message(copy, event):
                scheduler.joins.report_gap(copy, 1)
                event = Event(event.key, event.id, event.change)
            if event.change == "forgotten":
                event = Event(event.key, event.id, "stopped")
            self._announce(Claim(copy, copy.key, event.id), event, own)

    # Ownership

    def on_row(self, row: Row) -> None:
        """This node's turn has left the row so. It owns the task exactly if the row says so."""
        session = self._connection.session
        if row.key in self.leaving or session is None:
            return
        claim = self.bound.get(row.key)
        if claim is not None:
            with claim.task.lock:
                self._follow(claim, row, session)
        elif session in row.holders:
            self._resume(row, session)
        elif row.damage:
            task_id = self._serializer.bare_copy(row.key, row.roster and row.roster.id).id
            self._scheduler.stats.warn(
                "task_unreadable", task_id, error=str(unreadable(row.damage))
            )

    def _resume(self, row: Row, session: str) -> None:
        """Load a task that nobody on this node has asked for."""
        assert row.roster is not None
        copy = self._serializer.bare_copy(row.key, row.roster.id)
        if copy.status == "unreadable":
            self._connection.outbox.add(Intent(row.key, self._passing_on(copy)))
        elif row.owner == session and row.is_free and self.loader.is_serving:
            self._scheduler.table.with_task(copy.id, self._resume_as, row, session)
        else:
            self._connection.outbox.add(Intent(row.key, LEAVE))

    def _resume_as(self, task: Task, row: Row, session: str) -> None:
        assert row.roster is not None
        claim = self._backend.claims.setdefault(task, Claim(task, row.key, row.roster.id))
        claim.earlier_crashes = row.progress.streak if row.progress else 0
        self.bound[row.key] = claim
        self.loader.note_loaded(claim)
        self._follow(claim, row, session)

    def _follow(self, claim: Claim, row: Row, session: str) -> None:
        task = claim.task
        if task.end_reason is not None:
            self._unbind(claim)
        elif row.damage:
            self.give_up(claim, ValueError(row.damage))
        elif row.roster is None or session not in row.holders:
            self._drop_or_return(claim, row)
        elif row.owner != session or row.wake is not None:
            self._revoke(claim)
            if self._take_roster(claim, row.roster) and not _is_older(
                row.progress, claim.committed
            ):
                self._load(claim, row.progress)
        elif self._take_roster(claim, row.roster):
            self._own(claim, row)

    def _drop_or_return(self, claim: Claim, row: Row) -> None:
        """This node is not in the task's priority list."""
        self._revoke(claim)
        joins = self._scheduler.joins
        if row.roster is not None and row.status in ("evicted", "expired"):
            error = row.roster.error
            joins.end(claim.task, RemoteError(*error) if error else "normal", carry_over=True)
            self._unbind(claim)
        elif claim.is_wanted_here or not row.exists:
            self._enrol_again(claim)
        else:
            joins.end(claim.task, "normal", goes_on_elsewhere=True)
            self._unbind(claim)

    def _own(self, claim: Claim, row: Row) -> None:
        task, is_new = claim.task, row.claim != claim.tenure
        if is_new:
            self._revoke(claim)
            if not self._load(claim, row.progress):
                return
            claim.own(row.claim)
            claim.was_seized = row.stored.claim != 0
            self.postman.expect(claim)
            if row.progress is not None and row.stored.edition:
                self._take_over(claim, row, row.progress)
        claim.is_cut_off = False
        self._owned.add(claim)
        self._queue_requests(claim, row.requests)
        if is_new:
            task.grant()
        else:
            task.wake()
        self._start_if_empty(claim)

    def _take_over(self, claim: Claim, row: Row, progress: Progress) -> None:
        task, scheduler = claim.task, self._scheduler
        if progress.started == claim.unstarted:
            task.state.started = None
        self._serializer.restore_backoff(task, progress)
        take_over(task)
        if not row.stored.plan:  # Else it was only unloaded.
            scheduler.stats.note("task_taken_over", task.id)
        self.loader.excuse_lateness(task, row)
        if self._serializer.step_back_since(progress):
            scheduler.stats.warn("clock_went_back", task.id, remark=CLOCK_WENT_BACK)
            self._backend.commit(task, "moved", None, None)

    def _start_if_empty(self, claim: Claim) -> None:
        """See to an owned task that has no progress, and no request that could give it any."""
        task = claim.task
        if claim.latest is None and not claim.tickets and not claim.joins and not task.end_reason:
            if task.subscribers or task.state.detached:  # It was forgotten, and starts afresh.
                self._backend.join(task, Join(task.state.args, task.state.detached))
            else:  # It was loaded for a request whose `init` has failed.
                self._backend.withdraw(claim, "normal", LEAVE)

    def _revoke(self, claim: Claim) -> None:
        task = claim.task
        self._owned.discard(claim)
        if task.owner_token is not None:
            if task.actor is not None and task.actor.run_status == "waiting":
                claim.unstarted = task.state.started
            claim.disown()
            task.revoke()
            # The record may be ahead of the store, with a commit that will never land.
            self._load(claim, claim.committed)

    def _queue_requests(self, claim: Claim, requests: dict[str, StoredRequest]) -> None:
        task, new = claim.task, [ticket for ticket in requests if ticket not in claim.tickets]
        for ticket in new:
            claim.tickets[ticket], request = None, requests[ticket]
            if request.due is not None:
                task.add_request(Trigger(request.due, ticket))
                continue
            try:
                args = self._serializer.codec.unpack(request.args)
                task.add_request(Join(args, request.detached, None, ticket))
            except ValueError as cause:
                error = TascError(f"the owner cannot read the args: {cause}")
                refuse_request(task, Join((), False, None, ticket), error)
        if new and task.owner_token is not None:
            task.wake()

    # Reading. A task that this node cannot read ends here, and leaves the way free for the next.

    def _take_roster(self, claim: Claim, roster: Roster) -> bool:
        claim.roster, claim.is_edited = roster, True
        try:
            if self._serializer.follow(claim.task, roster) and claim.task.owner_token is not None:
                self.postman.expect(claim)  # A resume frees what was parked.
                claim.task.wake()
        except ValueError as cause:
            self.give_up(claim, cause)
        return claim.task.end_reason is None

    def _load(self, claim: Claim, progress: Progress | None) -> bool:
        try:
            self._serializer.unpack(claim.task, progress)
        except ValueError as cause:
            self.give_up(claim, cause)
            return False
        claim.committed = progress
        epoch, seq = claim.heard
        if progress is not None and (progress.epoch != epoch or progress.seq > seq):
            claim.heard = progress.epoch, progress.seq
        return True

    def give_up(self, claim: Claim, cause: ValueError) -> None:
        error = unreadable(cause)
        claim.task.stats.note_error(error)
        self._backend.withdraw(claim, error, self._passing_on(claim.task))

    def _passing_on(self, task: Task) -> edits.Edit:
        error = task.stats.last_error
        assert error is not None
        self._scheduler.stats.failed("task_unreadable", task.stats, "init", error)
        declarers = self._connection.peers.declarers(self._serializer.name)
        return partial(edits.pass_on, (type(error).__name__, str(error), ""), declarers)


def _is_older(read: Progress | None, known: Progress | None) -> bool:
    """An event may have overtaken the row since it was read."""
    if read is None or known is None:
        return read is None
    return read.epoch == known.epoch and read.number < known.number
