"""The pooled actor and its ref, and how an unchanged `pykka.ThreadingActor` joins in."""

from __future__ import annotations

import threading
from typing import Any, ClassVar, Self, cast

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.cell import ActorCell
from supervisors.actors.lifetime import Lifetime, Reason, creation_lock, is_clean
from supervisors.actors.loop import EventLoop
from supervisors.actors.mailbox import DeferredReply, Future, refuse
from supervisors.actors.pykka_compat import Envelope, RefBase
from supervisors.actors.system import ActorSystem
from supervisors.errors import InvalidSpec
from supervisors.interrupts import run_or_repair
from supervisors.log import log

_default_system = ActorSystem.default()


class Ref(RefBase):
    """The ref of one incarnation of an actor. Its `actor_inbox` is the actor's cell."""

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
        """The ref of this incarnation."""
        return self._actor_cell.ref

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        """A name that no other actor has."""
        return self._actor_cell.urn

    @property
    def actor_inbox(self) -> Any:  # type: ignore[override]
        """Its mailbox, as pykka's refs expect it."""
        return self._actor_cell

    @property
    def actor_stopped(self) -> threading.Event:  # type: ignore[override]
        """Set once the actor has stopped or been killed. Long work can poll it."""
        return self._actor_cell.stopped

    def report_healthy(self) -> None:
        """End this child's streak of crashes."""
        if (parent := self._actor_cell.parent) is not None:
            parent.streak = 0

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
        loop = EventLoop.borrowed_here() if system is _default_system else None
        if loop is not None:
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


# Unchanged `pykka.ThreadingActor`s: supervising one, and watching one that runs by itself.


def adopt_threaded(actor: pykka.ThreadingActor, system: ActorSystem) -> ActorCell:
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
