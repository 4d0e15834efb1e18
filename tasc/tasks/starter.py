"""Holds runs back from the executor for their scheduler's rate, or until a store has noted them.

A store that has noted a run takes it for lost if this node dies. So no more are noted than can
start, or a death would count against every run that was only waiting.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from supervisors.lowlevel import guarded
from tasc.execution.call import Call
from tasc.execution.executor import Executor

_Waiting = tuple[Any, Callable[[Any], object] | None]
"""A run's `Callback`, and what notes it."""


class Tokens(Protocol):
    def admit(self) -> bool:
        """Spend one, or else see that `Starter.start_some` is called when there may be one."""


class Starter:
    """Its queues hold at most one live call for each task."""

    def __init__(self, executor: Executor, limit: int) -> None:
        self.admitted: dict[Call, bool] = {}
        """The calls that it has let through and that have not ended, and if each is a suspect."""
        self._executor, self._limit = executor, limit
        self._tokens: Tokens | None = None
        self._plain: deque[_Waiting] = deque()
        self._suspects: deque[_Waiting] = deque()
        self._has_suspect = False
        self._lock = guarded(threading.Lock())  # Two threads must not both take the last place.

    def __len__(self) -> int:
        return len(self._plain) + len(self._suspects)

    def limit_by(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def submit(self, call: Call, note: Callable[[Any], object] | None, is_suspect: bool) -> None:
        """`note(call)` is called on a worker, and must see that the executor gets the call.

        A suspect has been lost before. They run one at a time, so that one which kills this node
        takes no other along.
        """
        (self._suspects if is_suspect else self._plain).append((call, note))
        self.start_some()

    def on_ended(self, call: Call) -> None:
        with self._lock:
            if self.admitted.pop(call, False):
                self._has_suspect = False
        self.start_some()

    def start_some(self) -> None:
        with self._lock:
            ready = list(iter(self._next, None))
        for call, note in ready:
            if note is None:
                self._executor.submit(call)
            else:
                self._executor.env.system.workers.submit(functools.partial(note, call))

    def _next(self) -> _Waiting | None:
        while len(self.admitted) < self._limit and not self._executor.draining:
            line = self._suspects if self._suspects and not self._has_suspect else self._plain
            if not line:
                break
            if line[0][0].cancelled:
                line.popleft()
            elif (run := line[0][0]).is_paused:
                line.popleft()
                self._executor.env.system.workers.submit(run.put_off)
            elif self._tokens is None or self._tokens.admit():
                self.admitted[line[0][0]] = line is self._suspects
                self._has_suspect |= line is self._suspects
                return line.popleft()
            else:
                break
        return None
