"""Refs to one incarnation of an actor, and refs that follow a child across restarts."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import pykka

from supervisors.actors.future import Future
from supervisors.actors.mailbox import NO_QUEUE, ChildEnvelope
from supervisors.actors.pykka_compat import Envelope, RefBase, Stop

if TYPE_CHECKING:
    from supervisors.actors.cell import ActorCell
    from supervisors.supervision.child_record import ChildRecord


class Ref(RefBase):
    """A `pykka.ActorRef` to one incarnation."""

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
        # `Mailbox.append`, in line: this is the hottest call in the package.
        queue = cell.queue
        if queue is NO_QUEUE:
            queue = cell._make_queue()
        queue.append(message)
        if cell._token:
            cell._schedule()

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        inbox = self.actor_inbox
        reply: Future[Any] = Future(inbox)
        if self.is_alive():
            inbox.put(Envelope(message, reply))
        else:
            reply.offer(None, pykka.ActorDeadError(f"{self} not found"))
        return reply.get(timeout=timeout) if block else reply

    def _actor(self) -> pykka.Actor | None:
        actor: pykka.Actor | None = self._cell.actor
        return actor


class ChildRef(Ref):
    """Follows a child across restarts, and holds the messages sent while it is down."""

    def __init__(self, record: ChildRecord) -> None:
        self._record = record

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChildRef) and other._record is self._record

    def __hash__(self) -> int:
        return hash(self._record)

    def __str__(self) -> str:
        return str(self._record)

    @property
    def _cell(self) -> ActorCell:  # type: ignore[override]
        return self._record.current_cell()

    @property
    def actor_class(self) -> type[Any]:  # type: ignore[override]
        return self._record.child.actor_class

    @property
    def actor_inbox(self) -> Any:  # type: ignore[override]
        return self._record

    def is_alive(self) -> bool:
        return self._record.status != "stopped"

    def tell(self, message: Any) -> None:
        record = self._record
        if record.status == "stopped":
            raise pykka.ActorDeadError(f"{self} not found")
        record.send(ChildEnvelope(message))

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        if type(message) is not Stop:
            return super().ask(message, block=block, timeout=timeout)
        # Held for the next incarnation, it would stop that one too.
        try:
            incarnation = Ref(self._cell)
        except pykka.ActorDeadError as error:
            reply: Future[Any] = Future()
            reply.offer(None, error)
            return reply.get() if block else reply
        return incarnation.ask(message, block=block, timeout=timeout)

    def _actor(self) -> pykka.Actor | None:
        # A proxy only reads names from it, so a blank instance serves before the first start.
        return self._record.actor or object.__new__(self.actor_class)
