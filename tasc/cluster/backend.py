"""The outward half of a shared scheduler: what its tasks ask for becomes intents."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from tasc.cluster import edits
from tasc.cluster.connection import StoreConnection
from tasc.cluster.follower import Follower
from tasc.cluster.mirror import StoredTask
from tasc.cluster.outbox import Intent
from tasc.cluster.records import ChangeEvent, StoredRequest
from tasc.cluster.serializer import Claim, TaskSerializer, pack_error
from tasc.store import Write
from tasc.store.base import new_token
from tasc.subscriptions.subscription import Subscription
from tasc.tasks.backend import Change, Command, MemoryBackend
from tasc.tasks.results import NOTHING
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Request, Task

_RAN = {emitted: ChangeEvent("ran", emitted) for emitted in (False, True)}


class StoreBackend(MemoryBackend):
    def __init__(self, connection: StoreConnection, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.connection, self.replica, self.serializer = (
            connection,
            connection.replica,
            TaskSerializer(scheduler),
        )
        self._follower = Follower(self)
        self._ticket_stem, self._tickets = new_token(), itertools.count()

    def open(self) -> None:
        self._follower.attach()

    def resume_stored(self) -> None:
        self.connection.post(self._follower.start_resuming)

    def close(self, deadline: float) -> None:
        connection, tasks = self.connection, list(self.scheduler.tasks.values())
        edit = edits.leave_with_session if connection.is_leaving else partial(edits.leave, None)
        # Its intents come after all earlier ones, and so does the end of this wait.
        flushed = threading.Event()
        keys = {task.claim.key for task in tasks if task.claim is not None}
        connection.post(partial(self._follower.detach, keys, edit, flushed.set))
        while not flushed.wait(0.02):
            if connection.problem is not None or time.monotonic() >= deadline:
                return

    def holds_lease(self) -> bool:
        return self.connection.holds_lease()

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str:
            self.serializer.key_of(task_id)

    def join(self, task: Task, join: Join) -> None:
        request = StoredRequest(self.serializer.pack_args(join.args), join.detached)
        join.ticket = self._new_ticket()
        self.claim_of(task).joins[join.ticket] = join
        declared = task.id in self.scheduler.declared if join.detached else None
        self.connection.post(self.enrolment(task, {join.ticket: request}, declared))

    def leave(self, task: Task) -> None:
        if not task.detached:
            self.withdraw(task, "normal", partial(edits.leave, self.scheduler.settings.linger))

    def command(self, task: Task, command: Command, due: float) -> None:
        if command == "stop":
            self.withdraw(task, "normal", edits.stop)
            return
        if command == "trigger":
            edit = partial(edits.trigger, self._new_ticket(), due)
        else:
            task.paused |= command == "pause"  # At once, so that no run starts here meanwhile.
            edit = partial(edits.pause, command == "pause")
        self.connection.post(Intent(self.claim_of(task).key, edit))

    def commit(self, task: Task, change: Change, detail: Any, request: Request | None) -> None:
        claim: Claim = task.claim
        has_run = change == "ran" or change == "stopped"
        error = None if has_run else detail
        if error is None:
            claim.latest = self.serializer.pack(task, claim.latest, change)
        if change == "ran" and request is None:
            note = _RAN[detail is not NOTHING]
        else:
            told = None if error is None else pack_error(error)
            emitted, ticket = has_run and detail is not NOTHING, request.ticket if request else ""
            note = ChangeEvent(change, emitted, ticket, told)
        claim.unconfirmed += 1
        task.held = True
        edit = partial(edits.advance, claim.session, claim.latest, note)
        self.connection.post(Intent(claim.key, edit, partial(_on_confirmed, task), error))

    def restore(self, task: Task) -> None:
        if task.owner_token is not None:
            self.serializer.unpack(task, task.claim.latest)
            task.detached &= task.claim.latest is not None

    def replay(self, task: Task, listener: Subscription[Any]) -> None:
        with self.replica.lock:  # From the mirror, since the task may be ahead of the log.
            if (committed := self.elsewhere(task.id)) is not None:
                super().replay(committed, listener)

    def elsewhere(self, task_id: Hashable) -> Task | None:
        stored = self.replica.mirror.find(self.serializer.key_of(task_id))
        return self.serializer.snapshot(stored) if stored.versions else None

    def all_elsewhere(self) -> Iterable[Task]:
        here = {task.claim.key for task in list(self.scheduler.tasks.values()) if task.claim}
        stored_tasks = self.replica.mirror.of(self.serializer.name)
        return [self.serializer.snapshot(each) for each in stored_tasks if each.key not in here]

    def priority_list(self, task: Task) -> tuple[str, ...]:
        mirror = self.replica.mirror
        if task.claim is None or task.ending is not None or self.replica.session is None:
            return ()
        members = mirror.members(mirror.find(task.claim.key))
        return tuple(mirror.nodes.get(session, session) for session in members)

    def status_without_grant(self, task: Task) -> str:
        claim, mirror = task.claim, self.replica.mirror
        if claim is not None and claim.is_unreadable:
            return "unreadable"
        if claim is None or self.scheduler.tasks.get(task.id) is task:
            return "starting" if task.due is None else "standby"
        stored = mirror.find(claim.key)
        if mirror.members(stored):
            return "remote"
        return "lingering" if stored.membership and stored.membership.lingers else "dormant"

    # For the follower too

    def claim_of(self, task: Task) -> Claim:
        if task.claim is None:
            task.claim = Claim(self.serializer.key_of(task.id))
        claim: Claim = task.claim
        return claim

    def enrolment(
        self, task: Task, requests: dict[str, StoredRequest], declared: bool | None = None
    ) -> Intent:
        packed_id = self.serializer.codec.pack(task.id)

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            if task.ending is not None:  # Its joins have been carried over, or called off.
                return []
            return edits.enrol(packed_id, requests, declared, stored, context)

        return Intent(task.claim.key, edit, partial(self._follower.bind, task, requests))

    def withdraw(self, task: Task, reason: Any, edit: Any) -> None:
        """End the task here at once. Listeners hear of it only if the log says that it is over."""
        key = self.claim_of(task).key
        # Posted first: once the task has ended, a new one may post its join.
        self.connection.post(Intent(key, edit, partial(self._follower.on_withdrawn, task)))
        self.scheduler.end(task, reason, goes_on_elsewhere=True)

    def _new_ticket(self) -> str:
        return f"{self._ticket_stem}.{next(self._tickets)}"


def _on_confirmed(task: Task) -> None:
    with task.lock:
        task.claim.unconfirmed -= 1
        if not task.claim.unconfirmed:
            task.held = False
            if task.actor is not None or task.requests:  # Else it is waiting out a backoff.
                task.wake()
