"""Three processes that share 5,000 tasks at one second. Run as a program, this is one of them."""

from __future__ import annotations

import contextlib
import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, ClassVar

import tasc
from benchmarks.gauges import WINDOW_SECONDS, Figures, cpu_seconds, store_bytes
from supervisors import Actor

TASKS, NODES, LEASE_SECONDS = 5000, 3, 5


class Signed(tasc.TascBehaviour):
    def run(self, task_id: int, state: int | None) -> Any:
        return ("continue", sys.argv[2], (state or 0) + 1)


class Watch(Actor):
    """Notes when it first hears that this node has run each task that node 0 used to run."""

    received = 0
    taken_at: ClassVar[dict[int, float]] = {}

    def on_receive(self, event: Any) -> None:
        if isinstance(event, tasc.Emitted):
            Watch.received += 1
            if event.task_id % NODES == 0 and event.message == sys.argv[2] != "0":
                Watch.taken_at.setdefault(event.task_id, time.time())


def _serve(store: str, node: str, history: str) -> None:
    with tasc.Runtime(store, node=node, lease=f"{LEASE_SECONDS}s") as rt:
        kept = json.loads(history)
        rt.start_scheduler(Signed, interval="1s", mode="rate", timeout="30s", history=kept)
        watch = Watch.start()
        for line in sys.stdin:
            ids, began, joins = json.loads(line), time.monotonic(), []
            for index, id in enumerate(ids):
                time.sleep(max(began + index / len(ids) - time.monotonic(), 0))
                joins.append(rt.schedule(Signed, id, subscriber=watch, events=True))
            for join in joins:
                join.ready()
            report = [Watch.received, list(Watch.taken_at.values()), time.time()]
            print(json.dumps(report), flush=True)
        watch.stop()


def _ask(node: subprocess.Popen[str], ids: list[int]) -> list[Any]:
    print(json.dumps(ids), file=node.stdin, flush=True)
    return json.loads(node.stdout.readline())


@contextlib.contextmanager
def _nodes(store: str, history: int | None = None) -> Iterator[list[subprocess.Popen[str]]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-m", "benchmarks.nodes", store]
    nodes = [
        subprocess.Popen([*command, str(n), json.dumps(history)], text=True, **pipes)
        for n in range(NODES)
    ]
    try:
        for node in nodes:
            _ask(node, [])
        yield nodes
    finally:
        for node in nodes:
            node.kill()


def _share(nodes: list[subprocess.Popen[str]]) -> None:
    """Each node owns a third of the tasks, and stands by for the rest."""
    for is_own in (True, False):
        for n, node in enumerate(nodes):
            _ask(node, [id for id in range(TASKS) if (id % NODES == n) == is_own])
    time.sleep(2)


def _takeover(nodes: list[subprocess.Popen[str]]) -> Figures:
    struck, lost = time.time(), len(range(0, TASKS, NODES))
    nodes[0].kill()
    while len(taken := _ask(nodes[1], [])[1]) < lost and time.time() < struck + 3 * LEASE_SECONDS:
        time.sleep(0.5)
    waits = [each - struck for each in taken] + [math.inf] * (lost - len(taken))
    return {"first_s": min(waits), "last_s": max(waits)}


def killed(store: str) -> Figures:
    with _nodes(store) as nodes:
        cpu = cpu_seconds(nodes[1].pid)
        time.sleep(5)
        figures = {"idle_percent": (cpu_seconds(nodes[1].pid) - cpu) / 5 * 100}
        _share(nodes)
        first = _ask(nodes[2], [])
        time.sleep(WINDOW_SECONDS)
        last = _ask(nodes[2], [])
        figures["rate"] = (last[0] - first[0]) / (last[2] - first[2])
        return figures | _takeover(nodes)


def growth(store: str) -> Figures:
    """The store's size after each of two stretches. PostgreSQL's depends on its autovacuum."""
    seconds = 15 if store.startswith("sqlite") else 125
    with _nodes(store, history=5) as nodes:
        _share(nodes)
        sizes = [time.sleep(seconds) or store_bytes(store) / 1e6 for _ in range(2)]
    return {"first_mb": sizes[0], "second_mb": sizes[1]}


if __name__ == "__main__":
    _serve(*sys.argv[1:])
