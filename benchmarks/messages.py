"""Messages to stored tasks."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import tasc
from benchmarks.gauges import Figures, resident_bytes, seconds_of, wait_until
from benchmarks.million import elsewhere

BATCH = 1000
ASKS = 500


class Tally(tasc.TascBehaviour):
    def on_receive(self, task_id: int, message: int, total: int | None) -> Any:
        return ("reply", message, (total or 0) + message)


def _start(store: str) -> tasc.Runtime:
    rt = tasc.Runtime(store).start()
    rt.start_scheduler(Tally, timeout="30s")
    return rt


def _send(store: str, count: int, tasks: int) -> float:
    began = time.perf_counter()
    with tasc.Client(store) as client:
        for first in range(0, count, BATCH):
            with client.batch():
                for n in range(first, first + BATCH):
                    client.tell(Tally, n % tasks, 1)
    return count / (time.perf_counter() - began)


def _handle_all(store: str, count: int) -> Figures:
    """From the node's start until the last commit."""
    memory, began, most = resident_bytes(), time.perf_counter(), 0
    rt = _start(store)
    while rt.metrics(Tally).messages < count:
        time.sleep(0.1)
        most = max(most, resident_bytes(collects=False))
    rt.stop()
    return {"rate": count / (time.perf_counter() - began), "megabytes": (most - memory) / 1e6}


def backlog(store: str, count: int, tasks: int) -> Figures:
    return {"sent": elsewhere(_send, store, count, tasks)} | _handle_all(store, count)


@contextlib.contextmanager
def _node(store: str) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.messages", store]) as node:
        try:
            yield
        finally:
            node.kill()


def ask(store: str) -> Figures:
    """From another process, with a pause between two questions."""
    with _node(store), tasc.Client(store) as client:
        wait_until(lambda: time.sleep(0.1) or client.nodes())
        client.ask(Tally, 0, 1, 30)
        times = []
        for _ in range(ASKS):
            time.sleep(0.01)
            times.append(seconds_of(lambda: client.ask(Tally, 0, 1, 30)))
        singly = seconds_of(lambda: [client.tell(Tally, n, 1) for n in range(BATCH)])
    return {"ms": statistics.median(times) * 1000, "singly": BATCH / singly}


if __name__ == "__main__":
    _start(sys.argv[1]).wait()
