"""Unchanged `pykka.ThreadingActor`s: supervising one, and watching one that runs by itself."""

from __future__ import annotations

import threading
from typing import Any

import pykka

from supervisors import internals
from supervisors.cell import Cell
from supervisors.life import Life, Reason, creation_lock
from supervisors.ref import Ref
from supervisors.system import ActorSystem
from supervisors.workers import OwnThread


def adopt(actor: pykka.ThreadingActor, system: ActorSystem) -> Cell:
    """Put a cell in place of pykka's inbox and loop, in an actor that has not started."""
    ref: Any = actor.actor_ref
    cell = Cell(actor, system)
    cell.ref = ref
    cell.take_identity(actor.actor_urn, actor.actor_stopped)
    inbox, actor.actor_inbox = actor.actor_inbox, cell  # type: ignore[assignment]
    # The ref is changed in place, since __init__ may already have given it away.
    ref._cell = cell
    ref.__class__ = Ref
    while not inbox.empty():
        cell.put(inbox.get())
    if (early := vars(ref).get("_outsider")) is not None:
        cell.watch(early, early._announce)
    return cell


def begin_on_own_thread(cell: Cell, system: ActorSystem) -> BaseException | None:
    """Give an adopted actor its thread, and wait for its `on_start`."""
    thread = OwnThread(system.workers, cell.actor_class.__name__)
    cell.prepare(system, thread)
    errors: list[BaseException | None] = []
    begun = threading.Event()

    def begin() -> None:
        errors.append(cell.begin())
        begun.set()

    thread.submit(begin)
    begun.wait()
    return errors[0]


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
            internals.observe(actor, self._note, lambda: self._announce(self._cause or "normal"))

    @classmethod
    def of(cls, ref: pykka.ActorRef[Any]) -> Outsider:
        with creation_lock:
            if "_outsider" not in vars(ref):
                vars(ref)["_outsider"] = cls(ref)
            outsider: Outsider = vars(ref)["_outsider"]
            return outsider

    def signal(self, reason: Reason) -> None:
        self._note(reason)
        internals.stop_ahead_of_backlog(self._ref)

    def _note(self, cause: Reason) -> None:
        if self._cause is None:
            self._cause = cause
