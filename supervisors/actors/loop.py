"""The event loop that coroutines run on. asyncio is imported when the first one comes."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from supervisors.interrupts import guarded
from supervisors.log import log

if TYPE_CHECKING:
    import asyncio

    from supervisors.actors.system import Workers

AnyCoroutine = Coroutine[Any, Any, Any]
Outcome = Callable[[Any, BaseException | None], object]

NOT_UNDER_GEVENT = (
    "`async def` does not work under gevent, where its event loop would take the application's "
    "only thread; write a plain function, or run it in a process that gevent has not patched"
)

current_step: ContextVar[AsyncStep | None] = ContextVar("supervisors_step", default=None)
_borrowed: weakref.WeakSet[EventLoop] = weakref.WeakSet()


def is_patched_by_gevent(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched(module))


def is_coroutine(value: object) -> bool:
    """True for Cython's coroutines and those of `types.coroutine` too."""
    if type(value) is GeneratorType:
        import inspect

        return inspect.isawaitable(value)
    return isinstance(value, Coroutine)


def cancel_soon(task: asyncio.Task[Any]) -> None:
    """From any thread."""
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        task.get_loop().call_soon_threadsafe(task.cancel)


class Awaiter:
    """On whose behalf a coroutine is awaited."""

    __slots__ = ()

    def on_awaiting(self, coroutine: AnyCoroutine, task: asyncio.Task[Any]) -> None:
        """On the loop. `cancel_soon(task)` ends the wait."""

    def on_awaited(self, value: object, error: BaseException | None) -> None:
        """Called once, most often on the loop."""


class EventLoop:
    """One with a thread of its own, unless it is told to borrow the caller's."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with no loop. A forked child has none of its parent's threads."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self.thread: int | None = None
        self._incoming: deque[tuple[Awaiter, AnyCoroutine, Context]] = deque()
        self._started: set[asyncio.Task[Any]] = set()  # The loop holds them only weakly.
        self._is_borrowed = self._is_notified = self._has_stopped = self.is_closed = False
        # Two first coroutines must not start a loop each.
        self._starting = guarded(threading.Lock())

    def borrow(self, loop: asyncio.AbstractEventLoop) -> None:
        """On that loop's thread, and before the first coroutine."""
        self._loop, self._is_borrowed, self.thread = loop, True, threading.get_ident()
        _borrowed.add(self)

    @staticmethod
    def borrowed_here() -> EventLoop | None:
        """One that has borrowed the loop which the caller is on."""
        if not _borrowed:
            return None
        still_open = (each for each in list(_borrowed) if not each.is_closed)
        return next((each for each in still_open if each.is_current()), None)

    def is_current(self) -> bool:
        loop = self._loop
        return self.thread == threading.get_ident() and loop is not None and loop.is_running()

    def run(self, awaiter: Awaiter, coroutine: AnyCoroutine, context: Context) -> None:
        """Await it, and then any coroutine that it returns."""
        self._incoming.append((awaiter, coroutine, context))
        # The loop clears the flag before it reads the queue, so it cannot miss this.
        if not self._is_notified:
            self._is_notified = True
            try:
                loop = self._loop or self._start()
                loop.call_soon_threadsafe(self._take_incoming)
            except RuntimeError as error:
                self._refuse_incoming(error)

    def ping(self, answer: Callable[[], object]) -> None:
        """Call `answer()` once the loop gets to it, or now if no coroutine has needed a loop."""
        if self._loop is None:
            answer()
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(answer)

    def close(self) -> None:
        with self._starting:  # A loop that is starting just now must be stopped too.
            was_closed, self.is_closed = self.is_closed, True
        if self._loop is not None and not self._is_borrowed and not was_closed:
            self._loop.call_soon_threadsafe(self._stop, self._loop)

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        # Not set in `close`: `_serve` could then leave first, and this `stop` would cut short the
        # runner's own clean-up.
        self._has_stopped = True
        loop.stop()

    def _start(self) -> asyncio.AbstractEventLoop:
        import asyncio

        if is_patched_by_gevent("threading"):
            raise RuntimeError(NOT_UNDER_GEVENT)
        with self._starting:
            if self.is_closed:
                raise RuntimeError("the event loop has stopped")
            if self._loop is None:
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                loop = runner.get_loop()
                threading.Thread(
                    target=self._serve, args=(runner,), name="tasc-loop", daemon=True
                ).start()
                self._loop = loop
            return self._loop

    def _serve(self, runner: asyncio.Runner) -> None:
        self.thread = threading.get_ident()
        with runner:
            while not self._has_stopped:
                try:
                    runner.get_loop().run_forever()
                except BaseException as error:  # From an asyncio task that a callback started.
                    log.error("event_loop_interrupted", exc_info=error)

    def _take_incoming(self) -> None:
        assert self._loop is not None
        self._is_notified = False
        unstarted: dict[Awaiter, AnyCoroutine] = {}
        for _ in range(len(self._incoming)):
            awaiter, coroutine, context = self._incoming.popleft()
            unstarted[awaiter] = coroutine
            self._loop.create_task(self._drive(awaiter, unstarted), context=context)
        self._loop.call_soon(self._refuse_unstarted, unstarted)

    async def _drive(self, awaiter: Awaiter, unstarted: dict[Awaiter, AnyCoroutine]) -> None:
        value: Any = unstarted.pop(awaiter)
        task = sys.modules["asyncio"].current_task()
        self._started.add(task)
        try:
            awaiter.on_awaiting(value, task)
            while True:
                value = await value
                if value is None or type(value) is tuple or not is_coroutine(value):
                    break
                # Last: on 3.14, a Ctrl-C at an `if` that ends a loop would skip the `except`.
                awaiter.on_awaiting(value, task)
        except BaseException as error:  # `SystemExit` would end the whole loop.
            self._started.discard(task)
            awaiter.on_awaited(None, error)
            if isinstance(error, KeyboardInterrupt) and self._is_borrowed:
                raise KeyboardInterrupt from None
        else:
            self._started.discard(task)
            awaiter.on_awaited(value, None)

    def _refuse_unstarted(self, unstarted: dict[Awaiter, AnyCoroutine]) -> None:
        """Each has had its first step by now, unless the application cancelled it before that."""
        for awaiter, coroutine in unstarted.items():
            coroutine.close()
            awaiter.on_awaited(None, sys.modules["asyncio"].CancelledError())
        unstarted.clear()  # A dict keeps its size, and the coroutines that still run hold this one.

    def _refuse_incoming(self, error: Exception) -> None:
        self._is_notified = False
        with contextlib.suppress(IndexError):
            while True:
                awaiter, coroutine, _ = self._incoming.popleft()
                coroutine.close()
                awaiter.on_awaited(None, error)


