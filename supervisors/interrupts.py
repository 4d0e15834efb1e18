"""Surviving Ctrl-C and forks: locks that are never left held, and changes that are never split."""

import _thread
import contextvars
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

# Locks that a `with` statement releases even if a signal handler raises as it takes them.
#
# Python's own are such locks, except on 3.14. That may run a handler after an `__enter__` that is
# written in C and before the block that calls `__exit__`, so a Ctrl-C can leave a lock held for
# ever.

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


# What must be put right when a process forks, since the child has only the forking thread.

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


# Keeping an exception from a signal handler, such as Ctrl-C, from splitting a change.
#
# Python runs signal handlers on the main thread alone, at any call or loop. A public call protects
# its change in one of two ways: `run_shielded` makes it on another thread, and `run_or_repair`, for
# calls that must be cheap, makes it in place and cleans up afterwards. Both rest on the queues of
# workers, mailboxes and executors, each of which wakes its reader even if it is interrupted.
#
# On 3.13 and 3.14, an exception at a loop's conditional jump back skips the `with` and `try` around
# it in the same function, since the compiler leaves that jump out of the exception table. So where
# the main thread may run such a loop, it has a function of its own, or no such jump: no `while`
# condition, and no `if` that ends its body.

T = TypeVar("T")

FINISH_TIMEOUT = 1.0
"""How long an interrupt is held back for a change to finish. A slower one goes on by itself."""

shielded_packages = {"supervisors"}
"""The packages whose locks a shielded change may need."""


def run_shielded(change: Callable[..., T], *args: Any) -> T:
    """Return `change(*args)`. An interrupt reaches the caller, and the change is still made."""
    if threading.get_ident() != threading.main_thread().ident or _is_nested():
        return change(*args)
    outcome: list[Any] = []
    ended = threading.Lock()
    ended.acquire()

    def run() -> None:
        try:
            outcome.extend((change(*args), None))
        except BaseException as error:
            outcome.extend((None, error))
        ended.release()

    try:
        # Not `threading.Thread`: an interrupt inside its `start` can leave a lock held.
        _thread.start_new_thread(contextvars.copy_context().run, (run,))
        ended.acquire()
    except BaseException as error:
        if _is_refusal(error):
            return change(*args)
        if not outcome:
            ended.acquire(timeout=FINISH_TIMEOUT)
        raise
    if outcome[1] is not None:
        raise outcome.pop()
    result: T = outcome[0]
    return result


def run_or_repair(repair: Callable[[], object], change: Callable[..., T], *args: Any) -> T:
    """Return `change(*args)`. If it raises, `repair()` must finish or undo any part of it."""
    try:
        return change(*args)
    except BaseException:
        run_shielded(repair)
        raise


def _is_refusal(error: BaseException) -> bool:
    """Did Python refuse to start a thread, as at a process limit or while it exits?"""
    return isinstance(error, RuntimeError) and "new thread" in str(error)


def _is_nested() -> bool:
    """Was the caller, a signal handler say, itself called from inside a shielded package?

    The outer call may hold a lock that another thread would wait for, while this one waits for it.
    """
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    inside = (module.partition(".")[0] in shielded_packages for module in modules)
    # Two stretches of our frames have foreign ones between them.
    return sum(is_inside for is_inside, _ in itertools.groupby(inside)) > 1
