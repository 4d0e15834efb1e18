"""Everything at once, for 20 minutes: `python -m benchmarks.soak [SECONDS] [--store URL]`.

It fails unless memory, threads, descriptors, timers and the store's size level off. A store keeps
failed jobs and the history of ended tasks for a week, so here it is given neither.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import tasc
from benchmarks import dashboard
from benchmarks.gauges import resident_bytes, store_bytes
from supervisors import Actor

SAMPLES = 60
SLACK = {"megabytes": 3, "threads": 8, "descriptors": 6, "timers": 150, "store megabytes": 3}
"""How far the last third's median may be above the middle third's."""
QUERIES = "tree\ntasks Fickle\nmetrics\ncrashes\njobs\nkill Fickle\nnodes\nhealth\n"
PAGES = ("/", "/tree", "/tasks", "/task?path=drowsy/1", "/jobs", "/jobs?status=success")
dice = random.Random(1)


def fickle_work(*_: object) -> None:
    luck = dice.random()
    if luck < 0.03:
        raise ValueError("bad luck")
    if luck < 0.04:
        time.sleep(0.15)  # Past its timeout.


class Fickle(tasc.TascBehaviour):
    def run(self, task_id: Any, state: Any) -> Any:
        fickle_work()
        count = (state or 0) + 1
        return "stop" if task_id >= 1000 and dice.random() < 0.1 else ("continue", count, count)


async def drowsy() -> None:
    await asyncio.sleep(dice.expovariate(30))


def mortal() -> None:
    if dice.random() < 0.1:
        os._exit(1)


class Deaf(Actor):
    def on_receive(self, message: Any) -> None:
        pass


def come_and_go(rt: tasc.Runtime) -> None:
    ref, task_id = Deaf.start(), dice.randrange(1000, 10**9)
    rt.schedule(Fickle, task_id, subscriber=ref)
    with contextlib.suppress(tasc.TascError, TimeoutError), rt.schedule(Fickle, task_id) as mine:
        mine.get(0.2)
    ref.stop()


def work_in_a_group(rt: tasc.Runtime) -> None:
    pool, options = rt.pool("work"), {"retries": 1, "backoff": "1ms", "timeout": "100ms"}
    with pool.group(on_error="undo") as group:
        first = group.queue(fickle_work, undo=fickle_work, retention="1s", **options)
        group.queue(fickle_work, args=(first,), delay="2ms", deadline="1h", **options)
    wait([pool.submit(fickle_work) for _ in range(10)])
    group.wait()


def work_in_the_store(rt: tasc.Runtime) -> None:
    pool = rt.pool("stored")
    with pool.group(on_error="undo") as group:
        first = group.queue(fickle_work, undo=fickle_work)
        group.queue(fickle_work, args=(first,), delay="2ms")
    with pool.batch():
        jobs = [pool.queue(fickle_work, key=dice.random()) for _ in range(10)]
    assert [job.result(60) for job in jobs] == [None] * 10
    group.result(60)


def sample(rt: tasc.Runtime, store: str | None) -> dict[str, float]:
    return {
        "store megabytes": store_bytes(store) / 1e6 if store else 0,
        "megabytes": resident_bytes() / 1e6,
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "timers": len(rt._started_engine.env.system.timers),
    }


def soak(seconds: float, store: str | None, socket: str) -> list[dict[str, float]]:
    over, samples = threading.Event(), []

    def query(_: tasc.Runtime) -> None:
        command = [sys.executable, "-m", "tasc", "repl", "--control", socket]
        reply = subprocess.run(command, input=QUERIES, text=True, capture_output=True)
        assert "Fickle" in reply.stdout, reply
        assert "Traceback" not in reply.stderr, reply
        over.wait(2)

    def browse(_: tasc.Runtime) -> None:
        assert [get(page)[0].status for page in PAGES] == [200] * len(PAGES)
        over.wait(dashboard.REST_SECONDS)

    def repeat(step: Callable[[tasc.Runtime], None]) -> int:
        rounds = 0
        while not over.is_set():
            step(rt)
            rounds += 1
        return rounds

    with tasc.Runtime(store, control=socket) as rt, ThreadPoolExecutor(10) as users:
        rt.start_pool("work", size=8)
        quick = {"interval": "100ms", "timeout": "100ms"}
        rt.start_scheduler(Fickle, backoff="10ms", linger="1s", history=0 if store else 20, **quick)
        rt.start_scheduler(tasc.periodic(drowsy), history=20, **quick)
        rt.start_scheduler(tasc.periodic(mortal), interval="1s", timeout="30s", isolation="process")
        for name, count in (("Fickle", 100), ("drowsy", 100), ("mortal", 1)):
            for n in range(count):
                rt.schedule(name, n, detached=True)
        get = dashboard.sign_in(dashboard.serve(rt).url)
        steps = [come_and_go, come_and_go, come_and_go, work_in_a_group, query, browse]
        if store:
            retrying = {"retries": 20, "backoff": "1ms", "timeout": "100ms", "keep": "10s"}
            rt.start_pool("stored", 8, durable=True, handlers=[fickle_work], **retrying)
            steps.append(work_in_the_store)
        futures = [users.submit(repeat, step) for step in steps]
        while len(samples) < SAMPLES and not any(future.done() for future in futures):
            time.sleep(seconds / SAMPLES)
            samples.append(sample(rt, store))
        over.set()
        for step, future in zip(steps, futures, strict=True):
            print(f"{step.__name__}: {future.result():,} rounds")
        for name in ("Fickle", "drowsy", "mortal"):
            done = rt.metrics(name)
            print(
                f"{name}: {done.runs:,} runs, {done.crashes:,} crashes, {done.timeouts:,} timeouts"
            )
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("seconds", type=float, nargs="?", default=1200)
    parser.add_argument("--store")
    options = parser.parse_args()
    logging.basicConfig(filename=os.devnull)
    with tempfile.TemporaryDirectory() as folder:
        samples = soak(options.seconds, options.store, f"{folder}/socket")
    status, third = 0, SAMPLES // 3
    for name, slack in SLACK.items():
        first, middle, last = (
            statistics.median(each[name] for each in samples[start : start + third])
            for start in (0, third, 2 * third)
        )
        grows = last > middle + slack
        status |= grows
        print(f"{name}: {first:.1f}, {middle:.1f}, {last:.1f}: {'GROWS' if grows else 'level'}")
    return status


if __name__ == "__main__":
    sys.exit(main())
