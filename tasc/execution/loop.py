"""An event loop for the calls of one thread or worker process."""

from __future__ import annotations

import threading
from contextvars import Context
from typing import TYPE_CHECKING, Any

from supervisors.lowlevel import NOT_UNDER_GEVENT, is_coroutine
from tasc.errors import TascError
from tasc.execution import gevent, hooks
from tasc.execution.call import Call

if TYPE_CHECKING:
    import asyncio


class PrivateLoop:
    """Runs calls to their end on the present thread, be they coroutines or not."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def run(self, call: Call, context: Context, function: Any, args: Any) -> Any:
        call.runs_in(threading.get_ident())
        if around := call.executor.env.around:
            function, args = hooks.surround, (around, function, args)
        return self.settle(call, context, context.run(function, *args))

    def settle(self, call: Call, context: Context, value: Any) -> Any:
        """The value, awaited if it is a coroutine."""
        if not is_coroutine(value):
            return value
        import asyncio

        if gevent.has_threads():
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
