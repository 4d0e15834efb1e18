"""`tasc.Pool` beside `ThreadPoolExecutor`, both of four workers."""

from __future__ import annotations

import threading
from concurrent.futures import Executor, ThreadPoolExecutor

import tasc
from benchmarks.gauges import Figures, resident_bytes, seconds_of

SIZE = 4


def _pool(is_tasc: bool) -> Executor:
    return tasc.Pool(size=SIZE) if is_tasc else ThreadPoolExecutor(SIZE)


def _nothing(*_: object) -> None:
    pass


def no_ops(is_tasc: bool) -> Figures:
    pool = _pool(is_tasc)

    def together() -> None:
        for future in [pool.submit(_nothing) for _ in range(100_000)]:
            future.result()

    def one_by_one() -> None:
        for _ in range(20_000):
            pool.submit(_nothing).result()

    return {"together": 100_000 / seconds_of(together), "singly": 20_000 / seconds_of(one_by_one)}


def backlog(is_tasc: bool) -> Figures:
    pool, never = _pool(is_tasc), threading.Event()
    for _ in range(SIZE):
        pool.submit(never.wait)
    before = resident_bytes()
    futures = [pool.submit(_nothing) for _ in range(1_000_000)]
    return {"bytes_each": (resident_bytes() - before) / len(futures)}


def chain(count: int) -> Figures:
    pool, gate = tasc.Pool(size=SIZE), threading.Event()

    def work() -> None:
        job = pool.queue(gate.wait)
        for _ in range(count):
            job = pool.queue(_nothing, args=(job,))
        gate.set()
        job.result()

    return {"seconds": seconds_of(work)}
