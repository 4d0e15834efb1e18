"""What a type checker makes of the public calls."""

import dataclasses
import re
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
from tasc.subscriptions import Delivery, DeliveryOptions
from tasc.tasks.behaviour import SchedulerOptions, Settings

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

@rt.every("5m", retries=2)
def poll() -> None: ...
@rt.cron("@daily", timezone="Asia/Tokyo")
def report(customer: int) -> str: return ""
@rt.job(pool="mail", retries=5)
def send(to: str, *, copies: int = 1) -> str: return to
@rt.job
async def fetch(url: str) -> bytes: return b""

assert_type(report(1), str)
assert_type(send("a"), str)
assert_type(send.using(delay="3d", after=fetch.queue("u")).queue("a", copies=2), tasc.Job[str])
assert_type(fetch.queue("u"), tasc.Job[bytes])
assert_type(pool.queue(send, ("a",)), tasc.Job[str])
rt.schedule(report, 42, [42], timezone="Asia/Tokyo")
rt.client.schedule(report, 42, [42])
rt.trigger(poll, "default")
tasc.Runtime("sqlite:///t.db", pools={"mail": {"size": 5}}, around=[lambda c: open(c.name)])

async def main() -> None:
    assert_type(await (await fetch.aqueue("u")), bytes)
    assert_type(await fetch("u"), bytes)

Result = tasc.RunResult[int, str]

@rt.actor(message_retries=5)
class Cart(tasc.TascBehaviour[int]):
    def on_receive(self, task_id: int, message: str, state: int) -> tasc.ReceiveResult[int]:
        return ("reply", "socks", state) if message else ("reschedule", state, None)

rt.tell(Cart, 42, "socks", delay="1h")
rt.client.ask(Cart, 42, "show", timeout=5)
"""
MISTAKES = """
rt.start_scheduler(Counter, intervall="1s")
rt.start_scheduler(Counter, misfire="twice")
rt.start_scheduler(poll, interval="1s")
rt.schedule(Counter, "a", bufer=1)
rt.schedule(Counter, "a", start="tomorrow")
rt.schedule(Counter, "a").get() + 1
rt.reschedule(report, 42, crom="@daily")
rt.client.schedule(report, 42, timezone=9)
tasc.Pool(retries="3")
tasc.Runtime(lease=5)
tasc.Runtime(pools={"mail": {"sise": 5}})
tasc.Runtime(around=[print])
tasc.Runtime(setup="app:boot")
pool.queue(plain, dealy="1s")
pool.submit(plain, "1")
pool.group("rollback")
supervisors.Supervisor.start([], strategy="all")
rt.every(1.5)
rt.every("5m", isolation="fork")
rt.every("5m", retrys=1)
rt.every(poll)
rt.cron("@daily", timeout=1.5)
rt.job(retries="5")
rt.job(pol="mail")
rt.job(retry_on="OSError")
report("42")
send.queue(1)
send.queue()
send.queue("a", copys=2)
send.using(delay=3)
send.using(priority="high").queue("a")
send.using(key=7).queue(b"a")
send.queue("a").result() + 1
fetch.queue("u").result().encode()
poll.queue()
wrong_tag: Result = ("contineu", 1)
wrong_state: Result = ("continue", "1")
wrong_message: Result = ("stop", 1)
no_interval: Result = ("reschedule", 1)
wrong_reply: tasc.ReceiveResult[int] = ("replay", "socks", 1)
rt.actor(message_retrys=1)
rt.tell(Cart, 42, "socks", delay=5)
wrong_init: tasc.InitResult[int] = ("continue", 1)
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


def test_mypy_infers_results_and_catches_each_mistake_with_no_false_alarm():
    source = PROGRAM + MISTAKES.lstrip()
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", source]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    places = re.findall(r"(?m)^(.+?):(\d+): error", done.stdout)
    assert {file for file, _ in places} == {"<string>"}, done.stdout
    caught = {source.splitlines()[int(line) - 1] for _, line in places}
    assert caught == set(MISTAKES.strip().splitlines())
