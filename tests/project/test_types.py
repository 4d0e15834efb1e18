"""What a type checker makes of the public calls."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from tasc.jobs.settings import (
    DURABLE_OPTIONS,
    JOB_DEFAULTS,
    JobOptions,
    JobSettings,
    PoolOptions,
    PoolSettings,
)
from tasc.subscriptions.subscription import Delivery, DeliveryOptions
from tasc.tasks.settings import SchedulerOptions, Settings

PROGRAM = """
from typing import assert_type
import supervisors, tasc

class Counter(tasc.TascBehaviour[int, str]): ...
def plain(n: int) -> str: return ""
async def awaited() -> bytes: return b""

rt = tasc.Runtime()
rt.start_scheduler(Counter, interval="1s", timeout="never", retries=2, evict_after="never")
assert_type(rt.schedule(Counter, "a", buffer=None).get(), str)
event = rt.subscribe(Counter, events=True, replay=True).get()
assert_type(event, tasc.Emitted[str] | tasc.TaskFailed | tasc.Stopped | tasc.Lagged)
pool = rt.start_pool("p", 4, max_backlog=10, timeout="1m")
assert_type(pool.queue(plain, (1,), retry_on=(OSError, KeyError)), tasc.Job[str])
assert_type(pool.queue(awaited, delay="1s"), tasc.Job[bytes])
assert_type(pool.group().queue(awaited), tasc.Job[bytes])
supervisors.Supervisor.start([], strategy="one_for_all")

rt.start_scheduler(Counter, intervall="1s")  # type: ignore[call-arg]
rt.start_scheduler(Counter, misfire="twice")  # type: ignore[arg-type]
rt.schedule(Counter, "a", bufer=1)  # type: ignore[call-overload]
tasc.Pool(retries="3")  # type: ignore[arg-type]
pool.queue(plain, dealy="1s")  # type: ignore[call-overload]
supervisors.Supervisor.start([], strategy="all")  # type: ignore[call-overload]
"""


@pytest.mark.parametrize(
    ("keywords", "schema", "named_apart", "borrowed"),
    [
        (SchedulerOptions, Settings, set(), ()),
        (DeliveryOptions, Delivery, {"events"}, ()),
        (JobOptions, JobSettings, set(), DURABLE_OPTIONS),
        (PoolOptions, PoolSettings, {"size"}, JOB_DEFAULTS),
    ],
)
def test_typed_keywords_are_those_of_their_schema(keywords, schema, named_apart, borrowed):
    fields = {field.name for field in dataclasses.fields(schema)}
    assert keywords.__optional_keys__ == (fields - named_apart).union(borrowed)


def test_mypy_infers_results_and_catches_wrong_keywords():
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
