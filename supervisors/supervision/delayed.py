"""Messages that are sent later, on the clock of their actor's system."""

import contextlib
import logging
import threading

import pykka

from supervisors.actors.lifetime import Lifetime
from supervisors.actors.throttle import Throttle
from supervisors.errors import MailboxFull
from supervisors.locks import guarded
from supervisors.log import log
from supervisors.supervision.named_ref import NamedRef
from supervisors.supervision.policy import require_seconds
from supervisors.supervision.signals import AnyRef, lasting_lifetime_of, system_of, tell_past_limit


class Delayed:
    """A message that is waiting to be sent. See `send_after` and `send_interval`."""

    def __init__(self, seconds: float, ref: AnyRef, message: object, repeats: bool = False) -> None:
        # A name outlasts the actors that have it.
        self._lifetime = Lifetime() if isinstance(ref, NamedRef) else lasting_lifetime_of(ref)
        self._system, self._seconds = system_of(ref), seconds
        self._letter: tuple[AnyRef, object] | None = ref, message
        self._full_log = Throttle(log, self._system.timers) if repeats else None
        # No message may be sent after `cancel` has returned.
        self._lock = guarded(threading.RLock())
        with self._lock:
            send = Delayed._send_and_repeat if repeats else Delayed._send
            self._timer = self._system.timers.after(seconds, send, self)
            self._lifetime.watch(self, lambda _reason: self.cancel())

    def cancel(self) -> bool:
        """True if a message was still to be sent, and now none will be."""
        return self._take() is not None

    def _take(self) -> tuple[AnyRef, object] | None:
        with self._lock:
            letter, self._letter = self._letter, None
            self._timer.cancel()
            self._lifetime.unwatch(self)
            return letter

    def _send(self) -> None:
        if (letter := self._take()) is not None:
            tell_past_limit(*letter)

    def _send_and_repeat(self) -> None:
        assert self._full_log is not None
        with self._lock:
            if self._letter is None:
                return
            (ref, message), due = self._letter, self._timer.when
            missed = max(self._system.clock.monotonic() - due, 0) // self._seconds
            when = due + (missed + 1) * self._seconds
            self._timer = self._system.timers.at(when, Delayed._send_and_repeat, self)
            with contextlib.suppress(pykka.ActorDeadError):
                try:
                    ref.tell(message)
                except MailboxFull:
                    self._full_log.emit(logging.WARNING, "mailbox_full", actor=str(ref))


def send_after(seconds: float, ref: AnyRef, message: object) -> Delayed:
    """Tell `ref` the message after a delay, unless it has ended by then."""
    require_seconds("send_after: seconds", seconds, zero=True)
    return Delayed(seconds, ref, message)


def send_interval(seconds: float, ref: AnyRef, message: object) -> Delayed:
    """Tell `ref` the message at a fixed rate, until `cancel()` or its end."""
    require_seconds("send_interval: seconds", seconds, zero=False)
    return Delayed(seconds, ref, message, repeats=True)
