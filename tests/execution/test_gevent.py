"""Under gevent each feature works, or is refused by name."""

import sys

import pytest

from tests.cli.programs import run

PROGRAM = """
from gevent import monkey
monkey.patch_all()
import asyncio, sys, time, tasc

rt = tasc.Runtime(sys.argv[1] or None, namespace=sys.argv[2], control=True)

@rt.every("10ms", isolation="thread")
def tick():
    return "ticked"

@rt.job(timeout="50ms")
def nap(seconds):
    time.sleep(seconds)
    return "woke"

@rt.job
async def awaited(): ...

def refusal(call):
    try:
        call()
    except (tasc.TascError, RuntimeError) as error:
        return "gevent" in str(error)

with rt:
    print(rt.subscribe(tick).get(20), nap.using(timeout="1m").queue(0.01).result(20))
    print(type(nap.queue(60).exception(20)).__name__)
    print(refusal(lambda: awaited.queue().result(20)))
    print(refusal(lambda: rt.start_scheduler(tasc.periodic(awaited), interval=0, timeout="1m")))
    hosted = {"isolation": "process", "timeout": "1m"}
    print(refusal(lambda: rt.start_scheduler(tasc.periodic(int), interval=0, **hosted)))
    print(refusal(lambda: rt.start_pool("processes", **hosted)))
    print(asyncio.run(asyncio.sleep(0, "its own loop runs")))
"""


@pytest.mark.parametrize("store", ["", "sqlite_url", "postgres_url"])
def test_threads_and_stores_work_and_processes_and_coroutines_are_refused(store, request, tmp_path):
    url = store and request.getfixturevalue(store)
    done = run(sys.executable, "-c", PROGRAM, url, str(tmp_path), patience=60)
    expected = ["ticked woke", "TimedOut", *["True"] * 4, "its own loop runs"]
    assert done.stdout.splitlines() == expected, done.stderr
