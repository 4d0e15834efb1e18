"""Waiting, with a deadline, for what other threads and processes do."""

import threading
import time

PATIENCE = 20


class HeldCall:
    """Holds up the thread that next calls a method, with arguments that satisfy `when`."""

    def __init__(self, monkeypatch, kind, name, when=lambda *_: True):
        self._is_held, self._may_go_on, self._has_ended = (threading.Event() for _ in range(3))
        method = getattr(kind, name)

        def call_late(*arguments):
            if self._is_held.is_set() or not when(*arguments):
                return method(*arguments)
            self._is_held.set()
            self._may_go_on.wait(PATIENCE)
            try:
                return method(*arguments)
            finally:
                self._has_ended.set()

        monkeypatch.setattr(kind, name, call_late)

    def wait(self):
        assert self._is_held.wait(PATIENCE)

    def finish(self):
        assert not self._has_ended.is_set(), "the call gave up waiting, and went on by itself"
        self._may_go_on.set()
        assert self._has_ended.wait(PATIENCE)


def eventually(condition, seconds=PATIENCE):
    """Return the first true result of `condition()`, or fail at the deadline."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.002 + waited / 20, 0.02))  # Asking often takes the CPU from the awaited.
    return result
