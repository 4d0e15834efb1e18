"""Where it is decided who runs a task and when a run may start, and where progress is kept.

A task's requests and commits go out through a `TaskBackend`. The answers come back through
`Joins.committed`, `Joins.end`, `Task.grant` and `Task.revoke`. The task's lock is held both ways.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from supervisors.lowlevel import Reason, Timer, guarded
from tasc.errors import InvalidSetting, TascError, UnknownTask
from tasc.execution.executor import Executor, Gate
from tasc.log import log
from tasc.options import Rate
from tasc.schedules import MAX_INTERIM, Own, changed, checked
from tasc.subscriptions import Receiver
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.mail import STOPPED, Letter, MemoryPost, Sending
from tasc.tasks.stats import History, Run, RunRecord
from tasc.tasks.task import Join, Task, TaskRequest, Trigger

if TYPE_CHECKING:
    from tasc.tasks.callbacks import Callback
    from tasc.tasks.scheduler import Scheduler

TaskCommand = Literal["pause", "resume", "trigger", "stop"]
CommitKind = Literal["ran", "stopped", "joined", "crashed", "evicted", "moved"]
"""What a commit is for. The first two carry a message, and the next three an error, if any."""

NOT_IN_ONE_COMMIT = (
    "one of the two tasks is in a store and the other in memory, so no commit can cover both; "
    "use tasc.current().runtime.tell, which a repeated call sends again"
)

_Note = Callable[["Callback"], object]
_Line = deque[tuple["Callback", _Note | None]]


class Steering(NamedTuple):
    """What a person should know before steering a task."""

    triggers: list[float]
    """The due times of the runs that were asked for, and are pending."""
    is_declared: bool
    has_declared_schedule: bool


class TaskBackend(Protocol):
    """The methods with a body are those that only a store needs."""

    home: object
    """What keeps its tasks. Equal for the backends among whose tasks an id means the same."""

    def join(self, task: Task, join: Join) -> None: ...
    def command(self, task: Task, command: TaskCommand, due: float) -> None: ...
    def reschedule(self, task: Task, changes: Own) -> None:
        """Raises `InvalidSetting` if they do not fit the task's present schedule."""

    def record(self, task: Task, run: RunRecord) -> None:
        """Add to the task's history, with its next commit."""

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]: ...
    def tokens(self, rate: Rate, starter: Starter) -> Callable[[], bool]:
        """What spends a token, or else has `starter.start_some` called when there may be one."""

    def leave(self, task: Task) -> None:
        """The task has lost its last subscriber on this node."""

    def commit(
        self, task: Task, kind: CommitKind, detail: Any, request: TaskRequest | None
    ) -> None:
        """Make the task's state last, and then tell its subscribers."""

    def commit_letter(self, task: Task, kind: CommitKind, detail: Any, letter: Letter) -> None:
        """Like `commit`, together with what has become of the letter."""

    def addressed(self, scheduler: object, sending: Sending) -> object:
        """Check a message that one of its tasks sends, and make it ready for `send`."""

    def send(self, task: Task, messages: list[Any]) -> None:
        """They take effect with the task's next commit."""

    def give_up(self, task: Task) -> None:
        """End it here, since it is no longer declared. Another node may go on with it."""

    def forget(self, task: Task) -> None:
        """The task has ended on this node."""

    def last_message(self, task: Task) -> tuple[int, Any]:
        """The last committed message, which may be `NOTHING`, with its number."""

    def replay(self, task: Task, listener: Receiver) -> None:
        """Give a new listener the task's last message, unless it has had a newer one."""

    def priority_list(self, task: Task) -> tuple[str, ...]:
        """The nodes that would run the task, its owner first."""

    def status_when_not_owned(self, task: Task) -> str: ...

    def open(self) -> None:
        """The scheduler has started."""
        return

    def resume_stored(self) -> None:
        """From now on, take up the stored tasks that no node runs."""
        return

    def close(self, deadline: float) -> None:
        """The scheduler's actors have stopped. The deadline is on `time.monotonic()`."""
        return

    def expire(self, task: Task) -> None:
        """Stop it, since the `end` of its schedule has passed."""
        self.commit(task, "stopped", NOTHING, None)

    def may_start(self, task: Task) -> bool:
        """Between runs. If not, it may be handed to another node, and will be woken or revoked."""
        return True

    def is_failing(self, task: Task) -> bool:
        """Did its last run fail, on whichever node?"""
        return task.stats.is_failing

    def is_cut_off(self, task: Task) -> bool:
        """Is it only kept here in the hope that its run will still count?"""
        return False

    def notes_start(self, task: Task) -> bool:
        """Must its next run be committed before it starts?"""
        return False

    def commit_start(
        self, task: Task, request: TaskRequest | Letter | None, then: Callable[[], object]
    ) -> None:
        then()

    def unreadable(self) -> list[Task]:
        """The stored tasks that no node runs, and that this one cannot."""
        return []

    def check_id(self, task_id: Hashable) -> None:
        """Raise if no task can have this id here."""
        return

    def prepare_error(self, task: Task, error: BaseException) -> None:
        """Called with no lock held before an error is committed, since its `__str__` may block."""
        return

    def rollback(self, task: Task) -> None:
        """Undo what was done to the task's state since its last commit, where that can be."""
        return

    def elsewhere(self, task_id: Hashable) -> Task | None:
        """A snapshot of a task that this node has no part in."""
        return None

    def all_elsewhere(self, here: Iterable[Task], status: str | None = None) -> Iterator[Task]:
        """Snapshots of the stored tasks other than these. `failing` counts as a status."""
        return iter(())

    def check_store(self) -> None:
        """Raise `StoreError` at once if the store is known to be down. So do the next four."""
        return

    def some_elsewhere(self, here: Iterable[Task], most: int) -> list[Task]:
        """Up to `most`, the troubled ones first."""
        return []

    def count_elsewhere(self, here: Iterable[Task]) -> Counter[str]:
        """By status."""
        return Counter()

    def elsewhere_among(self, task_ids: Iterable[Hashable]) -> Iterator[Task]:
        return iter(())

    def elsewhere_like(self, text: str) -> Iterator[Task]:
        """Some whose ids may be written as this text, or begin with it."""
        return iter(())

    def on_mail_left(self, task: Task, reason: Reason) -> None:
        """The task has ended with messages in its mailbox."""
        task.mailbox = ()

    def await_commands(self, task_id: Hashable) -> None:
        """Return once the joins and commands that this node has given the task are stored."""
        return

    def confirm(self, task: Task, patience: float) -> None:
        """Raise `StoreError` unless all that this node has asked for the task is stored in time."""
        return

    def steering(self, task: Task) -> Steering:
        scheduler = task.scheduler
        triggers = [each.due for each in list(task.requests) if isinstance(each, Trigger)]
        has_declared_schedule = task.id in scheduler.declared_schedules
        return Steering(triggers, task.id in scheduler.declared, has_declared_schedule)

    def may_have_stored_tasks(self) -> bool:
        return False

    def keeps(self, task: Task) -> bool:
        """Is this evicted task still stored, so that it can be resumed or stopped?"""
        return False

    def earlier_crashes(self, task: Task) -> int:
        """Those of its present streak that came before this node loaded it."""
        return 0


