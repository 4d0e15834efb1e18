"""The event loop that coroutines run on. asyncio is imported when the first one comes."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Coroutine
from contextvars import Context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from tasc.errors import TascError
from tasc.execution.call import Call, log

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
            except RuntimeError as error:
                self._refuse_incoming(error)

    def close(self) -> None:
        with self._starting:  # A loop that is starting just now must be stopped too.
            was_closed, self._closed = self._closed, True
        if self._loop is not None and not self._is_borrowed and not was_closed:
            self._loop.call_soon_threadsafe(self._stop, self._loop)

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._has_stopped = True  # Only now, or this call could interrupt the runner's clean-up.
        loop.stop()

    def _start(self) -> asyncio.AbstractEventLoop:
        import asyncio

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
            task = self._loop.create_task(self._drive(call, coroutine), context=context)
            self._tasks[task] = call, coroutine
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        call, coroutine = self._tasks.pop(task)
        # The application may have cancelled the task before its first step.
        if task.cancelled() and call.token is call:
            import asyncio

            _refuse(call, coroutine, asyncio.CancelledError())

    def _refuse_incoming(self, error: RuntimeError) -> None:
        self._is_notified = False
        with contextlib.suppress(IndexError):
            while True:
                call, coroutine, _ = self._incoming.popleft()
                _refuse(call, coroutine, error)

    async def _drive(self, call: Call, coroutine: AnyCoroutine) -> None:
        try:
            call.value = await await_for(call, coroutine)
            call.error = None
        except BaseException as error:  # `SystemExit` would end the whole loop.
            call.error = error
        interrupted = isinstance(call.error, KeyboardInterrupt)
        call.executor.finish_coroutine(call)
        if interrupted and self._is_borrowed:
            raise KeyboardInterrupt


def _refuse(call: Call, coroutine: AnyCoroutine, error: BaseException) -> None:
    coroutine.close()
    call.error = error
    call.executor.finish_coroutine(call)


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
        while isinstance(value, CoroutineType):
            call.place = value
            value = await value
        return value
    finally:
        call.unwatch(cancel)


class PrivateLoop:
    """Runs calls to their end on the present thread, be they coroutines or not."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def run(self, call: Call, context: Context, function: Any, args: Any) -> Any:
        call.place = threading.get_ident()
        value = context.run(function, *args)
        if not isinstance(value, CoroutineType):
            return value
        import asyncio

        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(await_for(call, value), context=context)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