class AsyncStep(Awaiter):
    """An actor's `async def` handler or hook, while it is awaited.

    The actor's turn lasts until `then(value, error)` has run, but holds no thread meanwhile.
    """

    def __init__(
        self, coroutine: AnyCoroutine, loop: EventLoop, workers: Workers, then: Outcome
    ) -> None:
        self.loop = loop
        self._coroutine, self._workers, self._then = coroutine, workers, then
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelled = self._is_over = False
        # A late `mark_busy` must not follow the end, or a manual clock would wait for ever.
        self._lock = guarded(threading.Lock())

    def start(self) -> None:
        self.mark_busy()
        context = Context()
        context.run(current_step.set, self)
        self.loop.run(self, self._coroutine, context)

    def cancel(self) -> None:
        """From any thread, also before the start."""
        self._is_cancelled = True
        if (task := self._task) is not None:
            cancel_soon(task)

    def is_current(self) -> bool:
        """Is the caller this very coroutine, and not a task that it has started?"""
        return self.loop.is_current() and sys.modules["asyncio"].current_task() is self._task

    def mark_busy(self) -> None:
        """For a manual clock."""
        with self._lock:
            if not self._is_over:
                self._workers.hold(self)

    def mark_idle_unless(self, is_answered: Callable[[], bool]) -> None:
        with self._lock:  # Whoever answers calls `mark_busy` afterwards.
            if not is_answered():
                self._workers.release(self)

    def on_awaiting(self, coroutine: AnyCoroutine, task: asyncio.Task[Any]) -> None:
        self._task = task
        if self._is_cancelled:  # Read after the task is set, which `cancel` reads last.
            coroutine.close()
            raise sys.modules["asyncio"].CancelledError

    def on_awaited(self, value: object, error: BaseException | None) -> None:
        self._workers.submit(lambda: self._then(value, error))
        with self._lock:
            self._is_over, self._task = True, None
            self._workers.release(self)
