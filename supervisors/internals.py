"""Every use of a private name of pykka's. `tests/supervisors/test_internals.py` pins them."""

from __future__ import annotations

import logging
import queue
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pykka
from pykka._envelope import Envelope
from pykka.messages import ProxyCall, ProxyGetAttr, ProxySetAttr, _ActorStop

if TYPE_CHECKING:
    from supervisors.system import ActorSystem

__all__ = ["Envelope", "ProxyCall", "Stop"]

Stop = _ActorStop
PROTOCOL_MESSAGES = frozenset({Stop, ProxyCall, ProxyGetAttr, ProxySetAttr})
NO_OP = ProxyGetAttr(("actor_urn",))
"""A message that every pykka actor handles without calling its own code."""

pykka_logger = logging.getLogger("pykka")


class ActorBase(pykka.Actor):
    """Answers pykka's hooks for new kinds of actor."""

    @staticmethod
    def _create_actor_inbox() -> Any:
        raise NotImplementedError("a pooled actor makes its mailbox in __init__")

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        from supervisors.future import Future

        return Future()

    def _start_actor_loop(self) -> None:
        raise NotImplementedError("a pooled actor has no loop: call start()")

    def _launch(self, system: ActorSystem) -> None:
        raise NotImplementedError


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
    actor: pykka.Actor, crashed: Callable[[BaseException], None], ended: Callable[[], None]
) -> None:
    """Report the end of an actor that runs pykka's own loop, however it comes."""
    handle_failure, stop, loop = actor._handle_failure, actor._stop, actor._actor_loop

    def note_failure(kind: Any, error: Any, traceback: Any) -> None:
        crashed(error)
        handle_failure(kind, error, traceback)

    def stop_alone() -> None:
        error = sys.exception()
        stop()
        if error is not None:
            # pykka is handling a `sys.exit()`, and its next line would stop every other actor.
            crashed(error)
            raise SystemExit

    def finish() -> None:
        if not actor.actor_stopped.is_set():  # Only an exit from `on_start` skips this.
            crashed(SystemExit("the actor's thread ended in on_start"))
            pykka.ActorRegistry.unregister(actor.actor_ref)
            actor.actor_stopped.set()
        actor._actor_loop_teardown()
        ended()

    def finish_after(wait: Callable[[], None]) -> None:
        try:
            wait()
        finally:
            finish()

    vars(actor).update(_handle_failure=note_failure, _stop=stop_alone)
    threads = [each for each in threading.enumerate() if getattr(each, "_target", None) == loop]
    if threads:
        threading.Thread(
            target=finish_after, args=(threads[0].join,), name="actor-monitor", daemon=True
        ).start()
    elif actor.actor_ref in pykka.ActorRegistry.get_all():
        if isinstance(actor, pykka.ThreadingActor):
            finish()
    elif actor.actor_stopped.is_set():
        finish()
    else:  # Watched from its own `__init__`, before it has a thread.
        vars(actor).update(_actor_loop=lambda: finish_after(loop))
