"""Calls that are not flat-out work, each with the baseline that it should stay close to."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import sqlite3
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import tasc
from benchmarks.gauges import Figures, seconds_of
from benchmarks.tasks import Counter, NoOp
from supervisors import Actor
from tasc.testing import ManualClock

ITEMS, CHUNK = 200_000, 1000
TELLS = 300_000
ROUND_TRIPS, STEPS = 300, 500
CALLS = 3000


def chunked_map(is_tasc: bool) -> Figures:
    spawn = multiprocessing.get_context("spawn")
    with tasc.Pool(2, isolation="process") if is_tasc else ProcessPoolExecutor(2, spawn) as pool:
        list(pool.map(time.sleep, [0.2, 0.2]))  # So that both processes have started.
        return {"ms": seconds_of(lambda: sum(pool.map(abs, range(ITEMS), chunksize=CHUNK))) * 1000}


class Plain(Actor):
    def on_receive(self, message: Any) -> None:
        pass


class Async(Actor):
    async def on_receive(self, message: Any) -> None:
        pass


def actor_messages(is_async: bool) -> Figures:
    ref = (Async if is_async else Plain).start()
    ref.ask("warm")

    def tell() -> None:
        for n in range(TELLS):
            ref.tell(n)
        ref.ask("all handled")

    ask = seconds_of(lambda: [ref.ask(n) for n in range(CALLS)])
    return {"tell_us": seconds_of(tell) / TELLS * 1e6, "ask_us": ask / CALLS * 1e6}


@contextlib.contextmanager
def _committer(store: str) -> Iterator[Callable[[], object]]:
    """Gives a function that commits one small row, as durably as a store does."""
    if store.startswith("sqlite"):
        db: Any = sqlite3.connect(store.removeprefix("sqlite:///") + "-own", isolation_level=None)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    else:
        import psycopg

        db = psycopg.connect(store, autocommit=True)
    with contextlib.closing(db):
        db.execute("CREATE TABLE commits (n INTEGER)")
        yield lambda: db.execute("INSERT INTO commits VALUES (1)")


def _median_ms(call: Callable[[], object]) -> float:
    return statistics.median(seconds_of(call) for _ in range(ROUND_TRIPS)) * 1000


def same(value: int) -> int:
    return value


def _serve(store: str) -> None:
    rt = tasc.Runtime(store).start()
    rt.start_pool("p", durable=True, handlers={"same": same})
    rt.wait()


def waiting_for_jobs(store: str) -> Figures:
    """From a client, with the node in another process."""
    pool = tasc.Client(store).pool("p")
    pool.jobs()
    node = multiprocessing.get_context("spawn").Process(target=_serve, args=(store,))
    node.start()

    def chain() -> None:
        with pool.batch():
            job = pool.queue("same", (0,))
            for _ in range(STEPS - 1):
                job = pool.queue("same", (job,))
        job.result()

    try:
        pool.queue("same", (0,)).result()
        figures = {"result_ms": _median_ms(lambda: pool.queue("same", (0,)).result())}
        figures["step_ms"] = seconds_of(chain) / STEPS * 1000
    finally:
        node.kill()
    with _committer(store) as commit:
        commit_ms = _median_ms(commit)
    return figures | {"commit_ms": commit_ms, "three_commits_ms": 3 * commit_ms}


def queueing_in_a_coroutine(store: str, count: int = 2000) -> Figures:
    pool = tasc.Client(store).pool("p")

    async def singly(count: int) -> None:
        for n in range(count):
            await pool.aqueue("same", (n,))

    with asyncio.Runner() as runner:
        runner.run(singly(1))
        return {"singly": count / seconds_of(lambda: runner.run(singly(count)))}


def manual_clock(store: str | None, days: int = 10) -> Figures:
    """Ten tasks that each run hourly."""
    with tasc.Runtime(store, clock=(clock := ManualClock())) as rt:
        rt.start_scheduler(Counter, interval="1h", timeout="30s")
        for n in range(10):
            rt.schedule(Counter, n, detached=True)
        clock.advance()
        return {"ms": seconds_of(lambda: clock.advance(f"{days}d")) * 1000}


def _each_call(rt: tasc.Runtime, pool: tasc.Pool) -> dict[str, float]:
    def microseconds(call: Callable[[int], object]) -> float:
        return seconds_of(lambda: [call(n) for n in range(CALLS)]) / CALLS * 1e6

    tasks = [rt.schedule(NoOp, n) for n in range(2 * CALLS)]
    tasks[-1].ready()
    jobs = [pool.queue(abs, (n,), delay="1h") for n in range(CALLS)]
    return {
        "pause": microseconds(lambda n: rt.pause(NoOp, n)),
        "resume": microseconds(lambda n: rt.resume(NoOp, n)),
        "reschedule": microseconds(lambda n: rt.reschedule(NoOp, n, interval="2h")),
        "close": microseconds(lambda n: tasks[n].close()),
        "stop_task": microseconds(lambda n: rt.stop_task(NoOp, CALLS + n)),
        "cancel": microseconds(lambda n: jobs[n].cancel()),
    }


def main_thread() -> Figures:
    """The main thread's calls are protected from Ctrl-C. `worst` is the call that pays most."""
    with tasc.Runtime() as rt, tasc.Pool() as pool, ThreadPoolExecutor(1) as other:
        rt.start_scheduler(NoOp, interval="1h", timeout="30s")
        there = other.submit(_each_call, rt, pool).result()
        here = _each_call(rt, pool)
    worst = max(here, key=lambda name: here[name] / there[name])
    figures = {f"{name}_times": here[name] / there[name] for name in here}
    return figures | {"worst_us": here[worst], "elsewhere_us": there[worst]}
