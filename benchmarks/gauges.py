"""What the measurements share. Memory and CPU are read from Linux's /proc."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

Figures = dict[str, float]
WARM_UP_SECONDS = 1.5
WINDOW_SECONDS = 3.0


def tune_collector() -> None:
    """As `tasc run` does."""
    from tasc.engine.applying import THRESHOLDS

    gc.set_threshold(*THRESHOLDS)


def large_state() -> dict[str, object]:
    """About 10 KB as JSON."""
    rows = {f"item-{n:04}": f"{n:08} in the stock" if n % 2 else n * 1.25 for n in range(400)}
    return rows | {"count": 0}


def resident_bytes(collects: bool = True) -> int:
    if collects:
        gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def store_bytes(store: str) -> int:
    if store.startswith("sqlite"):
        return Path(store.removeprefix("sqlite:///")).stat().st_size
    import psycopg

    with psycopg.connect(store) as connection:
        return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def pace(count: Callable[[], int], warm_up: float = WARM_UP_SECONDS) -> Figures:
    """How fast `count` grows once warm, and this process's CPU time for each step of it."""
    time.sleep(warm_up)
    first, began, cpu = count(), time.perf_counter(), time.process_time()
    time.sleep(WINDOW_SECONDS)
    runs, took, cpu = count() - first, time.perf_counter() - began, time.process_time() - cpu
    return {"runs": runs, "rate": runs / took, "cpu_us": cpu / max(runs, 1) * 1e6}


def pace_and_lateness(lateness: list[float], warm_up: float = WARM_UP_SECONDS) -> Figures:
    """For runs that each append how late they were."""
    figures = pace(lateness.__len__, warm_up)
    return figures | {"p99_ms": p99(lateness[-int(figures["runs"]) :]) * 1000}


def p99(values: Sequence[float]) -> float:
    return sorted(values)[int(len(values) * 0.99)]


def idle_cpu_percent() -> float:
    time.sleep(1)
    cpu = time.process_time()
    time.sleep(2)
    return (time.process_time() - cpu) / 2 * 100


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true")
        time.sleep(0.001)
