"""The outward half of a shared scheduler: what its tasks ask for becomes intents."""

import itertools
import threading
import time
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from tasc.cluster import edits
from tasc.cluster.claim import Claim, TaskCopy
from tasc.cluster.connection import StoreConnection
from tasc.cluster.follower import Follower
from tasc.cluster.mirror import StoredTask
from tasc.cluster.outbox import Intent
from tasc.cluster.records import ChangeEvent, StoredRequest
from tasc.cluster.serializer import TaskSerializer
from tasc.store import Write
from tasc.store.base import new_token
from tasc.subscriptions.receiver import Receiver
from tasc.tasks.backend import CommitKind, TaskBackend, TaskCommand, replay_from
from tasc.tasks.results import NOTHING
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Task, TaskRequest

_RAN = {emitted: ChangeEvent("ran", emitted) for emitted in (False, True)}


class StoreBackend(TaskBackend):
    def __init__(self, connection: StoreConnection, scheduler: Scheduler) -> None:
        self._connection, self._replica = connection, connection.replica
        self._scheduler, self._serializer = scheduler, TaskSerializer(scheduler)
        self._claims: dict[Task, Claim] = {}
        self._follower = Follower(self, scheduler, self._serializer, connection)
        self._ticket_stem, self._tickets = new_token(), itertools.count()

    def open(self) -> None:
        self._replica.add_listener(self._serializer.name, self._follower)

    def resume_stored(self) -> None:
        self._connection.post(self._follower.start_resuming)

    def close(self, deadline: float) -> None:
        connection = self._connection
        edit = edits.leave_with_session if connection.is_leaving else partial(edits.leave, None)
        flushed = threading.Event()  # Set once this and every earlier intent is settled.
        connection.post(partial(self._follower.detach, self._keys(), edit, flushed.set))
        while not flushed.wait(0.02):
            if connection.problem is not None or time.monotonic() >= deadline:
                return

    def holds_lease(self) -> bool:
        return self._connection.holds_lease()

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str:
            self._serializer.key_of(task_id)

    def join(self, task: Task, join: Join) -> None:
        request = StoredRequest(self._serializer.pack_args(join.args), join.detached)
        claim, ticket = self._claim_of(task), self._new_ticket()
        claim.joins[ticket] = join
        declared = task.id in self._scheduler.declared if join.detached else None
        self._connection.post(self.enrolment(claim, {ticket: request}, declared))

    def leave(self, task: Task) -> None:
        if not task.state.detached:
            edit = partial(edits.leave, self._scheduler.settings.linger)
            self.withdraw(self._claim_of(task), "normal", edit)

    def command(self, task: Task, command: TaskCommand, due: float) -> None:
        claim = self._claim_of(task)
        if command == "stop":
            self.withdraw(claim, "normal", edits.stop)
            return
        if command == "trigger":
            edit = partial(edits.trigger, self._new_ticket(), due)
        else:
            edit = partial(edits.pause, command == "pause")
        if command == "pause":  # At once, so that no run starts here while the write is under way.
            task.state.set_paused(True)
        self._connection.post(Intent(claim.key, edit))

    def prepare_error(self, task: Task, error: BaseException) -> None:
        if (claim := self._claims.get(task)) is not None:
            claim.pack_error(error)

    def commit(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> None:
        claim, has_run = self._claims[task], kind == "ran" or kind == "stopped"
        error = None if has_run else detail
        progress = (
            self._serializer.pack(task, claim.latest, kind) if error is None else claim.latest
        )
        if kind == "ran" and request is None:
            note = _RAN[detail is not NOTHING]
        else:
            packed = None if error is None else claim.pack_error(error)
            emitted, ticket = has_run and detail is not NOTHING, request.ticket if request else ""
            during_run = isinstance(request, Join) and request.during_run
            note = ChangeEvent(kind, emitted, ticket, packed, during_run=during_run)
        claim.begin_commit(progress)
        edit = partial(edits.advance, claim.session, progress, note)
        self._connection.post(Intent(claim.key, edit, claim.end_commit, error))

    def rollback(self, task: Task) -> None:
        if task.owner_token is not None:
            latest = self._claims[task].latest
            self._serializer.unpack(task, latest)
            if latest is None:
                task.state.forget_detached()

    def forget(self, task: Task) -> None:
        self._claims.pop(task, None)

    # These read the mirror, since the task's own record may be ahead of the log.

    def last_message(self, task: Task) -> tuple[int, Any]:
        progress = self._replica.mirror.find(self._claim_of(task).key).progress
        return (progress.seq, self._serializer.message_of(progress)) if progress else (0, NOTHING)

    def replay(self, task: Task, listener: Receiver) -> None:
        with self._replica.lock:
            if (committed := self.elsewhere(task.id)) is not None:
                replay_from(committed, listener)

    def elsewhere(self, task_id: Hashable) -> Task | None:
        stored = self._replica.mirror.find(self._serializer.key_of(task_id))
        return self._serializer.snapshot(stored) if stored.versions else None

    def all_elsewhere(self) -> Iterable[Task]:
        here, stored_tasks = self._keys(), self._replica.mirror.of(self._serializer.name)
        return [self._serializer.snapshot(each) for each in stored_tasks if each.key not in here]

    def priority_list(self, task: Task) -> tuple[str, ...]:
        claim, mirror = (
            task if isinstance(task, TaskCopy) else self._claims.get(task),
            self._replica.mirror,
        )
        if claim is None or self._replica.session is None:
            return ()
        return tuple(
            mirror.nodes.get(each, each) for each in mirror.members(mirror.find(claim.key))
        )

    def status_when_not_owned(self, task: Task) -> str:
        if not isinstance(task, TaskCopy):
            return "starting" if task.state.due is None else "standby"
        if task.is_unreadable:
            return "unreadable"
        stored = self._replica.mirror.find(task.key)
        if self._replica.mirror.members(stored):
            return "remote"
        return "lingering" if stored.membership and stored.membership.lingers else "dormant"

    # For the follower too

    def claim_if_new(self, task: Task) -> Claim | None:
        return None if task in self._claims else self._claim_of(task)

    def enrolment(
        self, claim: Claim, requests: dict[str, StoredRequest], declared: bool | None = None
    ) -> Intent:
        packed_id = self._serializer.codec.pack(claim.task.id)

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            if claim.task.end_reason is not None:  # Its joins were carried over, or called off.
                return []
            return edits.enrol(packed_id, requests, declared, stored, context)

        return Intent(claim.key, edit, partial(self._follower.bind, claim, requests))

    def withdraw(self, claim: Claim, reason: Any, edit: Any) -> None:
        """End the task here at once. Listeners hear of it only if the log says that it is over."""
        # Posted first: once the task has ended, a new one may post its join.
        self._connection.post(Intent(claim.key, edit, partial(self._follower.on_withdrawn, claim)))
        self._scheduler.end(claim.task, reason, goes_on_elsewhere=True)

    def _claim_of(self, task: Task) -> Claim:
        if isinstance(task, TaskCopy):
            return Claim(task, task.key)
        if task not in self._claims:
            self._claims[task] = Claim(task, self._serializer.key_of(task.id))
        return self._claims[task]

    def _keys(self) -> set[str]:
        return {claim.key for claim in list(self._claims.values())}

    def _new_ticket(self) -> str:
        return f"{self._ticket_stem}.{next(self._tickets)}"
