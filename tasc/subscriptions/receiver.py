"""A subscription as its scheduler sees it: waiting for `init`, open, and then ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from supervisors.lowlevel import (
    Reason,
    Waiters,
    block,
    creation_lock,
    run_shielded,
    safe_repr,
    summary,
    suspend,
    wake_all,
)
from tasc.errors import InitFailed, TascError, TaskEnded, TaskEvicted
from tasc.execution.env import ExecutionEnv
from tasc.settings.options import check_timeout
from tasc.subscriptions.events import Stopped, TaskFailed
from tasc.subscriptions.subscription import Delivery, Subscription


class Source(Protocol):
    """The part of a scheduler that a subscription receives from."""

    name: str
    execution: ExecutionEnv

    def unsubscribe(self, receiver: Receiver) -> None: ...
    def await_end(self, receiver: Receiver) -> None: ...
    def count_lost(self, task_id: Hashable, count: int) -> None: ...


class Receiver(Subscription[Any]):
    """The scheduler calls the methods that `Subscription` lacks, under the task's lock."""

    __slots__ = (
        "_source",
        "_waiters",
        "delivery",
        "end_reason",
        "is_admitted",
        "is_open",
        "join",
        "key",
        "owed",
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
        self.owed: set[Hashable] | None = None
        """The tasks whose last message a new listener has yet to get."""
        self._source = source
        self._waiters: Waiters | None = None

    def __repr__(self) -> str:
        return f"<Subscription to {self.subject}{'' if self.end_reason is None else ', ended'}>"

    @property
    def subject(self) -> str:
        return f"task {safe_repr(self.task_id)} of scheduler {self._source.name!r}"

    def ready(self, timeout: float | None = None) -> bool:
        self._block(self._is_settled, timeout, "ready")
        return self._raise_unless_admitted()

    async def aready(self, timeout: float | None = None) -> bool:
        await self._suspend(self._is_settled, timeout)
        return self._raise_unless_admitted()

    def close(self) -> None:
        if self.end_reason is None and not self._source.execution.is_inherited:
            run_shielded(self._source.unsubscribe, self)

    # The scheduler's side

    def attach(self, task: object, join: object) -> None:
        self.task, self.join = task, join

    def move_to(self, source: Source) -> None:
        self._source = source

    def follow_subscriber(self) -> None:
        """The scheduler has accepted it. No lock is held."""

    def continues(self, earlier: Receiver) -> bool:
        """Is this a restarted actor asking again, in `on_start` say, for what it still has?"""
        return False

    def expect_replays(self, task_ids: Iterable[Hashable] | None) -> None:
        self.owed = None if task_ids is None else set(task_ids)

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

    def withdraw(self) -> None:
        """Take no more messages, and give up a waiting join. `end` follows."""
        self.is_open, self.join = False, None

    def forget_subscriber(self) -> None:
        self.key = self

    def deliver(self, task_id: Hashable, seq: int, message: object) -> None:
        raise NotImplementedError

    def notify(self, notice: TaskFailed | Stopped) -> None:
        """Pass on a notice, if this subscriber is one that is told of it."""
        raise NotImplementedError

    def note_gap(self, missed: int) -> None:
        """Record that messages were lost before they reached the subscriber."""
        self.dropped += missed
        self._source.count_lost(self.task_id, missed)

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
        env = self._source.execution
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

        self._source.execution.forbid_inherited()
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
