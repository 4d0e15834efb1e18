"""Locks that a `with` statement releases even if a signal handler raises as it takes them.

Python's own are such locks, except on 3.14. That may run a handler after an `__enter__` that is
written in C and before the block that calls `__exit__`, so a Ctrl-C can leave a lock held for ever.
"""

import sys
from typing import Any, TypeVar, cast

L = TypeVar("L")

_NEEDS_GUARD = sys.version_info[:2] == (3, 14)


def guarded(lock: L) -> L:
    """For a `Lock` or an `RLock` that is taken by `with`, and not by an `ExitStack`."""
    return cast(L, _Guarded(lock)) if _NEEDS_GUARD else lock


class _Guarded:
    """Its `__exit__` is the lock's own, since a handler may run as a Python function starts."""

    __slots__ = ("__exit__", "_acquiring", "_lock")

    def __init__(self, lock: Any) -> None:
        self._lock, self.__exit__ = lock, lock.__exit__
        self._acquiring = iter(lock.acquire, None)  # Endless, since it never returns `None`.

    def __enter__(self) -> None:
        for _ in self._acquiring:  # No handler runs after this step, as one would after a call.
            return

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)
