"""What outlasts a deploy, an outage and a wrong clock."""

import contextlib
import dataclasses
import itertools
import uuid
from collections import Counter
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tasc
from tasc.testing import ManualClock
from tests.store.stage import Nodes, link_of
from tests.tasks.kit import START, Spy, count, fail, named, play, slow, unread
from tests.waiting import PATIENCE

HOUR = 3600
DAILY = {"interval": None, "cron": "0 6 * * *"}


def noting(clock, then=count):
    """A run that notes its due time and the time, both in hours, and its attempt."""

    def run(*args):
        now = tasc.current()
        hours = (round((each - START).total_seconds() / HOUR, 2) for each in (now.due, clock.now()))
        run.calls.append((*hours, now.attempt))
        return then(*args)

    run.calls = []
    return run


def deploy(nodes, run, up, down="0s", **settings):
    [rt] = nodes.start("a", run, **settings)
    nodes.schedule([rt], detached=True)
    nodes.clock.advance(up)
    nodes.stop(rt)
    nodes.clock.advance(down)


def test_a_time_that_is_missed_during_a_deploy_outlasts_a_changed_line(nodes, clock):
    deploy(nodes, run := noting(clock), "5h 59m", "31m", **DAILY)
    deploy(nodes, run, "12h", interval=None, cron="15 6,18 * * *")
    assert run.calls == [(6, 6.5, 1), (18.25, 18.25, 1)]


def test_a_run_that_a_deploy_cuts_short_is_made_whatever_misfire_says(nodes, clock):
    deploy(nodes, run := noting(clock, slow(600)), "6h 5m", "55m", misfire="skip", **DAILY)
    deploy(nodes, run, "3h", interval="2h", misfire="skip")
    assert run.calls == [(6, 6, 1), (6, 7, 1), (9, 9, 1)]


def test_a_retry_and_its_backoff_outlast_a_deploy(nodes, clock):
    retrying = {"retries": 2, "backoff": "1h", "max_backoff": "1h", "interval": None}
    deploy(nodes, run := noting(clock, fail), "6h 10m", cron="0 6 * * *", **retrying)
    deploy(nodes, run, "5h", cron="0 10 * * *", **retrying)
    assert run.calls == [(6, 6, 1), (6, 7, 2), (6, 8, 3), (10, 10, 1), (10, 11, 2)]


@pytest.mark.parametrize(
    ("before", "after", "hours"),
    [
        ({"interval": "6h"}, {"interval": "2h"}, [6, 16, 26]),
        ({"interval": "6h"}, {"interval": None, "cron": "0 20 * * *"}, [6, 16, 20]),
        (DAILY, {"interval": None, "cron": "0 20 * * *"}, [6, 16, 20]),
    ],
)
def test_a_wait_that_the_task_chose_outlasts_a_deploy(nodes, clock, before, after, hours):
    deploy(nodes, run := noting(clock, play(("reschedule", 0, "10h"))), "7h", **before)
    deploy(nodes, run, "20h", **after)
    assert [due for due, *_ in run.calls] == hours


def test_a_tasks_own_schedule_outlasts_a_change_of_its_schedulers(nodes, clock):
    [a] = nodes.start("a", run := noting(clock), interval="1h")
    nodes.schedule([a], detached=True, cron="0 6 * * *")
    nodes.stop(a)
    deploy(nodes, run, "7h", interval="2h")
    assert run.calls == [(6, 6, 1)]


def test_a_state_class_that_is_rolled_back_goes_on_and_loses_no_field(nodes, clock):
    new = dataclasses.make_dataclass("Cursor", ["n", "etag"])
    old = dataclasses.make_dataclass("Cursor", ["n"])
    deploy(nodes, lambda *_: ("continue", new(1, "x")), "1s", types=[new])
    deploy(nodes, run := Spy(lambda _, state: ("continue", old(state.n + 1))), "2s", types=[old])
    assert [state for _, state in run.calls] == [old(1), old(2)]
    deploy(nodes, again := Spy(lambda _, state: ("continue", state)), "1s", types=[new])
    assert [state for _, state in again.calls] == [new(3, "x")]


