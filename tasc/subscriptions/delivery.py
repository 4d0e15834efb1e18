"""The two kinds of subscription: one tells an actor, and the other is itself a mailbox."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import pykka

from supervisors.lowlevel import (
    Reason,
    backlog_gauge,
    fork_safe_lock,
    lasting,
    lifetime_of,
    wake_all,
)
from tasc.errors import InvalidSetting
from tasc.subscriptions.events import Emitted, Lagged, Stopped, TaskFailed
from tasc.subscriptions.subscription import Delivery, Subscription, check_timeout
from tasc.tasks.results import NOTHING

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler
    from tasc.tasks.task import Task

_EMPTY: deque[Any] = deque(maxlen=0)  # A deque is heavy, and many mailboxes never need one.
_SELDOM_USED = fork_safe_lock()  # One for all the mailboxes that get no messages.


def key_of(subscriber: object) -> object:
    """What identifies a subscriber, across its restarts too."""
    return subscriber._key if isinstance(subscriber, Subscription) else lasting(_ref(subscriber))[0]


def _ref(subscriber: object) -> pykka.ActorRef[Any]:
    if not isinstance(subscriber, pykka.ActorRef):
        remedy = "pass the pykka.ActorRef that start() returned, or self.actor_ref in an actor"
        raise InvalidSetting("subscriber", subscriber, remedy)
    return subscriber


class ActorSubscription(Subscription[Any]):
    """Tells an actor. One that is `buffer` messages behind loses the newest."""

    __slots__ = ("_backlog", "_incarnation", "_lifetime", "_missed")
    _key: pykka.ActorRef[Any]

    def __init__(
        self, scheduler: Scheduler, task_id: Hashable, delivery: Delivery, subscriber: Any
    ) -> None:
        super().__init__(scheduler, task_id, delivery)
        self._key, self._lifetime = lasting(_ref(subscriber))
        self._backlog = backlog_gauge(self._key)
        self._missed = 0
        self._incarnation: object = None
        if self._key is not subscriber:
            self._incarnation = lifetime_of(subscriber)

    def follow_subscriber(self) -> None:
        """Close when the subscriber ends for good, which may be now."""
        self._lifetime.watch(self, self._on_subscriber_end)
        if self._ending is not None:  # It ended before the watch was in place.
            self._lifetime.unwatch(self)

    def continues(self, earlier: Subscription[Any]) -> bool:
        """Is this a restarted actor asking again, in `on_start` say, for what it still has?"""
        assert isinstance(earlier, ActorSubscription)
        if self._incarnation is None or earlier._incarnation in (None, self._incarnation):
            return False
        earlier._incarnation = self._incarnation
        return True

    def _on_subscriber_end(self, _reason: Reason) -> None:
        self._scheduler.remove(self)

    def _deliver(self, task: Task) -> None:
        if not self._is_open:
            return
        delivery = self._delivery
        if delivery.buffer is not None and self._backlog() >= delivery.buffer:
            self._note_gap(1)
        elif delivery.events:
            self._tell(Emitted(self._scheduler.name, task.id, task.seq, task.message))
        else:
            try:
                self._key.tell(task.message)
            except pykka.ActorDeadError:
                return

    def _notify(self, notice: TaskFailed | Stopped) -> None:
        is_final = isinstance(notice, TaskFailed) and (notice.evicted or not self._is_admitted)
        if self._delivery.events or is_final:
            self._tell(notice)

    def _note_gap(self, missed: int) -> None:
        self._missed += missed
        self._count_lost(missed)

    def _end(self, reason: Reason) -> None:
        super()._end(reason)
        self._lifetime.unwatch(self)

    def _tell(self, event: object) -> None:
        missed, self._missed = self._missed, 0
        with contextlib.suppress(pykka.ActorDeadError):
            if missed and self._delivery.events:
                self._key.tell(Lagged(missed))
            self._key.tell(event)


class MailboxSubscription(Subscription[Any]):
    """Keeps the newest `buffer` messages, and every notice, for `get`."""

    __slots__ = ("_lock", "_queue", "_spared")

    def __init__(
        self, scheduler: Scheduler, task_id: Hashable, delivery: Delivery, detached: bool
    ) -> None:
        Subscription.__init__(self, scheduler, task_id, delivery)
        self._queue = _EMPTY
        self._spared = _EMPTY
        """Notices that were older than a dropped message, and the `Lagged` among them."""
        # A reader must not get between a drop and its `Lagged`.
        self._lock = _SELDOM_USED if detached else threading.Lock()

    def get(self, timeout: float | None = None) -> Any:
        self._check_may_block(timeout, "get")
        deadline = None if timeout is None else time.monotonic() + timeout
        while (entry := self._take()) is NOTHING:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            self._block(self._has_news, left, "get")
        return entry

    async def aget(self, timeout: float | None = None) -> Any:
        import asyncio

        check_timeout(timeout)
        await asyncio.sleep(0)  # A reader that never has to wait would starve the loop.
        async with asyncio.timeout(timeout):
            while (entry := self._take()) is NOTHING:
                await self._suspend(self._has_news, None)
        return entry

    def close(self) -> None:
        super().close()
        with self._lock:
            self._queue = self._spared = _EMPTY

    def _has_news(self) -> bool:
        # Asked at each wake-up, since a reader may have begun to wait before `init` detached it.
        if self._is_admitted and not self._is_open and self._ending is None:
            self._scheduler.await_end(self)
        return bool(self._queue or self._spared or self._ending is not None)

    def _take(self) -> Any:
        has_ended = self._ending is not None  # Read first: the last message comes before the end.
        with self._lock:
            if self._spared or self._queue:
                return (self._spared or self._queue).popleft()
        if has_ended:
            raise self._final_error()
        return NOTHING

    def _deliver(self, task: Task) -> None:
        if not self._is_open:
            return
        if self._delivery.events:
            self._put(Emitted(self._scheduler.name, task.id, task.seq, task.message))
        else:
            self._put(task.message)

    def _notify(self, notice: TaskFailed | Stopped) -> None:
        if self._delivery.events and (self._is_open or not self._is_admitted):
            self._put(notice, is_message=False)

    def _note_gap(self, missed: int) -> None:
        if self._delivery.events:
            self._put(Lagged(missed), is_message=False)
        self._count_lost(missed)

    def _put(self, entry: object, is_message: bool = True) -> None:
        buffer, lost = self._delivery.buffer, False
        with self._lock:
            if self._queue is _EMPTY:
                self._queue = deque()
            while is_message and buffer is not None and len(self._queue) >= buffer:
                lost |= self._drop_oldest()
            self._queue.append(entry)
        if lost:
            self._count_lost(1)
        if self._waiters:
            wake_all(self._waiters)

    def _drop_oldest(self) -> bool:
        """Make room. Says whether that cost a message."""
        oldest = self._queue.popleft()
        if not self._delivery.events:
            return True
        if self._spared is _EMPTY:
            self._spared = deque()
        spared, is_message = self._spared, type(oldest) is Emitted
        entry = Lagged(1) if is_message else oldest
        if type(entry) is Lagged and spared and type(spared[-1]) is Lagged:
            entry = Lagged(spared.pop().missed + entry.missed)
        spared.append(entry)
        return is_message
