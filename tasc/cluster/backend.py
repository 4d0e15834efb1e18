"""The outward half of a shared scheduler: what its tasks ask for becomes intents."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from tasc.cluster import edits
from tasc.cluster.claim import Claim, TaskCopy
from tasc.cluster.connection import StoreConnection
from tasc.cluster.follower import Follower
from tasc.cluster.mirror import StoredTask
from tasc.cluster.outbox import Intent
from tasc.cluster.records import ChangeEvent, Membership, Progress, StoredRequest
from tasc.cluster.serializer import TaskSerializer
from tasc.cluster.store import TaskStore
from tasc.cluster.tokens import SharedTokens
from tasc.errors import InvalidSetting
from tasc.execution.call import fairly
from tasc.options import Rate
from tasc.schedules import Own, changed, checked
from tasc.store import Write
from tasc.store.task_log import new_token
from tasc.subscriptions import Receiver
from tasc.tasks.backend import CommitKind, Starter, TaskBackend, TaskCommand, replay_from
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import FREQUENT_SECONDS, Run, RunRecord
from tasc.tasks.task import FROM_CLIENT, Join, Task, TaskRequest

_RAN = {emitted: ChangeEvent("ran", emitted) for emitted in (False, True)}


class StoreBackend(TaskBackend):
    def __init__(self, connection: StoreConnection, tasks: TaskStore, scheduler: Scheduler) -> None:
        self._tasks = tasks
        tasks.learn(scheduler.spec)
        self._connection, self._replica = connection, connection.replica
        self._scheduler, self._serializer = scheduler, TaskSerializer(scheduler)
        self._claims: dict[Task, Claim] = {}
        self._kept_runs = scheduler.settings.kept_runs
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
        keys = self._keys_of(list(self._claims))
        connection.post(partial(self._follower.detach, keys, edit, flushed.set))
        while not flushed.wait(0.02):
            if connection.problem is not None or time.monotonic() >= deadline:
                return

    def may_start(self, task: Task) -> bool:
        claim = self._claims[task]
        if claim.is_cut_off:
            return False
        if claim.heir is not None:
            edit = partial(edits.hand_over, claim.heir)
            claim.set_heir(None)
            claim.begin_commit(claim.latest)
            self._connection.post(Intent(claim.key, edit, claim.end_commit))
            return False
        return self._connection.holds_lease() or self._connection.await_lease(task)

    def is_cut_off(self, task: Task) -> bool:
        return (claim := self._claims.get(task)) is not None and claim.is_cut_off

    def notes_start(self, task: Task) -> bool:
        interval = task.state.interval
        return interval is None or interval >= FREQUENT_SECONDS or self._claims[task].is_untried

    def tokens(self, rate: Rate, starter: Starter) -> Callable[[], bool]:
        system = self._scheduler.execution.system
        return SharedTokens(self._connection, self._serializer.name, rate, starter, system).admit

    def unreadable(self) -> list[Task]:
        mirror = self._replica.mirror
        suspects = (mirror.find(key) for key in list(self._follower.unreadable))
        unheld = (each for each in suspects if each.versions and not mirror.members(each))
        return [copy for copy in map(self._serializer.snapshot, unheld) if copy.is_unreadable]

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        return self._tasks.history(self._scheduler.name, task_id, limit, failed)

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str:
            self._serializer.key_of(task_id)

    def join(self, task: Task, join: Join) -> None:
        request = StoredRequest(self._serializer.pack_args(join.args), join.detached)
        self._connection.check_room()
        claim, ticket = self._claim_of(task), self._new_ticket()
        claim.joins[ticket] = join
        declared = task.id in self._scheduler.declared if join.detached else None
        self._connection.post(self.enrolment(claim, {ticket: request}, declared, join.schedule))

    def reschedule(self, task: Task, changes: Own) -> None:
        connection = self._connection
        checked(changed(task.state.own_schedule, changes))
        connection.check_room()

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            try:
                return edits.reschedule(changes, stored, context)
            except InvalidSetting as error:  # With an edit that the caller had not seen yet.
                self._scheduler.stats.failed("reschedule_refused", task.stats, "init", error)
                return []

        connection.post(Intent(self._claim_of(task).key, edit))

    def record(self, task: Task, run: RunRecord) -> None:
        if self._kept_runs:
            claim = self._claims[task]
            claim.add_run(self._serializer.pack_run(claim, run, self._kept_runs))

    def leave(self, task: Task) -> None:
        if not task.state.detached:
            edit = partial(edits.leave, self._scheduler.settings.linger)
            self.withdraw(self._claim_of(task), "normal", edit)

    def give_up(self, task: Task) -> None:
        self.withdraw(self._claim_of(task), "normal", partial(edits.leave, None))

    def command(self, task: Task, command: TaskCommand, due: float) -> None:
        self._connection.check_room()
        claim = self._claim_of(task)
        if command == "stop":
            self.withdraw(claim, "normal", edits.stop)
            return
        if command == "trigger":
            edit = partial(edits.trigger, self._new_ticket(), due)
        else:
            edit = partial(edits.pause, command == "pause")
        if command == "pause":  # At once, so that no run starts here while the write is under way.
            task.state.paused = True
        self._connection.post(Intent(claim.key, edit))

    def prepare_error(self, task: Task, error: BaseException) -> None:
        if (claim := self._claims.get(task)) is not None:
            claim.pack_error(error)

    def commit(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> None:
        intent = self._commit(task, kind, detail, request)
        self._connection.post(self._sparing_clients(intent) if kind == "stopped" else intent)

    def expire(self, task: Task) -> None:
        own = self._scheduler.rule_of(task).own
        stop = self._sparing_clients(self._commit(task, "stopped", NOTHING, None))

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            is_edited = stored.membership is not None and stored.membership.schedule != own
            return [] if is_edited else stop.edit(stored, context)  # Its `end` may have moved.

        self._connection.post(dataclasses.replace(stop, edit=edit))

    def _sparing_clients(self, stop: Intent) -> Intent:
        """A node makes its own waiting joins again after a stop. Nobody would make a client's."""
        joins: dict[str, StoredRequest] = {}
        membership: Membership | None = None

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            nonlocal joins, membership
            writes = stop.edit(stored, context)
            joins, membership = _joins_of_clients(stored) if writes else {}, stored.membership
            return writes

        def on_settled() -> None:
            assert stop.on_settled is not None
            stop.on_settled()
            if joins and membership is not None:
                again = partial(edits.enrol_for_client, membership.id, joins, membership.schedule)
                self._connection.post(Intent(stop.key, again))

        return dataclasses.replace(stop, edit=edit, on_settled=on_settled)

    def commit_start(
        self, task: Task, request: TaskRequest | None, then: Callable[[], object]
    ) -> None:
        intent = self._commit(task, "moved", None, request)
        claim = self._claims[task]

        def start() -> None:
            claim.end_commit()
            then()

        self._connection.post(dataclasses.replace(intent, on_settled=start))

    def _commit(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> Intent:
        claim, has_run = self._claims[task], kind == "ran" or kind == "stopped"
        error = None if has_run else detail
        runs = claim.take_runs()  # First: they must not be stored if the state cannot be.
        if error is None:
            progress = self._serializer.pack(task, claim.latest, kind)
        elif (progress := claim.latest) is not None and kind == "crashed":
            backoff_ends = self._serializer.backoff_end_of(task)
            progress = replace(progress, started=None, backoff_ends=backoff_ends, is_failing=True)
        if claim.is_untried and (has_run or kind == "crashed"):
            claim.note_tried()
        if kind == "ran" and request is None:
            note = _RAN[detail is not NOTHING]
        else:
            packed = None if error is None else claim.pack_error(error)
            emitted, ticket = has_run and detail is not NOTHING, request.ticket if request else ""
            during_run = isinstance(request, Join) and request.during_run
            note = ChangeEvent(kind, emitted, ticket, packed, during_run=during_run)
        claim.begin_commit(progress)
        edit = partial(_advance, claim, claim.tenure, progress, note)
        return Intent(claim.key, edit, claim.end_commit, error, runs)

    def rollback(self, task: Task) -> None:
        if task.owner_token is not None:
            latest = self._claims[task].latest
            self._serializer.unpack(task, latest)
            if latest is None:
                task.state.detached = False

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

    def all_elsewhere(self, here: Iterable[Task]) -> Iterator[Task]:
        keys, stored_tasks = self._keys_of(here), self._replica.mirror.of(self._serializer.name)
        others = (each for each in fairly(stored_tasks) if each.key not in keys)
        return map(self._serializer.snapshot, others)

    def is_failing(self, task: Task) -> bool:
        claim = task if isinstance(task, TaskCopy) else self._claims.get(task)
        progress = None if claim is None else self._replica.mirror.find(claim.key).progress
        return progress is not None and progress.is_failing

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
        self,
        claim: Claim,
        requests: dict[str, StoredRequest],
        declared: bool | None = None,
        own: Own | None = None,
    ) -> Intent:
        packed_id = self._serializer.codec.pack(claim.task.id)

        def edit(stored: StoredTask, context: edits.EditContext) -> list[Write]:
            # If the task has ended, its joins were carried over or called off.
            if claim.task.end_reason is not None:
                return []
            # With no membership, the task was forgotten while this node was away.
            schedule = own or (None if stored.membership else claim.task.state.own_schedule)
            return edits.enrol(packed_id, requests, declared, stored, context, schedule)

        return Intent(claim.key, edit, partial(self._follower.bind, claim, requests))

    def withdraw(self, claim: Claim, reason: Any, edit: Any) -> None:
        """End the task here at once. Listeners hear of it only if the log says that it is over."""
        # Posted first: once the task has ended, a new one may post its join.
        self._connection.post(Intent(claim.key, edit, partial(self._follower.on_withdrawn, claim)))
        self._scheduler.joins.end(claim.task, reason, goes_on_elsewhere=True)

    def _claim_of(self, task: Task) -> Claim:
        if isinstance(task, TaskCopy):
            return Claim(task, task.key)
        if task not in self._claims:
            self._claims[task] = Claim(task, self._serializer.key_of(task.id))
        return self._claims[task]

    def _keys_of(self, tasks: Iterable[Task]) -> set[str]:
        return {claim.key for task in fairly(tasks) if (claim := self._claims.get(task))}

    def _new_ticket(self) -> str:
        return f"{self._ticket_stem}.{next(self._tickets)}"


def _joins_of_clients(stored: StoredTask) -> dict[str, StoredRequest]:
    requests = stored.requests.items()
    return {t: each for t, each in requests if t.startswith(FROM_CLIENT) and each.due is None}


def _advance(
    claim: Claim,
    tenure: object,
    progress: Progress | None,
    note: ChangeEvent,
    stored: StoredTask,
    context: edits.EditContext,
) -> list[Write]:
    if tenure is not claim.tenure:
        return []
    return edits.advance(claim.session, progress, note, stored, context)
