"""An actor's messages, and the replies to them.

Whoever holds a mailbox's *token* may handle its messages. A sender appends, and submits a turn if
the mailbox is idle; a turn puts the token back, marks the mailbox idle, and then looks at the queue
again. In that order no message is stranded. The turn takes the token, not the sender, so a sender
that was interrupted can submit again: a turn too many finds no token, and does nothing.
"""

from __future__ import annotations

import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar

import pykka

from supervisors.actors.lifetime import (
    Lifetime,
    Reason,
    Waiters,
    block,
    creation_lock,
    suspend,
    wake_all,
)
from supervisors.actors.loop import current_step
from supervisors.actors.pykka_compat import Envelope, Stop, has_get_hook
from supervisors.errors import Deadlock, MailboxFull
from supervisors.interrupts import guarded

if TYPE_CHECKING:
    from supervisors.actors.system import Runner

T = TypeVar("T")

blocked_on: dict[object, Future[Any]] = {}
"""The reply that each thread is waiting for, by its id, and each `AsyncStep`."""

# A deque weighs more than the rest of an actor, so each makes its own only when first needed.
NO_QUEUE: deque[Any] = deque(maxlen=0)


class ChildEnvelope(Envelope[Any]):
    """A message for a supervised child, whichever incarnation comes to handle it."""

    __slots__ = ()


class Action(Envelope[Any]):
    """A call of `function(actor, message)`, made in the actor's turn."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[[Any, Any], object], argument: object) -> None:
        self.function = function
        self.message = argument
        self.reply_to = None


ENVELOPES = frozenset({Envelope, ChildEnvelope, Action})


class Inbox(Lifetime):
    """What a ref puts its messages in. One who waits for a reply asks it whether that can come."""

    __slots__ = ()

    def runs_on_this_thread(self) -> bool:
        return False

    def awaits_on_this_thread(self) -> bool:
        """Is its actor in an `async def` on the event loop that the caller is on?"""
        return False


class Mailbox(Inbox):
    """A queue of bare messages and envelopes. It starts without its token."""

    # `_token` has no value. It is set while free, and `del` takes it in one atomic step.
    __slots__ = ("_is_idle", "_token", "closed", "leaving", "limit", "queue", "runner")

    def __init__(self, closed: bool = False) -> None:
        self.reason = None
        self._watchers = None
        self.queue = NO_QUEUE
        self.closed = closed
        self.leaving: Reason | None = None
        """Set once the actor is to handle no further message."""
        self.runner: Runner | None = None
        self.limit: Limit | None = None
        self._is_idle = False

    def append(self, entry: object) -> None:
        queue = self.queue
        if queue is NO_QUEUE:
            queue = self.ensure_queue()
        try:
            queue.append(entry)
            if self._is_idle:
                self._schedule()
        except BaseException:  # An interrupt may have come before the turn was submitted.
            self._schedule()
            raise

    def put(self, envelope: Envelope[Any]) -> None:
        """pykka's way in. An envelope that wants an answer always gets one."""
        self.append(envelope)
        if self.closed:  # The dying actor may have refused its backlog just before this append.
            refuse(envelope, self)

    def qsize(self) -> int:
        return len(self.queue)

    def empty(self) -> bool:
        return not self.queue

    def signal(self, reason: Reason) -> None:
        if self.leaving is None:
            self.leaving = reason
        if self._is_idle:
            self._schedule()

    def take_all(self) -> list[Any]:
        entries = []
        while self.queue:
            try:
                entries.append(self.queue.popleft())
            except IndexError:  # A killed actor's thread took the last one.
                break
        return entries

    def ensure_queue(self) -> deque[Any]:
        with creation_lock:
            if self.queue is NO_QUEUE:
                self.queue = deque()
        return self.queue

    def _schedule(self) -> None:
        if self.runner is not None:
            self._is_idle = False
            # Not a bound method, since a message to each of many would set off a full collection.
            self.runner.submit(self)

    def _take_token(self) -> bool:
        try:
            del self._token  # Of several threads that delete an attribute, only one succeeds.
        except AttributeError:
            return False
        self._is_idle = False
        return True

    def _return_token(self) -> None:
        self._token = True
        self._is_idle = True
        if self.queue or self.leaving is not None:
            self._schedule()

    def __call__(self) -> None:
        """Take a turn."""
        raise NotImplementedError


class Limit:
    """An actor's `max_mailbox`. Only what comes through a ref's `tell` or `ask` is held to it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = guarded(threading.RLock())  # Two senders must not both take the last place.

    def admit(self, inbox: Any, message: object, put: Callable[[Any], object], entry: Any) -> None:
        with self._lock:
            if inbox.qsize() >= self._size and type(message) is not Stop:
                raise MailboxFull(
                    f"{inbox} has {self._size} messages waiting: send later, or raise max_mailbox"
                )
            put(entry)


# Replies


class Future(pykka.Future[T]):
    """A `pykka.Future` that can be awaited without blocking the event loop."""

    def __init__(self, asked: Inbox | None = None) -> None:
        super().__init__()
        self.asked = asked
        # A reply can race the actor's death. Both are appended, and the first one counts.
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._waiters: Waiters = []

    def get(self, *, timeout: float | None = None) -> T:
        if not self._is_ready():
            self._forbid_own_reply()
            thread, step = get_ident(), current_step.get()
            is_in_step = step is not None and step.is_current()
            blocked_on[thread] = self
            if is_in_step:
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

        step = current_step.get()
        if step is None or not step.is_current() or self._is_ready():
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
    reply = Future[Any]()
    reply.offer(None, error)
    return reply


def is_settled(reply: pykka.Future[Any] | None) -> bool:
    return isinstance(reply, Future) and bool(reply._outcomes)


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


def refuse(entry: object, recipient: object) -> None:
    """Answer a message that will never be handled, if it wants an answer."""
    if isinstance(entry, Envelope) and entry.reply_to is not None:
        if type(entry.message) is Stop:
            answer(entry.reply_to, None)
        else:
            error = pykka.ActorDeadError(f"{recipient} stopped before handling the message")
            answer(entry.reply_to, None, error)


def loop_deadlock(asked: object) -> Deadlock:
    return Deadlock(
        f"waiting for {asked} blocks the event loop that an `async def` of an actor needs first. "
        "Use `await ref.ask(message, block=False)`, or make the call in `asyncio.to_thread`"
    )
