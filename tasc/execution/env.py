"""What the executors of one runtime share."""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import EventLoop, after_fork, shielded_packages
from tasc.errors import NotRunning, TascError
from tasc.execution.call import running_call
from tasc.execution.hooks import Hook

# Calls that block on a store, made from a coroutine.

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def is_on_a_loop() -> bool:
    # Unlike `get_running_loop`, this does not raise, which would cost each `queue` a microsecond.
    return "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop() is not None


def forbid_blocking(name: str, awaitable_form: str) -> None:
    if is_on_a_loop():
        raise TascError(f"{name} would block the event loop on the store; use {awaitable_form}")


async def off_the_loop(call: Callable[[], T]) -> T:
    """On a worker. A store that hangs would fill the loop's own threads, which others need."""
    import asyncio

    outcome, context = Future[T](), contextvars.copy_context()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(context.run(call))
            except BaseException as error:
                outcome.set_exception(error)

    ActorSystem.default().workers.submit(run)
    return await asyncio.wrap_future(outcome)


def twin(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """The method as a coroutine, during which the event loop goes on."""

    async def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await off_the_loop(functools.partial(method, self, *args, **kwargs))

    call.__doc__ = f"Like `{method.__name__}`, while the event loop goes on."
    return call


# What the executors of one runtime share.

shielded_packages.add("tasc")
envs: weakref.WeakSet[ExecutionEnv] = weakref.WeakSet()
_hooks_of_all: list[Hook] = []
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


after_fork(_count_fork)


def surround_all(hooks: Sequence[Hook]) -> None:
    """Have these around the calls of every runtime and pool in this process."""
    _hooks_of_all[:] = hooks
    for env in list(envs):
        env.gather_hooks()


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
    setup: Callable[[], object] | None = None
    own_hooks: tuple[Hook, ...] = ()
    prepare_worker: Callable[[], object] | None = None
    """What each worker process calls before `setup`."""
    around: list[Hook] = field(default_factory=list)
    """Those of the whole process, and then `own_hooks`."""
    _forks: int = field(default_factory=lambda: _forks)

    def __post_init__(self) -> None:
        envs.add(self)
        self.gather_hooks()

    def gather_hooks(self) -> None:
        self.around[:] = *_hooks_of_all, *self.own_hooks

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

    def forbid_blocking(self, name: str, awaitable_form: str) -> None:
        if self.loop.is_current():
            raise TascError(f"{name} would block the event loop; use {awaitable_form}")

    def is_inside(self) -> bool:
        """Is the caller something that a stop would wait for?"""
        call = running_call.get(None)
        return self.system.workers.owns_current_thread() or (
            call is not None and call.executor.env is self
        )
