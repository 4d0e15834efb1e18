"""Stored jobs in the REPL, on the command line, in a config file and in Prometheus."""

import json
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

import tasc
from tasc.admin import job_lists
from tests.cli.programs import EXAMPLES, TASC, Program, run
from tests.cluster.proxy import Proxy
from tests.console.stage import Operator
from tests.durable.stage import (
    HANDLERS,
    Order,
    fail_until_noted,
    note,
    on_postgres,
    on_sqlite,
)
from tests.jobs.kit import echo, fail, work
from tests.metrics.test_prometheus import scraper
from tests.waiting import PATIENCE, eventually

MODULE = """
import dataclasses
@dataclasses.dataclass
class Mail:
    to: str
def send(mail):
    return mail.to
"""


@pytest.fixture
def rt(url, clock, node):
    with tempfile.TemporaryDirectory() as folder:  # `tmp_path` is too long for a socket.
        rt = tasc.Runtime(url, clock=clock, control=f"{folder}/s", stop_timeout="0s")
        with rt:
            rt.start_pool("p", 1, durable=True, handlers=HANDLERS, types=[Order])
            rt.operator = Operator(Path(folder, "s"))
            yield rt


def jobs(url, *arguments):
    return run(*TASC, "jobs", "--store", url, *arguments)


def test_the_repl_goes_on_to_older_jobs_of_either_kind(rt, monkeypatch):
    monkeypatch.setattr(job_lists, "MAX_JOBS", 1)
    local, ask = rt.start_pool("memory"), rt.operator
    old_local, new_local = (local.queue(echo, delay="1h") for _ in range(2))
    old_stored, new_stored = (rt.pool("p").queue(echo, delay="1h") for _ in range(2))
    assert ask.sees("jobs --function echo")[-2:] == [
        f"… for older ones in memory, add --before {new_local.id}",
        f"… for older ones, add --before {new_stored.id}",
    ]
    for newer, older in [(new_local, old_local), (new_stored, old_stored)]:
        page = ask(f"jobs --function echo --before {newer.id}")
        assert ([job["id"] for job in page["jobs"]], page["older"]) == ([older.id], None)


@pytest.mark.parametrize(
    "words", ["--before 0", "--before ''", "p --before 3", f"memory --before {uuid.UUID(int=1)}"]
)
def test_the_repl_refuses_to_go_on_from_an_id_that_the_list_cannot_have(rt, words):
    rt.start_pool("memory")
    assert "pass the id of a job in that list" in rt.operator.error(f"jobs {words}")


def test_the_repl_lists_a_job_in_memory_beside_a_step_of_a_stored_group(rt):
    local = rt.start_pool("memory").queue(echo, delay="1h")
    rt.pool("p").queue(echo, delay="1h")
    assert "group" not in rt.operator.sees("jobs --function echo")[0]
    with rt.pool("p").group() as group:
        group.queue(echo, delay="1h")
    header, first, _, step = rt.operator.sees("jobs --function echo", width=None)
    assert header.endswith("group")
    assert first.split() == [str(local.id), "memory", "tests.jobs.kit.echo", "delayed", "0", "-"]
    assert step.endswith(group.id)


def test_the_repl_lists_shows_retries_and_cancels(rt, clock):
    pool, ask = rt.pool("p"), rt.operator
    in_memory = rt.start_pool("memory").queue(echo, ("kept",), delay="1h")
    failed, running = pool.submit(fail_until_noted, Order(1)), pool.submit(work, 3600)
    waiting = pool.submit(echo)
    clock.advance("90s")
    lines = ask.sees("jobs")
    assert [line.split()[0] for line in lines[1:6]] == [
        *(str(in_memory.id), failed.id, "ValueError:", running.id, waiting.id)
    ]
    assert lines[-1] == "the oldest has waited for 1m 30s"
    shown = "\n".join(ask.sees(f"job {failed.id}"))
    assert all(each in shown for each in ("Order(id=1", "in fail_until_noted", "00:00:00"))
    assert "kept" in "".join(ask.sees(f"job {in_memory.id}"))
    assert failed.id in str(ask("crashes p"))
    assert "is doing" in ask.error(f"retry {running.id}")
    assert "only those are retried" in ask.error(f"retry {in_memory.id}")
    note("mended")
    for line in ("pause p", f"retry {failed.id}", f"cancel {running.id}"):
        ask(line)
    clock.advance()
    assert ask.sees("jobs p")[-1] == "pool p is paused"
    ask("resume pools/p")
    clock.advance()
    assert [job.status for job in pool.jobs()] == ["success", "cancelled", "success"]
    assert "has already ended" in ask.error(f"cancel {running.id}")


