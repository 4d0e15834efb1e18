import pytest

import supervisors
import tasc
from tasc import Emitted, Stopped, TaskFailed
from tasc.admin import actions, queries
from tests.store.stage import count_and_sign, link_of
from tests.tasks.kit import Spy, at, fail, ids, last_words, play, slow, start, unread


def test_only_the_first_node_runs_a_task_and_every_node_gets_its_messages(nodes, clock):
    a, b, c = nodes.start("abc")
    subscriptions = nodes.schedule([b, c, a])
    clock.advance("2s")
    assert [unread(each) for each in subscriptions] == [["1b", "2b"]] * 3
    infos = [rt.task("job", "t") for rt in (a, b, c)]
    assert [info.status for info in infos] == ["standby", "idle", "standby"]
    seen = {(info.owner, info.nodes, info.state, info.next_due) for info in infos}
    assert seen == {("b", ("b", "c", "a"), 2, at(3))}


def test_nodes_that_schedule_at_once_agree_on_one_owner_for_each_task(nodes, clock):
    init, run = Spy("nochange"), Spy(count_and_sign)
    runtimes = nodes.start("abc", run, init=init)
    subscriptions = [[rt.schedule("job", n) for rt in runtimes] for n in range(30)]
    clock.advance("1s")
    assert (len(init.calls), len(run.calls)) == (90, 30)
    for n, three in enumerate(subscriptions):
        [order] = {rt.task("job", n).nodes for rt in runtimes}
        assert sorted(order) == ["a", "b", "c"]
        assert [unread(each) for each in three] == [[f"1{order[0]}"]] * 3


@pytest.mark.parametrize("way", ["stop", "stop_scheduler", "unsubscribe"])
def test_the_next_node_goes_on_from_the_same_state_and_due_time_without_init(nodes, clock, way):
    init = Spy("nochange")
    a, b, c = nodes.start("abc", init=init, interval="10s")
    first, *others = nodes.schedule([a, b, c])
    clock.advance("15s")
    {"stop": a.stop, "stop_scheduler": lambda: a.stop_scheduler("job")}.get(way, first.close)()
    clock.advance("4s")
    assert (c.task("job", "t").nodes, b.task("job", "t").next_due) == (("b", "c"), at(20))
    clock.advance("1s")
    assert [unread(each) for each in others] == [["1a", "2b"]] * 2
    assert len(init.calls) == 3


def test_a_node_that_returns_joins_at_the_back(nodes):
    a, b = nodes.start("ab")
    first, _ = nodes.schedule([a, b])
    first.close()
    nodes.schedule([a])
    assert a.task("job", "t").nodes == ("b", "a")


def test_the_owner_calls_init_for_a_join_on_another_node_between_its_runs(nodes, clock):
    calls = []

    def init(task_id, args, state, interval):
        calls.append((tasc.current().node, args, state, interval, clock.monotonic()))
        return ("ok", (state or 0) + args[0])

    a, b = nodes.start("ab", slow(5, count_and_sign), init=init)
    [early] = nodes.schedule([a], args=(10,))
    clock.advance("2s")
    [late] = nodes.schedule([b], args=(100,))
    with pytest.raises(TimeoutError):
        late.ready(0)
    clock.advance("10s")
    assert calls == [("a", (10,), None, 1000, 0), ("a", (100,), 11, 1000, 6)]
    assert (unread(early), unread(late)) == (["11a", "112a"], ["112a"])


def test_a_join_that_the_owner_never_answered_is_answered_by_the_next(nodes, clock):
    init = Spy(lambda *_: ("ok", tasc.current().node))
    a, b = nodes.start("ab", slow(100), init=init)
    nodes.schedule([a])
    clock.advance("2s")
    [late] = nodes.schedule([b])
    nodes.stop(a)
    assert late.ready(0)
    assert (len(init.calls), b.task("job", "t").state) == (2, "b")


def test_a_failed_init_fails_that_one_schedule_on_its_own_node(nodes, clock):
    a, b = nodes.start("ab", init=play("nochange", fail))
    good, bad = nodes.schedule([a, b])
    with pytest.raises(tasc.InitFailed) as failure:
        bad.ready(0)
    cause = failure.value.__cause__
    assert (type(cause), cause.type_name, cause.text) == (tasc.RemoteError, "ValueError", "boom")
    assert "in fail" in cause.traceback
    clock.advance("1s")
    assert (unread(good), b.task("job", "t").nodes) == (["1a"], ("a",))


