"""What nodes declare: who runs which job, whose limits hold, and whether the cluster is healthy."""

import json
import sys
import time
import types

import psycopg
import pytest
from typer.testing import CliRunner

import tasc
from tasc.cli.flags import app
from tasc.durable import node_sql, runner
from tasc.store.sqlite import SqliteDatabase
from tasc.testing import running
from tests.durable.stage import calls, note, on_postgres, on_sqlite
from tests.jobs.kit import Gate, echo, events, fail, path_of, times_of, work
from tests.waiting import PATIENCE, eventually

DECLARATIONS = """SELECT kind, name, withdrawn FROM tasc_declared
    WHERE kind <> 'scheduler' ORDER BY kind, name"""


def problems(url, *words):
    result = CliRunner().invoke(app, ["health", "--store", url, "--json", *words])
    found = json.loads(result.stdout)["problems"]
    assert result.exit_code == bool(found)
    return [each.partition(", which no live node can run")[0] for each in found]


# Claims


def test_a_node_takes_only_its_own_functions_and_keeps_their_order(node, client, clock, logs):
    queue = client.pool("p").queue
    foreign = [queue("other", priority=9) for _ in range(5)]
    for number, (name, priority) in enumerate([("a", 0), ("b", 0), ("a", 0), ("b", 5), ("c", 1)]):
        queue(name, (number,), priority=priority)
    node(1, handlers=dict.fromkeys("abc", note))
    clock.advance("1h")
    assert (calls, {path_of(job) for job in foreign}) == ([3, 4, 0, 1, 2], {"waiting"})
    assert [entry["function"] for entry in events(logs, "job_unreadable")] == ["other"]
    node(handlers={"other": echo})
    clock.advance()
    assert {job.status for job in client.pool("p").jobs()} == {"success"}


def test_a_job_of_another_function_among_the_next_ones_is_left_alone(node, client, clock):
    jobs = [client.pool("p").queue(name) for name in ("echo", "other", "echo", "echo")]
    node(2, handlers=[echo])
    clock.advance()
    assert [path_of(job) for job in jobs].count("waiting doing success") == 3
    assert path_of(jobs[1]) == "waiting"


def test_members_and_undos_go_to_the_nodes_that_have_their_functions(node, clock):
    node(handlers=[echo, note])
    node(handlers=[fail])
    with node(name="other").runtime.client.pool("p").group("undo") as group:
        group.queue(fail, after=group.queue(echo, ("undone",), undo=note))
    clock.advance()
    assert (group.status, calls) == ("undone", ["undone"])


def test_a_job_under_the_path_of_an_old_import_is_found(node, client, clock, monkeypatch):
    monkeypatch.setitem(sys.modules, "old_home", old_home := types.ModuleType("old_home"))
    old_home.echo = echo
    node(handlers=[echo])
    job = client.pool("p").queue("old_home.echo", (1,))
    clock.advance()
    assert (path_of(job), job.result(0)) == ("waiting doing success", 1)


def test_a_function_that_is_added_later_gets_the_jobs_that_waited_for_it(sqlite_url):
    rt = tasc.Runtime(sqlite_url)
    rt.job(lambda: None, name="first")
    with running(rt) as clock, tasc.Client(sqlite_url) as client:
        job = client.pool("default").queue("second")
        clock.advance()
        rt.job(lambda: 2, name="second")
        clock.advance()
        assert job.result(0) == 2


# Limits


def test_the_strictest_limits_hold_for_as_long_as_their_nodes_live(node, clock):
    def starts():
        jobs = [pool.submit(work, 10) for _ in range(4)]
        clock.advance("100s")
        first = times_of(jobs[0], "doing")[0]
        return [round(times_of(job, "doing")[0] - first, 3) for job in jobs]

    narrow, slow = node(cluster_size=1), node(cluster_size=3, rate="1/2s")
    pool = node()
    assert starts() == [0, 10, 20, 30]
    narrow.runtime.stop()
    assert starts() == [0, 2, 4, 10]
    slow.shutdown()
    clock.advance()
    assert starts() == [0, 0, 0, 0]


# Declarations


def test_a_pool_is_withdrawn_as_it_stops_and_ended_nodes_leave_nothing(node, clock, sql):
    for _ in range(3):
        node(name="old", handlers={"gone": echo}).runtime.stop()
    pool = node(handlers={"nap": lambda: clock.sleep(10)})
    pool.submit("nap")
    clock.advance()

    def declared():
        return [row for row in sql(DECLARATIONS) if "<lambda>" not in row[1]]

    assert declared() == [("function", "p\tnap", 0), ("pool", "p", 0)]
    pool.shutdown(wait=False)
    clock.advance()
    assert declared() == [("function", "p\tnap", 1), ("pool", "p", 1)]
    clock.advance("10s")
    assert declared() == []


@pytest.mark.parametrize(
    "loss", ["tasc_job_pool", "tasc_declared", "tasc_declared WHERE kind = 'function'"]
)
def test_a_node_declares_anew_what_a_restored_store_lacks(node, sql, loss):
    pool = node(clock=None)
    assert pool.submit(echo, 1).result(PATIENCE) == 1
    sql(f"DELETE FROM {loss}")
    assert pool.submit(echo, 2).result(PATIENCE) == 2


