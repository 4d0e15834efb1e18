"""Django's database connections, as calls and queued jobs need them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import connections

from tasc.execution.blocking import is_on_a_loop

_lent: list[Any] = []
"""The connections of a test, which its calls must use to see what it has not committed."""


@contextlib.contextmanager
def with_fresh_connections(_current: object) -> Iterator[None]:
    if _lent and not is_on_a_loop():
        with _borrowing():
            yield
        return
    _tidy_where_queries_run()
    try:
        yield
    finally:
        _tidy_where_queries_run()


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
        yield
    finally:
        for each in borrowed:
            del connections[each.alias]


def _tidy_where_queries_run() -> None:
    if is_on_a_loop():  # The queries of coroutines take turns on this one thread, after this.
        SyncToAsync.single_thread_executor.submit(_tidy)
    else:
        _tidy()


def _tidy() -> None:
    """Unlike `close_old_connections`, it asks a kept connection whether it still works."""
    for each in connections.all(initialized_only=True):
        each.close_if_unusable_or_obsolete()
        if each.connection is not None and not each.is_usable():
            each.close()
