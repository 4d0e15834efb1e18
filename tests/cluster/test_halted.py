"""Evicted, expired and unreadable tasks stay in the store, and can go on."""

from datetime import timedelta

import pytest

import tasc
from tests.cluster.test_deploys import DAILY, HOUR, noting
from tests.store.stage import Point, count_and_sign
from tests.tasks.kit import Spy, at, fail, ids, play, start, unread


def fail_after_one(task_id, state):
    return fail() if state else count_and_sign(task_id, state)


def seen(rt):
    task = rt.client.task("job", "t")
    return task.status, task.state


def test_more_evicted_tasks_are_kept_than_a_node_remembers(nodes, clock):
    [a] = nodes.start("a", fail_after_one, interval="1h", evict_after=2)
    count = 105
    for n in range(count):
        a.schedule("job", n, detached=True, interval="1s")
    clock.advance("5s")
    nodes.stop(a)
    clock.advance("30d")
    [b] = nodes.start("b", run := Spy(count_and_sign), interval="1h")
    clock.advance("2h")
    kept = b.client.tasks("job", status="evicted", limit=200)
    assert [(each.state, each.interval) for each in kept] == [(1, 1000)] * count
    assert (run.calls, "boom" in str(kept[0].last_error), len(ids(b))) == ([], True, count)


@pytest.mark.parametrize("through", ["runtime", "client"])
@pytest.mark.parametrize("command", ["resume", "schedule", "stop_task"])
def test_an_evicted_task_is_revived_with_its_state_or_stopped(nodes, clock, through, command):
    run = play(count_and_sign, fail, fail, fail, then=count_and_sign)
    a, b = nodes.start("ab", run, evict_after=2)
    a.client.schedule("job", "t", interval="1m")
    clock.advance("210s")
    assert seen(b) == ("evicted", 1)
    with pytest.raises(tasc.UnknownTask, match="is evicted; resume it"):
        b.client.trigger("job", "t")
    options = {"detached": True} if (through, command) == ("runtime", "schedule") else {}
    getattr(b if through == "runtime" else b.client, command)("job", "t", **options)
    clock.advance("2m")
    if command == "stop_task":
        assert (nodes.records(), ids(a), ids(b)) == ({}, [], [])
    else:  # One more crash does not evict it again.
        assert (seen(b)[0], b.task("job", "t").interval) == ("remote", 60_000)
        assert seen(b)[1] >= 2


def test_an_evicted_task_that_was_not_detached_is_not_stored(nodes, clock):
    [a] = nodes.start("a", fail, evict_after=1)
    _held = nodes.schedule([a])
    clock.advance("1s")
    assert (a.task("job", "t").status, nodes.records()) == ("evicted", {})


def expired(nodes, run=count_and_sign):
    [rt] = nodes.start("a", run, **DAILY)
    rt.client.schedule("job", "t", end=at(8 * HOUR))
    nodes.clock.advance("9h")
    assert (seen(rt), ids(rt)) == (("expired", 1), [])
    return rt


def test_an_expired_task_is_kept_for_seven_days(nodes, clock):
    a = expired(nodes)
    clock.advance("6d 22h")
    assert seen(a) == ("expired", 1)
    for steering in a, a.client:
        with pytest.raises(tasc.UnknownTask, match="is expired; give it a later end"):
            steering.trigger("job", "t")
    clock.advance("2h")
    assert nodes.records() == {}


@pytest.mark.parametrize("through", ["runtime", "client"])
def test_a_later_end_revives_an_expired_task(nodes, clock, through):
    a = expired(nodes, run := noting(clock))
    (a if through == "runtime" else a.client).reschedule("job", "t", end=at(40 * HOUR))
    clock.advance("3d")
    assert (run.calls, seen(a)) == ([(6, 6, 1), (30, 30, 1)], ("expired", 2))


@pytest.mark.parametrize("restarts", [False, True])
def test_a_task_whose_end_a_wrong_clock_passed_goes_on_with_its_state(nodes, clock, restarts):
    hourly = {"interval": None, "cron": "0 * * * *"}
    [a] = nodes.start("a", **hourly)
    a.schedule("job", "t", end=at(30 * 24 * HOUR), detached=True)
    clock.advance("90m")
    clock.jump_wall(timedelta(days=365))
    clock.advance("1m")
    status, runs = seen(a)
    if restarts:
        nodes.stop(a)
    clock.jump_wall(timedelta(days=-365))
    if restarts:
        [a] = nodes.start("b", **hourly)
    clock.advance("5h")
    assert (status, seen(a)) == ("expired", ("remote", runs + 5))


def keep_a_point(task_id, state):
    return ("continue", tasc.current().node, Point(1))


def test_a_detached_task_passes_over_the_nodes_that_cannot_read_it(nodes, clock):
    [a] = nodes.start("a", keep_a_point, types=[Point])
    nodes.start("bc", keep_a_point)
    [d] = nodes.start("d", keep_a_point, types=[Point])
    nodes.schedule([a], detached=True)
    messages = d.subscribe("job")
    clock.advance("1s")
    nodes.stop(a)
    clock.advance("2s")
    assert (unread(messages), d.client.task("job", "t").owner) == (["a", "d", "d"], "d")


def test_a_task_that_no_node_can_read_waits_whole_for_one_that_can(nodes, clock):
    [a] = nodes.start("a", keep_a_point, types=[Point])
    b, _ = nodes.start("bc", keep_a_point)
    nodes.schedule([a], detached=True)
    clock.advance("1s")
    nodes.stop(a)
    clock.advance("30d")
    [waiting] = b.client.tasks("job", status="unreadable")
    assert "Point" in str(waiting.last_error)
    nodes.start("d", run := Spy(keep_a_point), types=[Point], misfire="skip")
    clock.advance("1s")
    assert (run.calls[0], b.client.tasks("job", status="unreadable")) == (("t", Point(1)), [])


def test_a_client_shows_a_tasks_own_line_in_the_zone_of_its_scheduler(nodes, clock):
    [a] = nodes.start("a", interval=None, cron="@daily", timezone="Asia/Tokyo")
    a.client.schedule("job", "run", cron="0 6 * * *")
    clock.advance()
    shown = a.task("job", "run")
    nodes.stop(a)
    client = nodes.bare("b").client
    client.schedule("job", "never run", cron="0 6 * * *")
    assert "Asia/Tokyo" in shown.schedule
    listed = [(each.schedule, each.next_due) for each in client.tasks("job")]
    assert listed == [(shown.schedule, at(21 * HOUR))] * 2


def test_a_scheduler_that_is_refused_leaves_the_first_of_its_name_as_it_was(nodes, clock):
    [a] = nodes.start("a", interval="1m", types=[Point])
    [messages] = nodes.schedule([a], Point(1))
    clock.advance("1m")
    with pytest.raises(tasc.InvalidSetting):
        start(a, interval="1h")
    clock.advance("1m")
    assert [each.task_id for each in a.history("job", Point(1))] == [Point(1)] * 2
    assert (unread(messages), a.client.task("job", Point(1)).interval) == (["1a", "2a"], 60_000)
