"""A node that is found dead while it still runs, and a store that is changed under its nodes."""

import pytest

import tasc
from tasc import Emitted, Lagged, Stopped
from tasc.cluster.follower import Follower
from tasc.cluster.tables import TaskTables
from tests.store.stage import link_of
from tests.tasks.kit import Spy, last_words, named, play, slow, unread
from tests.waiting import PATIENCE

OURS = {
    "tasc_task": "substr(key, 1, length(:prefix)) = :prefix",
    "tasc_event": "writer IN (SELECT id FROM tasc_session WHERE namespace = :namespace)",
    "tasc_session": "namespace = :namespace",
}


def trim_the_events(nodes):
    nodes.execute(f"DELETE FROM tasc_event WHERE {OURS['tasc_event']}")


def emitted(*numbers, task_id="t", node="a"):
    return [Emitted("job", task_id, n, f"{n}{node}") for n in numbers]


def test_a_deposed_owner_commits_nothing_and_its_subscribers_catch_up(nodes, clock):
    a, b = nodes.start("ab")
    subscriptions = nodes.schedule([a, b])
    clock.advance("1s")
    with nodes.cut_off(a):
        clock.advance("2s")
        assert a.metrics("job").runs == 2
    assert a.task("job", "t").nodes == ("b", "a")
    nodes.stop(b)
    clock.advance("1s")
    assert unread(subscriptions[0]) == ["1a", "2b", "3b", "4a"]
    assert last_words(subscriptions[1]) == ["1a", "2b", "3b"]


def test_an_owner_that_is_its_own_successor_repeats_the_run_that_was_refused(nodes, clock):
    [a] = nodes.start("a")
    [events] = nodes.schedule([a], events=True)
    with nodes.cut_off(a):
        clock.advance("1s")
    clock.advance("1s")
    assert unread(events) == emitted(1, 2)


def test_a_commit_whose_answer_was_lost_is_delivered_once(nodes, clock, monkeypatch):
    [a] = nodes.start("a", run := Spy(lambda _, n: ("continue", n, (n or 0) + 1)))
    [messages] = nodes.schedule([a])
    session, commit = link_of(a).session, TaskTables.commit

    def commit_and_hang_up(*args):
        monkeypatch.undo()
        assert commit(*args) is not None
        raise ConnectionResetError

    monkeypatch.setattr(TaskTables, "commit", commit_and_hang_up)
    clock.advance("1s")
    nodes.await_new_session(a, session)
    clock.advance("1s")
    assert (unread(messages), len(run.calls)) == ([None, 1], 2)


def test_a_stop_from_another_node_beats_the_commit_of_a_run(nodes, clock):
    a, b = nodes.start("ab")
    [old] = nodes.schedule([a])
    with nodes.deaf(a):
        clock.advance("1s")
        b.stop_task("job", "t")
        [new] = nodes.schedule([b])
    nodes.settle()
    clock.advance("1s")
    assert (last_words(old), unread(new)) == ([], ["1b"])


def test_a_join_that_meets_the_leaving_of_the_last_subscriber_is_not_lost(nodes, clock):
    a, b = nodes.start("ab")
    [old] = nodes.schedule([a])
    clock.advance("1s")
    with nodes.deaf(a):
        old.close()
        [new] = nodes.schedule([b])
    nodes.settle()
    clock.advance("1s")
    assert unread(new) == ["2b"]


def test_a_schedule_that_is_called_off_does_not_keep_a_detached_task_from_resuming(
    nodes, clock, monkeypatch
):
    a, b = nodes.start("ab")
    nodes.schedule([a], detached=True)
    listener = b.subscribe("job")
    with nodes.deaf(b):
        nodes.stop(a)
        short_lived = b.schedule("job", "t")

        def close_once_it_has_looked(*args):
            monkeypatch.undo()
            short_lived.close()
            return commit(*args)

        commit = TaskTables.commit
        monkeypatch.setattr(TaskTables, "commit", close_once_it_has_looked)
    nodes.settle()
    clock.advance("1s")
    assert unread(listener) == ["1b"]


def test_a_task_that_was_forgotten_while_its_subscriber_was_away_starts_afresh(nodes, clock):
    a, b = nodes.start("ab")
    first, second = nodes.schedule([a, b])
    clock.advance("1s")
    with nodes.cut_off(b):
        first.close()
        clock.advance()
    clock.advance("1s")
    assert unread(second) == ["1a", "1b"]


def test_a_first_schedule_outlasts_the_loss_of_its_session_before_init(nodes, clock):
    a, _ = nodes.start("ab", init=play(slow(5, lambda *_: "nochange"), "nochange"))
    [messages] = nodes.schedule([a])
    session = link_of(a).session
    link_of(a).reconnect("a test")
    nodes.await_new_session(a, session)
    clock.advance("1s")
    assert unread(messages) == ["1a"]


def test_subscribers_and_listeners_are_told_of_messages_that_were_trimmed_away(nodes, clock):
    a, b = nodes.start("ab")
    _, events = nodes.schedule([a, b], events=True)
    newcomers = b.subscribe("job", "new", events=True)
    clock.advance("1s")
    with nodes.cut_off(b):
        nodes.schedule([a], "new")
        clock.advance("3s")
        trim_the_events(nodes)
    clock.advance("1s")
    assert unread(events) == [*emitted(1), Lagged(3), *emitted(5)]
    assert unread(newcomers) == [Lagged(1), *emitted(4, task_id="new")]


