"""A scheduler's plain records: its tasks and who receives from them. It outlasts its actors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Container, Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from supervisors.lowlevel import Reason, safe_repr
from tasc.errors import (
    AlreadyScheduled,
    InvalidSetting,
    TascError,
    UnknownScheduler,
    UnknownTask,
    suggest,
)
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.schedules.schedule import Schedule
from tasc.subscriptions.delivery import ActorSubscription
from tasc.subscriptions.events import Stopped, TaskFailed
from tasc.subscriptions.subscription import ALL, Subscription
from tasc.tasks.backend import Change, Command, MemoryBackend
from tasc.tasks.behaviour import OWN_INITS
from tasc.tasks.results import NOTHING
from tasc.tasks.settings import SchedulerSpec
from tasc.tasks.stats import KEPT_FAILURES, SchedulerStats
from tasc.tasks.subscribers import Listeners
from tasc.tasks.task import Join, Request, Task

if TYPE_CHECKING:
    from tasc.tasks.supervisor import TaskSupervisor

T = TypeVar("T")

MAX_ID = 1000
_LOGGED_AS = {"pause": "task_paused", "resume": "task_resumed", "trigger": "task_triggered"}


class Scheduler:
    def __init__(
        self,
        spec: SchedulerSpec,
        env: ExecutionEnv,
        backend: Callable[[Scheduler], MemoryBackend] = MemoryBackend,
    ) -> None:
        self.name, self.behaviour = spec.name, spec.behaviour
        self.factory, self.settings = spec.factory, spec.settings
        self.has_trivial_factory = spec.has_trivial_factory
        self.has_inert_init = self.has_trivial_factory and self.behaviour.init in OWN_INITS
        self.clock, self.timers = env.system.clock, env.system.timers
        self.now = self.clock.monotonic
        self.executor = Executor(env, spec.max_concurrency)
        self.timetable = Schedule.of(self.settings, self.clock)
        self.stats = SchedulerStats(self.name, env.system)
        self.tasks: dict[Hashable, Task] = {}
        self.evicted: dict[Hashable, Task] = {}
        self.declared: Container[Hashable] = ()
        """The ids that a config file lists."""
        self.listeners = Listeners()
        self.held_ids: dict[Hashable, set[object]] = {}
        """Ids whose last instance is still closing, so that the next one must wait."""
        self.supervisor: TaskSupervisor | None = None
        self.is_closed = False
        self._epochs = itertools.count(int.from_bytes(os.urandom(7)))
        self._lock = threading.Lock()  # Tasks that end together share `held_ids` and `evicted`.
        self.backend = backend(self)

    @functools.cached_property
    def schedule_in_words(self) -> str:
        return self.settings.schedule_in_words()

    # Finding tasks

    def check_id(self, task_id: Hashable) -> None:
        if type(task_id) is str:
            if len(task_id) > MAX_ID:
                raise InvalidSetting("task_id", task_id, f"use at most {MAX_ID} characters")
        else:
            try:
                hash(task_id)
            except TypeError:
                remedy = "it is not hashable; use text, a number or a tuple"
                raise InvalidSetting("task_id", task_id, remedy) from None
        self.backend.check_id(task_id)

    def new_task(self, task_id: Hashable) -> Task:
        return Task(self, task_id, next(self._epochs))

    def find(self, task_id: Hashable) -> Task:
        self.check_id(task_id)
        task = (
            self.tasks.get(task_id) or self.backend.elsewhere(task_id) or self.evicted.get(task_id)
        )
        if task is None:
            known = [id for id in itertools.islice(list(self.tasks), 1000) if isinstance(id, str)]
            remedy = suggest(task_id, known, "tasks") if known else "schedule it first"
            raise UnknownTask(f"scheduler {self.name!r} has no task {safe_repr(task_id)}; {remedy}")
        return task

    def listed(self) -> list[Task]:
        """The live tasks, those of other nodes, and the last evicted ones."""
        others = {task.id: task for task in list(self.evicted.values())}
        others |= {task.id: task for task in self.backend.all_elsewhere()}
        return [*self.tasks.values(), *(t for id, t in others.items() if id not in self.tasks)]

    def count_subscribers(self, task: Task) -> int:
        return sum(each._is_open for each in task.subscriptions.values())

    def with_task(self, task_id: Hashable, function: Callable[..., T], *args: Any) -> T:
        """Call `function(task, *args)` under the lock of the live task, made if need be."""
        while True:
            task = self.tasks.get(task_id) or self.tasks.setdefault(task_id, self.new_task(task_id))
            with task.lock:
                if task.ending is None:
                    return function(task, *args)

    # What users ask for

    def schedule(self, subscription: Subscription[Any], args: Any, detached: bool) -> Any:
        join = Join(args, detached, subscription)
        return self.with_task(subscription._task_id, self._join, subscription, join)

    def _join(self, task: Task, subscription: Subscription[Any], join: Join) -> Any:
        earlier = task.subscriptions.setdefault(subscription._key, subscription)
        if earlier is not subscription:
            return self._second_time(subscription, earlier)
        subscription._task, subscription._join = task, join
        try:
            self._check_open()  # After entering the table, or a stop could miss the task.
            self.backend.join(task, join)
        except BaseException:
            self._release(task, subscription, "normal")
            raise
        if self.evicted:  # Under the lock, or this could strike off the new task's eviction.
            self.evicted.pop(task.id, None)
        return subscription

    def subscribe(self, listener: Subscription[Any]) -> Any:
        task_id, past = listener._task_id, []
        if listener._delivery.replay:
            with contextlib.suppress(UnknownTask):
                past = self.listed() if task_id is ALL else [self.find(task_id)]
            listener._owed = {task.id for task in past}
        listener._admit()
        earlier = self.listeners.add(listener)
        if earlier is not listener:
            return self._second_time(listener, earlier)
        if self.is_closed:
            self.remove(listener)
            self._check_open()
        for task in past:
            self.backend.replay(task, listener)
        listener._owed = None
        return listener

    def remove(self, subscription: Subscription[Any]) -> None:
        while (task := subscription._task) is not None:
            with task.lock:
                if task is subscription._task:  # Else its join was carried over to a new task.
                    if subscription._join is None or not subscription._join.detached:
                        self._release(task, subscription, "normal")
                    elif subscription._ending is None:
                        # It holds the task until its `init`, but no longer in an actor's name.
                        subscription._end("normal")
                        task.subscriptions[subscription] = task.subscriptions.pop(subscription._key)
                        subscription._key = subscription
                    return
        self.listeners.remove(subscription)
        subscription._end("normal")

    def subscription_of(self, task_id: Hashable, key: object) -> Subscription[Any] | None:
        if task_id is not ALL:
            self.check_id(task_id)
        held = None
        while (task := self.tasks.get(task_id)) is not None:
            with task.lock:
                if task.ending is None:  # Else the join may have been carried over to a new task.
                    held = task.subscriptions.get(key)
                    break
        return held or self.listeners.get(task_id, {}).get(key)

    def await_end(self, subscription: Subscription[Any]) -> None:
        """Have a detached subscription, which its task has forgotten, told of the task's end."""
        assert subscription._task is not None
        with (task := subscription._task).lock:
            if task.ending is not None:
                subscription._end(task.ending)
            elif subscription._ending is None:
                task.subscriptions[subscription._key] = subscription

    def command(self, task_id: Hashable, command: Command, due: float | None = None) -> None:
        task = self.find(task_id)
        with task.lock:
            if task.ending is None:
                if command != "stop":
                    self.stats.note(_LOGGED_AS[command], task)
                self.backend.command(task, command, self.clock.time() if due is None else due)
            elif command == "stop":
                self.evicted.pop(task_id, None)
            else:
                name = f"task {safe_repr(task_id)} of scheduler {self.name!r}"
                raise UnknownTask(f"{name} is {task.status}; schedule it anew")

    # What a task's home decides. The task's lock is held.

    def granted(self, task: Task) -> None:
        task.owner_token = object()
        task.wake()

    def revoked(self, task: Task) -> None:
        task.owner_token = None
        task.wake()

    def committed(self, task: Task, change: Change, detail: Any, request: Request | None) -> None:
        if change == "ran" or change == "stopped":
            if detail is not NOTHING:
                own = task.subscriptions
                for each in self._audience(task, True) if self.listeners else tuple(own.values()):
                    each._deliver(task)
            if change == "stopped":
                self.end(task, "normal", carry_over=True)
        elif change == "joined":
            assert isinstance(request, Join)
            self._answer(task, request.subscription, request.detached, detail)
        elif change == "crashed":
            for each in self._audience(task):
                if each._is_open:
                    each._notify(TaskFailed(self.name, task.id, "run", detail, False))
        elif change == "evicted":
            self.end(task, detail, carry_over=True)

    def report_gap(self, task: Task, missed: int) -> None:
        for each in self._audience(task):
            if each._is_open:
                each._note_gap(missed)

    def end(
        self, task: Task, reason: Reason, carry_over: bool = False, goes_on_elsewhere: bool = False
    ) -> None:
        """Forget the task. With `carry_over`, joins that still wait start it anew."""
        if task.ending is not None:
            return
        task.ending, task.owner_token = reason, None
        task.requests.clear()
        self.hold_id(task.id, task)  # A successor's messages must not overtake the notices.
        notice: TaskFailed | Stopped = Stopped(self.name, task.id)
        if isinstance(reason, BaseException):
            notice = TaskFailed(self.name, task.id, "run", reason, True)
            if not goes_on_elsewhere:
                self._list_as_evicted(task, reason)
        elif reason == "normal" and task.due is not None and not goes_on_elsewhere:
            self.stats.note("task_stopped", task)
        if self.tasks.get(task.id) is task:
            self._vacate(task, carry_over)
        not_yet = self.listeners.of(task) if goes_on_elsewhere else ()
        for each in self._audience(task):
            if each._ending is None and each._key not in not_yet:
                each._notify(notice)
                if each._task is None and each._key is each and each._task_id is not ALL:
                    self.listeners.remove(each)
                    each._end(reason)
        for each in task.subscriptions.values():
            each._end(reason)
        task.subscriptions.clear()
        if (actor := task.actor) is not None:
            actor.depart(reason)  # Here, since an actor that is killed now would never let go.
            actor.wake()
        elif reason != "shutdown":
            task.wake()
        self.release_id(task.id, task)

    def hold_id(self, task_id: Hashable, holder: object) -> None:
        with self._lock:
            self.held_ids.setdefault(task_id, set()).add(holder)

    def release_id(self, task_id: Hashable, holder: object) -> None:
        with self._lock:
            holders = self.held_ids.get(task_id, set())
            holders.discard(holder)
            if holders or self.held_ids.pop(task_id, None) is None:
                return
        successor = self.tasks.get(task_id)
        if successor is not None and (actor := successor.actor) is not None:
            actor.wake()

    # Delivering

    def _audience(self, task: Task, is_message: bool = False) -> Iterable[Subscription[Any]]:
        if not self.listeners:
            return tuple(task.subscriptions.values())
        audience = self.listeners.of(task)
        if is_message:
            for listener in audience.values():
                if owed := listener._owed:  # This one is newer than what it would be replayed.
                    owed.discard(task.id)
        for key, each in task.subscriptions.items():
            if each._is_open or key not in audience:
                audience[key] = each
        return audience.values()

    def _answer(
        self, task: Task, joiner: Subscription[Any] | None, detached: bool, error: Any
    ) -> None:
        if joiner is not None and joiner._task is not task:
            joiner = None
        if error is not None:
            failure = TaskFailed(self.name, task.id, "init", error, False)
            for key, listener in self.listeners.of(task).items():
                if joiner is None or key != joiner._key:
                    listener._notify(failure)
            if joiner is not None:
                if joiner._ending is None:
                    joiner._notify(failure)
                self._release(task, joiner, error)
        elif joiner is not None:
            if detached and (joiner._key is joiner or joiner._ending is not None):
                task.subscriptions.pop(joiner._key, None)
                if not task.subscriptions:
                    task.subscriptions.clear()  # Frees the table, which `pop` keeps.
                joiner._admit(receives=False)
            else:
                if joiner._delivery.replay and task.message is not NOTHING:
                    joiner._is_open = joiner._ending is None
                    joiner._deliver(task)
                joiner._admit()

    def _release(self, task: Task, subscription: Subscription[Any], reason: Reason) -> None:
        subscription._is_open, subscription._join = False, None
        if task.subscriptions.get(subscription._key) is subscription:
            del task.subscriptions[subscription._key]
            if not task.subscriptions and task.ending is None:
                self.backend.leave(task)
        subscription._end(reason)

    def _vacate(self, task: Task, carry_over: bool) -> None:
        """Take an ended task out of the table, and hand the waiting joins to a new one."""
        joins = [(s, s._join) for s in task.subscriptions.values() if s._join and carry_over]
        if not joins:
            del self.tasks[task.id]
            return
        # In one step, or an `unschedule` in between would find nothing to close.
        with (successor := self.new_task(task.id)).lock:
            self.tasks[task.id] = successor
            for subscription, join in joins:
                del task.subscriptions[subscription._key]
                with contextlib.suppress(TascError):  # `schedule` has ended it then.
                    self.schedule(subscription, join.args, join.detached)

    def _second_time(self, new: Subscription[Any], earlier: Subscription[Any]) -> Any:
        if isinstance(new, ActorSubscription) and new.continues(earlier):
            return earlier
        raise AlreadyScheduled(f"{new._key} is on {new._name} already; unschedule it first")

    def _list_as_evicted(self, task: Task, error: BaseException) -> None:
        task.last_error = error
        with self._lock:
            self.evicted[task.id] = task
            for task_id in list(self.evicted)[:-KEPT_FAILURES]:
                self.evicted.pop(task_id, None)

    def _check_open(self) -> None:
        if self.is_closed:
            raise UnknownScheduler(f"scheduler {self.name!r} has stopped")
