"""The real commands, through pipes, against a second process."""

import json
import signal

from tests.cli.programs import TASC, Program, run
from tests.console.served import write_config
from tests.console.stage import Operator
from tests.waiting import eventually


def objects(text):
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def test_an_evicted_task_is_found_and_mended_through_a_pipe(served, folder):
    looked = run(*TASC, "repl", input="# What is wrong?\n\ntree\ncrashes feed\nquit\nnonsense\n")
    assert (looked.returncode, looked.stderr) == (0, "")
    assert "evicted" in looked.stdout
    assert "in read_prices" in looked.stdout
    assert "\x1b" not in looked.stdout
    (folder / "prices.csv").write_text("tea,250")
    mended = run(*TASC, "repl", input="restart feed/default\ntail -n 1 feed")
    assert mended.returncode == 0
    assert mended.stdout.endswith("'tea,250'\n")


def test_a_failed_command_fails_the_pipe_and_the_rest_are_still_performed(served):
    result = run(*TASC, "repl", "--json", input="inspect countr\ninspect counter/a\n")
    refusal, facts = objects(result.stdout)
    assert result.returncode == 1
    assert (refusal["ok"], facts["ok"], facts["path"]) == (False, True, "counter/a")
    assert "did you mean 'counter'?" in refusal["error"]


def test_a_counter_goes_on_unbroken_while_each_kind_of_node_is_killed(served):
    paths = ["counter/a", "counter", "schedulers", "subscribers/(stdout)", "subscribers"]
    paths += ["pools/mail", "pools", "control"]
    script = "".join(f"kill {path}\ntail -n 2 counter/a\n" for path in paths)
    result = run(*TASC, "repl", input=f"{script}health\n")
    assert (result.returncode, result.stderr) == (0, "")
    assert [f"killed {path}" for path in paths] == result.stdout.splitlines()[:-1:3]
    last = Operator(None)("inspect counter/a")["state"]
    served.signal(signal.SIGTERM)
    assert served.wait() == 0
    counts = [line["message"] for line in objects(served.stdout)]
    assert counts == list(range(max(len(counts), last)))


def test_tree_and_health_work_until_the_runtime_dies_and_its_socket_is_cleared_away(served, folder):
    [tree] = objects(run(*TASC, "tree", "counter", "--json").stdout)
    assert [task["name"] for task in tree["tree"]["children"]] == ["a"]
    healthy = run(*TASC, "health")
    assert (healthy.returncode, healthy.stdout[:8]) == (0, "healthy:")
    served.signal(signal.SIGKILL)
    served.wait()
    [left] = folder.glob("*/*.sock")
    dead = run(*TASC, "health", "--json")
    assert (dead.returncode, objects(dead.stdout)[0]["ok"]) == (1, False)
    assert not left.exists()


def test_watch_and_tail_fail_when_the_runtime_dies(served, folder):
    (folder / "script").write_text("tail counter\n")
    with (
        (folder / "script").open() as script,
        Program(*TASC, "repl", stdin=script) as tail,
        Program(*TASC, "tree", "--watch") as watch,
    ):
        tail.says("counter/a")
        eventually(lambda: "\n\nruntime" in watch.stdout)
        served.signal(signal.SIGKILL)
        assert (tail.wait(), watch.wait()) == (1, 1)
        assert "running" in tail.stderr
        assert "running" in watch.stderr


def test_a_wrong_control_path_is_refused_in_one_line(folder):
    result = run(*TASC, "repl", "--control", folder / "nothing", input="")
    assert result.returncode == 1
    assert result.stderr.startswith("tasc: no runtime answers at")
    assert result.stderr.count("\n") == 1


def test_run_repl_works_without_unix_sockets(folder):
    program = "import socket, tasc.cli; del socket.AF_UNIX; tasc.cli.main()"
    command = (TASC[0], "-c", program, "run", write_config(folder), "--repl", "--json")
    result = run(*command, input="tail -n 2 counter/a\nhealth\nnonsense\n")
    replies = [(line["command"], line["ok"]) for line in objects(result.stdout) if "ok" in line]
    assert replies == [("tail", True), ("tail", True), ("health", True), ("nonsense", False)]
    assert result.returncode == 1
    assert "no Unix sockets" in result.stderr
    assert "runtime_stopped" in result.stderr
