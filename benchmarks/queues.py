"""The same durable jobs on PgQueuer and on huey."""

from __future__ import annotations

import asyncio
import itertools
import logging
import multiprocessing
import statistics
import threading
import time
from typing import Any

import asyncpg
import huey
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.durable import EACH_BATCH, IDLE_PAUSE, IDLE_STARTS, IN_BULK, SINGLY
from benchmarks.gauges import Figures, seconds_of


async def _queries(store: str, installs: bool = False) -> Queries:
    queries = Queries(AsyncpgDriver(await asyncpg.connect(store)))
    if installs:
        await queries.install()
        await queries.optimize_autovacuum()
    return queries


async def _queue_in_bulk(queries: Queries) -> None:
    for _ in range(IN_BULK // EACH_BATCH):
        payloads = [b"%d" % n for n in range(EACH_BATCH)]
        await queries.enqueue(["nothing"] * EACH_BATCH, payloads, [0] * EACH_BATCH)


def pgqueuer_queueing(store: str) -> Figures:
    async def singly(queries: Queries) -> None:
        for n in range(SINGLY):
            await queries.enqueue("nothing", b"%d" % n)

    run = uvloop.new_event_loop().run_until_complete
    queries = run(_queries(store, installs=True))
    run(queries.enqueue("nothing", b"0"))
    return {
        "singly": SINGLY / seconds_of(lambda: run(singly(queries))),
        "in_bulk": IN_BULK / seconds_of(lambda: run(_queue_in_bulk(queries))),
    }


def pgqueuer_drain(store: str, size: int) -> Figures:
    loop, calls, has_drained = uvloop.new_event_loop(), itertools.count(1), asyncio.Event()
    loop.run_until_complete(_queue_in_bulk(loop.run_until_complete(_queries(store, True))))
    manager = QueueManager(loop.run_until_complete(_queries(store)))

    @manager.entrypoint("nothing")
    async def nothing(_: Job) -> None:
        if next(calls) == IN_BULK:
            has_drained.set()

    _kept = loop.create_task(manager.run(batch_size=size))
    return {"rate": IN_BULK / seconds_of(lambda: loop.run_until_complete(has_drained.wait()))}


def _queue_now_and_then(store: str) -> None:
    run = uvloop.new_event_loop().run_until_complete
    queries = run(_queries(store))
    for n in range(IDLE_STARTS):
        time.sleep(IDLE_PAUSE * (1 + n / IDLE_STARTS))
        run(queries.enqueue("note_delay", b"%f" % time.time()))


def pgqueuer_idle_start(store: str) -> Figures:
    loop, delays, has_all = uvloop.new_event_loop(), [], asyncio.Event()
    manager = QueueManager(loop.run_until_complete(_queries(store, installs=True)))

    @manager.entrypoint("note_delay")
    async def note_delay(job: Job) -> None:
        delays.append(time.time() - float(job.payload))
        if len(delays) == IDLE_STARTS:
            has_all.set()

    multiprocessing.get_context("spawn").Process(target=_queue_now_and_then, args=(store,)).start()
    _kept = loop.create_task(manager.run(batch_size=100))
    loop.run_until_complete(has_all.wait())
    return {"ms": statistics.median(delays) * 1000}


def _huey(store: str, function: Any) -> tuple[Any, Any]:
    logging.disable()
    queue = huey.SqliteHuey(filename=store.removeprefix("sqlite:///"), fsync=True)
    return queue, queue.task()(function)


def huey_queueing(store: str) -> Figures:
    _, task = _huey(store, abs)
    singly = seconds_of(lambda: [task(n) for n in range(SINGLY)])
    in_bulk = seconds_of(lambda: task.map(range(IN_BULK // 3)))
    return {"singly": SINGLY / singly, "in_bulk": IN_BULK // 3 / in_bulk}


def huey_drain(store: str) -> Figures:
    count, calls, has_drained = IN_BULK // 3, itertools.count(1), threading.Event()

    def nothing(_: int) -> None:
        if next(calls) == count:
            has_drained.set()

    queue, task = _huey(store, nothing)
    task.map(range(count))

    def work() -> None:
        queue.create_consumer(workers=1, periodic=False).start()  # More workers are slower.
        has_drained.wait()

    return {"rate": count / seconds_of(work)}
