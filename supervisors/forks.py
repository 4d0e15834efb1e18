"""What must be put right when a process forks, since the child has only the forking thread."""

import os
import threading
from collections.abc import Callable

from supervisors.locks import guarded

_CAN_FORK = hasattr(os, "register_at_fork")


def after_fork(reset: Callable[[], object]) -> None:
    """Have it called in each forked child."""
    if _CAN_FORK:
        os.register_at_fork(after_in_child=reset)


def fork_safe_lock() -> threading.RLock:
    """A lock that no other thread holds at a fork, where it would stay held for ever."""
    lock = guarded(threading.RLock())
    if _CAN_FORK:
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
