"""Long loops that must not make tasks late."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_PAUSE_SECONDS = 0.0001


def fairly(items: Iterable[T], between_pauses: int = 100) -> Iterator[T]:
    """Let other threads run now and then. Else each of their wake-ups waits 5 ms for the GIL."""
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, between_pauses)):
        yield from chunk
        if len(chunk) == between_pauses:
            time.sleep(_PAUSE_SECONDS)