@pytest.mark.parametrize("schedule", [{"interval": "1h"}, {"interval": None, "cron": "@hourly"}])
def test_a_due_time_from_a_clock_that_was_far_ahead_is_corrected(nodes, clock, logs, schedule):
    clock.jump_wall(timedelta(days=365))
    deploy(nodes, run := noting(clock), "0s", **schedule)
    clock.jump_wall(timedelta(days=-365))
    deploy(nodes, run, "2h", **schedule)
    assert (run.calls, len(named(logs, "clock_went_back"))) == ([(1, 1, 1), (2, 2, 1)], 1)


def test_a_result_that_cannot_be_stored_is_reported_and_not_retried(nodes, clock):
    [a] = nodes.start("a", run := Spy(("continue", object(), 0)), interval="1h", retries=3)
    nodes.schedule([a], detached=True)
    clock.advance("90m")
    [record] = a.history("job")
    assert (len(run.calls), record.outcome, "cannot be stored" in record.error) == (
        1,
        "crashed",
        True,
    )


def test_a_lost_run_counts_as_an_attempt_until_max_lost(nodes, clock):
    a, b = nodes.start("ab", run := noting(clock, slow(600)), max_lost=2, retries=1, **DAILY)
    nodes.schedule([a, b], detached=True)
    clock.advance("6h")
    for owner in a, b, a:
        with nodes.cut_off(owner):
            pass
    assert run.calls == [(6, 6, 1), (6, 6, 2), (6, 6, 3)]
    history = [(each.outcome, each.node, each.attempt) for each in a.history("job")]
    assert history == [("crashed", "b", 4), ("lost", "a", 3), ("lost", "b", 2), ("lost", "a", 1)]
    assert "WorkerDied" in a.history("job")[0].error
    clock.advance("1d")
    assert run.calls[3:] == [(30, 30, 1)]


def test_a_death_counts_only_against_the_runs_that_had_started(nodes, clock):
    a, b = nodes.start("ab", slow(600), max_concurrency=2, **DAILY)
    for id in range(5):
        nodes.schedule([a, b], id, detached=True)
    clock.advance("6h")
    with nodes.cut_off(a):
        clock.advance("1h")
    assert Counter(run.outcome for run in b.history("job")) == {"ok": 5, "lost": 2}


def test_runs_that_were_lost_twice_run_one_at_a_time(nodes, clock):
    a, b = nodes.start("ab", run := noting(clock, slow(1800)), **DAILY)
    for id in range(3):
        nodes.schedule([a, b], id, detached=True)
    clock.advance("6h")
    for owner in a, b:
        with nodes.cut_off(owner):
            pass
    clock.advance("2h")
    assert run.calls[6:] == [(6, 6, 3), (6, 6.5, 3), (6, 7, 3)]


@pytest.mark.parametrize("outage", ["1m", "20m"])
def test_an_outage_costs_no_run_if_no_other_node_took_the_task(nodes, clock, outage):
    [a] = nodes.start("a", run := noting(clock, slow(600)), **DAILY)
    [messages] = nodes.schedule([a])
    clock.advance("6h")
    with nodes.cut_off(a):
        clock.advance(outage)
    clock.advance("1h")
    assert (run.calls, unread(messages)) == ([(6, 6, 1)], [1])
    assert [each.outcome for each in a.history("job")] == ["ok"]


def test_while_the_store_is_down_calls_are_refused_beyond_a_bound(nodes, clock, monkeypatch):
    [a] = nodes.start("a")
    monkeypatch.setattr("tasc.cluster.connection.MAX_CALLS_WHILE_DOWN", 3)
    with nodes.deaf(a):
        monkeypatch.setattr(link_of(a), "_problem", "it is down")
        for id in range(3):
            a.schedule("job", id, detached=True)
        with pytest.raises(tasc.StoreError, match="3 calls wait for it already"):
            a.schedule("job", 3, detached=True)
    nodes.settle()
    a.schedule("job", 4, detached=True)
    assert [task.task_id for task in a.tasks("job")] == [0, 1, 2, 4]


def test_spread_shares_the_tasks_evenly_as_nodes_come_and_go(nodes, clock):
    def shares(rt):
        return sorted(Counter(task.owner for task in rt.tasks("job")).values())

    [a] = nodes.start("a", run := Spy(slow(30)), interval="1m", mode="rate", placement="spread")
    for id in range(12):
        a.schedule("job", id, detached=True)
    clock.advance("70s")
    b, c = nodes.start("bc", run, interval="1m", mode="rate", placement="spread")
    assert shares(a) == [12]  # Their runs are in progress.
    clock.advance("30s")
    assert shares(a) == [4, 4, 4]
    nodes.stop(b)
    clock.advance("1m")
    assert (shares(c), len(run.calls)) == ([6, 6], 24)
    assert {task.state for task in c.tasks("job")} == {2}


