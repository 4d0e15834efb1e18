import sys
from pathlib import Path

import pytest

import tasc
from tests.cli.programs import run


class Plain(tasc.TascBehaviour):
    def run(self, task_id, state):
        return "stop"


class NoRun(tasc.TascBehaviour):
    pass


class WrongInit(Plain):
    def init(self, task_id):
        return "nochange"


class YieldingSetup(Plain):
    def setup(self, task_id):
        yield


class Needy(Plain):
    def __init__(self, client):
        self.client = client


def cron(line):
    return {"interval": None, "cron": line}


@pytest.mark.parametrize(
    ("settings", "subject", "remedy"),
    [
        ({"interval": None}, "interval: it is missing", "or else cron"),
        ({"interval": -1}, "interval = -1", "cannot be negative"),
        ({"interval": 0.5}, "interval = 0.5", '"0.5s"'),
        ({"interval": 30}, "interval = 30", '"30s" for seconds or "30ms"'),
        ({"timeout": 300}, "timeout = 300", '"300s" for seconds or "300ms"'),
        ({"interval": "1M"}, "interval = '1M'", "minutes or months"),
        ({"rate": "10/M"}, "rate = '10/M'", '"10/minute"'),
        (cron("*/90 * * * *"), "cron = '*/90 * * * *'", "wider than the minute field"),
        ({"cron": "@daily"}, "cron = '0 0 * * *'", "keep one of the two"),
        (cron("0 0 * * 8"), "cron = '0 0 * * 8'", "bad day-of-week"),
        (cron("*/0 * * * *"), "cron = '*/0 * * * *'", "bad minute"),
        (cron("0 0 30 2 *"), "cron = '0 0 30 2 *'", "bad day-of-month"),
        (cron("0 0 */31 2 1#5"), "cron = '0 0 */31 2 1#5'", "no date matches it"),
        (cron("0 6 * *"), "cron = '0 6 * *'", "write five fields"),
        (cron("@dayly"), "cron = '@dayly'", "did you mean '@daily'?"),
        (cron(6), "cron = 6", "write five fields"),
        ({"timeout": None}, "timeout: it is missing", '"never"'),
        ({"timeout": 0}, "timeout = 0", "above 0"),
        ({"timezone": "berlin"}, "timezone = 'berlin'", "did you mean 'Europe/Berlin'?"),
        ({"timezone": "Europe"}, "timezone = 'Europe'", "no such time zone"),
        ({"timezone": "+02:00"}, "timezone = '+02:00'", "use an IANA name"),
        ({"evict_after": 0}, "evict_after = 0", '"never" is allowed too'),
        ({"backoff": 100}, "backoff = 100", '"100ms"'),
        ({"backoff": "2s", "max_backoff": "1s"}, "max_backoff = '1s'", "backoff, which is 2s"),
        ({"retries": True}, "retries = True", "a whole number from 0"),
        ({"max_concurrency": 0}, "max_concurrency = 0", "a whole number from 1"),
        ({"isolation": "proces"}, "isolation = 'proces'", "did you mean 'process'?"),
        ({"immediate": "yes"}, "immediate = 'yes'", "use true or false"),
        ({"linger": 5}, "linger = 5", '"5s"'),
        ({"mode": "fixed"}, "mode = 'fixed'", "the choices are 'delay', 'rate'"),
        ({"misfire": ["all"]}, "misfire = ['all']", "not a choice"),
        ({"jitter": 0.1}, "jitter = 0.1", '"0.1s"'),
        ({"shared": 1}, "shared = 1", "use true or false"),
        ({"types": [int]}, "types = [<class 'int'>]", "dataclasses and enums"),
        ({"intervall": 5}, "intervall = 5", "did you mean 'interval'?"),
        ({"name": " "}, "name = ' '", "1 to 200 characters"),
        ({"factory": 3}, "factory = 3", "without calling it"),
        ({"factory": Needy}, "factory = <class", "functools.partial"),
    ],
)
def test_a_bad_setting_is_refused_with_its_name_value_and_remedy(rt, settings, subject, remedy):
    with pytest.raises(tasc.InvalidSetting) as caught:
        rt.start_scheduler(Plain, **{"interval": "1s", "timeout": "1s", **settings})
    assert isinstance(caught.value, ValueError)
    assert str(caught.value).startswith(subject)
    assert remedy in str(caught.value)
    with pytest.raises(tasc.UnknownScheduler):
        rt.metrics(Plain)


@pytest.mark.parametrize(
    ("behaviour", "remedy"),
    [
        (print, r"tasc.periodic\(function\)"),
        (Plain(), "pass a subclass"),
        (NoRun, "it has no run"),
        (WrongInit, r"use \(self, task_id, args, state, interval\)"),
        (YieldingSetup, "its setup is a generator"),
        (Needy, "pass a factory"),
    ],
)
def test_a_bad_behaviour_is_refused_with_the_remedy(rt, behaviour, remedy):
    with pytest.raises(tasc.InvalidSetting, match=remedy):
        rt.start_scheduler(behaviour, interval="1s", timeout="1s")


def test_a_behaviour_may_be_an_empty_container(rt, clock):
    class Table(Plain, dict):
        pass

    rt.start_scheduler(Table, interval="1s", timeout="1s")
    rt.schedule(Table, "a")
    clock.advance("1s")
    assert rt.metrics(Table).runs == 1


@pytest.mark.parametrize("interval", [0, 100, 60_000])
def test_a_behaviour_takes_bare_milliseconds(rt, interval):
    rt.start_scheduler(tasc.periodic(str), interval=interval, timeout=1500, linger=0)
    rt.schedule("str", "a").ready(5)
    assert rt.task("str", "a").interval == interval


TYPED = """\
import tasc

class Typed(tasc.TascBehaviour[int, str]):
    def init(self, task_id: str, args: object, state: int | None, interval: int | None
    ) -> tasc.InitResult[int]:
        if state is None:
            return ("ok", 0)
        return "nochang"  # wrong

    async def run(self, task_id: str, state: int) -> tasc.RunResult[int, str]:
        if state == 1:
            return ("contnue", "message", state)  # wrong
        if state == 2:
            return ("continue", state, "message")  # wrong
        return ("reschedule", "message", state, "1s")

class Untyped(tasc.TascBehaviour):
    def run(self, task_id: str, state: dict[str, int]) -> tasc.RunResult:
        return ("continue", state)

def first(rt: tasc.Runtime) -> int:
    return rt.schedule(Typed, "a").get()  # wrong
"""


def test_a_type_checker_catches_a_misspelt_tag(tmp_path, monkeypatch):
    (tmp_path / "typed.py").write_text(TYPED)
    monkeypatch.setenv("MYPYPATH", str(Path(tasc.__file__).parent.parent))
    flags = ["--strict", "--follow-imports=silent", "--no-site-packages", "--no-incremental"]
    result = run(sys.executable, "-m", "mypy", *flags, "typed.py", cwd=tmp_path, patience=100)
    reported = [int(line.split(":")[1]) for line in result.stdout.splitlines() if "error:" in line]
    assert reported == [n for n, line in enumerate(TYPED.splitlines(), 1) if "# wrong" in line]
