"""One call of user code: what became of it, which results it may give, and how it sleeps."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import threading
import time
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import CancelledError
from contextvars import ContextVar
from datetime import datetime
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import (
    Awaiter,
    Timer,
    Waiters,
    block,
    cancel_soon,
    guarded,
    release_frames,
    suspend,
    wake_all,
)
from tasc.errors import BadResult, TascError
from tasc.log import log

if TYPE_CHECKING:
    from tasc.execution.executor import Executor

T = TypeVar("T")

running_call: ContextVar[Call] = ContextVar("tasc_call")

UNFINISHED = TascError("the call did not finish")
SENDING_PHASES = ("init", "run", "on_receive")
"""The callbacks that have a commit, with which they can send messages."""

_OURS = ("tasc.", "supervisors.actors.loop")
_DEFERRING = ("__await__", "__next__", "__anext__")
_PLAIN = (tuple, type(None), int, str, dict, list)
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_PAUSE_SECONDS = 0.0001


class CallInfo(NamedTuple):
    """What a call may know of itself. It can be sent to a worker process."""

    due: datetime
    attempt: int
    key: str
    node: str
    log_fields: Mapping[str, object]
    name: str
    phase: str
    """The name of a callback, or `job` or `undo`."""
    trace: Mapping[str, str] | None = None
    """The headers of the trace in which its job was queued."""


class Call(Awaiter):
    """`function(*args)`, and what became of it, which only its executor writes.

    The executor calls either `on_end`, or `on_abandon` and then, if the function ever returns,
    `on_late_return`. None of them may raise.
    """

    __slots__ = (
        "_watchers",
        "abandoned",
        "args",
        "arrivals",
        "cancelled",
        "deadline",
        "error",
        "executor",
        "function",
        "place",
        "started",
        "timeout",
        "token",
        "value",
    )
    arrivals: int
    deadline: float
    place: Any
    """Where it runs: a thread's id, an asyncio task or a worker process."""

    runs_while_draining = lends_slot = False

    def __init__(
        self, executor: Executor, function: Callable[..., Any] | None, args: Any, timeout: float
    ) -> None:
        self.executor = executor
        self.function: Any = function
        self.args = args
        self.timeout = timeout
        self.started: float | None = None
        self.token: object = None
        """What it holds among the workers, so that a manual clock waits for it."""
        self.value: Any = None
        self.error: BaseException | None = UNFINISHED
        self.cancelled = self.abandoned = False
        self._watchers: list[Callable[[], object]] | None = None

    @property
    def subject(self) -> Hashable:
        """The task or job whose abandoned calls this one counts among."""
        return None

    @property
    def is_users_code(self) -> bool:
        """False if its function hands the user's on, to wherever the hooks must be entered."""
        return False

    @property
    def is_aborted_job(self) -> bool:
        """True too if it timed out, or its node gave it up: it is no longer the job's attempt."""
        return self.abandoned and self.info().phase in ("job", "undo")

    def info(self) -> CallInfo:
        raise NotImplementedError

    def address(self, home: object) -> Any:
        """That of its task, if it is a task's. `home` is a guess at what keeps that."""
        return None

    @contextlib.contextmanager
    def lending_slot(self) -> Iterator[None]:
        """Around a wait, during which another call may run in its place."""
        self.executor.lend_slot(self)
        try:
            yield
        finally:
            self.executor.slots.reclaim(self)

    def tell(self, scheduler: object, sending: Any) -> None:
        raise TascError(
            "tasc.current().tell works only in a task's init, run and on_receive; "
            "here, use the runtime's or a client's tell, with once=tasc.current().key"
        )

    def ask_pool(self, request: str, *args: Any) -> Any:
        """Call this method of the job's `JobOwner`, from wherever the call runs."""
        raise TascError(
            "only a job has progress, and can finish(); a task keeps what it needs in its state"
        )

    def logger(self) -> Any:
        return log.bind(**self.info().log_fields)

    def on_awaiting(self, coroutine: object, task: Any) -> None:
        self.place = task
        if self.abandoned:  # Read after the task is set, which `signal` reads last.
            cancel_soon(task)

    def on_awaited(self, value: object, error: BaseException | None) -> None:
        self.executor.finish(self, value, error)

    def on_end(self) -> None:
        """`value` or `error` is the outcome. `UNFINISHED` says that it was never started."""

    def on_abandon(self, timeout: BaseException | None) -> None:
        """It timed out or was cancelled, and may still be running."""

    def on_late_return(self) -> None:
        """It has returned after all, with `value` or `error`."""

    def signal(self) -> None:
        """Turn `cancelled` true, which asks the function to end."""
        self.cancelled = True
        for watcher in tuple(self._watchers or ()):
            watcher()
        place: Any = self.place if self.abandoned else None
        if hasattr(place, "get_coro"):
            cancel_soon(place)

    def watch(self, watcher: Callable[[], object]) -> None:
        """Call `watcher()` at each signal, and now if there has been one."""
        if self._watchers is None:
            self._watchers = []
        self._watchers.append(watcher)
        if self.cancelled:  # Read after adding, so that a signal in between is not missed.
            watcher()

    def unwatch(self, watcher: Callable[[], object]) -> None:
        if self._watchers is not None:
            self._watchers.remove(watcher)


