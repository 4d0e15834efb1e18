from datetime import timedelta

import pytest

import tasc
from tests.store.stage import Point, count_and_sign
from tests.tasks.kit import Spy, at, ids, named, play, start, unread

HOUR = 3600
DAILY = {"interval": None, "cron": "0 6 * * *"}


def noting_dues(dues):
    return lambda *args: dues.append(tasc.current().due) or count_and_sign(*args)


def test_a_detached_task_is_resumed_by_any_node_with_its_scheduler(nodes, clock):
    init = Spy("nochange")
    a, b, c = nodes.start("abc", init=init)
    nodes.schedule([a], detached=True)
    clock.advance("1s")
    nodes.stop(a)
    clock.advance("1s")
    assert b.task("job", "t").state == b.metrics("job").runs + c.metrics("job").runs + 1 == 2
    nodes.stop(b, c)
    [d] = nodes.start("d", init=init)
    messages = d.subscribe("job")
    clock.advance("1s")
    assert (unread(messages), len(init.calls), d.task("job", "t").detached) == (["3d"], 1, True)


def test_a_detached_schedule_just_before_a_stop_is_not_lost(nodes, clock):
    init = Spy("nochange")
    [a] = nodes.start("a", init=init)
    for n in range(20):
        a.schedule("job", n, (n,), detached=True)
    a.stop()
    [b] = nodes.start("b", init=init)
    clock.advance("1s")
    assert {info.task_id: info.state for info in b.tasks("job")} == dict.fromkeys(range(20), 1)
    assert sorted(call[:2] for call in init.calls) == [(n, (n,)) for n in range(20)]


def test_a_scheduler_that_starts_again_on_one_node_resumes_its_detached_tasks(nodes, clock):
    [a] = nodes.start("a")
    nodes.schedule([a], detached=True)
    clock.advance("1s")
    a.stop_scheduler("job")
    start(a)
    clock.advance("1s")
    assert a.task("job", "t").state == 2


@pytest.mark.parametrize(
    ("settings", "next_due"),
    [({"interval": "1h"}, HOUR), ({"interval": "2h"}, 2.5 * HOUR), (DAILY, 6 * HOUR)],
)
def test_declaring_a_task_again_keeps_its_state_and_its_due_time_unless_the_schedule_changed(
    nodes, clock, settings, next_due
):
    [a] = nodes.start("a", interval="1h", immediate=True)
    nodes.schedule([a], detached=True)
    clock.advance("30m")
    for name in "bc":
        nodes.stop(a)
        [a] = nodes.start(name, immediate=True, **settings)
        nodes.schedule([a], detached=True)
        assert (a.task("job", "t").state, a.task("job", "t").next_due) == (1, at(next_due))
        clock.advance("1m")


def test_a_task_that_the_config_file_no_longer_lists_is_kept_but_not_run(nodes, clock, tmp_path):
    def start_from_config(*listed):
        (tmp_path / "tasc.toml").write_text(f"""
            runtime = {{ store = "{nodes.url}", namespace = "{nodes.namespace}", lease = "10m" }}
            [schedulers.job]
            function = "os:getpid"
            interval = "1s"
            timeout = "1h"
            tasks = [{", ".join(f'{{ id = "{id}" }}' for id in listed)}]
        """)
        return nodes.adopt(tasc.Runtime.from_config(tmp_path / "tasc.toml", clock=clock))

    def after_a_second(rt):
        clock.advance("1s")
        seen = {info.task_id: (info.status, info.runs > 0) for info in rt.tasks("job")}
        nodes.stop(rt)
        return seen

    first, runs = start_from_config("kept", "dropped"), ("idle", True)
    first.schedule("job", "by hand", detached=True)
    nodes.stop(first)
    others = {"kept": runs, "by hand": runs}
    assert after_a_second(start_from_config("kept")) == others | {"dropped": ("dormant", False)}
    assert after_a_second(start_from_config("kept", "dropped")) == others | {"dropped": runs}


@pytest.mark.parametrize(("away", "message"), [("59s", "2b"), ("61s", "1b")])
def test_state_lingers_for_a_schedule_on_any_node(nodes, clock, away, message):
    a, b = nodes.start("ab", linger="1m", misfire="skip")
    [first] = nodes.schedule([a])
    clock.advance("1s")
    first.close()
    nodes.stop(a)
    assert b.task("job", "t").status == "lingering"
    clock.advance(away)
    [second] = nodes.schedule([b])
    clock.advance("1s")
    assert unread(second) == [message]


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize(("hours", "message"), [(7 * 24 - 1, "2b"), (7 * 24 + 1, "1b")])
def test_the_state_of_a_node_that_stopped_waits_seven_days(
    nodes, clock, hours, message, is_watched
):
    [a] = nodes.start("a", misfire="skip")
    nodes.schedule([a])
    clock.advance("1s")
    nodes.stop(a)
    b = nodes.bare("b")
    if is_watched:
        start(b, count_and_sign, misfire="skip")
        assert b.task("job", "t").status == "dormant"
    clock.advance(timedelta(hours=hours))
    if is_watched:
        assert bool(nodes.records()) == (message == "2b")
    else:
        start(b, count_and_sign, misfire="skip")
    [messages] = nodes.schedule([b])
    clock.advance("1s")
    assert unread(messages) == [message]


