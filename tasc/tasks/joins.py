"""A scheduler's tasks by their ids, and the joins and leaves that make and end them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from supervisors.lowlevel import Reason, guarded, run_or_repair, safe_repr
from tasc import options
from tasc.errors import (
    AlreadyScheduled,
    InvalidSetting,
    TascError,
    UnknownScheduler,
    UnknownTask,
    suggest,
)
from tasc.schedules import Own
from tasc.subscriptions import ALL, Receiver, Stopped, TaskFailed
from tasc.tasks.backend import CommitKind
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.callbacks import builtin_result, take_join
from tasc.tasks.stats import KEPT_FAILURES
from tasc.tasks.task import Join, Listeners, Task, TaskRequest, TaskState

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler


T = TypeVar("T")

MAX_ID = 1000


class TaskTable:
    """The live tasks, those of other nodes, and the last evicted.

    An entry is added, replaced or removed under the lock of its task.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.live: dict[Hashable, Task] = {}
        self.evicted: dict[Hashable, Task] = {}
        self.has_had_a_task = False
        self._scheduler = scheduler
        self._epochs = itertools.count(int.from_bytes(os.urandom(7)))
        self._evicting = guarded(threading.Lock())  # Tasks that are evicted together trim one list.

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is not str or len(task_id) > MAX_ID:
            check_task_id(task_id)
            self._scheduler.backend.check_id(task_id)

    def new_state(self) -> TaskState:
        self.has_had_a_task = True
        return TaskState(next(self._epochs), self._scheduler.settings.interval)

    def new_task(self, task_id: Hashable) -> Task:
        return Task(self._scheduler, task_id, self.new_state())

    def find(self, task_id: Hashable) -> Task:
        self.check_id(task_id)
        task = self.live.get(task_id) or self._scheduler.backend.elsewhere(task_id)
        # The table is read again, since an evicted task may have been scheduled anew meanwhile.
        task = task or self.evicted.get(task_id) or self.live.get(task_id)
        if task is None:
            known = [id for id in itertools.islice(list(self.live), 1000) if isinstance(id, str)]
            remedy = suggest(task_id, known, "tasks") if known else "schedule it first"
            problem = f"scheduler {self._scheduler.name!r} has no task {safe_repr(task_id)}"
            raise UnknownTask(f"{problem}; {remedy}")
        return task

    def listed(self) -> list[Task]:
        return list(self.each_listed())

    def each_listed(self) -> Iterator[Task]:
        """The live tasks, those of other nodes, and the last evicted ones."""
        # One copy for the whole walk, or a task that is resumed meanwhile would be in no part.
        # The evicted are read on both sides of it, since a task may move either way in between.
        evicted, live = self.evicted.copy(), self.live.copy()
        evicted |= self.evicted.copy()
        yield from live.values()
        for task in self._scheduler.backend.all_elsewhere(live.values()):
            evicted.pop(task.id, None)
            if task.id not in live:  # One that is just being made or ended has no stored key.
                yield task
        yield from (task for id, task in evicted.items() if id not in live)

    def with_task(self, task_id: Hashable, function: Callable[..., T], *args: Any) -> T:
        """Call `function(task, *args)` under the lock of the live task, made if need be."""
        while True:
            task = self.live.get(task_id) or self.new_task(task_id)
            with task.lock:  # Before a new one is entered, or a reader could find it still empty.
                if task.end_reason is None and self.live.setdefault(task_id, task) is task:
                    return function(task, *args)

    def with_found(self, task_id: Hashable, function: Callable[..., T], *args: Any) -> T:
        """Call `function(task, *args)` under the lock of the task that `find` gives.

        One that has ended is looked up again, since it may just have gone on in the store.
        """
        ended = None
        while True:
            task = self.find(task_id)
            with task.lock:
                if task.end_reason is None or task is ended or self._scheduler.backend.keeps(task):
                    return function(task, *args)
            ended = task

    def if_live(self, task_id: Hashable, function: Callable[[Task], T]) -> T | None:
        """Like `with_task`, but it makes none."""
        while (task := self.live.get(task_id)) is not None:
            with task.lock:
                if task.end_reason is None:  # Else its joins may have gone to a successor.
                    return function(task)
        return None

    def wake(self, task_id: Hashable) -> None:
        task = self.live.get(task_id)
        if task is not None and (actor := task.actor) is not None:
            actor.wake()

    def list_as_evicted(self, task: Task, error: BaseException) -> None:
        task.stats.note_error(error)
        with self._evicting:
            self.evicted[task.id] = task
            for task_id in list(self.evicted)[:-KEPT_FAILURES]:
                self.evicted.pop(task_id, None)


