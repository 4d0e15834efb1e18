"""What a node runs, and for how long: `--pools`, `--no-schedulers`, `--drain` and `--reload`."""

import re
import signal
import sys
import uuid
from pathlib import Path

import pytest

import tasc
from tests.cli.programs import TASC, Program, is_running, run
from tests.waiting import eventually

APP = """
import os, sys, tasc

pools = {"cpu": {}, "io": {}, "local": {"durable": False}}
rt = tasc.Runtime(os.environ["STORE"], namespace=os.environ["NAMESPACE"], pools=pools, lease="1s")

def say(*words):
    os.write(1, f"said {' '.join(map(str, words))}\\n".encode())

@rt.actor
class Cart(tasc.TascBehaviour):
    def on_receive(self, task_id, message, state):
        say("cart", message)
        return ("reply", None, state)

@rt.every("1h", immediate=True)
def tick():
    say("tick", "one", os.getpid())

@rt.job(pool="io")
def upload(n):
    say("upload", n)

@rt.job(pool="local")
def note():
    say("note")

@rt.job(pool="cpu")
def crunch(n):
    if n:
        return crunch.queue(n - 1).id
    upload.queue(1)
    rt.pool("io").queue(upload, (2,))
    note.queue()
    rt.tell(Cart, 1, "socks")
    rt.tell("Cart", 1, "shoes")
    say("crunched")

@rt.job(pool="cpu")
def die_once():
    if not os.path.exists("died"):
        open("died", "w").close()
        os._exit(9)
    say("rescued")

if __name__ == "__main__":
    rt.run(**eval(sys.argv[1]))
"""
BY_FLAGS = (*TASC, "run", "app:rt")
BY_KEYWORDS = (sys.executable, "app.py")


@pytest.fixture
def client(request, tmp_path, monkeypatch):
    """Of the store of `app.py`, which is in a new current folder."""
    url = request.getfixturevalue(f"{getattr(request, 'param', 'sqlite')}_url")
    monkeypatch.chdir(tmp_path)
    namespace = uuid.uuid4().hex
    monkeypatch.setenv("STORE", url)
    monkeypatch.setenv("NAMESPACE", namespace)
    Path("app.py").write_text(APP)
    with tasc.Client(url, namespace=namespace) as client:
        yield client


