"""The garbage collector of a process that exists to run a runtime."""

import contextlib
import gc
import sys
from collections.abc import Iterator

THRESHOLDS = 50_000, 20, 100
"""With Python's own, it walks all tasks again and again while more are made or many are due."""
_PYTHONS_OWN = [(700, 10, 10)] if sys.version_info < (3, 13) else [(2000, 10, 10), (2000, 10, 0)]


@contextlib.contextmanager
def tuned() -> Iterator[None]:
    """Thresholds that the application has set stay as they are."""
    before = gc.get_threshold()
    if before in _PYTHONS_OWN:
        gc.set_threshold(*THRESHOLDS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == THRESHOLDS[0]:
            gc.set_threshold(*before)
