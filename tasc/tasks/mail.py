"""Messages to a task: what one is, who waits for its reply, and how they travel in memory."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from supervisors.lowlevel import Reason, Waiters, guarded, run_or_repair, safe_repr, wake_all
from tasc import options
from tasc.errors import BacklogFull, InvalidSetting, NotRunning, TascError, UnknownTask
from tasc.execution.call import forbid_if_aborted, running_call
from tasc.log import log
from tasc.subscriptions import ALL

if TYPE_CHECKING:
    from tasc.tasks.behaviour import SchedulerSpec
    from tasc.tasks.scheduler import Scheduler
    from tasc.tasks.task import Task

MAX_MAILBOX = 10_000
MAX_DEAD_LETTERS = 1000
ONCE_SECONDS = 86400.0
NO_TASK = "there is no such task, and only a scheduler with no timer makes one for a message"
STOPPED = "the task was stopped before it had handled the message"

Address = tuple[object, str, Hashable]
"""The runtime or store that keeps a task, its scheduler's name, and its id."""

_asking: dict[Address, Address] = {}
"""The tasks of this process that wait for a reply, each with the one that it has asked."""


class Sending(NamedTuple):
    """The arguments of a `tell`, once they are read."""

    task_id: Hashable
    message: Any
    delay: float = 0.0
    once: Hashable = None


def read_sending(task_id: Hashable, message: Any, delay: object, once: Hashable) -> Sending:
    forbid_if_aborted()
    seconds = 0.0 if delay is None else options.read_one("delay", delay, options.to_seconds)
    if once is not None:
        options.read_one("once", once, options.hashable)
    return Sending(task_id, message, seconds, once)


def check_takes_mail(spec: SchedulerSpec) -> None:
    if not spec.takes_mail:
        remedy = (
            f"give {spec.behaviour.__name__} a method on_receive(self, task_id, message, state)"
        )
        raise InvalidSetting("scheduler", spec.name, f"its tasks take no messages; {remedy}")


class Answer:
    """What an `ask` in memory waits for."""

    def __init__(self) -> None:
        self.waiters: Waiters = []
        self._outcome: tuple[Any, BaseException | None] | None = None

    def is_ready(self) -> bool:
        return self._outcome is not None

    def give(self, reply: Any, error: BaseException | None) -> None:
        self._outcome = reply, error
        wake_all(self.waiters)

    def take(self) -> Any:
        assert self._outcome is not None
        reply, error = self._outcome
        if error is not None:
            raise error
        return reply


@dataclass(slots=True, eq=False)
class Letter:
    """A message in a task's mailbox. Its last fields say what its next commit is to record."""

    id: int
    message: Any
    arrives: float
    """On the wall clock."""
    tries: int = 0
    """Those that have crashed."""
    lost: int = 0
    """Those that were noted in a store, and never ended."""
    is_suspect: bool = False
    """It may be what killed the task's last node, so each try is noted beforehand."""
    kept_for: str | None = None
    """Why a store keeps its row afterwards: for an `ask`, or for its `once`."""
    has_many_behind: bool = False
    """So many that a history would drop it at once."""
    answer: Answer | None = None

    outcome: Literal["trying", "handled", "failed", "dead"] = "trying"
    reply: Any = None
    error: BaseException | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadLetter:
    """A message that was not handled. It is kept until it is delivered again or discarded."""

    id: int
    scheduler: str
    task_id: Hashable
    message: Any
    error: BaseException
    at: datetime


def check_is_dead_letter(letter: object) -> None:
    if not isinstance(letter, DeadLetter):
        raise InvalidSetting("letter", letter, "pass one of those that dead_letters() returns")


def no_dead_letter(letter: DeadLetter) -> TascError:
    return TascError(f"dead letter {letter.id} has been delivered again or discarded already")


def no_reply(address: Address, timeout: float | None) -> TimeoutError:
    return TimeoutError(
        f"{_name(address)} has not answered within {timeout}s; it may yet handle the message"
    )