def test_a_rate_holds_over_all_nodes(nodes, clock):
    runtimes = nodes.start("abc", run := Spy(count, clock), placement="spread", rate="20/s")
    for id in range(90):
        runtimes[0].schedule("job", id, detached=True)
    clock.advance("6s")
    assert [sum(int(time) == second for time in run.times) for second in (2, 3, 4)] == [20] * 3
    assert all(rt.metrics("job").runs > 20 for rt in runtimes)


LINES = ["0 6 1 * *", "0 6 1,15 * *", "30 18 * * mon", "0 0 */10 * *", "15 6 1 * *"]
days = st.integers(1, 150).map(lambda count: timedelta(days=count, minutes=7))
events = st.one_of(
    st.tuples(st.just("deploy"), st.sampled_from(LINES), days | st.just(timedelta())),
    st.tuples(st.just("edit"), st.sampled_from([*LINES, None])),
    st.tuples(st.just("edit while down"), st.sampled_from(LINES), days),
    st.tuples(st.sampled_from(["outage", "pause", "step ahead"]), days),
    st.tuples(st.just("step back"), st.integers(1, 170).map(lambda n: timedelta(minutes=n))),
)


class Years(contextlib.ExitStack):
    """Plays events on one task, and works out by itself which times were due."""

    def __init__(self, url, misfire):
        super().__init__()
        self.clock, self.misfire, self.ran = ManualClock(START, patience=PATIENCE), misfire, []
        self.nodes = self.enter_context(Nodes(url, self.clock, uuid.uuid4().hex))
        self.line, self.own, self.due, self.counted_until = LINES[0], None, [], START
        self.start()
        self.nodes.schedule([self.rt], detached=True)

    def start(self):
        def run(*_):
            self.ran.append(tasc.current().due)
            return ("continue", None)

        options = {"interval": None, "cron": self.line, "misfire": self.misfire, "history": 1000}
        [self.rt] = self.nodes.start("a", run, **options)

    def count_due_times(self):
        later = tasc.Cron(self.own or self.line).next(self.counted_until, 100)
        self.due += itertools.takewhile(lambda time: time <= self.clock.now(), later)
        self.counted_until = max(self.counted_until, self.clock.now())

    def edit(self, line):
        self.count_due_times()
        self.rt.client.reschedule("job", "t", cron=line)
        self.own = line

    def play(self, kind, *details):
        clock, rt = self.clock, self.rt
        if kind == "edit":
            self.edit(*details)
        elif kind in ("deploy", "edit while down"):
            self.nodes.stop(rt)
            clock.advance(details[1])
            self.count_due_times()
            if kind == "deploy":
                self.line = details[0]
            else:
                self.edit(details[0])
                clock.advance(details[1])
            self.start()
        elif kind == "outage":
            with self.nodes.cut_off(rt):
                clock.advance(*details)
        elif kind == "pause":
            rt.pause("job", "t")
            clock.advance(*details)
            rt.resume("job", "t")
        else:
            clock.jump_wall(details[0] * (1 if kind == "step ahead" else -1))
        clock.advance("3h")  # It is past any step back.


@pytest.mark.slow
def test_through_years_of_mishaps_each_due_time_is_run_or_skipped_exactly_once(url):
    @settings(max_examples=12)
    @given(
        st.sampled_from(["once", "skip", "all"]),
        st.lists(st.tuples(days, events), min_size=8, max_size=12),
    )
    def check(misfire, history):
        with Years(url, misfire) as years:
            for wait, event in history:
                years.clock.advance(wait)
                years.play(*event)
                years.count_due_times()
            records = years.rt.history("job", "t", limit=10_000)
        skipped = [run.due for run in records if run.outcome == "skipped"]
        assert sorted(years.ran + skipped) == years.due
        assert [run.due for run in reversed(records) if run.outcome == "ok"] == years.ran
        assert misfire != "all" or not skipped

    check()
