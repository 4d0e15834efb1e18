"""One incarnation of an actor: how it starts, handles messages and ends."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import uuid
from collections.abc import Callable
from contextvars import copy_context
from threading import get_ident
from time import monotonic
from types import CoroutineType
from typing import Any, Protocol, TypeGuard

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.lifetime import Reason, Wakeup, creation_lock, release_frames
from supervisors.actors.loop import AnyCoroutine, AsyncStep, Outcome, is_coroutine
from supervisors.actors.mailbox import (
    ENVELOPES,
    Action,
    DeferredReply,
    Future,
    Limit,
    Mailbox,
    answer,
    blocked_on,
    loop_deadlock,
    refuse,
)
from supervisors.actors.pykka_compat import (
    PROTOCOL_MESSAGES,
    Envelope,
    Stop,
    pykka_logger,
    reaches_a_handler,
    tell_pykka,
)
from supervisors.actors.system import ActorSystem, OwnThread, Runner
from supervisors.interrupts import after_fork, guarded, run_shielded
from supervisors.log import EXIT_TIMEOUT, log, log_queue

_NOT_FOR_ON_RECEIVE = ENVELOPES | PROTOCOL_MESSAGES
_ROW_SECONDS = 0.001
"""How long an async actor goes from message to message before it lets the loop serve others."""


class ParentLink(Protocol):
    """A supervised actor's line to its supervisor."""

    streak: int

    def report_exit(self, cell: ActorCell) -> None: ...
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
        "awaiting",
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
        """The thread that is in the actor's turn, or that deadlock detection is to take for it."""
        self.awaiting: AsyncStep | None = None
        """The `async def` that the turn is in, instead of a thread."""
        self.exit_cause: BaseException | None = None
        """The error behind an exit whose reason is plain `shutdown`."""
        self._asked: Envelope[Any] | DeferredReply | None = None
        """The ask that is being handled, or what its handler got from `defer_reply`."""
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
        step = self.awaiting
        return self.thread == get_ident() or (step is not None and step.is_current())

    def awaits_on_this_thread(self) -> bool:
        step = self.awaiting
        return step is not None and step.loop.is_current()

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
        if self._is_pooled and (size := self.actor.max_mailbox) is not None:
            if type(size) is int and size > 0:
                self.limit = Limit(size)
            else:
                remedy = "use a whole number from 1, or None"
                log.warning("max_mailbox_ignored", actor=str(self), value=size, remedy=remedy)
        if getattr(self.actor, "registered", True):
            pykka_compat.register(self.ref, is_supervised=parent is not None)
            tell_pykka(logging.DEBUG, "Starting %s", self.actor)
        if parent is None and not self.actor.use_daemon_thread:
            keepalive.hold(self)

    def begin(self, caller_waits: bool = False) -> BaseException | Future[Any] | None:
        """Run `on_start`, and return what it raised. If it is async, a future gives that."""
        self.thread = get_ident()
        actor = self.actor
        try:
            result = None if self.closed else actor.on_start()
            if self._is_to_await(result):
                begun: Future[Any] = Future()
                self._await(result, functools.partial(self._take_start, begun, caller_waits))
                return begun
        except BaseException as error:
            self._crash(error, call_hook=False, caller_waits=caller_waits)
            return error
        finally:
            self._end_turn()
        return None

    def _take_start(
        self, begun: Future[Any], caller_waits: bool, _value: object, error: BaseException | None
    ) -> None:
        if error is not None:
            begun.offer(error, None)  # First, or the end would wake a supervisor with no error.
            self._crash(error, call_hook=False, caller_waits=caller_waits)
        begun.offer(None, None)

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

    def __call__(self) -> None:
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
                    if self.awaiting is not None:
                        break
                    continue
                result = actor.on_receive(entry)
                if type(result) is CoroutineType and self._is_pooled:
                    self._await(self._with_those_behind(result, entry), _raise_any)
                    break
        except BaseException as error:
            actor = entry = result = None  # The error's traceback will keep this frame.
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
        else:
            try:
                value = pykka_compat.handle(actor, message)
            except Exception as error:
                self._take_result(reply, None, error)
                return
            if self._is_to_await(value) and type(message) is not pykka_compat.ProxyGetAttr:
                if reply is None and type(message) not in PROTOCOL_MESSAGES:
                    value = self._with_those_behind(value, message)
                self._await(value, functools.partial(self._take_result, reply))
            elif reply is not None:
                self._take_result(reply, value, None)

    def _take_result(
        self, reply: pykka.Future[Any] | None, value: object, error: BaseException | None
    ) -> None:
        """Answer the caller, if there is one. Raises the error if that is a crash."""
        if reply is None or not isinstance(error, Exception | None):
            _raise_any(value, error)
        elif self.closed:  # It was killed meanwhile, and `_end` refuses the ask.
            return
        elif error is None:
            if type(self._asked) is not DeferredReply:
                answer(reply, value)
        elif self._is_pooled and self.actor.crash_on_call:
            self._close()  # First, so that the caller cannot find it alive.
            answer(reply, None, error)
            raise error
        else:
            tell_pykka(logging.INFO, "Exception returned from %s to caller:", self.actor, error)
            answer(reply, None, error)
            deferred = self._asked
            if type(deferred) is DeferredReply:
                deferred.set_exception(error)  # So that it stops watching this actor.
        self._asked = None

    def defer_reply(self) -> DeferredReply:
        asked = self._asked
        if not isinstance(asked, DeferredReply):
            asked = self._asked = DeferredReply(None if asked is None else asked.reply_to, self)
        return asked

    def _end_turn(self) -> None:
        if self.leaving is not None and self.awaiting is None:
            self._leave()
        self.thread = None
        if self.closed:
            self.system.workers.abandoned.discard(self)
        if (step := self.awaiting) is not None:
            self._start_step(step)
        elif not self.closed:
            self._return_token()

    # Awaiting. The cell keeps its token meanwhile.

    @property
    def _is_pooled(self) -> bool:
        """False for a `ThreadingActor`, which behaves as pykka's own."""
        return type(self.runner) is not OwnThread

    def _is_to_await(self, result: object) -> TypeGuard[AnyCoroutine]:
        return type(result) is CoroutineType and self._is_pooled

    def _with_those_behind(self, handling: Any, message: object) -> Any:
        """Have the messages that wait share this one's trip to the loop, which is the main cost."""
        on_receive = getattr(self.actor, "on_receive", None)
        if not self.queue or handling.cr_code is not getattr(on_receive, "__code__", None):
            return handling  # A plain function returned it, and that must not run on the loop.
        handling.close()  # It has not started, and nothing would close it if the step never does.
        return self._receive_in_a_row(on_receive, message)

    async def _receive_in_a_row(self, on_receive: Any, message: object) -> object:
        queue, until = self.queue, monotonic() + _ROW_SECONDS
        while True:
            result = await on_receive(message)
            if result is not None and is_coroutine(result):
                return result
            has_set_a_variable = len(copy_context()) > 1  # The next message must not see that.
            if has_set_a_variable or self.leaving is not None or monotonic() > until:
                return None
            try:
                if type(queue[0]) in _NOT_FOR_ON_RECEIVE and not _is_plain_tell(queue[0]):
                    return None
                entry = queue.popleft()
            except IndexError:
                return None
            if type(entry) not in _NOT_FOR_ON_RECEIVE:
                message = entry
            elif _is_plain_tell(entry):
                message = entry.message
            else:  # A kill has taken the one that was looked at.
                refuse(entry, self)
                return None

    def _await(self, coroutine: AnyCoroutine, then: Outcome) -> None:
        """The end of this turn starts it. Sooner, `then` could run beside the rest of the turn."""
        loop = getattr(self.actor, "_borrowed_loop", None)
        if loop is None or loop.is_closed:
            loop = self.system.loop
        resume = functools.partial(self._resume, then)
        self.awaiting = AsyncStep(coroutine, loop, self.system.workers, resume)

    def _start_step(self, step: AsyncStep) -> None:
        if self.reason is not None:  # Read after `awaiting` is set, which `_end` reads last.
            step.cancel()
        reply = blocked_on.get(step.loop.thread)
        if reply is not None and reply.asked is not None and reply.asked in (self, self.parent):
            reply.offer(None, loop_deadlock(self))
        step.start()

    def _resume(self, then: Outcome, value: object, error: BaseException | None) -> None:
        self.thread, self.awaiting = get_ident(), None
        try:
            if self.reason is None:  # Else it was killed.
                then(value, error)
        except BaseException as crash:
            self._crash(crash)
        self._end_turn()

    # Ending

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
            tell_pykka(logging.DEBUG, "Stopped %s", actor)
        self._call_hook(actor.on_stop, functools.partial(self._take_stop, actor, reason))

    def _call_hook(self, hook: Callable[[], object], then: Outcome) -> None:
        try:
            result = hook()
        except BaseException as error:
            then(None, error)
            return
        if self._is_to_await(result):
            self._await(result, then)
        else:
            then(None, None)

    def _take_stop(
        self, actor: pykka.Actor, reason: Reason, _value: object, error: BaseException | None
    ) -> None:
        if error is not None:
            self._report(error, is_reason=True)
            release_frames(error)
        self._clean_up(actor, reason if error is None else error)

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
        then = functools.partial(self._take_failure, actor, error)
        if call_hook:
            self._call_hook(lambda: actor.on_failure(type(error), error, error.__traceback__), then)
        else:
            then(None, None)

    def _take_failure(
        self, actor: pykka.Actor, error: BaseException, _value: object, second: BaseException | None
    ) -> None:
        if second is not None:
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
            tell_pykka(logging.ERROR, "Unhandled exception in %s:", self, error)
        # pykka's logger is mute until logging is set up.
        if not (supervised or caller_waits or reaches_a_handler(pykka_logger)):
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
            pykka_compat.unregister(self.ref)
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
        parent = self.parent
        asked, self._asked = self._asked, None
        if self.queue:
            unkept = self.take_all() if parent is None else parent.take_unkept(self)
            for entry in unkept:
                refuse(entry, self)
        self.reason = reason
        if (step := self.awaiting) is not None:
            step.cancel()
        if parent is not None:  # Before the watchers, who may ask the supervisor about the exit.
            parent.report_exit(self)
        self.announce(reason)
        refuse(asked, self)
        if type(self.runner) is OwnThread:
            self.runner.close()
        keepalive.release(self)


