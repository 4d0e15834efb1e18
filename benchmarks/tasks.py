"""tasc's scheduled tasks, through the public interface, with timeouts and supervision on."""

from __future__ import annotations

import asyncio
import functools
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from typing import Any

import tasc
from benchmarks import gauges
from benchmarks.gauges import Figures, seconds_of, wait_until
from supervisors import Actor
from tasc.testing import ManualClock

_received = 0


def received() -> int:
    return _received


class Tally(Actor):
    registered = False

    def on_receive(self, message: Any) -> None:
        global _received
        _received += 1


class NoOp(tasc.TascBehaviour):
    def run(self, task_id: Any, state: Any) -> Any:
        return ("continue", None, state)


class Counter(tasc.TascBehaviour):
    def run(self, task_id: Any, state: int | None) -> Any:
        count = (state or 0) + 1
        return ("continue", count, count)


class Large(tasc.TascBehaviour):
    def run(self, task_id: Any, state: Any) -> Any:
        state = state or gauges.large_state()
        state["count"] += 1
        return ("continue", state["count"], state)


class Initialised(NoOp):
    """Its `__init__` and `init` each need a worker and a timeout, which tasc's own do not."""

    def __init__(self) -> None:
        pass

    def init(self, task_id: Any, args: Any, state: Any, interval: Any) -> Any:
        return ("ok", 0)


class Punctual(tasc.TascBehaviour):
    """First runs at the time in its args, and then each second. Its state is its due time."""

    def __init__(self, lateness: list[float]) -> None:
        self.lateness = lateness

    def init(self, task_id: Any, args: float, state: Any, interval: Any) -> Any:
        now = time.monotonic()
        wait = max(args - now, 0)
        return ("reschedule", (now + wait, True), timedelta(seconds=wait))

    def run(self, task_id: Any, state: tuple[float, bool]) -> Any:
        due, is_first = state
        self.lateness.append(time.monotonic() - due)
        state = (due + 1, False)
        return ("reschedule", state, 1000) if is_first else ("continue", state)


def flat_out(store: str | None = None, history: int | None = None) -> Figures:
    with tasc.Runtime(store) as rt:
        behaviour = Counter if store else NoOp
        name = rt.start_scheduler(behaviour, interval=0, timeout="30s", history=history)
        tally = Tally.start()
        for n in range(1000):
            rt.schedule(name, n, subscriber=tally)
        return gauges.pace(lambda: _received)


def large_states(store: str) -> Figures:
    with tasc.Runtime(store) as rt:
        name, tally = rt.start_scheduler(Large, interval=0, timeout="30s"), Tally.start()
        for n in range(1000):
            rt.schedule(name, n, subscriber=tally)
        return gauges.pace(received)


def pollers() -> Figures:
    """5,000 coroutines, spread over each second, that each wait 100 ms."""
    lateness: list[float] = []

    class Poller(Punctual):
        async def run(self, task_id: Any, state: Any) -> Any:
            result = super().run(task_id, state)
            await asyncio.sleep(0.1)
            return result

    async def poll() -> Figures:
        async with tasc.Runtime() as rt:
            await asyncio.to_thread(spread, rt, "pollers", 5000, lateness, Poller)
            return await asyncio.to_thread(gauges.pace_and_lateness, lateness, 3)

    gauges.tune_collector()
    return asyncio.run(poll())


def subscribed(count: int) -> Figures:
    """The memory of tasks that each have an `init` and a subscriber."""
    rt, tally = tasc.Runtime().start(), Tally.start()
    rt.start_scheduler(Initialised, interval="1h", timeout="30s")
    before = gauges.resident_bytes()
    for n in range(count):
        subscription = rt.schedule(Initialised, n, subscriber=tally)
        if n % 1000 == 999:
            subscription.ready()
    return {"bytes_each": (gauges.resident_bytes() - before) / count}


