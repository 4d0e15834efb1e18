"""The reply to an `ask`."""

from __future__ import annotations

import queue
import sys
from collections.abc import Generator
from threading import get_ident
from typing import Any, Protocol, TypeVar

import pykka

from supervisors.actors.pykka_compat import has_get_hook
from supervisors.actors.waiting import Waiters, block, suspend, wake_all
from supervisors.errors import Deadlock

T = TypeVar("T")

blocked_on: dict[int | None, Future[Any]] = {}
"""The reply that each thread is waiting for, by thread id."""


class Responder(Protocol):
    """The inbox that a question was put in."""

    def runs_on_this_thread(self) -> bool: ...


class Future(pykka.Future[T]):
    """A `pykka.Future` that can be awaited without blocking the event loop."""

    def __init__(self, asked: Responder | None = None) -> None:
        super().__init__()
        self.asked = asked
        # A reply can race the actor's death. Both are appended, and the first one counts.
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._waiters: Waiters = []

    def get(self, *, timeout: float | None = None) -> T:
        if not self._is_ready():
            if self.asked is not None and self.asked.runs_on_this_thread():
                raise Deadlock(
                    f"waiting here for {self.asked} would never end, since this thread is the one "
                    "that must answer. Use tell(), or pass the future on without calling get()"
                )
            thread = get_ident()
            blocked_on[thread] = self
            try:
                if not block(self._waiters, self._is_ready, timeout):
                    raise pykka.Timeout(f"{timeout} seconds")
            finally:
                blocked_on.pop(thread, None)
        if not self._outcomes:
            return super().get(timeout=timeout)
        value: T
        value, error = self._outcomes[0]
        if error is not None:
            raise error
        return value

    def set(self, value: T | None = None) -> None:
        if has_get_hook(self) or not self.offer(value, None):
            raise queue.Full

    def set_exception(self, exc_info: Any = None) -> None:
        kind, error, traceback = exc_info or sys.exc_info()
        assert kind is not None, "set_exception() needs an exception"
        error = (kind() if error is None else error).with_traceback(traceback)
        if has_get_hook(self) or not self.offer(None, error):
            raise queue.Full

    def set_get_hook(self, func: Any) -> None:
        if self._outcomes:
            raise queue.Full
        super().set_get_hook(func)
        wake_all(self._waiters)

    def offer(self, value: Any, error: BaseException | None) -> bool:
        """Set the outcome unless there is one. Says whether this one counts."""
        outcome = (value, error)
        self._outcomes.append(outcome)
        wake_all(self._waiters)
        return self._outcomes[0] is outcome

    def has_outcome(self) -> bool:
        return bool(self._outcomes)

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    def _is_ready(self) -> bool:
        return bool(self._outcomes) or has_get_hook(self)

    async def _awaited(self) -> T:
        import asyncio

        await suspend(self._waiters, self._is_ready)
        # The hook of `map`, `join` and their like blocks on other futures.
        return self.get() if self._outcomes else await asyncio.to_thread(self.get)


def is_settled(reply: pykka.Future[Any] | None) -> bool:
    return isinstance(reply, Future) and reply.has_outcome()


def answer(reply: pykka.Future[Any], value: Any, error: BaseException | None = None) -> None:
    """Settle any kind of pykka future, unless it is settled already."""
    if isinstance(reply, Future):
        reply.offer(value, error)
        return
    try:
        if error is None:
            reply.set(value)
        else:
            reply.set_exception((type(error), error, error.__traceback__))
    except queue.Full:
        return
