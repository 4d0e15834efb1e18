"""Tasks that compute in shared processes. Each worker imports this, so it imports little."""

from __future__ import annotations

import os
import time
from pathlib import Path

TASKS, SECONDS_EACH, TIMEOUT = 200, 0.02, 0.5


def compute() -> int:
    end = time.process_time() + SECONDS_EACH
    while time.process_time() < end:
        pass
    return os.getpid()


def ours() -> dict[str, float]:
    import tasc

    runtime, began = tasc.Runtime(), time.perf_counter()
    with runtime as rt:
        settings = {"interval": "1h", "immediate": True, "timeout": f"{TIMEOUT}s"}
        name = rt.start_scheduler(tasc.periodic(compute), isolation="process_pool", **settings)
        results, ended = rt.subscribe(name), []
        for n in range(TASKS):
            rt.schedule(name, n, detached=True)
        while len(ended) < TASKS:
            pid = results.get(60)
            ended.append((time.perf_counter() - began, pid))
        return _figures(ended) | {"timeouts": rt.metrics(name).timeouts}


def theirs() -> dict[str, float]:
    from apscheduler.events import EVENT_JOB_EXECUTED
    from apscheduler.executors.pool import ProcessPoolExecutor
    from apscheduler.schedulers.background import BackgroundScheduler

    began, ended = time.perf_counter(), []
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)))
    scheduler = BackgroundScheduler(executors={"default": pool})
    scheduler.add_listener(
        lambda event: ended.append((time.perf_counter() - began, event.retval)), EVENT_JOB_EXECUTED
    )
    scheduler.start()
    for _ in range(TASKS):
        scheduler.add_job(compute, misfire_grace_time=None)
    while len(ended) < TASKS:
        time.sleep(0.01)
    figures = _figures(ended)
    scheduler.shutdown()
    return figures


def _figures(ended: list[tuple[float, int]]) -> dict[str, float]:
    """A worker has booted when its first result is in."""
    firsts = {pid: at for at, pid in reversed(ended)}
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in firsts)
    megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    return {"boot_s": max(firsts.values()), "all_s": ended[-1][0], "megabytes": megabytes}
