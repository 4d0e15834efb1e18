"""Holds the process open while an actor lives, as a `ThreadingActor`'s thread does."""

import contextlib
import threading

from supervisors.actors.waiting import Wakeup
from supervisors.forks import after_fork
from supervisors.interrupts import run_shielded
from supervisors.locks import guarded
from supervisors.log import EXIT_TIMEOUT, log_queue


class KeepAlive:
    """One ordinary thread that lives for as long as anyone holds it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._holders: set[object] = set()
        self._running = False
        self._wakeup = Wakeup()
        # A holder that arrives as the thread ends must either keep it or start the next.
        self._lock = guarded(threading.Lock())

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if not self._running:
                run_shielded(self._start_thread)

    def release(self, holder: object) -> None:
        if holder in self._holders:
            self._holders.discard(holder)
            if not self._holders:
                self._wakeup.notify()

    def _start_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The interpreter is already exiting.
            threading.Thread(target=self._wait, name="actor-keepalive", daemon=False).start()
            self._running = True

    def _wait(self) -> None:
        while True:
            with self._lock:
                if not self._holders:
                    self._running = False
                    break
            self._wakeup.wait(threading.TIMEOUT_MAX)
        log_queue.flush(EXIT_TIMEOUT)  # A child of `multiprocessing` runs no exit handlers.


keepalive = KeepAlive()
after_fork(keepalive.reset)
