"""pykka's registry and log, and every use of its private names, each of which a test pins."""

import contextlib
import contextvars
import functools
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

from supervisors.interrupts import after_fork, can_be_interrupted, guarded
from supervisors.log import formattable, log_queue, report_broken_handler

__all__ = ["Envelope", "ProxyCall", "ProxyGetAttr", "Stop"]

Stop = _ActorStop
PROTOCOL_MESSAGES = frozenset({Stop, ProxyCall, ProxyGetAttr, ProxySetAttr})
NO_OP = ProxyGetAttr(("actor_urn",))
"""A message that every pykka actor handles without calling its own code."""

THREAD_GRACE_SECONDS = 0.5
"""How long a registered actor may have no thread before it is taken for dead."""

pykka_logger = logging.getLogger("pykka")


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


def start_thread(actor: pykka.Actor) -> None:
    """The second half of `pykka.Actor.start`, for an actor that is already constructed."""
    register(actor.actor_ref)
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
        stopped = True
        error = sys.exception()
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
            unregister(actor.actor_ref)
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


# pykka's registry. Its own `register` and `unregister` call log handlers on any thread.


def register(ref: pykka.ActorRef[Any], is_supervised: bool = False) -> None:
    """`stop_all` must reach a supervised actor after its supervisor, which would restart it."""
    with pykka.ActorRegistry._actor_refs_lock:
        refs = pykka.ActorRegistry._actor_refs
        refs.insert(0 if is_supervised else len(refs), ref)
    tell_pykka(logging.DEBUG, "Registered %s", ref)


def unregister(ref: pykka.ActorRef[Any]) -> None:
    try:
        with pykka.ActorRegistry._actor_refs_lock:
            pykka.ActorRegistry._actor_refs.remove(ref)
    except ValueError:
        tell_pykka(logging.DEBUG, "Unregistered %s (not found in registry)", ref)
    else:
        tell_pykka(logging.DEBUG, "Unregistered %s", ref)


def renew_registry_lock() -> None:
    """In a forked child, since the thread that holds it may have stayed in the parent."""
    pykka.ActorRegistry._actor_refs_lock = guarded(threading.RLock())


# It is still the same lock, so whoever holds it now is not disturbed.
pykka.ActorRegistry._actor_refs_lock = guarded(pykka.ActorRegistry._actor_refs_lock)
after_fork(renew_registry_lock)


# pykka's log


def tell_pykka(level: int, text: str, subject: object, error: BaseException | None = None) -> None:
    """Write a record that pykka would write."""
    if level < pykka_logger.getEffectiveLevel():  # `isEnabledFor` would take a lock.
        return
    if can_be_interrupted():
        # Not shielded: this thread may be inside a handler, whose lock the other would wait for.
        run = contextvars.copy_context().run
        log_queue.put(functools.partial(run, write_record, level, text, subject, error), level)
        log_queue.flush()
    else:
        write_record(level, text, subject, error)


def write_record(level: int, text: str, subject: object, error: BaseException | None) -> None:
    try:
        exc_info = None if error is None else formattable(error)
        pykka_logger.log(level, text, subject, exc_info=exc_info)
    except BaseException as failure:  # A broken handler must not cut a start or a crash short.
        report_broken_handler(text.partition(" %s")[0], failure)


def reaches_a_handler(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
