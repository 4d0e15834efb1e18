"""A node that has room for two tasks. Those that are due last are unloaded."""

from datetime import timedelta

import pytest

import tasc
from tasc.cluster import loading
from tasc.tasks.joins import TaskTable
from tasc.tasks.task_actor import TaskSupervisor
from tests.cluster.test_deploys import DAILY, HOUR, noting
from tests.store.stage import count_and_sign, link_of
from tests.tasks.kit import Spy, at, fail, named, play, slow, unread
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def _room_for_two(monkeypatch):
    monkeypatch.setattr(loading, "MAX_LOADED", 2)


def loaded(rt):
    return {id for id in rt._engine.scheduler("job").table.live if not isinstance(id, bytes)}


def crowd(nodes, rt):
    """Fill its room with tasks that have subscribers, and that do not run."""
    return [nodes.schedule([rt], n.encode(), interval="999d") for n in "ab"]


def unloaded(nodes, run=count_and_sign, **settings):
    """A node, whose detached task `t` is in the store alone."""
    [rt] = nodes.start("a", run, **{"interval": "1h", **settings})
    nodes.callback(crowd(nodes, rt).clear)
    nodes.schedule([rt], detached=True)
    assert loaded(rt) == set()
    return rt


def test_tasks_beyond_the_limit_run_on_time_with_their_state(nodes, clock):
    [a] = nodes.start("a", run := Spy(count_and_sign, clock), interval="1h")
    for n in range(5):
        nodes.schedule([a], n, detached=True)
        clock.advance("1m")
    assert len(loaded(a)) == 2
    assert sorted(each.status for each in a.tasks("job")) == ["idle"] * 2 + ["remote"] * 3
    clock.advance("2h")
    assert run.calls == [(n, state) for state in (None, 1) for n in range(5)]
    assert run.times == [hour * HOUR + 60 * n for hour in (1, 2) for n in range(5)]
    assert len(loaded(a)) == 2


def test_unloading_calls_terminate_and_loading_calls_setup_but_not_init(nodes, clock, logs):
    init, setup, terminate = Spy("nochange"), Spy(), Spy()
    a = unloaded(nodes, init=init, setup=setup, terminate=terminate)
    events = a.subscribe("job", "t", events=True)
    setup.calls.clear()
    clock.advance("2h")
    assert setup.calls == [("t",)] * 2
    assert terminate.calls[-2:] == [("t", 1, "normal"), ("t", 2, "normal")]
    assert [call[0] for call in init.calls].count("t") == 1
    assert unread(events) == [tasc.Emitted("job", "t", n, f"{n}a") for n in (1, 2)]
    assert named(logs, "task_taken_over") == []


def test_a_task_that_is_due_often_stays_loaded(nodes, clock):
    [a] = nodes.start("a", terminate=(terminate := Spy()), interval="5s")
    for n in range(4):
        a.schedule("job", n, detached=True)
    clock.advance("20s")
    assert ([each.runs for each in a.tasks("job")], terminate.calls) == ([4] * 4, [])


def test_a_subscriber_on_another_node_keeps_a_task_loaded_until_it_leaves(nodes, clock):
    a = unloaded(nodes)
    [b] = nodes.start("b", interval="1h")
    _others = crowd(nodes, b)
    [messages] = nodes.schedule([b])
    clock.advance("2h")
    assert (unread(messages), loaded(b), a.task("job", "t").owner) == (["1b", "2b"], {"t"}, "b")
    messages.close()
    clock.advance("1h")
    assert (loaded(a), loaded(b), a.task("job", "t").state) == (set(), set(), 3)


@pytest.mark.parametrize("through", ["runtime", "client"])
def test_an_unloaded_task_can_be_steered(nodes, clock, through):
    a = unloaded(nodes, run := noting(clock))
    steering = a if through == "runtime" else a.client
    steering.pause("job", "t")
    clock.advance("90m")
    assert (run.calls, a.task("job", "t").status) == ([], "paused")
    steering.trigger("job", "t")
    clock.advance()
    assert (run.calls, loaded(a)) == ([(1.5, 1.5, 1)], set())
    steering.reschedule("job", "t", cron="0 4 * * *")
    steering.resume("job", "t")
    clock.advance("3h")
    assert (run.calls[-1], loaded(a)) == ((4, 4, 1), set())
    listener = a.subscribe("job", "t", events=True)
    steering.stop_task("job", "t")
    clock.advance("2d")
    assert (run.calls[-1], listener.get(0)) == ((4, 4, 1), tasc.Stopped("job", "t"))
    with pytest.raises(tasc.UnknownTask):
        steering.pause("job", "t")