def _is_plain_tell(entry: Any) -> bool:
    """Is it an envelope with a message for `on_receive`, and no wish for a reply?"""
    if type(entry) is Action or type(entry) not in ENVELOPES:
        return False
    return entry.reply_to is None and type(entry.message) not in PROTOCOL_MESSAGES


def _raise_any(_value: object, error: BaseException | None) -> None:
    if error is not None:
        raise error


class KeepAlive:
    """Holds the process open while an actor lives, as a `ThreadingActor`'s thread does."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._holders: set[object] = set()
        self._running = False
        self._wakeup = Wakeup()
        # A holder that arrives as the thread ends must either keep it or start the next.
        self._lock = guarded(threading.Lock())

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if not self._running:
                run_shielded(self._start_thread)

    def release(self, holder: object) -> None:
        if holder in self._holders:
            self._holders.discard(holder)
            if not self._holders:
                self._wakeup.notify()

    def _start_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The interpreter is already exiting.
            threading.Thread(target=self._wait, name="actor-keepalive", daemon=False).start()
            self._running = True

    def _wait(self) -> None:
        while True:
            with self._lock:
                if not self._holders:
                    self._running = False
                    break
            self._wakeup.wait(threading.TIMEOUT_MAX)
        log_queue.flush(EXIT_TIMEOUT)  # A child of `multiprocessing` runs no exit handlers.


keepalive = KeepAlive()
after_fork(keepalive.reset)
