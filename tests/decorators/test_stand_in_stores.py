"""A test's store, or the environment's, in place of the one that the code names."""

import os
import textwrap

import pytest

import tasc
from tasc.testing import running
from tests.cli.programs import TASC, Program, run


def test_running_covers_every_user_of_the_url(tmp_path, sqlite_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    io, cpu = tasc.Runtime(sqlite_url), tasc.Runtime("sqlite:///tasc.db")
    render, early_pool = cpu.job(pool="cpu")(lambda: 7), tasc.Client(sqlite_url).pool("cpu")
    with running(io) as clock:
        jobs = [render.using(delay="1h").queue(), early_pool.queue(render.tasc_handler)]
        with tasc.Client(sqlite_url) as late:
            assert late.pool("cpu").jobs() == jobs
        with running(cpu) as same_clock:
            assert same_clock is clock
            clock.advance("1h")
            assert [job.result(0) for job in jobs] == [7, 7]
    assert not (tmp_path / "tasc.db").exists()
    assert early_pool.jobs() == []
    assert (tmp_path / "tasc.db").exists()


def test_a_runtime_that_starts_inside_running_is_on_the_tests_store(tmp_path, sqlite_url):
    with running(rt := tasc.Runtime(sqlite_url)), tasc.Runtime(sqlite_url, node="other"):
        assert "other" in rt.client.nodes()
    assert not (tmp_path / "tasc.db").exists()


APP = """
    import tasc
    rt = tasc.Runtime(STORE, pools={"heavy": {"size": 1, "isolation": "process"}})
    @rt.job
    def report(node): print("reported by", node, flush=True)
    @rt.job(pool="heavy")
    def crunch(): report.queue(tasc.current().node)
    @rt.every("1h", immediate=True)
    def begin(): crunch.queue()
"""


@pytest.mark.parametrize("store", ['"sqlite:///own.db"', "None"])
def test_the_environment_names_the_store_and_node_of_a_modules_runtime(tmp_path, store):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP).replace("STORE", store))
    env = os.environ | {"TASC_STORE": "sqlite:///shared.db", "TASC_NODE": "blue"}
    with Program(*TASC, "run", "app:rt", cwd=tmp_path, env=env) as node:
        node.says("reported by blue")
    with tasc.Client(f"sqlite:///{tmp_path}/shared.db") as client:
        assert [job.name for job in client.pool("heavy").jobs()] == ["app.crunch"]
    assert not (tmp_path / "own.db").exists()


def test_a_bad_variable_is_named(tmp_path):
    (tmp_path / "app.py").write_text("import tasc\nrt = tasc.Runtime()")
    done = run(*TASC, "check", "app:rt", cwd=tmp_path, env=os.environ | {"TASC_STORE": "redis://"})
    assert (done.returncode, "the variable TASC_STORE" in done.stderr) == (2, True)