@contextlib.contextmanager
def asking(asked: Address) -> Iterator[None]:
    """Around the wait for a reply. Raises at once if the asker is what the reply would wait for."""
    forbid_if_aborted()
    call = running_call.get(None)
    asker: Address | None = None if call is None else call.address(asked[0])
    if call is None or asker is None:
        yield
        return
    _asking[asker] = asked  # First, so that of two who ask each other at least one sees it.
    try:
        if _waits_for(asked, asker):
            whom = "itself" if asked == asker else f"{_name(asked)}, which is waiting for it"
            raise TascError(
                f"{_name(asker)} cannot ask {whom}, since a task does one thing at a time; "
                "use tasc.current().tell"
            )
        # Or the askers could hold every slot that the answers need.
        with call.lending_slot() if asker[:2] == asked[:2] else contextlib.nullcontext():
            yield
    finally:
        _asking.pop(asker, None)


def _waits_for(asked: Address, asker: Address) -> bool:
    seen: list[Address] = []
    awaited: Address | None = asked
    while awaited is not None and awaited not in seen:
        seen.append(awaited)
        awaited = _asking.get(awaited)
    return asker in seen


def _name(address: Address) -> str:
    _, scheduler, task_id = address
    return f"task {safe_repr(task_id)} of scheduler {scheduler!r}"


