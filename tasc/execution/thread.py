"""A thread that keeps what is made on it, such as a `sqlite3` connection."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tasc.execution.call import Call, running_call
from tasc.execution.loop import PrivateLoop

_Outcome = tuple[Any, BaseException | None]
_Order = tuple[Call, contextvars.Context, Callable[..., Any], tuple[Any, ...]]


class ThreadHost:
    """Makes calls on a thread of its own, one at a time."""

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
