"""Edits of a task that meet its runs, its end, other edits and a store that loses an answer."""

import pytest

from tasc.cluster.tables import TaskTables
from tests.cluster.test_deploys import DAILY, HOUR, noting
from tests.store.stage import link_of
from tests.tasks.kit import at, named, play, slow
from tests.waiting import eventually


def dues(run):
    return [due for due, *_ in run.calls]


@pytest.mark.parametrize(("own", "expected"), [("0 20 * * *", [30]), ("0 8 * * *", [8, 30])])
def test_a_return_to_the_schedulers_line_counts_from_its_own_time(nodes, clock, own, expected):
    [a] = nodes.start("a", run := noting(clock), misfire="all", **DAILY)
    a.client.schedule("job", "t", cron=own)
    clock.advance("1h")
    nodes.stop(a)
    clock.advance("9h")
    a.client.reschedule("job", "t")
    nodes.start("b", run, misfire="all", **DAILY)
    clock.advance("21h")
    assert dues(run) == expected


def test_a_clients_schedule_starts_anew_a_task_that_its_run_then_ends(nodes, clock):
    run = noting(clock, play(slow(600, lambda *_: "stop")))
    [a] = nodes.start("a", run, **DAILY)
    a.client.schedule("job", "t")
    clock.advance("6h 5m")
    a.client.schedule("job", "t", cron="0 9 * * *")
    clock.advance("5h")
    assert dues(run) == [6, 9]


def test_a_later_end_that_the_owner_has_not_read_yet_saves_the_task(nodes, clock):
    [a] = nodes.start("a", run := noting(clock), **DAILY)
    a.client.schedule("job", "t", end=at(8 * HOUR))
    clock.advance("7h")
    with nodes.deaf(a):
        a.client.reschedule("job", "t", end=at(40 * HOUR))
        clock.advance("2h")
    nodes.settle()
    clock.advance("3d")
    assert (dues(run), a.tasks("job")) == ([6, 30], [])


def test_two_edits_that_only_together_are_wrong_keep_the_first(nodes, clock, logs):
    [a] = nodes.start("a", **DAILY)
    nodes.schedule([a])
    with nodes.deaf(a):
        a.reschedule("job", "t", start=at(50 * HOUR))
        a.reschedule("job", "t", end=at(20 * HOUR))
    nodes.settle()
    assert a.task("job", "t").next_due == at(54 * HOUR)
    eventually(lambda: named(logs, "reschedule_refused"))


def lose_next_answer(monkeypatch, meanwhile=lambda: None):
    commit = TaskTables.commit

    def unanswered(*args):
        monkeypatch.setattr(TaskTables, "commit", commit)
        commit(*args)
        meanwhile()
        raise OSError("the answer was lost")

    monkeypatch.setattr(TaskTables, "commit", unanswered)


def test_a_run_whose_start_was_stored_unanswered_is_not_lost(nodes, clock, monkeypatch):
    [a] = nodes.start("a", run := noting(clock), max_lost=0, **DAILY)
    nodes.schedule([a])
    session = link_of(a).session
    lose_next_answer(monkeypatch)
    clock.advance("6h")
    nodes.await_new_session(a, session)
    assert run.calls == [(6, 6, 1)]
    assert [each.outcome for each in a.history("job")] == ["ok"]


def test_a_clients_trigger_whose_answer_was_lost_runs_once(nodes, clock, monkeypatch):
    [a] = nodes.start("a", run := noting(clock), **DAILY)
    nodes.schedule([a])
    lose_next_answer(monkeypatch, lambda: eventually(lambda: a.history("job")))
    a.client.trigger("job", "t")
    nodes.settle()
    assert dues(run) == [0]
