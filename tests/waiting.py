"""Waiting, with a deadline, for what other threads and processes do."""

import time

PATIENCE = 20


def eventually(condition, seconds=PATIENCE):
    """Return the first true result of `condition()`, or fail at the deadline."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return result
