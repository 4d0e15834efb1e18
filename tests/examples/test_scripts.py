import os
import re
import signal
import sys
from datetime import datetime

import tasc
from tasc.testing import ManualClock
from tests.cli.programs import EXAMPLES, TASC, Program, run
from tests.schedules.stage import unread


def test_the_counter_counts():
    result = run(sys.executable, EXAMPLES / "counter.py", "2")
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n1\n", "")


def test_the_monitor_reschedules_stops_restarts_evicts_and_alerts(tmp_path):
    with Program(*TASC, "run", EXAMPLES / "tasc.toml") as running:
        running.says("GB free, again in")
        running.says("app.log is")
        running.says("nobody watches missing.log now")
        running.says("the app answered 503")  # The line after the corrupt one.
        running.says("wrote every line")
        running.signal(signal.SIGINT)
        assert running.wait() == 0
        assert re.search(r"task_stopped +scheduler=writer", running.stderr)
        assert re.search(r"─ app\.log .*restarts 1.*\n.*JSONDecodeError", running.stdout)
        assert re.search(r"─ missing\.log +evicted", running.stdout)
    assert list(tmp_path.iterdir()) == []


def test_the_weekday_report_covers_a_weekend_on_which_the_clocks_change(tmp_path):
    changes = {"old": "27T04:59", "thursday": "27T12:00", "friday": "28T05:01", "sun": "30T12:00"}
    for name, time in changes.items():
        (tmp_path / name).touch()
        os.utime(name, (0, datetime.fromisoformat(f"2025-03-{time}Z").timestamp()))
    clock = ManualClock("2025-03-27T12:00Z")
    with tasc.Runtime.from_config(EXAMPLES / "weekday_report/tasc.toml", clock=clock) as rt:
        reports = rt.subscribe("report")
        clock.advance("5d")
        assert unread(reports) == [
            "Fri 2025-03-28 06:00 CET: thursday changed",
            "Mon 2025-03-31 06:00 CEST: friday, sun changed",
            "Tue 2025-04-01 06:00 CEST: nothing changed",
        ]
