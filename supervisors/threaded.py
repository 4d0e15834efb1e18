"""Unchanged `pykka.ThreadingActor`s: supervising one, and watching one that runs by itself."""

from __future__ import annotations

from typing import Any

import pykka

from supervisors import internals
from supervisors.cell import Cell
from supervisors.life import Life, Reason, creation_lock
from supervisors.mailbox import refuse
from supervisors.ref import Ref
from supervisors.system import ActorSystem


def adopt(actor: pykka.ThreadingActor, system: ActorSystem) -> Cell:
    """Put a cell in place of pykka's inbox and loop, in an actor that has not started."""
    ref: Any = actor.actor_ref
    cell = Cell(actor, system)
    cell.take_identity(ref, actor.actor_urn, actor.actor_stopped)
    inbox, actor.actor_inbox = actor.actor_inbox, cell  # type: ignore[assignment]
    # The ref is changed in place, since __init__ may already have given it away.
    ref._cell = cell
    ref.__class__ = Ref
    while not inbox.empty():
        cell.put(inbox.get())
    if (early := vars(ref).get("_outsider")) is not None:
        cell.watch(early, early._announce)
        if early._cause is not None:
            cell.signal(early._cause)
    return cell


class Outsider(Life):
    """The life of an actor that runs pykka's own loop."""

    __slots__ = ("_cause", "_ref")

    def __init__(self, ref: pykka.ActorRef[Any]) -> None:
        super().__init__()
        self._ref = ref
        self._cause: Reason | None = None
        actor = internals.actor_behind(ref)
        if actor is None or not ref.is_alive():
            self.reason = "noproc"
        else:
            internals.observe(actor, self._note, lambda asked: refuse(asked, ref), self._ended)

    @classmethod
    def of(cls, ref: pykka.ActorRef[Any]) -> Outsider:
        with creation_lock:
            if "_outsider" not in vars(ref):
                vars(ref)["_outsider"] = cls(ref)
            outsider: Outsider = vars(ref)["_outsider"]
            return outsider

    def signal(self, reason: Reason) -> None:
        self._note(reason)
        if isinstance(self._ref, Ref):  # Linked in its constructor, and adopted since.
            self._ref._cell.signal(reason)
        else:
            internals.stop_ahead_of_backlog(self._ref)

    def _ended(self, stopped: bool) -> None:
        # With neither a cause nor a stop seen, it was already on its way out when first watched.
        self._note("normal" if stopped else "noproc")
        assert self._cause is not None
        self._announce(self._cause)

    def _note(self, cause: Reason) -> None:
        if self._cause is None:
            self._cause = cause
