"""An actor's `async def` handler or hook, while it is awaited."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from supervisors.actors.loop import AnyCoroutine, EventLoop, cancel_soon
from supervisors.actors.workers import Workers
from supervisors.locks import guarded

if TYPE_CHECKING:
    import asyncio

Outcome = Callable[[Any, BaseException | None], object]

current_step: ContextVar[AsyncStep | None] = ContextVar("supervisors_step", default=None)


class AsyncStep:
    """The actor's turn lasts until `then(value, error)` has run, but holds no thread meanwhile."""

    def __init__(
        self, coroutine: AnyCoroutine, loop: EventLoop, workers: Workers, then: Outcome
    ) -> None:
        self.loop = loop
        self._coroutine, self._workers, self._then = coroutine, workers, then
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelled = self._is_over = False
        # A late `mark_busy` must not follow the end, or a manual clock would wait for ever.
        self._lock = guarded(threading.Lock())

    def start(self) -> None:
        self.mark_busy()
        (context := Context()).run(current_step.set, self)
        self.loop.run(self, self._coroutine, context)

    def cancel(self) -> None:
        """From any thread, also before the start."""
        self._is_cancelled = True
        if (task := self._task) is not None:
            cancel_soon(task)

    def is_current(self) -> bool:
        """Is the caller this very coroutine, and not a task that it has started?"""
        return self.loop.is_current() and sys.modules["asyncio"].current_task() is self._task

    def mark_busy(self) -> None:
        """For a manual clock."""
        with self._lock:
            if not self._is_over:
                self._workers.hold(self)

    def mark_idle_unless(self, is_answered: Callable[[], bool]) -> None:
        with self._lock:  # Whoever answers calls `mark_busy` afterwards.
            if not is_answered():
                self._workers.release(self)

    def on_awaiting(self, coroutine: AnyCoroutine, task: asyncio.Task[Any]) -> None:
        self._task = task
        if self._is_cancelled:  # Read after the task is set, which `cancel` reads last.
            coroutine.close()
            raise sys.modules["asyncio"].CancelledError

    def on_awaited(self, value: object, error: BaseException | None) -> None:
        self._workers.submit(lambda: self._then(value, error))
        with self._lock:
            self._is_over, self._task = True, None
            self._workers.release(self)
