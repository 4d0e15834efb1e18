"""Finding and watching actors: monitors, links, delayed messages, names and groups.

All of them work with every kind of pykka ref.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.actor import Actor, ForeignLifetime, Ref, cell_of
from supervisors.actors.cell import ActorCell, is_supervisor
from supervisors.actors.lifetime import Lifetime, Reason
from supervisors.actors.pykka_compat import Envelope
from supervisors.actors.system import ActorSystem, construct
from supervisors.actors.timers import Throttle
from supervisors.errors import AlreadyRegistered, InvalidSpec, MailboxFull
from supervisors.interrupts import guarded, run_shielded
from supervisors.log import log, log_queue
from supervisors.supervision.child import require_seconds
from supervisors.supervision.refs import ChildRef, NamedRef

AnyRef = pykka.ActorRef[Any]

_NAMES: Any = object()
"""The names are kept like the members of a group, under this key."""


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


class Monitor:
    """One actor's watch on another. See `monitor`."""

    def __init__(self, watcher: AnyRef, target: AnyRef) -> None:
        self._watcher, self._target = resolved(watcher), target
        self._watcher_life = lasting_lifetime_of(self._watcher)
        self._target_life = lifetime_of(target)
        self._sent: Envelope[Any] | None = None
        self._active = True
        # No `Down` may be queued after `cancel` has returned.
        self._lock = guarded(threading.Lock())
        self._watcher_life.watch(self, lambda _reason: self.cancel())
        self._target_life.watch((self, "target"), self._send_down)
        if not self._active:  # The watcher ended before the target was watched.
            self.cancel()

    def cancel(self, *, flush: bool = False) -> None:
        """Stop watching. With `flush`, a `Down` that is already queued is dropped too."""
        with self._lock:
            self._active = False
            if flush and self._sent is not None:
                self._sent.message = pykka_compat.NO_OP
        self._watcher_life.unwatch(self)
        self._target_life.unwatch((self, "target"))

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
        run_shielded(pykka_compat.start_thread, actor)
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


# Messages that are sent later, on the clock of their actor's system.


class Delayed:
    """A message that is waiting to be sent. See `send_after` and `send_interval`."""

    def __init__(self, seconds: float, ref: AnyRef, message: object, repeats: bool = False) -> None:
        # A name outlasts the actors that have it.
        self._lifetime = Lifetime() if isinstance(ref, NamedRef) else lasting_lifetime_of(ref)
        self._system, self._seconds = system_of(ref), seconds
        self._letter: tuple[AnyRef, object] | None = ref, message
        self._full_log = Throttle(log, self._system.timers) if repeats else None
        # No message may be sent after `cancel` has returned.
        self._lock = guarded(threading.RLock())
        with self._lock:
            send = Delayed._send_and_repeat if repeats else Delayed._send
            self._timer = self._system.timers.after(seconds, send, self)
            self._lifetime.watch(self, lambda _reason: self.cancel())

    def cancel(self) -> bool:
        """True if a message was still to be sent, and now none will be."""
        return self._take() is not None

    def _take(self) -> tuple[AnyRef, object] | None:
        with self._lock:
            letter, self._letter = self._letter, None
            self._timer.cancel()
            self._lifetime.unwatch(self)
            return letter

    def _send(self) -> None:
        if (letter := self._take()) is not None:
            tell_past_limit(*letter)

    def _send_and_repeat(self) -> None:
        assert self._full_log is not None
        with self._lock:
            if self._letter is None:
                return
            ref, message = self._letter
            due = self._timer.when
            missed = max(self._system.clock.monotonic() - due, 0) // self._seconds
            when = due + (missed + 1) * self._seconds
            self._timer = self._system.timers.at(when, Delayed._send_and_repeat, self)
            with contextlib.suppress(pykka.ActorDeadError):
                try:
                    ref.tell(message)
                except MailboxFull:
                    self._full_log.emit(logging.WARNING, "mailbox_full", actor=str(ref))


def send_after(seconds: float, ref: AnyRef, message: object) -> Delayed:
    """Tell `ref` the message after a delay, unless it has ended by then."""
    require_seconds("send_after: seconds", seconds, zero=True)
    return Delayed(seconds, ref, message)


def send_interval(seconds: float, ref: AnyRef, message: object) -> Delayed:
    """Tell `ref` the message at a fixed rate, until `cancel()` or its end."""
    require_seconds("send_interval: seconds", seconds, zero=False)
    return Delayed(seconds, ref, message, repeats=True)


# Names and groups of actors.


