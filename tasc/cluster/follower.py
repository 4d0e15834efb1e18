"""The inward half of a shared scheduler: what the log says is done to its tasks.

All of it runs on the link's thread.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from supervisors.lowlevel import Timer
from tasc.cluster import edits
from tasc.cluster.mirror import Mirror, StoredChange, StoredTask
from tasc.cluster.outbox import Intent
from tasc.cluster.records import ChangeEvent, StoredRequest
from tasc.cluster.serializer import Claim, unreadable
from tasc.errors import RemoteError, TascError
from tasc.tasks import progress as steps
from tasc.tasks.results import NOTHING
from tasc.tasks.task import Join, Task, Trigger

if TYPE_CHECKING:
    from tasc.cluster.backend import StoreBackend


class Follower:
    def __init__(self, backend: StoreBackend) -> None:
        self._backend, self._scheduler = backend, backend.scheduler
        self._replica, self._serializer = backend.replica, backend.serializer
        self._bound: dict[str, Task] = {}
        """The tasks that have entered their priority list, and so follow the log."""
        self._forget_timers: dict[str, Timer] = {}
        self._resumes = False

    # The scheduler's life

    def attach(self) -> None:
        """Unlike the rest, on the caller's thread: a listener may follow at once."""
        with self._replica.lock:
            self._replica.followers[self._serializer.name] = self

    def start_resuming(self) -> None:
        self._resumes = True
        for stored in self._replica.mirror.of(self._serializer.name):
            self._resume_or_expire(stored)

    def detach(self, keys: set[str], edit: Any, on_done: Callable[[], object]) -> None:
        keys.update(self._bound)  # One may have been resumed as the scheduler closed.
        self._resumes, left = False, len(keys) + 1
        while self._forget_timers:
            self._forget_timers.popitem()[1].cancel()

        def count_down() -> None:
            nonlocal left
            if left := left - 1:
                return
            with self._replica.lock:
                if self._replica.followers.get(self._serializer.name) is self:
                    del self._replica.followers[self._serializer.name]
            on_done()

        # Tasks that have ended here may still have intents on their way.
        others = set(self._replica.outbox.keys(self._serializer.name)).difference(keys)
        left += len(others)
        for key in keys:
            self._replica.outbox.add(Intent(key, edit, count_down))
        for key in others:
            self._replica.outbox.add(Intent(key, lambda *_: [], count_down))
        count_down()

    def bind(self, task: Task, requests: dict[str, StoredRequest]) -> None:
        with task.lock:
            if task.ending is None:
                task.claim.stored |= requests
                stored = self._replica.mirror.find(task.claim.key)
                if self._bound.get(stored.key) is not task:
                    self._bound[stored.key] = task
                    self._load(task, stored)
                self._follow(task, stored)

    def unbind(self, task: Task) -> None:
        if self._bound.get(task.claim.key) is task:
            del self._bound[task.claim.key]

    def on_withdrawn(self, task: Task) -> None:
        self.unbind(task)
        # While the task was in the table, it kept a stored one of its id from being resumed.
        self._resume_or_expire(self._replica.mirror.find(task.claim.key))

    # Sessions

    def on_lost_session(self) -> None:
        for task in list(self._bound.values()):
            with task.lock:
                if task.owner_token is not None:
                    self._revoke(task)

    def on_new_session(self) -> None:
        for task in list(self._bound.values()) if not self._scheduler.is_closed else ():
            with task.lock:
                if task.ending is None:
                    # With `stored` itself, not a copy: until this lands, a request may yet be
                    # answered, or be erased with a task that nobody seems to hold.
                    self._replica.outbox.add(self._backend.enrolment(task, task.claim.stored))
        if self._resumes:
            self.start_resuming()

    def on_peer_gone(self, session: str) -> None:
        for stored in self._replica.mirror.of(self._serializer.name):
            if stored.membership is not None and session in stored.membership.sessions:
                if (task := self._bound.get(stored.key)) is not None:
                    with task.lock:
                        self._follow(task, stored)
                self._resume_or_expire(stored)

    def on_reload(self, before: Mirror, is_rewound: bool) -> None:
        """The log was lost between these two mirrors."""
        mirror, name = self._replica.mirror, self._serializer.name
        for key in dict.fromkeys(each.key for each in (*before.of(name), *mirror.of(name))):
            old, new, task = before.find(key), mirror.find(key), self._bound.get(key)
            was, now = old.progress, new.progress
            if task is None and not self._scheduler.listeners:
                continue
            with (target := task or self._serializer.snapshot(old if old.versions else new)).lock:
                goes_on = was is None or (now is not None and now.epoch == was.epoch)
                missed = (now.seq if now else 0) - (was.seq if was and goes_on else 0)
                if missed or not goes_on:
                    self._scheduler.report_gap(target, max(missed, 1))
                if not goes_on and not is_rewound:
                    self._scheduler.end(target, "normal", carry_over=True)
                    self.unbind(target)
                elif task is not None:
                    self._load(task, new)

    # Changes

    def on_change(self, change: StoredChange, intent: Intent | None) -> None:
        stored, note = change.stored, change.note
        task, is_told = self._bound.get(stored.key), False
        if task is not None:
            with task.lock:
                if task.ending is None:
                    is_told = self._apply(task, change, intent)
                if task.ending is not None:
                    self.unbind(task)
        if note is not None and not is_told:
            self._tell_listeners(change, note, intent)
        if stored.membership is not change.membership_before:
            self._resume_or_expire(stored)
            if change.membership_before is None and self._scheduler.evicted and stored.versions:
                self._scheduler.evicted.pop(self._serializer.snapshot(stored).id, None)

    def _apply(self, task: Task, change: StoredChange, intent: Intent | None) -> bool:
        """Says whether the listeners have been told too."""
        stored, note = change.stored, change.note
        if note is not None and note.change == "forgotten":  # While this node was cut off.
            self._serializer.unpack(task, None)
            return False
        progress = (note.last if note else None) or stored.progress
        if task.owner_token is None:
            is_new = progress is not None and progress is not change.progress_before
            if is_new and not self._load(task, stored, progress):
                return False
        elif note is not None and note.emitted and progress is not None:
            task.message = self._serializer.codec.unpack(progress.message)
        if note is not None:
            self._announce(task, note, intent)
            if note.change == "ran":
                return True
        if task.owner_token is not None and change.tickets:
            self._queue_requests(task, stored, change.tickets)
        if stored.membership is not change.membership_before or (note is not None and note.error):
            self._follow(task, stored)
        return True

    def _announce(self, task: Task, note: ChangeEvent, intent: Intent | None) -> None:
        assert note.change != "forgotten"
        detail: Any = task.message if note.emitted else NOTHING
        if note.change != "ran" and note.change != "stopped":
            detail = None
            if note.error is not None:
                own = None if intent is None else intent.error
                detail = task.last_error = RemoteError(*note.error) if own is None else own
        join = None
        if note.change == "joined":
            join = task.claim.joins.pop(note.ticket, None)
            task.claim.stored.pop(note.ticket, None)
            if join is not None and join.subscription is None and detail is not None:
                self._backend.withdraw(task, detail, partial(edits.leave, None))
            join = join or Join((), False, None)
        self._scheduler.committed(task, note.change, detail, join)

    def _tell_listeners(
        self, change: StoredChange, note: ChangeEvent, intent: Intent | None
    ) -> None:
        is_end = not change.stored.versions
        if self._scheduler.listeners or note.change == "evicted" or (is_end and intent):
            progress = note.last or change.stored.progress or change.progress_before
            snapshot = self._serializer.snapshot(change.stored, change.membership_before, progress)
            with snapshot.lock:
                if note.emitted and snapshot.claim.is_unreadable:
                    self._scheduler.report_gap(snapshot, 1)
                    note = ChangeEvent(note.change)
                note = ChangeEvent("stopped") if note.change == "forgotten" else note
                self._announce(snapshot, note, intent)

    # Ownership

    def _follow(self, task: Task, stored: StoredTask) -> None:
        """Bring the task's grant in line with its roster."""
        if task.ending is not None:
            return
        claim: Claim = task.claim
        session, membership = self._replica.session, stored.membership
        if membership is not None and task.paused != membership.paused:
            task.paused = membership.paused
            if task.owner_token is not None:
                task.wake()
        if session is None or self._replica.mirror.members(stored)[:1] != [session]:
            if task.owner_token is not None:
                self._revoke(task)
            return
        if task.owner_token is None:
            claim.session, claim.latest = session, stored.progress
            self._take_over(task, stored)  # First, or a due run would overtake the joins.
            self._scheduler.granted(task)
        if claim.latest is None and not stored.requests and not claim.joins:
            # Its state was forgotten while this node was away, so it starts afresh.
            self._backend.join(task, Join(task.args, task.detached, None))

    def _take_over(self, task: Task, stored: StoredTask) -> None:
        if stored.progress is not None:
            has_changed = stored.progress.schedule != self._serializer.schedule
            steps.taken_over(task, has_changed)
            self._scheduler.stats.note("task_taken_over", task)
        self._queue_requests(task, stored, tuple(stored.requests))

    def _revoke(self, task: Task) -> None:
        task.requests.clear()
        self._scheduler.revoked(task)
        # It may be ahead of the log, with a commit that will never land.
        self._load(task, self._replica.mirror.find(task.claim.key))

    def _queue_requests(self, task: Task, stored: StoredTask, tickets: tuple[str, ...]) -> None:
        for ticket in tickets:
            request = stored.requests[ticket]
            if request.due is not None:
                task.requests.append(Trigger(request.due, ticket))
                continue
            join = Join((), request.detached, None, ticket)
            try:
                join.args = self._serializer.codec.unpack(request.args)
                task.requests.append(join)
            except ValueError as error:
                steps.refused(task, join, TascError(f"the owner cannot read the args: {error}"))
        task.wake()

    def _load(self, task: Task, stored: StoredTask, progress: Any = None) -> bool:
        """A task that this node cannot read ends here, and leaves the way free for the next."""
        try:
            if stored.damage:
                raise ValueError(stored.damage)
            self._serializer.unpack(task, progress or stored.progress)
        except ValueError as cause:
            self._scheduler.stats.failed("task_unreadable", task, "init", unreadable(cause))
            self._backend.withdraw(task, task.last_error, partial(edits.leave, None))
            return False
        return True

    def _resume_or_expire(self, stored: StoredTask) -> None:
        """See to a task that no node holds: resume it, or have it forgotten in time."""
        if (timer := self._forget_timers.pop(stored.key, None)) is not None:
            timer.cancel()
        if not self._resumes or self._replica.session is None or self._scheduler.is_closed:
            return
        if not stored.versions or self._replica.mirror.members(stored):
            return
        snapshot, membership = self._serializer.snapshot(stored), stored.membership
        if membership is None or snapshot.claim.is_unreadable:
            self._scheduler.stats.warn(
                "task_unreadable", snapshot.id, error=str(snapshot.last_error)
            )
        elif stored.is_detached:
            if not membership.declared or snapshot.id in self._scheduler.declared:
                self._scheduler.with_task(snapshot.id, self._resume, stored)
        elif (forget_at := membership.forget_at) and forget_at > self._scheduler.clock.time():
            tidying, timers = Intent(stored.key, edits.tidy), self._scheduler.timers
            self._forget_timers[stored.key] = timers.at(
                forget_at, self._backend.connection.post, tidying, wall=True
            )
        else:  # First, so that a waiting join does not find a state that has expired.
            self._replica.outbox.add_first(Intent(stored.key, edits.tidy))

    def _resume(self, task: Task, stored: StoredTask) -> None:
        if task.claim is None:
            self._bound[self._backend.claim_of(task).key] = task
            self._load(task, stored)
            # Posted, or it could overtake the leaving of an earlier task of this id.
            self._backend.connection.post(self._backend.enrolment(task, {}))
