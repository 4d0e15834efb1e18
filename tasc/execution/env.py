"""What surrounds the calls of one runtime.

`ExecutionEnv` is what its executors share. After it come the application's hooks (`setup` before
all else, and `around` each call), the stops at exit, and calls that must not block an event loop.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import EventLoop, after_fork, is_coroutine, safe_repr, shielded_packages
from tasc.errors import NotRunning, TascError
from tasc.execution.call import running_call

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

Hook = Callable[[Any], contextlib.AbstractContextManager[object]]
"""It is given `tasc.current()`."""

envs: weakref.WeakSet[ExecutionEnv] = weakref.WeakSet()
_hooks_of_all: list[Hook] = []
_done_setups: list[Callable[[], object]] = []
_stops: dict[Callable[[], object], None] = {}
_forks = 0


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
    is_stopping: bool = False
    stop_watchers: set[Callable[[], object]] = field(default_factory=set)
    """One for each call in a worker process, which cannot read `is_stopping`."""
    _forks: int = field(default_factory=lambda: _forks)

    def __post_init__(self) -> None:
        envs.add(self)
        self.gather_hooks()

    def gather_hooks(self) -> None:
        self.around[:] = *_hooks_of_all, *self.own_hooks

    def announce_stop(self) -> None:
        self.is_stopping = True
        for watcher in self.stop_watchers.copy():
            self.system.workers.submit(watcher)  # It writes to a pipe, which may be full.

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


# The application's hooks


@dataclass(slots=True)
class Tracing:
    read_headers: Callable[[], Mapping[str, str]] | None = None
    """While tracing is on, it gives those of the trace in which a job is being queued."""


tracing = Tracing()


def set_up(setup: Callable[[], object] | None) -> None:
    """Call it, unless it has returned before in this process."""
    if setup is not None and setup not in _done_setups:
        setup()
        _done_setups.append(setup)


def surround_all(hooks: Sequence[Hook]) -> None:
    """Have these around the calls of every runtime and pool in this process."""
    _hooks_of_all[:] = hooks
    for env in list(envs):
        env.gather_hooks()


def surround(hooks: Sequence[Hook], function: Callable[..., Any], args: Any) -> Any:
    """`function(*args)` inside the hooks, which stay entered until its coroutine has ended."""
    if inspect.iscoroutinefunction(function):
        return _enter_and_await(hooks, function, args)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_entered(hooks))
        value = function(*args)
        return _await_and_leave(stack.pop_all(), value) if is_coroutine(value) else value


async def _enter_and_await(hooks: Sequence[Hook], function: Callable[..., Any], args: Any) -> Any:
    stack = contextlib.ExitStack()
    stack.enter_context(_entered(hooks))
    return await _await_and_leave(stack, _call(function, args))


async def _call(function: Callable[..., Any], args: Any) -> Any:
    return await function(*args)  # Wrong arguments raise here, and so inside the hooks.


async def _await_and_leave(stack: contextlib.ExitStack, value: Any) -> Any:
    with stack:
        while True:  # On 3.13, a Ctrl-C at a loop's condition would skip the hooks' exits.
            if not is_coroutine(value):
                return value
            value = await value


@contextlib.contextmanager
def _entered(hooks: Sequence[Hook]) -> Iterator[None]:
    """The first is outermost. None of them can swallow the call's error."""
    failure = None
    with contextlib.ExitStack() as stack:
        try:
            for hook in tuple(hooks):
                stack.enter_context(_manager_from(hook))
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure


def _manager_from(hook: Hook) -> contextlib.AbstractContextManager[object]:
    current = sys.modules["tasc"].current  # It knows the runtime, and so cannot be imported here.
    manager = hook(current())
    if not hasattr(manager, "__enter__"):
        raise TascError(
            f"the around function {safe_repr(hook)} returned no context manager; "
            "make it a plain generator under @contextlib.contextmanager"
        )
    return manager


# Stopping whatever still runs when the interpreter exits


def call_at_exit(stop: Callable[[], object]) -> None:
    _stops[stop] = None
    # Exit handlers run last in, first out, and running callbacks may need what the others end.
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)


def cancel_at_exit(stop: Callable[[], object]) -> None:
    _stops.pop(stop, None)


def _stop_all() -> None:
    while _stops:
        _stops.popitem()[0]()


# Calls that block on a store, made from a coroutine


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
    method: Callable[Concatenate[S, P], T], uses_store: Callable[[S], bool] | None = None
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """The method as a coroutine, during which the event loop goes on.

    It stays on the loop if `uses_store(self)` is false, since then it has nothing to wait for.
    """

    async def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, T] = getattr(self, method.__name__)  # A subclass may override it.
        if uses_store is not None and not uses_store(self):
            return bound(*args, **kwargs)
        return await off_the_loop(functools.partial(bound, *args, **kwargs))

    functools.update_wrapper(call, method)
    call.__name__ = f"a{method.__name__}"
    call.__qualname__ = method.__qualname__.removesuffix(method.__name__) + call.__name__
    call.__doc__ = f"Like `{method.__name__}`, while the event loop goes on."
    return call


def _note_fork() -> None:
    global _forks
    _forks += 1
    _stops.clear()


after_fork(_note_fork)
shielded_packages.add("tasc")