@pytest.mark.parametrize("commands", [["trigger"], ["pause", "resume"], ["pause", "trigger"]])
@pytest.mark.parametrize("comes", ["before", "after"])
def test_a_command_that_meets_the_unloading_is_not_lost(nodes, clock, monkeypatch, commands, comes):
    [a] = nodes.start("a", run := noting(clock), interval="1h")
    nodes.schedule([a], detached=True)
    unload = loading.Loader._unload_some

    def unload_and_steer(*args):
        monkeypatch.setattr(loading.Loader, "_unload_some", unload)
        monkeypatch.setattr(loading, "MAX_LOADED", 0)
        if comes == "after":
            unload(*args)
        for command in commands:
            getattr(a, command)("job", "t")
        unload(*args)

    monkeypatch.setattr(loading.Loader, "_unload_some", unload_and_steer)
    nodes.settle()
    clock.advance("90m")
    expected = {"trigger": [0, 1], "pause resume": [1], "pause trigger": [0]}[" ".join(commands)]
    assert ([due for due, *_ in run.calls], loaded(a)) == (expected, set())


def test_a_task_is_not_unloaded_during_its_run(nodes, clock):
    a = unloaded(nodes, slow(600))
    clock.advance("65m")
    assert a.task("job", "t").status == "running"
    clock.advance("5m")
    assert (a.task("job", "t").state, loaded(a)) == (1, set())


def test_a_crash_streak_outlasts_unloading_and_a_return_ends_it(nodes, clock):
    run = Spy(play(fail, fail, count_and_sign, then=fail))
    a = unloaded(nodes, run, evict_after=3)
    clock.advance("5h")
    assert (a.task("job", "t").status, loaded(a)) == ("remote", set())
    clock.advance("5h")
    assert (len(run.calls), a.task("job", "t").status) == (6, "evicted")


def unload_before_the_supervisor_decides(monkeypatch, clock):
    on_child_exit = TaskSupervisor.on_child_exit

    def unload_first(supervisor, exit):
        task = exit.child.id
        backend = task.scheduler.backend
        claim = backend.claims[task]
        eventually(lambda: not claim.unconfirmed)  # The store is quicker than the supervisor.
        backend._follower.loader._unload(claim, clock.time())
        on_child_exit(supervisor, exit)

    monkeypatch.setattr(TaskSupervisor, "on_child_exit", unload_first)


def test_a_crash_that_meets_the_unloading_still_counts(nodes, clock, monkeypatch):
    a = unloaded(nodes, fail, evict_after=1)
    unload_before_the_supervisor_decides(monkeypatch, clock)
    a.trigger("job", "t")
    clock.advance()
    assert a.task("job", "t").status == "evicted"
    assert [run.outcome for run in a.history("job", "t")] == ["crashed"]


def test_a_kill_that_meets_the_unloading_still_counts(nodes, clock, monkeypatch):
    [a] = nodes.start("a", count_and_sign, interval="1h", evict_after=1)
    nodes.schedule([a], detached=True)
    unload_before_the_supervisor_decides(monkeypatch, clock)
    a._engine.scheduler("job").table.live["t"].actor.cell.kill()
    clock.advance()
    assert a.task("job", "t").status == "evicted"


def test_a_backoff_outlasts_unloading_and_goes_on_doubling(nodes, clock):
    unloaded(nodes, run := Spy(fail, clock), interval="1m", backoff="10m")
    clock.advance("75m")
    assert [time / 60 for time in run.times] == [1, 11, 31, 71]


def test_a_retry_outlasts_unloading(nodes, clock):
    unloaded(nodes, run := noting(clock, play(fail, fail)), retries=2, backoff="6m")
    clock.advance("119m")
    assert run.calls == [(1, 1, 1), (1, 1.1, 2), (1, 1.2, 3)]


def test_a_task_that_waits_to_be_loaded_is_late_and_is_not_skipped(nodes, clock, monkeypatch):
    monkeypatch.setattr(loading, "MAX_FRESH", 1)
    monkeypatch.setattr(loading, "MAX_LOADED", 0)
    [a] = nodes.start("a", run := noting(clock, slow(1800)), misfire="skip", **DAILY)
    for n in range(4):
        a.schedule("job", n, detached=True)
    clock.advance("9h")
    assert run.calls == [(6, 6, 1), (6, 6.5, 1), (6, 7, 1), (6, 7.5, 1)]


def test_a_time_that_passed_while_no_node_was_up_is_still_skipped(nodes, clock):
    nodes.stop(unloaded(nodes, run := noting(clock), misfire="skip", **DAILY))
    clock.advance("7h")
    nodes.start("b", run, misfire="skip", **DAILY)
    clock.advance("1d")
    assert run.calls == [(30, 30, 1)]


