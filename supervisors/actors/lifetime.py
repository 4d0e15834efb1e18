"""Waiting for something, from a thread or a coroutine: above all, for the end of an actor."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable
from typing import Any, Literal

from supervisors.interrupts import fork_safe_lock
from supervisors.log import log

Reason = Literal["normal", "shutdown", "killed", "noproc"] | BaseException
Watcher = Callable[[Reason], object]
Waiters = list[Callable[[], object]]

creation_lock = fork_safe_lock()
"""Two threads may both find a lazily made attribute missing. Only one may make it."""


class Lifetime:
    """Something that ends once, for a reason. `announce` tells each watcher exactly once."""

    __slots__ = ("_watchers", "reason")

    def __init__(self, reason: Reason | None = None) -> None:
        self.reason = reason
        self._watchers: dict[Any, Watcher] | None = None

    def watch(self, key: object, watcher: Watcher) -> None:
        """Call `watcher(reason)` at the end, or with `noproc` now if that has passed."""
        with creation_lock:
            if self._watchers is None:
                self._watchers = {}
        if self.reason is not None:
            watcher("noproc")
            return
        self._watchers[key] = watcher
        # The end may have come in between. Whoever removes the watcher calls it.
        reason = self.reason
        if reason is not None and self.unwatch(key):
            watcher(reason)

    def unwatch(self, key: object) -> bool:
        return self._watchers is not None and self._watchers.pop(key, None) is not None

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the end, for at most `timeout` real seconds. Says whether it came."""
        if self.reason is None:
            waiters: Waiters = []
            key = object()
            self.watch(key, lambda _reason: wake_all(waiters))
            block(waiters, lambda: self.reason is not None, timeout)
            self.unwatch(key)
        return self.reason is not None

    def signal(self, reason: Reason) -> None:
        """Ask the actor to end with `reason`, after its current message."""
        raise NotImplementedError

    def announce(self, reason: Reason) -> None:
        """Record the end, and tell the watchers."""
        self.reason = reason
        if self._watchers:
            for key in list(self._watchers):
                if (watcher := self._watchers.pop(key, None)) is not None:
                    tell_watcher(watcher, reason)


def tell_watcher(watcher: Watcher, reason: Reason) -> None:
    try:
        watcher(reason)
    except Exception as error:
        log.error("watcher_failed", exc_info=error)


def is_clean(reason: Reason) -> bool:
    return isinstance(reason, str) and reason in ("normal", "shutdown")


def release_frames(error: BaseException) -> None:
    """Free the local variables in an exception's tracebacks, which still print as before."""
    seen: set[int] = set()
    errors: list[BaseException | None] = [error]
    while errors:
        each = errors.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        errors += (each.__cause__, each.__context__)
        if isinstance(each, BaseExceptionGroup):
            errors += each.exceptions
        traceback = each.__traceback__
        while traceback is not None:
            # Only a finished frame is tracked. Clearing a suspended one would close its generator.
            if gc.is_tracked(traceback.tb_frame):
                traceback.tb_frame.clear()
            traceback = traceback.tb_next


# Waiting for what another thread will do


class Wakeup:
    """Wakes one thread from its sleep. Unlike a `threading.Event`, no interrupt can jam it."""

    def __init__(self) -> None:
        self._asleep = threading.Lock()

    def notify(self) -> None:
        """End the present `wait`, or else the next one."""
        if self._asleep.locked():
            try:
                self._asleep.release()
            except RuntimeError:  # Another thread was first.
                return

    def wait(self, seconds: float) -> None:
        self._asleep.acquire(timeout=max(seconds, 0))


def wake_all(waiters: Waiters | None) -> None:
    """Wake everyone who waits. Make their condition true first."""
    while waiters:
        try:
            wake = waiters.pop()
        except IndexError:  # The last one timed out just now.
            return
        wake()


def block(waiters: Waiters, ready: Callable[[], object], timeout: float | None) -> bool:
    """Sleep until `wake_all(waiters)` or the timeout, unless `ready()`. Returns `ready()`."""
    wakeup = threading.Lock()
    wakeup.acquire()
    wake = wakeup.release
    waiters.append(wake)
    woken = False
    try:
        # Checked after joining the list, so that a wake-up just before joining is not missed.
        if not ready():
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            woken = wakeup.acquire(timeout=seconds)
    finally:
        if not woken:
            _leave(waiters, wake)
    return bool(ready())


async def suspend(waiters: Waiters, ready: Callable[[], object]) -> None:
    """Like `block`, while the event loop goes on."""
    import asyncio

    loop = asyncio.get_running_loop()
    wakeup = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The waiter's loop has closed.
            loop.call_soon_threadsafe(wakeup.set)

    waiters.append(wake)
    try:
        if not ready():
            await wakeup.wait()
    finally:
        _leave(waiters, wake)


def _leave(waiters: Waiters, wake: Callable[[], object]) -> None:
    with contextlib.suppress(ValueError):
        waiters.remove(wake)
