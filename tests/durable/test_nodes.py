"""Nodes that are processes, and die."""

import sys

import tasc
from tests.cli.programs import Program
from tests.durable import audit
from tests.durable.stage import on_postgres
from tests.jobs.kit import echo, path_of
from tests.waiting import PATIENCE, eventually

COUNTING = """
import sys, tasc
class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", (state or 0) + 1, (state or 0) + 1)
with tasc.Runtime(sys.argv[1], node="old") as rt:
    rt.start_scheduler(Counter, interval="20ms", timeout="1m")
    for count in rt.schedule(Counter, "a"):
        print(hasattr(tasc, "Client"), count, flush=True)
"""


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


def test_a_node_of_the_first_release_runs_its_tasks_beside_durable_jobs(first_release, url, node):
    def counts_of(program):
        return [int(line.split()[1]) for line in program.lines]

    with Program(sys.executable, "-c", COUNTING, url, cwd=first_release) as old:
        old.says("False 2\n")
        pool = node(clock=None)
        assert [*pool.map(echo, range(50), timeout=PATIENCE)] == [*range(50)]
        waiting = pool.queue(echo, delay="1h")
        old.says(f"False {counts_of(old)[-1] + 5}\n")
        counts = counts_of(old)
        assert (counts, old.stderr) == ([*range(1, len(counts) + 1)], "")
    with Program(sys.executable, "-c", COUNTING, url, cwd=first_release) as restarted:
        assert eventually(lambda: counts_of(restarted))[0] >= counts[-1]
    assert waiting.status == "delayed"
