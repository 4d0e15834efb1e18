"""Very many stored tasks, of which a node loads only those in use."""

from __future__ import annotations

import contextlib
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from typing import Any

import tasc
from benchmarks.gauges import Figures, resident_bytes, seconds_of, tune_collector, wait_until

BATCH = 1000
ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Tokyo")


class Report(tasc.TascBehaviour):
    def run(self, task_id: int, state: int | None) -> Any:
        return ("continue", (state or 0) + 1)


def _start(store: str) -> tasc.Runtime:
    tune_collector()
    rt = tasc.Runtime(store).start()
    rt.start_scheduler(Report, cron="@yearly", timeout="30s")
    return rt


def _store_tasks(store: str, count: int, due: datetime | None = None) -> float:
    """Each has its own cron line and zone, unless all are to fall due together."""
    month = (time.gmtime().tm_mon + 5) % 12 + 1
    began = time.perf_counter()
    with tasc.Client(store) as client:
        for first in range(0, count, BATCH):
            with client.batch():
                for n in range(first, first + BATCH):
                    if due is None:
                        line = f"{n % 60} {n // 60 % 24} {n // 1440 % 28 + 1} {month} *"
                        client.schedule(Report, n, cron=line, timezone=ZONES[n % len(ZONES)])
                    else:
                        client.schedule(Report, n, interval="1d", start=due)
    return count / (time.perf_counter() - began)


def _plan_all(store: str, count: int) -> Figures:
    """A node calls the `init` of each new task once."""
    memory, began = resident_bytes(), time.perf_counter()
    rt, left = _start(store), [0, count - 1, count // 2]
    waiting = "SELECT 1 FROM tasc_request LIMIT 1"
    while left:
        time.sleep(0.2)
        left = rt._engine.stored().jobs.read(waiting)
    figures = {"planned": count / (time.perf_counter() - began)}
    figures["busy_megabytes"] = (resident_bytes() - memory) / 1e6
    rt.stop()
    return figures


def elsewhere(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def idle(store: str, count: int) -> Figures:
    figures = {"stored": elsewhere(_store_tasks, store, count)}
    figures |= elsewhere(_plan_all, store, count)
    memory, began = resident_bytes(), time.perf_counter()
    rt = _start(store)
    rt.schedule(Report, "first", detached=True).ready()
    figures["start_s"] = time.perf_counter() - began
    time.sleep(5)
    figures["megabytes"] = (resident_bytes() - memory) / 1e6
    figures["page_ms"] = seconds_of(lambda: rt.client.tasks(Report, "paused")) * 1000
    rt.stop()
    return figures


def burst(store: str, count: int) -> Figures:
    """From the time at which they all fall due, until the last has run."""
    due = datetime.fromtimestamp(time.time() + 5 + count / 2000, UTC)
    elsewhere(_store_tasks, store, count, due)
    elsewhere(_plan_all, store, count)
    rt = _start(store)
    assert time.time() < due.timestamp(), "they fell due before the node was ready"
    wait_until(lambda: time.sleep(0.1) or rt.metrics(Report).runs >= count)
    return {"seconds": time.time() - due.timestamp()}


def crowd(store: str, count: int) -> Figures:
    """Idle nodes on PostgreSQL, each with a scheduler and a durable pool."""
    import psycopg

    command = [sys.executable, "-m", "benchmarks.million", store]
    asking = """
        SELECT numbackends - 1, xact_commit + xact_rollback FROM pg_stat_database
        WHERE datname = current_database()"""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(subprocess.Popen(command).kill)
        with tasc.Client(store) as client:
            wait_until(lambda: time.sleep(0.5) or len(client.nodes()) == count)
            jobs = [client.pool("default").queue("idle_job") for _ in range(200)]
            for job in jobs:
                job.result(60)
        time.sleep(15)
        with psycopg.connect(store, autocommit=True) as watch:
            [(_, before)] = watch.execute(asking)
            connections = []
            for _ in range(20):
                time.sleep(1)
                [(now, after)] = watch.execute(asking)
                connections.append(now)
    return {"connections": max(connections) / count, "rate": (after - before - 20) / 20 / count}


def idle_job() -> None:
    return


if __name__ == "__main__":
    node = _start(sys.argv[1])
    node.start_pool("default", durable=True, handlers={"idle_job": idle_job})
    node.wait()
