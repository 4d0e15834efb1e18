"""Nodes that are processes, and die."""

import pytest

import tasc
from tests.durable import audit
from tests.durable.stage import on_postgres
from tests.jobs.kit import path_of
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


def test_the_jobs_of_a_dead_node_run_again_and_spend_no_retry(workers, client, tmp_path):
    job = client.pool("p").queue("await_file", ("go",))
    first = workers.start("a")
    first.says("began")
    second = workers.start("b").ready()
    first.kill()
    (tmp_path / "go").touch()
    assert (job.result(PATIENCE), job.attempts) == ("b", 1)
    assert path_of(job) == "waiting doing retrying waiting doing success"
    eventually(lambda: "job_rescued" in second.stderr)


def test_a_job_that_kills_its_process_fails_alone(workers, client):
    pool = client.pool("p")
    with pool.batch():
        others = [pool.queue("bystand") for _ in range(3)]
        fatal = pool.queue("die")
        others += [pool.queue("bystand") for _ in range(3)]

    def have_all_ended():
        if not workers.nodes or not workers.nodes[-1].is_alive:
            workers.start("a")
        return all(job.done() for job in (fatal, *others))

    eventually(have_all_ended, 3 * PATIENCE)
    assert isinstance(fatal.exception(), tasc.WorkerDied)
    assert ([job.status for job in others], len(workers.nodes)) == (["success"] * 6, 5)


@on_postgres
def test_a_restart_of_the_database_repeats_no_running_job(workers, client, postgres, sql, tmp_path):
    pool = client.pool("p")
    nodes = [workers.start(name, lease="3s", pool={"size": 2}).ready() for name in "ab"]
    jobs = [pool.queue("await_file", (name,)) for name in ("during", "after", "after", "after")]
    eventually(lambda: sum(len(node.said("began")) for node in nodes) == 4)
    owners = set(sql("SELECT owner FROM tasc_job"))
    postgres.stop()
    (tmp_path / "during").touch()
    postgres.start()
    eventually(lambda: not owners & set(sql("SELECT owner FROM tasc_job")))
    pool.queue("bystand", delay="3500ms").result(PATIENCE)  # A rescue would have come by now.
    (tmp_path / "after").touch()
    assert [job.result(PATIENCE) and path_of(job) for job in jobs] == ["waiting doing success"] * 4
    assert sum(len(node.said("began")) for node in nodes) == 4


def report_when_deposed(workers, client, sql, tmp_path, **options):
    """Returns who is said to have run the job, and what the checker makes of it all."""
    pool = client.pool("p")
    job = pool.queue("await_file", ("go",))
    audit.install(sql, is_postgres=True)
    owner = workers.start("a", **options)
    owner.says("began")
    owner.pause()
    owner.await_freeze()  # Else its job may yet see the file, and end.
    (tmp_path / "go").touch()
    heir = workers.start("b", **options)
    assert job.result(PATIENCE) == "b"
    heir.stop()
    owner.resume()
    assert pool.queue("await_file", ("go",)).result(PATIENCE) == "a"
    owner.stop()
    return pool.job(job.id).result(PATIENCE), audit.violations(sql)


@on_postgres
def test_the_fence_refuses_the_outcome_of_a_deposed_node(workers, client, sql, tmp_path):
    assert report_when_deposed(workers, client, sql, tmp_path) == ("b", [])


@on_postgres
def test_without_the_fence_the_checker_finds_it(workers, client, sql, tmp_path):
    _, found = report_when_deposed(workers, client, sql, tmp_path, has_no_fence=True)
    assert any("went from success" in each for each in found)