def test_a_listener_is_told_of_a_gap_while_a_schedule_of_its_task_is_on_the_way(nodes, clock):
    a, b = nodes.start("ab")
    nodes.schedule([a], detached=True)
    events = b.subscribe("job", "t", events=True)
    with nodes.cut_off(b):
        b.schedule("job", "t", detached=True)
        clock.advance("2s")
        trim_the_events(nodes)
    clock.advance("1s")
    assert unread(events) == [Lagged(1), *emitted(3)]


@pytest.mark.parametrize("page", [1, 100])
def test_a_gap_is_told_before_the_later_messages_of_another_node(nodes, clock, monkeypatch, page):
    for module in "tables", "connection":
        monkeypatch.setattr(f"tasc.cluster.{module}.MAX_TURNS_READ", page)
    a, b, c = nodes.start("abc")
    first, _, events = nodes.schedule([a, b, c], events=True)
    clock.advance("1s")
    with nodes.cut_off(c):
        clock.advance("1s")
        first.close()
        clock.advance("1s")
        nodes.execute("DELETE FROM tasc_event WHERE writer = :peer", peer=link_of(a).session)
    clock.advance("1s")
    assert unread(events) == [*emitted(1), Lagged(2), *emitted(4, node="b")]


def test_a_trigger_whose_answer_was_lost_before_a_gap_runs_once(nodes, clock, monkeypatch):
    a, b = nodes.start("ab", interval="1h")
    [messages] = nodes.schedule([a])
    session, commit = link_of(b).session, TaskTables.commit

    def commit_and_miss_the_run(*args):
        monkeypatch.undo()
        commit(*args)
        assert messages.get(PATIENCE) == "1a"
        nodes.execute("DELETE FROM tasc_event WHERE writer = :peer", peer=link_of(a).session)
        raise ConnectionResetError

    monkeypatch.setattr(TaskTables, "commit", commit_and_miss_the_run)
    b.trigger("job", "t")
    nodes.await_new_session(b, session)
    assert a.task("job", "t").state == 1


def test_a_stop_that_was_trimmed_away_still_ends_the_task(nodes, clock):
    a, b = nodes.start("ab")
    _, events = nodes.schedule([a, b], events=True)
    with nodes.cut_off(b):
        a.stop_task("job", "t")
        nodes.schedule([a], "other")
        trim_the_events(nodes)
    assert last_words(events) == [Lagged(1), Stopped("job", "t")]


def test_after_a_restore_tasks_go_on_from_the_backup_and_subscribers_are_told(nodes, clock, logs):
    [a] = nodes.start("a")
    [events] = nodes.schedule([a], events=True)
    clock.advance("1s")
    backup = {table: nodes.execute(f"SELECT * FROM {table} WHERE {OURS[table]}") for table in OURS}
    [newer] = nodes.schedule([a], "newer")
    clock.advance("2s")
    session = link_of(a).session
    as_it_was = "" if nodes.url.startswith("sqlite") else "OVERRIDING SYSTEM VALUE"
    with nodes.deaf(a):
        for table, saved in backup.items():
            nodes.execute(f"DELETE FROM {table} WHERE {OURS[table]}")
            for row in saved:
                values = {f"v{n}": value for n, value in enumerate(row)}
                given = f"{as_it_was} VALUES (:{', :'.join(values)})"
                nodes.execute(f"INSERT INTO {table} {given}", **values)
    nodes.await_new_session(a, session)
    clock.advance("1s")
    assert unread(events) == [*emitted(1, 2, 3), Lagged(1), *emitted(2, 3)]
    assert [newer.get(0), newer.get(0)] == ["1a", "2a"]
    with pytest.raises(tasc.BacklogFull):
        newer.get(0)
    assert (unread(newer), newer.dropped) == (["1a"], 1)
    assert [entry["cause"] for entry in named(logs, "store_log_gap")] == ["restored"]


@pytest.mark.parametrize("is_joined", [True, False])
def test_a_row_deleted_by_hand_holds_up_no_other_task_and_starts_afresh(nodes, clock, is_joined):
    [a] = nodes.start("a")
    [messages], [other] = nodes.schedule([a]), nodes.schedule([a], "other")
    nodes.execute("DELETE FROM tasc_task WHERE key = :prefix || :key", key='"job"\t"t"')
    if is_joined:
        [messages] = nodes.schedule([a])
    clock.advance("3s")
    assert unread(other) == ["1a", "2a", "3a"]
    # Else the node learns of it only when the first run is refused.
    assert unread(messages) == ["1a", "2a", "3a"][: 2 + is_joined]


def test_an_error_halfway_through_a_turn_is_logged_and_healed(nodes, clock, logs, monkeypatch):
    [a] = nodes.start("a")
    session = link_of(a).session

    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError

    with nodes.deaf(a):
        subscriptions = [a.schedule("job", n) for n in range(3)]
        monkeypatch.setattr(Follower, "on_row", fail_once)
    nodes.await_new_session(a, session)
    clock.advance("1s")
    assert [unread(each) for each in subscriptions] == [["1a"]] * 3
    assert "MemoryError" in named(logs, "store_failed")[0]["error"]


def test_a_stop_while_the_store_is_out_of_reach_says_what_was_not_written(nodes, logs):
    [a] = nodes.start("a")
    with nodes.deaf(a):
        a.schedule("job", "t", detached=True)
        a.stop(0)
    assert [entry["count"] for entry in named(logs, "store_writes_abandoned")] == [1]
