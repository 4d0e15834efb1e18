"""The worker processes of a pool, which are reused from job to job."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tasc.errors import InvalidSetting
from tasc.execution import gevent
from tasc.execution.call import Call
from tasc.jobs.settings import PoolSettings

if TYPE_CHECKING:
    from tasc.execution.process import ProcessHost


def processes_for(settings: PoolSettings) -> Processes | None:
    return Processes() if settings.isolation == "process" else None


class Processes:
    """As many as the pool has ever needed at once, which is at most its size."""

    def __init__(self) -> None:
        from tasc.execution.process import ProcessHost  # It loads `multiprocessing`.

        if gevent.has_sockets():
            raise InvalidSetting("isolation", ..., gevent.NO_PROCESSES)
        self._new_host = ProcessHost
        self._idle: list[ProcessHost] = []
        self._is_closed = False

    def invoke(self, call: Call, function: Callable[[], Any]) -> Any:
        host = self._take()
        try:
            return host.invoke(function)
        finally:
            if call.abandoned:  # Its kill may still be on the way, and must not hit the next job.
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
