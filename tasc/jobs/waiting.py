"""Waiting for a job or a group. A job that waits gives up its worker meanwhile."""

import contextlib
from collections.abc import Iterator

from tasc.execution.call import running_call

MAX_WAITING = 1000
"""How many of a pool's jobs may give way at once, since each keeps a thread."""


@contextlib.contextmanager
def giving_way(needed: object = None) -> Iterator[None]:
    """Around a wait: if the caller is a job, another may run in its place.

    `needed` is the executor in which the awaited work has yet to start. A job of that executor
    always gives way, or it might hold the very slot that the work is waiting for.
    """
    call = running_call.get(None)
    if (
        call is None
        or not call.lends_slot
        or (call.executor is not needed and call.executor.slots.lent >= MAX_WAITING)
    ):
        yield
    else:
        call.executor.lend_slot(call)
        try:
            yield
        finally:
            call.executor.slots.reclaim(call)