@pytest.mark.slow
def test_the_command_line_needs_no_node(rt, clock, url):
    pool = rt.pool("p")
    failed, delayed = pool.submit(fail, Order(1), "\x1b[2J"), pool.queue(echo, delay="1h")
    with pool.group("undo") as stuck:
        stuck.queue(fail, after=stuck.queue(echo, undo=fail))
    clock.advance()
    rt.stop()

    listed = jobs(url, "--status", "undo_failed").stdout.splitlines()
    assert [line.split()[:3] for line in listed[1::2]] == [
        [stuck.id, "p", "group"],
        [stuck.jobs[0].id, "p", "tests.jobs.kit.echo"],
    ]
    assert "group of echo, fail" in listed[1]
    found = jobs(url, "--function", "fail", "--error", "stock", "--search", "teapot", "--json")
    assert [job["id"] for job in json.loads(found.stdout)["jobs"]] == [failed.id]
    page = json.loads(jobs(url, "list", "--limit", "4", "--json").stdout)
    assert (len(page["jobs"]), page["older"]) == (4, delayed.id)
    assert failed.id in jobs(url, "--before", delayed.id, "--pool", "p").stdout
    shown = jobs(url, "show", failed.id).stdout
    assert ("out of stock" in shown, "Order(id=1" in shown, "\x1b" in shown) == (True, True, False)
    assert stuck.jobs[1].id in jobs(url, "show", stuck.id).stdout
    for action, id in (("retry", failed.id), ("cancel", delayed.id), ("retry", stuck.id)):
        assert jobs(url, action, id).returncode == 0
    statuses = [job.status for job in rt.client.pool("p").jobs()]
    assert statuses == ["waiting", "cancelled", "undoing", "error"]


@on_sqlite
def test_cancelling_a_group_stops_it_or_gives_up_its_undo(rt, clock):
    pool = rt.pool("p")
    with pool.group("undo") as group:
        group.queue(work, (60,), after=group.queue(echo, undo=fail))
    clock.advance()
    assert "unfinished members" in rt.operator(f"cancel {group.id}")["done"]
    clock.advance("30d")
    assert (group.status, len(pool.jobs())) == ("undo_failed", 2)
    assert "gave up" in rt.operator(f"cancel {group.id}")["done"]
    clock.advance("7d")
    assert pool.jobs() == []


@on_sqlite
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--status", "eror"], 2, "did you mean 'error'"),
        (["show"], 2, "need one"),
        (["show", "7"], 1, "has no job '7'"),
        (["--store", "sqlite:///missing.db"], 2, "there is no file"),
    ],
)
def test_the_command_line_says_what_is_wrong(client, url, arguments, status, words):
    client.pool("p").jobs()
    done = jobs(url, *arguments)
    assert (done.returncode, words in done.stderr) == (status, True)


@on_postgres
def test_a_role_that_may_create_nothing_works_with_the_printed_schema(url, sql, node):
    sql(run(*TASC, "schema").stdout)
    role = f"plain_{url.rpartition('/')[2]}"
    sql(f"CREATE ROLE {role} LOGIN PASSWORD 'plain'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    pool = node(clock=None, url=f"postgresql://{role}:plain@{url.partition('@')[2]}")
    assert pool.queue(echo, (1,), key="k").result(PATIENCE) == 1


def test_prometheus_counts_the_stored_backlog_and_its_age(rt, clock):
    pool, scrape = rt.pool("p"), scraper(rt)
    for function, seconds in [(fail, 0), (work, 60), (echo, 0), (echo, 0)]:
        pool.submit(function, seconds)
    pool.queue(echo, after=pool.queue(echo, delay="1h"))
    clock.advance("30s")
    pool.pause()
    figures = scrape()
    statuses = ("waiting", "doing", "delayed", "blocked", "retrying")
    assert [figures["tasc_jobs", "p", status] for status in statuses] == [2, 1, 1, 1, 0]
    assert figures["tasc_jobs_ended_total", "p", "error"] == 1
    names = ("oldest_waiting_job_seconds", "pool_paused", "pool_up")
    assert [figures[f"tasc_{name}", "p"] for name in names] == [30, 1, 1]


@on_postgres
def test_a_store_that_is_down_shows_in_the_tree_and_in_prometheus(node, postgres, url):
    with Proxy(postgres, url) as proxy:
        rt = node(clock=None, url=proxy.url).runtime
        proxy.hang_up()
        eventually(lambda: rt.tree().children[3].children[0].status == "down")
        assert scraper(rt)()["tasc_pool_up", "p"] == 0
        rt.stop(0)


@on_sqlite
@pytest.mark.parametrize("handlers", ['["mail:send"]', '{ send = "mail:send" }'])
def test_a_config_file_declares_a_durable_pool(tmp_path, client, handlers):
    (tmp_path / "mail.py").write_text(MODULE)
    pool = f'[pools.mail]\ndurable = true\nhandlers = {handlers}\ntypes = ["mail:Mail"]\n'
    (tmp_path / "tasc.toml").write_text(pool)
    assert "it needs a store" in run(*TASC, "check", "tasc.toml", cwd=tmp_path).stderr
    (tmp_path / "tasc.toml").write_text(f'[runtime]\nstore = "sqlite:///tasc.db"\n{pool}')
    name = "send" if "=" in handlers else "mail.send"
    assert f"durable  runs {name}" in run(*TASC, "check", "tasc.toml", cwd=tmp_path).stdout
    queue = "import tasc; pool = tasc.Runtime.from_config('tasc.toml').client.pool('mail')\n"
    queue += "import mail; print(pool.submit(mail.send, mail.Mail('ops')).result(20))"
    with Program(*TASC, "run", "tasc.toml", cwd=tmp_path):
        assert run(sys.executable, "-c", queue, cwd=tmp_path).stdout == "ops\n"


@pytest.mark.slow
def test_the_example_finishes_each_order_through_a_kill(tmp_path):
    done = run(sys.executable, EXAMPLES / "shop/demo.py", cwd=tmp_path, patience=3 * PATIENCE)
    lines = [line.split(": ")[-1] for line in done.stdout.splitlines()]
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert lines[-2:] == ["success, charged 1 time", "undone, charged 0 times"]
    assert sum(line.startswith("kill -9") for line in lines) == 2
