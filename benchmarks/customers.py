"""Stored tasks that each have a schedule of their own. Run as a program, this is one node."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import tasc
from benchmarks.gauges import Figures, resident_bytes, seconds_of, wait_until

ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Tokyo")
SHARED_TASKS, NODES, RATE, RATE_SECONDS = 3000, 3, 200, 10


class Report(tasc.TascBehaviour):
    def run(self, task_id: int, state: None) -> Any:
        return ("continue", time.time(), state)


def own_lines(store: str, count: int) -> Figures:
    """Each task has another line, and none falls due until a client edits it."""
    month = (time.gmtime().tm_mon + 5) % 12 + 1
    lines = [f"{n % 60} {n // 60 % 24} {n // 1440 % 28 + 1} {month} *" for n in range(count)]
    rt = tasc.Runtime(store).start()
    rt.start_scheduler(Report, cron="@yearly", timeout="30s")
    rt.schedule(Report, "warm", cron=lines[0], detached=True).ready()
    memory, began = resident_bytes(), time.perf_counter()
    joins = [
        rt.schedule(Report, n, cron=line, timezone=ZONES[n % len(ZONES)], detached=True)
        for n, line in enumerate(lines)
    ]
    for join in joins:
        join.ready()
    figures = {"schedule_s": time.perf_counter() - began}
    del joins
    figures["megabytes"] = (resident_bytes() - memory) / 1e6
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as web:
        return figures | _edit_and_read(rt, web, store, count)


_client = functools.cache(tasc.Client)


def _edit(store: str, id: int, **schedule: Any) -> tuple[float, float]:
    began = time.time()
    _client(store).reschedule("Report", id, **schedule)
    return began, time.time() - began


def _read(store: str, id: int) -> float:
    return seconds_of(lambda: _client(store).history("Report", id))


def _edit_and_read(rt: tasc.Runtime, web: Executor, store: str, count: int) -> Figures:
    """From another process, since a client in the node's own would wake it at once."""
    edits, reads, waits = [], [], []
    for turn, id in enumerate(random.Random(1).sample(range(count), 20)):
        with rt.subscribe(Report, id) as heard:
            time.sleep(1.1 if turn % 4 == 0 else 0.1)  # After a second, the node polls less often.
            began, took = web.submit(_edit, store, id, interval="1ms").result()
            edits.append(took)
            waits.append(heard.get(30) - began)
        web.submit(_edit, store, id, cron="@yearly").result()
        time.sleep(0.1)
        reads.append(web.submit(_read, store, id).result())
    return {
        "edit_ms": statistics.median(edits) * 1000,
        "history_ms": statistics.median(reads) * 1000,
        "in_force_s": max(waits),
    }


def shared(store: str) -> Figures:
    """Three nodes with `placement="spread"`, whose tasks would run far faster than their `rate`."""
    command = [sys.executable, "-m", "benchmarks.customers", store]
    with contextlib.ExitStack() as stack, tasc.Runtime(store) as rt:
        for n in range(NODES):
            stack.callback(subprocess.Popen([*command, str(n)]).kill)
        client = rt.client
        wait_until(lambda: time.sleep(0.2) or len(client.nodes()) > NODES)
        for id in range(SHARED_TASKS):
            client.schedule(Report, id)
        time.sleep(3)
        owners = Counter(task.owner for task in client.tasks(Report, limit=SHARED_TASKS))
        began = time.time()
        time.sleep(RATE_SECONDS + 1)
        starts = [run.started.timestamp() for run in client.history(Report, limit=100_000)]
        runs = sum(began <= each < began + RATE_SECONDS for each in starts)
    return {
        "busiest": max(owners.values()),
        "share": SHARED_TASKS / NODES,
        "rate": runs / RATE_SECONDS,
        "allowed": RATE,
    }


if __name__ == "__main__":
    with tasc.Runtime(sys.argv[1], node=sys.argv[2]) as node:
        settings = {"placement": "spread", "rate": f"{RATE}/s", "history": 20}
        node.start_scheduler(Report, interval="1s", timeout="30s", **settings)
        node.wait()
