"""Durable jobs that do nothing, each with one number as its argument."""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import threading
import time

import tasc
from benchmarks.gauges import Figures, resident_bytes, seconds_of, wait_until

SINGLY, IN_BULK, EACH_BATCH = 2000, 30_000, 1000
IDLE_STARTS, IDLE_PAUSE = 50, 0.05

_calls = itertools.count(1)
_has_drained = threading.Event()
_delays: list[float] = []


def nothing(_: int) -> None:
    if next(_calls) == IN_BULK:
        _has_drained.set()


def note_delay(queued_at: float) -> None:
    _delays.append(time.time() - queued_at)


def hang() -> None:
    time.sleep(3600)


def _queue_in_bulk(store: str, count: int) -> None:
    pool = tasc.Client(store).pool("p")
    for _ in range(count // EACH_BATCH):
        with pool.batch():
            for n in range(EACH_BATCH):
                pool.submit(nothing, n)


def queueing(store: str) -> Figures:
    pool = tasc.Client(store).pool("p")
    pool.submit(nothing, 0)
    singly = seconds_of(lambda: [pool.submit(nothing, n) for n in range(SINGLY)])
    in_bulk = seconds_of(lambda: _queue_in_bulk(store, IN_BULK))
    return {"singly": SINGLY / singly, "in_bulk": IN_BULK / in_bulk}


def _in_another_process(target: object, *args: object) -> multiprocessing.process.BaseProcess:
    process = multiprocessing.get_context("spawn").Process(target=target, args=args)
    process.start()
    return process


def drain(store: str, size: int, backlog: int = IN_BULK) -> Figures:
    _in_another_process(_queue_in_bulk, store, backlog).join()
    rt = tasc.Runtime(store).start()

    def work() -> None:
        rt.start_pool("p", size, durable=True, handlers=[nothing])
        _has_drained.wait()

    return {"rate": IN_BULK / seconds_of(work), "megabytes": resident_bytes() / 1e6}


def _queue_now_and_then(store: str) -> None:
    pool = tasc.Client(store).pool("p")
    pool.jobs()
    for n in range(IDLE_STARTS):
        time.sleep(IDLE_PAUSE * (1 + n / IDLE_STARTS))  # So that no poll keeps in step with it.
        pool.submit(note_delay, time.time())


def idle_start(store: str) -> Figures:
    tasc.Runtime(store).start().start_pool("p", 100, durable=True, handlers=[note_delay])
    _in_another_process(_queue_now_and_then, store).join()
    wait_until(lambda: len(_delays) == IDLE_STARTS)
    return {"ms": statistics.median(_delays) * 1000}


def _hang_on_every_job(store: str) -> None:
    rt = tasc.Runtime(store).start()
    rt.start_pool("p", 100, durable=True, handlers=[hang])
    rt.wait()


def rescue(store: str) -> Figures:
    pool = tasc.Client(store).pool("p")
    jobs = [pool.submit(hang) for _ in range(100)]
    doomed = _in_another_process(_hang_on_every_job, store)
    wait_until(lambda: all(job.running() for job in jobs))
    handlers = {f"{__name__}.hang": lambda: _delays.append(time.time())}
    tasc.Runtime(store).start().start_pool("p", 100, durable=True, handlers=handlers)
    killed_at = time.time()
    doomed.kill()
    wait_until(lambda: len(_delays) == len(jobs))
    return {"seconds": max(_delays) - killed_at}