def test_the_state_of_a_node_that_died_waits_seven_days_too(nodes, clock):
    a, b = nodes.start("ab", interval="30d")
    nodes.schedule([a])
    with nodes.cut_off(a):
        clock.advance("6d")
        assert b.task("job", "t").status == "dormant"
        clock.advance("1d")
        assert nodes.records() == {}


def test_a_cron_time_that_every_node_missed_runs_once_and_a_new_task_waits(nodes, clock):
    dues = []
    [a] = nodes.start("a", noting_dues(dues), **DAILY)
    nodes.schedule([a], detached=True)
    clock.advance("5h 59m")
    nodes.stop(a)
    clock.advance("4m")
    runtimes = nodes.start("bc", noting_dues(dues), **DAILY)
    nodes.schedule(runtimes, detached=True)
    nodes.schedule(runtimes, "new", detached=True)
    assert dues == [at(6 * HOUR)]
    assert [info.next_due for info in runtimes[1].tasks("job")] == [at(30 * HOUR)] * 2


def test_an_hourly_interval_restarted_five_minutes_early_runs_on_time(nodes, clock):
    run = Spy(count_and_sign, clock)
    [a] = nodes.start("a", run, interval="1h")
    nodes.schedule([a], detached=True)
    clock.advance("55m")
    nodes.stop(a)
    nodes.schedule(nodes.start("b", run, interval="1h"), detached=True)
    clock.advance("10m")
    assert run.times == [HOUR]


@pytest.mark.parametrize("kind", ["progress", "roster"])
@pytest.mark.parametrize("junk", ["{not json", '{"id": {"what": 1}, "epoch": "x"}'])
def test_a_good_record_runs_while_a_corrupt_one_and_a_stranger_are_kept_and_listed(
    nodes, clock, logs, kind, junk
):
    [a] = nodes.start("a")
    start(a, name="retired")
    for scheduler, task_id in ("job", "good"), ("job", "bad"), ("retired", "x"):
        a.schedule(scheduler, task_id, detached=True)
    clock.advance()
    nodes.stop(a)
    nodes.execute(
        f"UPDATE tasc_task SET {kind} = :junk WHERE key = :prefix || :key",
        junk=junk,
        key='"job"\t"bad"',
    )
    before = nodes.records()
    [b] = nodes.start("b")
    clock.advance("1s")
    seen = {info.task_id: (info.status, info.runs) for info in b.tasks("job")}
    assert seen == {"good": ("idle", 1), "bad": ("unreadable", 0)}
    assert "1 stored task" in next(line for line in str(b.tree()).split("\n") if "retired" in line)
    assert [entry["task_id"] for entry in named(logs, "task_unreadable")] == ["bad"]
    after = nodes.records()
    assert after['"job"\t"bad"'] == before['"job"\t"bad"']
    assert after['"retired"\t"x"'][1] == before['"retired"\t"x"'][1]  # Its progress
    b.stop_task("job", "bad")
    clock.advance()
    assert ids(b) == ["good"]


def test_a_node_that_cannot_read_a_task_leaves_it_to_one_that_can(nodes, clock):
    def run(task_id, state):
        return ("continue", tasc.current().node, Point(1))

    (a, c), [b] = nodes.start("ac", run, types=[Point]), nodes.start("b", run)
    _, unable, able = nodes.schedule([a, b, c])
    clock.advance("1s")
    nodes.stop(a)
    clock.advance("1s")
    with pytest.raises(tasc.TaskEvicted, match="add that class to the scheduler's types"):
        unable.get(0)
    assert (unread(able), b.task("job", "t").status) == (["a", "c"], "unreadable")


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (("continue", 1, object()), "the state cannot be stored.*type object"),
        (("continue", bytes(2**20 + 1), 5), "the message cannot be stored.*1,048,577 bytes"),
    ],
    ids=["type", "size"],
)
def test_a_result_that_cannot_be_stored_fails_that_one_run(nodes, clock, result, words):
    [a] = nodes.start("a", play(count_and_sign, result, then=count_and_sign))
    [messages] = nodes.schedule([a])
    clock.advance("3s")
    assert unread(messages) == ["1a", "2a"]
    with pytest.raises(tasc.TascError, match=words):
        raise a.task("job", "t").last_error
