"""Where an isolated call runs: on its own thread or event loop, or in a pool of processes."""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from supervisors.lowlevel import NOT_UNDER_GEVENT, is_coroutine, is_patched_by_gevent
from tasc.errors import InvalidSetting, TascError
from tasc.execution.call import Call, running_call
from tasc.execution.env import surround

if TYPE_CHECKING:
    import asyncio

    from tasc.execution.process import ProcessHost

_Outcome = tuple[Any, BaseException | None]
_Order = tuple[Call, Context, Callable[..., Any], tuple[Any, ...]]

NO_PROCESSES_UNDER_GEVENT = (
    "a worker process does not work under gevent, whose pipes do not block; "
    "run this in a process that gevent has not patched, such as `tasc run`"
)


def has_gevent_threads() -> bool:
    return is_patched_by_gevent("threading")


def has_gevent_sockets() -> bool:
    return is_patched_by_gevent("socket")


class PrivateLoop:
    """Runs calls to their end on the present thread, be they coroutines or not."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def run(self, call: Call, context: Context, function: Any, args: Any) -> Any:
        call.place = threading.get_ident()
        if around := call.executor.env.around:
            function, args = surround, (around, function, args)
        return self.settle(call, context, context.run(function, *args))

    def settle(self, call: Call, context: Context, value: Any) -> Any:
        """The value, awaited if it is a coroutine."""
        if not is_coroutine(value):
            return value
        import asyncio

        if has_gevent_threads():
            value.close()
            raise TascError(NOT_UNDER_GEVENT)
        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(_await_for(call, value), context=context)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()


async def _await_for(call: Call, value: Any) -> Any:
    import asyncio

    while is_coroutine(value):
        call.on_awaiting(value, asyncio.current_task())
        value = await value
    return value


class ThreadHost:
    """Makes calls one at a time on its own thread, as a `sqlite3` connection needs, for one."""

    def __init__(self) -> None:
        self._orders: SimpleQueue[_Order | None] = SimpleQueue()
        self._outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.is_alive = True

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any:
        """From inside a call: hand it to the thread, and wait."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="tasc-task", daemon=True)
            self._thread.start()
        self._orders.put((running_call.get(), contextvars.copy_context(), function, args))
        value, error = self._outcomes.get()
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        self.is_alive = False
        self._orders.put(None)

    def _serve(self) -> None:
        loop = PrivateLoop()
        while (order := self._orders.get()) is not None:
            try:
                self._outcomes.put((loop.run(*order), None))
            except BaseException as error:
                self._outcomes.put((None, error))
            del order
        loop.close()


class Processes:
    """Worker processes that are reused: as many as their executor has ever needed at once."""

    def __init__(self, max_calls: int | None) -> None:
        from tasc.execution.process import ProcessHost  # It loads `multiprocessing`.

        if has_gevent_sockets():
            raise InvalidSetting("isolation", ..., NO_PROCESSES_UNDER_GEVENT)
        self._new_host, self._max_calls = ProcessHost, max_calls
        self._idle: list[ProcessHost] = []
        self._is_closed = False

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any:
        """From inside a call."""
        host = self._take()
        try:
            return host.invoke(function, *args)
        finally:
            call = running_call.get()
            if call.abandoned:
                host.close()  # Its kill may still be on the way, and must not hit the next call.
            elif host.calls == self._max_calls:
                call.executor.extend_timeout(call, math.inf)  # Its work is done.
                host.close()
            else:
                self._idle.append(host)
            if self._is_closed:  # Read after adding, since `close` may have just looked.
                self.close()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> ProcessHost:
        with contextlib.suppress(IndexError):
            while True:
                host = self._idle.pop()
                if host.is_alive and not host.has_died():
                    return host
                host.close()
        return self._new_host()
