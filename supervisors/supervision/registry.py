"""Names and groups of actors."""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import pykka

from supervisors.actors.lifetime import Lifetime
from supervisors.actors.system import ActorSystem
from supervisors.actors.throttle import Throttle
from supervisors.errors import AlreadyRegistered, MailboxFull
from supervisors.locks import guarded
from supervisors.log import log
from supervisors.supervision.named_ref import NamedRef
from supervisors.supervision.signals import AnyRef, lasting_lifetime_of

_NAMES: Any = object()
"""The names are kept like the members of a group, under this key."""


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
            self._remove(group, _entry_for(ref)[1])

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
            if (entries := self._tables.get(entry.table, {})).get(entry.key) is entry:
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
