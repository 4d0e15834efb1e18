import contextlib
import sqlite3
import threading

import tasc
from tasc.admin import queries
from tasc.console.render import draw
from tests.console.stage import Operator, fail, start
from tests.waiting import PATIENCE, eventually


def problems(operator):
    reply = operator.reply("health")
    assert reply["ok"] == reply["healthy"] == (not reply["problems"])
    return reply["problems"]


def test_a_runtime_at_work_is_healthy(operator):
    assert operator.sees("health") == ["healthy: node here, 1 scheduler, 1 task"]


def test_crashes_and_evictions_are_no_ill_health(rt, clock, operator):
    start(rt, "feed", fail, evict_after=2)
    clock.advance("2s")
    assert rt.task("feed", "x").status == "evicted"
    assert problems(operator) == []


def test_a_stuck_task_is_ill_health_until_its_calls_return(folder, gate):
    with tasc.Runtime(control=folder / "real") as rt:
        operator = Operator(folder / "real")
        start(rt, "feed", lambda: gate.wait() and None, interval=0, timeout="100ms", backoff="1ms")
        eventually(lambda: problems(operator) == ["feed/x is stuck; `stack` shows where"])
        gate.set()
        eventually(lambda: not problems(operator))


def test_a_pool_whose_calls_hang_is_ill_health_until_they_return(folder, gate):
    with tasc.Runtime(control=folder / "real") as rt:
        operator, pool = Operator(folder / "real"), rt.start_pool("api", 256, timeout="100ms")
        for _ in range(256):
            pool.submit(gate.wait)
        [problem] = eventually(lambda: problems(operator))
        assert problem.startswith("pool api has 256 abandoned calls, and starts no more jobs")
        gate.set()
        eventually(lambda: not problems(operator))


def test_a_blocked_event_loop_is_ill_health(rt, operator, gate, monkeypatch):
    async def block():
        is_blocking.set()
        gate.wait()

    is_blocking = threading.Event()
    monkeypatch.setattr(queries, "PROBE_TIMEOUT", 0.1)
    start(rt, "feed", block)
    rt.trigger("feed", "x")
    assert is_blocking.wait(PATIENCE)
    assert "the event loop is blocked" in problems(operator)
    gate.set()
    eventually(lambda: not problems(operator))


def test_timers_that_do_not_fire_are_ill_health(folder, gate, monkeypatch):
    monkeypatch.setattr(queries, "PROBE_TIMEOUT", 0.1)
    with tasc.Runtime(control=folder / "real") as rt:
        rt._started_engine.env.system.timers.after(0, gate.wait, PATIENCE)
        eventually(lambda: "the timers do not fire" in problems(Operator(folder / "real")))
        gate.set()


def test_a_runtime_that_is_stopping_is_unhealthy(folder, gate):
    with tasc.Runtime(control=folder / "real") as rt:
        start(rt, "feed", lambda: (rt.stop(PATIENCE), gate.wait()), immediate=True)
        eventually(lambda: problems(Operator(folder / "real")) == ["it is stopping"])
        gate.set()


def test_health_follows_the_store(folder):
    url, operator = f"sqlite:///{folder}/tasc.db", Operator(folder / "stored")

    def shown():
        return [line.plain for line in draw(operator.reply("health"), 200)]

    with tasc.Runtime(url, control=folder / "stored"):
        [verdict] = shown()
        assert verdict.startswith("healthy")
        assert verdict.endswith(f"store {url}")
        with contextlib.closing(sqlite3.connect(folder / "tasc.db", isolation_level=None)) as db:
            db.execute("UPDATE tasc_format SET version = 99")
            db.execute("DELETE FROM tasc_session")
            eventually(lambda: "format 99" in shown()[-1])
        verdict, detail = shown()
        assert verdict.startswith("unhealthy")
        assert detail.startswith(f"  the store {url} fails: ")
