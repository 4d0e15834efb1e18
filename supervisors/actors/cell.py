"""One incarnation of an actor: how it starts, handles messages and ends."""

from __future__ import annotations

import logging
import threading
import uuid
from collections.abc import Callable
from threading import get_ident
from typing import Any, Protocol

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.future import answer
from supervisors.actors.keepalive import keepalive
from supervisors.actors.lifetime import Reason, creation_lock, release_frames
from supervisors.actors.mailbox import ENVELOPES, Action, Mailbox, Runner, refuse
from supervisors.actors.pykka_compat import PROTOCOL_MESSAGES, Envelope, Stop, pykka_logger
from supervisors.actors.system import ActorSystem
from supervisors.actors.workers import OwnThread
from supervisors.log import log, report_broken_handler
from supervisors.text import formattable

_NOT_FOR_ON_RECEIVE = ENVELOPES | PROTOCOL_MESSAGES


class ParentLink(Protocol):
    """A supervised actor's line to its supervisor."""

    def report_exit(self, cell: ActorCell) -> None: ...
    def reset_failures(self) -> None: ...
    def take_unkept(self, cell: ActorCell) -> list[Any]:
        """Take from a dead mailbox the messages that are not kept for the next incarnation."""


def is_supervisor(actor_class: type) -> bool:
    return getattr(actor_class, "_supervises_children", False)


