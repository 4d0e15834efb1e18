"""Long loops that must not make tasks late."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_CHUNK, _PAUSE_SECONDS = 100, 0.0001


def fairly(items: Iterable[T]) -> Iterator[T]:
    """Let other threads run now and then. Else each of their wake-ups waits 5 ms for the GIL."""
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        yield from chunk
        if len(chunk) == _CHUNK:
            time.sleep(_PAUSE_SECONDS)
