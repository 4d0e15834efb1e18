"""The two kinds of subscription: one tells an actor, and the other is itself a mailbox."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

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
from tasc.errors import InvalidSetting, TascError
from tasc.settings.options import check_timeout
from tasc.subscriptions.events import Emitted, Lagged, Stopped, TaskFailed
from tasc.subscriptions.receiver import Receiver, Source
from tasc.subscriptions.subscription import Delivery

_EMPTY: deque[Any] = deque(maxlen=0)  # A deque is heavy, and many mailboxes never need one.
_NO_ENTRY = object()
_DETACHED_LOCK = fork_safe_lock()  # Detached mailboxes get no messages, so they can share one.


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
        if delivery.buffer is not None and len(self._backlog) >= delivery.buffer:
            self.note_gap(1)
            return
        try:
            if delivery.events:
                self._tell_of_gap(self.key.tell)
                message = Emitted(self._source.name, task_id, seq, message)
            self.key.tell(message)
        except MailboxFull:
            self.note_gap(1)
        except pykka.ActorDeadError:
            return

    def notify(self, notice: TaskFailed | Stopped) -> None:
        is_final = isinstance(notice, TaskFailed) and (notice.evicted or not self.is_admitted)
        if self.delivery.events or is_final:
            tell = functools.partial(tell_past_limit, self.key)
            self._tell_of_gap(tell)
            tell(notice)

    def note_gap(self, missed: int) -> None:
        self._missed += missed
        super().note_gap(missed)

    def end(self, reason: Reason) -> None:
        super().end(reason)
        self._lifetime.unwatch(self)

    def __call__(self, _reason: Reason) -> None:
        """The subscriber has ended. It is its own watcher, which saves each task an object."""
        self._source.unsubscribe(self)

    def _tell_of_gap(self, tell: Callable[[object], object]) -> None:
        if (missed := self._missed) and self.delivery.events:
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
        """Notices that were older than a dropped message, and the `Lagged` among them."""
        # A reader must not get between a drop and its `Lagged`.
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
        if self.delivery.events:
            self._put(Lagged(missed), is_message=False)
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
            if self._spared or self._queue:
                return (self._spared or self._queue).popleft()
        if has_ended:
            raise self._final_error()
        return _NO_ENTRY

    def _put(self, entry: object, is_message: bool = True) -> None:
        buffer, lost = self.delivery.buffer, False
        with self._lock:
            if self._queue is _EMPTY:
                self._queue = deque()
            if is_message and buffer is not None and len(self._queue) >= buffer:
                # Not `while`: on 3.13, a Ctrl-C at its condition would leave the lock held.
                for _ in range(len(self._queue) - buffer + 1):
                    lost |= self._drop_oldest()
            self._queue.append(entry)
        if lost:
            super().note_gap(1)
        if self._waiters:
            wake_all(self._waiters)

    def _drop_oldest(self) -> bool:
        """Make room. Says whether that cost a message."""
        oldest = self._queue.popleft()
        if not self.delivery.events:
            return True
        if self._spared is _EMPTY:
            self._spared = deque()
        spared, is_message = self._spared, type(oldest) is Emitted
        entry = Lagged(1) if is_message else oldest
        if type(entry) is Lagged and spared and type(spared[-1]) is Lagged:
            entry = Lagged(spared.pop().missed + entry.missed)
        spared.append(entry)
        return is_message
