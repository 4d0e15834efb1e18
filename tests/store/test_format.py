"""Each `format_N.sql` is a store as a release left it. It must never be written anew."""

import contextlib
import math
import sqlite3
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

import tasc
from tests.store.stage import Colour, Nodes, Point, leave_to_manual_clock, with_types
from tests.tasks.kit import Spy, at, start, unread

DUMP = Path(__file__).with_name("format_1.sql")
EVERYTHING = {
    "plain": [None, True, 1, 1.5, "é\0"],
    "wide": (2**70, -math.inf, "\udc80", b"\xff"),
    "keys": {1: {2}, (3,): 4},
    "times": [
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime(2025, 1, 1, tzinfo=UTC),
        date(2025, 1, 2),
        timedelta(days=-1, microseconds=1),
    ],
    "others": [Decimal("1.10"), UUID(int=7), Colour.GREY, Point(1, Colour.RED)],
}
ODD_ID = (0.5, Point("x" * 400))
SETTINGS = {"interval": "1m", "retries": 1, "backoff": "10s", "types": [Colour, Point]}


@pytest.fixture
def old(tmp_path, sqlite_url, clock):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        db.executescript(DUMP.read_text())
    leave_to_manual_clock(sqlite_url)
    clock.advance("65s")
    with Nodes(sqlite_url, clock) as nodes:
        yield nodes


def test_a_store_of_format_1_resumes_whole(old, clock):
    runs, init = {}, Spy("nochange")

    def run(task_id, state):
        runs.setdefault(task_id, (state, tasc.current().due, tasc.current().attempt))
        return ("continue", "new", state)

    rt = old.bare("new")
    start(rt, run, init=init, **SETTINGS)
    start(rt, run, name="daily", interval=None, cron="0 6 * * *", timezone="Europe/Berlin")
    events = rt.subscribe("job", "everything", replay=True, events=True)
    clock.advance("1m")
    assert with_types(runs.pop("everything")) == with_types((EVERYTHING, at(120), 1))
    assert runs == {
        ODD_ID: (1, at(120), 1),
        "retrying": (None, at(60), 2),
        "triggered": (1, at(-60), 1),
        "unanswered": (None, at(125), 1),
    }
    assert init.calls == [("unanswered", ("args",), None, 60_000)]
    heard = [(event.seq, event.message) for event in unread(events)]
    assert with_types(heard) == with_types([(1, EVERYTHING), (2, "new")])
    waiting = {id: rt.task("job", id) for id in ("paused", "held")}
    assert [(each.status, each.state) for each in waiting.values()] == [
        ("paused", 1),
        ("dormant", 1),
    ]
    assert rt.task("daily", "report").next_due == at(5 * 3600)
    assert rt._engine.nodes() == ["new"]


def test_a_store_of_format_2_resumes_whole(tmp_path, sqlite_url, clock):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        db.executescript(DUMP.with_name("format_2.sql").read_text())
    leave_to_manual_clock(sqlite_url)
    runs = []

    def run(task_id, state):
        runs.append((task_id, state, tasc.current().due, tasc.current().attempt))
        return ("continue", state)

    clock.advance("3605s")
    with Nodes(sqlite_url, clock) as nodes:
        [rt] = nodes.start("b", run, interval="1h", retries=1, backoff="10s")
        [crashed] = rt.history("job", "retrying")
        assert (crashed.outcome, crashed.node, crashed.due) == ("crashed", "a", at(3600))
        assert crashed.error.endswith("ValueError: boom\n")
        clock.advance("10s")
        rt.stop_task("job", "retrying")
        clock.advance("2d")
        assert [each.task_id for each in rt.tasks("job")] == ["tokyo"]
    assert runs == [
        ("retrying", None, at(3600), 2),
        ("bounded", 2, at(5400), 1),
        ("tokyo", None, at(21 * 3600), 1),
        ("tokyo", None, at(45 * 3600), 1),
    ]
