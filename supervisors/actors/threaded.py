"""Unchanged `pykka.ThreadingActor`s: supervising one, and watching one that runs by itself."""

from __future__ import annotations

from typing import Any

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.cell import ActorCell
from supervisors.actors.lifetime import Lifetime, Reason, creation_lock
from supervisors.actors.mailbox import refuse
from supervisors.actors.ref import Ref
from supervisors.actors.system import ActorSystem


def adopt(actor: pykka.ThreadingActor, system: ActorSystem) -> ActorCell:
    """Put a cell in place of pykka's inbox and loop, in an actor that has not started."""
    ref: Any = actor.actor_ref
    cell = ActorCell(actor, system)
    cell.take_identity(ref, actor.actor_urn, actor.actor_stopped)
    inbox, actor.actor_inbox = actor.actor_inbox, cell  # type: ignore[assignment]
    # The ref is changed in place, since __init__ may already have given it away.
    ref.__class__ = Ref
    Ref.__init__(ref, cell)
    while not inbox.empty():
        cell.put(inbox.get())
    if (early := vars(ref).get("_foreign_lifetime")) is not None:
        early.follow(cell)
    return cell


class ForeignLifetime(Lifetime):
    """The life of an actor that runs pykka's own loop."""

    __slots__ = ("_cause", "_ref")

    def __init__(self, ref: pykka.ActorRef[Any]) -> None:
        super().__init__()
        self._ref = ref
        self._cause: Reason | None = None
        actor = pykka_compat.actor_behind(ref)
        if actor is None or not ref.is_alive():
            self.reason = "noproc"
        else:
            pykka_compat.observe(actor, self._note, lambda asked: refuse(asked, ref), self._ended)

    @classmethod
    def of(cls, ref: pykka.ActorRef[Any]) -> ForeignLifetime:
        with creation_lock:
            if "_foreign_lifetime" not in vars(ref):
                vars(ref)["_foreign_lifetime"] = cls(ref)
            foreign: ForeignLifetime = vars(ref)["_foreign_lifetime"]
            return foreign

    def follow(self, cell: ActorCell) -> None:
        """The actor was linked or watched in its constructor, and a supervisor has adopted it."""
        cell.watch(self, self.announce)
        if self._cause is not None:
            cell.signal(self._cause)

    def signal(self, reason: Reason) -> None:
        self._note(reason)
        if isinstance(self._ref, Ref):  # Linked in its constructor, and adopted since.
            self._ref.actor_inbox.signal(reason)
        else:
            pykka_compat.stop_ahead_of_backlog(self._ref)

    def _ended(self, stopped: bool) -> None:
        # With neither a cause nor a stop seen, it was already on its way out when first watched.
        self._note("normal" if stopped else "noproc")
        assert self._cause is not None
        self.announce(self._cause)

    def _note(self, cause: Reason) -> None:
        if self._cause is None:
            self._cause = cause
