"""A subscriber's hold on a task. Its messages go to an actor, or wait in the subscription."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Self

from supervisors.lowlevel import Reason, Waiters, block, safe_repr, summary, suspend, wake_all
from tasc.errors import InitFailed, InvalidSetting, TascError, TaskEnded, TaskEvicted
from tasc.settings.options import count, flag, option, or_never
from tasc.subscriptions.events import Stopped, TaskFailed
from tasc.tasks.behaviour import Message

if TYPE_CHECKING:
    from tasc.tasks.scheduler import Scheduler
    from tasc.tasks.task import Join, Task


class _All:
    def __repr__(self) -> str:
        return "tasc.ALL"


ALL: Hashable = _All()
"""Stands for every task of a scheduler, present and future."""


def _buffer_size(value: object) -> object:
    return None if value is None else or_never(count(1), None)(value)


def check_timeout(timeout: object) -> None:
    if timeout is not None and not isinstance(timeout, (int, float)):
        raise InvalidSetting("timeout", timeout, "pass a number of seconds, or None for no limit")


@dataclass(frozen=True, slots=True, kw_only=True)
class Delivery:
    events: bool = option(flag, False)
    buffer: int | None = option(_buffer_size, 10_000)
    replay: bool = option(flag, False)


class Subscription(Generic[Message]):
    """What `schedule` and `subscribe` return. It stays open until closed, referenced or not."""

    __slots__ = (
        "_delivery",
        "_ending",
        "_is_admitted",
        "_is_open",
        "_join",
        "_key",
        "_owed",
        "_scheduler",
        "_task",
        "_task_id",
        "_waiters",
        "dropped",
    )

    def __init__(self, scheduler: Scheduler, task_id: Hashable, delivery: Delivery) -> None:
        self.dropped = 0
        """How many messages were lost because the subscriber was too far behind."""
        self._scheduler, self._task_id, self._delivery = scheduler, task_id, delivery
        self._key: object = self
        self._task: Task | None = None
        """The task that this keeps alive. A listener has none."""
        self._join: Join | None = None
        self._is_admitted = self._is_open = False
        self._ending: Reason | None = None
        self._owed: set[Hashable] | None = None
        """The tasks whose last message a new listener has yet to get."""
        self._waiters: Waiters = []

    def __repr__(self) -> str:
        return f"<Subscription to {self._name}{'' if self._ending is None else ', ended'}>"

    def ready(self, timeout: float | None = None) -> bool:
        """Wait for `init`, and return true. Raises `InitFailed`, `TaskEnded` or `TimeoutError`."""
        self._block(self._is_settled, timeout, "ready")
        return self._raise_unless_admitted()

    async def aready(self, timeout: float | None = None) -> bool:
        """Like `ready`, while the event loop goes on."""
        await self._suspend(self._is_settled, timeout)
        return self._raise_unless_admitted()

    def get(self, timeout: float | None = None) -> Message:
        """The next message. Raises `TimeoutError`, or after the last one `TaskEnded`.

        If the task ended badly, that is `InitFailed` or `TaskEvicted` instead.
        """
        raise self._no_mailbox()

    async def aget(self, timeout: float | None = None) -> Message:
        """Like `get`, while the event loop goes on."""
        raise self._no_mailbox()

    def close(self) -> None:
        """Leave, and drop unread messages. A task ends when its last subscriber leaves."""
        if not self._scheduler.executor.env.is_inherited:
            self._scheduler.remove(self)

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

    # The scheduler's side. It holds the task's lock.

    def _admit(self, receives: bool = True) -> None:
        self._join = None
        if self._ending is None:
            self._is_open, self._is_admitted = receives, True
            wake_all(self._waiters)

    def _deliver(self, task: Task) -> None:
        """Pass on the task's last message."""
        raise NotImplementedError

    def _notify(self, notice: TaskFailed | Stopped) -> None:
        """Pass on a notice, if this subscriber is one that is told of it."""
        raise NotImplementedError

    def _note_gap(self, missed: int) -> None:
        """Record that messages were lost before they reached this node."""
        raise NotImplementedError

    def _end(self, reason: Reason) -> None:
        if self._ending is None:  # First: admitted, shut and not ended would read as detached.
            self._ending = reason
        self._is_open = False
        wake_all(self._waiters)

    def _count_lost(self, missed: int) -> None:
        self.dropped += missed
        self._scheduler.stats.dropped(self, missed)

    # Waiting

    @property
    def _name(self) -> str:
        return f"task {safe_repr(self._task_id)} of scheduler {self._scheduler.name!r}"

    def _is_settled(self) -> bool:
        return self._is_admitted or self._ending is not None

    def _raise_unless_admitted(self) -> bool:
        if not self._is_admitted:
            raise self._final_error()
        return True

    def _final_error(self) -> TascError:
        cause = self._ending
        if not isinstance(cause, BaseException):
            return TaskEnded(f"the subscription to {self._name} has ended")
        error: TascError
        if self._is_admitted:
            error = TaskEvicted(f"{self._name} was evicted after {summary(cause)}")
        else:
            error = InitFailed(f"{self._name} could not be initialised: {summary(cause)}")
        error.__cause__ = cause
        return error

    def _no_mailbox(self) -> TascError:
        return TascError("these messages go to an actor; leave out subscriber= to read them here")

    def _check_may_block(self, timeout: float | None, name: str) -> None:
        env = self._scheduler.executor.env
        env.forbid_inherited()
        if timeout is not None:
            check_timeout(timeout)
        if timeout != 0:
            env.loop.forbid_blocking(f"{name}()", f"await a{name}()")

    def _block(self, ready: Callable[[], object], timeout: float | None, name: str) -> None:
        self._check_may_block(timeout, name)
        deadline = None if timeout is None else time.monotonic() + timeout
        while not ready():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                raise TimeoutError(f"nothing came from {self._name} in time")
            block(self._waiters, ready, left)

    async def _suspend(self, ready: Callable[[], object], timeout: float | None) -> None:
        import asyncio

        self._scheduler.executor.env.forbid_inherited()
        check_timeout(timeout)
        async with asyncio.timeout(timeout):
            while not ready():
                await suspend(self._waiters, ready)
