"""Holds the process open while an actor lives, as a `ThreadingActor`'s thread does."""

import contextlib
import os
import threading


class KeepAlive:
    """One ordinary thread that lives for as long as anyone holds it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._holders: set[object] = set()
        self._running = False
        # A holder that arrives as the thread ends must either keep it or start the next.
        self._changed = threading.Condition()

    def hold(self, holder: object) -> None:
        with self._changed:
            self._holders.add(holder)
            if not self._running:
                with contextlib.suppress(RuntimeError):  # The interpreter is already exiting.
                    threading.Thread(
                        target=self._wait, name="actor-keepalive", daemon=False
                    ).start()
                    self._running = True

    def release(self, holder: object) -> None:
        if holder in self._holders:
            with self._changed:
                self._holders.discard(holder)
                if not self._holders:
                    self._changed.notify()

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._holders)
            self._running = False


keepalive = KeepAlive()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=keepalive.reset)
