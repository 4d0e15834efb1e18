"""A node that is found dead while it still runs, and a store that is changed under its nodes."""

import pytest

import tasc
from tasc import Emitted, Lagged, Stopped
from tasc.cluster.follower import Follower
from tasc.store import task_log as base
from tests.store.stage import link_of
from tests.tasks.kit import Spy, last_words, named, play, slow, unread

TABLES = ("tasc_record", "tasc_log", "tasc_session")


def trim_the_log(nodes):
    nodes.execute(
        "DELETE FROM tasc_log WHERE namespace = :namespace"
        " AND rev < (SELECT max(rev) FROM tasc_log WHERE namespace = :namespace)"
    )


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
    session, commit = link_of(a).session, base.Store.commit

    def commit_and_hang_up(*args):
        monkeypatch.undo()
        assert commit(*args)
        raise ConnectionResetError

    monkeypatch.setattr(base.Store, "commit", commit_and_hang_up)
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


def test_a_schedule_that_is_called_off_does_not_keep_a_detached_task_from_resuming(nodes, clock):
    a, b = nodes.start("ab")
    nodes.schedule([a], detached=True)
    listener, follower = b.subscribe("job"), b._engine.scheduler("job").backend._follower
    with nodes.deaf(b):
        nodes.stop(a)
        short_lived, look_after = b.schedule("job", "t"), follower._resume_or_expire

        def close_once_it_has_looked(dossier):
            look_after(dossier)
            short_lived.close()

        follower._resume_or_expire = close_once_it_has_looked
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
        trim_the_log(nodes)
    clock.advance("1s")
    assert unread(events) == [*emitted(1), Lagged(3), *emitted(5)]
    assert unread(newcomers) == [Lagged(3), *emitted(4, task_id="new")]


def test_a_stop_that_was_trimmed_away_still_ends_the_task(nodes, clock):
    a, b = nodes.start("ab")
    _, events = nodes.schedule([a, b], events=True)
    with nodes.cut_off(b):
        a.stop_task("job", "t")
        nodes.schedule([a], "other")
        trim_the_log(nodes)
    assert last_words(events) == [Lagged(1), Stopped("job", "t")]


def test_after_a_restore_tasks_go_on_from_the_backup_and_subscribers_are_told(nodes, clock, logs):
    [a] = nodes.start("a")
    [events] = nodes.schedule([a], events=True)
    clock.advance("1s")
    rows = "FROM {} WHERE namespace = :namespace".format
    backup = {table: nodes.execute(f"SELECT * {rows(table)}") for table in TABLES}
    [newer] = nodes.schedule([a], "newer")
    clock.advance("2s")
    session = link_of(a).session
    with nodes.deaf(a):
        for table, saved in backup.items():
            nodes.execute(f"DELETE {rows(table)}")
            for row in saved:
                values = {f"v{n}": value for n, value in enumerate(row)}
                nodes.execute(f"INSERT INTO {table} VALUES (:{', :'.join(values)})", **values)
    nodes.await_new_session(a, session)
    clock.advance("1s")
    assert unread(events) == [*emitted(1, 2, 3), Lagged(1), *emitted(2, 3)]
    assert [newer.get(0), newer.get(0)] == ["1a", "2a"]
    with pytest.raises(tasc.BacklogFull):
        newer.get(0)
    assert (unread(newer), newer.dropped) == (["1a"], 1)
    assert [entry["cause"] for entry in named(logs, "store_log_gap")] == ["restored"]


@pytest.mark.parametrize("kind", ["progress", "roster"])
def test_a_record_deleted_by_hand_holds_up_no_other_task(nodes, clock, logs, kind):
    [a] = nodes.start("a")
    _, [other] = nodes.schedule([a]), nodes.schedule([a], "other")
    session = link_of(a).session
    nodes.execute(
        "DELETE FROM tasc_record WHERE namespace = :namespace AND key = :key",
        key=f'"job"\t"t"\t{kind}',
    )
    joined = a.schedule("job", "t")
    nodes.await_new_session(a, session)
    clock.advance("2s")
    assert unread(other) == unread(joined) == ["1a", "2a"]
    assert "changed behind its log" in named(logs, "store_failed")[0]["error"]


def test_an_error_halfway_through_a_log_entry_is_logged_and_healed(nodes, clock, logs, monkeypatch):
    [a] = nodes.start("a")
    session = link_of(a).session

    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError

    with nodes.deaf(a):
        subscriptions = [a.schedule("job", n) for n in range(3)]
        monkeypatch.setattr(Follower, "on_change", fail_once)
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
