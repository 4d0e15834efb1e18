"""`format_1.sql` holds the job tables' first version, as a killed node left them.

It must never be written anew.
"""

import contextlib
import sqlite3
from pathlib import Path

import pytest

import tasc
from tests.durable.stage import Order, calls, note, on_sqlite
from tests.jobs.kit import times_of
from tests.waiting import eventually

DUMP = Path(__file__).with_name("format_1.sql")


@on_sqlite
def test_jobs_of_format_1_go_on_whole(tmp_path, node, clock):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        db.executescript(DUMP.read_text())
    clock.advance("1s")
    pool, paused = node(lease="1s"), node(name="paused")
    keys = ("success", "error", "delayed", "blocked", "retrying")
    jobs = {key: pool.queue(note, key=key) for key in keys}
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