def spread(
    rt: tasc.Runtime, name: str, count: int, lateness: list[float], kind: Any = Punctual
) -> None:
    factory = functools.partial(kind, lateness)
    rt.start_scheduler(kind, name=name, factory=factory, interval="1s", mode="rate", timeout="30s")
    start = time.monotonic() + 1
    scheduled = [rt.schedule(name, n, start + n / count, detached=True) for n in range(count)]
    for subscription in scheduled:
        subscription.ready()


def steady() -> Figures:
    lateness: list[float] = []
    with tasc.Runtime() as rt:
        spread(rt, "steady", 10_000, lateness)
        return gauges.pace_and_lateness(lateness, warm_up=3)


def idle(count: int, has_init: bool = False, is_tuned: bool = False) -> Figures:
    if is_tuned:
        gauges.tune_collector()
    rt = tasc.Runtime().start()
    rt.start_scheduler(Initialised if has_init else NoOp, name="idle", interval="1h", timeout="30s")
    before, began = gauges.resident_bytes(), time.perf_counter()
    for subscription in [rt.schedule("idle", n, detached=True) for n in range(count)]:
        subscription.ready()
    took = time.perf_counter() - began
    figures = {"schedule_s": took, "cpu_percent": gauges.idle_cpu_percent()}
    grown = gauges.resident_bytes() - before
    figures |= {"megabytes": grown / 1e6, "bytes_each": grown / count}
    return figures | {"threads": threading.active_count(), "stop_s": seconds_of(rt.stop)}


def fan(tasks: int, subscribers: int) -> Figures:
    """Every subscriber joins every task, gets ten messages of it, and leaves.

    The tasks run by themselves, on a manual clock so that none runs during the other steps.
    """
    with tasc.Runtime(clock=(clock := ManualClock())) as rt:
        rt.start_scheduler(NoOp, interval="1s", timeout="30s")
        refs, held = [Tally.start() for _ in range(subscribers)], []

        def join() -> None:
            for ref in refs:
                held.extend(rt.schedule(NoOp, n, subscriber=ref, buffer=None) for n in range(tasks))
            for subscription in held:
                subscription.ready()

        def deliver() -> None:
            clock.advance("10s")
            assert _received == 10 * len(held)

        def leave() -> None:
            for subscription in held:
                subscription.close()
            wait_until(lambda: rt.metrics(NoOp).count == 0)

        figures = {step.__name__: seconds_of(step) for step in (join, deliver, leave)}
        return figures | {"seconds": sum(figures.values())}


def waiting(count: int, seconds: float, is_async: bool) -> Figures:
    """Tasks that each wait once a second, beside a scheduler that notes how late it is."""

    async def sleep() -> None:
        await asyncio.sleep(seconds)

    def block() -> None:
        time.sleep(seconds)

    lateness: list[float] = []
    with tasc.Runtime() as rt:
        behaviour = tasc.periodic(sleep if is_async else block)
        name = rt.start_scheduler(behaviour, interval="1s", mode="rate", timeout="30s")
        began = time.monotonic()
        for n in range(count):
            time.sleep(max(began + n / count - time.monotonic(), 0))
            rt.schedule(name, n, detached=True)
        spread(rt, "neighbour", 100, lateness)
        figures = gauges.pace(lambda: rt.metrics(name).runs, warm_up=2)
        return figures | {"neighbour_p99_ms": gauges.p99(lateness) * 1000}


def tree() -> Figures:
    """`tasc tree` from another process, start-up included, beside tasks that must stay on time."""
    lateness: list[float] = []
    with tempfile.TemporaryDirectory() as folder, tasc.Runtime(control=f"{folder}/socket") as rt:
        rt.start_scheduler(NoOp, interval="1h", timeout="30s")
        for subscription in [rt.schedule(NoOp, n, detached=True) for n in range(100_000)]:
            subscription.ready()
        spread(rt, "neighbour", 1000, lateness)
        time.sleep(2.5)
        lateness.clear()
        command = [sys.executable, "-m", "tasc", "tree", "--control", f"{folder}/socket"]
        took = seconds_of(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        return {"seconds": took, "neighbour_worst_ms": max(lateness) * 1000}