class MemoryPost:
    """The mail of one scheduler that has no store."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.dead_letters: OrderedDict[int, DeadLetter] = OrderedDict()
        self._scheduler = scheduler
        self._ids = itertools.count(1)
        self._delayed: dict[Letter, tuple[Hashable, float]] = {}
        """Each with its task's id, and when it is due on the monotonic clock."""
        self._delayed_counts: Counter[Hashable] = Counter()
        self._onces: OrderedDict[tuple[Hashable, Hashable], float] = OrderedDict()
        self._left: dict[Hashable, deque[Letter]] = {}
        """The mailboxes of tasks that ended with their scheduler."""
        self._errands: deque[Callable[[], object]] = deque()
        self._is_on_errands = False
        self._lock = guarded(threading.Lock())  # No task's lock is taken under it.

    # Sending

    def check(self, task_id: Hashable) -> None:
        """Raises what a `tell` would, as things stand."""
        scheduler = self._scheduler
        check_takes_mail(scheduler.spec)
        scheduler.table.check_id(task_id)
        if scheduler.is_closed:
            raise NotRunning(f"scheduler {scheduler.name!r} has stopped")
        task = scheduler.table.live.get(task_id)
        address = None, scheduler.name, task_id
        if task is None and scheduler.settings.has_timer:
            raise UnknownTask(f"{_name(address)}: {NO_TASK}; schedule it first")
        if self._delayed_counts.get(task_id, 0) + len(task.mailbox if task else ()) >= MAX_MAILBOX:
            raise BacklogFull(
                f"{_name(address)} has {MAX_MAILBOX:,} messages waiting; "
                "send more slowly, or give the runtime a store"
            )

    def send(self, sending: Sending, answer: Answer | None = None) -> None:
        """After `check`. The caller holds no task's lock."""
        task_id = sending.task_id
        if sending.once is not None and self._is_repeat(task_id, sending.once):
            return
        arrives = self._scheduler.wall_time() + sending.delay
        letter = Letter(next(self._ids), sending.message, arrives, answer=answer)
        if sending.delay:
            self._delay(task_id, letter, self._scheduler.now() + sending.delay)
        else:
            wake = partial(self._scheduler.table.if_live, task_id, lambda task: task.wake())
            run_or_repair(wake, self._deliver, task_id, letter)

    @contextlib.contextmanager
    def asked(self, task_id: Hashable, message: Any, timeout: float | None) -> Iterator[Answer]:
        """Send a message, around the wait for its answer. Raises if none has come by the end."""
        options.check_timeout(timeout)
        self.check(task_id)
        scheduler, answer = self._scheduler, Answer()
        address = scheduler.execution, scheduler.name, task_id
        with asking(address):
            self.send(Sending(task_id, message), answer)
            yield answer
        if not answer.is_ready():
            raise no_reply(address, timeout)

    def _is_repeat(self, task_id: Hashable, once: Hashable) -> bool:
        now = self._scheduler.now()
        with self._lock:
            _forget_until(now, self._onces)
            if (task_id, once) in self._onces:
                return True
            self._onces[task_id, once] = now + ONCE_SECONDS
        return False

    def _delay(self, task_id: Hashable, letter: Letter, due: float) -> None:
        with self._lock:
            self._delayed[letter] = task_id, due
            self._delayed_counts[task_id] += 1
        self._scheduler.timers.at(due, self.later, partial(self._end_delay, letter))

    def _end_delay(self, letter: Letter) -> None:
        with self._lock:
            if self._scheduler.is_closed:
                return
            if letter not in self._delayed:  # Its task was stopped.
                return
            task_id, _ = self._delayed.pop(letter)
            self._delayed_counts[task_id] -= 1
            if not self._delayed_counts[task_id]:
                del self._delayed_counts[task_id]
        self._deliver(task_id, letter)

    def _deliver(self, task_id: Hashable, letter: Letter) -> None:
        table = self._scheduler.table
        if not self._scheduler.settings.has_timer:
            table.with_task(task_id, self._put, letter)
        elif not table.if_live(task_id, partial(self._put, letter=letter)):
            self._bury(task_id, letter, UnknownTask(NO_TASK))

    def _put(self, task: Task, letter: Letter) -> bool:
        task.open_mailbox().append(letter)
        if self._scheduler.is_closed:  # Read after adding, or a stop could miss it.
            if task.state.due is None:
                self._scheduler.joins.end(task, "shutdown")
        elif task.state.due is None and task.owner_token is None and not task.subscribers:
            task.state.due, task.state.detached = math.inf, True
            if evicted := self._scheduler.table.evicted.pop(task.id, None):
                task.state.inherit(evicted.state)
            task.grant()
        elif len(task.mailbox) == 1 or task.actor is None:
            task.wake()
        return True

    def waiting(self, task_id: Hashable, limit: int) -> list[tuple[Any, bool]]:
        """A task's next messages, each with whether it is delayed."""
        task = self._scheduler.table.live.get(task_id)
        ready = list(task.mailbox) if task else []
        with self._lock:
            delayed = self._delayed_for(task_id)
        found = [(each.message, False) for each in ready]
        found += [(each.message, True) for each in delayed]
        return found[:limit]

    # What follows a commit. The task's lock is held.

    def later(self, errand: Callable[[], object]) -> None:
        """Run it on a worker, after those before it. Two tasks' locks must not be held together."""
        with self._lock:
            self._errands.append(errand)
            was_on_errands, self._is_on_errands = self._is_on_errands, True
        if not was_on_errands:
            self._scheduler.system.workers.submit(self._run_errands)

    def _run_errands(self) -> None:
        while errand := self._next_errand():
            errand()

    def _next_errand(self) -> Callable[[], object] | None:
        with self._lock:
            self._is_on_errands = bool(self._errands)
            return self._errands.popleft() if self._errands else None

    def settle(self, task: Task, letter: Letter) -> None:
        if letter.outcome == "dead":
            assert letter.error is not None
            self._bury(task.id, letter, letter.error)
        elif letter.outcome == "handled" and letter.answer is not None:
            # After what the task has sent, so that the asker's next message follows that.
            self.later(partial(letter.answer.give, letter.reply, None))

    def bury_all(self, task: Task, error: BaseException) -> None:
        letters, task.mailbox = task.mailbox, ()
        for letter in letters:
            self._bury(task.id, letter, error)

    def bury_delayed(self, task_id: Hashable) -> bool:
        """For `stop_task`. Says whether there were any."""
        with self._lock:
            if not self._delayed_counts.pop(task_id, 0):
                return False
            letters = self._delayed_for(task_id)
            for letter in letters:
                del self._delayed[letter]
        for letter in letters:
            self._bury(task_id, letter, UnknownTask(STOPPED))
        return True

    def _delayed_for(self, task_id: Hashable) -> list[Letter]:
        return [letter for letter, (to, _) in self._delayed.items() if to == task_id]

    def on_end(self, task: Task, reason: Reason) -> None:
        """With no timer, the messages that are left make the task anew."""
        if reason == "shutdown":
            self._left.setdefault(task.id, deque()).extend(task.mailbox)
        elif isinstance(reason, BaseException):
            self.bury_all(task, reason)
        elif self._scheduler.settings.has_timer:
            self.bury_all(task, UnknownTask(STOPPED))
        else:
            self._scheduler.table.with_task(task.id, self._put_first, list(task.mailbox))
        task.mailbox = ()

    def _put_first(self, task: Task, letters: list[Letter]) -> None:
        newer, task.mailbox = task.mailbox, ()
        for letter in (*letters, *newer):
            self._put(task, letter)

    # Dead letters

    def _bury(self, task_id: Hashable, letter: Letter, error: BaseException) -> None:
        scheduler = self._scheduler
        at = datetime.fromtimestamp(scheduler.wall_time(), UTC)
        facts = {"task_id": task_id, "message": letter.message, "error": error, "at": at}
        with self._lock:
            self.dead_letters[letter.id] = DeadLetter(
                id=letter.id, scheduler=scheduler.name, **facts
            )
            if len(self.dead_letters) > MAX_DEAD_LETTERS:
                self.dead_letters.popitem(last=False)
        scheduler.stats.buried(task_id, error)
        if letter.answer is not None:
            self.later(partial(letter.answer.give, None, error))

    def list_dead(self, task_id: Hashable, limit: int) -> list[DeadLetter]:
        with self._lock:
            letters = list(self.dead_letters.values())
        return [each for each in letters if task_id is ALL or each.task_id == task_id][:limit]

    def discard(self, letter: DeadLetter) -> DeadLetter:
        with self._lock:
            if letter.id not in self.dead_letters:
                raise no_dead_letter(letter)
            return self.dead_letters.pop(letter.id)

    def redeliver(self, letter: DeadLetter) -> None:
        self.check(letter.task_id)
        self.send(Sending(letter.task_id, self.discard(letter).message))

    # The scheduler's stop

    def has_work(self) -> bool:
        """Is there a message that could be handled now?"""
        scheduler = self._scheduler
        return self._is_on_errands or any(
            task.mailbox and task.owner_token is not None and not task.state.paused
            for task in list(scheduler.table.live.values())
            if not (scheduler.timers.driven and task.backoff_ends > scheduler.now())
        )

    def pass_to(self, new: MemoryPost) -> None:
        """At a reload, once the tasks are there."""
        new._ids, new._onces, new.dead_letters = self._ids, self._onces, self.dead_letters
        while self._left:
            task_id, letters = self._left.popitem()
            for letter in letters:
                new._deliver(task_id, letter)
        while self._delayed:
            letter, (task_id, due) = self._delayed.popitem()
            new._delay(task_id, letter, due)

    def abandon(self) -> None:
        """No later scheduler will take the messages that are left."""
        letters = [*self._delayed, *itertools.chain.from_iterable(self._left.values())]
        self._left, self._delayed = {}, {}
        for letter in letters:
            if letter.answer is not None:
                letter.answer.give(None, NotRunning("the scheduler stopped before it had answered"))
        if letters:
            log.error("messages_abandoned", scheduler=self._scheduler.name, count=len(letters))


def _forget_until(now: float, ends: OrderedDict[Any, float]) -> None:
    while ends and next(iter(ends.values())) <= now:
        ends.popitem(last=False)


def finish_mail(posts: list[MemoryPost], time_left: Callable[[], float]) -> None:
    """Wait for the messages in memory that are ready, since no other node can handle them."""
    quiet_looks = 0
    while posts and quiet_looks < 2 and time_left() > 0:  # One may be between two schedulers.
        quiet_looks = 0 if any(post.has_work() for post in posts) else quiet_looks + 1
        time.sleep(0 if quiet_looks else 0.002)
