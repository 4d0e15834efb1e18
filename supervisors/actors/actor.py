"""The pooled actor."""

import threading
from typing import Any, ClassVar, Self

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import Future
from supervisors.actors.ref import Ref
from supervisors.actors.system import ActorSystem
from supervisors.interrupts import run_or_repair

_default_system = ActorSystem.default()


class Actor(pykka.Actor):
    """A `pykka.Actor` that runs on a shared pool and owns no thread.

    It handles one message at a time, but not always on the same thread. Handlers may block.
    """

    registered: ClassVar[bool] = True
    """False keeps instances out of `pykka.ActorRegistry`, which is slow to leave when large."""

    use_daemon_thread: ClassVar[bool] = False
    """As in pykka: true lets the process exit while this actor lives."""

    trap_exits: bool = False
    """True turns the end of a linked actor into an `Exit` message."""

    reports_health: ClassVar[bool] = False
    """True says that only `report_healthy`, and not staying alive, ends a streak of crashes."""

    _ref_class: ClassVar[type[Ref]] = Ref
    _supervises_children: ClassVar[bool] = False

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        # pykka's own __init__ makes a uuid and an Event, which would double an actor's memory.
        self._actor_cell = ActorCell(self, _default_system)

    @classmethod
    def start(cls, *args: Any, **kwargs: Any) -> pykka.ActorRef[Self]:
        """Start an actor in the default system. `on_start` runs on the pool, as its first turn."""
        return _default_system.start(cls, *args, **kwargs)

    @property
    def actor_ref(self) -> pykka.ActorRef[Self]:
        return self._actor_cell.ref

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        return self._actor_cell.urn

    @property
    def actor_inbox(self) -> Any:  # type: ignore[override]
        return self._actor_cell

    @property
    def actor_stopped(self) -> threading.Event:  # type: ignore[override]
        """Set once the actor has stopped or been killed. Long work can poll it."""
        return self._actor_cell.stopped

    def report_healthy(self) -> None:
        """End this child's streak of crashes."""
        if (parent := self._actor_cell.parent) is not None:
            parent.reset_failures()

    def _launch(self, system: ActorSystem) -> None:
        # An actor that is prepared but never begun would hold the process open for ever.
        run_or_repair(cell_of(self).kill, self._start_in_system, system)

    def _start_in_system(self, system: ActorSystem) -> None:
        self._actor_cell.prepare(system, system.workers)
        system.workers.submit(self._actor_cell.begin)

    # pykka's hooks for a new kind of actor

    @staticmethod
    def _create_actor_inbox() -> Any:
        raise NotImplementedError("a pooled actor makes its mailbox in __init__")

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return Future()

    def _start_actor_loop(self) -> None:
        raise NotImplementedError("a pooled actor has no loop: call start()")


def cell_of(actor: Actor) -> ActorCell:
    try:
        return actor._actor_cell
    except AttributeError:
        raise AssertionError(
            f"{type(actor).__name__}.__init__() must call super().__init__()"
        ) from None
