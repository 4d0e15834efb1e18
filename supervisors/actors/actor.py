"""The pooled actor."""

import threading
from typing import Any, ClassVar, Self, cast

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import DeferredReply, Future
from supervisors.actors.lifetime import Reason, is_clean
from supervisors.actors.loop import EventLoop
from supervisors.actors.ref import Ref
from supervisors.actors.system import ActorSystem
from supervisors.errors import InvalidSpec
from supervisors.interrupts import run_or_repair
from supervisors.log import log

_default_system = ActorSystem.default()


class Actor(pykka.Actor):
    """A `pykka.Actor` that runs on a shared pool and owns no thread.

    It handles one message at a time, but not always on the same thread. Handlers may block.
    Handlers and hooks that are `async def` are awaited on the system's event loop.
    """

    registered: ClassVar[bool] = True
    """False keeps instances out of `pykka.ActorRegistry`, which is slow to leave when large."""

    use_daemon_thread: ClassVar[bool] = False
    """As in pykka: true lets the process exit while this actor lives."""

    trap_exits: bool = False
    """True turns the end of a linked actor into an `Exit` message."""

    reports_health: ClassVar[bool] = False
    """True says that only `report_healthy`, and not staying alive, ends a streak of crashes."""

    crash_on_call: bool = False
    """True makes an exception under `ask` a crash, as well as the caller's answer."""

    max_mailbox: int | None = None
    """With this many messages waiting, one more raises `MailboxFull` in its sender."""

    _borrowed_loop: EventLoop | None = None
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

    def defer_reply(self) -> DeferredReply:
        """In a handler: its result is not the reply. Under `tell` the reply goes nowhere."""
        return self._actor_cell.defer_reply()

    def exit(self, reason: str | BaseException = "normal") -> None:
        """End after this message. Any reason but `normal` and `shutdown` is a crash."""
        if not isinstance(reason, str | BaseException):
            raise InvalidSpec(f'the reason is {reason!r}: pass "normal", text or an exception')
        cell, as_reason = self._actor_cell, cast(Reason, reason)
        if cell.parent is None and not is_clean(as_reason):  # No supervisor will report it.
            log.error("actor_crashed", actor=str(cell), reason=reason)
        cell.signal(as_reason)

    def _launch(self, system: ActorSystem) -> None:
        if system is _default_system and (loop := EventLoop.borrowed_here()) is not None:
            self._borrowed_loop = loop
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
