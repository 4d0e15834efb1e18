import json
import os
import re
import signal
import subprocess

import pytest

from tests.cli.programs import TASC, Program, is_running, run

COUNTER = """
[schedulers.counter]
behaviour = "work:Counter"
interval = "10ms"
timeout = "1m"
tasks = [{ id = "a" }]
"""
ODD = """
[schedulers.odd]
behaviour = "work:Odd"
interval = 0
timeout = "1m"
evict_after = 1
tasks = [{ id = ["eu", 1] }]
"""


def calling(function, stop_timeout, isolation="pool"):
    return f"""
    runtime.stop_timeout = "{stop_timeout}"
    [schedulers.slow]
    function = "work:{function}"
    interval = "1h"
    immediate = true
    timeout = "never"
    isolation = "{isolation}"
    """


def run_until(text, *arguments, **options):
    with Program(*TASC, "run", *arguments, **options) as running:
        running.says(text)
        running.signal(signal.SIGTERM)
        assert running.wait() == 0
        return running.stdout, running.stderr


def test_it_stops_after_its_time_draws_the_tree_and_points_out_an_empty_scheduler(config):
    empty = '[schedulers.empty]\nbehaviour = "work:Counter"\ninterval = "1s"\ntimeout = "1s"'
    result = run(*TASC, "run", config(COUNTER + empty), "--for", "50 MS")
    assert result.returncode == 0
    assert re.search(r"─ counter +running.*\n.*─ a ", result.stdout)
    assert re.search(r"scheduler_is_empty +scheduler=empty", result.stderr)


def test_json_gives_every_message_in_order_and_nothing_else(config):
    out, err = run_until('"seq": 3', config(COUNTER), "--json")
    lines = out.splitlines()
    assert [json.loads(line) for line in lines] == [
        {"scheduler": "counter", "task_id": "a", "seq": n + 1, "message": n}
        for n in range(len(lines))
    ]
    assert re.search(r"terminated +scheduler=counter task_id=a reason=shutdown", err)
    assert "─ counter" in err


def test_any_message_becomes_strict_json(config):
    out, _ = run_until("task_evicted", config(ODD), "--json")
    lines = [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]
    messages = ["café\x1b[2J\nforged", None, {"cents": 250}, "2025-01-02", "range(0, 3)", None]
    assert [line["message"] for line in lines] == messages
    assert lines[0]["task_id"] == ["eu", 1]


@pytest.mark.parametrize(("encoding", "word"), [("utf-8", "café"), ("ascii", "caf\\xe9")])
def test_text_stays_text_in_messages_and_logs(config, encoding, word):
    environment = {**os.environ, "PYTHONIOENCODING": encoding}
    out, err = run_until("task_evicted", config(ODD), env=environment)
    assert out.splitlines()[0].split()[1:] == ["odd/('eu',", "1)", f"{word}\\x1b[2J\\nforged"]
    assert "\x1b" not in out + err
    assert err.count("Traceback") == 1
    assert "\n    ValueError: none\\x1b[2J left\n" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_run_in_progress_finish(config, tmp_path, number):
    with Program(*TASC, "run", config(calling("wait_for_gate", "1m"))) as running:
        running.says("waiting")
        running.signal(number)
        running.says("runtime_stopping")
        (tmp_path / "gate").touch()
        assert running.wait() == 0
        assert re.match(r"\d\d:\d\d:\d\d slow/default +finished\n", running.stdout)
        assert not re.search("Traceback|warning|error", running.stderr)


def test_a_second_signal_exits_at_once(config):
    with Program(*TASC, "run", config(calling("sleep", "1h"))) as running:
        running.says("sleeping")
        running.signal(signal.SIGTERM)
        running.says("runtime_stopping")
        running.signal(signal.SIGINT)
        assert running.wait() == 1
        assert running.stderr.endswith("a second signal; exiting at once\n")


@pytest.mark.parametrize("isolation", ["pool", "process"])
def test_a_run_that_sleeps_on_is_named_and_the_process_is_gone(config, isolation):
    out, err = run_until("sleeping", config(calling("sleep", "10ms", isolation)), "--json")
    assert re.search(r"call_cancelled_at_stop +scheduler=slow task_id=default callback=run", err)
    assert out == ""  # A worker process logs to stderr too.
    assert not is_running(int(re.search(r"sleeping +pid=(\d+)", err)[1]))


def test_it_stops_in_order_when_its_reader_leaves(config):
    with Program(*TASC, "run", config(COUNTER), stdout=subprocess.PIPE) as running:
        assert running.process.stdout.readline().split()[1:] == [b"counter/a", b"0"]
        running.process.stdout.close()
        assert running.wait() == 0
        assert "terminated" in running.stderr
        assert "Traceback" not in running.stderr


def test_a_bad_config_exits_with_2_and_one_line_having_run_nothing(config):
    result = run(*TASC, "run", config(COUNTER + "[pools.mail]\nsise = 5"))
    error = "tasc: tasc.toml: pools.mail.sise = 5: there is no such key; did you mean 'size'?\n"
    assert (result.returncode, result.stdout, result.stderr) == (2, "", error)


def test_a_failure_at_run_time_exits_with_1(config):
    path = config(COUNTER + '[subscribers.log]\nactor = "work:Unstartable"\nto = "counter"')
    result = run(*TASC, "run", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.match(r"tasc: .*'log'.*OSError: no disk", result.stderr.splitlines()[-1])
