"""The ref of one incarnation of an actor."""

import threading
from typing import Any

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import Future
from supervisors.actors.pykka_compat import Envelope, RefBase


class Ref(RefBase):
    """A `pykka.ActorRef` whose `actor_inbox` is the actor's cell."""

    def __init__(self, cell: ActorCell) -> None:
        self._cell = cell

    @property
    def actor_class(self) -> type[Any]:  # type: ignore[override]
        return self._cell.actor_class

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        return self._cell.urn

    @property
    def actor_inbox(self) -> Any:  # type: ignore[override]
        return self._cell

    @property
    def actor_stopped(self) -> threading.Event:  # type: ignore[override]
        return self._cell.stopped

    def is_alive(self) -> bool:
        return not self._cell.closed

    def tell(self, message: Any) -> None:
        cell = self._cell
        if cell.closed:
            raise pykka.ActorDeadError(f"{self} not found")
        if cell.limit is None:
            cell.append(message)
        else:
            cell.limit.admit(cell, message, cell.append, message)

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        inbox = self.actor_inbox
        reply: Future[Any] = Future(inbox)
        if not self.is_alive():
            reply.offer(None, pykka.ActorDeadError(f"{self} not found"))
        elif (limit := inbox.limit) is None:
            inbox.put(Envelope(message, reply))
        else:
            limit.admit(inbox, message, inbox.put, Envelope(message, reply))
        return reply.get(timeout=timeout) if block else reply

    def _actor(self) -> pykka.Actor | None:
        actor: pykka.Actor | None = self._cell.actor
        return actor
