"""A scheduler's plain records: its tasks and who receives from them. It outlasts its actors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any, Protocol, TypeVar

from supervisors.lowlevel import Reason, guarded, run_or_repair, run_shielded, safe_repr
from tasc.errors import (
    AlreadyScheduled,
    InvalidSetting,
    TascError,
    UnknownScheduler,
    UnknownTask,
    suggest,
)
from tasc.execution.bottlenecks import LateRuns
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.execution.processes import Processes
from tasc.log import log
from tasc.schedules.own import Own
from tasc.schedules.rules import Rules
from tasc.settings import options
from tasc.subscriptions.events import Stopped, TaskFailed
from tasc.subscriptions.receiver import Receiver
from tasc.subscriptions.subscription import ALL
from tasc.tasks import outcomes
from tasc.tasks.backend import CommitKind, MemoryBackend, TaskBackend, TaskCommand
from tasc.tasks.env import HeldIds, TaskEnv
from tasc.tasks.history import FREQUENT_SECONDS, Run
from tasc.tasks.instance import Pooled
from tasc.tasks.results import NOTHING
from tasc.tasks.settings import SchedulerSpec
from tasc.tasks.starter import Starter
from tasc.tasks.state import TaskState
from tasc.tasks.stats import KEPT_FAILURES, SchedulerStats
from tasc.tasks.subscribers import Listeners
from tasc.tasks.task import Join, Task, TaskRequest

T = TypeVar("T")

MAX_ID = 1000
NO_TASK = 'nothing runs until it has a task; call schedule, or in a file add tasks = [{ id = "a" }]'
_LOGGED_AS = {"pause": "task_paused", "resume": "task_resumed", "trigger": "task_triggered"}


class ActorSupervisor(Protocol):
    """The supervisor of the scheduler's task actors."""

    cell: Any

    def ensure_actor(self, task: Task) -> None: ...


