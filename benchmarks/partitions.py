"""Durable jobs of many customers, and the same with procrastinate's locks. The jobs do nothing."""

from __future__ import annotations

import asyncio
import itertools
import logging
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import tasc
from benchmarks.durable import EACH_BATCH, IDLE_PAUSE, IDLE_STARTS, IN_BULK
from benchmarks.gauges import Figures, seconds_of, wait_until

PARTITIONS, BACKLOG, SIZE = 10_000, 1_000_000, 100
PEER_SECONDS = 60
"""The peer is measured for this long at most."""


def _in_another_process(target: Callable[..., None], *args: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0


def _batches(count: int) -> list[range]:
    return [range(n, min(n + EACH_BATCH, count)) for n in range(0, count, EACH_BATCH)]


def _partition_of(number: int, partitions: int) -> str | None:
    return f"customer {number % partitions}" if partitions else None


def _queue_in_bulk(store: str, count: int, partitions: int) -> None:
    pool = tasc.Client(store).pool("p")
    for batch in _batches(count):
        with pool.batch():
            for n in batch:
                pool.queue("nothing", (n,), partition=_partition_of(n, partitions))


def drain(
    store: str, partitions: int = PARTITIONS, count: int = IN_BULK, size: int = SIZE
) -> Figures:
    """With 0 partitions, the jobs have none."""
    calls, has_drained = itertools.count(1), threading.Event()

    def nothing(_: int) -> None:
        if next(calls) == count:
            has_drained.set()

    def work() -> None:
        rt.start_pool("p", size, durable=True, handlers={"nothing": nothing})
        has_drained.wait()

    _in_another_process(_queue_in_bulk, store, count, partitions)
    with tasc.Runtime(store) as rt:
        return {"rate": count / seconds_of(work)}


def _queue_now_and_then(store: str, starts: int) -> None:
    pool = tasc.Client(store).pool("p")
    pool.jobs(limit=1)
    for n in range(starts):
        time.sleep(IDLE_PAUSE * (1 + n / starts))  # So that no poll keeps in step with it.
        pool.queue("note_delay", (time.time(),), partition=f"small {n}")


def small_start(store: str, backlog: int = BACKLOG, starts: int = IDLE_STARTS) -> Figures:
    """From `queue` to the start of a small customer's job, while a large one's backlog drains."""
    delays: list[float] = []
    handlers = {"nothing": abs, "note_delay": lambda at: delays.append(time.time() - at)}
    _in_another_process(_queue_in_bulk, store, backlog, 1)
    with tasc.Runtime(store) as rt:
        rt.start_pool("p", SIZE, durable=True, handlers=handlers)
        _in_another_process(_queue_now_and_then, store, starts)
        wait_until(lambda: len(delays) == starts)
    return {"ms": statistics.median(delays) * 1000, "worst_ms": max(delays) * 1000}


# The peer, which needs PostgreSQL


def _procrastinate(store: str) -> Any:
    import procrastinate

    logging.disable()
    return procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=store))


async def _defer_in_bulk(app: Any, count: int, partitions: int) -> None:
    await app.schema_manager.apply_schema_async()
    for batch in _batches(count):
        deferrers = (
            app.configure_task("nothing", lock=_partition_of(n, partitions)) for n in batch
        )
        await app.job_manager.batch_defer_jobs_async([each.make_new_job() for each in deferrers])


async def _work_until(app: Any, size: int, is_done: asyncio.Event) -> None:
    worker = asyncio.create_task(
        app.run_worker_async(concurrency=size, install_signal_handlers=False)
    )
    await asyncio.wait([asyncio.create_task(is_done.wait())], timeout=PEER_SECONDS)
    worker.cancel()
    await asyncio.wait([worker])


def procrastinate_drain(
    store: str, partitions: int = PARTITIONS, count: int = IN_BULK, size: int = SIZE
) -> Figures:
    app, ended_at, has_drained = _procrastinate(store), [], asyncio.Event()

    @app.task(name="nothing")
    async def nothing() -> None:
        ended_at.append(time.perf_counter())
        if len(ended_at) == count:
            has_drained.set()

    async def main() -> Figures:
        async with app.open_async():
            await _defer_in_bulk(app, count, partitions)
            began = time.perf_counter()
            await _work_until(app, size, has_drained)
        return {"rate": len(ended_at) / (ended_at[-1] - began)}

    return asyncio.run(main())
