"""The ref that follows a child across restarts."""

from typing import Any

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import failed_ask
from supervisors.actors.mailbox import ChildEnvelope
from supervisors.actors.pykka_compat import Stop
from supervisors.actors.ref import Ref
from supervisors.supervision.child_record import ChildRecord


class ChildRef(Ref):
    """Its `actor_inbox` is the child's record, which holds messages while the child is down."""

    def __init__(self, record: ChildRecord) -> None:
        self._record = record

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChildRef) and other.actor_inbox is self._record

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
    def actor_inbox(self) -> ChildRecord:  # type: ignore[override]
        return self._record

    def is_alive(self) -> bool:
        return self._record.status != "stopped"

    def tell(self, message: Any) -> None:
        record = self._record
        if record.status == "stopped":
            raise pykka.ActorDeadError(f"{self} not found")
        if record.limit is None:
            record.send(ChildEnvelope(message))
        else:
            record.limit.admit(record, message, record.send, ChildEnvelope(message))

    def proxy_even_if_stopped(self) -> Any:
        """pykka makes no proxy of a dead actor, but a child that names one must still restart."""
        proxy = _SeeminglyAlive(self._record).proxy()
        proxy.actor_ref = self
        return proxy

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        if type(message) is not Stop:
            return super().ask(message, block=block, timeout=timeout)
        # A stop is for this incarnation alone. Kept for the next, it would stop that one too.
        try:
            incarnation = Ref(self._cell)
        except pykka.ActorDeadError as error:
            return failed_ask(error, block)
        return incarnation.ask(message, block=block, timeout=timeout)

    def _actor(self) -> pykka.Actor | None:
        # A proxy only reads names from it, so a blank instance serves before the first start.
        return self._record.actor or object.__new__(self.actor_class)


class _SeeminglyAlive(ChildRef):
    def is_alive(self) -> bool:
        return True
