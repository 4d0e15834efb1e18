"""The inward half of a shared scheduler: what the log says is done to its tasks.

All of it runs on the store thread.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from supervisors.lowlevel import Timer
from tasc.cluster import edits, spread
from tasc.cluster.claim import Claim
from tasc.cluster.connection import StoreConnection
from tasc.cluster.describing import unreadable
from tasc.cluster.mirror import Mirror, StoredChange, StoredTask
from tasc.cluster.outbox import Intent
from tasc.cluster.records import ChangeEvent, Progress, StoredRequest
from tasc.cluster.serializer import TaskSerializer
from tasc.errors import RemoteError, TascError
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.callbacks import CLOCK_WENT_BACK, refuse_request, take_over
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Task, Trigger

BALANCING_REST = 5
"""Between two passes over all tasks it rests this many times as long as one took."""

_LEAVE = partial(edits.leave, None)


class IntentSink(Protocol):
    """The scheduler's `StoreBackend`."""

    def claim_if_new(self, task: Task) -> Claim | None: ...
    def join(self, task: Task, join: Join) -> None: ...
    def enrolment(self, claim: Claim, requests: dict[str, StoredRequest]) -> Intent: ...
    def withdraw(self, claim: Claim, reason: Any, edit: Any) -> None: ...


class Follower:
    def __init__(
        self,
        backend: IntentSink,
        scheduler: Scheduler,
        serializer: TaskSerializer,
        connection: StoreConnection,
    ) -> None:
        self._backend, self._scheduler, self._serializer = backend, scheduler, serializer
        self._post, self._replica = connection.post, connection.replica
        self._bound: dict[str, Claim] = {}
        """The tasks that have entered their priority list, and so follow the log."""
        self._forget_timers: dict[str, Timer] = {}
        self._tidying: set[str] = set()
        self.unreadable: set[str] = set()
        """The tasks that this node once could not read, for as long as they are stored."""
        self._paced, self._post_later = connection.paced, connection.post_later
        self._spreads = scheduler.settings.placement == "spread"
        self._resumes = self._will_balance = False
        self._balancing_took = 0.0

    # The scheduler's life

    def start_resuming(self) -> None:
        self._resumes = True
        for stored in self._paced(self._replica.mirror.of(self._serializer.name)):
            self._resume_or_expire(stored)

    def detach(self, keys: set[str], edit: Any, on_done: Callable[[], object]) -> None:
        keys.update(self._bound)  # One may have been resumed as the scheduler closed.
        # Tasks that have ended here may still have intents on their way.
        others = set(self._replica.outbox.keys(self._serializer.name)).difference(keys)
        self._resumes, left = False, len(keys) + len(others) + 1
        while self._forget_timers:
            self._forget_timers.popitem()[1].cancel()

        def count_down() -> None:
            nonlocal left
            if not (left := left - 1):
                self._replica.remove_listener(self._serializer.name, self)
                on_done()

        for key in keys:
            self._replica.outbox.add(Intent(key, edit, count_down))
        for key in others:
            self._replica.outbox.add(Intent(key, lambda *_: [], count_down))
        count_down()

    def bind(self, claim: Claim, requests: dict[str, StoredRequest]) -> None:
        with claim.task.lock:
            if requests is claim.stored:  # It enrolled for a new session, and not for a join.
                claim.set_enrolling(False)
            if claim.task.end_reason is None:
                claim.stored.update(requests)
                stored = self._replica.mirror.find(claim.key)
                if self._bound.get(claim.key) is not claim:
                    self._bound[claim.key] = claim
                    self._load(claim, stored)
                self._follow(claim, stored)

    def on_withdrawn(self, claim: Claim) -> None:
        self._unbind(claim)
        # While the task was in the table, it kept a stored one of its id from being resumed.
        self._resume_or_expire(self._replica.mirror.find(claim.key))

    def _unbind(self, claim: Claim) -> None:
        if self._bound.get(claim.key) is claim:
            del self._bound[claim.key]

    # Sessions

    def on_lost_session(self) -> None:
        for claim in list(self._bound.values()):
            with (task := claim.task).lock:
                status = None if task.actor is None else task.actor.run_status
                has_work_to_lose = status == "running" or (status is None and task.commit_pending)
                if task.owner_token is not None and has_work_to_lose:
                    claim.cut_off()
                else:
                    self._revoke(claim)

    def on_new_session(self) -> None:
        outbox = self._replica.outbox
        for claim in self._paced(list(self._bound.values())):
            with claim.task.lock:
                is_wanted = claim.is_cut_off or not self._scheduler.is_closed
                if is_wanted and claim.task.end_reason is None and not claim.is_enrolling:
                    claim.set_enrolling(True)
                    # With `stored` itself, not a copy: until this lands, a request may yet be
                    # answered, or be erased with a task that nobody seems to hold.
                    enrolment = self._backend.enrolment(claim, claim.stored)
                    # Ahead of the commits that wait, which count only if the task is regained.
                    (outbox.add_first if claim.is_cut_off else outbox.add)(enrolment)
        if self._resumes:
            self.start_resuming()

    def on_peer_gone(self, session: str) -> None:
        self._balance_soon()
        for stored in self._paced(self._replica.mirror.of(self._serializer.name)):
            if stored.membership is not None and session in stored.membership.sessions:
                if (claim := self._bound.get(stored.key)) is not None:
                    with claim.task.lock:
                        self._follow(claim, stored)
                self._resume_or_expire(stored)

    def on_reload(self, before: Mirror, is_rewound: bool) -> None:
        """The log was lost between these two mirrors."""
        mirror, name = self._replica.mirror, self._serializer.name
        keys = dict.fromkeys(each.key for each in (*before.of(name), *mirror.of(name)))
        for key in self._paced(keys):
            old, new, claim = before.find(key), mirror.find(key), self._bound.get(key)
            was, now = old.progress, new.progress
            if claim is None and not self._scheduler.joins.listeners:
                continue
            task = claim.task if claim else self._serializer.snapshot(old if old.versions else new)
            with task.lock:
                goes_on = was is None or (now is not None and now.epoch == was.epoch)
                missed = (now.seq if now else 0) - (was.seq if was and goes_on else 0)
                # After a restore, a run may have been repeated under the same number.
                differs = was != now if is_rewound else was and now and was.message != now.message
                if missed or not goes_on or (differs and was and now and now.seq):
                    self._scheduler.joins.report_gap(task, max(missed, 1))
                if not goes_on and not is_rewound:
                    self._scheduler.joins.end(task, "normal", carry_over=True)
                    self._bound.pop(key, None)
                elif claim is not None:
                    self._revoke(claim)
                    self._load(claim, new)

    # Changes

    def on_change(self, change: StoredChange, intent: Intent | None) -> None:
        stored, note = change.stored, change.note
        claim, is_told = self._bound.get(stored.key), False
        if claim is not None:
            with claim.task.lock:
                if claim.task.end_reason is None:
                    is_told = self._apply(claim, change, intent)
                if claim.task.end_reason is not None:
                    self._unbind(claim)
        if note is not None and not is_told:
            self._tell_listeners(change, note, intent)
        was_detached = change.progress_before is not None and change.progress_before.detached
        if self._spreads and not was_detached:
            self._stand_by(stored)
        if stored.membership is not change.membership_before:
            self._balance_soon()
            self._resume_or_expire(stored)
            if (
                change.membership_before is None
                and self._scheduler.table.evicted
                and stored.versions
            ):
                self._scheduler.table.evicted.pop(self._serializer.snapshot(stored).id, None)

    def _apply(self, claim: Claim, change: StoredChange, intent: Intent | None) -> bool:
        """Says whether the listeners have been told too."""
        task, stored, note = claim.task, change.stored, change.note
        if note is not None and note.change == "forgotten":  # While this node was cut off.
            self._revoke(claim)
            self._serializer.unpack(task, None)
            return False
        progress = (note.last if note else None) or stored.progress
        if task.owner_token is None:
            is_new = progress is not None and progress is not change.progress_before
            if is_new and not self._load(claim, stored, progress):
                return False
        elif note is not None and note.emitted and progress is not None:
            task.state.message = self._serializer.message_of(progress)
        if note is not None:
            self._announce(claim, note, intent)
            if note.change == "ran":
                return True
        if task.owner_token is not None and change.tickets:
            self._queue_requests(task, stored, change.tickets)
        if stored.membership is not change.membership_before or (note is not None and note.error):
            self._follow(claim, stored)
        return True

    def _announce(self, claim: Claim, note: ChangeEvent, intent: Intent | None) -> None:
        assert note.change != "forgotten"
        task, join = claim.task, None
        detail: Any = task.state.message if note.emitted else NOTHING
        if note.change != "ran" and note.change != "stopped":
            detail = None
            if note.error is not None:
                own = None if intent is None else intent.error
                detail = RemoteError(*note.error) if own is None else own
                task.stats.note_error(detail)
        if note.change == "joined":
            join = claim.take_join(note.ticket)
            if join is not None and join.receiver is None and detail is not None:
                self._backend.withdraw(claim, detail, _LEAVE)
            join = join or Join((), False)
            if note.during_run:
                join.during_run = True
        self._scheduler.joins.committed(task, note.change, detail, join)

    def _tell_listeners(
        self, change: StoredChange, note: ChangeEvent, intent: Intent | None
    ) -> None:
        is_end = not change.stored.versions
        if self._scheduler.joins.listeners or note.change == "evicted" or (is_end and intent):
            progress = note.last or change.stored.progress or change.progress_before
            copy = self._serializer.snapshot(change.stored, change.membership_before, progress)
            with copy.lock:
                if note.emitted and copy.is_unreadable:
                    self._scheduler.joins.report_gap(copy, 1)
                    note = ChangeEvent(note.change)
                note = ChangeEvent("stopped") if note.change == "forgotten" else note
                self._announce(Claim(copy, copy.key), note, intent)

    # Ownership

    def _follow(self, claim: Claim, stored: StoredTask) -> None:
        """Own the task if, and only if, this node is first in its priority list."""
        task, session, membership = claim.task, self._replica.session, stored.membership
        if task.end_reason is not None:
            return
        try:
            if self._serializer.follow(task, membership) and task.owner_token is not None:
                task.wake()
        except ValueError as cause:
            self._give_up(claim, cause)
            return
        owner = next(iter(self._replica.mirror.members(stored)), None)
        if claim.is_cut_off and owner in (None, claim.session):
            return
        if session is None or owner != session:
            self._revoke(claim)
            return
        if claim.is_cut_off:
            claim.go_on(session)
            task.wake()
        elif task.owner_token is None:
            claim.own(session, stored.progress)
            if stored.progress is not None:
                self._take_over(claim, stored.progress)
            self._queue_requests(task, stored, tuple(stored.requests))
            task.grant()
        if claim.latest is None and not stored.requests and not claim.joins:
            if task.subscribers or task.state.detached:  # It was forgotten, and starts afresh.
                self._backend.join(task, Join(task.state.args, task.state.detached))
            else:  # It was resumed for a request whose `init` has failed.
                self._backend.withdraw(claim, "normal", _LEAVE)

    def _take_over(self, claim: Claim, progress: Progress) -> None:
        task = claim.task
        if progress.started == claim.unstarted:
            task.state.started = None
        self._serializer.restore_backoff(task, progress)
        take_over(task)
        self._scheduler.stats.note("task_taken_over", task.id)
        if self._serializer.step_back_since(progress):
            self._scheduler.stats.warn("clock_went_back", task.id, remark=CLOCK_WENT_BACK)
            self._scheduler.backend.commit(task, "moved", None, None)

    def _balance_soon(self) -> None:
        if self._spreads and not self._will_balance:
            self._will_balance = True
            self._post_later(BALANCING_REST * self._balancing_took, self._balance)

    def _balance(self) -> None:
        self._will_balance, began, mirror = False, time.monotonic(), self._replica.mirror
        members = {
            stored.key: sessions
            for stored in self._paced(mirror.of(self._serializer.name))
            if (sessions := mirror.members(stored))
        }
        heirs = spread.plan(members)
        for key, claim in self._paced(list(self._bound.items())):
            if (heir := heirs.get(key)) != claim.heir:
                with claim.task.lock:
                    if claim.task.owner_token is not None:
                        claim.set_heir(heir)
                        claim.task.wake()
        self._balancing_took = time.monotonic() - began

    def _revoke(self, claim: Claim) -> None:
        if claim.task.owner_token is not None:
            if (actor := claim.task.actor) is not None and actor.run_status == "waiting":
                claim.note_unstarted(claim.task.state.started)
            claim.disown()
            claim.task.revoke()
            # The record may be ahead of the log, with a commit that will never land.
            self._load(claim, self._replica.mirror.find(claim.key))

    def _queue_requests(self, task: Task, stored: StoredTask, tickets: tuple[str, ...]) -> None:
        for ticket in tickets:
            request = stored.requests[ticket]
            if request.due is not None:
                task.add_request(Trigger(request.due, ticket))
                continue
            try:
                args = self._serializer.codec.unpack(request.args)
                task.add_request(Join(args, request.detached, None, ticket))
            except ValueError as cause:
                error = TascError(f"the owner cannot read the args: {cause}")
                refuse_request(task, Join((), False, None, ticket), error)
        task.wake()

    def _load(self, claim: Claim, stored: StoredTask, progress: Any = None) -> bool:
        """A task that this node cannot read ends here, and leaves the way free for the next."""
        try:
            if stored.damage:
                raise ValueError(stored.damage)
            self._serializer.follow(claim.task, stored.membership)
            self._serializer.unpack(claim.task, progress or stored.progress)
        except ValueError as cause:
            self._give_up(claim, cause)
            return False
        return True

    def _give_up(self, claim: Claim, cause: ValueError) -> None:
        error = unreadable(cause)
        self.unreadable.add(claim.key)
        self._scheduler.stats.failed("task_unreadable", claim.task.stats, "init", error)
        self._backend.withdraw(claim, error, _LEAVE)

    def _stand_by(self, stored: StoredTask) -> None:
        """Join the priority list of a detached task that another node runs, to get a share."""
        scheduler, membership = self._scheduler, stored.membership
        if not self._resumes or scheduler.is_closed or stored.key in self._bound:
            return
        if membership is not None and stored.progress is not None and stored.progress.detached:
            copy = self._serializer.snapshot(stored)
            if not copy.is_unreadable and (
                not membership.declared or copy.id in scheduler.declared
            ):
                scheduler.table.with_task(copy.id, self._resume, stored)

    def _resume_or_expire(self, stored: StoredTask) -> None:
        """See to a task that no node holds: resume it, or have it forgotten in time."""
        scheduler, system = self._scheduler, self._scheduler.execution.system
        if (timer := self._forget_timers.pop(stored.key, None)) is not None:
            timer.cancel()
        if not self._resumes or self._replica.session is None or scheduler.is_closed:
            return
        if not stored.versions:
            self.unreadable.discard(stored.key)
            return
        if self._replica.mirror.members(stored):
            if self._spreads:
                self._stand_by(stored)
            return
        if stored.key in self._bound and stored.is_detached:  # It is enrolling already.
            return
        copy, membership = self._serializer.snapshot(stored), stored.membership
        if membership is None or copy.is_unreadable:
            self.unreadable.add(stored.key)
            scheduler.stats.warn("task_unreadable", copy.id, error=str(copy.stats.last_error))
        elif stored.is_detached:
            if not membership.declared or copy.id in scheduler.declared:
                scheduler.table.with_task(copy.id, self._resume, stored)
        elif (forget_at := membership.forget_at) and forget_at > system.clock.time():
            tidying = Intent(stored.key, edits.tidy)
            self._forget_timers[stored.key] = system.timers.at(forget_at, self._post, tidying, True)
        elif stored.key not in self._tidying:
            self._tidying.add(stored.key)
            tidying = Intent(stored.key, edits.tidy, partial(self._tidying.discard, stored.key))
            # First, so that a waiting join does not find a state that has expired.
            self._replica.outbox.add_first(tidying)

    def _resume(self, task: Task, stored: StoredTask) -> None:
        if (claim := self._backend.claim_if_new(task)) is not None:
            self._bound[claim.key] = claim
            self._load(claim, stored)
            claim.set_enrolling(True)
            # Posted, or it could overtake the leaving of an earlier task of this id.
            self._post(self._backend.enrolment(claim, claim.stored))
