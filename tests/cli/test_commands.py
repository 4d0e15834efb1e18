import re
import sysconfig
from datetime import datetime
from importlib import metadata
from pathlib import Path

import pytest

from tests.cli.programs import TASC, run

EVERYTHING = """
[schedulers.counter]
behaviour = "work:Counter"
interval = 90000
mode = "rate"
immediate = true
timeout = "never"
tasks = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]

[schedulers.report]
function = "work:sleep"
cron = "0 6 * * mon-fri"
timezone = "Asia/Tokyo"
jitter = "2m"
timeout = "1h"

[schedulers.empty]
behaviour = "work:Counter"
interval = "1s"
timeout = "30ms"

[subscribers.log]
actor = "work:Unstartable"
to = ["report", "counter/1", "counter/13"]

[pools.mail]
size = 5
"""
DESCRIPTION = """\
tasc.toml is valid.
store: none, so all is lost when the process ends

scheduler counter (Counter)
  runs     every 1m 30s at a fixed rate
  next     at the start, after 1m 30s, after 3m
  timeout  never
  tasks    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, and 2 more

scheduler report (sleep)
  runs     at 06:00 on Monday through Friday (Asia/Tokyo), up to 2m later
  next     DUE, DUE, DUE
  timeout  1h
  tasks    default

scheduler empty (Counter)
  runs     every 1s
  next     after 1s, after 2s, after 3s
  timeout  30ms
  warning  it has no task, so nothing will run; add tasks = [{ id = "a" }]

subscriber log (Unstartable)
  hears    report, counter/1, counter/13
  warning  counter/13 is no task of this file; check its spelling, or schedule it from code

pool mail
  size     5 workers
"""


@pytest.mark.parametrize("command", [TASC, [Path(sysconfig.get_path("scripts"), "tasc")]])
def test_the_module_and_the_script_show_the_version(command):
    result = run(*command, "--version")
    assert (result.returncode, result.stdout) == (0, f"tasc {metadata.version('tasc-otp')}\n")


def test_check_says_what_would_run_and_when_and_starts_nothing(config):
    began = datetime.now().astimezone()
    result = run(*TASC, "check", config(EVERYTHING))
    due = r"\d{4}-\d\d-\d\dT06:00:00\+09:00"
    assert (result.returncode, re.sub(due, "DUE", result.stdout)) == (0, DESCRIPTION)
    times = [datetime.fromisoformat(each) for each in re.findall(due, result.stdout)]
    assert began < times[0] < times[1] < times[2]
    assert all(time.weekday() < 5 for time in times)
    assert result.stderr == ""


@pytest.mark.parametrize("after", ["2025-03-28T01:30Z", "2025-03-28 02:30"])
def test_next_prints_times_with_their_offsets_and_reads_a_bare_one_in_the_zone(after):
    flags = ["--timezone", "Europe/Berlin", "--after", after, "--count", "3"]
    result = run(*TASC, "next", "30 2 * * *", *flags)
    times = "2025-03-29T02:30:00+01:00\n2025-03-30T03:00:00+02:00\n2025-03-31T02:30:00+02:00\n"
    assert (result.returncode, result.stdout, result.stderr) == (0, times, "")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["run"], "Missing argument"),
        (["run", "tasc.toml", "--for", "5"], 'write "5s"'),
        (["check", "absent.toml"], "absent.toml: it cannot be read"),
        (["next", "0 0 * * 8"], "weekday (0-7)"),
        (["next", "*/90 * * * *"], "wider than the minute field"),
        (["next", "@daily", "--timezone", "Berlin"], "did you mean 'Europe/Berlin'?"),
        (["next", "@daily", "--after", "01/02/2025"], "ISO 8601"),
    ],
)
def test_bad_usage_exits_with_2_and_the_remedy(tmp_path, arguments, remedy):
    result = run(*TASC, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert remedy in result.stderr
    assert "Traceback" not in result.stderr