class ActorCell(Mailbox):
    """Runs an actor's hooks and handlers. Every way to die leads through `_close` and `_end`."""

    __slots__ = (
        "_asked",
        "_ref",
        "_stopped",
        "_unclosed",
        "_unended",
        "_urn",
        "actor",
        "actor_class",
        "exit_cause",
        "parent",
        "system",
        "thread",
    )

    def __init__(self, actor: pykka.Actor, system: ActorSystem) -> None:
        Mailbox.__init__(self)
        self.actor: Any = actor
        self.actor_class = type(actor)
        self.system = system
        self.parent: ParentLink | None = None
        self.thread: int | None = None
        """The thread that is in the actor's turn."""
        self.exit_cause: BaseException | None = None
        """The error behind an exit whose reason is plain `shutdown`."""
        self._asked: Envelope[Any] | None = None
        self._ref: pykka.ActorRef[Any] | None = None
        self._urn: str | None = None
        self._stopped: threading.Event | None = None
        # A kill can race the actor's own exit. Only one of the two can delete each of these.
        self._unclosed = self._unended = True

    def __str__(self) -> str:
        return f"{self.actor_class.__name__} ({self.urn})"

    @property
    def ref(self) -> pykka.ActorRef[Any]:
        if self._ref is None:
            with creation_lock:
                self._ref = self._ref or self.actor_class._ref_class(self)  # type: ignore[attr-defined]
        return self._ref

    @property
    def urn(self) -> str:
        with creation_lock:
            if self._urn is None:
                self._urn = uuid.uuid4().urn
            return self._urn

    @property
    def stopped(self) -> threading.Event:
        with creation_lock:
            if self._stopped is None:
                self._stopped = threading.Event()
        if self.closed:  # `_close` may have looked before the event was there.
            self._stopped.set()
        return self._stopped

    def take_identity(self, ref: pykka.ActorRef[Any], urn: str, stopped: threading.Event) -> None:
        """Use the ref, the urn and the event that a `ThreadingActor` made for itself."""
        self._ref, self._urn, self._stopped = ref, urn, stopped

    def runs_on_this_thread(self) -> bool:
        return self.thread == get_ident()

    def lend_to(self, thread: int) -> None:
        """Have deadlock detection treat `thread` as the one that is in the actor's turn."""
        self.thread = thread

    # Starting

    def prepare(
        self, system: ActorSystem, runner: Runner, parent: ParentLink | None = None
    ) -> None:
        """Say where the actor runs. `begin` must follow."""
        self.system, self.runner, self.parent = system, runner, parent
        if self.closed:  # Killed through a ref that its constructor gave away.
            if type(runner) is OwnThread:
                runner.close()
            return
        if getattr(self.actor, "registered", True):
            if parent is None:
                pykka.ActorRegistry.register(self.ref)
            else:
                pykka_compat.register_last_to_stop(self.ref)
            pykka_logger.debug("Starting %s", self.actor)
        if parent is None and not self.actor.use_daemon_thread:
            keepalive.hold(self)

    def begin(self, caller_waits: bool = False) -> BaseException | None:
        """Run `on_start`, and return what it raised."""
        self.thread = get_ident()
        actor = self.actor
        try:
            if not self.closed:
                actor.on_start()
        except BaseException as error:
            self._crash(error, call_hook=False, caller_waits=caller_waits)
            return error
        finally:
            self._end_turn()
        return None

    # Handling

    def dispatch(self, function: Callable[[Any, Any], object], argument: object) -> None:
        """Call `function(actor, argument)` in turn: on this thread if the actor is idle.

        It is for the timer thread, and for a worker that holds no lock. Others use `append`.
        """
        if self.queue or not self._take_token():
            if not self.closed:
                self.append(Action(function, argument))
            return
        try:
            if self.leaving is None:
                function(self.actor, argument)
                # A supervisor's exit waits for its children, and so is left to a worker.
                if self.leaving is not None and not is_supervisor(self.actor_class):
                    self._leave()
        except BaseException as error:
            del function, argument  # The error's traceback will keep this frame.
            self._crash(error)
        if not self.closed:
            self._return_token()

    def _take_turn(self) -> None:
        if not self._take_token():
            return
        self.thread = get_ident()
        actor, queue = self.actor, self.queue
        try:
            # Only what is here now, so that a busy mailbox gives the others their turn.
            for _ in range(len(queue)):
                if self.leaving is not None:
                    break
                entry = queue.popleft()
                if type(entry) in _NOT_FOR_ON_RECEIVE:
                    self._open(actor, entry)
                else:
                    actor.on_receive(entry)
        except BaseException as error:
            actor = entry = None  # The error's traceback will keep this frame.
            self._crash(error)
        self._end_turn()

    def _open(self, actor: pykka.Actor, entry: Any) -> None:
        kind = type(entry)
        if kind is Action:
            entry.function(actor, entry.message)
            return
        message, reply = (entry.message, entry.reply_to) if kind in ENVELOPES else (entry, None)
        self._asked = None if reply is None else entry
        if self.closed and reply is not None:  # Killed before `_end` could see this ask.
            refuse(entry, self)
        elif type(message) is Stop:
            if self.leaving is None:
                self.leaving = "normal"
            self._leave()
        elif reply is None:
            pykka_compat.handle(actor, message)
        else:
            value = failure = None
            try:
                value = pykka_compat.handle(actor, message)
            except Exception as error:
                _tell_pykka(logging.INFO, "Exception returned from %s to caller:", actor, error)
                failure = error
            if not self.closed:  # Else it was killed meanwhile, and `_end` refuses the ask.
                answer(reply, value, failure)
                self._asked = None
            del failure  # Its traceback holds this frame.

    def _end_turn(self) -> None:
        if self.leaving is not None:
            self._leave()
        self.thread = None
        if self.closed:
            self.system.workers.abandoned.discard(self)
        else:
            self._return_token()

    # Ending

    def give_up(self, cause: BaseException) -> None:
        """Exit with `shutdown`, as a supervisor does that has run out of restarts."""
        self.exit_cause = cause
        self.signal("shutdown")

    def kill(self) -> None:
        """End the actor now, from any thread, with no clean-up. A running handler is abandoned."""
        if self.reason is not None:
            return
        self._claim()  # First, or the actor's own thread would see `leaving` and run `on_stop`.
        self.leaving = "killed"
        self._close()
        self.system.workers.abandoned.add(self)
        # Read after adding: a turn that ends now either removes the entry or is seen to be over.
        if self.thread is None:
            self.system.workers.abandoned.discard(self)
        else:
            log.warning("actor_abandoned", actor=str(self), thread=self.thread)
        self._clean_up_without_waiting(self.actor, "killed")

    def _leave(self) -> None:
        actor, reason = self.actor, self.leaving
        if reason is None or not self._claim():
            return
        self._close()
        if getattr(actor, "registered", True):
            pykka_logger.debug("Stopped %s", actor)
        try:
            actor.on_stop()
        except BaseException as error:
            self._report(error, is_reason=True)
            release_frames(error)
            reason = error
        self._clean_up(actor, reason)

    def _crash(
        self, error: BaseException, call_hook: bool = True, caller_waits: bool = False
    ) -> None:
        actor = self.actor
        if not self._claim():
            return
        if self.leaving is None:
            self.leaving = error
        self._close()
        self._report(error, is_reason=True, caller_waits=caller_waits)
        if call_hook:
            try:
                actor.on_failure(type(error), error, error.__traceback__)
            except BaseException as second:
                self._report(second)
        release_frames(error)
        if self.runs_on_this_thread():
            self._clean_up(actor, error)
        else:  # In `dispatch`, perhaps on the timer thread, which must not wait for children.
            self._clean_up_without_waiting(actor, error)

    def _report(
        self, error: BaseException, is_reason: bool = False, caller_waits: bool = False
    ) -> None:
        # A supervisor logs its children's exit reasons, and limits how many.
        supervised = is_reason and self.parent is not None
        if not supervised or getattr(self.actor_class, "registered", True):
            _tell_pykka(logging.ERROR, "Unhandled exception in %s:", self, error)
        # pykka's logger is mute until logging is set up.
        if not (supervised or caller_waits or _reaches_a_handler(pykka_logger)):
            log.error("actor_crashed", actor=str(self), exc_info=error)

    def _claim(self) -> bool:
        """True for the first of those who would end the actor."""
        try:
            del self._unclosed
        except AttributeError:
            return False
        return True

    def _close(self) -> None:
        if not self.closed and getattr(self.actor, "registered", True):
            pykka.ActorRegistry.unregister(self.ref)
        self.closed = True
        if self._stopped is not None:
            self._stopped.set()

    def _clean_up(self, actor: pykka.Actor, reason: Reason) -> None:
        if is_supervisor(type(actor)):
            actor._stop_children()  # type: ignore[attr-defined]
            if self.leaving == "killed":  # Perhaps while it waited for them.
                reason = "killed"
        self._end(reason)

    def _clean_up_without_waiting(self, actor: pykka.Actor, reason: Reason) -> None:
        if is_supervisor(type(actor)):
            self.system.workers.submit(lambda: self._clean_up(actor, reason))
        else:
            self._end(reason)

    def _end(self, reason: Reason) -> None:
        try:
            del self._unended
        except AttributeError:
            return
        self.actor = None
        parent, asked, self._asked = self.parent, self._asked, None
        if self.queue:
            for entry in self.take_all() if parent is None else parent.take_unkept(self):
                refuse(entry, self)
        self.reason = reason
        if parent is not None:  # Before the watchers, who may ask the supervisor about the exit.
            parent.report_exit(self)
        self.announce(reason)
        refuse(asked, self)
        if type(self.runner) is OwnThread:
            self.runner.close()
        keepalive.release(self)


def _tell_pykka(level: int, message: str, subject: object, error: BaseException) -> None:
    """Write the record that pykka would. A handler that raises must not cut a crash short."""
    try:
        if pykka_logger.isEnabledFor(level):
            pykka_logger.log(level, message, subject, exc_info=formattable(error))
    except Exception as failure:
        report_broken_handler(message.partition(" %s")[0], failure)


def _reaches_a_handler(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
