"""Waiting for something that another thread will do, from a thread or from a coroutine."""

import contextlib
import threading
from collections.abc import Callable

Waiters = list[Callable[[], object]]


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
