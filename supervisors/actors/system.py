"""What actors share: workers, timers, an event loop and a clock."""

from __future__ import annotations

import time as real
import weakref
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import pykka

from supervisors.actors.constructing import construct
from supervisors.actors.loop import EventLoop
from supervisors.actors.timers import Timers
from supervisors.actors.workers import Workers
from supervisors.forks import after_fork
from supervisors.log import log_queue

A = TypeVar("A", bound=pykka.Actor)

_systems: weakref.WeakSet[ActorSystem] = weakref.WeakSet()


class Clock:
    """Real time. A subclass that moves time by hand overrides all three methods."""

    if TYPE_CHECKING:

        def monotonic(self) -> float:
            """Seconds on a clock that never jumps."""

        def time(self) -> float:
            """Seconds since the epoch on the wall clock."""

    else:  # Bound directly, since every run reads them.
        monotonic = staticmethod(real.monotonic)
        time = staticmethod(real.time)

    def drives(self, system: ActorSystem) -> bool:
        """Asked once by each system. True says that this clock fires its timers."""
        return False


class Launchable(Protocol):
    """A `supervisors.Actor`. The name is private, since a proxy exposes each public one."""

    def _launch(self, system: ActorSystem) -> None: ...


class ActorSystem:
    """Owns a pool of workers, the timers and the clock. It starts threads when first used."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.workers, self.loop = Workers(), EventLoop()
        self.timers = Timers(self.clock.monotonic, self.clock.time)
        if self.clock.drives(self):
            self.timers.leave_to_clock()
        _systems.add(self)

    @staticmethod
    def default() -> ActorSystem:
        """The system of every actor that was given no other."""
        return _default

    @property
    def abandoned(self) -> int:
        """How many killed actors are still inside a handler."""
        return len(self.workers.abandoned)

    def start(self, actor_class: type[A], /, *args: Any, **kwargs: Any) -> pykka.ActorRef[A]:
        """Like `actor_class.start(*args, **kwargs)`, in this system."""
        actor = construct(actor_class, args, kwargs)
        cast(Launchable, actor)._launch(self)
        return actor.actor_ref

    def close(self) -> None:
        """Let the threads end. Stop the system's actors first: its timers fire no more."""
        self.timers.close()
        self.loop.close()
        self.workers.close()


def _reset_in_forked_child() -> None:
    log_queue.reset()
    for system in _systems:
        system.workers.reset()
        system.timers.reset()
        system.loop.reset()


_default = ActorSystem()
log_queue.write_through(_default.workers.submit)
after_fork(_reset_in_forked_child)
