"""A queue of messages that is read by one thread at a time.

Whoever holds the mailbox's *token* may handle its messages. A sender appends, and submits a turn
if the mailbox is idle; a turn puts the token back, marks the mailbox idle, and then looks at the
queue again. In that order no message is stranded. The turn takes the token, not the sender, so a
sender that was interrupted can submit again: a turn too many finds no token, and does nothing.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import pykka

from supervisors.actors.future import answer
from supervisors.actors.lifetime import Lifetime, Reason, creation_lock
from supervisors.actors.pykka_compat import Envelope, Stop
from supervisors.errors import MailboxFull
from supervisors.locks import guarded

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


class Runner(Protocol):
    def submit(self, work: Callable[[], object]) -> None: ...


def refuse(entry: object, recipient: object) -> None:
    """Answer a message that will never be handled, if it wants an answer."""
    if isinstance(entry, Envelope) and entry.reply_to is not None:
        if type(entry.message) is Stop:
            answer(entry.reply_to, None)
        else:
            error = pykka.ActorDeadError(f"{recipient} stopped before handling the message")
            answer(entry.reply_to, None, error)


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


class Mailbox(Lifetime):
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
