"""The reply to an `ask`."""

from __future__ import annotations

import queue
import sys
from collections.abc import Callable, Generator
from threading import get_ident
from typing import Any, Protocol, TypeVar

import pykka

from supervisors.actors.awaiting import current_step
from supervisors.actors.lifetime import Lifetime
from supervisors.actors.pykka_compat import has_get_hook
from supervisors.actors.waiting import Waiters, block, suspend, wake_all
from supervisors.errors import Deadlock

T = TypeVar("T")

blocked_on: dict[object, Future[Any]] = {}
"""The reply that each thread is waiting for, by its id, and each `AsyncStep`."""


class Responder(Protocol):
    """The inbox that a question was put in."""

    def runs_on_this_thread(self) -> bool: ...
    def awaits_on_this_thread(self) -> bool:
        """Is its actor in an `async def` on the event loop that the caller is on?"""


def loop_deadlock(asked: object) -> Deadlock:
    return Deadlock(
        f"waiting for {asked} blocks the event loop that an `async def` of an actor needs first. "
        "Use `await ref.ask(message, block=False)`, or make the call in `asyncio.to_thread`"
    )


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
            self._forbid_own_reply()
            thread, step = get_ident(), current_step.get()
            blocked_on[thread] = self
            if is_in_step := step is not None and step.is_current():
                blocked_on[step] = self
            try:
                # Read after `blocked_on` is set, which an actor reads after it begins to await.
                is_hopeless = self.asked is not None and self.asked.awaits_on_this_thread()
                if is_hopeless and timeout != 0:
                    raise loop_deadlock(self.asked)
                if not block(self._waiters, self._is_ready, timeout):
                    raise pykka.Timeout(f"{timeout} seconds")
            finally:
                blocked_on.pop(thread, None)
                if is_in_step:
                    del blocked_on[step]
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

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call it on the thread that sets the outcome, or now."""
        self._waiters.append(callback)
        if self._outcomes:
            wake_all(self._waiters)

    def has_outcome(self) -> bool:
        return bool(self._outcomes)

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    def _is_ready(self) -> bool:
        return bool(self._outcomes) or has_get_hook(self)

    def _forbid_own_reply(self) -> None:
        if self.asked is not None and self.asked.runs_on_this_thread():
            raise Deadlock(
                f"waiting here for {self.asked} would never end, since this thread is the one "
                "that must answer. Use tell(), or pass the future on without calling get()"
            )

    async def _awaited(self) -> T:
        import asyncio

        if (step := current_step.get()) is None or not step.is_current() or self._is_ready():
            await suspend(self._waiters, self._is_ready)
        else:  # To a manual clock an actor that awaits a reply is idle.
            self._forbid_own_reply()
            self._waiters.append(step.mark_busy)
            step.mark_idle_unless(self._is_ready)
            blocked_on[step] = self
            try:
                await suspend(self._waiters, self._is_ready)
            finally:
                del blocked_on[step]
                step.mark_busy()
        # The hook of `map`, `join` and their like blocks on other futures.
        return self.get() if self._outcomes else await asyncio.to_thread(self.get)


class DeferredReply:
    """The answer to an `ask`, to be given later from any thread. Only the first one counts."""

    def __init__(self, reply: pykka.Future[Any] | None, actor: Lifetime) -> None:
        self._reply, self._actor = reply, actor
        if reply is not None:
            actor.watch(self, self._on_actor_end)

    def set(self, value: Any = None) -> None:
        self._answer(value, None)

    def set_exception(self, error: BaseException) -> None:
        if not isinstance(error, BaseException):
            raise TypeError(f"set_exception() got {error!r}: pass an exception")
        self._answer(None, error)

    def _on_actor_end(self, _reason: object) -> None:
        self._answer(None, pykka.ActorDeadError(f"{self._actor} stopped before it replied"))

    def _answer(self, value: Any, error: BaseException | None) -> None:
        if self._reply is not None:
            answer(self._reply, value, error)
            self._actor.unwatch(self)


def failed_ask(error: BaseException, block: bool) -> Future[Any]:
    """As `ask` answers: it raises the error, or without `block` returns a future that will."""
    if block:
        raise error
    (reply := Future[Any]()).offer(None, error)
    return reply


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
