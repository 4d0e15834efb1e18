"""Django's database connections, as calls and queued jobs need them."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import connections

from supervisors.lowlevel import guarded
from tasc.execution.blocking import is_on_a_loop

_lent: list[Any] = []
"""The connections of a test, which its calls must use to see what it has not committed."""


_TURN_SECONDS = 1.0
_borrower: object = None
_turn_changed = threading.Condition()

_coroutines = 0
# Loops on other threads must queue their tidying in counted order.
_counting = guarded(threading.Lock())


def with_fresh_connections(_current: object) -> contextlib.AbstractContextManager[None]:
    if is_on_a_loop():
        return _tidying_for_a_coroutine()
    return _borrowing() if _lent else _tidying()


@contextlib.contextmanager
def lending_to_calls() -> Iterator[None]:
    _lent[:] = connections.all()
    for each in _lent:
        each.inc_thread_sharing()
    try:
        yield
    finally:
        while _lent:
            _lent.pop().dec_thread_sharing()


@contextlib.contextmanager
def _borrowing() -> Iterator[None]:
    for each in (borrowed := list(_lent)):
        connections[each.alias] = each
    try:
        with _taking_a_turn():
            yield
    finally:
        for each in borrowed:
            del connections[each.alias]


@contextlib.contextmanager
def _taking_a_turn() -> Iterator[None]:
    """Two calls in `atomic()` on one connection would release each other's savepoints."""
    global _borrower
    with _turn_changed:
        # Not for ever, since the call whose turn it is may be waiting for this one.
        while _borrower is not None and _turn_changed.wait(_TURN_SECONDS):
            pass
        _borrower = own = object()
    try:
        yield
    finally:
        with _turn_changed:
            if _borrower is own:
                _borrower = None
                _turn_changed.notify_all()


@contextlib.contextmanager
def _tidying() -> Iterator[None]:
    _tidy(is_idle=True)
    try:
        yield
    finally:
        _tidy(is_idle=True)


@contextlib.contextmanager
def _tidying_for_a_coroutine() -> Iterator[None]:
    """The queries of all coroutines take turns on one thread, and share its connections."""
    global _coroutines
    with _counting:
        SyncToAsync.single_thread_executor.submit(_tidy, is_idle=not _coroutines)
        _coroutines += 1
    try:
        yield
    finally:
        with _counting:
            _coroutines -= 1
            SyncToAsync.single_thread_executor.submit(_tidy, is_idle=not _coroutines)


def _tidy(is_idle: bool) -> None:
    """Close the connections that are broken, and if no call is using them those that are old."""
    for each in connections.all(initialized_only=True):
        if is_idle:
            each.close_if_unusable_or_obsolete()
        if each.connection is not None and not each.is_usable():
            each.close()