def test_a_node_with_no_part_in_a_task_can_look_listen_and_replay(nodes, clock):
    [a] = nodes.start("a")
    [held] = nodes.schedule([a])
    clock.advance("2s")
    [b] = nodes.start("b")
    plain, replayed = b.subscribe("job", "t"), b.subscribe("job", replay=True, events=True)
    clock.advance("1s")
    [info] = b.tasks("job")
    assert (info.status, info.state, info.nodes) == ("remote", 3, ("a",))
    held.close()
    clock.advance()
    assert last_words(plain) == ["3a"]
    emitted = [Emitted("job", "t", n, f"{n}a") for n in (2, 3)]
    assert unread(replayed) == [*emitted, Stopped("job", "t")]
    assert (ids(b), nodes.records()) == ([], {})


def test_a_late_joiner_on_another_node_can_have_the_last_message_first(nodes, clock):
    a, b = nodes.start("ab")
    nodes.schedule([a])
    clock.advance("2s")
    [late] = nodes.schedule([b], replay=True)
    clock.advance("1s")
    assert unread(late) == ["2a", "3a"]


@pytest.mark.parametrize("giver", ["owner", "standby", "bystander"])
def test_pause_trigger_resume_and_stop_hold_for_every_node(nodes, clock, giver):
    dues = []
    run = Spy(lambda *args: dues.append(tasc.current().due) or count_and_sign(*args))
    runtimes = nodes.start("abc", run)
    subscriptions = nodes.schedule(runtimes[:2])
    rt = runtimes[["owner", "standby", "bystander"].index(giver)]
    rt.pause("job", "t")
    clock.advance("5s")
    assert [each.task("job", "t").status for each in runtimes] == ["paused"] * 3
    rt.trigger("job", "t", due=at(-60))
    clock.advance("5s")
    assert dues == [at(-60)]
    rt.resume("job", "t")
    clock.advance()
    rt.stop_task("job", "t")
    clock.advance("5s")
    assert [last_words(each) for each in subscriptions] == [["1a", "2a"]] * 2
    assert ([ids(each) for each in runtimes], nodes.records()) == ([[]] * 3, {})


def test_a_pause_outlasts_its_owner(nodes, clock):
    a, b = nodes.start("ab")
    _, messages = nodes.schedule([a, b])
    a.pause("job", "t")
    nodes.stop(a)
    clock.advance("5s")
    assert (unread(messages), b.task("job", "t").owner) == ([], "b")
    b.resume("job", "t")
    clock.advance()
    assert unread(messages) == ["1b"]


def test_a_run_that_stops_the_task_has_its_last_message_heard_everywhere(nodes, clock):
    a, b, c = nodes.start("abc", play(("stop", "bye")))
    subscriptions = [*nodes.schedule([a, b]), c.subscribe("job", "t")]
    clock.advance("1s")
    assert [last_words(each) for each in subscriptions] == [["bye"]] * 3
    again = nodes.schedule([b, a])
    clock.advance("1s")
    assert [unread(each) for each in again] == [[1]] * 2


def test_crashes_and_eviction_are_told_on_every_node_until_it_is_scheduled_anew(nodes, clock):
    a, b, c = nodes.start("abc", play(fail, fail), evict_after=2)
    here, there = nodes.schedule([a, b], events=True)
    clock.advance("3s")
    for subscription, kind in (here, ValueError), (there, tasc.RemoteError):
        events = last_words(subscription, tasc.TaskEvicted)
        assert [(type(e), type(e.reason), e.evicted) for e in events] == [
            (TaskFailed, kind, False),
            (TaskFailed, kind, True),
        ]
    for rt in a, b, c:
        assert rt.task("job", "t").status == "evicted"
        assert "ValueError: boom" in rt.task("job", "t").traceback
    assert nodes.records() == {}
    nodes.schedule([b])[0].close()
    clock.advance()
    assert [ids(rt) for rt in (a, b, c)] == [[]] * 3


