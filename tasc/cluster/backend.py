"""The outward half of a shared scheduler: what its tasks ask for becomes intents."""

import itertools
import operator
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from tasc import names, options
from tasc.cluster import edits
from tasc.cluster.claim import Claim, TaskCopy
from tasc.cluster.connection import LEAVE, StoreConnection
from tasc.cluster.follower import Follower
from tasc.cluster.outbox import Commit, Intent
from tasc.cluster.post import StoredPost
from tasc.cluster.records import Event, Row, StoredRequest
from tasc.cluster.serializer import TaskSerializer
from tasc.cluster.store import TaskStore, halted_error
from tasc.cluster.tables import TaskTables, new_token
from tasc.errors import InvalidSetting, StoreError, TascError
from tasc.execution.call import fairly
from tasc.options import Rate
from tasc.schedules import Own, changed, checked
from tasc.store.connections import TIMEOUT
from tasc.subscriptions import Receiver
from tasc.tasks.backend import (
    NOT_IN_ONE_COMMIT,
    CommitKind,
    Starter,
    Steering,
    TaskBackend,
    TaskCommand,
)
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.mail import Letter, Sending
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import FREQUENT_SECONDS, Run, RunRecord
from tasc.tasks.task import Join, Task, TaskRequest
from tasc.values.codec import to_text

MAX_NODES = 100
MAX_UNREADABLE = 100


