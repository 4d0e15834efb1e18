"""Waiting, with a deadline, for what other threads and processes do."""

import time

PATIENCE = 20


def eventually(condition, seconds=PATIENCE):
    """Return the first true result of `condition()`, or fail at the deadline."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.002 + waited / 20, 0.02))  # Asking often takes the CPU from the awaited.
    return result