def check_task_id(task_id: Hashable) -> None:
    if task_id is ALL:
        raise InvalidSetting(
            "task_id", task_id, "only subscribe() and history() take it; give an id"
        )
    if type(task_id) is str and len(task_id) > MAX_ID:
        raise InvalidSetting("task_id", task_id, f"use at most {MAX_ID} characters")
    options.read_one("task_id", task_id, options.hashable)


class Joins:
    """A join starts a task and the last leave ends it, so tasks are made and ended here."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.name, self.execution = scheduler.name, scheduler.execution  # For its receivers.
        self.listeners = Listeners()
        self._scheduler, self._table = scheduler, scheduler.table
        self._starts_without_user_code = scheduler.spec.starts_without_user_code
        self._joined_during_run: set[Task] = set()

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
        run_or_repair(call_off, self._table.with_task, evicted.id, join_with_its_state)

    def subscribe(self, listener: Receiver) -> Receiver:
        if listener.delivery.replay:
            listener.newest = {}
        listener.admit()
        earlier = self.listeners.add(listener)
        if earlier is not listener:
            return _second_time(listener, earlier)
        if self._scheduler.is_closed:  # Read after adding, or a stop could miss the listener.
            self.unsubscribe(listener)
            self._check_open()
        if listener.delivery.replay:
            run_or_repair(functools.partial(self.unsubscribe, listener), self._replay, listener)
        listener.follow_subscriber()
        return listener

    def _replay(self, listener: Receiver) -> None:
        task_id = listener.task_id
        with contextlib.suppress(UnknownTask):
            for task in (
                self._table.each_listed() if task_id is ALL else [self._table.find(task_id)]
            ):
                self._scheduler.backend.replay(task, listener)
        listener.end_replay(may_be_ahead=not self._scheduler.is_local)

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
                        receiver.key = receiver
                        task.subscribers.add(receiver)
                    return
        self.listeners.remove(receiver)
        receiver.end("normal")

    def subscription_of(self, task_id: Hashable, key: object) -> Receiver | None:
        if task_id is not ALL:
            self._table.check_id(task_id)
        held = self._table.if_live(task_id, lambda task: task.subscribers.get(key))
        return held or self.listeners.get(task_id, key)

    def await_end(self, receiver: Receiver) -> None:
        """Have a detached subscription, which its task has forgotten, told of the task's end."""
        task = receiver.task
        with task.lock:
            if task.end_reason is not None:
                receiver.end(task.end_reason)
            elif receiver.end_reason is None:
                task.subscribers.add(receiver)

    def count_lost(self, task_id: Hashable, count: int) -> None:
        self._scheduler.stats.dropped(task_id, count)

    def _schedule(self, receiver: Receiver, join: Join) -> Receiver:
        accepted = self._table.with_task(receiver.task_id, self._join, receiver, join)
        if accepted is receiver:
            receiver.follow_subscriber()
        return accepted

    def _join(self, task: Task, receiver: Receiver, join: Join) -> Receiver:
        earlier = task.subscribers.add(receiver)
        if earlier is not receiver:
            return _second_time(receiver, earlier)
        receiver.task, receiver.join = task, join
        self._check_open()  # After the task is in the table, or a stop could miss it.
        self._scheduler.backend.join(task, join)
        if self._table.evicted:  # Under the lock, or this could hide an eviction of the new task.
            self._table.evicted.pop(task.id, None)
        # With nothing to wait for, the task has its due time when `schedule` returns.
        is_first = task.state.due is None and task.requests == [join]
        is_held = task.id in self._scheduler.held_ids.holders
        if is_first and self._starts_without_user_code and not is_held:
            result = builtin_result(self._scheduler.spec.behaviour.init, task, join, False)
            if result is not None:
                take_join(task, join, result)
        return receiver

    def _call_off(self, receiver: Receiver) -> None:
        """Clean up after a `schedule` that raised or was interrupted, however far it had come."""

        def clean_up(task: Task) -> None:
            if task.subscribers.get(receiver.key) is receiver:
                self._release(task, receiver, "normal")
            elif not task.subscribers and task.state.due is None:
                self._scheduler.backend.leave(task)
            task.wake()

        self._table.if_live(receiver.task_id, clean_up)
        receiver.end("normal")

    def _check_open(self) -> None:
        if self._scheduler.is_closed:
            raise UnknownScheduler(f"scheduler {self.name!r} has stopped")

    # What the backend reports. The task's lock is held.

    def committed(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> None:
        if self._joined_during_run and (kind == "ran" or kind == "crashed"):
            self._settle_joins(task)
        if kind == "ran" or kind == "stopped":
            if detail is not NOTHING:
                id, state = task.id, task.state
                audience = task.subscribers.all()
                if self.listeners.by_task:
                    audience = self.listeners.with_subscribers(id, task.subscribers, state)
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
        self._scheduler.backend.forget(task)
        self._joined_during_run.discard(task)
        # A successor must not run yet, or its messages could overtake the notices of this end.
        may_have_successor = reason != "shutdown" or not self._scheduler.is_closed
        if may_have_successor:
            self._scheduler.held_ids.hold(task.id, task)
        if not goes_on_elsewhere:
            if isinstance(reason, BaseException):
                self._table.list_as_evicted(task, reason)
            elif reason == "normal" and task.state.due is not None:
                self._scheduler.stats.note("task_stopped", task.id)
        if self._table.live.get(task.id) is task:
            self._remove_from_table(task, carry_over)
        if task.subscribers or self.listeners.by_task:
            self._announce_end(task, reason, goes_on_elsewhere)
        if task.mailbox:
            self._scheduler.backend.on_mail_left(task, reason)
        if (actor := task.actor) is not None:
            actor.release(reason)  # Here, since an actor that is killed now would never do it.
            actor.wake()
        elif reason != "shutdown":
            task.wake()
        if may_have_successor:
            self._scheduler.held_ids.release(task.id, task)

    def _announce_end(self, task: Task, reason: Reason, goes_on_elsewhere: bool) -> None:
        notice: TaskFailed | Stopped = Stopped(self.name, task.id)
        if isinstance(reason, BaseException):
            notice = TaskFailed(self.name, task.id, "run", reason, True)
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
                seq, message = self._scheduler.backend.last_message(task)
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
        receiver.is_open, receiver.join = False, None  # Before the task ends, which would tell it.
        if task.subscribers.remove(receiver) and not task.subscribers and task.end_reason is None:
            self._scheduler.backend.leave(task)
        receiver.end(reason)

    def _remove_from_table(self, task: Task, carry_over: bool) -> None:
        waiting = [each for each in task.subscribers.all() if each.join] if carry_over else ()
        if not waiting:
            del self._table.live[task.id]
            return
        successor = self._table.new_task(task.id)
        with successor.lock:
            # Replaced in one step, or an `unschedule` in between would find nothing to close.
            self._table.live[task.id] = successor
            for receiver in waiting:
                task.subscribers.remove(receiver)
                old = receiver.join
                join = Join(old.args, old.detached, receiver, schedule=old.schedule)
                try:
                    self._table.with_task(task.id, self._join, receiver, join)
                except TascError:  # The scheduler has closed.
                    self._call_off(receiver)


def _second_time(new: Receiver, earlier: Receiver) -> Receiver:
    if new.continues(earlier):
        return earlier
    raise AlreadyScheduled(f"{new.key} is on {new.subject} already; unschedule it first")
