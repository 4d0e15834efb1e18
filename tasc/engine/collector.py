"""The garbage collector of a process that exists to run a runtime."""

import contextlib
import gc
from collections.abc import Iterator

THRESHOLDS = 50_000, 20, 100
"""With Python's own, it walks all tasks again and again while more are made or many are due."""
_PYTHONS_OWN = 700, 2000


@contextlib.contextmanager
def tuned() -> Iterator[None]:
    """Thresholds that the application has set stay as they are."""
    before = gc.get_threshold()
    if before[0] in _PYTHONS_OWN:
        gc.set_threshold(*THRESHOLDS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == THRESHOLDS[0]:
            gc.set_threshold(*before)
