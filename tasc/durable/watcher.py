"""Keeps the handles that someone has looked at fresh, with one read for them all."""

import math
import threading
import time
import weakref
from typing import Protocol

from supervisors import ActorSystem
from supervisors.lowlevel import Timer, after_fork, guarded
from tasc.durable.rows import JobRow
from tasc.durable.sql import reading
from tasc.durable.store import JobStore
from tasc.errors import StoreError
from tasc.log import log
from tasc.store import news, polling
from tasc.values.codec import to_text

REST_FACTOR = 3
"""After a read it rests this many times as long, so that many handles cannot swamp the store."""

_watchers: weakref.WeakSet["Watcher"] = weakref.WeakSet()


class Watched(Protocol):
    id: str
    version: str
    is_awaited: bool

    def needs_watching(self) -> bool: ...
    def update(self, row: JobRow | None, replaces: str | None = None) -> bool: ...


class Watcher:
    """It has no thread: it runs on the default system's workers, which a manual clock waits for."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self._system = ActorSystem.default()
        self._watched: dict[Watched, None] = {}
        self._is_closed = self._has_complained = False
        self._rests_until = self._news_at = -math.inf
        self.start_afresh()
        news.listen(store.topic, self)
        _watchers.add(self)

    def start_afresh(self) -> None:
        self._timer: Timer | None = None
        self._is_woken = False
        # Two polls at once would each drop handles from `_watched`, and each set a timer.
        self._polling = guarded(threading.Lock())
        self._watched.clear()

    def close(self) -> None:
        """From now on it watches only for those who wait."""
        self._is_closed = True
        self.store.close()

    def watch(self, future: Watched) -> bool:
        """Says whether it was being watched already."""
        was_watched = future in self._watched and not self._is_closed
        self._watched[future] = None
        if self._timer is None:
            self._news_at = time.monotonic()
            self._poll_after(polling.BUSY_POLL_SECONDS)
        return was_watched

    def catch_up(self, future: Watched) -> None:
        """Watch it. A manual clock waits for its first read, which else comes with a poll."""
        if not self.watch(future) and self.store.clock:
            self.wake()

    def wake(self) -> None:
        if self._watched and (self.store.clock or time.monotonic() >= self._rests_until):
            self._poll_soon()

    def refresh(self, futures: list[Watched]) -> bool:
        """Says whether any had changed."""
        has_news = False
        while futures:
            versions = {each: each.version for each in futures}
            asked = {(each.id, version) for each, version in versions.items()}
            rows = self.store.read(reading.CHANGED, rows=to_text(asked))
            changed = {id: None if row[0] is None else JobRow(*row) for id, *row in rows}
            has_news |= bool(changed)
            # A poll and a user's look may read together, and either may have the older row.
            # So whichever finds that the other has applied its row reads again.
            futures = [
                each
                for each, version in versions.items()
                if each.id in changed and not each.update(changed[each.id], version)
            ]
        return has_news

    def _poll_after(self, seconds: float) -> None:
        self._timer = self._system.timers.after(seconds, Watcher._poll_soon, self)

    def _poll_soon(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._system.workers.submit(self._poll)

    def _poll(self) -> None:
        with self._polling:
            self._is_woken, began = False, time.monotonic()
            try:
                self._read_changes()
            finally:
                now = time.monotonic()
                self._rests_until = now + min(REST_FACTOR * (now - began), 1)
                pause = polling.poll_pause(now - self._news_at)
                if (timer := self._timer) is not None:
                    timer.cancel()
                self._timer = None  # First: `watch` adds its future, and then looks here.
                if self._watched:
                    self._poll_after(max(pause, self._rests_until - now))

    def _read_changes(self) -> None:
        for future in list(self._watched):
            if not self._wants(future):
                del self._watched[future]
                if self._wants(future):  # Someone began to wait just now, and saw it watched.
                    self._watched[future] = None
        try:
            if self.refresh(list(self._watched)):
                self._news_at = time.monotonic()
            self._has_complained = False
        except StoreError as error:
            if not self._has_complained:
                log.error("store_failed", store=str(self.store.url), error=str(error))
            self._has_complained = True

    def _wants(self, future: Watched) -> bool:
        return future.needs_watching() and (future.is_awaited or not self._is_closed)


def _reset_in_forked_child() -> None:
    for watcher in _watchers:
        watcher.start_afresh()


after_fork(_reset_in_forked_child)
