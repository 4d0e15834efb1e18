"""The two kinds of subscription: one tells an actor, and the other is itself a mailbox."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import pykka

from supervisors import MailboxFull
from supervisors.lowlevel import (
    Reason,
    backlog_of,
    fork_safe_lock,
    guarded,
    lasting,
    lifetime_of,
    tell_past_limit,
    wake_all,
)
from tasc.errors import BacklogFull, InvalidSetting, TascError
from tasc.settings.options import check_timeout
from tasc.subscriptions.events import Emitted, Lagged, Stopped, TaskFailed
from tasc.subscriptions.receiver import Receiver, Source
from tasc.subscriptions.subscription import DEFAULT_BUFFER, Delivery

_EMPTY: deque[Any] = deque(maxlen=0)  # A deque is heavy, and many mailboxes never need one.
_NO_ENTRY = object()
_DETACHED_LOCK = fork_safe_lock()  # Detached mailboxes get no messages, so they can share one.


class _Gap(NamedTuple):
    """Marks lost messages in a mailbox. It is no `Lagged`, since a task may emit one of those."""

    missed: int
    is_readers: bool
    """True if the reader fell behind, and false if the node could not get them from its store."""


_ONE_DROPPED = _Gap(1, is_readers=True)


def key_of(subscriber: object) -> object:
    """What identifies a subscriber, across its restarts too."""
    return subscriber.key if isinstance(subscriber, Receiver) else lasting(_ref(subscriber))[0]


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
        delivery = self.delivery
        limit = delivery.limit
        if limit is not None and len(self._backlog) >= limit:
            self.note_gap(1)
            return
        if delivery.events:
            message = Emitted(self._source.name, task_id, seq, message)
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
        self._source.unsubscribe(self)

    def _tell_of_gap(self, tell: Callable[[object], object]) -> None:
        missed = self._missed
        tell(Lagged(missed))
        self._missed -= missed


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
            self._put(Emitted(self._source.name, task_id, seq, message) if is_event else message)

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
            self._source.await_end(self)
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
