"""How a task's messages reach a reader or an actor.

Users hold a `Subscription`, and its scheduler sees it as a `Receiver`. There are two kinds: one
tells an actor, and the other is itself a mailbox.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
)

import pykka

from supervisors import MailboxFull
from supervisors.lowlevel import (
    Reason,
    Waiters,
    backlog_of,
    block,
    creation_lock,
    fork_safe_lock,
    guarded,
    lasting,
    lifetime_of,
    run_shielded,
    safe_repr,
    summary,
    suspend,
    tell_past_limit,
    wake_all,
)
from tasc.errors import BacklogFull, InitFailed, InvalidSetting, TascError, TaskEnded, TaskEvicted
from tasc.execution.env import ExecutionEnv
from tasc.options import check_timeout, count, flag, option, or_never

if TYPE_CHECKING or sys.version_info < (3, 13):
    from typing_extensions import TypeVar
else:
    from typing import TypeVar

Message = TypeVar("Message", default=Any)

DEFAULT_BUFFER = 10_000
_EMPTY: deque[Any] = deque(maxlen=0)  # A deque is heavy, and many mailboxes never need one.
_NO_ENTRY = object()
_DETACHED_LOCK = fork_safe_lock()  # Detached mailboxes get no messages, so they can share one.


@dataclass(frozen=True, slots=True)
class Emitted(Generic[Message]):
    """A task's message. `seq` counts them from 1."""

    scheduler: str
    task_id: Hashable
    seq: int
    message: Message


@dataclass(frozen=True, slots=True)
class TaskFailed:
    """An `init` failed, or the task crashed. `evicted` says that it will not be restarted."""

    scheduler: str
    task_id: Hashable
    phase: Literal["init", "run"]
    reason: BaseException
    evicted: bool


@dataclass(frozen=True, slots=True)
class Stopped:
    """The task has ended, and no message follows."""

    scheduler: str
    task_id: Hashable


@dataclass(frozen=True, slots=True)
class Lagged:
    """This many messages were lost at this point."""

    missed: int


Event: TypeAlias = Emitted[Message] | TaskFailed | Stopped | Lagged


class _All:
    def __repr__(self) -> str:
        return "tasc.ALL"


ALL: Hashable = _All()
"""Stands for every task of a scheduler, present and future."""