@dataclass(slots=True, eq=False)
class _Entry:
    """It is its own watcher, so that many make few objects for the collector to walk."""

    table: Hashable
    key: Hashable
    ref: AnyRef
    lifetime: Lifetime
    drop: Callable[["_Entry"], None]

    def __call__(self, _reason: object) -> None:
        self.drop(self)


class Registry:
    """An entry ends with its actor. That of a ref which follows a child lasts across restarts.

    Every method may be called from any thread, and none waits for an actor.
    """

    def __init__(self) -> None:
        self._tables: dict[Hashable, dict[Hashable, _Entry]] = {}
        """The entries of each group by their lifetimes, and those of `_NAMES` by name."""
        # Two actors must not take one name, nor an actor's end drop its successor's entry.
        self._lock = guarded(threading.RLock())
        self._on_end = self._drop  # Bound once, for all entries.
        self._full_log = Throttle(log, ActorSystem.default().timers)

    def register(self, name: Hashable, ref: AnyRef) -> None:
        """Raises `AlreadyRegistered` if a live actor has the name."""
        ref, lifetime = _entry_for(ref)
        with self._lock:
            if (holder := self.whereis(name)) is not None:
                raise AlreadyRegistered(name, holder)
            self._add(_NAMES, name, ref, lifetime)

    def unregister(self, name: Hashable) -> None:
        """Harmless if nobody has it."""
        self._remove(_NAMES, name)

    def whereis(self, name: Hashable) -> AnyRef | None:
        """The ref that has this name, or `None`."""
        entry = self._tables.get(_NAMES, {}).get(name)
        # An actor is dead a moment before its entry goes, and its successor may be here first.
        return entry.ref if entry is not None and entry.ref.is_alive() else None

    def ref(self, name: Hashable) -> AnyRef:
        """It looks the name up at each send, and raises `ActorDeadError` if nobody has it."""
        hash(name)
        return NamedRef(name, self.whereis)

    def join(self, group: Hashable, ref: AnyRef) -> None:
        """Harmless if it is a member."""
        ref, lifetime = _entry_for(ref)
        with self._lock:
            if lifetime not in self._tables.get(group, ()):
                self._add(group, lifetime, ref, lifetime)

    def leave(self, group: Hashable, ref: AnyRef) -> None:
        """Harmless if it is no member."""
        with contextlib.suppress(pykka.ActorDeadError):
            _, lifetime = _entry_for(ref)
            self._remove(group, lifetime)

    def members(self, group: Hashable) -> list[AnyRef]:
        """In the order in which they joined."""
        return [ref for ref in self._refs(group) if ref.is_alive()]

    def publish(self, group: Hashable, message: object) -> int:
        """Tell each member, and return how many took it. A full one is logged and passed over."""
        count = 0
        for ref in self._refs(group):
            try:
                ref.tell(message)
                count += 1
            except MailboxFull:
                self._full_log.emit(logging.WARNING, "mailbox_full", actor=str(ref), group=group)
            except pykka.ActorDeadError:
                continue
        return count

    def _refs(self, group: Hashable) -> list[AnyRef]:
        return [entry.ref for entry in list(self._tables.get(group, {}).values())]

    def _add(self, table: Hashable, key: Hashable, ref: AnyRef, lifetime: Lifetime) -> None:
        self._remove(table, key)
        entry = _Entry(table, key, ref, lifetime, self._on_end)
        self._tables.setdefault(table, {})[key] = entry
        lifetime.watch(entry, entry)

    def _remove(self, table: Hashable, key: Hashable) -> None:
        if (entry := self._tables.get(table, {}).get(key)) is not None:
            self._drop(entry)

    def _drop(self, entry: _Entry) -> None:
        with self._lock:
            entries = self._tables.get(entry.table, {})
            if entries.get(entry.key) is entry:
                del entries[entry.key]
                if not entries:
                    del self._tables[entry.table]
            # Last, or a supervisor could revive the child while its old entry is still listed.
            entry.lifetime.unwatch(entry)


def _entry_for(ref: AnyRef) -> tuple[AnyRef, Lifetime]:
    ref = ref.holder() if isinstance(ref, NamedRef) else ref
    lifetime = lasting_lifetime_of(ref)
    if not ref.is_alive():
        raise pykka.ActorDeadError(f"{ref} has stopped")
    return ref, lifetime


# What a ref stands for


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


def system_of(ref: AnyRef) -> ActorSystem:
    ref = resolved(ref)
    if isinstance(ref, ChildRef):
        return ref.actor_inbox.supervisor.system
    return ref.actor_inbox.system if isinstance(ref, Ref) else ActorSystem.default()
