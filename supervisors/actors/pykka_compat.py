"""Every use of a private name of pykka's. `tests/supervisors/test_internals.py` pins them."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pykka
from pykka._envelope import Envelope
from pykka.messages import ProxyCall, ProxyGetAttr, ProxySetAttr, _ActorStop

from supervisors.interrupts import guarded
from supervisors.log import formattable, report_broken_handler

# The log records that pykka would write.


def tell_pykka(level: int, message: str, subject: object, error: BaseException) -> None:
    """A handler that raises must not cut a crash short."""
    try:
        if pykka_logger.isEnabledFor(level):
            pykka_logger.log(level, message, subject, exc_info=formattable(error))
    except Exception as failure:
        report_broken_handler(message.partition(" %s")[0], failure)


def reaches_a_handler(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


# Every use of a private name of pykka's. `tests/supervisors/test_internals.py` pins them.

__all__ = ["Envelope", "ProxyCall", "ProxyGetAttr", "Stop"]

Stop = _ActorStop
PROTOCOL_MESSAGES = frozenset({Stop, ProxyCall, ProxyGetAttr, ProxySetAttr})
NO_OP = ProxyGetAttr(("actor_urn",))
"""A message that every pykka actor handles without calling its own code."""

THREAD_GRACE_SECONDS = 0.5
"""How long a registered actor may have no thread before it is taken for dead."""

pykka_logger = logging.getLogger("pykka")

# The main thread takes this lock as it starts an actor. If a Ctrl-C left it held, no other thread
# could start or stop one. It is still the same lock, so whoever holds it now is not disturbed.
pykka.ActorRegistry._actor_refs_lock = guarded(pykka.ActorRegistry._actor_refs_lock)


class RefBase(pykka.ActorRef[Any]):
    """Lets `pykka.ActorProxy` look at the actor behind a ref."""

    def _actor(self) -> pykka.Actor | None:
        raise NotImplementedError

    @property
    def _actor_weakref(self) -> Callable[[], pykka.Actor | None]:  # type: ignore[override]
        return self._actor


def handle(actor: pykka.Actor, message: object) -> Any:
    """Pass a message to a proxy's target, or to `on_receive`."""
    return actor._handle_receive(message)


def has_get_hook(future: pykka.Future[Any]) -> bool:
    return future._get_hook is not None


def actor_behind(ref: pykka.ActorRef[Any]) -> pykka.Actor | None:
    actor: pykka.Actor | None = ref._actor_weakref()
    return actor


def register_last_to_stop(ref: pykka.ActorRef[Any]) -> None:
    """Register a supervised actor where `stop_all` reaches it only after its supervisor.

    Stopped first, it would be restarted.
    """
    with pykka.ActorRegistry._actor_refs_lock:
        pykka.ActorRegistry._actor_refs.insert(0, ref)
    pykka_logger.debug("Registered %s", ref)


def start_thread(actor: pykka.Actor) -> None:
    """The second half of `pykka.Actor.start`, for an actor that is already constructed."""
    pykka.ActorRegistry.register(actor.actor_ref)
    actor._start_actor_loop()


def stop_ahead_of_backlog(ref: pykka.ActorRef[Any]) -> None:
    """Stop an actor that runs pykka's own loop, after its current message."""
    inbox: Any = ref.actor_inbox
    stop = Envelope[Any](Stop())
    if type(inbox) is queue.Queue:
        with inbox.not_empty:
            inbox.queue.appendleft(stop)
            inbox.not_empty.notify()
    else:
        inbox.put(stop)


def observe(
    actor: pykka.Actor,
    crashed: Callable[[BaseException], None],
    dropped: Callable[[object], None],
    ended: Callable[[bool], None],
) -> None:
    """Report the end of an actor that runs pykka's own loop, however it comes.

    `dropped` gets the envelope that a `sys.exit()` left unanswered. `ended` is told whether the
    actor was seen to stop.
    """
    handle_failure, stop, loop = actor._handle_failure, actor._stop, actor._actor_loop
    stopped = False

    def note_failure(kind: Any, error: Any, traceback: Any) -> None:
        crashed(error)
        handle_failure(kind, error, traceback)

    def stop_alone() -> None:
        nonlocal stopped
        stopped, error = True, sys.exception()
        if error is None or error.__traceback__ is None:
            return stop()
        # pykka is handling a `sys.exit()`, and its next line would stop every other actor.
        crashed(error)
        try:
            stop()
        finally:
            dropped(error.__traceback__.tb_frame.f_locals.get("envelope"))
        raise SystemExit

    def finish() -> None:
        if not actor.actor_stopped.is_set():  # Only an exit from `on_start` skips this.
            crashed(SystemExit("the actor's thread ended in on_start"))
            pykka.ActorRegistry.unregister(actor.actor_ref)
            actor.actor_stopped.set()
        actor._actor_loop_teardown()
        ended(stopped)

    def loop_and_finish() -> None:
        try:
            loop()
        finally:
            finish()

    def find_thread(target: object) -> threading.Thread | None:
        running = (t for t in threading.enumerate() if getattr(t, "_target", None) == target)
        return next(running, None)

    def join_and_finish(thread: threading.Thread | None) -> None:
        # pykka registers an actor a moment before it starts the thread.
        deadline = time.monotonic() + THREAD_GRACE_SECONDS
        while thread is None and time.monotonic() < deadline and not actor.actor_stopped.is_set():
            if find_thread(loop_and_finish):
                return
            time.sleep(0.005)
            thread = find_thread(loop)
        while thread is not None and thread in threading.enumerate():
            # A thread is listed a moment before it can be joined.
            with contextlib.suppress(RuntimeError):
                thread.join()
        finish()

    # Replace the loop before searching for its thread. An actor that starts after the search then
    # runs the replacement, and reports its own end.
    vars(actor).update(_handle_failure=note_failure, _stop=stop_alone, _actor_loop=loop_and_finish)
    registered = actor.actor_ref in pykka.ActorRegistry.get_all()
    thread = find_thread(loop)
    has_begun = registered and isinstance(actor, pykka.ThreadingActor)
    if thread or has_begun or actor.actor_stopped.is_set():
        threading.Thread(
            target=join_and_finish, args=(thread,), name="actor-monitor", daemon=True
        ).start()
