"""What actors share: workers, timers and a clock."""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from supervisors.actors.clock import Clock
from supervisors.actors.timers import Timers
from supervisors.actors.workers import Workers

if TYPE_CHECKING:
    import pykka

    from supervisors.actors.actor import Actor

A = TypeVar("A", bound="Actor")

_systems: weakref.WeakSet[ActorSystem] = weakref.WeakSet()


class ActorSystem:
    """Owns a pool of workers, the timers and the clock. It starts threads when first used."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.workers = Workers()
        self.timers = Timers(self.clock)
        self._abandoned: set[object] = set()
        self.timers.driven = self.clock.drives(self)
        _systems.add(self)

    @staticmethod
    def default() -> ActorSystem:
        """The system of every actor that was given no other."""
        return _default

    @property
    def abandoned(self) -> int:
        """How many killed actors are still inside a handler."""
        return len(self._abandoned)

    def start(self, actor_class: type[A], /, *args: Any, **kwargs: Any) -> pykka.ActorRef[A]:
        """Like `actor_class.start(*args, **kwargs)`, in this system."""
        actor = actor_class(*args, **kwargs)
        actor._launch(self)
        return actor.actor_ref

    def close(self) -> None:
        """Let the threads end. Stop the system's actors first: its timers fire no more."""
        self.timers.close()
        self.workers.close()


def _reset_in_forked_child() -> None:
    for system in _systems:
        system.workers.reset()
        system.timers.reset()


_default = ActorSystem()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_forked_child)
