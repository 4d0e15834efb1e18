"""Surviving Ctrl-C and forks: changes that are never split, and locks that are never left held.

Python runs signal handlers on the main thread alone: as a function starts, after a call, and as a
loop jumps back. A public method protects its change once, in one of two ways. `run_shielded` makes
it on another thread. `run_or_repair`, for methods that must be cheap, makes it in place and cleans
up afterwards. Both rest on the queues of workers, mailboxes and executors, each of which wakes its
reader even if it is interrupted.

Code that the main thread runs in place keeps three rules:

- Its locks are `guarded`, and whatever else it must give back it takes through a `Taker`.
- It calls no log handler, since `logging` can leave its own locks held.
- A loop inside a `with` or a `try` has no `while` condition, and no `if` that ends its body. Python
  3.13 and 3.14 leave such a jump out of the exception table, so an interrupt there would skip the
  clean-up. Giving the loop a function of its own does as well.
"""

import _thread
import contextvars
import operator
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

T = TypeVar("T")

FINISH_TIMEOUT = 1.0
"""How long an interrupt is held back for a change to finish. A slower one goes on by itself."""

_NEEDS_GUARD = sys.version_info[:2] == (3, 14)
_CAN_FORK = hasattr(os, "register_at_fork")

shielded_packages = {"supervisors"}
"""The packages whose locks a shielded change may need."""


def can_be_interrupted() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def run_shielded(change: Callable[..., T], *args: Any) -> T:
    """Return `change(*args)`. An interrupt reaches the caller, and the change is still made."""
    if not can_be_interrupted() or _is_nested():
        return change(*args)
    results: list[T] = []
    errors: list[BaseException] = []
    ended = threading.Lock()
    ended.acquire()

    def run() -> None:
        try:
            results.append(change(*args))
        except BaseException as error:
            errors.append(error)
        unlist_this_thread()
        ended.release()

    try:
        # Not `threading.Thread`: an interrupt inside its `start` can leave a lock held.
        _thread.start_new_thread(contextvars.copy_context().run, (run,))
        ended.acquire()
    except BaseException as error:
        if is_thread_refused(error):
            return change(*args)
        if not results and not errors:
            ended.acquire(timeout=FINISH_TIMEOUT)
        raise
    if errors:
        raise errors.pop()
    return results[0]


def run_or_repair(repair: Callable[[], object], change: Callable[..., T], *args: Any) -> T:
    """Return `change(*args)`. If it raises, `repair()` must finish or undo any part of it."""
    try:
        return change(*args)
    except BaseException:
        run_shielded(repair)
        raise


def unlist_this_thread() -> None:
    """At the end of a bare thread. Before Python 3.13, one that has logged is listed for good."""
    if sys.version_info < (3, 13):
        vars(threading)["_active"].pop(threading.get_ident(), None)


def is_thread_refused(error: BaseException) -> bool:
    """Did Python refuse to start a thread, as at a process limit or while it exits?"""
    return isinstance(error, RuntimeError) and "new thread" in str(error)


def _is_nested() -> bool:
    """Was the caller, a signal handler say, itself called from inside a shielded package?

    The outer call may hold a lock that another thread would wait for, while this one waits for it.
    """
    frame: FrameType | None = sys._getframe()
    has_left = False
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in shielded_packages:
            has_left = True
        elif has_left:  # Two stretches of our frames have foreign ones between them.
            return True
        frame = frame.f_back
    return False


class Taker:
    """`x = Taker(take).taken` is `x = take()`, but no interrupt can lose what was taken.

    A signal handler may run after a call and before its result is stored. None runs after an
    attribute is read. `take` must be written in C, or one could still run inside it.
    """

    __slots__ = ("take",)
    taken = property(operator.methodcaller("take"))

    def __init__(self, take: Callable[[], object]) -> None:
        self.take = take


def guarded(lock: T) -> T:
    """The `Lock` or `RLock`, such that `with` never leaves it held. An `ExitStack` still may.

    Only Python 3.14 needs help: it may run a handler between a lock's `__enter__` and the block.
    """
    return cast(T, _Guarded(lock)) if _NEEDS_GUARD else lock


class _Guarded(Taker):
    """Its `__exit__` is the lock's own, since a handler may run as a Python function starts."""

    __slots__ = ("__exit__", "_lock")

    def __init__(self, lock: Any) -> None:
        self._lock, self.take, self.__exit__ = lock, lock.acquire, lock.__exit__

    def __enter__(self) -> object:
        return self.taken

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


def after_fork(reset: Callable[[], object]) -> None:
    """Have it called in each forked child, which has only the thread that forked."""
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