class StoreBackend(TaskBackend):
    def __init__(self, connection: StoreConnection, tasks: TaskStore, scheduler: Scheduler) -> None:
        self.connection, self.scheduler = connection, scheduler
        self.serializer, self.home = TaskSerializer(scheduler), tasks.topic
        self.claims: dict[Task, Claim] = {}
        self._tasks, self._kept_runs = tasks, scheduler.settings.kept_runs
        self._mail = StoredPost(tasks)
        self._follower = Follower(self)
        self._commands: dict[Hashable, threading.Event] = {}
        """By task id, what is set once the last of them is stored."""
        self._ticket_stem, self._tickets = new_token(), itertools.count()

    # The scheduler's life

    def open(self) -> None:
        self._tasks.learn(self.scheduler.spec)
        with self.connection.lock:
            self.connection.followers[self.serializer.name] = self._follower

    def resume_stored(self) -> None:
        self.connection.post(self._follower.loader.start)

    def close(self, deadline: float) -> None:
        flushed = threading.Event()
        self.connection.post(partial(self._follower.detach, flushed.set))
        while not flushed.wait(0.02):
            if self.connection.problem is not None or time.monotonic() >= deadline:
                return

    # Joining and leaving

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str:
            self.serializer.key_of(task_id)

    def join(self, task: Task, join: Join) -> None:
        request = StoredRequest(self.serializer.pack_args(join.args), join.detached)
        self.connection.check_room()
        claim, ticket = self.claim_of(task), self._new_ticket()
        claim.joins[ticket] = join
        declared = task.id in self.scheduler.declared if join.detached else None
        self._post(task, self.enrolment(claim, {ticket: request}, declared, join.schedule))

    def enrolment(
        self,
        claim: Claim,
        requests: dict[str, StoredRequest],
        declared: bool | None = None,
        own: Own | None = None,
    ) -> Intent:
        def edit(row: Row, context: edits.Context) -> None:
            # If the task has ended, its joins were carried over or called off.
            if claim.task.end_reason is not None:
                return
            if claim.is_cut_off:
                edits.regain(claim.tenure, row, context)
            # Without a request it only returns, and must not revive what has ended meanwhile.
            if requests or row.status not in ("evicted", "expired"):
                schedule = own or (None if row.exists else claim.task.state.own_schedule)
                edits.join(claim.packed_id, requests, declared, schedule, row, context)
                if declared is not None:
                    has_one = claim.task.id in self.scheduler.declared_schedules
                    edits.note_declared_schedule(has_one, row)
                edits.hold(row, context)

        return Intent(claim.key, edit, partial(self._follower.bind, claim, requests))

    def leave(self, task: Task) -> None:
        if not task.state.detached:
            edit = partial(edits.leave, self.scheduler.settings.linger)
            self.withdraw(self.claim_of(task), "normal", edit)

    def give_up(self, task: Task) -> None:
        self.withdraw(self.claim_of(task), "normal", LEAVE)

    def withdraw(self, claim: Claim, reason: Any, edit: edits.Edit, row: Row | None = None) -> None:
        """End the task here at once. Listeners hear of it only if the store says it is over."""
        self._follower.leaving[claim.key] = claim
        # Posted first: once the task has ended, a new one may post its join.
        self._post(
            claim.task,
            Intent(claim.key, edit, partial(self._follower.on_withdrawn, claim), None, row),
        )
        self.scheduler.joins.end(claim.task, reason, goes_on_elsewhere=True)

    def forget(self, task: Task) -> None:
        self.claims.pop(task, None)

    # Commands

    def command(self, task: Task, command: TaskCommand, due: float) -> None:
        self.connection.check_room()
        claim = self.claim_of(task)
        is_expired = isinstance(task, TaskCopy) and task.status == "expired"
        if is_expired and command in ("pause", "trigger"):
            raise halted_error(claim.key, "expired")
        if command == "stop" and not isinstance(task, TaskCopy):
            self.withdraw(claim, "normal", edits.stop)
        elif command == "trigger":
            self.connection.post(Intent(claim.key, partial(edits.trigger, self._new_ticket(), due)))
        else:
            task.state.paused |= command == "pause"  # So that no run starts during the write.
            self._post(task, Intent(claim.key, edits.COMMANDS[command]))

    def reschedule(self, task: Task, changes: Own) -> None:
        checked(changed(task.state.own_schedule, changes))
        self.connection.check_room()

        def edit(row: Row, context: edits.Context) -> None:
            try:
                edits.reschedule(changes, row, context)
            except InvalidSetting as error:  # With an edit that the caller had not seen yet.
                self.scheduler.stats.failed("reschedule_refused", task.stats, "init", error)

        self.connection.post(Intent(self.claim_of(task).key, edit))

    def _post(self, task: Task, intent: Intent) -> None:
        if self.scheduler.spec.takes_mail:
            self._commands[task.id] = stored = threading.Event()
            intent.on_settled = partial(self._note_stored, task.id, stored, intent.on_settled)
        self.connection.post(intent)

    def _note_stored(
        self, task_id: Hashable, stored: threading.Event, then: Callable[[], object] | None
    ) -> None:
        if then is not None:
            then()
        stored.set()
        last = self._commands.pop(task_id, stored)
        if last is not stored:
            self._commands.setdefault(task_id, last)

    def await_commands(self, task_id: Hashable) -> None:
        stored = self._commands.get(task_id)
        if stored is not None and not stored.wait(TIMEOUT):
            problem = self.connection.problem or "it is behind"
            raise StoreError(
                f"the message was not sent, since the store {self.connection.url} has yet to take "
                f"an earlier call for this task ({problem}); try again"
            )

    def confirm(self, task: Task, patience: float) -> None:
        stored = threading.Event()
        self.connection.post(Intent(self._key_of(task), edits.nothing, stored.set))
        if not stored.wait(patience):
            problem = self.connection.problem or "it is behind"
            raise StoreError(
                f"the store {self.connection.url} has yet to take it ({problem}); this node keeps "
                "trying while it runs, so look before you ask again"
            )

    def steering(self, task: Task) -> Steering:
        if self.connection.problem is not None:
            return super().steering(task)
        [row], _ = self._tasks.rows([self._key_of(task)])
        return row.steering if row.exists else super().steering(task)

    def _key_of(self, task: Task) -> str:
        return task.key if isinstance(task, TaskCopy) else self.serializer.key_of(task.id)

    def keeps(self, task: Task) -> bool:
        return isinstance(task, TaskCopy) and task.status == "evicted"

    # Starting a run

    def may_start(self, task: Task) -> bool:
        claim = self.claims[task]
        if claim.is_cut_off:
            return False
        if claim.heir is not None:
            edit = partial(edits.hand_over, claim.heir, claim.is_wanted_here)
            claim.heir = None
            claim.begin_commit(claim.latest)
            self.connection.post(Intent(claim.key, edit, partial(self._end_handover, claim)))
            return False
        if claim.may_have_mail and self._follower.postman.holds_back(claim):
            return False
        return self.connection.holds_lease() or self.connection.await_lease(task.wake)

    def _end_handover(self, claim: Claim) -> None:
        # Not at once, or a run could start before the follower has seen who owns it now.
        self.connection.post(claim.end_commit)

    def is_cut_off(self, task: Task) -> bool:
        claim = self.claims.get(task)
        return claim is not None and claim.is_cut_off

    def notes_start(self, task: Task) -> bool:
        interval = task.state.interval
        return interval is None or interval >= FREQUENT_SECONDS or self.claims[task].is_untried

    def earlier_crashes(self, task: Task) -> int:
        claim = self.claims.get(task)
        return 0 if claim is None else claim.earlier_crashes

    def tokens(self, rate: Rate, starter: Starter) -> Callable[[], bool]:
        return _SharedTokens(self.connection, self.serializer.name, rate, starter).admit

    # Commits

    def record(self, task: Task, run: RunRecord) -> None:
        claim = self.claims[task]
        if run.error is not None:
            claim.failures += 1
        if self._kept_runs:
            claim.runs += (self.serializer.pack_run(claim, run, self._kept_runs),)

    def prepare_error(self, task: Task, error: BaseException) -> None:
        if (claim := self.claims.get(task)) is not None:
            claim.pack_error(error)

    def commit(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> None:
        commit, edit = self._begin_commit(task, kind, detail, request), None
        if kind == "stopped" or kind == "evicted":
            edit = partial(edits.end, commit.tenure, commit.progress, commit.event)
        self.connection.post(Intent(commit.claim.key, edit, commit.claim.end_commit, commit))

    def commit_letter(self, task: Task, kind: CommitKind, detail: Any, letter: Letter) -> None:
        claim, edit = self.claims[task], None
        commit = self._make_commit(task, kind, detail, None, letter)
        if kind == "ran":
            claim.begin_unawaited_commit(commit.progress)
            self.connection.post(Intent(claim.key, None, claim.end_unawaited_commit, commit))
            return
        if kind == "stopped":
            edit = partial(edits.end, commit.tenure, commit.progress, commit.event)
        if letter.outcome == "dead" and letter.error is not None:
            self.scheduler.stats.buried(task.id, letter.error)
        claim.is_crash_excused = kind == "moved"
        claim.begin_commit(commit.progress)
        self.connection.post(Intent(claim.key, edit, claim.end_commit, commit))

    def addressed(self, scheduler: object, sending: Sending) -> object:
        try:
            target = self.scheduler.find_other(scheduler)
        except TascError:  # Another program may run it.
            name = options.read_one("scheduler", names.of_scheduler(scheduler), options.text)
            return self._mail.new_mail(name, sending)
        if target.is_local:
            raise InvalidSetting("scheduler", target.name, NOT_IN_ONE_COMMIT)
        return self._mail.new_mail(target.name, sending)

    def send(self, task: Task, messages: list[Any]) -> None:
        self.claims[task].sent = messages

    def commit_start(
        self, task: Task, request: TaskRequest | Letter | None, then: Callable[[], object]
    ) -> None:
        if isinstance(request, Letter):
            commit = self._make_commit(task, "moved", None, None, request)
            commit.claim.begin_commit(commit.progress)
        else:
            commit = self._begin_commit(task, "moved", None, request)

        def start() -> None:
            commit.claim.end_commit()
            then()

        self.connection.post(Intent(commit.claim.key, None, start, commit))

    def expire(self, task: Task) -> None:
        commit = self._begin_commit(task, "stopped", NOTHING, None)
        commit.has_returned = False
        own, plan = self.scheduler.rule_of(task).own, self._follower.loader.plan
        edit = partial(edits.expire, commit.tenure, commit.progress, commit.event, own, plan)
        self.connection.post(Intent(commit.claim.key, edit, commit.claim.end_commit, commit))

    def _begin_commit(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> Commit:
        commit = self._make_commit(task, kind, detail, request)
        commit.claim.begin_commit(commit.progress)
        return commit

    def _make_commit(
        self,
        task: Task,
        kind: CommitKind,
        detail: Any,
        request: TaskRequest | None,
        letter: Letter | None = None,
    ) -> Commit:
        claim, has_run = self.claims[task], kind == "ran" or kind == "stopped"
        # First: they must not be stored if the state cannot be.
        runs, sent, claim.runs, claim.sent = claim.runs, claim.sent, (), ()
        failures, claim.failures = claim.failures, 0
        error, progress = None if has_run else detail, claim.latest
        if error is None:
            progress = self.serializer.pack(task, progress, kind)
        elif progress is not None and kind != "joined":
            streak = progress.streak + (progress.retry is None and not claim.is_crash_excused)
            if claim.earlier_crashes:  # Its supervisor has counted only those since it was loaded.
                delay = self.scheduler.settings.restart_backoff().delay(streak)
                task.backoff_ends = max(task.backoff_ends, self.scheduler.now() + delay)
            progress = replace(
                progress,
                started=None,
                backoff_ends=self.serializer.backoff_end_of(task),
                is_failing=True,
                streak=streak,
            )
            claim.is_crash_excused = False
        if has_run or kind == "crashed":
            claim.is_untried = False
        event = Event(claim.key, claim.packed_id, kind)
        if has_run and detail is not NOTHING and progress is not None:
            event.emitted, event.message = True, progress.message
            event.epoch, event.seq = progress.epoch, progress.seq
        if error is not None:
            event.error = claim.pack_error(error)
        if request is not None:
            event.ticket = request.ticket
            event.during_run = isinstance(request, Join) and request.during_run
        if kind == "evicted" and progress is not None:
            event.progress = to_text(progress)  # Every node lists it, with its state.
        change = None if letter is None else self.serializer.pack_letter(claim, letter)
        return Commit(
            claim, claim.tenure, progress, event, error, runs, sent, change, failures, has_run
        )

    def rollback(self, task: Task) -> None:
        if task.owner_token is not None:
            latest = self.claims[task].latest
            self.serializer.unpack(task, latest)
            if latest is None:
                task.state.detached = False

    # Looking at a task. Its own record may be ahead of what is committed.

    def last_message(self, task: Task) -> tuple[int, Any]:
        progress = self.claim_of(task).committed
        return (progress.seq, self.serializer.message_of(progress)) if progress else (0, NOTHING)

    def replay(self, task: Task, listener: Receiver) -> None:
        # The row may be ahead of this node's events. The listener then skips those up to it.
        copy = task if isinstance(task, TaskCopy) else self.elsewhere(task.id)
        if copy is not None and copy.end_reason is None:
            with self.connection.lock:
                listener.replay(copy.id, copy.state.epoch, copy.state.seq, copy.state.message)

    def is_failing(self, task: Task) -> bool:
        if isinstance(task, TaskCopy):
            return task.is_failing
        claim = self.claims.get(task)
        return claim is not None and claim.committed is not None and claim.committed.is_failing

    def priority_list(self, task: Task) -> tuple[str, ...]:
        if isinstance(task, TaskCopy):
            return task.nodes
        claim = self.claims.get(task)
        if claim is None or claim.roster is None or self.connection.session is None:
            return ()
        return self.connection.peers.names_of(claim.roster.sessions)

    def status_when_not_owned(self, task: Task) -> str:
        if isinstance(task, TaskCopy):
            return task.status
        return "starting" if task.state.due is None else "standby"

    # These read the store, and may raise `StoreError`.

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        return self._tasks.history(self.scheduler.name, task_id, limit, failed)

    def elsewhere(self, task_id: Hashable) -> TaskCopy | None:
        [row], peers = self._tasks.rows([self.serializer.key_of(task_id)])
        return self.serializer.copy_of(row, peers) if row.exists else None

    def all_elsewhere(self, here: Iterable[Task], status: str | None = None) -> Iterator[Task]:
        keys = {claim.key for claim in self._claims_of(here)}
        for row, peers in self._tasks.each_row(self.scheduler.name, status):
            if row.key not in keys and (status or row.status != "expired"):
                yield self.serializer.copy_of(row, peers)

    def check_store(self) -> None:
        if (problem := self.connection.problem) is not None:
            raise StoreError(f"the store {self.connection.url} fails: {problem}")

    def some_elsewhere(self, here: Iterable[Task], most: int) -> list[Task]:
        self.check_store()
        loaded = {claim.key for claim in self._claims_of(here)}
        keys = self._tasks.troubled_first(self.scheduler.name, most, loaded)
        return list(self._copies(keys))

    def count_elsewhere(self, here: Iterable[Task]) -> Counter[str]:
        self.check_store()
        counts = Counter(self._tasks.counts(self.scheduler.name))
        active = "remote" if "remote" in counts else "dormant"
        for task in fairly(here, 3000):
            claim = self.claims.get(task)
            # With no claim it was evicted, or has been unloaded since the caller counted it.
            is_stored = not task.is_evicted if claim is None else claim.roster is not None
            counts["paused" if task.state.paused else active] -= is_stored
        return +counts

    def elsewhere_among(self, task_ids: Iterable[Hashable]) -> Iterator[Task]:
        return self._copies(map(self.serializer.key_of, task_ids))

    def elsewhere_like(self, text: str) -> Iterator[Task]:
        return self._copies(self._tasks.keys_like(self.scheduler.name, text))

    def _copies(self, keys: Iterable[str]) -> Iterator[Task]:
        self.check_store()
        return itertools.starmap(self.serializer.copy_of, fairly(self._tasks.rows_of(keys)))

    def _claims_of(self, tasks: Iterable[Task]) -> Iterator[Claim]:
        return filter(None, map(self.claims.get, fairly(tasks, 3000)))

    def unreadable(self) -> list[Task]:
        if self.connection.problem is not None:
            return []
        return list(itertools.islice(self.all_elsewhere((), "unreadable"), MAX_UNREADABLE))

    def may_have_stored_tasks(self) -> bool:
        return self.connection.problem is not None or self._tasks.has_tasks(self.scheduler.name)

    def claim_of(self, task: Task) -> Claim:
        if isinstance(task, TaskCopy):
            return Claim(task, task.key, None)
        claim = self.claims.get(task)
        if claim is None:
            key, packed_id = self.serializer.key_of(task.id), self.serializer.codec.pack(task.id)
            claim = self.claims[task] = Claim(task, key, packed_id)
        return claim

    def _new_ticket(self) -> str:
        return f"{self._ticket_stem}.{next(self._tickets)}"


class _SharedTokens:
    """A scheduler's rate over all nodes. A node books a stretch of it, and waits for that to begin.

    The starter's lock is held in `admit`. Only one booking is under way at a time.
    """

    def __init__(
        self, connection: StoreConnection, name: str, rate: Rate, starter: Starter
    ) -> None:
        self._connection, self._name, self._rate, self._starter = connection, name, rate, starter
        self._tokens, self._is_booking = 0, False

    def admit(self) -> bool:
        if self._tokens:
            self._tokens -= 1
            return True
        if not self._is_booking:
            self._is_booking = True
            self._connection.ask(self._book)
        return False

    def _book(self, tables: TaskTables) -> None:
        rate = self._rate
        count = max(min(len(self._starter), rate.burst), 1)
        horizon = MAX_NODES * rate.burst / rate.per_second
        wait = tables.book(self._name, count / rate.per_second, horizon)

        def grant() -> None:
            self._tokens = count
            self._is_booking = False  # Last, or `admit` could book again with tokens on the way.
            self._starter.start_some()

        if wait > 1e-6:
            self._connection.system.timers.after(wait, operator.call, grant)
        else:
            grant()
