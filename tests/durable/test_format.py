"""`format_1.sql` holds the job tables' first version, as a killed node left them.

It must never be written anew.
"""

import contextlib
import sqlite3
import sys
from pathlib import Path

import pytest

import tasc
from tasc.testing import ManualClock
from tests.cli.programs import run
from tests.durable.stage import Order, calls, note, on_sqlite
from tests.jobs.kit import echo, times_of
from tests.waiting import PATIENCE, eventually

DUMP = Path(__file__).with_name("format_1.sql")


@on_sqlite
def test_jobs_of_format_1_go_on_whole(tmp_path, node, clock):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        db.executescript(DUMP.read_text())
    clock.advance("1s")
    pool, paused = node(lease="1s"), node(name="paused")
    keys = {"success": "echo", "error": "fail", "delayed": "echo", "blocked": "note"}
    keys |= {"retrying": "succeed_on"}
    jobs = {key: pool.queue(function, key=key) for key, function in keys.items()}
    assert {key: job.status for key, job in jobs.items()} == {key: key for key in keys}
    assert (jobs["success"].result(), jobs["delayed"].kwargs) == (Order(1), {"value": "delayed"})
    with pytest.raises(tasc.NoRetry, match="out of stock"):
        jobs["error"].result()

    lost, stuck = pool.group_of("running"), pool.group_of("undo_failed")
    eventually(lambda: "retrying" in [step.status for step in lost.jobs[1].history])
    # A lease is real time, so the clock does not wait for the rescued job to start.
    eventually(lambda: clock.advance("1s") or lost.status == "undone")
    note("mended")
    stuck.resume()
    clock.advance("1h")
    assert (lost.status, stuck.status) == ("undone", "undone")
    assert calls == ["lost", "first", "mended", "resumed", "delayed"]
    assert [times_of(jobs[key], "success") for key in ("retrying", "blocked")] == [[60], [3600]]
    assert [job.status for job in paused.jobs()] == ["waiting"]


OLD_PROGRAM = """
import sys, tasc
def echo(value): ...
def note(value): ...
def fail(*_): ...
def succeed_on(attempt): ...
assert not hasattr(tasc.Pool, "_is_durable")
pool = tasc.Client(sys.argv[1]).pool("p")
first = pool.queue(echo, ("waiting",))
pool.queue(note, (first,))
pool.queue(note, ("delayed",), delay="1h", key="k")
pool.queue(succeed_on, (2,), retries=1, retry_on=ValueError)
with pool.group("undo", key="g", retention="1d") as group:
    group.queue(fail, after=group.queue(echo, ("undone",), undo=note))
"""


def test_jobs_that_release_0_2_stored_under_bare_names_all_run(release, url, node):
    done = run(sys.executable, "-c", OLD_PROGRAM, url, cwd=release("1180675"))
    assert done.returncode == 0, done.stderr
    pool = node(clock=(clock := ManualClock(patience=PATIENCE)))
    delayed = pool.jobs()[2]
    assert pool.queue(note, ("a repeat",), key="k") == delayed
    other = pool.queue(echo, ("another function's",), key="k")
    clock.advance("2h")
    assert [job.status for job in pool.jobs()] == [*["success"] * 4, "undone", "error", "success"]
    assert (other.result(0), pool.group_of("g").status) == ("another function's", "undone")
    assert sorted(calls) == ["delayed", "undone", "waiting"]
