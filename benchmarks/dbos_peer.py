"""The same messages on DBOS, where an actor is a workflow that receives in a loop."""

from __future__ import annotations

import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from dbos import DBOS, SendMessage, SetWorkflowID

from benchmarks.gauges import Figures, seconds_of
from benchmarks.messages import ASKS, BATCH

AT_ONCE = 4
"""So many workflows work off a backlog together."""
_turns = threading.Semaphore(0)


def _launch(url: str, executor: str) -> None:
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": url,
            "executor_id": executor,  # Else the asker would recover the node's workflow.
            "notification_coalesce_sec": 0.001,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()


@DBOS.workflow()
def answer() -> None:
    while True:
        number, asker = DBOS.recv(timeout_seconds=3600)
        if asker is None:
            DBOS.set_event(str(number), number)
        else:
            DBOS.send(asker, number)


def _ask_for_event(number: int) -> None:
    DBOS.send("actor", (number, None))
    assert DBOS.get_event("actor", str(number)) == number


def _ask_for_message(number: int) -> None:
    DBOS.send("actor", (number, DBOS.workflow_id))
    assert DBOS.recv() == number


def _median_delay(ask_once: Callable[[int], None], asks: int) -> float:
    times = []
    for number in range(asks + 1):
        time.sleep(0.01)
        times.append(seconds_of(lambda number=number: ask_once(number)))
    return statistics.median(times[1:]) * 1000


@DBOS.workflow()
def keep_asking(asks: int) -> float:
    return _median_delay(_ask_for_message, asks)


def ask(url: str, asks: int = ASKS) -> Figures:
    """From another process. The quicker of the two ways to reply counts."""
    command = [sys.executable, "-m", "benchmarks.dbos_peer", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as node:
        try:
            node.stdout.readline()
            _launch(url, "asker")
            delays = {"event": _median_delay(_ask_for_event, asks), "send": keep_asking(asks)}
            singly = seconds_of(lambda: [DBOS.send("actor", (n, None)) for n in range(2 * asks)])
        finally:
            node.kill()
    return {"ms": min(delays.values()), "singly": 2 * asks / singly, **delays}


@DBOS.workflow()
def tally(count: int) -> int:
    with _turns:  # A `recv` that does not wait records no deadline, and so costs less.
        return sum(DBOS.recv(timeout_seconds=0) for _ in range(count))


def backlog(url: str, count: int, tasks: int) -> Figures:
    """From when the workflows, which have all started, may receive."""

    def send() -> None:
        for first in range(0, count, BATCH):
            DBOS.send_bulk([SendMessage(str(n % tasks), 1) for n in range(first, first + BATCH)])

    _launch(url, "node")
    handles = []
    for task in range(tasks):
        with SetWorkflowID(str(task)):
            handles.append(DBOS.start_workflow(tally, count // tasks))
    sent = count / seconds_of(send)
    began = time.perf_counter()
    _turns.release(AT_ONCE)
    assert sum(handle.get_result() for handle in handles) == count
    return {"sent": sent, "rate": count / (time.perf_counter() - began)}


if __name__ == "__main__":
    _launch(sys.argv[1], "node")
    with SetWorkflowID("actor"):
        handle = DBOS.start_workflow(answer)
    print("ready", flush=True)
    handle.get_result()