def _buffer_size(value: object) -> object:
    return None if value is None else or_never(count(1), None)(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Delivery:
    events: bool = option(flag, False)
    buffer: int | Literal["default"] | None = option(_buffer_size, "default")
    replay: bool = option(flag, False)

    @property
    def limit(self) -> int | None:
        """How many unread messages are kept, or `None` for all."""
        return DEFAULT_BUFFER if self.buffer == "default" else self.buffer

    @property
    def accepts_losses(self) -> bool:
        """A subscriber that chose a limit, and asked for no events, is not told of a gap."""
        return isinstance(self.buffer, int) and not self.events


class DeliveryOptions(TypedDict, total=False):
    """The keywords of `Delivery`, but for `events`, which decides the type of the messages."""

    buffer: int | Literal["never"] | None
    replay: bool


class Subscription(Generic[Message]):
    """What `schedule` and `subscribe` return. It stays open until closed, referenced or not."""

    __slots__ = ("dropped",)
    dropped: int
    """How many messages were lost because the subscriber was too far behind."""

    def ready(self, timeout: float | None = None) -> bool:
        """Wait for `init`, and return true. Raises `InitFailed`, `TaskEnded` or `TimeoutError`."""
        raise NotImplementedError

    async def aready(self, timeout: float | None = None) -> bool:
        """Like `ready`, while the event loop goes on."""
        raise NotImplementedError

    def get(self, timeout: float | None = None) -> Message:
        """The next message. Raises `TimeoutError`, or after the last one `TaskEnded`.

        If the task ended badly, that is `InitFailed` or `TaskEvicted` instead.
        At a gap it raises `BacklogFull` once, unless `events` or a numeric `buffer` was given.
        """
        raise NotImplementedError

    async def aget(self, timeout: float | None = None) -> Message:
        """Like `get`, while the event loop goes on."""
        raise NotImplementedError

    def close(self) -> None:
        """Leave, and drop unread messages. A task ends when its last subscriber leaves."""
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return self.get()
        except TaskEnded:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.aget()
        except TaskEnded:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Source(Protocol):
    """The part of a scheduler that a subscription receives from."""

    name: str
    execution: ExecutionEnv

    def unsubscribe(self, receiver: Receiver) -> None: ...
    def await_end(self, receiver: Receiver) -> None: ...
    def count_lost(self, task_id: Hashable, count: int) -> None: ...


class Receiver(Subscription[Any]):
    """It waits for `init`, is open, and then has ended.

    The scheduler sets its fields, and calls what `Subscription` lacks, under the task's lock.
    """

    __slots__ = (
        "_waiters",
        "delivery",
        "end_reason",
        "is_admitted",
        "is_open",
        "is_replaying",
        "join",
        "key",
        "newest",
        "source",
        "task",
        "task_id",
    )

    def __init__(self, source: Source, task_id: Hashable, delivery: Delivery) -> None:
        self.dropped = 0
        self.task_id, self.delivery = task_id, delivery
        self.key: Any = self
        """What identifies the subscriber: this subscription, or an actor's ref."""
        self.task: Any = None
        """The scheduler's record of the task that this keeps alive. A listener has none."""
        self.join: Any = None
        """The scheduler's record of the `schedule`, until its `init` has returned."""
        self.is_admitted = self.is_open = False
        self.end_reason: Reason | None = None
        self.newest: dict[Hashable, tuple[int, int]] | None = None
        """For a listener with `replay`: the epoch and number of the last message from each task."""
        self.is_replaying = True
        self.source = source
        self._waiters: Waiters | None = None

    def __repr__(self) -> str:
        return f"<Subscription to {self.subject}{'' if self.end_reason is None else ', ended'}>"

    @property
    def subject(self) -> str:
        return f"task {safe_repr(self.task_id)} of scheduler {self.source.name!r}"

    def ready(self, timeout: float | None = None) -> bool:
        self._block(self._is_settled, timeout, "ready")
        return self._raise_unless_admitted()

    async def aready(self, timeout: float | None = None) -> bool:
        await self._suspend(self._is_settled, timeout)
        return self._raise_unless_admitted()

    def close(self) -> None:
        if self.end_reason is None and not self.source.execution.is_inherited:
            run_shielded(self.source.unsubscribe, self)

    # The scheduler's side

    def follow_subscriber(self) -> None:
        """The scheduler has accepted it. No lock is held."""

    def continues(self, earlier: Receiver) -> bool:
        """Is this a restarted actor asking again, in `on_start` say, for what it still has?"""
        return False

    def open(self) -> None:
        self.is_open = self.end_reason is None

    @property
    def only_starts_the_task(self) -> bool:
        """True for a detached join that no actor receives from."""
        is_detached = self.join is not None and self.join.detached
        return is_detached and (self.key is self or self.end_reason is not None)

    def admit(self, keeps_join: bool = False) -> None:
        receives = not self.only_starts_the_task
        if not keeps_join:
            self.join = None
        if self.end_reason is None:
            self.is_open, self.is_admitted = receives, True
            wake_all(self._waiters)

    def deliver(self, task_id: Hashable, seq: int, message: object) -> None:
        raise NotImplementedError

    def notify(self, notice: TaskFailed | Stopped) -> None:
        """Pass on a notice, if this subscriber is one that is told of it."""
        raise NotImplementedError

    def replay(self, task_id: Hashable, epoch: int, seq: int, message: object) -> None:
        """Deliver a task's last message, unless it has none, or a newer one has come."""
        if seq and self.newest is not None and task_id not in self.newest:
            self.newest[task_id] = epoch, seq
            self.deliver(task_id, seq, message)

    def end_replay(self, may_be_ahead: bool) -> None:
        """What a store replays may be ahead of the messages that are on their way."""
        self.is_replaying = False
        if not may_be_ahead:
            self.newest = None

    def has_had(self, task_id: Hashable, epoch: int, seq: int) -> bool:
        """Asked before a new message is delivered."""
        newest = self.newest if self.newest is not None else {}
        last_epoch, last_seq = newest.get(task_id, (None, 0))
        if last_epoch == epoch and seq <= last_seq:
            return True
        if self.is_replaying:
            newest[task_id] = epoch, seq
        else:
            newest.pop(task_id, None)
        return False

    def note_gap(self, missed: int) -> None:
        """Record that messages were lost before they reached the subscriber."""
        self.dropped += missed
        self.source.count_lost(self.task_id, missed)

    def end(self, reason: Reason) -> None:
        # Set the reason before closing. A reader that sees "closed, no reason" takes this for a
        # detached subscription.
        if self.end_reason is None:
            self.end_reason = reason
        self.is_open = False
        wake_all(self._waiters)

    # Waiting

    def _is_settled(self) -> bool:
        return self.is_admitted or self.end_reason is not None

    def _raise_unless_admitted(self) -> bool:
        if not self.is_admitted:
            raise self._final_error()
        return True

    def _final_error(self) -> TascError:
        cause = self.end_reason
        if not isinstance(cause, BaseException):
            return TaskEnded(f"the subscription to {self.subject} has ended")
        error: TascError
        if self.is_admitted:
            error = TaskEvicted(f"{self.subject} was evicted after {summary(cause)}")
        else:
            error = InitFailed(f"{self.subject} could not be initialised: {summary(cause)}")
        error.__cause__ = cause
        return error

    def _check_may_block(self, timeout: float | None, name: str) -> None:
        env = self.source.execution
        env.forbid_inherited()
        if timeout is not None:
            check_timeout(timeout)
        if timeout != 0:
            env.forbid_blocking(f"{name}()", f"await a{name}()")

    def _block(self, ready: Callable[[], object], timeout: float | None, name: str) -> None:
        self._check_may_block(timeout, name)
        deadline = None if timeout is None else time.monotonic() + timeout
        while not ready():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                raise TimeoutError(f"nothing came from {self.subject} in time")
            block(self._ensure_waiters(), ready, left)

    async def _suspend(self, ready: Callable[[], object], timeout: float | None) -> None:
        import asyncio

        self.source.execution.forbid_inherited()
        check_timeout(timeout)
        async with asyncio.timeout(timeout):
            while True:  # On 3.13, a Ctrl-C at a loop's condition would leave the timeout armed.
                if ready():
                    return
                await suspend(self._ensure_waiters(), ready)

    def _ensure_waiters(self) -> Waiters:
        with creation_lock:
            if self._waiters is None:
                self._waiters = []
            return self._waiters


def key_of(subscriber: object) -> object:
    """What identifies a subscriber, across its restarts too."""
    if isinstance(subscriber, Receiver):
        return subscriber.key
    key, _ = lasting(_ref(subscriber))
    return key


def _ref(subscriber: object) -> pykka.ActorRef[Any]:
    if not isinstance(subscriber, pykka.ActorRef):
        remedy = "pass the pykka.ActorRef that start() returned, or self.actor_ref in an actor"
        raise InvalidSetting("subscriber", subscriber, remedy)
    return subscriber


class ActorSubscription(Receiver):
    """Tells an actor. One that is `buffer` messages behind loses the newest."""

    __slots__ = ("_backlog", "_incarnation", "_lifetime", "_missed")

    def __init__(
        self, source: Source, task_id: Hashable, delivery: Delivery, subscriber: Any
    ) -> None:
        super().__init__(source, task_id, delivery)
        self.key, self._lifetime = lasting(_ref(subscriber))
        self._backlog = backlog_of(self.key)
        self._missed = 0
        self._incarnation = None if self.key is subscriber else lifetime_of(subscriber)

    def get(self, timeout: float | None = None) -> NoReturn:
        raise TascError("these messages go to an actor; leave out subscriber= to read them here")

    async def aget(self, timeout: float | None = None) -> NoReturn:
        self.get()

    def follow_subscriber(self) -> None:
        """Close when the subscriber ends for good, which may be now."""
        self._lifetime.watch(self, self)
        if self.end_reason is not None:  # It ended before the watch was in place.
            self._lifetime.unwatch(self)

    def continues(self, earlier: Receiver) -> bool:
        assert isinstance(earlier, ActorSubscription)
        return self._incarnation is not None and earlier.pass_to(self._incarnation)

    def pass_to(self, incarnation: Any) -> bool:
        """Let a later incarnation of the actor have this subscription. False if it is not later."""
        if self._incarnation in (None, incarnation):
            return False
        self._incarnation = incarnation
        return True

    def deliver(self, task_id: Hashable, seq: int, message: object) -> None:
        if not self.is_open:
            return
        delivery, backlog = self.delivery, len(self._backlog)
        # The default comes first, since each message of each task asks.
        has_room = backlog < DEFAULT_BUFFER and delivery.buffer == "default"
        if not has_room and delivery.limit is not None and backlog >= delivery.limit:
            self.note_gap(1)
            return
        if delivery.events:
            message = Emitted(self.source.name, task_id, seq, message)
        try:
            if self._missed:
                self._tell_of_gap(self.key.tell)
                tell_past_limit(self.key, message)  # The `Lagged` may have taken its place.
            else:
                self.key.tell(message)
        except MailboxFull:
            self.note_gap(1)
        except pykka.ActorDeadError:
            return

    def notify(self, notice: TaskFailed | Stopped) -> None:
        is_final = isinstance(notice, TaskFailed) and (notice.evicted or not self.is_admitted)
        is_told = self.delivery.events or is_final
        if self._missed and (is_told or isinstance(notice, Stopped)):
            self._tell_of_gap(functools.partial(tell_past_limit, self.key))
        if is_told:
            tell_past_limit(self.key, notice)

    def note_gap(self, missed: int) -> None:
        if not self.delivery.accepts_losses:
            self._missed += missed
        super().note_gap(missed)

    def end(self, reason: Reason) -> None:
        super().end(reason)
        self._lifetime.unwatch(self)

    def __call__(self, _reason: Reason) -> None:
        """The subscriber has ended. It is its own watcher, which saves each task an object."""
        self.source.unsubscribe(self)

    def _tell_of_gap(self, tell: Callable[[object], object]) -> None:
        missed = self._missed
        tell(Lagged(missed))
        self._missed -= missed


class _Gap(NamedTuple):
    """Marks lost messages in a mailbox. It is no `Lagged`, since a task may emit one of those."""

    missed: int
    is_readers: bool
    """True if the reader fell behind, and false if the node could not get them from its store."""


_ONE_DROPPED = _Gap(1, is_readers=True)


class MailboxSubscription(Receiver):
    """Keeps the newest `buffer` messages, and every notice, for `get`."""

    __slots__ = ("_lock", "_queue", "_spared")

    def __init__(
        self, source: Source, task_id: Hashable, delivery: Delivery, detached: bool
    ) -> None:
        Receiver.__init__(self, source, task_id, delivery)
        self._queue = _EMPTY
        self._spared = _EMPTY
        """Notices that were older than a dropped message, and the gaps among them."""
        # A reader must not get between a drop and its gap.
        self._lock = _DETACHED_LOCK if detached else guarded(threading.Lock())

    def get(self, timeout: float | None = None) -> Any:
        self._check_may_block(timeout, "get")
        deadline = None if timeout is None else time.monotonic() + timeout
        while (entry := self._take()) is _NO_ENTRY:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            self._block(self._has_news, left, "get")
        return entry

    async def aget(self, timeout: float | None = None) -> Any:
        import asyncio

        check_timeout(timeout)
        await asyncio.sleep(0)  # A reader that never has to wait would starve the loop.
        async with asyncio.timeout(timeout):
            while True:  # On 3.13, a Ctrl-C at a loop's condition would leave the timeout armed.
                if (entry := self._take()) is not _NO_ENTRY:
                    return entry
                await self._suspend(self._has_news, None)

    def close(self) -> None:
        super().close()
        with self._lock:
            self._queue = self._spared = _EMPTY

    def deliver(self, task_id: Hashable, seq: int, message: object) -> None:
        if self.is_open:
            is_event = self.delivery.events
            self._put(Emitted(self.source.name, task_id, seq, message) if is_event else message)

    def notify(self, notice: TaskFailed | Stopped) -> None:
        if self.delivery.events and (self.is_open or not self.is_admitted):
            self._put(notice, is_message=False)

    def note_gap(self, missed: int) -> None:
        if not self.delivery.accepts_losses:
            self._put(_Gap(missed, is_readers=False), is_message=False)
        super().note_gap(missed)

    def _has_news(self) -> bool:
        # A task forgets a detached subscription, so a reader must ask to hear of the task's end.
        # Checked at each wake-up, since the reader may have begun to wait before `init` returned.
        if self.is_admitted and not self.is_open and self.end_reason is None:
            self.source.await_end(self)
        return bool(self._queue or self._spared or self.end_reason is not None)

    def _take(self) -> Any:
        # Read before the queue, or a last message that comes with the end would be missed.
        has_ended = self.end_reason is not None
        with self._lock:
            entries = self._spared or self._queue
            entry = entries.popleft() if entries else _NO_ENTRY
            if type(entry) is _Gap and self._queue and not self.delivery.events:
                # Else a reader that stays behind might get nothing but errors.
                self._spare(self._queue.popleft())
        if type(entry) is _Gap:
            if self.delivery.events:
                return Lagged(entry.missed)
            raise self._error_at(entry)
        if entry is _NO_ENTRY and has_ended:
            raise self._final_error()
        return entry

    def _error_at(self, gap: _Gap) -> BacklogFull:
        if gap.is_readers:
            cause = f"its reader fell {DEFAULT_BUFFER:,} behind"
            remedy = "pass buffer=None to keep them all, or buffer=N to keep only the newest"
        else:
            cause = "this node could not read them from the store, or that was restored"
            remedy = "pass events=True to get a tasc.Lagged in place of this error"
        return BacklogFull(
            f"{gap.missed:,} message(s) of {self.subject} were lost here, since {cause}; "
            f"read on for the later ones, or {remedy}"
        )

    def _put(self, entry: object, is_message: bool = True) -> None:
        limit, lost = self.delivery.limit, False
        with self._lock:
            if self._queue is _EMPTY:
                self._queue = deque()
            if not is_message:
                _append_joining_gaps(self._queue, entry)
            else:
                if limit is not None and len(self._queue) >= limit:
                    # Not `while`: on 3.13, a Ctrl-C at its condition would leave the lock held.
                    for _ in range(len(self._queue) - limit + 1):
                        lost |= self._drop_oldest()
                self._queue.append(entry)
        if lost:
            super().note_gap(1)
        if self._waiters:
            wake_all(self._waiters)

    def _drop_oldest(self) -> bool:
        """Make room. Says whether that cost a message."""
        oldest = self._queue.popleft()
        if self.delivery.accepts_losses:
            return True
        is_message = type(oldest) is Emitted if self.delivery.events else type(oldest) is not _Gap
        self._spare(_ONE_DROPPED if is_message else oldest)
        return is_message

    def _spare(self, entry: object) -> None:
        if self._spared is _EMPTY:
            self._spared = deque()
        _append_joining_gaps(self._spared, entry)


def _append_joining_gaps(entries: deque[Any], entry: object) -> None:
    if type(entry) is _Gap and entries and type(entries[-1]) is _Gap:
        last = entries[-1]
        entries[-1] = _Gap(last.missed + entry.missed, last.is_readers or entry.is_readers)
    else:
        entries.append(entry)
