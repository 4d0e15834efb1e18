"""Waiting for a job or a group. A job that waits gives up its worker meanwhile."""

from collections.abc import Callable

from supervisors.lowlevel import Waiters, block, suspend
from tasc.execution.call import Call, running_call
from tasc.execution.executor import Executor

MAX_WAITING_FOR_OTHER_POOLS = 1000
"""Each keeps a thread. Waits within a pool have no limit, since one could deadlock it."""


def block_for(
    awaited: Executor,
    waiters: Waiters,
    is_done: Callable[[], bool],
    timeout: float | None,
    name: str,
    awaitable_form: str,
) -> bool:
    if timeout == 0:
        return is_done()
    awaited.env.loop.forbid_blocking(name, awaitable_form)
    call = _lend_slot(awaited)
    try:
        return block(waiters, is_done, timeout)
    finally:
        if call is not None:
            reclaiming, has_slot = call.executor.slots.reclaim(call)
            block(reclaiming, has_slot, None)


async def suspend_for(awaited: Executor, waiters: Waiters, is_done: Callable[[], bool]) -> None:
    call = _lend_slot(awaited, is_blocking=False)
    try:
        await suspend(waiters, is_done)
    finally:
        if call is not None:
            await suspend(*call.executor.slots.reclaim(call))


def _lend_slot(awaited: Executor, is_blocking: bool = True) -> Call | None:
    call = running_call.get(None)
    if call is None or not call.lends_slot:
        return None
    own = call.executor
    if own is not awaited and own.slots.lent >= MAX_WAITING_FOR_OTHER_POOLS:
        return None
    if is_blocking and own.env.loop.is_current():  # The slot's next holder may need this loop.
        return None
    own.lend_slot(call)
    return call