def test_a_node_declares_under_its_new_session(node, sql):
    pool = node(clock=None, lease="1s", cluster_size=1)
    sessions = "SELECT DISTINCT session FROM tasc_declared WHERE kind <> 'scheduler'"
    before = eventually(lambda: sql(sessions))
    sql("DELETE FROM tasc_session")
    eventually(lambda: sql(sessions) != before)
    assert (pool.submit(echo, 1).result(PATIENCE), len(sql(sessions))) == (1, 1)


@on_sqlite
def test_a_full_store_is_purged_and_then_takes_the_outcomes_a_few_at_a_time(node, monkeypatch):
    write = SqliteDatabase.write

    def write_if_there_is_room(database, statements, lock):
        reported = [
            values["rows"] for each, values in statements if each == node_sql.REPORT_SUCCESS
        ]
        [(kept,)] = database.read("SELECT count(*) FROM tasc_job WHERE status = 'success'", {})
        if reported and kept + len(json.loads(reported[0])) > 2:
            raise OSError("database or disk is full")
        return write(database, statements, lock)

    monkeypatch.setattr(SqliteDatabase, "write", write_if_there_is_room)
    monkeypatch.setattr(runner, "longer_pause", lambda _: 0.01)
    pool = node(6, clock=None, keep="50ms")
    with pool.batch():
        for number in range(12):
            pool.submit(note, number)
    eventually(lambda: not pool.jobs())
    assert sorted(calls) == [*range(12)]


# Health


def test_the_cluster_is_unhealthy_while_a_ready_job_has_no_node(node, client, url):
    gate = Gate()
    pool = node(1, clock=None, handlers={"gate": gate, "tests.jobs.kit.echo": echo})
    pool.submit("gate")
    gate.await_entry()
    client.pool("p").queue("echo")
    client.pool("p").queue("later", delay="1h")
    assert problems(url) == []
    jobs = [client.pool("p").queue("ecko"), client.pool("q").queue("echo")]
    assert problems(url) == ["pool p has ready jobs of ecko", "pool q has ready jobs of echo"]
    assert problems(url, "--namespace", "other") == []
    assert all(job.cancel() for job in jobs)
    assert problems(url) == []
    pool.shutdown(wait=False)
    eventually(lambda: problems(url) == ["pool p has ready jobs of echo"])
    gate.open()


def test_with_no_node_up_a_job_counts_once_nothing_else_holds_it_back(client, url):
    pool = client.pool("p")
    pool.queue("blocked", after=(first := pool.queue("first", delay="1h")))
    assert problems(url) == []
    pool.queue("due", delay="1ms")
    first.cancel()
    pool.queue("admitted", after_done=first)
    eventually(lambda: problems(url) == ["pool p has ready jobs of admitted, due"])


@pytest.mark.slow
def test_a_killed_node_serves_nothing_though_nobody_has_ended_its_session(workers, client, url):
    client.pool("p").queue("await_file", ("never",))
    (only := workers.start("a")).says("began")
    assert problems(url) == []
    only.kill()
    eventually(lambda: problems(url) == ["pool p has ready jobs of await_file"])


# Dozing. Here it would last for an hour, so each of these must be noticed in another way.


@pytest.fixture
def dozing(monkeypatch):
    """A function that waits until all nodes doze. They hear nothing from within this process."""
    asleep, sleep = {}, runner.Runner._sleep

    def note_sleep(self, seconds, database):
        asleep[self] = seconds > 60
        try:
            return sleep(self, seconds, database)
        finally:
            asleep[self] = False

    monkeypatch.setattr(runner.Runner, "_sleep", note_sleep)
    monkeypatch.setattr(runner, "DOZE_SECONDS", 3600)
    monkeypatch.setattr(runner, "listen_for_news", lambda *_: None)
    return lambda: eventually(lambda: asleep and all(asleep.values()))


@on_postgres
def test_a_dozing_node_hears_of_a_job_a_resume_and_a_retry(dozing, node, client, monkeypatch):
    node(clock=None)
    pool = client.pool("p")
    pool.queue("unknown")
    monkeypatch.setattr("tasc.durable.job_store.NOTIFY_EVERY_SECONDS", 3600)
    dozing()
    failed = pool.queue(fail, retries=1, backoff="1500ms")
    assert (bool(failed.exception(PATIENCE)), failed.attempts) == (True, 2)
    pool.pause()
    failed.retry()
    dozing()
    pool.resume()
    eventually(lambda: path_of(pool.job(failed.id)).count("doing") == 4)


@on_postgres
def test_a_node_polls_while_a_transaction_that_will_not_notify_is_open(
    dozing, node, client, url, monkeypatch
):
    node(clock=None)
    monkeypatch.setattr("tasc.durable.job_store.NOTIFY_EVERY_SECONDS", 3600)
    dozing()
    with psycopg.connect(url) as connection:
        client.pool("p").queue(echo, connection=connection)
        connection.rollback()  # And with it the only notice.
        job = client.pool("p").queue(echo, (1,), connection=connection)
        time.sleep(1.5 * runner.AWAKE_SECONDS)
    assert job.result(PATIENCE) == 1
    dozing()


@on_postgres
def test_a_node_polls_while_another_runs_a_job_and_so_rescues_it(dozing, node, workers, client):
    job = client.pool("p").queue("await_file", ("never",))
    (first := workers.start("a")).says("began")
    node(clock=None, lease="500ms", handlers={"await_file": echo})
    time.sleep(1.5 * runner.AWAKE_SECONDS)
    first.kill()
    assert job.result(PATIENCE) == "never"
