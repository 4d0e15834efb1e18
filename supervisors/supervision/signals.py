"""Monitors, links and kills. They work with every kind of pykka ref."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.actor import Actor, cell_of
from supervisors.actors.cell import ActorCell, is_supervisor
from supervisors.actors.constructing import construct
from supervisors.actors.lifetime import Lifetime, Reason
from supervisors.actors.pykka_compat import Envelope
from supervisors.actors.ref import Ref
from supervisors.actors.system import ActorSystem
from supervisors.actors.threaded import ForeignLifetime
from supervisors.errors import InvalidSpec, MailboxFull
from supervisors.interrupts import run_shielded
from supervisors.locks import guarded
from supervisors.log import log_queue
from supervisors.supervision.child_ref import ChildRef
from supervisors.supervision.named_ref import NamedRef

AnyRef = pykka.ActorRef[Any]


@dataclass(frozen=True, slots=True)
class Down:
    """Told to a watcher when the actor that it monitors has ended."""

    ref: AnyRef
    reason: Reason


@dataclass(frozen=True, slots=True)
class Exit:
    """Told to an actor with `trap_exits` when a linked actor has ended."""

    ref: AnyRef
    reason: Reason


def resolved(ref: AnyRef) -> AnyRef:
    """For the ref of a name that is held, the ref of its holder."""
    if type(ref) is NamedRef:
        with contextlib.suppress(pykka.ActorDeadError):
            return ref.holder()
    return ref


def lifetime_of(ref: AnyRef) -> Lifetime:
    """The incarnation that `ref` stands for at this moment."""
    ref = resolved(ref)
    if isinstance(ref, NamedRef):
        return Lifetime("noproc")
    if isinstance(ref, Ref):
        cell = ref.actor_inbox.mailbox if isinstance(ref, ChildRef) else ref.actor_inbox
        return cell if isinstance(cell, ActorCell) else Lifetime("noproc")
    if not isinstance(ref, pykka.ActorRef):
        raise TypeError(f"expected a pykka.ActorRef, got {ref!r}: pass what start() returned")
    return ForeignLifetime.of(ref)


def lasting_lifetime_of(ref: AnyRef) -> Lifetime:
    return ref.actor_inbox if isinstance(ref, ChildRef) else lifetime_of(ref)


def tell_past_limit(ref: AnyRef, message: object) -> None:
    """It gets into a full mailbox. For a dead actor it is dropped."""
    with contextlib.suppress(pykka.ActorDeadError):
        try:
            ref.tell(message)
        except MailboxFull:
            ref.actor_inbox.put(Envelope(message))


class Monitor:
    """One actor's watch on another. See `monitor`."""

    def __init__(self, watcher: AnyRef, target: AnyRef) -> None:
        self._watcher, self._target = resolved(watcher), target
        self._lifetimes = (lasting_lifetime_of(self._watcher), lifetime_of(target))
        self._sent: Envelope[Any] | None = None
        self._active = True
        # No `Down` may be queued after `cancel` has returned.
        self._lock = guarded(threading.Lock())
        self._lifetimes[0].watch(self, lambda _reason: self.cancel())
        self._lifetimes[1].watch((self, "target"), self._send_down)
        if not self._active:  # The watcher ended before the target was watched.
            self.cancel()

    def cancel(self, *, flush: bool = False) -> None:
        """Stop watching. With `flush`, a `Down` that is already queued is dropped too."""
        with self._lock:
            self._active = False
            if flush and self._sent is not None:
                self._sent.message = pykka_compat.NO_OP
        self._lifetimes[0].unwatch(self)
        self._lifetimes[1].unwatch((self, "target"))

    def _send_down(self, reason: Reason) -> None:
        with self._lock:
            if self._active and self._watcher.is_alive():
                envelope = Envelope[Any](Down(self._target, reason))
                inbox: Any = self._watcher.actor_inbox
                self._sent = inbox.put(envelope) or envelope
        self.cancel()


def monitor(watcher: AnyRef, target: AnyRef) -> Monitor:
    """Tell `watcher` one `Down(target, reason)` when `target` ends; `noproc` if it already has."""
    return run_shielded(Monitor, watcher, target)


def link(a: AnyRef, b: AnyRef) -> None:
    """Tie two actors: when one ends for any reason but `normal`, so does the other."""
    run_shielded(_link, a, b)


def unlink(a: AnyRef, b: AnyRef) -> None:
    """Undo `link`. It is harmless if there is none."""
    run_shielded(_unlink, a, b)


def _link(a: AnyRef, b: AnyRef) -> None:
    a, b = resolved(a), resolved(b)
    first, second = lifetime_of(a), lifetime_of(b)
    if first is not second:
        _pass_on_exit(a, first, b, second)
        _pass_on_exit(b, second, a, first)


def _unlink(a: AnyRef, b: AnyRef) -> None:
    first, second = lifetime_of(a), lifetime_of(b)
    first.unwatch(second)
    second.unwatch(first)


def _pass_on_exit(
    source: AnyRef, source_lifetime: Lifetime, partner: AnyRef, partner_lifetime: Lifetime
) -> None:
    def pass_on(reason: Reason) -> None:
        partner_lifetime.unwatch(source_lifetime)
        if getattr(pykka_compat.actor_behind(partner), "trap_exits", False):
            tell_past_limit(partner, Exit(source, reason))
        elif isinstance(reason, BaseException) or reason != "normal":
            partner_lifetime.signal(reason)

    if partner_lifetime.reason is None:
        source_lifetime.watch(partner_lifetime, pass_on)


def start_link(
    parent: AnyRef, actor_class: type[pykka.Actor], /, *args: Any, **kwargs: Any
) -> AnyRef:
    """Start an actor that is linked to `parent` before its first line runs.

    A supervisor started so shuts down when `parent` ends, even normally.
    """
    if not issubclass(actor_class, (Actor, pykka.ThreadingActor)):
        raise InvalidSpec(f"{actor_class!r} is neither a supervisors.Actor nor a ThreadingActor")
    actor = construct(actor_class, args, kwargs)
    link(parent, actor.actor_ref)
    if isinstance(actor, Actor):
        cell, parent_lifetime = cell_of(actor), lifetime_of(parent)
        if is_supervisor(actor_class):
            parent_lifetime.watch((cell, "parent"), lambda _reason: cell.signal("shutdown"))
            cell.watch(parent, lambda _reason: parent_lifetime.unwatch((cell, "parent")))
        actor._launch(system_of(parent))
    else:
        pykka_compat.start_thread(actor)
    return actor.actor_ref


def kill(ref: AnyRef) -> None:
    """End a pooled or supervised actor now, with reason `killed` and no clean-up.

    A handler that is running is abandoned. A `ThreadingActor` with no supervisor ends after its
    current message instead.
    """
    run_shielded(_kill, ref)
    log_queue.flush_latest()


def _kill(ref: AnyRef) -> None:
    lifetime = lifetime_of(ref)
    if isinstance(lifetime, ActorCell):
        lifetime.kill()
    elif lifetime.reason is None:
        lifetime.signal("killed")


def system_of(ref: AnyRef) -> ActorSystem:
    ref = resolved(ref)
    if isinstance(ref, ChildRef):
        return ref.actor_inbox.supervisor.system
    return ref.actor_inbox.system if isinstance(ref, Ref) else ActorSystem.default()
