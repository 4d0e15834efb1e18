"""The order in which a runtime's parts stop, before its tree does."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tasc.engine.deadline import MAX_OVERRUN_SECONDS, Deadline, after_grace
from tasc.engine.tree import Tree
from tasc.jobs.node import MemoryPoolRun
from tasc.jobs.views import PoolRun
from tasc.tasks import shutdown
from tasc.tasks.scheduler import Scheduler

if TYPE_CHECKING:
    from tasc.cluster.connection import StoreConnection


def wind_down(
    tree: Tree,
    schedulers: list[Scheduler],
    pools: Sequence[PoolRun],
    store: StoreConnection | None,
    remove_scheduler: Callable[[Scheduler, float], object],
    deadline: Deadline,
) -> None:
    for scheduler in schedulers:
        shutdown.start_no_more(scheduler)
    for scheduler in schedulers:
        deadline.wait(scheduler.executor.wait_until_idle)
    if store is not None:
        store.begin_leaving()
    latest = deadline.or_grace() + MAX_OVERRUN_SECONDS / 2  # Else the graces would add up.
    for scheduler in schedulers:
        shutdown.name_unfinished(scheduler)
        remove_scheduler(scheduler, min(deadline.or_grace(), latest))
    if store is not None and all(pool.has_ended for pool in pools if pool.spec.settings.durable):
        store.close(deadline.or_grace())
    elif store is not None:  # With no session, its jobs would be taken for lost.
        store.hand_over()
    grace = after_grace()
    shutdown.await_terminates(schedulers, deadline.at, grace)
    tree.let_subscribers_catch_up(max(deadline.at, grace + 0.1))
    _stop_pools(pools, deadline)  # Last, since runs and subscribers hand them work.


def _finish_ready_jobs(pools: Sequence[MemoryPoolRun], deadline: Deadline) -> None:
    """No other node can run them. The pools stay open, since a job may queue its follow-up."""
    # The rest of the time is for the jobs that are then asked to end, and for undos.
    share = 0.5 if any(pool.has_groups for pool in pools) else 0.75
    began = time.monotonic()

    def time_left() -> float:
        return began + share * (deadline.at - began) - time.monotonic()

    while time_left() > 0:
        ended = [pool.count_ended() for pool in pools]
        until = time.monotonic() + min(time_left(), 0.1)  # A second stop may shorten the time.
        are_idle = all(pool.wait_for_ready_jobs(until) for pool in pools)
        # A job of one pool may have made work for another, which had been seen idle.
        if are_idle and ended == [pool.count_ended() for pool in pools]:
            return


def _stop_pools(pools: Sequence[PoolRun], deadline: Deadline) -> None:
    in_memory = [pool for pool in pools if isinstance(pool, MemoryPoolRun)]
    for memory_pool in in_memory:
        memory_pool.ask_running_jobs_to_end()
    for pool in pools:
        if pool.spec.settings.durable:  # Its last jobs may queue some in memory.
            deadline.wait(pool.wait_until_idle)
    _finish_ready_jobs(in_memory, deadline)
    for pool in pools:
        pool.begin_stop()
    for pool in pools:
        deadline.wait(pool.wait_until_idle)
    for pool in pools:
        pool.end_stop()
    grace = after_grace()
    for pool in pools:
        pool.executor.wait_for_cancelled(grace)
        pool.wait_until_idle(grace)  # For done-callbacks, and for a store to hear of it.
        pool.release()
