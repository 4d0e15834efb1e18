"""The same work on APScheduler's BackgroundScheduler, with its default thread pool."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from datetime import UTC, datetime
from typing import Any

from apscheduler.schedulers.background import BackgroundScheduler

from benchmarks import gauges
from benchmarks.gauges import Figures, seconds_of

_runs = 0


def count() -> None:
    global _runs
    _runs += 1


def _started(paused: bool = False, **options: Any) -> BackgroundScheduler:
    logging.disable()  # Else it would spend its time warning of the runs that it misses.
    scheduler = BackgroundScheduler(timezone=UTC, **options)
    scheduler.start(paused)
    return scheduler


def flat_out(store: str | None = None) -> Figures:
    stores = {}
    if store is not None:
        from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore

        stores["default"] = SQLAlchemyJobStore(store.replace("postgresql:", "postgresql+psycopg:"))
    scheduler = _started(paused=True, jobstores=stores)
    for _ in range(1000):  # With no grace limit, so that a late run still counts.
        scheduler.add_job(count, "interval", seconds=0.02, misfire_grace_time=None)
    scheduler.resume()
    return gauges.pace(lambda: _runs)


def count_in(state: dict[str, object]) -> None:
    count()


def large_states(store: str) -> Figures:
    """A job has no state, so it is the job's argument, which is stored again at each run."""
    from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore

    scheduler = _started(paused=True, jobstores={"default": SQLAlchemyJobStore(store)})
    for _ in range(1000):
        args = (gauges.large_state(),)
        scheduler.add_job(count_in, "interval", args, seconds=0.02, misfire_grace_time=None)
    scheduler.resume()
    return gauges.pace(lambda: _runs)


def pollers() -> Figures:
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    lateness: list[float] = []

    async def note(first: float) -> None:
        lateness.append((time.time() - first) % 1)
        await asyncio.sleep(0.1)

    async def poll() -> Figures:
        scheduler, start = AsyncIOScheduler(timezone=UTC), time.time() + 2
        for n in range(5000):
            first = datetime.fromtimestamp(start + n / 5000, UTC)
            args = (first.timestamp() - 1e-6,)
            scheduler.add_job(note, "interval", args, seconds=1, start_date=first)
        scheduler.start()
        return await asyncio.to_thread(gauges.pace_and_lateness, lateness, start + 2 - time.time())

    logging.disable()
    gauges.tune_collector()
    return asyncio.run(poll())


def steady() -> Figures:
    lateness: list[float] = []

    def note(first: float) -> None:
        lateness.append((time.time() - first) % 1)  # A run that is seconds late reads as less.

    scheduler, start = _started(paused=True), time.time() + 3
    for n in range(10_000):
        first = datetime.fromtimestamp(start + n / 10_000, UTC)
        scheduler.add_job(
            note, "interval", (first.timestamp() - 1e-6,), seconds=1, start_date=first
        )
    scheduler.resume()
    return gauges.pace_and_lateness(lateness, warm_up=start + 2 - time.time())


def idle(jobs: int, paused: bool = False, is_tuned: bool = False) -> Figures:
    if is_tuned:
        gauges.tune_collector()
    scheduler = _started(paused)
    before = gauges.resident_bytes()
    took = seconds_of(
        lambda: all(scheduler.add_job(count, "interval", hours=1) for _ in range(jobs))
    )
    figures = {"schedule_s": took, "cpu_percent": gauges.idle_cpu_percent()}
    figures["bytes_each"] = (gauges.resident_bytes() - before) / jobs
    return figures | {"threads": threading.active_count(), "stop_s": seconds_of(scheduler.shutdown)}
