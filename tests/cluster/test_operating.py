"""The REPL, the command line and the metrics, on stored tasks."""

import json
import subprocess
import sys
import tempfile

import pytest
from typer.testing import CliRunner

import tasc
from tasc.admin.commands import AdminRequest, perform
from tasc.cli.flags import app
from tests.metrics.test_prometheus import scraper
from tests.store.stage import Point
from tests.tasks.kit import at, fail, start
from tests.waiting import PATIENCE


@pytest.fixture
def command(nodes):
    def run(*words, typed=""):
        where = ["--store", nodes.url, "--namespace", nodes.namespace]
        line = [sys.executable, "-m", "tasc", *words, *where]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(line, input=typed, timeout=PATIENCE, **pipes)

    return run


def test_why_a_run_failed_can_be_read_with_no_node_up(nodes, clock, command):
    [a] = nodes.start("a", lambda id, _: fail() if id == "bad" else ("continue", 0), interval="1h")
    for id in "good", "bad":
        nodes.schedule([a], id, detached=True)
    clock.advance("1h")
    nodes.stop(a)
    assert {"job/good", "job/bad", "ok", "crashed"} <= {*command("runs").stdout.split()}
    failures = command("runs", "job", "--failed").stdout
    assert "ValueError: boom" in failures
    assert "job/good" not in failures
    [run] = json.loads(command("runs", "job/good", "--json").stdout)["runs"]
    assert (run["outcome"], run["node"], run["due"]) == ("ok", "a", at(3600).isoformat())


def test_a_task_that_comes_to_this_node_during_a_listing_is_listed_once(nodes):
    a, b = nodes.start("ab", interval="1h")
    nodes.schedule([a], "here", detached=True)
    nodes.schedule([b], "coming", detached=True)
    listing = a._engine.scheduler("job").table.each_listed()
    first = next(listing)
    nodes.schedule([a], "coming", detached=True)
    assert [task.id for task in (first, *listing)] == ["here", "coming"]


def test_a_live_repl_reaches_the_task_of_a_scheduler_that_no_node_has(nodes, clock):
    [a] = nodes.start("a", lambda *_: ("continue", 0), interval="1h")
    a.client.schedule("renamed", "x", cron="* * * * *")
    clock.advance()
    assert perform(a._engine, AdminRequest("inspect", "renamed/x"))["status"] == "dormant"
    perform(a._engine, AdminRequest("stop", "renamed"))
    assert a.client.tasks("renamed") == []


def test_a_config_file_stands_for_its_store(sqlite_url, tmp_path):
    (config := tmp_path / "tasc.toml").write_text(f'[runtime]\nstore = "{sqlite_url}"')
    with tasc.Client(sqlite_url) as client:
        id = client.pool("p").queue("work").id
    assert id in CliRunner().invoke(app, ["jobs", "--store", str(config)]).stdout


@pytest.mark.slow
def test_a_repl_on_the_store_steers_a_task_of_any_node(nodes, clock, command):
    dues = []
    [a] = nodes.start(
        "a", lambda *_: dues.append(tasc.current().due) or ("continue", 0), interval="1h"
    )
    lines = ["schedule job 7", 'reschedule job/7 {"cron": "@yearly"}', "pause job/7"]
    assert command("repl", typed="\n".join(lines)).returncode == 0
    nodes.settle()
    assert command("repl", typed=f"rerun job/7 {at(-60).isoformat()}").returncode == 0
    nodes.settle()
    task = a.task("job", 7)
    assert (task.status, dues) == ("paused", [at(-60)])
    assert task.schedule in " ".join(command("repl", typed="inspect job/7").stdout.split())
    refused = command("repl", typed="stack job/7")
    assert refused.returncode == 1
    assert "node" in refused.stdout


def test_the_metrics_tell_of_the_last_success_the_statuses_and_the_store(nodes, clock):
    a, b = nodes.start("ab", interval="1m")
    nodes.schedule([a, b])
    clock.advance("150s")
    for rt, status in (a, "idle"), (b, "standby"):
        figures = scraper(rt)()
        assert figures["tasc_tasks_by_status", "job", status] == 1
        assert figures["tasc_last_success_timestamp_seconds", "job"] == at(120).timestamp()
        assert figures["tasc_store_up",] == 1


def test_an_unreadable_task_fails_the_health_check(nodes, clock):
    [a] = nodes.start("a", lambda *_: ("continue", Point(1)), interval="1m", types=[Point])
    nodes.schedule([a], detached=True)
    clock.advance("1m")
    nodes.stop(a)
    with tempfile.TemporaryDirectory() as folder:
        options = {"namespace": nodes.namespace, "clock": clock, "control": f"{folder}/control"}
        start(b := nodes.adopt(tasc.Runtime(nodes.url, **options)), fail, interval="1m")
        nodes.settle()
        result = CliRunner().invoke(app, ["health", "--control", options["control"]])
        nodes.stop(b)
    assert result.exit_code == 1
    assert "unreadable" in result.output