class Aborted(CancelledError):
    """Raised inside a job that has been aborted."""


def forbid_if_aborted() -> None:
    """A thread cannot be killed, so an aborted job is stopped where it asks for more work."""
    call = running_call.get(None)
    if call is not None and call.is_aborted_job:
        raise Aborted(
            f"this attempt of {call.info().name} was aborted or has timed out, "
            "so it can start no more work and wait for none; let it end"
        )


def block_unless_aborted(
    waiters: Waiters, ready: Callable[[], object], timeout: float | None
) -> None:
    """Like `block`, but it raises as soon as the job that calls it is aborted."""
    call = running_call.get(None)
    if call is None:
        block(waiters, ready, timeout)
        return
    own: Waiters = []  # An abort must not wake the others who wait for the same thing.
    wake = functools.partial(wake_all, own)

    def on_signal() -> None:
        if call.is_aborted_job:
            wake()

    waiters.append(wake)
    call.watch(on_signal)
    try:
        block(own, lambda: ready() or call.is_aborted_job, timeout)
    finally:
        call.unwatch(on_signal)
        with contextlib.suppress(ValueError):
            waiters.remove(wake)
    forbid_if_aborted()


def tidied(error: BaseException) -> BaseException:
    """`error` without its frames' locals, and with a traceback that starts in the user's code."""
    release_frames(error)
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        entry = entry.tb_next
    return error.with_traceback(entry)


# Results that are a function's body still waiting to be run: coroutines and generators.


def may_be_deferred(value: object) -> bool:
    kind = type(value)
    return kind not in _PLAIN and any(hasattr(kind, method) for method in _DEFERRING)


def check_not_generator(function: object) -> object:
    if type(function) is FunctionType and not function.__code__.co_flags & _GENERATOR_FLAGS:
        return function  # The usual case, for which `inspect` would take a fifth of a `queue`.
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValueError("a generator would never be run; use return, and not yield")
    return function


def check_has_run(result: object) -> None:
    """Raise `BadResult` for a body that nothing will run, which must not pass for a success."""
    unrun = _describe_unrun(result)
    if unrun is not None:
        remedy = "use return and not yield, or await it in an `async def`"
        raise BadResult(f"it returned {unrun}, which nothing will run; {remedy}")


def _describe_unrun(value: object) -> str | None:
    """What to call a deferred result that nothing will run. `None` if it is surely meant."""
    kind = type(value)
    if isinstance(value, Generator | AsyncGenerator):
        name = getattr(value, "__qualname__", kind.__qualname__)
        return None if name.endswith("<genexpr>") else f"the generator {name}"
    is_future = hasattr(kind, "result") or hasattr(kind, "get")
    if hasattr(kind, "__await__") and not is_future:
        return f"the awaitable {kind.__qualname__}"
    return None


class Sleep:
    """A sleep inside a call, on the system's clock. To a manual clock a sleeping call is idle."""

    def __init__(
        self, call: Call, system: ActorSystem, seconds: float, *, ends_on_signal: bool
    ) -> None:
        self._call = call
        self._system = system
        self._seconds = seconds
        self._ends_on_signal = ends_on_signal
        self._timer: Timer | None = None
        self._waiters: Waiters = []
        self._over = seconds <= 0
        # If the timer fires before the sleep starts, the call must stay marked busy, or
        # `ManualClock` advances too early.
        self._lock = guarded(threading.Lock())

    def __enter__(self) -> Self:
        if 0 < self._seconds < math.inf:
            self._timer = self._system.timers.after(self._seconds, Sleep._wake, self)
        if self._ends_on_signal:
            self._call.watch(self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        self._wake()
        if self._timer is not None:
            self._timer.cancel()
        if self._ends_on_signal:
            self._call.unwatch(self._wake)

    def wait(self) -> None:
        self._mark_idle()
        block(self._waiters, lambda: self._over, None)

    async def await_end(self) -> None:
        self._mark_idle()
        await suspend(self._waiters, lambda: self._over)

    def _mark_idle(self) -> None:
        with self._lock:
            if not self._over and self._call_goes_on():
                self._system.workers.release(self._call.token)

    def _wake(self) -> None:
        with self._lock:
            if not self._over and self._call_goes_on():
                self._system.workers.hold(self._call.token)
            self._over = True
        wake_all(self._waiters)

    def _call_goes_on(self) -> bool:
        """False in a thread or an asyncio task that has outlived the call which started it."""
        return self._call.function is not None


def fairly(items: Iterable[T], between_pauses: int = 100) -> Iterator[T]:
    """Let other threads run during a long loop. Else each wake-up waits 5 ms for the GIL."""
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, between_pauses)):
        yield from chunk
        if len(chunk) == between_pauses:
            time.sleep(_PAUSE_SECONDS)
