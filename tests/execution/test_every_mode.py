"""What holds wherever a call runs."""

import asyncio
import os
import sqlite3
import sys
import threading

import pytest

import tasc
from tasc.testing import ManualClock
from tests.cli.programs import is_running, run
from tests.execution.stage import Diary, Driver, Obedient, describe_call, throw, throw_later
from tests.waiting import PATIENCE, eventually

EVERY_ISOLATION = pytest.mark.parametrize("isolation", ["pool", "thread", "process"])


@EVERY_ISOLATION
def test_whatever_a_call_raises_is_one_ordinary_crash(rt, isolation):
    driver = Driver(rt, isolation=isolation)
    # A crash costs a worker process, so few kinds are tried in one.
    orders = [(throw, TimeoutError), (throw_later, SystemExit)]
    if isolation != "process":
        orders += [(throw, SystemExit), (throw, KeyboardInterrupt), (throw, StopIteration)]
        orders += [(throw_later, TimeoutError), (throw_later, asyncio.CancelledError)]
    for function, kind in orders:
        assert type(driver.run(function, kind)) is kind
    assert driver.run(asyncio.sleep, 0, "alive") == "alive"
    metrics = rt.metrics(Obedient)
    assert (metrics.crashes, metrics.timeouts) == (len(orders), 0)


@pytest.mark.parametrize("isolation", ["pool", "thread"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_that_blocks_is_reported_at_its_timeout_and_later_runs_go_on(isolation, is_async):
    clock, began, release = ManualClock(patience=0.01), threading.Event(), threading.Event()

    def block():
        began.set()
        return asyncio.sleep(1000) if is_async else release.wait()

    with tasc.Runtime(clock=clock) as rt:
        driver = Driver(rt, isolation=isolation, timeout="1m")
        driver.begin(block)
        assert began.wait(PATIENCE)
        clock.advance("1m")
        assert str(driver.outcome()) == "run of task 'a' ran past its timeout of 1m"
        assert driver.run(str, "next") == "next"
        release.set()
        eventually(lambda: rt.metrics(Obedient).abandoned == 0)
        assert rt.metrics(Obedient).runs == 1


@EVERY_ISOLATION
def test_a_call_knows_its_facts_and_can_log(caplog, isolation):
    with tasc.Runtime(node="here") as rt:
        facts = Driver(rt, isolation=isolation, timezone="Asia/Tokyo").run(describe_call)
    assert facts == (1, "Obedient", "here", "Asia/Tokyo", False)
    assert "from_the_call scheduler='Obedient' task_id='a' size=3" in caplog.text


def test_outside_a_call_there_is_no_current_one():
    with pytest.raises(tasc.TascError, match="only inside a callback"):
        tasc.current()


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_an_isolated_task_has_one_place_of_its_own_which_ends_with_it(rt, tmp_path, isolation):
    rt.start_scheduler(Diary, interval="1d", timeout="1m", isolation=isolation)
    paths, places = [tmp_path / "a", tmp_path / "b"], {(os.getpid(), threading.get_ident())}
    for subscription in [rt.schedule(Diary, path) for path in paths]:
        subscription.ready(PATIENCE)
    for path in paths:
        rt.trigger(Diary, path)
        eventually(lambda path=path: "terminate" in path.read_text())
        entries = [line.split() for line in path.read_text().splitlines()]
        assert [entry[0] for entry in entries] == ["setup", "init", "run", "terminate:normal"]
        [place] = {(int(pid), int(thread)) for _, pid, thread in entries}
        assert place not in places
        places.add(place)
    pids = {pid for pid, _ in places} - {os.getpid()}
    assert len(pids) == (2 if isolation == "process" else 0)
    eventually(lambda: not any(map(is_running, pids)))
    eventually(lambda: "tasc-task" not in [thread.name for thread in threading.enumerate()])


def test_a_task_with_its_own_thread_can_keep_a_sqlite_connection(rt):
    class Counting(tasc.TascBehaviour):
        def setup(self, task_id):
            self.db = sqlite3.connect(":memory:")
            self.db.execute("create table runs (at)")

        def run(self, task_id, state):
            self.db.execute("insert into runs values (0)")
            [count] = self.db.execute("select count(*) from runs").fetchone()
            return ("stop", count) if count == 50 else ("continue", state)

        def terminate(self, task_id, state, reason):
            self.db.close()

    rt.start_scheduler(Counting, interval=0, timeout="1m", isolation="thread", evict_after=1)
    subscriptions = [rt.schedule(Counting, id) for id in range(5)]
    assert [each.get(PATIENCE) for each in subscriptions] == [50] * 5


def test_importing_the_package_loads_nothing_heavy():
    heavy = "{'asyncio', 'multiprocessing', 'structlog', 'msgspec', 'cronsim', 'typer', 'rich'}"
    result = run(sys.executable, "-c", f"import sys, tasc; print({heavy} & set(sys.modules))")
    assert result.stdout == "set()\n"
