"""The messages of the tasks whose pages are open. All tabs on one task share a subscription."""

import contextlib
import itertools
import threading
import time
from collections import deque

from supervisors import ActorSystem
from supervisors.lowlevel import guarded
from tasc.admin import tail
from tasc.admin.replies import Reply
from tasc.engine.engine import Engine
from tasc.errors import TaskEnded, TaskEvicted
from tasc.subscriptions.events import Event

MAX_FOLLOWED, KEPT_MESSAGES = 20, 30
IDLE_SECONDS = 15.0


class _Followed:
    def __init__(self, engine: Engine, path: str) -> None:
        self._path, self.subscription = tail.listen(engine, path, replay=True)
        self._rows: deque[Reply] = deque(maxlen=KEPT_MESSAGES)
        self._numbers, self.read_at = itertools.count(), time.monotonic()
        self.has_ended = False

    def read(self) -> list[Reply]:
        self.read_at, events = time.monotonic(), deque[Event](maxlen=KEPT_MESSAGES)
        try:
            with contextlib.suppress(TimeoutError):
                for _ in range(tail.BUFFER):
                    events.append(self.subscription.get(0))
        except (TaskEnded, TaskEvicted):
            self.has_ended = True
        for event in events:
            self._rows.appendleft(tail.describe(event, self._path) | {"n": next(self._numbers)})
        return list(self._rows)


class Following:
    def __init__(self) -> None:
        self._followed: dict[tuple[Engine, str], _Followed] = {}
        self._is_sweep_due = False
        # Tabs and the sweep must not read or close one at once.
        self._lock = guarded(threading.Lock())

    def messages(self, engine: Engine, path: str) -> list[Reply]:
        """The newest first."""
        with self._lock:
            followed = self._followed.pop((engine, path), None) or _Followed(engine, path)
            self._followed[engine, path] = followed
            if len(self._followed) > MAX_FOLLOWED:
                self._close(next(iter(self._followed)))
            self._sweep_later()
            rows = followed.read()
            if followed.has_ended:
                self._close((engine, path))
            return rows

    def _close(self, key: tuple[Engine, str]) -> None:
        self._followed.pop(key).subscription.close()

    def _sweep_later(self) -> None:
        if self._followed and not self._is_sweep_due:
            self._is_sweep_due, system = True, ActorSystem.default()
            system.timers.after(IDLE_SECONDS, system.workers.submit, self._sweep)

    def _sweep(self) -> None:
        with self._lock:
            self._is_sweep_due = False
            for key, followed in list(self._followed.items()):
                if time.monotonic() - followed.read_at >= IDLE_SECONDS:
                    self._close(key)
            self._sweep_later()