def test_a_run_that_shutdown_cancelled_is_repeated_with_the_same_key_and_due_time(nodes, clock):
    tries = []

    def run(task_id, state):
        tries.append((tasc.current().key, tasc.current().due))
        tasc.current().wait(5)
        return count_and_sign(task_id, state)

    a, b = nodes.start("ab", run)
    _, messages = nodes.schedule([a, b])
    clock.advance("2s")
    nodes.stop(a)
    clock.advance("6s")
    assert unread(messages) == ["1b"]
    assert tries[0] == tries[1]
    assert tries[2][0] != tries[0][0]


def test_a_cancelled_run_is_repeated_under_its_key_and_a_later_due_time_has_another(nodes, clock):
    keys = []
    run = Spy(lambda *args: keys.append(tasc.current().key) or slow(5)(*args))
    [a] = nodes.start("a", run, interval=None, cron="@hourly")
    nodes.schedule([a], detached=True)
    clock.advance("1h")
    nodes.stop(a)
    clock.advance("1h")
    nodes.start("b", run, interval=None, cron="@hourly")
    clock.advance("1h 1m")
    assert keys[0] == keys[1] != keys[2]


def test_the_tries_of_a_run_go_on_after_a_handover(nodes, clock):
    tries = []

    def run(*_):
        tries.append((tasc.current().node, tasc.current().attempt, tasc.current().key))
        fail()

    a, b = nodes.start("ab", run, interval="1h", retries=1, backoff="10s")
    nodes.schedule([a, b])
    clock.advance("1h")
    nodes.stop(a)
    clock.advance("1m")
    assert tries == [("a", 1, tries[0][2]), ("b", 2, tries[0][2])]


def test_an_unshared_scheduler_runs_on_each_node_and_stores_nothing(nodes, clock):
    def run(task_id, state):
        return ("continue", tasc.current().node, object())

    subscriptions = nodes.schedule(nodes.start("ab", run, shared=False))
    clock.advance("1s")
    assert ([unread(each) for each in subscriptions], nodes.records()) == ([["a"], ["b"]], {})


def test_killing_the_store_node_hands_the_tasks_over_and_loses_no_message(nodes, clock):
    a, b = nodes.start("ab")
    subscriptions = nodes.schedule([a, b])
    clock.advance("1s")
    session = link_of(a).session
    assert actions.kill(a._engine, "store")
    clock.advance("1s")
    nodes.await_new_session(a, session)
    clock.advance("1s")
    assert a.task("job", "t").nodes == ("b", "a")
    first, second = map(unread, subscriptions)
    assert first == second
    assert (first[0], first[2:]) == ("1a", ["3b"])


def test_killing_a_scheduler_keeps_its_tasks_where_they_are(nodes, clock):
    a, b = nodes.start("ab")
    subscriptions = nodes.schedule([a, b])
    clock.advance("1s")
    for rt in a, b:
        supervisors.kill(rt._engine.scheduler("job").supervisor.actor_ref)
    clock.advance("2s")
    assert [unread(each) for each in subscriptions] == [["1a", "2a", "3a"]] * 2


def test_nodes_lists_who_is_up_and_what_each_holds(nodes):
    a, b, c = nodes.start("abc")
    nodes.schedule([a, b], "x")
    nodes.schedule([a], "y")
    nodes.stop(c)
    rows = queries.nodes(b._engine, "")["nodes"]
    assert [row.pop("can_run") for row in rows] == [{"schedulers": ["job"], "pools": {}}] * 2
    assert rows == [
        {"name": "a", "owns": 2, "stands_by": 0, "is_this": False, "schedulers": {"job": 2}},
        {"name": "b", "owns": 0, "stands_by": 1, "is_this": True, "schedulers": {}},
    ]


def test_a_listener_misses_nothing_after_its_replay_on_a_scheduler_that_has_just_started(
    nodes, clock
):
    [a], b = nodes.start("a"), nodes.bare("b")
    nodes.schedule([a])
    clock.advance("1s")
    with nodes.deaf(b):
        start(b)
        messages = b.subscribe("job", replay=True)
        clock.advance("2s")
    nodes.settle()
    assert unread(messages) == ["1a", "2a", "3a"]