class Scheduler:
    def __init__(
        self,
        spec: SchedulerSpec,
        execution: ExecutionEnv,
        new_backend: Callable[[Scheduler], TaskBackend],
        declared: Container[Hashable] = (),
    ) -> None:
        self.name, self.behaviour, self.settings = spec.name, spec.behaviour, spec.settings
        self.execution = execution
        self.declared = declared
        """The ids that a config file lists."""
        self.tasks: dict[Hashable, Task] = {}
        self.evicted: dict[Hashable, Task] = {}
        self.listeners = Listeners()
        self.supervisor: ActorSupervisor | None = None
        self.is_closed = False
        self.executor = Executor(execution, spec.max_concurrency)
        self.processes, factory = None, spec.factory
        if spec.settings.isolation == "process_pool":
            self.processes = Processes(spec.settings.max_calls)
            factory = functools.partial(Pooled, self.processes, spec.factory)
        self.stats = SchedulerStats(self.name, execution.system, self._on_late_run)
        self._late_runs = LateRuns(self.name, spec.max_concurrency, spec.settings.uses_processes)
        self.rules = Rules(spec.settings.terms, execution.system.clock)
        self.backend = new_backend(self)
        starter, rate = Starter(self.executor, spec.max_concurrency), spec.settings.rate
        if rate is not None:
            starter.limit_by(self.backend.tokens(rate, starter))
        is_local = isinstance(self.backend, MemoryBackend)
        self.env = TaskEnv(
            has_plain_delay=not self.rules.default.schedule.can_miss and not spec.settings.jitter,
            is_local=is_local,
            may_hold_runs=rate is not None or not is_local,
            now=execution.system.clock.monotonic,
            timers=execution.system.timers,
            spec=spec,
            settings=spec.settings,
            trivial_factory=factory if spec.has_trivial_factory else None,
            system=execution.system,
            executor=self.executor,
            backend=self.backend,
            stats=self.stats,
            wall_time=execution.system.clock.time,
            rules=self.rules,
            starter=starter,
            recorded_from={None: FREQUENT_SECONDS, 0: math.inf}.get(spec.settings.history, 0.0),
            held_ids=HeldIds(self._wake_task),
            wake_task=self._wake_task,
        )
        self._starts_without_user_code = spec.starts_without_user_code
        self._epochs = itertools.count(int.from_bytes(os.urandom(7)))
        self._joined_during_run: set[Task] = set()
        self._evicting = guarded(threading.Lock())  # Tasks that are evicted together trim one list.
        self._has_had_a_task = False
        execution.system.timers.watch_steps_back(self._on_clock_step)

    def warn_if_never_used(self) -> None:
        """At most once."""
        has_had_one, self._has_had_a_task = self._has_had_a_task, True
        if not has_had_one and not self.declared and not any(self.backend.all_elsewhere(())):
            log.warning("scheduler_is_empty", scheduler=self.name, remedy=NO_TASK)

    def _on_late_run(self, late: float, took: float) -> None:
        """The run still has its slot."""
        starter = self.env.starter
        is_full = not self.executor.slots.free or len(starter.admitted) >= self._late_runs.limit
        if is_full and (self.executor.backlog or len(starter)):
            self._late_runs.note(self.env.now(), late, took)

    def declare(self, ids: Container[Hashable]) -> None:
        self.declared = ids

    @functools.cached_property
    def schedule_in_words(self) -> str:
        return self.settings.terms.in_words()

    def close(self) -> None:
        """Refuse new tasks and runs."""
        self.is_closed = True
        self.executor.start_draining()
        self.execution.system.timers.unwatch_steps_back(self._on_clock_step)

    # Actors

    def set_supervisor(self, supervisor: ActorSupervisor) -> None:
        self.supervisor = supervisor

    def ensure_actor(self, task: Task) -> None:
        if (supervisor := self.supervisor) is not None:
            supervisor.ensure_actor(task)

    def _wake_task(self, task_id: Hashable) -> None:
        task = self.tasks.get(task_id)
        if task is not None and (actor := task.actor) is not None:
            actor.wake()

    def _on_clock_step(self) -> None:
        def wake_all() -> None:
            for task_id in list(self.tasks):
                self._wake_task(task_id)

        self.execution.system.workers.submit(wake_all)

    # Finding tasks

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str or len(task_id) > MAX_ID:
            check_task_id(task_id)
            self.backend.check_id(task_id)

    def new_state(self) -> TaskState:
        self._has_had_a_task = True
        return TaskState(next(self._epochs), self.settings.interval)

    def find(self, task_id: Hashable) -> Task:
        self.check_id(task_id)
        task = self.tasks.get(task_id) or self.backend.elsewhere(task_id)
        # The table is read again, since an evicted task may have been scheduled anew meanwhile.
        if (task := task or self.evicted.get(task_id) or self.tasks.get(task_id)) is None:
            known = [id for id in itertools.islice(list(self.tasks), 1000) if isinstance(id, str)]
            remedy = suggest(task_id, known, "tasks") if known else "schedule it first"
            raise UnknownTask(f"scheduler {self.name!r} has no task {safe_repr(task_id)}; {remedy}")
        return task

    def listed(self) -> list[Task]:
        return list(self.each_listed())

    def each_listed(self) -> Iterator[Task]:
        """The live tasks, those of other nodes, and the last evicted ones."""
        # One copy for the whole walk, or a task that is resumed meanwhile would be in no part.
        # The evicted are read on both sides of it, since a task may move either way in between.
        evicted, live = self.evicted.copy(), self.tasks.copy()
        evicted |= self.evicted.copy()
        yield from live.values()
        for task in self.backend.all_elsewhere(live.values()):
            evicted.pop(task.id, None)
            if task.id not in live:  # One that is just being made or ended has no stored key.
                yield task
        yield from (task for id, task in evicted.items() if id not in live)

    def with_task(self, task_id: Hashable, function: Callable[..., T], *args: Any) -> T:
        """Call `function(task, *args)` under the lock of the live task, made if need be."""
        while True:
            task = self.tasks.get(task_id) or Task(self, task_id, self.new_state())
            with task.lock:  # Before a new one is entered, or a reader could find it still empty.
                if task.end_reason is None and self.tasks.setdefault(task_id, task) is task:
                    return function(task, *args)

    def _if_live(self, task_id: Hashable, function: Callable[[Task], T]) -> T | None:
        """Like `with_task`, but it makes none."""
        while (task := self.tasks.get(task_id)) is not None:
            with task.lock:
                if task.end_reason is None:  # Else its joins may have gone to a successor.
                    return function(task)
        return None

    def forget_evicted(self, task_id: Hashable) -> None:
        self.evicted.pop(task_id, None)

    # What users ask for

    def schedule(
        self, receiver: Receiver, args: Any, detached: bool, own: Own | None = None
    ) -> Receiver:
        """Returns the earlier subscription instead, if a restarted actor asks again."""
        call_off = functools.partial(self._call_off, receiver)
        join = Join(args, detached, receiver, "", False, own)
        return run_or_repair(call_off, self._schedule, receiver, join)

    def revive(self, evicted: Task, receiver: Receiver) -> None:
        """Schedule an evicted task anew, detached, with the state that it had."""

        def join_with_its_state(task: Task) -> None:
            if task.state.due is None:
                task.state.inherit(evicted.state)
            own = evicted.state.own_schedule
            self._join(task, receiver, Join(evicted.state.args, True, receiver, schedule=own))

        call_off = functools.partial(self._call_off, receiver)
        run_or_repair(call_off, self.with_task, evicted.id, join_with_its_state)

    def subscribe(self, listener: Receiver) -> Receiver:
        task_id, past = listener.task_id, []
        if listener.delivery.replay:
            with contextlib.suppress(UnknownTask):
                past = self.listed() if task_id is ALL else [self.find(task_id)]
            listener.expect_replays(task.id for task in past)
        listener.admit()
        earlier = self.listeners.add(listener)
        if earlier is not listener:
            return _second_time(listener, earlier)
        if self.is_closed:  # Read after adding, or a stop could miss the listener.
            self.unsubscribe(listener)
            self._check_open()
        for task in past:
            self.backend.replay(task, listener)
        listener.expect_replays(None)
        listener.follow_subscriber()
        return listener

    def unsubscribe(self, receiver: Receiver) -> None:
        while (task := receiver.task) is not None:
            with task.lock:
                if task is receiver.task:  # Else its join was carried over to a new task.
                    if receiver.join is None or not receiver.join.detached:
                        self._release(task, receiver, "normal")
                    elif receiver.end_reason is None:
                        # A detached join must last until `init` runs. Change its key, so that
                        # the same actor can subscribe again.
                        receiver.end("normal")
                        task.subscribers.remove(receiver)
                        receiver.forget_subscriber()
                        task.subscribers.add(receiver)
                    return
        self.listeners.remove(receiver)
        receiver.end("normal")

    def subscription_of(self, task_id: Hashable, key: object) -> Receiver | None:
        if task_id is not ALL:
            self.check_id(task_id)
        held = self._if_live(task_id, lambda task: task.subscribers.get(key))
        return held or self.listeners.get(task_id, key)

    def await_end(self, receiver: Receiver) -> None:
        """Have a detached subscription, which its task has forgotten, told of the task's end."""
        with (task := receiver.task).lock:
            if task.end_reason is not None:
                receiver.end(task.end_reason)
            elif receiver.end_reason is None:
                task.subscribers.add(receiver)

    def count_lost(self, task_id: Hashable, count: int) -> None:
        self.stats.dropped(task_id, count)

    def command(self, task_id: Hashable, command: TaskCommand, due: float | None = None) -> None:
        due = self.execution.system.clock.time() if due is None else due
        if command == "trigger":  # It is one append and a wake-up, and may be called often.
            wake = functools.partial(self._if_live, task_id, Task.wake)
            run_or_repair(wake, self._command, task_id, command, due)
        else:
            run_shielded(self._command, task_id, command, due)

    def reschedule(self, task_id: Hashable, changes: Own) -> None:
        task = self.find(task_id)
        with task.lock:
            self._check_live(task)
            self.backend.reschedule(task, changes)

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        if task_id is not ALL:
            self.check_id(task_id)
        return self.backend.history(task_id, limit, failed)

    def _check_live(self, task: Task) -> None:
        if task.end_reason is not None:
            name = f"task {safe_repr(task.id)} of scheduler {self.name!r}"
            status = "evicted" if task.is_evicted else "stopped"
            raise UnknownTask(f"{name} is {status}; schedule it anew")

    def _command(self, task_id: Hashable, command: TaskCommand, due: float) -> None:
        task = self.find(task_id)
        with task.lock:
            if command != "stop":
                self._check_live(task)
                self.stats.note(_LOGGED_AS[command], task_id)
            if task.end_reason is None:
                self.backend.command(task, command, due)
            else:
                self.forget_evicted(task_id)

    def _schedule(self, receiver: Receiver, join: Join) -> Receiver:
        accepted = self.with_task(receiver.task_id, self._join, receiver, join)
        if accepted is receiver:
            receiver.follow_subscriber()
        return accepted

    def _join(self, task: Task, receiver: Receiver, join: Join) -> Receiver:
        earlier = task.subscribers.add(receiver)
        if earlier is not receiver:
            return _second_time(receiver, earlier)
        receiver.attach(task, join)
        self._check_open()  # After the task is in the table, or a stop could miss it.
        self.backend.join(task, join)
        if self.evicted:  # Under the lock, or this could hide an eviction of the new task.
            self.forget_evicted(task.id)
        # With nothing to wait for, the task has its due time when `schedule` returns.
        is_first = task.state.due is None and task.requests == [join]
        if is_first and self._starts_without_user_code and task.id not in self.env.held_ids.holders:
            result = outcomes.builtin_result(self.behaviour.init, task, join, False)
            if result is not None:
                outcomes.joined(self.env, task, join, result)
        return receiver

    def _call_off(self, receiver: Receiver) -> None:
        """Clean up after a `schedule` that raised or was interrupted, however far it had come."""

        def clean_up(task: Task) -> None:
            if task.subscribers.get(receiver.key) is receiver:
                self._release(task, receiver, "normal")
            elif not task.subscribers and task.state.due is None:
                self.backend.leave(task)
            task.wake()

        self._if_live(receiver.task_id, clean_up)
        receiver.end("normal")

    def _check_open(self) -> None:
        if self.is_closed:
            raise UnknownScheduler(f"scheduler {self.name!r} has stopped")

    # What the backend reports. The task's lock is held.

    def committed(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> None:
        if self._joined_during_run and (kind == "ran" or kind == "crashed"):
            self._settle_joins(task)
        if kind == "ran" or kind == "stopped":
            if detail is not NOTHING:
                id, state, audience = task.id, task.state, task.subscribers.all()
                if self.listeners.by_task:
                    audience = self.listeners.with_subscribers(id, task.subscribers, True)
                for each in audience:
                    each.deliver(id, state.seq, state.message)
            if kind == "stopped":
                self.end(task, "normal", carry_over=True)
        elif kind == "joined":
            assert isinstance(request, Join)
            self._answer(task, request, detail)
        elif kind == "crashed":
            for each in self._open_audience(task):
                each.notify(TaskFailed(self.name, task.id, "run", detail, False))
        elif kind == "evicted":
            self.end(task, detail, carry_over=True)

    def report_gap(self, task: Task, missed: int) -> None:
        for each in self._open_audience(task):
            each.note_gap(missed)

    def end(
        self, task: Task, reason: Reason, carry_over: bool = False, goes_on_elsewhere: bool = False
    ) -> None:
        """Forget the task. With `carry_over`, joins that still wait start it anew."""
        if task.end_reason is not None:
            return
        task.end(reason)
        self.backend.forget(task)
        self._joined_during_run.discard(task)
        # A successor must not run yet, or its messages could overtake the notices below.
        self.env.held_ids.hold(task.id, task)
        notice: TaskFailed | Stopped = Stopped(self.name, task.id)
        if isinstance(reason, BaseException):
            notice = TaskFailed(self.name, task.id, "run", reason, True)
            if not goes_on_elsewhere:
                self._list_as_evicted(task, reason)
        elif reason == "normal" and task.state.due is not None and not goes_on_elsewhere:
            self.stats.note("task_stopped", task.id)
        if self.tasks.get(task.id) is task:
            self._remove_from_table(task, carry_over)
        still_listening = self.listeners.of(task.id) if goes_on_elsewhere else ()
        for each in self.listeners.with_subscribers(task.id, task.subscribers):
            if each.end_reason is None and each.key not in still_listening:
                each.notify(notice)
                # A reader that listens to this one task would otherwise wait for ever.
                if each.task is None and each.key is each and each.task_id is not ALL:
                    self.listeners.remove(each)
                    each.end(reason)
        for each in task.subscribers.all():
            each.end(reason)
        task.subscribers.clear()
        if (actor := task.actor) is not None:
            actor.release(reason)  # Here, since an actor that is killed now would never do it.
            actor.wake()
        elif reason != "shutdown":
            task.wake()
        self.env.held_ids.release(task.id, task)

    def _open_audience(self, task: Task) -> list[Receiver]:
        audience = self.listeners.with_subscribers(task.id, task.subscribers)
        return [each for each in audience if each.is_open]

    def _answer(self, task: Task, join: Join, error: BaseException | None) -> None:
        joiner = join.receiver if join.receiver and join.receiver.task is task else None
        if error is not None:
            failure = TaskFailed(self.name, task.id, "init", error, False)
            for key, listener in self.listeners.of(task.id).items():
                if joiner is None or key != joiner.key:
                    listener.notify(failure)
            if joiner is not None:
                if joiner.end_reason is None:
                    joiner.notify(failure)
                self._release(task, joiner, error)
        elif joiner is not None:
            if joiner.delivery.replay and not joiner.only_starts_the_task:
                seq, message = self.backend.last_message(task)
                if message is not NOTHING:
                    joiner.open()  # Before `admit`, whose waiters may expect the message at once.
                    joiner.deliver(task.id, seq, message)
            if join.during_run:
                self._joined_during_run.add(task)
            self._admit(task, joiner, keeps_join=join.during_run)

    def _admit(self, task: Task, joiner: Receiver, keeps_join: bool = False) -> None:
        if joiner.only_starts_the_task and not keeps_join:
            task.subscribers.remove(joiner)
        joiner.admit(keeps_join)

    def _settle_joins(self, task: Task) -> None:
        """The task has outlasted the run that these joins came in."""
        if task in self._joined_during_run:
            self._joined_during_run.discard(task)
            for each in task.subscribers.all():
                if each.join is not None and each.join.during_run:
                    self._admit(task, each)

    def _release(self, task: Task, receiver: Receiver, reason: Reason) -> None:
        receiver.withdraw()
        if task.subscribers.remove(receiver) and not task.subscribers and task.end_reason is None:
            self.backend.leave(task)
        receiver.end(reason)

    def _remove_from_table(self, task: Task, carry_over: bool) -> None:
        waiting = [each for each in task.subscribers.all() if each.join and carry_over]
        if not waiting:
            del self.tasks[task.id]
            return
        # Replaced in one step, or an `unschedule` in between would find nothing to close.
        with (successor := Task(self, task.id, self.new_state())).lock:
            self.tasks[task.id] = successor
            for receiver in waiting:
                task.subscribers.remove(receiver)
                old = receiver.join
                join = Join(old.args, old.detached, receiver, schedule=old.schedule)
                try:
                    self.with_task(task.id, self._join, receiver, join)
                except TascError:  # The scheduler has closed.
                    self._call_off(receiver)

    def _list_as_evicted(self, task: Task, error: BaseException) -> None:
        task.stats.note_error(error)
        with self._evicting:
            self.evicted[task.id] = task
            for task_id in list(self.evicted)[:-KEPT_FAILURES]:
                self.forget_evicted(task_id)


def check_task_id(task_id: Hashable) -> None:
    if task_id is ALL:
        raise InvalidSetting(
            "task_id", task_id, "only subscribe() and history() take it; give an id"
        )
    if type(task_id) is str and len(task_id) > MAX_ID:
        raise InvalidSetting("task_id", task_id, f"use at most {MAX_ID} characters")
    options.read_one("task_id", task_id, options.hashable)


def _second_time(new: Receiver, earlier: Receiver) -> Receiver:
    if new.continues(earlier):
        return earlier
    raise AlreadyScheduled(f"{new.key} is on {new.subject} already; unschedule it first")