@pytest.mark.parametrize("is_rolling", [False, True])
def test_unloaded_tasks_follow_a_changed_schedule_of_their_scheduler(nodes, clock, is_rolling):
    a = unloaded(nodes, run := noting(clock), **DAILY)
    if not is_rolling:
        nodes.stop(a)
    nodes.start("b", run, interval=None, cron="0 2 * * *")
    nodes.stop(a)
    clock.advance("7h")
    assert run.calls == [(2, 2, 1)]


@pytest.mark.parametrize("settings", [{"cron": "0 * * * *", "interval": None}, {}])
def test_a_task_that_a_wrong_clock_unloaded_goes_on_once_that_is_corrected(nodes, clock, settings):
    a = unloaded(nodes, run := Spy(count_and_sign), **settings)
    clock.jump_wall(timedelta(days=365))
    clock.advance("61m")
    assert loaded(a) == set()
    clock.jump_wall(timedelta(days=-365))
    run.calls.clear()
    clock.advance("3h")
    assert len(run.calls) == 3


def test_the_next_oldest_node_loads_when_the_oldest_dies(nodes, clock):
    a = unloaded(nodes)
    _, c = nodes.start("bc", interval="1h")
    messages = c.subscribe("job", "t")
    clock.advance("1h")
    with nodes.cut_off(a):
        clock.advance("1h")
    assert unread(messages) == ["1a", "2b"]


def test_an_unloaded_task_ends_at_its_end(nodes, clock):
    a = unloaded(nodes, **DAILY)
    a.reschedule("job", "t", end=at(8 * HOUR))
    events = a.subscribe("job", "t", events=True)
    clock.advance("9h")
    assert a.client.task("job", "t").status == "expired"
    assert [type(events.get(0)) for _ in range(2)] == [tasc.Emitted, tasc.Stopped]


def test_a_replay_that_is_ahead_of_the_events_repeats_nothing(nodes, clock):
    a, b = nodes.start("ab")
    nodes.schedule([a], detached=True)
    early = b.subscribe("job", "t")
    with nodes.deaf(b):
        clock.advance("2s")
        late = b.subscribe("job", "t", replay=True)
    clock.advance("1s")
    nodes.settle()
    assert (unread(early), unread(late)) == (["1a", "2a", "3a"], ["2a", "3a"])


def test_a_listener_that_comes_during_a_look_misses_nothing(nodes, clock, monkeypatch):
    a, b = nodes.start("ab")
    nodes.schedule([a], detached=True)
    link, listeners = link_of(b), []

    def decide_and_be_overtaken():
        monkeypatch.undo()
        answer = link._wants_messages()
        listeners.append(b.subscribe("job", "t"))
        return answer

    with nodes.deaf(b):
        clock.advance("1s")  # It stands for a commit between the deciding and the reading.
        monkeypatch.setattr(link, "_wants_messages", decide_and_be_overtaken)
    nodes.settle()
    assert unread(listeners[0]) == ["1a"]


def unload_once_found(a, nodes, monkeypatch):
    """The next task to be looked up is unloaded before its finder can use it."""
    find = TaskTable.find

    def find_and_unload(table, task_id):
        task = find(table, task_id)
        monkeypatch.setattr(TaskTable, "find", find)
        monkeypatch.setattr(loading, "MAX_LOADED", 0)
        nodes.settle()
        assert loaded(a) == set()
        return task

    monkeypatch.setattr(TaskTable, "find", find_and_unload)


@pytest.mark.parametrize(
    ("command", "changes", "runs"),
    [
        ("stop_task", {}, 0),
        ("pause", {}, 0),
        ("resume", {}, 1),
        ("trigger", {}, 2),
        ("reschedule", {"interval": "25m"}, 3),
    ],
)
def test_a_command_reaches_a_task_that_was_unloaded_once_found(
    nodes, clock, monkeypatch, command, changes, runs
):
    [a] = nodes.start("a", run := noting(clock), interval="1h")
    nodes.schedule([a], detached=True)
    unload_once_found(a, nodes, monkeypatch)
    getattr(a, command)("job", "t", **changes)
    clock.advance("90m")
    assert len(run.calls) == runs


def test_a_task_that_was_unloaded_once_found_is_not_shown_as_stopped(nodes, monkeypatch):
    [a] = nodes.start("a", interval="1h")
    nodes.schedule([a], detached=True)
    unload_once_found(a, nodes, monkeypatch)
    assert a.task("job", "t").status == "remote"
