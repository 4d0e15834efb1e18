"""The event loop that coroutines run on. asyncio is imported when the first one comes."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import TYPE_CHECKING, Any

from tasc.errors import TascError
from tasc.execution import gevent, hooks
from tasc.execution.call import Call
from tasc.execution.deferred import is_coroutine
from tasc.log import log

if TYPE_CHECKING:
    import asyncio

AnyCoroutine = Coroutine[Any, Any, Any]


class EventLoop:
    """The caller's loop if one is given, and else one with a thread of its own."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = borrowed
        self._is_borrowed = borrowed is not None
        self._thread = None if borrowed is None else threading.get_ident()
        self._incoming: deque[tuple[Call, AnyCoroutine, Context]] = deque()
        # Held here, since the loop holds them only weakly.
        self._tasks: dict[asyncio.Task[None], tuple[Call, AnyCoroutine]] = {}
        self._unstarted: set[Call] = set()
        self._is_notified = self._closed = self._has_stopped = False
        self._starting = threading.Lock()  # Two first coroutines must not start a loop each.

    def is_current(self) -> bool:
        loop = self._loop
        return self._thread == threading.get_ident() and loop is not None and loop.is_running()

    def forbid_blocking(self, name: str, awaitable_form: str) -> None:
        if self.is_current():
            raise TascError(f"{name} would block the event loop; use {awaitable_form}")

    def run(self, call: Call, coroutine: AnyCoroutine, context: Context) -> None:
        """Await `coroutine` on the loop, and then finish `call`."""
        self._incoming.append((call, coroutine, context))
        # The loop clears the flag before it reads the queue, so it cannot miss this.
        if not self._is_notified:
            self._is_notified = True
            try:
                (self._loop or self._start()).call_soon_threadsafe(self._take_incoming)
            except (RuntimeError, TascError) as error:
                self._refuse_incoming(error)

    def ping(self, answer: Callable[[], object]) -> None:
        """Call `answer()` once the loop gets to it, or now if no coroutine has needed a loop."""
        if self._loop is None:
            answer()
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(answer)

    def close(self) -> None:
        with self._starting:  # A loop that is starting just now must be stopped too.
            was_closed, self._closed = self._closed, True
        if self._loop is not None and not self._is_borrowed and not was_closed:
            self._loop.call_soon_threadsafe(self._stop, self._loop)

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        # Not set in `close`: `_serve` could then leave first, and this `stop` would cut short the
        # runner's own clean-up.
        self._has_stopped = True
        loop.stop()

    def _start(self) -> asyncio.AbstractEventLoop:
        import asyncio

        if gevent.has_threads():
            raise TascError(gevent.NO_COROUTINES)
        with self._starting:
            if self._closed:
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
        self._thread = threading.get_ident()
        with runner:
            while not self._has_stopped:
                try:
                    runner.get_loop().run_forever()
                except BaseException as error:  # From an asyncio task that a callback started.
                    log.error("event_loop_interrupted", exc_info=error)

    def _take_incoming(self) -> None:
        assert self._loop is not None
        self._is_notified = False
        for _ in range(len(self._incoming)):
            call, coroutine, context = self._incoming.popleft()
            self._unstarted.add(call)
            task = self._loop.create_task(self._drive(call, coroutine), context=context)
            self._tasks[task] = call, coroutine
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        call, coroutine = self._tasks.pop(task)
        # The application may have cancelled the task before its first step.
        if call in self._unstarted:
            import asyncio

            self._unstarted.remove(call)

            _refuse(call, coroutine, asyncio.CancelledError())

    def _refuse_incoming(self, error: Exception) -> None:
        self._is_notified = False
        with contextlib.suppress(IndexError):
            while True:
                call, coroutine, _ = self._incoming.popleft()
                _refuse(call, coroutine, error)

    async def _drive(self, call: Call, coroutine: AnyCoroutine) -> None:
        self._unstarted.remove(call)
        try:
            value = await await_for(call, coroutine)
        except BaseException as error:  # `SystemExit` would end the whole loop.
            call.executor.finish(call, None, error)
            if isinstance(error, KeyboardInterrupt) and self._is_borrowed:
                raise KeyboardInterrupt from None
        else:
            call.executor.finish(call, value, None)


def _refuse(call: Call, coroutine: AnyCoroutine, error: BaseException) -> None:
    coroutine.close()
    call.executor.finish(call, None, error)


async def await_for(call: Call, coroutine: AnyCoroutine) -> Any:
    """Await a call's coroutine in this asyncio task, which is cancelled if it is abandoned."""
    import asyncio

    task = asyncio.current_task()
    assert task is not None

    def cancel() -> None:
        if call.abandoned:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    call.watch(cancel)
    try:
        value: Any = coroutine
        while type(value) is not tuple and is_coroutine(value):
            call.runs_in(value)
            value = await value
        return value
    finally:
        call.unwatch(cancel)


class PrivateLoop:
    """Runs calls to their end on the present thread, be they coroutines or not."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def run(self, call: Call, context: Context, function: Any, args: Any) -> Any:
        call.runs_in(threading.get_ident())
        if around := call.executor.env.around:
            function, args = hooks.surround, (around, function, args)
        value = context.run(function, *args)
        if not is_coroutine(value):
            return value
        import asyncio

        if gevent.has_threads():
            value.close()
            raise TascError(gevent.NO_COROUTINES)
        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(await_for(call, value), context=context)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