class MemoryBackend(TaskBackend):
    """Keeps tasks in this process, and answers at once."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._joins = scheduler, scheduler.joins
        self._system = scheduler.system
        self.home, self.post = scheduler.execution, MemoryPost(scheduler)
        self._lingering: dict[Task, Timer] = {}
        self._history = History(scheduler.settings.kept_runs)
        # A commit is confirmed at once. Bound directly, since every run makes one.
        self.commit = self._joins.committed  # type: ignore[method-assign]

    def join(self, task: Task, join: Join) -> None:
        if join.schedule is not None:
            self._want(task, join.schedule)
        task.add_request(join)
        if task.owner_token is None:
            self.forget(task)
            task.grant()
        else:
            task.wake()

    def leave(self, task: Task) -> None:
        linger = self._scheduler.settings.linger
        if task.state.detached:
            return
        if not linger or task.state.due is None:
            self._joins.end(task, "normal")
            return
        task.revoke()
        deadline = self._system.clock.monotonic() + linger
        expire = functools.partial(self._end_lingering, task, deadline)
        timer = self._system.timers.at(deadline, self._system.workers.submit, expire)
        self._lingering[task] = timer

    def command(self, task: Task, command: TaskCommand, due: float) -> None:
        if command == "stop":
            self.post.bury_all(task, UnknownTask(STOPPED))
            self.post.bury_delayed(task.id)
            self._joins.end(task, "normal")
            return
        if command == "trigger":
            task.add_request(Trigger(due))
        else:
            task.state.paused = command == "pause"
        task.wake()

    def reschedule(self, task: Task, changes: Own) -> None:
        self._want(task, checked(changed(task.state.own_schedule, changes)))
        task.wake()

    def record(self, task: Task, run: RunRecord) -> None:
        if self._scheduler.settings.kept_runs:
            self._history.add(task.id, run)

    def history(self, task_id: Hashable, limit: int, failed: bool) -> list[Run]:
        return self._history.read(task_id, limit, failed)

    def tokens(self, rate: Rate, starter: Starter) -> Callable[[], bool]:
        return Gate(self._system, rate.per_second, rate.burst, starter.start_some).admit

    def commit_letter(self, task: Task, kind: CommitKind, detail: Any, letter: Letter) -> None:
        self.post.settle(task, letter)
        self._joins.committed(task, kind, detail, None)

    def addressed(self, scheduler: object, sending: Sending) -> object:
        target = self._scheduler.find_other(scheduler)
        if not isinstance(target.backend, MemoryBackend):
            raise InvalidSetting("scheduler", target.name, NOT_IN_ONE_COMMIT)
        target.backend.post.check(sending.task_id)
        return functools.partial(self._deliver, target.name, sending)

    def _deliver(self, name: str, sending: Sending) -> None:
        """The scheduler is found again, since it may have been stopped or replaced meanwhile."""
        with contextlib.suppress(TascError):
            target = self._scheduler.find_other(name)
            if isinstance(target.backend, MemoryBackend) and not target.is_closed:
                target.backend.post.send(sending)
                return
        log.error("messages_abandoned", scheduler=name, count=1)

    def send(self, task: Task, messages: list[Any]) -> None:
        for deliver in messages:
            self.post.later(deliver)

    def on_mail_left(self, task: Task, reason: Reason) -> None:
        self.post.on_end(task, reason)

    def give_up(self, task: Task) -> None:
        self._joins.end(task, "normal")

    def keep_history_of(self, earlier: MemoryBackend) -> None:
        if self._scheduler.settings.kept_runs:
            self._history.take_over(earlier._history)

    def forget(self, task: Task) -> None:
        if task.end_reason is not None:
            self._history.note_end(task.id)
        if (timer := self._lingering.pop(task, None)) is not None:
            timer.cancel()

    def last_message(self, task: Task) -> tuple[int, Any]:
        return task.state.seq, task.state.message

    def replay(self, task: Task, listener: Receiver) -> None:
        with task.lock:
            listener.replay(task.id, task.state.epoch, task.state.seq, task.state.message)

    def priority_list(self, task: Task) -> tuple[str, ...]:
        return () if task.owner_token is None else (self._scheduler.execution.node,)

    def status_when_not_owned(self, task: Task) -> str:
        return "starting" if task.state.due is None else "lingering"

    def _want(self, task: Task, own: Own | None) -> None:
        state, rules = task.state, self._scheduler.rules
        if (rule := rules.of(own)) is not state.wanted:
            interim = state.waiting_rules()[-MAX_INTERIM:]
            interval = (rule or rules.default).terms.interval
            state.want(rule, self._system.clock.time(), interval, interim)

    def _end_lingering(self, task: Task, deadline: float) -> None:
        with task.lock:
            timer = self._lingering.get(task)
            if timer is not None and timer.when == deadline:  # Else a join came as it fired.
                self._joins.end(task, "normal")


class Starter:
    """Holds runs back from the executor for their scheduler's rate, or until a store notes them.

    A store that has noted a run takes it for lost if this node dies. So no more are noted than can
    start, or a death would count against every run that was only waiting. The lines hold at most
    one live call for each task.
    """

    def __init__(self, executor: Executor, limit: int) -> None:
        self.admitted: dict[Callback, bool] = {}
        """The calls that it has let through and that have not ended, and if each is a suspect."""
        self._executor, self._limit = executor, limit
        self._workers = executor.env.system.workers
        self.spend_token: Callable[[], bool] | None = None
        """What `TaskBackend.tokens` gave, if there is a rate."""
        self._plain: _Line = deque()
        self._suspects: _Line = deque()
        self._has_suspect = False
        self._lock = guarded(threading.Lock())  # Two threads must not both take the last place.

    def __len__(self) -> int:
        return len(self._plain) + len(self._suspects)

    def submit(self, call: Callback, note: _Note | None, is_suspect: bool) -> None:
        """`note(call)` is called on a worker, and must see that the executor gets the call.

        A suspect has been lost before. They run one at a time, so that one which kills this node
        takes no other along.
        """
        (self._suspects if is_suspect else self._plain).append((call, note))
        self.start_some()

    def on_ended(self, call: Callback) -> None:
        with self._lock:
            if self.admitted.pop(call, False):
                self._has_suspect = False
        self.start_some()

    def start_some(self) -> None:
        with self._lock:
            ready = list(iter(self._next, None))
        for call, note in ready:
            if note is None:
                self._executor.submit(call)
            else:
                self._workers.submit(functools.partial(note, call))

    def _next(self) -> tuple[Callback, _Note | None] | None:
        while len(self.admitted) < self._limit and not self._executor.draining:
            line = self._suspects if self._suspects and not self._has_suspect else self._plain
            if not line:
                break
            call, _ = line[0]
            if call.cancelled:
                line.popleft()
            elif call.is_paused:
                line.popleft()
                self._workers.submit(functools.partial(call.actor.put_off, call))
            elif self.spend_token is None or self.spend_token():
                is_suspect = line is self._suspects
                self.admitted[call] = is_suspect
                self._has_suspect |= is_suspect
                return line.popleft()
            else:
                break
        return None
