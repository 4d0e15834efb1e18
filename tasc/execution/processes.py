"""Worker processes that are reused from call to call, by a pool or by a scheduler's tasks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tasc.errors import InvalidSetting
from tasc.execution import gevent
from tasc.execution.call import running_call

if TYPE_CHECKING:
    from tasc.execution.process import ProcessHost


class Processes:
    """As many as were ever needed at once, which their executor limits."""

    def __init__(self, max_calls: int | None) -> None:
        from tasc.execution.process import ProcessHost  # It loads `multiprocessing`.

        if gevent.has_sockets():
            raise InvalidSetting("isolation", ..., gevent.NO_PROCESSES)
        self._new_host, self._max_calls = ProcessHost, max_calls
        self._idle: list[ProcessHost] = []
        self._is_closed = False

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any:
        """From inside a call."""
        host = self._take()
        try:
            return host.invoke(function, *args)
        finally:
            if (call := running_call.get()).abandoned:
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
