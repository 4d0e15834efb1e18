"""What the executors of one runtime share."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass, field

from supervisors import ActorSystem
from supervisors.lowlevel import shielded_packages
from tasc.errors import NotRunning
from tasc.execution.call import running_call
from tasc.execution.loop import EventLoop

shielded_packages.add("tasc")
envs: weakref.WeakSet[ExecutionEnv] = weakref.WeakSet()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def default_node_name() -> str:
    import socket

    return f"{socket.gethostname()}:{os.getpid()}"


@dataclass(slots=True, eq=False, weakref_slot=True)
class ExecutionEnv:
    system: ActorSystem
    loop: EventLoop = field(default_factory=EventLoop)
    node: str = field(default_factory=default_node_name)
    runtime: object = None
    """For `tasc.current().runtime`. A standalone pool has none."""
    _forks: int = field(default_factory=lambda: _forks)

    def __post_init__(self) -> None:
        envs.add(self)

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, which has none of the threads."""
        return self._forks != _forks

    def forbid_inherited(self) -> None:
        if self._forks != _forks:
            raise NotRunning(
                "this was started before the process forked, and its threads stayed in the "
                "parent; start it after the fork (in gunicorn, from post_fork)"
            )

    def is_inside(self) -> bool:
        """Is the caller something that a stop would wait for?"""
        call = running_call.get(None)
        return self.system.workers.owns_current_thread() or (
            call is not None and call.executor.env is self
        )