def said(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr
    return sorted(re.findall("said (.*)", done.stdout))


def edit(old, new):
    Path("app.py").write_text(Path("app.py").read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("client", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize(
    "command",
    [
        (*BY_FLAGS, "--pools", "cpu", "--no-schedulers", "--drain"),
        (*BY_KEYWORDS, "dict(pools=['cpu'], schedulers=False, drain=True)"),
    ],
    ids=["flags", "keywords"],
)
def test_a_node_drains_its_own_pools_and_leaves_the_rest_for_another(client, command):
    client.pool("cpu").queue("crunch", (20,))
    assert said(*command) == ["crunched", "note"]
    assert [job.status for job in client.pool("io").jobs()] == ["waiting"] * 2
    with Program(*BY_FLAGS, "--pools", "io") as other:
        for words in "upload 1", "upload 2", "cart socks", "cart shoes", "tick":
            other.says(f"said {words}")


@pytest.mark.slow
def test_a_drain_waits_for_no_job_that_the_node_cannot_run_now(client):
    cpu, io = client.pool("cpu"), client.pool("io")
    io.pause()
    left = [io.queue("upload", (1,)), cpu.queue("unknown"), cpu.queue("crunch", (0,), delay="1h")]
    assert said(*BY_FLAGS, "--no-schedulers", "--drain") == []
    assert [job.status for job in left] == ["waiting", "waiting", "delayed"]


@pytest.mark.slow
def test_a_drain_rescues_the_job_of_a_dead_node_and_runs_what_waits_for_it(client):
    first = client.pool("cpu").queue("die_once")
    client.pool("io").queue("upload", (1,), after=first)
    assert run(*BY_FLAGS, "--no-schedulers", "--drain").returncode == 9
    assert said(*BY_FLAGS, "--no-schedulers", "--drain") == ["rescued", "upload 1"]


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--reload",)])
def test_a_misspelt_pool_is_refused_by_name(client, more):
    done = run(*BY_FLAGS, "--pools", "io,cpus", *more)
    assert done.returncode == 2
    assert "--pools = 'io,cpus': there is no pool 'cpus'; did you mean 'cpu'?" in done.stderr


@pytest.mark.parametrize(
    "keywords",
    [{"pools": ["b"]}, {"pools": ""}, {"pools": 1}, {"schedulers": "no"}, {"drain": 1}],
)
def test_a_bad_keyword_is_refused_and_nothing_starts(keywords):
    rt = tasc.Runtime(pools={"a": {}})
    with pytest.raises(tasc.InvalidSetting) as caught:
        rt.run(**keywords)
    assert [caught.value.name] == list(keywords)
    with pytest.raises(tasc.NotRunning):
        rt.tree()


@pytest.mark.parametrize("keywords", [{"pools": []}, {"schedulers": False}, {"reload": True}])
def test_a_runtime_that_has_started_cannot_change_what_it_runs(keywords):
    with tasc.Runtime() as rt, pytest.raises(tasc.TascError, match="in place of start"):
        rt.run(**keywords)


def test_reload_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    with pytest.raises(tasc.InvalidSetting, match=r"reload: .*pip install .*\[reload\]"):
        tasc.Runtime().run(reload=True)


def test_a_drain_in_memory_runs_what_is_ready_and_no_more():
    rt = tasc.Runtime().start()
    pool = rt.start_pool("p", 1, rate="20/s")
    ready, later = [pool.submit(abs, -n) for n in range(25)], pool.queue(int, delay="1h")
    rt.run(drain=True)
    assert [job.result(0) for job in ready] == list(range(25))
    assert later.cancelled()


def test_a_drain_waits_for_a_retry_in_memory_which_no_other_node_could_run():
    rt = tasc.Runtime().start()
    job = rt.start_pool("p").queue(
        lambda: 1 / (tasc.current().attempt - 1), retries=1, backoff="300ms"
    )
    rt.run(drain=True)
    assert job.result(0) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [(*BY_FLAGS, "--reload"), (*BY_KEYWORDS, "dict(reload=True)")], ids=["flag", "word"]
)
def test_reload_follows_edits_outlasts_a_broken_one_and_stops_in_order(client, command):
    edit("immediate=True", "immediate=True, shared=False")
    with Program(*command) as node:
        node.says("said tick one")
        edit('"one"', '"two"')
        node.says("said tick two")
        edit('"two"', '"broken')
        node.says("node_failed")
        edit('"broken', '"three"')
        node.says("said tick three")
        node.signal(signal.SIGINT)
        assert node.wait() == 0
        assert "second signal" not in node.stderr
        assert not any(is_running(int(pid)) for pid in re.findall(r"tick \w+ (\d+)", node.stdout))


@pytest.mark.slow
def test_reload_sees_an_edit_while_another_file_keeps_changing(client):
    edit("immediate=True", "immediate=True, shared=False")
    writing = (
        "import time\nwhile True:\n    open('busy.log', 'a').write('.')\n    time.sleep(0.005)"
    )
    with Program(*BY_FLAGS, "--reload") as node, Program(sys.executable, "-c", writing):
        node.says("said tick one")
        edit('"one"', '"two"')
        node.says("said tick two")


@pytest.mark.slow
def test_the_node_under_reload_stops_when_its_watcher_is_killed(client):
    with Program(*BY_FLAGS, "--reload") as node:
        node.says("said tick one")
        [pid] = re.findall(r"tick one (\d+)", node.stdout)
        node.process.kill()
        eventually(lambda: not is_running(int(pid)))
        assert "runtime_stopped" in node.stderr


def test_check_does_not_warn_that_an_actor_has_no_task(client):
    config = '[schedulers.baskets]\nbehaviour = "app:Cart"\ntimeout = "1s"'
    Path("tasc.toml").write_text(config)
    out = run(*TASC, "check", "tasc.toml").stdout
    assert "runs     when a message comes" in out
    assert "those that are sent a message" in out
    assert "warning" not in out
